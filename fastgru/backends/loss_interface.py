"""What a backend implements for the losses, and the named records that cross to it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastgru.backends.sizes import Count


class Targets(NamedTuple):
    """Which rows of the logits count, and against what.

    The tensors are on the logits' device, with any strides.
    """

    classes: Tensor  # int64, one for each row, in any shape
    lengths: Tensor | None  # int64 (batch,), for classes of (batch, steps)
    class_weight: Tensor | None  # float32, or float64 beside such logits; one for each class
    ignore_index: int
    smoothing: float
    reduction: str  # mean, sum or none

    def new_loss(self) -> Tensor:
        shape = self.classes.numel() if self.reduction == "none" else ()
        return self.classes.new_empty(shape, dtype=torch.float32)

    def new_stats(self) -> Tensor:
        return self.classes.new_empty(stats_size(self.classes.numel()), dtype=torch.float32)


def stats_size(rows: Count) -> Count:
    """Forward leaves backward three numbers a row, the divisor and the mean class weight."""
    return 3 * rows + 2


def as_rows(x: Tensor) -> Tensor:
    if x.dim() == 2:
        return x
    return x.flatten(0, -2) if x.dim() > 2 else x.unsqueeze(0)


def new_layer_gradients(
    hidden: Tensor, weight: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of `LossBackend.linear_loss`, unfilled."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    return [
        hidden.new_empty(*shape, dtype=torch.float32) if needed else None
        for shape, needed in shapes
    ]


class LossBackend(Protocol):
    """Cross-entropy of (..., classes) logits, with any strides and one row or more.

    A loss is float32: a scalar or, without reduction, (rows,) with zeros where masked.
    """

    def loss_forward(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the loss and, for backward alone, float32 statistics of `stats_size`."""

    def loss_backward(
        self, logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor
    ) -> Tensor:
        """Return the logits' gradient, contiguous and of their dtype, given the loss's."""

    def linear_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        scale: Tensor | None,
        needs: Sequence[bool],
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss of `F.linear(hidden, weight, bias)`, and float32 gradients as needed.

        `hidden` is a matrix. Without reduction, the gradients are those of the rows' losses
        weighted by `scale` (rows,).
        """
