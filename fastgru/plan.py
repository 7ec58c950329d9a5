"""Turns a call's arguments into a checked plan, which `functional` runs and `explain` reports."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import PackedSequence

from fastgru import dispatch
from fastgru.arguments import autocast_dtypes, check_alike, check_weights
from fastgru.backends import stock
from fastgru.dispatch.context import any_autocast
from fastgru.layout import Lengths, check_lengths, check_reset, packed_layout
from fastgru.seam import Layout, Route


class Plan(NamedTuple):
    x: Tensor  # time-major or packed; a cell's has no time axis
    h0: Tensor | None
    hidden: int
    layout: Layout
    host_lengths: Tensor | None  # if `nn.GRU` could pack by them
    differentiable: bool
    dtypes: tuple[torch.dtype, torch.dtype] | None  # under autocast: to compute from, to return
    route: Route


def _route(
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    directions: int,
    layout: Layout,
    beyond_stock: bool,
    layers: int = 1,
    drops: bool = False,
    is_cell: bool = False,
) -> tuple[bool, tuple[torch.dtype, torch.dtype] | None, Route]:
    """Whether backward may follow, the dtypes under autocast, and the route."""
    dtypes = autocast_dtypes(x, h0, weights) if any_autocast() else None
    training = check_alike(x, weights if h0 is None else (h0, *weights), dtypes is None)
    training = training and is_grad_enabled()
    if dtypes is not None and x.dtype is not dtypes[0]:
        x = x[:0].to(dtypes[0])  # the choice reads its dtype and features, not its values
    # cuDNN draws other masks than a kernel, and a checkpoint's first pass runs without gradients.
    as_training = training or drops
    route = dispatch.choose(
        x, h0, weights, directions, layout, as_training, beyond_stock, layers, is_cell
    )
    return training, dtypes, route


def plan_gru(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: stock.Options,
    batch_first: bool,
    lengths: Lengths | None,
    reset: Tensor | None,
) -> Plan:
    """Check a call's arguments, bring them into time-major form and choose its route."""
    bias, layers, dropout, training, bidirectional = options
    host_lengths = None
    if isinstance(input, PackedSequence):
        x = input.data
        if lengths is not None:
            raise ValueError("a PackedSequence has its own lengths; do not pass lengths as well")
        if x.dim() != 2:
            raise RuntimeError(f"packed input must have 2 dimensions, got {x.dim()}")
        layout = packed_layout(input)
        if reset is not None:
            packed_reset = reset.data if isinstance(reset, PackedSequence) else reset
            reset = check_reset(packed_reset, x, bidirectional)
    else:
        x, rank = input, input.dim()
        if rank != 3 and rank != 2:
            raise ValueError(f"GRU: Expected input to be 2D or 3D, got {rank}D instead")
        if hx is not None and hx.dim() != rank:
            raise RuntimeError(f"for {rank}-D input, hx should also be {rank}-D, not {hx.dim()}-D")
        if reset is not None:
            reset = check_reset(reset, x, bidirectional)
            reset = reset.unsqueeze(1) if rank == 2 else reset.t() if batch_first else reset
        if rank == 2:
            x, hx = x.unsqueeze(1), None if hx is None else hx.unsqueeze(1)
            lengths = None if lengths is None else torch.as_tensor(lengths).reshape(-1)
        elif batch_first:
            x = x.transpose(0, 1)
        steps, batch, _ = x.shape
        if lengths is not None:
            lengths, host_lengths = check_lengths(lengths, batch, steps, x.device)
        layout = Layout(steps, batch, None, lengths)
    if reset is not None:
        layout = layout._replace(reset=reset.clone(memory_format=torch.contiguous_format))

    directions = 2 if bidirectional else 1
    hidden = check_weights(weights, x.shape[-1], bias, layers, directions)
    if x.dtype is not weights[0].dtype and not any_autocast():
        raise ValueError(f"GRU: the input is {x.dtype}, but the weights are {weights[0].dtype}")
    if hx is not None:
        expected = (layers * directions, layout.batch, hidden)
        if hx.shape != expected:
            raise RuntimeError(f"Expected hidden size {expected}, got {list(hx.shape)}")
        if isinstance(input, PackedSequence) and input.sorted_indices is not None:
            hx = hx.index_select(1, input.sorted_indices)
    if layout.steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    beyond_stock = reset is not None or (lengths is not None and host_lengths is None)
    drops = training and dropout > 0 and layers > 1
    choice = _route(x, hx, weights, directions, layout, beyond_stock, layers, drops)
    return Plan(x, hx, hidden, layout, host_lengths, *choice)


def plan_cell(input: Tensor, hx: Tensor | None, weights: Sequence[Tensor]) -> Plan:
    """Check a cell's arguments, give them a batch axis and choose the route."""
    x, rank = input, input.dim()
    if rank != 2 and rank != 1:
        raise ValueError(f"GRUCell: Expected input to be 1D or 2D, got {rank}D instead")
    if hx is not None and hx.dim() not in (1, 2):
        raise ValueError(f"GRUCell: Expected hidden to be 1D or 2D, got {hx.dim()}D instead")
    if rank == 1:
        x, hx = x.unsqueeze(0), None if hx is None else hx.unsqueeze(0)
    batch, features = x.shape
    hidden = check_weights(weights, features, len(weights) > 2, 1, 1)
    if hx is not None and hx.shape != (batch, hidden):
        raise RuntimeError(f"Expected hidden size {(batch, hidden)}, got {list(hx.shape)}")
    layout = Layout(1, batch)
    choice = _route(x, hx, weights, 1, layout, False, is_cell=True)
    return Plan(x, hx, hidden, layout, None, *choice)
