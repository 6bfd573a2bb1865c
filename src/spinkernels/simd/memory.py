"""Raw memory access. No load or store assumes alignment, unless it says so."""

from llvmlite import ir

from .control import allocate, when
from .elements import BOOL, F16, F32, I32, I64, POINTER, U8, Element
from .program import builder, call_declared, features, program, tuning
from .target import AVX2, CACHE_LINE
from .values import (
    Index,
    Value,
    as_value,
    concatenate,
    constant,
    count_lanes,
    llvm_type,
    type_suffix,
    where,
)

# What one cache line of a page table maps: eight small pages.
_PAGE_TABLE_LINE_BYTES = 8 * 4096
_PAGE_TABLE_AHEAD_BYTES = 4 * _PAGE_TABLE_LINE_BYTES


def load(
    address: Value, element: Element, lanes: int | None = None, mask: Value | None = None
) -> Value:
    """Lanes that `mask` switches off are not read, and come back as zero."""
    loaded_type = llvm_type(element, lanes)
    if mask is None:
        return Value(builder().load(address.ir, typ=loaded_type, align=1), element, lanes)
    operands = [address.ir, I32.llvm(1), mask.ir, constant(0, element, lanes).ir]
    name = f"llvm.masked.load.{type_suffix(element, lanes)}.p0"
    return Value(call_declared(name, loaded_type, operands), element, lanes)


def store(address: Value, value: Value, mask: Value | None = None) -> None:
    """A `mask` switches off the last one or more lanes, which are then not written."""
    if mask is None:
        builder().store(value.ir, address.ir, align=1)
        return
    if not tuning().masks_stores:
        _store_first_lanes(address, value, count_lanes(mask))
        return
    name = f"llvm.masked.store.{type_suffix(value.element, value.lanes)}.p0"
    call_declared(name, ir.VoidType(), [value.ir, address.ir, I32.llvm(1), mask.ir])


