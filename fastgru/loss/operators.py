"""A `LossBackend`'s functions as registered operators, for `torch.compile`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru import backends
from fastgru.backends.loss_interface import Targets, new_layer_gradients, stats_size

# The last arguments of each operator: the backend's name, then the fields of `Targets`.
_COMMON = (
    "str backend, Tensor classes, Tensor? lengths, Tensor? class_weight, SymInt ignore_index, "
    "float smoothing, str reduction"
)
_CHANGED = "a tensor of the loss has changed its shape or dtype since the forward pass"


class Operators(NamedTuple):
    """The `LossBackend` that a compiled graph may call."""

    backend: str

    def loss_forward(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        return torch.ops.fastgru.loss(logits, self.backend, *targets)

    def loss_backward(
        self, logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor
    ) -> Tensor:
        return torch.ops.fastgru.loss_backward(logits, stats, grad, self.backend, *targets)

    def linear_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        scale: Tensor | None,
        needs: Sequence[bool],
    ) -> tuple[Tensor, list[Tensor | None]]:
        loss, *grads = torch.ops.fastgru.linear_loss(
            hidden, weight, bias, scale, list(needs), self.backend, *targets
        )
        return loss, grads


@torch.library.custom_op(
    "fastgru::loss", mutates_args=(), schema=f"(Tensor logits, {_COMMON}) -> (Tensor, Tensor)"
)
def loss(logits: Tensor, backend: str, *fields: object) -> tuple[Tensor, Tensor]:
    return backends.load(backend).loss_forward(logits, Targets._make(fields))


@loss.register_fake
def _(logits: Tensor, backend: str, *fields: object) -> tuple[Tensor, Tensor]:
    targets = Targets._make(fields)
    return targets.new_loss(), targets.new_stats()


@torch.library.custom_op(
    "fastgru::loss_backward",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor stats, Tensor grad, {_COMMON}) -> Tensor",
)
def loss_backward(
    logits: Tensor, stats: Tensor, grad: Tensor, backend: str, *fields: object
) -> Tensor:
    targets = _checked_targets(fields, len(logits), logits.shape[1])
    if len(stats) != stats_size(len(logits)):
        raise RuntimeError(_CHANGED)
    return backends.load(backend).loss_backward(logits, targets, stats, grad)


@loss_backward.register_fake
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


@torch.library.custom_op(
    "fastgru::linear_loss",
    mutates_args=(),
    schema="(Tensor hidden, Tensor weight, Tensor? bias, Tensor? scale, bool[] needs, "
    f"{_COMMON}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    needs: list[bool],
    backend: str,
    *fields: object,
) -> tuple[Tensor, ...]:
    targets = _checked_targets(fields, len(hidden), len(weight))
    return _flat(*backends.load(backend).linear_loss(hidden, weight, bias, targets, scale, needs))


@linear_loss.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    needs: list[bool],
    backend: str,
    *fields: object,
) -> tuple[Tensor, ...]:
    return _flat(Targets._make(fields).new_loss(), new_layer_gradients(hidden, weight, needs))


def _checked_targets(fields: Sequence[object], rows: int, classes: int) -> Targets:
    """A compiled graph saves tensors by reference, and the GPU kernels trust their sizes."""
    targets = Targets._make(fields)
    expected = [
        (targets.classes, rows, torch.int64),
        (targets.class_weight, classes, torch.float32),
    ]
    for tensor, count, dtype in expected:
        if tensor is not None and (tensor.numel(), tensor.dtype) != (count, dtype):
            raise RuntimeError(_CHANGED)
    return targets


def _flat(loss: Tensor, grads: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a gradient that is not needed is empty."""
    return loss, *(loss.new_empty(0) if grad is None else grad for grad in grads)
