"""Draws a call's random masks, and brings `decay` and `hold` into the form that backends take."""

from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from fastgru import _torch
from fastgru.backends.interface import Call, Layout, Multipliers
from fastgru.gru.arguments import Options


def multipliers_of(
    x: Tensor,
    call: Call,
    options: Options,
    layout: Layout,
    decay: Tensor | None,
    hold: Tensor | None,
) -> Multipliers:
    """`x`, `decay` and `hold` are time-major or packed."""
    dropout_masks = recurrent_mask = None
    if options.training and options.dropout and call.layers > 1:
        masks = [_dropout_mask(x, call, options.dropout, layout) for _ in range(call.layers - 1)]
        dropout_masks = masks[0].unsqueeze(0) if len(masks) == 1 else torch.stack(masks)
    if call.form.recurrent_mask:
        recurrent_mask = F.dropout(x.new_ones(call.state_shape), options.recurrent_dropout)
    decay, hold = _for_all_layers(decay, x), _for_all_layers(hold, x)
    if options.zoneout:
        kept = _zoneout(x, call, options)
        hold = kept if hold is None else torch.addcmul(kept, 1 - kept, hold)
    return Multipliers(decay, hold, recurrent_mask, dropout_masks)


def _for_all_layers(given: Tensor | None, x: Tensor) -> Tensor | None:
    if given is None:
        return None
    given = given.to(x.dtype)
    return given[None, ..., None, :] if given.dim() == x.dim() else given[None, ..., None, None]


def _zoneout(x: Tensor, call: Call, options: Options) -> Tensor:
    shape = (call.layers, *x.shape[:-1], call.directions, call.hidden)
    if options.training:  # several times faster than `bernoulli_` on a CPU
        return (torch.rand(shape, dtype=torch.float32, device=x.device) < options.zoneout).to(x)
    return x.new_full([1] * len(shape), options.zoneout)


def _dropout_mask(x: Tensor, call: Call, probability: float, layout: Layout) -> Tensor:
    """What `F.dropout` would multiply a layer's output by."""
    shape = (*x.shape[:-1], call.directions * call.hidden)
    padded = layout.offsets is None and layout.lengths is not None
    if not (padded and x.is_cpu) or is_compiling() or _torch.obstacle((layout.lengths,)):
        return F.dropout(
            x.new_ones(shape), probability, inplace=x.is_cpu and not _torch.in_transform()
        )
    # Draw only for live steps and in packed order, which gives `nn.GRU`'s mask on packed input.
    # NumPy finds each step's packed position several times faster than torch at these sizes.
    lengths, order = (
        tensor.numpy() for tensor in cast(Tensor, layout.lengths).sort(descending=True)
    )
    live = np.arange(shape[0])[:, None] < lengths
    positions = np.empty(live.shape, np.int64)
    positions[:, order] = live.cumsum().reshape(live.shape) - 1  # dead steps are zero already
    if not (count := int(lengths.sum())):
        return x.new_ones(shape)
    mask = F.dropout(x.new_ones(count, shape[-1]), probability, inplace=True)
    return mask.index_select(0, torch.from_numpy(positions.ravel())).view(shape)
