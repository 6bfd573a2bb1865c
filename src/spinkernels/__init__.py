"""Fast CPU kernels for rotated, quantised transformers."""

from . import startup as _startup  # noqa: F401
from .ops.fuse import Pipeline, fuse
from .ops.gates import geglu, glu, swiglu
from .ops.hadamard import hadamard, hadamard_int16, hadamard_matrix
from .ops.norms import layer_norm, native_layer_norm, rms_norm
from .ops.quantize import Quantized, dequantize, quantize
from .ops.stages import GLU, GeGLU, Hadamard, LayerNorm, Quantize, RMSNorm, SwiGLU
from .ops.transpose import permute_copy, t_copy, transpose_copy
from .runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "GLU",
    "GeGLU",
    "Hadamard",
    "LayerNorm",
    "Pipeline",
    "Quantize",
    "Quantized",
    "RMSNorm",
    "SwiGLU",
    "dequantize",
    "fuse",
    "geglu",
    "get_num_threads",
    "glu",
    "hadamard",
    "hadamard_int16",
    "hadamard_matrix",
    "layer_norm",
    "native_layer_norm",
    "permute_copy",
    "quantize",
    "rms_norm",
    "set_num_threads",
    "swiglu",
    "t_copy",
    "transpose_copy",
]
