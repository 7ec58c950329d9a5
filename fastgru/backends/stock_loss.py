"""The losses of the `torch` backend, differentiable in every way that stock's are."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.backends.reference import live_steps
from fastgru.seam import Targets


def live_rows(targets: Targets) -> Tensor:
    live = targets.classes != targets.ignore_index
    if targets.lengths is None:
        return live
    return live & live_steps(targets.lengths, targets.steps).t().flatten()


def loss(logits: Tensor, targets: Targets) -> Tensor:
    live = live_rows(targets)
    logits = torch.where(live.unsqueeze(1), logits, 0)
    result = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        torch.where(live, targets.classes, targets.ignore_index),
        ignore_index=targets.ignore_index,
        label_smoothing=targets.smoothing,
        reduction="none",
    )
    return reduce(result, live, targets.reduction)[0]


def linear_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets) -> Tensor:
    hidden = torch.where(live_rows(targets).unsqueeze(1), hidden, 0)
    return loss(F.linear(hidden, weight, bias), targets)


def reduce(losses: Tensor, live: Tensor, reduction: str) -> tuple[Tensor, Tensor | None]:
    """The reduced loss, and what a mean divided by."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(), None
    count = live.sum().clamp_min(1)
    return losses.sum() / count, count
