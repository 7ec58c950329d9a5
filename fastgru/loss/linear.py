"""`linear_cross_entropy`: the output layer and the loss together, a chunk of rows at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from fastgru import _torch, backends, dispatch
from fastgru._torch.autograd import retains_graph
from fastgru.backends.loss_interface import LossBackend, Targets, as_rows
from fastgru.backends.torch.loss import live_rows
from fastgru.gru.arguments import autocast_dtypes, check_alike
from fastgru.gru.layout import Lengths
from fastgru.loss import autograd, operators
from fastgru.loss.autograd import LossContext, Run, Tensors
from fastgru.loss.check import Subject
from fastgru.loss.operators import Operators
from fastgru.loss.plan import Plan, check_class_weight, planned_loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    lengths: Lengths | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`masked_cross_entropy(F.linear(hidden, weight, bias), target, ...)` without the logits."""
    inputs = (hidden, weight) if bias is None else (hidden, weight, bias)
    options = (class_weight, ignore_index, label_smoothing, reduction)
    return planned_loss(_new_plan, "hidden", inputs, target, lengths, *options)


def _new_plan(reduction: str, target: Tensor, class_weight: Tensor | None, *inputs: Tensor) -> Plan:
    hidden, weight, bias = _layer(*inputs)
    features = hidden.shape[-1]
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != features:
        raise ValueError(f"weight must be (classes, {features}), got {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be ({weight.shape[0]},), got {list(bias.shape)}")
    check_class_weight(class_weight, weight.shape[0], target.device)
    autocast = autocast_dtypes(hidden, None, inputs[1:])
    check_alike(hidden, inputs[1:], check_dtype=autocast is None)
    dtype = hidden.dtype if autocast is None else autocast.operands
    cast = None if autocast is None else lambda tensor: tensor.to(dtype)

    backend = dispatch.choose_loss(*inputs, target, class_weight)
    if backend == "torch" or target.numel() == 0:
        return Plan(autograd.by_stock, cast)
    # Forward computes the gradients too, unless backward will bring a factor for each row.
    early = torch.is_grad_enabled() and reduction != "none"
    needs = [early and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    if is_compiling():
        return Plan(partial(autograd.without_node, _Chunks(Operators(backend), needs)), cast)
    in_chunks = autograd.by_kernel(_Chunks(backends.load(backend), needs, eager=True), inputs)
    if backend == "cpu":
        return Plan(in_chunks, cast)
    run = partial(_by_size, autograd.by_kernel(_KeptLogits(), inputs), in_chunks)
    trains, masked = any(map(_torch.takes_gradient, inputs)), _torch.takes_gradient(weight)
    return Plan(
        run, cast, Subject(hidden.device, dtype, len(weight), reduction, trains, features * masked)
    )


def _by_size(at_once: Run, in_chunks: Run, targets: Targets, inputs: Sequence[Tensor]) -> Tensor:
    hidden, weight, _ = _layer(*inputs)
    return (at_once if dispatch.keeps_logits(hidden, weight) else in_chunks)(targets, inputs)


def _layer(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return hidden, weight, bias


class _Chunks(NamedTuple):
    """With a reduction, forward computes the gradients too, and backward only scales them."""

    backend: LossBackend
    early_needs: Sequence[bool]
    eager: bool = False

    def forward(self, targets: Targets, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        hidden, weight, bias = _layer(*inputs)
        rows = as_rows(hidden)
        return self.backend.linear_loss(rows, weight, bias, targets, None, self.early_needs)

    def backward(
        self,
        targets: Targets,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        grad: Tensor,
        needs: Sequence[bool],
    ) -> Tensors:
        hidden, weight, bias = _layer(*inputs)
        if targets.reduction == "none":
            rows, wanted = as_rows(hidden), (*needs, False)[:3]
            _, grads = self.backend.linear_loss(rows, weight, bias, targets, grad, wanted)
            grads = [part if needed else None for part, needed in zip(grads, needs, strict=False)]
        else:
            factors = [grad] * 3
            # What is masked keeps its zeros, even under an infinite gradient.
            if not (self.eager and grad.is_cpu and math.isfinite(grad.item())):
                live = live_rows(targets)
                factors = [grad.where(live[:, None], 0), *[grad.where(live.any(), 0)] * 2]
            scale = Tensor.mul_ if self.eager and not retains_graph() else Tensor.mul
            each = zip(kept, factors, needs, strict=False)
            grads = [scale(part, factor) if needed else None for part, factor, needed in each]
        of_hidden, *of_layer = grads
        return None if of_hidden is None else of_hidden.view(hidden.shape), *of_layer


class _KeptLogits:
    """For few logits on a GPU. Forward never reads masked rows, so it masks nothing."""

    def forward(self, targets: Targets, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensors]:
        logits = F.linear(*inputs)
        loss, stats = backends.load("triton").loss_forward(logits, targets)
        return loss, (logits, stats)

    def backward(
        self,
        targets: Targets,
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
        grad: Tensor,
        needs: Sequence[bool],
    ) -> Tensors:
        (hidden, weight, *_), (logits, stats) = inputs, kept
        needs_hidden, needs_weight, *needs_bias = needs
        # A masked row's gradient is zero, but zero times NaN is not.
        rows, live = backends.load("triton").backward_and_live_rows(
            logits, targets, stats, grad, hidden if needs_weight else None
        )
        return (
            rows.mm(weight).view_as(hidden) if needs_hidden else None,
            rows.t().mm(live) if needs_weight else None,
            *[rows.sum(0) if needed else None for needed in needs_bias],
        )


def _save(ctx: LossContext, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (hidden, weight, bias, _, needs, backend, *targets), (_, *grads) = inputs, output
    ctx.mark_non_differentiable(*grads)
    passes = _Chunks(Operators(backend), needs)
    autograd.save(ctx, passes, Targets(*targets), (hidden, weight, bias), grads, False)


operators.linear_loss.register_autograd(autograd.differentiate, setup_context=_save)
