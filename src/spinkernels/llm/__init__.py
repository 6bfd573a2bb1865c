"""Compressing and running language models, with neither torch nor transformers."""

from importlib.util import find_spec

for _library in ("tokenizers", "huggingface_hub", "jinja2", "platformdirs"):
    if find_spec(_library) is None:
        raise ImportError(
            f"spinkernels.llm needs {_library}: run pip install '.[llm]' in the folder of "
            "spinkernels' source"
        )

from .cache import Cache
from .compression import compress
from .model import Model, load

__all__ = ["Cache", "Model", "compress", "load"]
