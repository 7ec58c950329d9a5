"""`masked_cross_entropy`: an autograd Function, and registered operators for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru import backends, dispatch
from fastgru.backends import reference
from fastgru.dispatch import context
from fastgru.layout import Lengths
from fastgru.seam import Targets
from fastgru.targets import as_rows, check_targets, reduce, stock_losses


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    lengths: Lengths | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy of `logits` (..., classes) against `target` (...), over live positions.

    A position is live if its target is not `ignore_index` and, for logits of (batch, steps,
    classes), it lies before its row's entry in `lengths`. The others count for nothing.
    """
    targets = check_targets(
        logits, "logits", target, lengths, ignore_index, label_smoothing, reduction
    )
    rows = as_rows(logits)
    backend = dispatch.choose_loss(rows, target)
    if backend == "torch" or rows.shape[0] == 0:
        loss, _ = reduce(*stock_losses(rows, targets), reduction)
    elif is_compiling():
        stats = torch.ops.fastgru.loss_rows(rows, *targets, backend)
        loss, _ = reduce(stats[0], stats[1].detach(), reduction)
    else:
        loss = _Loss.apply(rows, targets, reduction, backend)
    return loss.view(target.shape) if reduction == "none" else loss


def _gradient(
    logits: Tensor, targets: Targets, stats: Tensor, scale: Tensor, backend: str
) -> Tensor:
    out = logits.new_empty(*logits.shape)
    backends.load(backend).loss_backward(logits, targets, stats, scale, out)
    return out


def _second_order(logits: Tensor, targets: Targets, scale: Tensor) -> Tensor | None:
    return reference.gradients(lambda rows: stock_losses(rows, targets)[:1], [logits], [scale])[0]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets, reduction: str, backend: str) -> Tensor:
        stats = backends.load(backend).loss_forward(logits, targets)
        loss, count = reduce(stats[0], stats[1], reduction)
        ctx.options, ctx.backend = targets[2:], backend
        ctx.save_for_backward(logits, stats, count, targets.classes, targets.lengths)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, stats, count, *tensors = ctx.saved_tensors
        targets = Targets(*tensors, *ctx.options)
        scale = (grad if count is None else grad / count).expand(logits.shape[0])
        if context.needs_reference((grad,)):
            return _second_order(logits, targets, scale), None, None, None
        return _gradient(logits, targets, stats, scale, ctx.backend), None, None, None


@torch.library.custom_op("fastgru::loss_rows", mutates_args=())
def _loss_rows(
    logits: Tensor,
    classes: Tensor,
    lengths: Tensor | None,
    steps: int,
    ignore_index: int,
    smoothing: float,
    backend: str,
) -> Tensor:
    """The kernel's (4, rows) statistics. Gradients flow through the first, the losses, alone."""
    targets = Targets(classes, lengths, steps, ignore_index, smoothing)
    return backends.load(backend).loss_forward(logits, targets)


@_loss_rows.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty((4, logits.shape[0]), dtype=torch.float32)


@torch.library.custom_op("fastgru::loss_rows_backward", mutates_args=())
def _loss_rows_backward(
    logits: Tensor,
    stats: Tensor,
    scale: Tensor,
    classes: Tensor,
    lengths: Tensor | None,
    steps: int,
    ignore_index: int,
    smoothing: float,
    backend: str,
) -> Tensor:
    targets = Targets(classes, lengths, steps, ignore_index, smoothing)
    return _gradient(logits, targets, stats, scale, backend)


@_loss_rows_backward.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, classes, lengths, *ctx.options, ctx.backend = inputs
    ctx.save_for_backward(logits, output, classes, lengths)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    logits, stats, *tensors = ctx.saved_tensors
    targets = Targets(*tensors, *ctx.options)
    if torch.is_grad_enabled():
        return _second_order(logits, targets, grad[0]), *[None] * 6
    return _loss_rows_backward(logits, stats, grad[0], *targets, ctx.backend), *[None] * 6


_loss_rows.register_autograd(_differentiate, setup_context=_save)
