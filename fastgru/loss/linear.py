"""`linear_cross_entropy`: the output layer and the loss together, a chunk of rows at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru import _torch, backends, dispatch
from fastgru.backends.loss_interface import Targets
from fastgru.backends.torch.loss import live_rows
from fastgru.gru.arguments import autocast_dtypes, check_alike
from fastgru.gru.layout import Lengths
from fastgru.loss import autograd
from fastgru.loss.autograd import as_rows, targets_of
from fastgru.loss.plan import TARGETS_SCHEMA, Options, Plan, planned_loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    lengths: Lengths | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`masked_cross_entropy(F.linear(hidden, weight, bias), target, ...)` without the logits."""
    inputs = (hidden, weight) if bias is None else (hidden, weight, bias)
    return planned_loss(
        _new_plan, "hidden", inputs, target, lengths, ignore_index, label_smoothing, reduction
    )


def _new_plan(options: Options, target: Tensor, *inputs: Tensor) -> Plan:
    hidden, weight, bias = _layer(inputs)
    features = hidden.shape[-1]
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != features:
        raise ValueError(f"weight must be (classes, {features}), got {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be ({weight.shape[0]},), got {list(bias.shape)}")
    autocast = autocast_dtypes(hidden, None, inputs[1:])
    check_alike(hidden, inputs[1:], check_dtype=autocast is None)
    dtype = hidden.dtype if autocast is None else autocast.operands
    cast = None if autocast is None else lambda tensor: tensor.to(dtype)

    backend = dispatch.choose_loss(*inputs, target)
    if backend == "torch" or target.numel() == 0:
        return Plan(partial(autograd.by_stock, options), cast)
    # Without reduction, the gradients wait for backward to bring each row's weight.
    early = torch.is_grad_enabled() and options[-1] != "none"
    needs = [early and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    if is_compiling():
        return Plan(_Chunks(options, partial(_by_operator, backend), needs).loss, cast)
    if backend == "triton" and dispatch.keeps_logits(hidden, weight):
        kernel = backends.load(backend).KeptLogits(options, hidden.device, dtype)
    else:
        kernel = _Chunks(options, backends.load(backend).linear_loss, needs, eager=True)
    return Plan(autograd.by_kernel(kernel, inputs), cast)


def _layer(inputs: Sequence[Any]) -> Sequence[Any]:
    return (*inputs, None)[:3]


class _Chunks(NamedTuple):
    options: Options
    linear_loss: Callable[..., tuple[Tensor, Sequence[Any]]]  # as `LossBackend`'s
    early_needs: Sequence[bool]
    eager: bool = False

    def forward(self, *operands: Any) -> Sequence[Any]:
        loss, grads = self._run(operands, None, self.early_needs)
        return loss, *grads

    def loss(self, *operands: Any) -> Tensor:
        return self.forward(*operands)[0]

    def backward(self, grad: Tensor, needs: Sequence[bool], *saved: Any) -> Sequence[Any]:
        operands = saved[:-3]
        grads: Sequence[Any] = saved[-3:]
        if self.options[-1] == "none":
            grads = self._run(operands, grad, [*needs, False][:3])[1]
            grads = [part if needed else None for part, needed in zip(grads, needs, strict=False)]
        else:
            factors = [grad] * 3
            # What is masked keeps its zeros, even under an infinite gradient.
            if not (self.eager and grad.is_cpu and math.isfinite(grad.item())):
                live = live_rows(targets_of(operands[-2], operands[-1], self.options))
                factors = [grad.where(live[:, None], 0), *[grad.where(live.any(), 0)] * 2]
            scale = Tensor.mul_ if self.eager and not _torch.retains_graph() else Tensor.mul
            wanted = zip(grads, factors, needs, strict=False)
            grads = [scale(part, factor) if needed else None for part, factor, needed in wanted]
        return [grads[0].view(operands[0].shape), *grads[1:]] if needs[0] else grads

    def _run(self, operands: Sequence[Any], scale: Tensor | None, needs: Sequence[bool]) -> Any:
        (hidden, weight, bias), (classes, lengths) = _layer(operands[:-2]), operands[-2:]
        targets = targets_of(classes, lengths, self.options)
        return self.linear_loss(as_rows(hidden), weight, bias, targets, scale, needs)


def _by_operator(backend: str, *arguments: Any) -> tuple[Tensor, Sequence[Tensor]]:
    *layer, targets, scale, needs = arguments
    loss, *grads = torch.ops.fastgru.linear_loss(*layer, scale, list(needs), *targets, backend)
    return loss, grads


@torch.library.custom_op(
    "fastgru::linear_loss",
    mutates_args=(),
    schema=f"(Tensor hidden, Tensor weight, Tensor? bias, Tensor? scale, bool[] needs, "
    f"{TARGETS_SCHEMA}, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _linear_loss(*inputs: Any) -> tuple[Tensor, ...]:
    """The loss and three gradients, which are empty unless needed."""
    hidden, weight, bias, scale, needs, *targets, backend = inputs
    kernel = backends.load(backend)
    loss, grads = kernel.linear_loss(hidden, weight, bias, Targets(*targets), scale, needs)
    return loss, *(loss.new_empty(0) if part is None else part for part in grads)


@_linear_loss.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, _, needs, *targets, _ = inputs
    loss = hidden.new_empty(Targets(*targets).loss_shape(hidden.shape[0]), dtype=torch.float32)
    wanted = zip((hidden, weight, bias), needs, strict=True)
    return loss, *(loss.new_empty(tensor.shape if needed else 0) for tensor, needed in wanted)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    kernel = _Chunks(inputs[7:-1], partial(_by_operator, inputs[-1]), inputs[4])
    autograd.save(ctx, kernel, (*inputs[:3], *inputs[5:7]), output[1:], False)


_linear_loss.register_autograd(autograd.differentiate, setup_context=_setup)
