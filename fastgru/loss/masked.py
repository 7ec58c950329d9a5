"""`masked_cross_entropy`: the loss of logits that are given."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from fastgru import backends, dispatch
from fastgru._torch import takes_gradient
from fastgru.backends.loss_interface import LossBackend, Targets, as_rows
from fastgru.gru.layout import Lengths
from fastgru.loss import autograd, operators
from fastgru.loss.autograd import LossContext, Tensors
from fastgru.loss.check import Subject
from fastgru.loss.operators import Operators
from fastgru.loss.plan import Plan, check_class_weight, planned_loss


def masked_cross_entropy(
    logits: Tensor,
    target: Tensor,
    lengths: Lengths | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy of `logits` (..., classes) against `target` (...), over live positions.

    A position is live if its target is not `ignore_index` and, for logits of (batch, steps,
    classes), it lies before its row's entry in `lengths`. The others count for nothing.
    `class_weight` (classes,) is the `weight` of `F.cross_entropy`.
    """
    options = (class_weight, ignore_index, label_smoothing, reduction)
    return planned_loss(_new_plan, "logits", (logits,), target, lengths, *options)


def _new_plan(reduction: str, target: Tensor, class_weight: Tensor | None, logits: Tensor) -> Plan:
    check_class_weight(class_weight, logits.shape[-1], target.device)
    backend = dispatch.choose_loss(logits, target, class_weight)
    if backend == "torch" or target.numel() == 0:
        return Plan(autograd.by_stock)
    if is_compiling():
        return Plan(partial(autograd.without_node, _Logits(Operators(backend))), as_rows)
    run = autograd.by_kernel(_Logits(backends.load(backend)), [logits])
    described = Subject(
        logits.device, logits.dtype, logits.shape[-1], reduction, takes_gradient(logits)
    )
    return Plan(
        run, None if logits.is_contiguous() else as_rows, described if backend == "triton" else None
    )


class _Logits(NamedTuple):
    backend: LossBackend

    def forward(self, targets: Targets, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        (logits,) = inputs
        loss, stats = self.backend.loss_forward(logits, targets)
        return loss, (stats,)

    def backward(
        self,
        targets: Targets,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        grad: Tensor,
        needs: Sequence[bool],
    ) -> Tensors:
        (logits,), (stats,) = inputs, kept
        return (self.backend.loss_backward(logits, targets, stats, grad),)


def _save(ctx: LossContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (logits, backend, *targets), (_, stats) = inputs, output
    ctx.mark_non_differentiable(stats)
    autograd.save(ctx, _Logits(Operators(backend)), Targets(*targets), [logits], [stats], False)


operators.loss.register_autograd(autograd.differentiate, setup_context=_save)
