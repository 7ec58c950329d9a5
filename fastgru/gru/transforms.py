"""The stack under `torch.func`'s `grad`, `vjp` and `vmap`, on a kernel below the transforms.

A mapped axis joins the batch where all its members share the weights, and is looped over otherwise.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgru import _snapshots, _torch
from fastgru.backends.interface import Call, Layout, Multipliers, Needs
from fastgru.gru import operands as flat
from fastgru.gru.operands import DIFFERENTIABLE, SINGLE, Operands, Settings

# Where each operand has its rows. The results have theirs where x does.
_ROWS = Operands(
    x=-2,
    h0=-2,
    offsets=None,
    lengths=-1,
    reset=-1,
    decay=-3,
    hold=-3,
    recurrent_mask=-2,
    dropout_masks=-2,
    weights=(),
)


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> tuple[Tensor, Tensor | None]:
    tensors = Operands.of(x, h0, weights, layout, multipliers).flat()
    training = any(tensor is not None and _torch.takes_gradient(tensor) for tensor in tensors)
    given = _snapshots.views(tensors) if training else tensors
    output, h_n, _ = _Forward.apply(Settings.of(call, training), *given)
    return output, None if call.cell else h_n


def _folds(count: int, axes: Operands, operands: Operands) -> bool:
    return count > 0 and operands.offsets is None and all(axis is None for axis in axes.weights)


def _fold(tensor: Tensor | None, mapped: int | None, rows: int, count: int, batch: int) -> Any:
    if tensor is None:
        return None
    tensor = tensor.unsqueeze(rows - 1) if mapped is None else tensor.movedim(mapped, rows - 1)
    shape = list(tensor.shape)
    shape[rows - 1], shape[rows] = count, batch
    return tensor.expand(shape).flatten(rows - 1, rows).contiguous()


def _fold_operands(operands: Operands, axes: Operands, count: int) -> tuple[Operands, int]:
    """Also the rows of one member."""
    batch = (operands.x if axes.x is None else operands.x.movedim(axes.x, 0)).shape[_ROWS.x]
    single: Any = zip(operands[:SINGLE], axes[:SINGLE], _ROWS[:SINGLE], strict=True)
    folded = [_fold(tensor, mapped, rows, count, batch) for tensor, mapped, rows in single]
    return Operands.from_flat([*folded, *operands.weights]), batch


def _unfold(tensor: Tensor, rows: int, count: int) -> Tensor:
    if tensor.dim() < -rows:  # a cell's h_n
        return tensor.expand(count, 0)
    return tensor.unflatten(rows, (count, -1)).movedim(rows - 1, 0)


def _each_member(function: Callable[..., Any], count: int, axes: Any, inputs: Any) -> Any:
    def member(value: Any, axis: Any, index: int) -> Any:
        if not isinstance(axis, int):
            return value
        return value.select(axis, index) if count else value.sum(axis)  # zeros, for the shapes

    members = [
        function(*(member(value, axis, index) for value, axis in zip(inputs, axes, strict=True)))
        for index in range(max(1, count))
    ]
    return tuple(torch.stack(parts)[:count] for parts in zip(*members, strict=True)), 0


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return flat.forward(Operands.from_flat(inputs[1:]), inputs[0], zeroed=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.settings, *tensors = inputs
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[2], *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, *tensors = _torch.saved_under_transforms(ctx)
        needs = flat.needs_of(Operands.from_flat(ctx.needs_input_grad[1:]))
        if _torch.obstacle(grads) in (None, _torch.TRANSFORMED):
            found = _Backward.apply(ctx.settings, needs, saved, *grads[:2], *tensors)
        else:
            found = _backward_by_reference(ctx.settings, needs, *grads[:2], *tensors)
        return None, *flat.spread(found, needs, len(tensors) - SINGLE).flat()

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        count = info.batch_size
        operands, axes = Operands.from_flat(inputs[1:]), Operands.from_flat(in_dims[1:])
        if not _folds(count, axes, operands):
            return _each_member(_Forward.apply, count, in_dims, inputs)
        folded, _ = _fold_operands(operands, axes, count)
        *results, saved = _Forward.apply(inputs[0], *folded.flat())
        return (*(_unfold(result, _ROWS.x, count) for result in results), saved), (0, 0, None)


class _Backward(torch.autograd.Function):
    """Of the settings, the needs, what forward saved or None, two gradients and the operands."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        settings, needs, saved, *grads = inputs[:5]
        operands = Operands.from_flat(inputs[5:])
        if saved is None:
            saved = flat.forward(operands, settings, zeroed=False)[2]
        return tuple(flat.backward(operands, settings, saved, grads, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings, ctx.needs, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        def first_order(*tensors: Any) -> tuple[Tensor, ...]:
            return _backward_by_reference(ctx.settings, ctx.needs, *tensors)

        wanted = ctx.needs_input_grad[3:]
        found = iter(_pull_back(first_order, _torch.saved_under_transforms(ctx), wanted, grads))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> Any:
        (settings, needs, saved, *grads), count = inputs[:5], info.batch_size
        operands, axes = Operands.from_flat(inputs[5:]), Operands.from_flat(in_dims[5:])
        if not _folds(count, axes, operands):
            return _each_member(_Backward.apply, count, in_dims, inputs)
        if all(axis is None for axis in axes.flat()):
            saved = None  # forward was not mapped, so it saved the rows of one member
        folded, batch = _fold_operands(operands, axes, count)
        if folded.x.dim() == 2:
            grads[1] = None
        grads = [
            _fold(grad, mapped, _ROWS.x, count, batch)
            for grad, mapped in zip(grads, in_dims[3:5], strict=True)
        ]
        grouped = needs._replace(groups=count * max(1, needs.groups) if needs.weights else 0)
        found = _Backward.apply(settings, grouped, saved, *grads, *folded.flat())
        rows = [getattr(_ROWS, name) for name in DIFFERENTIABLE if getattr(needs, name)]
        results = [_unfold(grad, axis, count) for grad, axis in zip(found, rows, strict=False)]
        for grad in found[len(rows) :]:
            results.append(grad.unflatten(0, (count, -1)) if needs.groups else grad)
        return tuple(results), 0


def _pull_back(
    function: Callable[..., Any], inputs: Sequence[Any], wanted: Sequence[Any], grads: Sequence[Any]
) -> Any:
    """The gradients of the wanted inputs, in a form that any transform can take further."""

    def of_wanted(*given: Tensor) -> Any:
        each = iter(given)
        return function(*(next(each) if w else t for t, w in zip(inputs, wanted, strict=True)))

    primals = [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    outputs, pull = torch.func.vjp(of_wanted, *primals)[:2]
    pairs = zip(outputs, grads, strict=True)
    return pull(tuple(torch.zeros_like(out) if grad is None else grad for out, grad in pairs))


def _backward_by_reference(settings: Settings, needs: Needs, *inputs: Any) -> tuple[Tensor, ...]:
    """What `_Backward` gives for two gradients and the operands, differentiable in every way."""
    grads, tensors = inputs[:2], inputs[2:]
    if needs.groups:
        axes: Any = [_ROWS.x, _ROWS.x, *_ROWS[:SINGLE], *[None] * (len(tensors) - SINGLE)]
        split = [
            t if t is None or rows is None else _unfold(t, rows, needs.groups)
            for t, rows in zip(inputs, axes, strict=True)
        ]
        mapped = tuple(None if new is old else 0 for new, old in zip(split, inputs, strict=True))
        found = torch.vmap(
            lambda *own: _backward_by_reference(settings, needs._replace(groups=0), *own), mapped
        )(*split)
        rows = [getattr(_ROWS, name) for name in DIFFERENTIABLE if getattr(needs, name)]
        joined = [
            grad.movedim(0, axis - 1).flatten(axis - 1, axis)
            for grad, axis in zip(found, rows, strict=False)
        ]
        return *joined, *found[len(rows) :]
    wanted = [getattr(needs, name, False) for name in Operands._fields[:SINGLE]]
    wanted += [needs.weights] * (len(tensors) - SINGLE)
    return _pull_back(lambda *own: flat.by_reference(settings, *own), tensors, wanted, grads)
