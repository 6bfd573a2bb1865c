"""Speeding up, quantising and rotating Hugging Face models. This needs the extra `models`."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"spinkernels.models needs {error.name}: run pip install '.[models]' in the folder of "
        "spinkernels' source"
    ) from error

from .acceleration import accelerate, swapped_modules
from .checkpoint import load
from .quantization import quantize
from .rotation import rotate

__all__ = ["accelerate", "load", "quantize", "rotate", "swapped_modules"]
