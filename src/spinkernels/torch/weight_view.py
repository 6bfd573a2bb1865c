"""What `Linear.weight` gives to code that was written for a float layer.

Models read a layer's `weight` for its dtype on every call, or pass it to `F.linear` themselves, as
`nn.MultiheadAttention` does. Neither should cost a dequantisation. A tensor subclass also turns
off torch's fused transformer layers, which would go around the kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

READ_ONLY = "a quantised layer's weight is read-only; change or tie it before quantising"

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_WRITERS = ("__setitem__", "__set__")
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class WeightView(Tensor):
    """It is read-only, and holds no values until a function needs them."""

    layer: Any

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "WeightView":
        # Whatever gets past `__torch_function__` sees NaN, and not a plausible number.
        filler = torch.full((), math.nan, dtype=dtype, device=layer.codes.device)
        view: WeightView = filler.expand(layer.out_features, layer.in_features).as_subclass(cls)
        view.layer = layer
        return view

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _NEEDS_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            # A plain copy would swallow such writes as `weight.data.copy_(...)`.
            data = _floats(args[0]).as_subclass(cls)
            data.layer = args[0].layer
            return data
        if func is functional.linear and len(args) > 1 and isinstance(args[1], cls):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return args[1].layer._multiply(_floats(args[0]), bias)
        if func is functional.multi_head_attention_forward and _redispatch:
            return _redispatch(func, types, args, kwargs)
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        target = (args[0] if args else kwargs.get("tensor")) if writes else kwargs.get("out")
        if isinstance(target, cls):
            raise TypeError(READ_ONLY)
        return func(*_floats(args), **{key: _floats(value) for key, value in kwargs.items()})


def _floats(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_floats, value))
    return value.layer._dequantized() if isinstance(value, WeightView) else value
