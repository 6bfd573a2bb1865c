"""The symbols that an object file needs from elsewhere. llvmlite does not list them."""

import struct

_ELF_SYMBOL_TABLE = 2
_MACH_O_SYMBOL_TABLE = 2


def undefined_symbols(object_code: bytes) -> set[str]:
    """For 64-bit little-endian ELF and Mach-O. The JIT uses ELF on Windows too."""
    if object_code.startswith(b"\x7fELF"):
        return _undefined_in_elf(object_code)
    if object_code.startswith(b"\xcf\xfa\xed\xfe"):
        return {name.removeprefix("_") for name in _undefined_in_mach_o(object_code)}
    raise RuntimeError(f"LLVM wrote an object file of unknown format, {object_code[:4]!r}")


def _name_at(code: bytes, offset: int) -> str:
    return code[offset : code.index(0, offset)].decode()


def _undefined_in_elf(code: bytes) -> set[str]:
    (headers,) = struct.unpack_from("<Q", code, 0x28)
    header_size, count = struct.unpack_from("<HH", code, 0x3A)
    sections = [
        struct.unpack_from("<4xI16xQQI", code, headers + i * header_size) for i in range(count)
    ]
    return {
        _name_at(code, sections[names][1] + name)
        for kind, offset, size, names in sections
        if kind == _ELF_SYMBOL_TABLE
        for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size])
        if name and section == 0
    }


def _undefined_in_mach_o(code: bytes) -> set[str]:
    (commands,) = struct.unpack_from("<I", code, 16)
    position = 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, position)
        if kind == _MACH_O_SYMBOL_TABLE:
            offset, count, names = struct.unpack_from("<III", code, position + 8)
            entries = struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
            return {_name_at(code, names + name) for name, flags in entries if flags & 0x0E == 0}
        position += size
    return set()
