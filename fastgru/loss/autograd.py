"""One node of autograd for both losses, and one backward function for it and their operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fastgru import _torch
from fastgru.backends.loss_interface import Targets
from fastgru.backends.torch import loss as stock_loss
from fastgru.backends.torch import reference
from fastgru.loss.plan import Options


class Kernel(Protocol):
    """Its operands are the logits, or the hidden rows, the weight and any bias; then the classes
    and the lengths. Rows may have several axes."""

    @property
    def options(self) -> Options: ...

    @property
    def forward(self) -> Callable[..., Sequence[Any]]:
        """From the operands: the loss, and then the tensors that backward needs."""

    @property
    def backward(self) -> Callable[..., Sequence[Tensor | None]]:
        """From the loss's gradient, which inputs need one, the operands and those tensors."""


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)  # a matrix adds no autograd node


def targets_of(classes: Tensor, lengths: Tensor | None, options: Options) -> Targets:
    """A saved-tensor hook may have changed the strides."""
    lengths = None if lengths is None else lengths.contiguous()
    return Targets(classes.flatten().contiguous(), lengths, *options)


def by_stock(options: Options, *operands: Any) -> Tensor:
    x, *layer, classes, lengths = operands
    rows, targets = as_rows(x), targets_of(classes, lengths, options)
    return stock_loss.loss(stock_loss.logits_of(targets, rows, *layer) if layer else rows, targets)


def by_kernel(kernel: Kernel, inputs: Sequence[Tensor]) -> Callable[..., Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return lambda *operands: _apply(*operands, kernel)
    forward = kernel.forward
    return lambda *operands: forward(*operands)[0]


def save(
    ctx: Any, kernel: Kernel, operands: Sequence[Any], kept: Sequence[Any], eager: bool
) -> None:
    ctx.held = kernel, len(operands) - 2, eager
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*operands, *kept)


def differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    """The inputs are the first arguments, of the node and of the operators."""
    (kernel, count, eager), needs, saved = ctx.held, ctx.needs_input_grad, ctx.saved_tensors
    if grad is None:
        grads: Sequence[Tensor | None] = ()
    elif _torch.needs_reference((grad,)) if eager else torch.is_grad_enabled():
        loss = partial(by_stock, kernel.options)
        grads = reference.gradients(lambda *own: [loss(*own)], saved[: count + 2], [grad])[:count]
    else:
        grads = kernel.backward(grad, needs[:count], *saved)
    return *grads, *[None] * (len(needs) - len(grads))


class _Loss(torch.autograd.Function):
    """The operators without their cost per call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, kernel = arguments[:-1], arguments[-1]
        results = kernel.forward(*operands)
        save(ctx, kernel, operands, results[1:], True)
        return results[0]

    backward = staticmethod(differentiate)


_apply = _torch.direct_apply(_Loss)
