"""Layers. Those that torch also has extend its own, so their arguments and state dicts are its."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import stages
from . import functions


class Hadamard(nn.Module):
    """`hadamard` along `dim`. `signs` and `base` are buffers, so they are in the state dict."""

    signs: Tensor | None
    base: Tensor | None

    def __init__(
        self,
        dim: int = -1,
        *,
        convention: str = "default",
        inverse: bool = False,
        scale: float | None = None,
        signs: Any = None,
        block: int | None = None,
        base: Any = None,
    ) -> None:
        super().__init__()
        signs, base = (a.detach().cpu() if isinstance(a, Tensor) else a for a in (signs, base))
        checked = stages.Hadamard(
            convention=convention, inverse=inverse, scale=scale, signs=signs, block=block, base=base
        )
        self.dim, self.convention, self.inverse = dim, convention, inverse
        self.scale, self.block = scale, block
        for name in ("signs", "base"):
            entries = getattr(checked, name)
            self.register_buffer(
                name, None if entries is None else torch.tensor(entries.astype("float32"))
            )

    def forward(self, x: Tensor) -> Any:
        signs, base = self.signs, self.base
        run = functions.run if signs is None and base is None else functions.run_afresh
        options = (self.dim, self.convention, self.inverse, self.scale, self.block, base)
        return run("hadamard", options, None, x, signs)

    def extra_repr(self) -> str:
        names = ("dim", "convention", "inverse", "scale", "block")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, through `layer_norm`."""

    def forward(self, input: Tensor) -> Any:
        options = (self.normalized_shape, self.eps)
        return functions.run("layer_norm", options, None, input, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, through `rms_norm`. As there, `eps=None` is the machine epsilon."""

    def forward(self, x: Tensor) -> Any:
        sizes, weight, eps = self.normalized_shape, self.weight, self.eps
        if eps is None:
            eps = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
        # With one axis and a weight, `rms_norm` makes this check itself.
        if (weight is None or len(sizes) != 1) and x.shape[-len(sizes) :] != sizes:
            raise ValueError(f"x has shape {tuple(x.shape)}; it must end in {sizes}")
        if len(sizes) == 1:
            return functions.run("rms_norm", (eps,), None, x, weight)
        flat_weight = None if weight is None else weight.flatten()
        rows = x.flatten(-len(sizes))
        return functions.run("rms_norm", (eps,), None, rows, flat_weight).view(x.shape)


class GLU(nn.GLU):
    """`torch.nn.GLU`, through `glu`."""

    def forward(self, input: Tensor) -> Any:
        return functions.run("glu", (self.dim, None), None, input)
