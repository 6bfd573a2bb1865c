"""Fast CPU kernels for rotated, quantised transformers."""

from typing import TYPE_CHECKING, Any

from . import startup as _startup  # noqa: F401

# isort: split
from . import source_files as _source_files  # noqa: F401
from .ops.fuse import Pipeline, fuse
from .ops.gates import geglu, glu, swiglu
from .ops.hadamard import hadamard, hadamard_int16, hadamard_matrix
from .ops.linear import linear
from .ops.norms import layer_norm, native_layer_norm, rms_norm
from .ops.quantize import Quantized, dequantize, fake_quantize, quantize
from .ops.rounding import quantize_weight
from .ops.stages import GLU, GeGLU, Hadamard, LayerNorm, Linear, Quantize, RMSNorm, SwiGLU
from .ops.transpose import permute_copy, t_copy, transpose_copy
from .ops.weights import QuantizedWeight
from .runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from .files.store import load, save

__version__ = "0.1.0"

__all__ = [
    "GLU",
    "GeGLU",
    "Hadamard",
    "LayerNorm",
    "Linear",
    "Pipeline",
    "Quantize",
    "Quantized",
    "QuantizedWeight",
    "RMSNorm",
    "SwiGLU",
    "dequantize",
    "fake_quantize",
    "fuse",
    "geglu",
    "get_num_threads",
    "glu",
    "hadamard",
    "hadamard_int16",
    "hadamard_matrix",
    "layer_norm",
    "linear",
    "load",
    "native_layer_norm",
    "permute_copy",
    "quantize",
    "quantize_weight",
    "rms_norm",
    "save",
    "set_num_threads",
    "swiglu",
    "t_copy",
    "transpose_copy",
]


def __getattr__(name: str) -> Any:
    # The file formats would add a fifth to the time that this import takes.
    if name not in ("load", "save"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .files import store

    return getattr(store, name)
