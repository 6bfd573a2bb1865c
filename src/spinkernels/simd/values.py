"""Symbolic scalars and vectors. Each operator emits one LLVM instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from llvmlite import ir

from .elements import BOOL, I32, I64, POINTER, SIGNED, U8, UNSIGNED, Element
from .program import builder, call_declared, features

Operand: TypeAlias = "Value | float"
#: A count or an offset, known either now or only when the kernel runs.
Index: TypeAlias = "Value | int"


def _arithmetic(
    on_floats: str | None, on_signed: str, on_unsigned: str | None = None, *, reflect: bool = False
) -> Callable[[Value, Operand], Value]:
    names = {"float": on_floats, "int": on_signed, "uint": on_unsigned or on_signed}

    def apply(self: Value, other: Operand) -> Value:
        left, right = _match(other, self) if reflect else _match(self, other)
        name = names.get(left.element.kind)
        if name is None:
            raise TypeError(f"{on_signed} is not defined on {left.element.name}")
        return left.like(getattr(builder(), name)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _match(self, other)
        emit = builder()
        if left.element.kind == "float":
            compare = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
        else:
            compare = emit.icmp_signed if left.element.kind == "int" else emit.icmp_unsigned
        return Value(compare(symbol, left.ir, right.ir), BOOL, left.lanes)

    return apply


class Value:
    """A scalar (`lanes` is None) or a vector. Scalars and Python numbers broadcast."""

    __slots__ = ("element", "ir", "lanes")

    def __init__(self, instruction: ir.Value, element: Element, lanes: int | None = None) -> None:
        self.ir = instruction
        self.element = element
        self.lanes = lanes

    def __bool__(self) -> bool:
        raise TypeError(
            "a symbolic value has no truth until the kernel runs: use `when` or `where`"
        )

    __add__ = _arithmetic("fadd", "add")
    __radd__ = _arithmetic("fadd", "add", reflect=True)
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflect=True)
    __mul__ = _arithmetic("fmul", "mul")
    __rmul__ = _arithmetic("fmul", "mul", reflect=True)
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv", reflect=True)
    # Only counts are divided. They are never negative, and unsigned division is the cheaper.
    __floordiv__ = _arithmetic(None, "udiv")
    __rfloordiv__ = _arithmetic(None, "udiv", reflect=True)
    __mod__ = _arithmetic(None, "urem")
    __rmod__ = _arithmetic(None, "urem", reflect=True)
    __and__ = _arithmetic(None, "and_")
    __or__ = _arithmetic(None, "or_")
    __xor__ = _arithmetic(None, "xor")
    __lshift__ = _arithmetic(None, "shl")
    __rshift__ = _arithmetic(None, "ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self.like(builder().fneg(self.ir)) if self.element.kind == "float" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.element == BOOL else -1)

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    @property
    def width(self) -> int:
        return self.lanes or 1

    def like(self, instruction: ir.Value) -> Value:
        return Value(instruction, self.element, self.lanes)

    def to(self, element: Element) -> Value:
        """The same number in another type. Floats become integers by truncation."""
        source = self.element
        if source.kind == "float" and element.kind == "float":
            name = "fpext" if element.bits > source.bits else "fptrunc"
        elif source.kind == "float":
            name = "fptosi"
        elif element.kind == "float":
            name = "sitofp" if source.kind == "int" else "uitofp"
        elif POINTER in (source, element):
            name = "ptrtoint" if source == POINTER else "inttoptr"
        elif element.bits < source.bits:
            name = "trunc"
        else:
            name = "sext" if source.kind == "int" else "zext"
        converted = getattr(builder(), name)(self.ir, llvm_type(element, self.lanes))
        return Value(converted, element, self.lanes)

    def view(self, element: Element) -> Value:
        """The same bits as another type. A vector's lane count changes with the element size."""
        lanes = self.lanes and self.lanes * self.element.bits // element.bits
        return Value(builder().bitcast(self.ir, llvm_type(element, lanes)), element, lanes)

    @property
    def bits(self) -> Value:
        return self.view(UNSIGNED[self.element.bits])

    @property
    def signed_bits(self) -> Value:
        return self.view(SIGNED[self.element.bits])

    def splat(self, lanes: int | None) -> Value:
        if lanes == self.lanes:
            return self
        empty = ir.Constant(llvm_type(self.element, 1), ir.Undefined)
        single = Value(builder().insert_element(empty, self.ir, I32.llvm(0)), self.element, 1)
        return single.shuffle([0] * (lanes or 1))

    def lane(self, index: int) -> Value:
        return Value(builder().extract_element(self.ir, I32.llvm(index)), self.element)

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes by index. Those of `other` are numbered after this vector's."""
        mask = _shuffle_mask(tuple(indices))
        picked = builder().shuffle_vector(self.ir, (self if other is None else other).ir, mask.ir)
        return Value(picked, self.element, mask.lanes)

    def split(self, lanes: int) -> list[Value]:
        if lanes >= self.width:
            return [self]
        return [self.shuffle(range(at, at + lanes)) for at in range(0, self.width, lanes)]

    def advance(self, count: Index, element: Element = U8) -> Value:
        """This pointer, `count` elements further on."""
        if isinstance(count, int) and count == 0:
            return self
        offset = [as_value(count).ir]
        return self.like(builder().gep(self.ir, offset, source_etype=element.llvm))


