"""One GRU layer on a kernel: an autograd Function, and registered operators for `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru import backends, dispatch
from fastgru.arguments import check_alike
from fastgru.backends import reference
from fastgru.dispatch import context
from fastgru.seam import Layout, Needs, Route, ScanBackend


def scan(
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    directions: int,
    layout: Layout,
    route: Route,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """Return one layer's output and h_n. Without `training`, nothing is saved for backward."""
    if route.kernel == dispatch.FOLD:
        return _Folded.apply(x, h0, layout.lengths, layout.reset, directions, *weights)
    if route.backend == "torch":
        return reference.scan(x, h0, weights, directions, layout)
    if is_compiling():
        arguments = (
            directions,
            *layout[2:],
            route.backend,
            route.kernel == dispatch.CELL,
            training,
        )
        return torch.ops.fastgru.scan(x, h0, list(weights), *arguments)[:2]
    if training:
        # Stock saves a copy of such input, which leaves the caller free to refill the original.
        x = x.clone(memory_format=torch.contiguous_format) if x.is_inference() else x.contiguous()
        return _Scan.apply((directions, layout, route), x, h0, *weights)
    kernel: ScanBackend = backends.load(route.backend)
    return kernel.scan_forward(x, h0, weights, directions, layout, route, None)


class _Folded(torch.autograd.Function):
    """Only a `vmap` rule, which runs a differentiable scan below the transform."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """`vmap` wants it defined."""

    @staticmethod
    def vmap(info: Any, mapped_axes: Any, *inputs: Any) -> Any:
        *tensors, directions = inputs[:5]
        weights, count, batch_axes = inputs[5:], info.batch_size, (1, 1, 0, 1)

        def fold(tensor: Tensor | None, mapped: int | None, axis: int) -> Any:
            if tensor is None:
                return None
            tensor = tensor.expand(count, *tensor.shape) if mapped is None else tensor
            return tensor.movedim(mapped or 0, axis).flatten(axis, axis + 1).contiguous()

        x, h0, lengths, reset = map(fold, tensors, mapped_axes, batch_axes)
        layout = Layout(x.shape[0], x.shape[1], None, lengths, reset)
        training = (
            check_alike(x, weights if h0 is None else (h0, *weights)) and torch.is_grad_enabled()
        )
        route = dispatch.choose(x, h0, weights, directions, layout, training, True, 1)
        results = scan(x, h0, weights, directions, layout, route, training)
        sizes = (count, layout.batch // max(1, count))
        return tuple(result.unflatten(1, sizes) for result in results), (1, 1)


def _second_order(
    inputs: Sequence[Tensor | None],
    directions: int,
    layout: Layout,
    grads: Sequence[Tensor | None],
    awaited: Sequence[bool] | None = None,
) -> list[Tensor | None]:
    def layer(x: Tensor, h0: Tensor | None, *weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return reference.scan(x, h0, weights, directions, layout)

    return reference.gradients(layer, inputs, grads, awaited)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[int, Layout, Route], x: Tensor, h0: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        directions, layout, route = ctx.call = call
        kernel: ScanBackend = backends.load(route.backend)
        saved = kernel.new_saved(x, weights[1].shape[1], directions)
        ctx.set_materialize_grads(False)

        # Autograd refuses a saved tensor that was edited, so only those that stock saves go to
        # it. The others matter to a double backward alone, which checks them itself.
        _, wants_x, wants_h0, *wants_weights = ctx.needs_input_grad
        count = len(weights) // directions
        of_weights = [wants_x, wants_h0 or layout.steps > 1, False, False][:count] * directions
        read = [any(wants_weights[::count]), any(wants_weights[1::count]), *of_weights]
        inputs = (x, h0, *weights)
        ctx.save_for_backward(saved, *[t if r else None for t, r in zip(inputs, read, strict=True)])
        ctx.unread = [
            (index, tensor, -1 if tensor.is_inference() else tensor._version)
            for index, tensor in enumerate(inputs)
            if not read[index] and tensor is not None
        ]
        return kernel.scan_forward(x, h0, weights, directions, layout, route, saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        directions, layout, route = ctx.call
        saved, *inputs = ctx.saved_tensors
        for index, tensor, _ in ctx.unread:
            inputs[index] = tensor
        if context.needs_reference(grads):
            if any(0 <= version != tensor._version for _, tensor, version in ctx.unread):
                raise RuntimeError(
                    "a GRU input or weight needed for a higher-order gradient has been modified "
                    "by an inplace operation"
                )
            nodes = (node for node, _ in ctx.next_functions)  # one for each tensor
            awaited = [t is not None and context.is_awaited(next(nodes)) for t in inputs]
            return None, *_second_order(inputs, directions, layout, grads, awaited)

        x, _, *weights = inputs
        _, wants_x, wants_h0, *wants_weights = ctx.needs_input_grad
        needs = Needs(wants_x, wants_h0, any(wants_weights))
        kernel: ScanBackend = backends.load(route.backend)
        grad_x, grad_h0, grad_weights = kernel.scan_backward(
            x, weights, directions, layout, route, saved, grads[0], grads[1], needs
        )
        return None, grad_x, grad_h0, *grad_weights, *[None] * (len(weights) - len(grad_weights))


# The operators take a layout's tensors and the requested backend, and choose the kernel as they
# run: one graph then serves every size.


def _layout(
    x: Tensor, offsets: Tensor | None, lengths: Tensor | None, reset: Tensor | None
) -> Layout:
    if offsets is None or lengths is None:
        return Layout(x.shape[0], x.shape[1], None, lengths, reset)
    return Layout(offsets.shape[0], lengths.shape[0], offsets, lengths, reset)


def _new_saved(x: Tensor, hidden: int, directions: int, backend: str, training: bool) -> Tensor:
    if not training:
        return x.new_empty(0)
    # The GPU backends share one format, so it does not depend on the kernel chosen later.
    return backends.load("cpu" if backend == "cpu" else "triton").new_saved(x, hidden, directions)


@torch.library.custom_op("fastgru::scan", mutates_args=())
def _scan(
    x: Tensor,
    h0: Tensor | None,
    weights: list[Tensor],
    directions: int,
    offsets: Tensor | None,
    lengths: Tensor | None,
    reset: Tensor | None,
    backend: str,
    is_cell: bool,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _layout(x, offsets, lengths, reset)
    route = dispatch.choose_kernel(x, weights, directions, layout, backend, training, is_cell, True)
    saved = _new_saved(x, weights[1].shape[1], directions, backend, training)
    if lengths is not None and offsets is None:
        saved.zero_()  # dead steps are never written, and an operator's results must repeat
    output, h_n = backends.load(route.backend).scan_forward(
        x, h0, weights, directions, layout, route, saved if training else None
    )
    return output, h_n, saved


@_scan.register_fake
def _(x: Tensor, h0: Any, weights: list[Tensor], directions: int, *rest: Any) -> Any:
    *tensors, backend, _, training = rest
    hidden = weights[1].shape[1]
    output = x.new_empty(*x.shape[:-1], directions * hidden)
    h_n = x.new_empty(directions, _layout(x, *tensors).batch, hidden)
    return output, h_n, _new_saved(x, hidden, directions, backend, training)


@torch.library.custom_op("fastgru::scan_backward", mutates_args=())
def _scan_backward(
    x: Tensor,
    weights: list[Tensor],
    directions: int,
    offsets: Tensor | None,
    lengths: Tensor | None,
    reset: Tensor | None,
    backend: str,
    is_cell: bool,
    saved: Tensor,
    grad_output: Tensor | None,
    grad_h_n: Tensor | None,
    needs: list[bool],
) -> list[Tensor]:
    """Return the gradients that `needs` asks for, of x, h0 and the weights in turn."""
    layout = _layout(x, offsets, lengths, reset)
    route = dispatch.choose_kernel(x, weights, directions, layout, backend, True, is_cell, True)
    grad_x, grad_h0, grad_weights = backends.load(route.backend).scan_backward(
        x, weights, directions, layout, route, saved, grad_output, grad_h_n, Needs(*needs)
    )
    return [grad.to(x.dtype) for grad in (grad_x, grad_h0, *grad_weights) if grad is not None]


@_scan_backward.register_fake
def _(x: Tensor, weights: list[Tensor], directions: int, *rest: Any) -> list[Tensor]:
    state = (directions, _layout(x, *rest[:3]).batch, weights[1].shape[1])
    groups: Any = ([x.shape], [state], [weight.shape for weight in weights])
    wanted = [group for group, needed in zip(groups, rest[-1], strict=True) if needed]
    return [x.new_empty(shape) for group in wanted for shape in group]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, h0, weights, ctx.directions, *tensors, ctx.backend, ctx.is_cell, _ = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], *tensors, x, h0, *weights)


def _differentiate(ctx: Any, grad_output: Any, grad_h_n: Any, _: Any) -> tuple[Any, ...]:
    saved, offsets, lengths, reset, x, h0, *weights = ctx.saved_tensors
    if torch.is_grad_enabled():
        layout = _layout(x, offsets, lengths, reset)
        grads = _second_order((x, h0, *weights), ctx.directions, layout, (grad_output, grad_h_n))
        return grads[0], grads[1], grads[2:], *[None] * 7
    wants_x, wants_h0, wants_weights = ctx.needs_input_grad[:3]
    needs = [wants_x, bool(wants_h0), any(wants_weights)]
    call = (ctx.directions, offsets, lengths, reset, ctx.backend, ctx.is_cell)
    grads = _scan_backward(x, weights, *call, saved, grad_output, grad_h_n, needs)
    grad_x, grad_h0 = (grads.pop(0) if needed else None for needed in needs[:2])
    return grad_x, grad_h0, grads or [None] * len(weights), *[None] * 7


_scan.register_autograd(_differentiate, setup_context=_save)