def _store_first_lanes(address: Value, value: Value, count: Value) -> None:
    """Fewer than all, in a piece for each bit of `count`."""
    while value.width > 1:
        low, high = value.split(value.width // 2)
        takes_low = count & low.width != 0
        with when(takes_low):
            store(address, low)
        address = address.advance(count & low.width, value.element)
        value = where(takes_low, high, low)


def store_past_caches(address: Value, value: Value) -> None:
    """A non-temporal store, aligned to its size or to a cache line. `finish_streaming` follows."""
    if value.element == F16:
        # LLVM has no such store for float16 vectors, and would emit an ordinary one.
        value = opaque(value.view(F32))
    alignment = min(value.width * value.element.size, CACHE_LINE)
    instruction = builder().store(value.ir, address.ir, align=alignment)
    instruction.set_metadata("nontemporal", program().module.add_metadata([I32.llvm(1)]))


def finish_streaming() -> None:
    """Order non-temporal stores before whatever tells another thread that they are done."""
    if features().streams_stores:
        call_declared("llvm.x86.sse.sfence", ir.VoidType(), [])


def memcpy(source: Value, destination: Value, size: Value) -> None:
    operands = [destination.ir, source.ir, size.ir, BOOL.llvm(0)]
    call_declared("llvm.memcpy.p0.p0.i64", ir.VoidType(), operands)


def prefetch(address: Value, *, cache_level: int = 1) -> None:
    """Start fetching a cache line. Any address is safe: a prefetch never faults."""
    read, data = I32.llvm(0), I32.llvm(1)
    call_declared(
        "llvm.prefetch.p0", ir.VoidType(), [address.ir, read, I32.llvm(4 - cache_level), data]
    )


def prefetch_once(address: Value) -> None:
    """`prefetch`, for a line that the outer caches need not keep."""
    prefetch(address, cache_level=4)


def prefetch_page_table(address: Value) -> None:
    """For a stream from memory, have the translations of its coming pages cached by then.

    A virtual machine's host may map it in small pages, whatever the guest's are. Repeating this
    costs less than a branch would, since it asks for the same line until the stream has moved on.
    """
    coming = address.advance(_PAGE_TABLE_AHEAD_BYTES).to(I64) & -_PAGE_TABLE_LINE_BYTES
    prefetch(coming.to(POINTER), cache_level=2)


def pause() -> None:
    """Tell the core that this loop only waits, so that it yields to its other hardware thread."""
    if program().target.triple.startswith("x86"):
        call_declared("llvm.x86.sse2.pause", ir.VoidType(), [])
    else:
        # Arm's `yield` does nothing on most cores, and `isb` takes about as long as x86's pause.
        call_declared("llvm.aarch64.isb", ir.VoidType(), [I32.llvm(15)])


def atomic(operation: str, address: Value, value: Index) -> Value:
    """Apply "add" or "xchg" to an aligned 64-bit word, and return what it held before."""
    operand = as_value(value).to(I64).ir
    return Value(builder().atomic_rmw(operation, address.ir, operand, "seq_cst"), I64)


def table(contents: bytes) -> Value:
    """The address of constant data that is stored with the code."""
    module = program().module
    # Escaping every byte is valid, and far quicker on a large table than llvmlite's way.
    text = 'c"\\' + contents.hex("\\") + '"'
    array = ir.FormattedConstant(ir.ArrayType(U8.llvm, len(contents)), text)
    variable = ir.GlobalVariable(module, array.type, module.get_unique_name("table"))
    variable.initializer = array
    variable.global_constant = True
    variable.linkage = "private"
    variable.align = 64
    variable.type = POINTER.llvm
    return Value(variable, POINTER)


def stack_words(count: int) -> Value:
    """The address of `count` 64-bit words on the stack."""
    return Value(allocate(ir.ArrayType(ir.IntType(64), count)), POINTER)


def stack_lines(size: int) -> Value:
    """The address of `size` bytes on the stack, from the start of a cache line."""
    room = stack_words((size + CACHE_LINE) // 8)
    return ((room.to(I64) + (CACHE_LINE - 1)) & -CACHE_LINE).to(POINTER)


def forget_loads() -> None:
    """Make LLVM load again what it has loaded before. It emits no instruction."""
    builder().fence("seq_cst", "singlethread")


def opaque(value: Value) -> Value:
    """The same floats, but LLVM cannot tell, so it keeps an operation on them as written."""
    fence = f"llvm.arithmetic.fence.{type_suffix(value.element, value.lanes)}"
    return value.like(call_declared(fence, value.ir.type, [value.ir]))


def opaque_integer(value: Value) -> Value:
    """The same scalar, but LLVM cannot tell. It emits no instruction.

    LLVM gives each multiple of a loop's counter a register of its own, even if that spills.
    """
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    return value.like(builder().asm(signature, "", "=r,0", [value.ir], side_effect=False))


def in_order(value: Value) -> Value:
    """`value`, computed before any later load or `in_order`. It emits no instruction.

    LLVM's scheduler for Arm starts work early to hide latency, even when that spills registers.
    """
    if tuning().spills_cheaply or value.width * value.element.size != 16:
        return value
    return pinned(value)


def side_by_side(value: Value) -> Value:
    """`value`, with all its registers computed before any of a later `side_by_side`.

    That keeps the independent chains of an unrolled loop in step. It emits no instruction.
    """
    lanes = AVX2.lanes(value.element)
    if not tuning().interleaves_chains or value.width <= lanes:
        return value
    return concatenate([pinned(part) for part in value.split(lanes)])


def pinned(value: Value) -> Value:
    """One whole register, computed before any later pinned one. It emits no instruction."""
    if program().target.emulated:
        return value
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    constraints = "=v,0" if features().family == "x86" else "=w,0"
    return value.like(builder().asm(signature, "", constraints, [value.ir], side_effect=True))