def llvm_type(element: Element, lanes: int | None) -> ir.Type:
    return ir.VectorType(element.llvm, lanes) if lanes else element.llvm


def constant(numbers: float | Sequence[float], element: Element, lanes: int | None = None) -> Value:
    """A scalar, a vector of `lanes` equal numbers, or a vector of the listed ones."""
    cast = float if element.kind == "float" else int
    scalar = element.llvm
    if isinstance(numbers, Sequence):
        items, lanes = [ir.Constant(scalar, cast(number)) for number in numbers], len(numbers)
    elif lanes:
        items = [ir.Constant(scalar, cast(numbers))] * lanes
    else:
        return Value(ir.Constant(scalar, cast(numbers)), element)
    return Value(ir.Constant(ir.VectorType(scalar, lanes), items), element, lanes)


@lru_cache(64)
def _shuffle_mask(indices: tuple[int, ...]) -> Value:
    """A network of shuffles repeats a few masks, which llvmlite is slow to build and print."""
    return constant(indices, I32)


def as_value(index: Index) -> Value:
    return index if isinstance(index, Value) else constant(index, I64)


def _match(*operands: Operand, lanes: int | None = None) -> list[Value]:
    """The operands in one type and one width."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    element = values[0].element if values else I64
    for value in values:
        if value.element != element:
            raise TypeError(f"cannot combine {element.name} with {value.element.name}")
        lanes = lanes or value.lanes
    return [
        operand.splat(lanes) if isinstance(operand, Value) else constant(operand, element, lanes)
        for operand in operands
    ]


def type_suffix(element: Element, lanes: int | None) -> str:
    """How the name of an overloaded intrinsic spells this type."""
    scalar = f"{'f' if element.kind == 'float' else 'i'}{element.bits}"
    return f"v{lanes}{scalar}" if lanes else scalar


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call an LLVM intrinsic whose operands and result all have one type."""
    values = _match(*operands)
    first = values[0]
    full_name = f"llvm.{name}.{type_suffix(first.element, first.lanes)}"
    return first.like(call_declared(full_name, first.ir.type, [value.ir for value in values]))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a·b + c, in one instruction where the target has it and never through a library call."""
    return intrinsic("fmuladd", a, b, c)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    yes, no = _match(if_true, if_false, lanes=condition.lanes)
    return yes.like(builder().select(condition.ir, yes.ir, no.ir))


def _is_one_instruction(value: Operand, limit: Operand) -> bool:
    """fmin and fmax keep a NaN from either side, so they suit a limit that is a plain number."""
    is_float = isinstance(value, Value) and value.element.kind == "float"
    return is_float and not isinstance(limit, Value) and features().min_max_keep_nan


def minimum(value: Operand, limit: Operand) -> Value:
    """The smaller. A NaN in `value` is kept."""
    if _is_one_instruction(value, limit):
        return intrinsic("minimum", value, limit)
    value, limit = _match(value, limit)
    return where(limit < value, limit, value)


def maximum(value: Operand, limit: Operand) -> Value:
    """The larger. A NaN in `value` is kept."""
    if _is_one_instruction(value, limit):
        return intrinsic("maximum", value, limit)
    value, limit = _match(value, limit)
    return where(limit > value, limit, value)


def is_nan(value: Value) -> Value:
    return value != value


def clamp(value: Value, low: float, high: float) -> Value:
    return minimum(maximum(value, low), high)


def _lane_bits(mask: Value) -> Value:
    packed = Element("lanes", "uint", mask.width)
    return Value(builder().bitcast(mask.ir, packed.llvm), packed)


def any_lane(mask: Value) -> Value:
    return _lane_bits(mask) != 0


def count_lanes(mask: Value) -> Value:
    return intrinsic("ctpop", _lane_bits(mask).to(I64))


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of equally wide vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(range(2 * low.width), high)


def fold(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine a vector's halves until `lanes` are left. The order, so the rounding, is fixed."""
    while vector.width > lanes:
        vector = combine(*vector.split(vector.width // 2))
    return vector


def reduce_each(rows: Value, count: int, combine: Callable[[Value, Value], Value]) -> Value:
    """`reduce` of each of `count` rows that lie end to end, with its bits but fewer shuffles."""
    while half := rows.width // count // 2:
        lower = [lane for lane in range(rows.width) if not lane & half]
        rows = combine(rows.shuffle(lower), rows.shuffle(lane + half for lane in lower))
    return rows


def reduce(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    return fold(vector, combine).lane(0)
