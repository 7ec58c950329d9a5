"""Checks the arguments that both losses share, and computes the loss with stock operators."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.backends.reference import live_steps
from fastgru.layout import Lengths, check_lengths, is_integer
from fastgru.seam import Targets


def check_targets(
    x: Tensor,
    name: str,
    target: Tensor,
    lengths: Lengths | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Targets:
    """`x`, called `name` in messages, has one row for each element of `target`."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {smoothing}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {x.dtype}")
    if not is_integer(target):
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0 or target.shape != x.shape[:-1]:
        raise ValueError(
            f"target must be shaped like {name} without its last axis, which must not be empty; "
            f"got target {list(target.shape)} and {name} {list(x.shape)}"
        )
    if target.device != x.device:
        raise RuntimeError(f"{name} is on {x.device}, but target is on {target.device}")
    steps = 1
    if lengths is not None:
        if x.dim() != 3:
            raise ValueError(f"lengths needs {name} of three dimensions, got {list(x.shape)}")
        steps = x.shape[1]
        lengths, _ = check_lengths(lengths, x.shape[0], steps, x.device)
    classes = target.flatten().long().contiguous()
    return Targets(classes, lengths, steps, ignore_index, float(smoothing))


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)  # a matrix adds no autograd node


def live_rows(targets: Targets) -> Tensor:
    live = targets.classes != targets.ignore_index
    if targets.lengths is None:
        return live
    return live & live_steps(targets.lengths, targets.steps).t().flatten()


def stock_losses(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Each row's loss and whether it is live, differentiable in every way that stock is."""
    live = live_rows(targets)
    logits = torch.where(live.unsqueeze(1), logits, 0)
    losses = F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
        torch.where(live, targets.classes, targets.ignore_index),
        ignore_index=targets.ignore_index,
        label_smoothing=targets.smoothing,
        reduction="none",
    )
    return losses, live


def reduce(losses: Tensor, live: Tensor, reduction: str) -> tuple[Tensor, Tensor | None]:
    """The reduced loss, and what a mean divided by."""
    if reduction == "none":
        return losses.clone(), None
    if reduction == "sum":
        return losses.sum(), None
    count = live.sum().clamp_min(1)
    return losses.sum() / count, count
