"""The signature of every operator in `torch.ops.spinkernels`.

Exported programs store these, so an argument can only ever be added, last and with a default.
Arguments mean what they do in the public function of the same name. Each operator also has an
`.out` overload, which is the form that ExecuTorch calls.
"""

from typing import NamedTuple

NAMESPACE = "spinkernels"


class Schema(NamedTuple):
    name: str
    arguments: str
    #: The results, by the names that they have as arguments of the `.out` overload.
    outputs: tuple[str, ...] = ("out",)

    @property
    def functional(self) -> str:
        return f"{self.name}({self.arguments}) -> {_returns(['Tensor'] * len(self.outputs))}"

    @property
    def out(self) -> str:
        types = [f"Tensor({alias}!)" for alias in "abc"[: len(self.outputs)]]
        outputs = ", ".join(map(" ".join, zip(types, self.outputs, strict=True)))
        return f"{self.name}.out({self.arguments}, *, {outputs}) -> {_returns(types)}"


def _returns(types: list[str]) -> str:
    return types[0] if len(types) == 1 else f"({', '.join(types)})"


_HADAMARD = (
    'Tensor x, int axis=-1, str convention="default", bool inverse=False, float? scale=None, '
    "Tensor? signs=None, int? block=None, Tensor? base=None"
)
_LAYER_NORM = (
    "Tensor x, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05"
)
# `up` is given after SwiGLU or GeGLU. `stages` and `parameters` are explained in `descriptions.py`.
_FUSED = "Tensor x, Tensor? up, Tensor[] parameters, str stages"

SCHEMAS = {
    schema.name: schema
    for schema in (
        Schema("hadamard", _HADAMARD),
        # The transpose of the matrix that `hadamard` applies for these arguments: its gradient.
        Schema("hadamard_transposed", _HADAMARD),
        Schema("hadamard_int16", 'Tensor x, int axis=-1, str convention="default"'),
        Schema("glu", "Tensor x, int axis=-1, ScalarType? dtype=None"),
        Schema("swiglu", "Tensor gate, Tensor up"),
        Schema("geglu", 'Tensor gate, Tensor up, str approximate="none"'),
        Schema("layer_norm", _LAYER_NORM),
        Schema("native_layer_norm", _LAYER_NORM, ("out", "mean", "rstd")),
        Schema("rms_norm", "Tensor x, Tensor? weight=None, float eps=1e-06"),
        Schema("transpose_copy", "Tensor x, int axis0, int axis1"),
        Schema("t_copy", "Tensor x"),
        Schema("permute_copy", "Tensor x, int[] axes"),
        Schema("quantize", "Tensor x, int bits=8, int? group=None", ("values", "scales")),
        Schema(
            "dequantize",
            "Tensor values, Tensor scales, int bits=8, int? group=None, ScalarType? dtype=None",
        ),
        Schema("fused", _FUSED),
        # A pipeline that ends in Quantize.
        Schema("fused_quantize", _FUSED, ("values", "scales")),
    )
}
