"""`masked_cross_entropy`, and its registered operators for `torch.compile`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru import backends, dispatch
from fastgru.backends.loss_interface import Targets
from fastgru.gru.layout import Lengths
from fastgru.loss import autograd
from fastgru.loss.autograd import as_rows, targets_of
from fastgru.loss.plan import TARGETS_SCHEMA, Options, Plan, planned_loss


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
    return planned_loss(
        _new_plan, "logits", (logits,), target, lengths, ignore_index, label_smoothing, reduction
    )


def _new_plan(options: Options, target: Tensor, logits: Tensor) -> Plan:
    backend = dispatch.choose_loss(logits, target)
    if backend == "torch" or target.numel() == 0:
        return Plan(partial(autograd.by_stock, options))
    if is_compiling():
        return Plan(partial(_by_operator, options, backend))
    if backend == "cpu":
        kernel = _Rows(options, backends.load(backend))
    else:
        kernel = backends.load(backend).Loss(options, logits.device, logits.dtype)
    return Plan(autograd.by_kernel(kernel, [logits]), None if logits.is_contiguous() else as_rows)


def _by_operator(options: Options, backend: str, *operands: Any) -> Tensor:
    logits, classes, lengths = operands
    targets = targets_of(classes, lengths, options)
    return torch.ops.fastgru.loss(as_rows(logits), *targets, backend)[0]


class _Rows(NamedTuple):
    options: Options
    backend: Any

    def forward(self, logits: Tensor, classes: Tensor, lengths: Any) -> tuple[Tensor, Tensor]:
        return self.backend.loss_forward(
            as_rows(logits), targets_of(classes, lengths, self.options)
        )

    def backward(self, grad: Tensor, _: Any, logits: Tensor, *saved: Any) -> list[Tensor]:
        classes, lengths, stats = saved
        targets = targets_of(classes, lengths, self.options)
        found = self.backend.loss_backward(as_rows(logits), targets, stats, grad)
        return [found if logits.dim() == 2 else found.view(logits.shape)]


class _Operator(NamedTuple):
    """A backend's backward pass, as a compiled graph may call it."""

    name: str

    def loss_backward(
        self, logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor
    ) -> Tensor:
        return _loss_backward(logits, stats, grad, *targets, self.name)


@torch.library.custom_op(
    "fastgru::loss",
    mutates_args=(),
    schema=f"(Tensor logits, {TARGETS_SCHEMA}, str backend) -> (Tensor, Tensor)",
)
def _loss(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return backends.load(rest[-1]).loss_forward(logits, Targets(*rest[:-1]))


@_loss.register_fake
def _(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return Targets(*rest[:-1]).new_loss_and_stats(logits)


@torch.library.custom_op(
    "fastgru::loss_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor stats, Tensor grad, {TARGETS_SCHEMA}, str backend) -> Tensor",
)
def _loss_backward(logits: Tensor, stats: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    return backends.load(rest[-1]).loss_backward(logits, Targets(*rest[:-1]), stats, grad)


@_loss_backward.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    autograd.save(ctx, _Rows(inputs[3:-1], _Operator(inputs[-1])), inputs[:3], output[1:], False)


_loss.register_autograd(autograd.differentiate, setup_context=_setup)
