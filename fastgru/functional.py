"""The GRU without a module: layers, directions, dropout and packing, for every backend."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from fastgru import dispatch
from fastgru.arguments import autocast_dtypes, check_alike, check_weights
from fastgru.backends import cpu, stock
from fastgru.dispatch import is_cpu_inference
from fastgru.dispatch.context import any_autocast, obstacle
from fastgru.layout import Lengths, check_lengths, check_reset, packed_layout
from fastgru.scan import scan
from fastgru.seam import Layout, Route

__all__ = ["gru", "gru_cell"]

# x (time-major or packed), h0, hidden size, layout, lengths on the host, training, autocast, route
_Plan = tuple[Tensor, Tensor | None, int, Layout, Tensor | None, bool, Any, Route]


def _route(
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    directions: int,
    layout: Layout,
    beyond_stock: bool,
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
    route = dispatch.choose(x, h0, weights, directions, layout, as_training, beyond_stock, is_cell)
    return training, dtypes, route


def plan_gru(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: stock.Options,
    batch_first: bool,
    lengths: Lengths | None,
    reset: Tensor | None,
) -> _Plan:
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
    choice = _route(x, hx, weights, directions, layout, beyond_stock, drops=drops)
    return x, hx, hidden, layout, host_lengths, *choice


def _dropout(x: Tensor, probability: float, layout: Layout) -> Tensor:
    padded = layout.offsets is None and layout.lengths is not None
    if not (padded and x.is_cpu) or is_compiling() or obstacle((layout.lengths,)):
        return F.dropout(x, probability)
    # Draw for live steps alone and in packed order, which gives the mask of stock on packed input.
    # NumPy finds each step's packed position several times faster than torch at these sizes.
    lengths, order = (
        tensor.numpy() for tensor in cast(Tensor, layout.lengths).sort(descending=True)
    )
    live = np.arange(layout.steps)[:, None] < lengths
    positions = np.empty(live.shape, np.int64)
    positions[:, order] = live.cumsum().reshape(live.shape) - 1  # dead steps are zero already
    if not (count := int(lengths.sum())):
        return x
    mask = F.dropout(x.new_ones(count, x.shape[2]), probability, inplace=True)
    return x * mask.index_select(0, torch.from_numpy(positions.ravel())).view(x.shape)


def _layers(
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layers: int,
    directions: int,
    dropout: float,
    layout: Layout,
    route: Route,
    training: bool,
) -> tuple[Tensor, Tensor]:
    if layers == 1:
        return scan(x, h0, weights, directions, layout, route, training)
    count = len(weights) // layers
    states = [None] * layers if h0 is None else h0.chunk(layers)
    finals = []
    for layer, state in enumerate(states):
        if layer and dropout:
            x = _dropout(x, dropout, layout)
        own = weights[layer * count : (layer + 1) * count]
        x, h_n = scan(x, state, own, directions, layout, route, training)
        finals.append(h_n)
    return x, torch.cat(finals)


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def gru(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    bias: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    training: bool = False,
    bidirectional: bool = False,
    batch_first: bool = False,
    *,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
) -> tuple[Any, Tensor]:
    """Return the output and h_n of `fastgru.GRU`, given its weights.

    `weights` is in the order of `nn.GRU.parameters()`: for each layer and then each direction,
    `weight_ih, weight_hh` and, with `bias`, `bias_ih, bias_hh`. Dropout applies when `training`.
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must lie between 0 and 1, got {dropout}")
    if not training or num_layers == 1:
        dropout = 0.0
    directions = 2 if bidirectional else 1
    count = (4 if bias else 2) * num_layers * directions
    plain = lengths is None and reset is None and not dropout and len(weights) == count > 0
    if (
        plain
        and type(input) is Tensor
        and input.dim() == 3
        and is_cpu_inference(input, hx, weights)
    ):
        x = input.transpose(0, 1) if batch_first else input
        if results := cpu.infer(x, hx, weights, num_layers, directions):
            return (results[0].transpose_(0, 1), results[1]) if batch_first else results

    options = (bias, num_layers, dropout, training, bidirectional)
    plan = plan_gru(input, hx, weights, options, batch_first, lengths, reset)
    return _run(plan, input, weights, options, batch_first)


