"""One node of autograd for both losses, and one backward function for it and their operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fastgru import _snapshots
from fastgru._torch.autograd import Context, direct_apply, hooks_saved_tensors, needs_reference
from fastgru.backends.loss_interface import Targets
from fastgru.backends.torch import loss as stock_loss
from fastgru.backends.torch import reference

Tensors = Sequence[Tensor | None]
Run = Callable[[Targets, Sequence[Tensor]], Tensor]  # from the targets and the inputs to the loss


class Passes(Protocol):
    """A loss's two passes over a `LossBackend`.

    The inputs are the logits, or else the hidden rows, the weight and any bias.
    """

    def forward(self, targets: Targets, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        """Return the loss, and the tensors to keep for backward."""

    def backward(
        self,
        targets: Targets,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        grad: Tensor,
        needs: Sequence[bool],
    ) -> Tensors:
        """Return the gradient of each input that `needs` one, and None for the others."""


# The passes, the counts of inputs and kept tensors, the loss's options, and whether it is eager.
LossContext = Context[tuple[Passes, int, int, tuple[int, float, str], bool]]


def by_stock(targets: Targets, inputs: Sequence[Tensor]) -> Tensor:
    logits = stock_loss.logits_of(targets, *inputs) if len(inputs) > 1 else inputs[0]
    return stock_loss.loss(logits, targets)


def by_kernel(passes: Passes, inputs: Sequence[Tensor]) -> Run:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return lambda targets, inputs: _apply(*inputs, (passes, targets))
    return partial(without_node, passes)


def without_node(passes: Passes, targets: Targets, inputs: Sequence[Tensor]) -> Tensor:
    loss, _ = passes.forward(targets, inputs)
    return loss


def save(
    ctx: LossContext, passes: Passes, targets: Targets, inputs: Tensors, kept: Tensors, eager: bool
) -> None:
    classes, lengths, class_weight, ignore_index, smoothing, reduction = targets
    given: Tensors = (classes, class_weight, *inputs)
    originals: Tensors = ()
    if eager and hooks_saved_tensors():
        given = _snapshots.views(given)
    elif eager:  # autograd checks the originals for edits in place
        given, originals = _snapshots.take(given), given
    ctx.held = passes, len(inputs), len(kept), (ignore_index, smoothing, reduction), eager
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(lengths, *given, *kept, *originals)


def differentiate(
    ctx: LossContext, grad: Tensor | None, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The inputs are the first arguments, of the node and of the operators."""
    (passes, count, kept_count, options, eager), needs = ctx.held, ctx.needs_input_grad
    lengths, classes, class_weight, *saved = ctx.saved_tensors
    targets = Targets(classes, lengths, class_weight, *options)
    inputs, kept = saved[:count], saved[count : count + kept_count]
    if grad is None:
        grads: Tensors = ()
    elif needs_reference((grad,)) if eager else torch.is_grad_enabled():
        if originals := saved[count + kept_count :]:
            inputs = _snapshots.reconnect(inputs, originals[-count:], ctx.next_functions)
        grads = reference.gradients(lambda *own: [by_stock(targets, own)], inputs, [grad], needs)
    else:
        grads = passes.backward(targets, inputs, kept, grad, needs[:count])
    return *grads, *[None] * (len(needs) - len(grads))


class _Loss(torch.autograd.Function):
    """The operators without their cost per call. It takes the inputs, then (passes, targets)."""

    @staticmethod
    def forward(ctx: LossContext, *arguments: Any) -> Tensor:
        *inputs, (passes, targets) = arguments
        loss, kept = passes.forward(targets, inputs)
        save(ctx, passes, targets, inputs, kept, True)
        return loss

    backward = staticmethod(differentiate)


_apply = direct_apply(_Loss)
