"""Runs a planned call: from the caller's form of the tensors to a route's, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru.backends.interface import DENSE, NO_MULTIPLIERS, Call, Kind, Layout, Results
from fastgru.backends.torch import frozen, onnx, reference, stock
from fastgru.gru import compiled, eager, transforms
from fastgru.gru.arguments import OptionValues, PerStep
from fastgru.gru.layout import Lengths, packed_layout, refuse_if_captured, send
from fastgru.gru.multipliers import multipliers_of
from fastgru.gru.op import Operands
from fastgru.gru.plan import Plan, plan_of
from fastgru.gru.spec import Spec


def _loop(call: Call, *operands: *Operands) -> Results:
    return (frozen.stack if call.frozen else reference.stack)(call, *operands)


_STOCK = Kind.STOCK  # looking up a member is slow in Python 3.11
_WITHOUT_STACK: dict[Kind, Callable[..., Results]] = {
    Kind.COMPILED: compiled.stack,
    Kind.TRANSFORMED: transforms.stack,
    Kind.ONNX: onnx.stack,
    Kind.LOOP: _loop,
    Kind.STOCK: _loop,  # to differentiate cuDNN twice
}


def run(
    input: Any,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: OptionValues,
    lengths: Lengths | None,
    per_step: PerStep | None,
) -> tuple[Any, Any]:
    """The output and h_n, which is None for a cell."""
    plan, checked = plan_of(input, hx, weights, options, lengths, per_step)
    if stack := plan.fast_path:  # a streaming step is so short that the rest would show
        return stack.forward(input, hx, weights, DENSE, NO_MULTIPLIERS, None)
    return run_plan(plan, input, hx, weights, checked, per_step)


def run_plan(
    plan: Plan,
    input: Any,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    per_step: PerStep | None,
) -> tuple[Any, Any]:
    spec, x, sizes = plan.spec, input, None
    if spec.call.packed_positions is not None:
        x, sizes, order, inverse = input
        if hx is not None and order is not None:
            hx = hx.index_select(1, order)
    elif spec.unbatched:
        x, hx = x.unsqueeze(-2), None if hx is None else hx.unsqueeze(-2)

    if plan.route.kind is _STOCK:
        output, h_n = _on_stock(plan, x, hx, weights, sizes, lengths)
    else:
        output, h_n = _on_stack(plan, x, hx, weights, sizes, lengths, per_step)
    if spec.autocast is not None:
        output, h_n = _cast(spec.autocast.results, output, h_n)

    if sizes is not None:
        h_n = h_n if inverse is None or h_n is None else h_n.index_select(1, inverse)
        return PackedSequence._make((output, sizes, order, inverse)), h_n
    if spec.unbatched:
        return output.squeeze(-2), None if h_n is None else h_n.squeeze(-2)
    return output, h_n


def _on_stack(
    plan: Plan,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    sizes: Tensor | None,
    lengths: Tensor | None,
    per_step: PerStep | None,
) -> Results:
    spec, call, layout, multipliers = plan.spec, plan.spec.call, DENSE, NO_MULTIPLIERS
    if spec.batch_first:
        x = x.transpose(0, 1)
    if spec.autocast is not None:
        if call.cell and x.is_cuda:  # einsum takes autocast's cached copy: a loop keeps only one
            weights = [torch.einsum("...->...", weight) for weight in weights]
        x, h0 = _cast(call.dtype, x, h0)
        weights = weights if call.frozen else _cast(call.dtype, *weights)
    if sizes is not None:
        layout = packed_layout(sizes, call.batch, call.device)
    elif lengths is not None:
        layout = Layout(lengths=send(lengths, call.device))
    if per_step is not None or spec.needs_random_masks:
        reset, decay, hold = (_time_major(spec, tensor) for tensor in per_step or PerStep())
        if reset is not None:
            refuse_if_captured(reset, "reset", call.device)
            own = send(reset, call.device).clone(memory_format=torch.contiguous_format)
            layout = layout._replace(reset=own)
        multipliers = multipliers_of(x, call, spec.options, layout, decay, hold)

    if plan.stack is None:
        output, h_n = _WITHOUT_STACK[plan.route.kind](call, x, h0, weights, layout, multipliers)
    elif plan.node is None:
        output, h_n = plan.stack.forward(x, h0, weights, layout, multipliers, None)
    else:
        output, h_n = eager.stack(plan.node, x, h0, weights, layout, multipliers)
    # In place, since the output of `nn.GRU` is no view.
    return output.transpose_(0, 1) if spec.batch_first else output, h_n


def _on_stock(
    plan: Plan,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    sizes: Tensor | None,
    lengths: Tensor | None,
) -> Results:
    spec, call = plan.spec, plan.spec.call
    dropout = float(spec.options.dropout) if spec.needs_random_masks else 0.0
    # cuDNN has a backward pass only if it is told that it trains, and no double backward.
    cudnn_backward = plan.on_cudnn and call.needs is not None
    training = spec.options.training or cudnn_backward
    output, h_n = stock.stack(
        call, x, h0, weights, sizes, lengths, spec.batch_first, dropout, training
    )
    if not cudnn_backward or dropout:  # cuDNN's masks cannot be drawn again
        return output, h_n

    def recompute(x: Tensor, h0: Tensor | None, *weights: Tensor) -> Results:
        return _on_stack(plan, x, h0, weights, sizes, lengths, None)

    return stock.SecondOrder.apply(recompute, output, h_n, x, h0, *weights)


def _time_major(spec: Spec, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if spec.unbatched:
        return tensor.unsqueeze(1)
    return tensor.transpose(0, 1) if spec.batch_first else tensor


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]
