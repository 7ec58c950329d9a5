"""The GRU without a module: layers, directions, dropout and packing, for every backend."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from fastgru import dispatch
from fastgru.backends import cpu, stock
from fastgru.dispatch import is_cpu_inference
from fastgru.dispatch.context import obstacle
from fastgru.layout import Lengths
from fastgru.plan import Plan, plan_cell, plan_gru
from fastgru.scan import scan
from fastgru.seam import Layout, Route

__all__ = ["gru", "gru_cell"]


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
    plan: Plan,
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

    if route.backend != "torch" or route.kernel:
        output, h_n = by_layers(x, h0, *weights)
    else:
        sizes = input.batch_sizes if isinstance(input, PackedSequence) else None
        if h0 is None:  # these sizes stay variable in a trace
            batch: Any = x.shape[1] if sizes is None else sizes[0]
            h0 = x.new_zeros(num_layers * directions, batch, hidden)
        # cuDNN has a backward pass only if it is told that it trains, and no double backward.
        guarded = differentiable and dispatch.is_cudnn(x, h0, *weights)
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


def gru_cell(input: Tensor, hx: Tensor | None, weights: Sequence[Tensor]) -> Tensor:
    """Return the next state of `fastgru.GRUCell`, given its two or four weights."""
    if is_cpu_inference(input, hx, weights):
        if input.dim() == 1 and (hx is None or hx.dim() == 1):
            return gru_cell(input[None], None if hx is None else hx[None], weights).squeeze(0)
        if (output := cpu.step(input, hx, weights)) is not None:
            return output
    elif hx is not None and dispatch.is_stock_cell(input) and input.dim() == hx.dim() == 2:
        return torch.gru_cell(input, hx, *weights)  # it checks the rest itself

    x, state, hidden, layout, _, differentiable, dtypes, route = plan_cell(input, hx, weights)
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
