"""Which names an exported function can have."""

import ctypes
import ctypes.util
import os
import re
from functools import cache

# The header is read as C and as C++, so the keywords of both are ruled out.
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq
"""
# What the object or the header itself relies on, and what compilers predefine.
_IN_USE = "main memcpy memmove memset stdint std executorch spinkernels torch c10 linux unix NULL"
# The C library's macros and statically linked functions, which no shared library lists, and the
# headers that NAME.h would hide.
_LIBRARY = """
    EOF I INFINITY NAN alloca assert at_quick_exit atexit complex errno fpclassify isfinite isnormal
    offsetof signbit va_arg va_copy va_end va_start
    ctype endian features fenv inttypes limits locale math pthread sched stdarg stdbool stddef stdio
    stdlib string strings unistd wchar wctype
"""
# The last two are the macros of stdint.h, which the header includes.
_RESERVED_PATTERN = re.compile(
    r"__.*|_[A-Z].*|.*_t|U?INT\w*_(MIN|MAX|WIDTH|C)|(SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT)_(MIN|MAX|WIDTH)"
)


def checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(
            f"name {name!r} is not a C identifier; use letters, digits and _, with no digit first"
        )
    if name in (_KEYWORDS + _IN_USE).split() or _RESERVED_PATTERN.fullmatch(name):
        example = f"my_{name.strip('_')}_kernel"
        raise ValueError(f"name {name!r} is reserved in C or C++; use one such as {example!r}")
    if name in _LIBRARY.split() or _is_in_c_library(name):
        raise ValueError(
            f"name {name!r} is reserved by the C library, and would take its place in the program; "
            f"use one such as '{name}_kernel'"
        )
    return name


def _is_in_c_library(name: str) -> bool:
    try:
        return bool(_c_library()[name])
    except AttributeError:
        return False


@cache
def _c_library() -> ctypes.CDLL:
    """This machine's, which has the standard functions as any device's does. libm brings libc."""
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else ctypes.util.find_library("m"))