def _run(
    plan: _Plan,
    input: Tensor | PackedSequence,
    weights: Sequence[Tensor],
    options: stock.Options,
    batch_first: bool,
) -> tuple[Any, Tensor]:
    x, h0, hidden, layout, host_lengths, differentiable, dtypes, route = plan
    bias, num_layers, dropout, training, bidirectional = options
    directions = 2 if bidirectional else 1
    turned = batch_first and isinstance(input, Tensor) and input.dim() == 3

    def by_layers(x: Tensor, h0: Tensor | None, *weights: Tensor) -> tuple[Tensor, Tensor]:
        if dtypes is not None:
            x, h0, *weights = _cast(dtypes[0], x, h0, *weights)  # type: ignore[assignment]
        output, h_n = _layers(
            x, h0, weights, num_layers, directions, dropout, layout, route, differentiable
        )
        return output.transpose_(0, 1) if turned else output, h_n  # in place: stock's is no view

    if route.backend != "torch" or route.kernel == dispatch.LOOP:
        output, h_n = by_layers(x, h0, *weights)
    else:
        sizes = input.batch_sizes if isinstance(input, PackedSequence) else None
        if h0 is None:  # these sizes stay variable in a trace
            batch: Any = x.shape[1] if sizes is None else sizes[0]
            h0 = x.new_zeros(num_layers * directions, batch, hidden)
        # cuDNN has a backward pass only if it is told that it trains, and no double backward.
        guarded = differentiable and dispatch.is_cudnn(route, x)
        options = (bias, num_layers, dropout, training or guarded, bidirectional)
        given = cast(Tensor, input) if turned else x
        output, h_n = stock.gru(given, h0, weights, options, turned, sizes, host_lengths)
        if guarded and not dropout:
            output, h_n = stock.SecondOrder.apply(by_layers, output, h_n, x, h0, *weights)
    if dtypes is not None:
        output, h_n = _cast(dtypes[1], output, h_n)

    if isinstance(input, PackedSequence):
        if input.unsorted_indices is not None:
            h_n = h_n.index_select(1, input.unsorted_indices)
        return PackedSequence(output, *input[1:]), h_n
    if input.dim() == 2:
        return output.squeeze(1), h_n.squeeze(1)
    return output, h_n


def plan_cell(
    input: Tensor, hx: Tensor | None, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor | None, int, Layout, bool, Any, Route]:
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
    return x, hx, hidden, layout, *_route(x, hx, weights, 1, layout, False, is_cell=True)


def gru_cell(input: Tensor, hx: Tensor | None, weights: Sequence[Tensor]) -> Tensor:
    """Return the next state of `fastgru.GRUCell`, given its two or four weights."""
    if is_cpu_inference(input, hx, weights):
        if input.dim() == 1 and (hx is None or hx.dim() == 1):
            return gru_cell(input[None], None if hx is None else hx[None], weights).squeeze(0)
        if (output := cpu.step(input, hx, weights)) is not None:
            return output

    x, state, hidden, layout, differentiable, dtypes, route = plan_cell(input, hx, weights)
    if route.backend == "torch" and route.kernel != dispatch.LOOP:
        if state is None:
            state = torch.zeros(x.shape[0], hidden, dtype=x.dtype, device=x.device)
        output = torch.gru_cell(x, state, *weights)
    else:
        if dtypes is not None:
            if x.is_cuda:  # einsum takes autocast's cached copy, so a loop keeps one and not many
                weights = [torch.einsum("...->...", weight) for weight in weights]
            x, state, *weights = _cast(dtypes[0], x, state, *weights)
        h0 = None if state is None else state.unsqueeze(0)
        output, _ = scan(x.unsqueeze(0), h0, weights, 1, layout, route, differentiable)
        output = torch.ops.aten._unsafe_view(output, output.shape[1:])  # stock's is no view
    if dtypes is not None:
        output = output.to(dtypes[1])
    return output if x.dim() == input.dim() else output.squeeze(0)
