"""From LLVM IR to an object file, and from an object file to an address that can be called."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from itertools import count
from typing import Any, NamedTuple, TypeVar

import llvmlite

from ..simd.kernel import Kernel, ScratchSize, Signature, emit_kernel
from ..simd.program import Effort, Program
from ..simd.target import Target
from .cpython import keep_forever
from .kept_code import kept_or_compiled
from .symbols import undefined_symbols

T = TypeVar("T")

#: LLVM may turn a loop into a call of one of these.
LIBRARY_SYMBOLS = frozenset({"memcpy", "memset"})

# LLVM's context is not thread-safe. A fork waits for the compilation under way, so that the child
# inherits neither a held lock nor a half-changed engine.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )


def compiled_once(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function that uses LLVM, so that racing first calls do the work once."""
    results: dict[tuple[object, ...], T] = {}

    @wraps(function)
    def cached(*key: object) -> T:
        if (result := results.get(key)) is not None:
            return result
        with _lock:
            if key not in results:
                results[key] = function(*key)
            return results[key]

    return cached


@compiled_once
def binding() -> Any:
    """llvmlite.binding. Loading LLVM takes as long as the rest of the import, so it waits."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _machine(target: Target, *, jit: bool, effort: Effort = Effort.FULL) -> Any:
    llvm = binding()
    if not jit:
        options = {"reloc": "pic", "codemodel": "small"}
    elif target.triple.startswith("x86"):
        options = {"reloc": "static", "codemodel": "jitdefault"}
    else:
        options = {"reloc": "default", "codemodel": "jitdefault"}
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(
        target.cpu, target.extensions, opt=0 if effort == Effort.NONE else 2, jit=jit, **options
    )


def _pass_manager(passes: Any, effort: Effort) -> Any:
    if effort == Effort.FULL:
        return passes.getModulePassManager()
    manager = binding().create_new_module_pass_manager()
    if effort == Effort.LIGHT:
        manager.add_sroa_pass()
        manager.add_instruction_combine_pass()
        manager.add_simplify_cfg_pass()
    return manager


@contextmanager
def _optimised(program: Program, *, jit: bool) -> Iterator[tuple[Any, Any]]:
    """LLVM's target machine, and the optimised module."""
    llvm = binding()
    effort = program.effort if jit else Effort.FULL
    # Each LLVM object is closed here, under the lock, and not whenever it is collected.
    with _lock, _machine(program.target, jit=jit, effort=effort) as machine:
        program.module.data_layout = str(machine.target_data)
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(str(program.module), context) as module,
            llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
        ):
            module.verify()
            # Kernels choose their own vectors and unrolling.
            tuning.loop_vectorization = tuning.slp_vectorization = False
            tuning.loop_unrolling = tuning.loop_interleaving = False
            with (
                llvm.create_pass_builder(machine, tuning) as passes,
                _pass_manager(passes, effort) as manager,
            ):
                manager.run(module, passes)
            yield machine, module


def optimised_ir(program: Program) -> str:
    with _optimised(program, jit=False) as (_, module):
        return str(module)


def assembly(program: Program) -> str:
    with _optimised(program, jit=False) as (machine, module):
        return str(machine.emit_assembly(module))


def object_code(
    program: Program, allowed: Collection[str] = LIBRARY_SYMBOLS, *, jit: bool = False
) -> bytes:
    """An object file that needs no symbol beyond the allowed ones.

    MCJIT would load an object with an unresolved symbol, and later jump to address 0.
    """
    with _optimised(program, jit=jit) as (machine, module):
        code = bytes(machine.emit_object(module))
    if missing := undefined_symbols(code).difference(allowed):
        raise RuntimeError(
            f"the kernel compiled for {program.target.name} calls {', '.join(sorted(missing))}, "
            "which it may not; this is a bug in spinkernels"
        )
    return code


def function_address(function: object) -> int:
    """The address behind a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@compiled_once
def _engine(target: Target) -> Any:
    llvm, machine = binding(), _machine(target, jit=True)
    empty = llvm.parse_assembly("")
    empty.triple = target.triple
    engine = llvm.create_mcjit_compiler(empty, machine)
    # Never freed: at interpreter exit another thread may still be inside its code.
    keep_forever(engine)
    return engine


_serial_numbers = count()


def unique_name(stem: str) -> str:
    return f"spinkernels_{stem}_{next(_serial_numbers):012}"


def _supply(imports: Mapping[str, int]) -> list[str]:
    """Make these symbols known, and list all those that loaded code may use."""
    known = {"memcpy": function_address(ctypes.memmove), "memset": function_address(ctypes.memset)}
    llvm = binding()
    for symbol, address in {**known, **imports}.items():
        if not llvm.address_of_symbol(symbol):
            llvm.add_symbol(symbol, address)
    # On Windows, LLVM probes a frame of 4 KiB or more by calling this, and supplies it itself.
    probes = [symbol for symbol in ["__chkstk"] if llvm.address_of_symbol(symbol)]
    return [*known, *imports, *probes]


def _link(engine: Any, code: bytes, name: str) -> int:
    engine.add_object_file(binding().ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(name))


def load(program: Program, name: str, imports: Mapping[str, int]) -> int:
    """Compile a program into this process and return the address of its function `name`."""
    with _lock:
        engine = _engine(program.target)
        return _link(engine, object_code(program, _supply(imports), jit=True), name)


class LoadedKernel(NamedTuple):
    address: int
    scratch: ScratchSize


_loaded: list[LoadedKernel] = []
# Kept code must not depend on the order of loading, so its name is replaced as it is linked.
_STAND_IN = "spinkernels_kernel_".ljust(len(unique_name("kernel")), "x")
_SCRATCH_SIZE = struct.Struct("qq")


@compiled_once
def load_kernel(kernel: Kernel, signature: Signature, target: Target) -> LoadedKernel:
    engine, name, symbols = _engine(target), unique_name("kernel"), _supply({})

    def request() -> str:
        return repr((llvmlite.__version__, binding().llvm_version_info, kernel, signature, target))

    def compile() -> bytes:
        program = Program(target)
        _, scratch = emit_kernel(program, _STAND_IN, kernel, signature)
        return _SCRATCH_SIZE.pack(*scratch) + object_code(program, symbols, jit=True)

    kept = kept_or_compiled(request, compile)
    code = kept[_SCRATCH_SIZE.size :].replace(_STAND_IN.encode(), name.encode())
    scratch = ScratchSize(*_SCRATCH_SIZE.unpack_from(kept))
    _loaded.append(LoadedKernel(_link(engine, code, name), scratch))
    return _loaded[-1]


def compilation_count() -> int:
    """How many kernels this process has loaded, whether or not their code was kept."""
    return len(_loaded)
