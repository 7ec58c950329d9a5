"""What a backend implements for the losses, and the named records that cross to it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Targets(NamedTuple):
    """Which rows of the logits count, and against what. Tensors are on the logits' device."""

    classes: Tensor  # int64 (rows,), contiguous
    lengths: Tensor | None  # int64 (rows / steps,): row i needs i % steps < lengths[i // steps]
    steps: int
    ignore_index: int
    smoothing: float
    reduction: str  # mean, sum or none

    def loss_shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.reduction == "none" else ()

    def new_loss_and_stats(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The results of `LossBackend.loss_forward`, unfilled."""
        rows = logits.shape[0]
        stats = logits.new_empty(3 * rows + 1, dtype=torch.float32)
        return stats.new_empty(self.loss_shape(rows)), stats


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
    """Cross-entropy of (rows, classes) logits, with any strides and one row or more.

    A loss is float32: a scalar or, without reduction, (rows,) with zeros where masked.
    """

    def loss_forward(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the loss and, for backward alone, float32 statistics of (3 * rows + 1,)."""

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

        Without reduction, they are those of the rows' losses weighted by `scale` (rows,).
        """
