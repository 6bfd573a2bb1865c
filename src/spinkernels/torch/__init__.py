"""PyTorch layers and drop-in functions. Importing this registers `torch.ops.spinkernels.*`."""

from importlib.util import find_spec as _find_spec

if _find_spec("torch") is None:
    raise ImportError(
        "spinkernels.torch needs PyTorch: run pip install '.[torch]' in the folder of "
        "spinkernels' source"
    )

from .executorch_op import register_executorch_op
from .linear import Linear
from .modules import GLU, Hadamard, LayerNorm, RMSNorm

__all__ = ["GLU", "Hadamard", "LayerNorm", "Linear", "RMSNorm", "register_executorch_op"]
