"""The losses of the `torch` backend, differentiable in every way that stock's are."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.backends.loss_interface import Targets
from fastgru.backends.torch.reference import live_steps


def live_rows(targets: Targets) -> Tensor:
    live = targets.classes != targets.ignore_index
    if targets.lengths is None:
        return live
    return live & _beside(live, live_steps(targets.lengths, targets.steps).t().flatten())


def loss(logits: Tensor, targets: Targets) -> Tensor:
    live = live_rows(targets)
    logits = _zero_masked(logits, live)
    result = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        torch.where(live, targets.classes, targets.ignore_index),
        ignore_index=targets.ignore_index,
        label_smoothing=targets.smoothing,
        reduction="none",
    )
    if targets.reduction == "none":
        return result
    return result.sum() / live.sum().clamp_min(1) if targets.reduction == "mean" else result.sum()


def logits_of(
    targets: Targets, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Masked rows are zeroed first, or a NaN in one would reach the weight's gradient."""
    return F.linear(_zero_masked(hidden, live_rows(targets)), weight, bias)


def _zero_masked(rows: Tensor, live: Tensor) -> Tensor:
    return torch.where(_beside(rows, live).unsqueeze(1), rows, 0)


def _beside(other: Tensor, mask: Tensor) -> Tensor:
    """A `DTensor` meets no plain tensor, so beside one the mask counts as replicated."""
    if type(mask) is Tensor and type(other).__name__ == "DTensor":
        return type(other).from_local(mask, other.device_mesh, run_check=False)  # type: ignore[attr-defined]
    return mask
