"""SpinQuant's rotations, with Hadamard matrices or the user's own.

Where activations x become Qx, a layer that writes them needs QW, and one that reads them needs WQᵀ.
Those are the same transform, along axis 0 and along axis 1 of W.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import Hadamard, fuse, hadamard
from ..matrices import conventions
from .acceleration import Model
from .architectures import check_activation, check_model, check_modules, check_weights
from .matrices import checked_matrices, digest
from .modules import GATES, RotatedMLP
from .record import CONFIG_KEY, ROTATIONS, UNFINISHED, Record, new_record, widths

#: Rotates a tensor in place along an axis. None leaves it as it is.
Rotation: TypeAlias = Callable[[Tensor, int], None] | None

#: Takes the place of `hidden_act` with R4. Stock transformers knows no such activation, so every
#: way of building the model fails there, with this text as the error.
R4_ACTIVATION = "this model has an online Hadamard rotation: use spinkernels.models.load"
#: Starts the name of a buffer in each MLP with R4. By it, `load_state_dict` refuses to move weights
#: between models whose down projections expect different inputs.
R4_MARKER = "online_hadamard_"

# Bounds the float32 copy of an embedding table.
_ROWS_AT_ONCE = 4096


def rotate(
    model: Model,
    rotations: Iterable[str] | Mapping[str, Any] = ROTATIONS,
    seed: int = 0,
    *,
    convention: str = "default",
    progress: bool = False,
) -> Model:
    """Rotate a Llama, Mistral, Qwen2 or Qwen3 causal language model, in place, and return it.

    R1 rotates the residual stream, R2 each value head, and R4 the input of each down projection,
    at run time. The logits stay the same, to rounding. `seed` picks the signs of R1 and R2,
    and `convention` the Hadamard matrices.

    `{"R1": matrix, "R2": [one for each layer], "R4": None}` gives your own orthogonal matrices,
    by which activations become `x @ matrix`. None keeps the Hadamard matrix.

    A model that cannot be rotated is refused before anything changes.
    """
    check_model(model)
    if hasattr(rotations, "keys"):
        # A `ParameterDict` is no `Mapping`, so it would pass for a list of names.
        rotations = dict(cast(Mapping[str, Any], rotations))
    record = new_record(model.config, rotations, seed, convention)
    own = checked_matrices(rotations, model.config)
    record = replace(record, matrices={name: digest(matrices) for name, matrices in own.items()})
    check_activation(record)
    check_modules(model)
    check_weights(model)

    _detach_config(model)
    setattr(model.config, CONFIG_KEY, UNFINISHED)
    if "R1" in record.blocks:
        _untie_embeddings(model)
    _rotate_weights(model, record, own, progress)
    if "R4" in record.blocks:
        install_r4(model, record)
    record.write(model.config)
    return model


def install_r4(model: Any, record: Record) -> None:
    """Make each MLP rotate its gated activations, as its down projection already expects."""
    block = record.blocks["R4"]
    stage = Hadamard(convention=record.convention, block=block)
    mlps = [layer.mlp for layer in model.model.layers]
    pipeline = fuse(*GATES[type(mlps[0].act_fn)].stages, stage)
    for mlp in mlps:
        del mlp.act_fn
        mlp.__class__ = RotatedMLP
        mlp.gate_and_rotate = pipeline
        marker = torch.ones(1, dtype=torch.uint8, device=mlp.down_proj.weight.device)
        mlp.register_buffer(f"{R4_MARKER}{record.convention}_{block}", marker)
    model.config.hidden_act = R4_ACTIVATION


def _detach_config(model: Any) -> None:
    """Other models may have been built from the same config, and they are not rotated."""
    shared, own = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own


def _untie_embeddings(model: Any) -> None:
    """The final norm is folded into the head alone, so the two tables come to differ."""
    head = model.lm_head.weight
    if head.data_ptr() == model.model.embed_tokens.weight.data_ptr():
        model.lm_head.weight = nn.Parameter(head.detach().clone(), head.requires_grad)
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


# Unlike no_grad, this can also write to weights that were made in inference mode.
@torch.inference_mode()
def _rotate_weights(
    model: Any, record: Record, own: dict[str, list[Tensor]], progress: bool
) -> None:
    decoder, width = model.model, widths(model.config)

    def rotation(name: str, layer: int = 0) -> Rotation:
        if name in own:
            return partial(_multiply, own[name][layer])
        return _hadamard(record, name, width[name], layer) if name in record.blocks else None

    r1, r4 = rotation("R1"), rotation("R4")
    _update(decoder.embed_tokens.weight, reads=r1)
    for index, layer in enumerate(tqdm(decoder.layers, "Rotating layers", disable=not progress)):
        attention, mlp = layer.self_attn, layer.mlp
        r2 = rotation("R2", index)
        gain = _take_gain(layer.input_layernorm) if r1 else None
        _update_linear(attention.q_proj, gain=gain, reads=r1)
        _update_linear(attention.k_proj, gain=gain, reads=r1)
        _update_linear(attention.v_proj, gain=gain, reads=r1, writes=r2)
        _update_linear(attention.o_proj, reads=r2, writes=r1)
        gain = _take_gain(layer.post_attention_layernorm) if r1 else None
        _update_linear(mlp.gate_proj, gain=gain, reads=r1)
        _update_linear(mlp.up_proj, gain=gain, reads=r1)
        _update_linear(mlp.down_proj, reads=r4, writes=r1)
    _update_linear(model.lm_head, gain=_take_gain(decoder.norm) if r1 else None, reads=r1)


def _multiply(matrix: Tensor, x: Tensor, axis: int) -> None:
    heads = torch.unflatten(x.movedim(axis, -1), -1, (-1, len(matrix)))
    heads.copy_(heads.double() @ matrix)


def _hadamard(record: Record, name: str, width: int, layer: int) -> Rotation:
    block, convention = record.blocks[name], record.convention
    signs, scale = None if name == "R4" else record.signs(name, width, layer), None
    if convention == "executorch":
        # Its transform is not orthonormal. R4 keeps the gain at run time, so the weight undoes it.
        order = conventions.require_base(block, convention).order
        scale = (block * order if name == "R4" else block) ** -0.5

    def apply(x: Tensor, axis: int) -> None:
        # Every head has the same signs, because query heads share value heads.
        tiled = None if signs is None else np.tile(signs, x.shape[axis] // len(signs))
        hadamard(x, axis, convention=convention, scale=scale, signs=tiled, block=block, out=x)

    return apply


def _take_gain(norm: Any) -> Tensor:
    """An RMS norm commutes with a rotation only once its weight has moved to the next layers."""
    gain: Tensor = norm.weight.to("cpu", copy=True)
    norm.weight.fill_(1)
    return gain


def _update_linear(
    linear: Any, *, gain: Tensor | None = None, reads: Rotation = None, writes: Rotation = None
) -> None:
    _update(linear.weight, gain=gain, reads=reads, writes=writes)
    if linear.bias is not None:
        _update(linear.bias, writes=writes)


def _update(
    weight: Tensor, *, gain: Tensor | None = None, reads: Rotation = None, writes: Rotation = None
) -> None:
    """Apply every change to a copy of at least float32, so that a half weight is rounded once."""
    if not (reads or writes):
        return
    for rows in [weight] if writes else torch.split(weight, _ROWS_AT_ONCE):
        wide = rows.to("cpu", torch.promote_types(rows.dtype, torch.float32), copy=True)
        if gain is not None:
            wide *= gain
        if reads:
            reads(wide, 1)
        if writes:
            writes(wide, 0)
        rows.copy_(wide)
