"""The stack under `torch.func`'s `grad`, `vjp` and `vmap`, on a kernel below the transforms.

A mapped axis joins the batch where all its members share the weights, and is looped over otherwise.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from fastgru import _snapshots, _torch, dispatch
from fastgru._torch.autograd import Context, flat_apply, saved_under_transforms
from fastgru.backends.interface import Call, Needs, Results
from fastgru.backends.torch import reference
from fastgru.gru.op import Operands, Scan, Tensors, flatten, split_rows

Axes = Sequence[int | None]


class _VmapInfo(Protocol):
    batch_size: int


def stack(call: Call, *operands: *Operands) -> Results:
    tensors = flatten(operands)
    if call.needs is not None:  # as in an eager call, the caller may refill a strided input
        tensors = _snapshots.views([operands[0].contiguous(), *tensors[1:]])
    return _forward(Scan(call, dispatch.request.name), *tensors)[:2]


def _folded(scan: Scan, count: int, tensors: Tensors, mapped: Axes, rows: Axes) -> Tensors | None:
    """The tensors with their mapped axis folded into the batch, or None. The first is x."""
    shared = [axis is None for axis, row_axis in zip(mapped, rows, strict=False) if not row_axis]
    if not count or scan.call.packed_positions is not None or not all(shared):
        return None
    folded: list[Tensor | None] = []
    for tensor, axis, row_axis in zip(tensors, mapped, rows, strict=False):
        if tensor is not None and row_axis is not None:
            member = row_axis - 1
            tensor = tensor.unsqueeze(member) if axis is None else tensor.movedim(axis, member)
            shape = list(tensor.shape)
            if not folded:
                batch = shape[row_axis]
            shape[member], shape[row_axis] = count, batch
            tensor = tensor.expand(shape).flatten(member, row_axis).contiguous()
        folded.append(tensor)
    return folded


def _each_member(
    function: Callable[..., Tensors], count: int, mapped: Axes, inputs: Sequence[object]
) -> tuple[Tensors, int]:
    def member(value: object, axis: int | None, index: int) -> object:
        if axis is None or not isinstance(value, Tensor):
            return value
        return value.select(axis, index) if count else value.sum(axis)  # zeros, for the shapes

    members = [
        function(*(member(value, axis, index) for value, axis in zip(inputs, mapped, strict=True)))
        for index in range(max(1, count))
    ]
    results = zip(*members, strict=True)
    return tuple(None if each[0] is None else torch.stack(each)[:count] for each in results), 0


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(scan: Scan, *tensors: Tensor | None) -> Tensors:
        return scan.forward(tensors)

    @staticmethod
    def setup_context(
        ctx: Context[Scan], inputs: tuple[Scan, *tuple[Tensor | None, ...]], output: Tensors
    ) -> None:
        ctx.held, *tensors = inputs
        ctx.set_materialize_grads(False)
        if output[2] is not None:
            ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(output[2], *tensors)

    @staticmethod
    def backward(ctx: Context[Scan], *grads: Tensor | None) -> Tensors:
        saved, *tensors = saved_under_transforms(ctx)
        _, x, h0, *rest = ctx.needs_input_grad
        end = ctx.held.call.weight_count
        scan = ctx.held.needing(Needs(x, h0, any(rest[:end]), *rest[end : end + 2]))
        if _torch.obstacle(grads) in (None, _torch.TRANSFORMED):
            found = _backward(scan, saved, *grads[:2], *tensors)
        else:
            found = scan.backward_by_reference(*grads[:2], *tensors)
        return None, *scan.spread(found)

    @staticmethod
    def vmap(
        info: _VmapInfo, in_dims: Axes, scan: Scan, *tensors: Tensor | None
    ) -> tuple[Tensors, object]:
        count = info.batch_size
        if (folded := _folded(scan, count, tensors, in_dims[1:], scan.row_axes)) is None:
            return _each_member(_forward, count, in_dims, (scan, *tensors))
        *results, saved = _forward(scan, *folded)
        by_member = [t if t is None else split_rows(t, -2, count) for t in results]
        return (*by_member, saved), (0, 0, None)


class _Backward(torch.autograd.Function):
    """Its arguments are the scan, what forward saved or None, two gradients and the operands."""

    @staticmethod
    def forward(scan: Scan, saved: Tensor | None, *inputs: Tensor | None) -> Tensors:
        grads, tensors = inputs[:2], inputs[2:]
        saved = scan.forward(tensors)[2] if saved is None else saved
        assert saved is not None
        return tuple(scan.backward(tensors, saved, grads))

    @staticmethod
    def setup_context(
        ctx: Context[Scan], inputs: tuple[Scan, *tuple[Tensor | None, ...]], output: Tensors
    ) -> None:
        ctx.held, *tensors = inputs
        ctx.save_for_backward(*tensors[1:])

    @staticmethod
    def backward(ctx: Context[Scan], *grads: Tensor | None) -> Tensors:
        inputs, wanted = saved_under_transforms(ctx), ctx.needs_input_grad[2:]
        found = reference.gradients(ctx.held.backward_by_reference, inputs, grads, wanted)
        return None, None, *found

    @staticmethod
    def vmap(info: _VmapInfo, in_dims: Axes, *inputs: Any) -> tuple[Tensors, int]:
        (scan, saved), grads, tensors, count = inputs[:2], inputs[2:4], inputs[4:], info.batch_size
        mapped, rows = (*in_dims[4:], *in_dims[2:4]), (*scan.row_axes[: len(tensors)], -2, -2)
        if (folded := _folded(scan, count, (*tensors, *grads), mapped, rows)) is None:
            return _each_member(_backward, count, in_dims, inputs)
        if all(axis is None for axis in in_dims[4:]):
            saved = None  # forward was not mapped, so it saved the rows of one member
        needs = scan.call.needs
        grouped = needs._replace(groups=count * max(1, needs.groups) if needs.weights else 0)
        found = _backward(scan.needing(grouped), saved, *folded[-2:], *folded[:-2])

        def by_member(grad: Tensor, axis: int | None) -> Tensor:
            if axis is not None:
                return split_rows(grad, axis, count)
            return grad.unflatten(0, (count, -1)) if needs.groups else grad

        return tuple(map(by_member, found, compress(scan.row_axes, scan.wanted))), 0


_forward, _backward = flat_apply(_Forward), flat_apply(_Backward)
