"""The stages that `fuse` chains. Each takes its function's options as keywords."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from ..runtime.plan import Spec
from ..simd.elements import Element
from . import checks
from .arrays import as_array, spec_of
from .backends import backend_for
from .declarations import OPS, Op
from .gates import GLU_STEP, SWIGLU_STEP, geglu_step
from .hadamard import Settings, checked_base, checked_signs, hadamard_step
from .linear import bias_spec, check_weight, tokens_step
from .norms import LAYER_NORM_EPS, RMS_NORM_EPS, as_sizes, checked_eps, norm_step, normalized_sizes
from .quantize import checked_format, quantize_step
from .rows import Step
from .weights import QuantizedWeight

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage:
    """Options are checked when a stage is made, and against the row length when it first runs."""

    #: The fields that hold arrays, in the order that the kernel takes them.
    _parameters: ClassVar[tuple[str, ...]] = ()

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        """The kernel stage for rows that arrive with this shape."""
        raise NotImplementedError

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name), field.default) for field in fields(self))
        options = (
            f"{name}={brief_repr(value)}"
            for name, value, default in values
            if type(value) is not type(default) or value != default
        )
        return f"{type(self).__name__}({', '.join(options)})"


def brief_repr(value: Any) -> str:
    """An array is shown by its dtype and shape."""
    if isinstance(value, type):
        return value.__name__
    if getattr(value, "ndim", 0):
        return f"<{value.dtype} {'x'.join(map(str, value.shape))}>"
    return f"<list of {len(value)}>" if isinstance(value, list) and len(value) > 8 else repr(value)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLU(Stage):
    """`glu`, as the first stage. `dtype` is the type of the pipeline's result."""

    dtype: Any = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            checks.requested_dtype(self.dtype)

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        return GLU_STEP


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SwiGLU(Stage):
    """`swiglu`, as the first stage. The pipeline then takes `gate` and `up`."""

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        return SWIGLU_STEP


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeGLU(Stage):
    """`geglu`, as the first stage. The pipeline then takes `gate` and `up`."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        geglu_step(self.approximate)

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        return geglu_step(self.approximate)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerNorm(Stage):
    """`layer_norm` over the last axis."""

    normalized_shape: int | Sequence[int] | None = None
    weight: Any = None
    bias: Any = None
    eps: float = LAYER_NORM_EPS
    _parameters = ("weight", "bias")

    def __post_init__(self) -> None:
        checked_eps(self.eps)
        if self.normalized_shape is not None and len(as_sizes(self.normalized_shape)) != 1:
            raise ValueError(
                f"normalized_shape is {self.normalized_shape}; a pipeline works along one axis"
            )

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        weight, bias = parameters
        sizes = normalized_sizes(self.normalized_shape, shape[-1:])
        return norm_step(sizes, self.eps, centres=True, weight=weight, bias=bias)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RMSNorm(Stage):
    """`rms_norm`."""

    weight: Any = None
    eps: float = RMS_NORM_EPS
    _parameters = ("weight",)

    def __post_init__(self) -> None:
        checked_eps(self.eps)

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        return norm_step(shape[-1:], self.eps, centres=False, weight=parameters[0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Hadamard(Stage):
    """`hadamard` along the last axis. It keeps its own copies of `signs` and `base`."""

    convention: str = "default"
    inverse: bool = False
    scale: float | None = None
    signs: Any = None
    block: int | None = None
    base: Any = None
    _parameters = ("signs",)

    def __post_init__(self) -> None:
        if self.signs is not None:
            object.__setattr__(self, "signs", checked_signs(self.signs).astype(checks.FLOAT32))
        if self.base is not None:
            object.__setattr__(self, "base", as_array(self.base, "base").copy())
        self._settings()

    def _settings(self) -> Settings:
        base = None if self.base is None else checked_base(self.base)
        return Settings(self.convention, self.inverse, self.scale, self.block, base).checked()

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        settings = self._settings() if all(shape) else Settings(block=1)
        return hadamard_step(settings, shape[-1], parameters[0], compute)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantize(Stage):
    """`quantize`, as the last stage. The pipeline then returns a `Quantized`."""

    bits: int = 8
    group: int | None = None

    def __post_init__(self) -> None:
        checked_format(self.bits, self.group)

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        return quantize_step(shape, self.bits, self.group)[0]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Linear(Stage):
    """`linear`, as the last stage. `weight` is a `QuantizedWeight`."""

    weight: QuantizedWeight
    bias: Any = None
    _parameters = ("_signs",)

    def __post_init__(self) -> None:
        check_weight(self.weight, "weight")
        if self.bias is not None and not backend_for(self.bias):
            bias_spec(spec_of(as_array(self.bias, "bias")), len(self.weight))

    @property
    def _signs(self) -> Any:
        return self.weight.signs

    def _step(self, shape: Shape, compute: Element, parameters: Sequence[Spec | None]) -> Step:
        columns, block, _ = self.weight.basis
        return tokens_step(shape, self.weight.shape[1], columns, block, compute)


#: The stage of each op that has one. Pickles name these classes, so they stay in this module.
STAGES: dict[str, type[Stage]] = {
    "hadamard": Hadamard,
    "glu": GLU,
    "swiglu": SwiGLU,
    "geglu": GeGLU,
    "layer_norm": LayerNorm,
    "rms_norm": RMSNorm,
    "quantize": Quantize,
}


def op_of(stage: Stage) -> Op:
    for name, kind in STAGES.items():
        if isinstance(stage, kind):
            return OPS[name]
    raise TypeError(f"{stage} is not an operator, so it cannot be traced or exported")


def keywords_of(stage: Stage) -> dict[str, Any]:
    return {field.name: getattr(stage, field.name) for field in fields(stage)}


def parameters_of(stage: Stage) -> dict[str, Any]:
    """Each array, or None, in the order that the kernel takes them."""
    return {name: getattr(stage, name) for name in stage._parameters}
