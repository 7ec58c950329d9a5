"""The losses of the `torch` backend, differentiable in every way that PyTorch's are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.backends.loss_interface import Targets, as_rows
from fastgru.backends.torch.reference import live_steps


def live_rows(targets: Targets) -> Tensor:
    live = targets.classes != targets.ignore_index
    if targets.lengths is not None:
        live = live & _replicated_like(live, live_steps(targets.lengths, live.shape[1]).t())
    return live.flatten()


def divisor(targets: Targets, live: Tensor) -> Tensor:
    """What a mean divides by. It gives zero if nothing is live, or what is live weighs nothing."""
    if targets.class_weight is None:
        return live.sum().clamp_min(1)
    # The loss itself reports a live target that is no class.
    classes = targets.classes.flatten().clamp(0, len(targets.class_weight) - 1)
    total = _replicated_like(live, targets.class_weight)[classes].where(live, 0).sum()
    return total.where(total != 0, math.inf)


def loss(logits: Tensor, targets: Targets) -> Tensor:
    live = live_rows(targets)
    logits = _zero_masked(as_rows(logits), live)
    # `loss_parallel` looks up the weight of an ignored target too, so with weights it is class 0.
    weighted = targets.class_weight is not None
    result = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        torch.where(live, targets.classes.flatten(), 0 if weighted else targets.ignore_index),
        targets.class_weight,
        ignore_index=targets.ignore_index,
        label_smoothing=targets.smoothing,
        reduction="none",
    )
    if weighted:
        result = result.where(_replicated_like(result, live), 0)
    if targets.reduction == "none":
        return result
    return result.sum() / divisor(targets, live) if targets.reduction == "mean" else result.sum()


def logits_of(
    targets: Targets, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Masked rows are zeroed first, or a NaN in one would reach the weight's gradient."""
    return F.linear(_zero_masked(as_rows(hidden), live_rows(targets)), weight, bias)


def _zero_masked(rows: Tensor, live: Tensor) -> Tensor:
    return torch.where(_replicated_like(rows, live).unsqueeze(1), rows, 0)


def _replicated_like(other: Tensor, mask: Tensor) -> Tensor:
    """A `DTensor` cannot be combined with a plain tensor, so the mask is made one too."""
    if type(mask) is Tensor and type(other).__name__ == "DTensor":
        return type(other).from_local(mask, other.device_mesh, run_check=False)  # type: ignore[attr-defined]
    return mask
