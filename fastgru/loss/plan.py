"""Checks a loss's arguments and chooses its code once; calls like it reuse the plan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru import _torch
from fastgru.backends.loss_interface import Targets
from fastgru.checking.first_use import CAPTURING
from fastgru.dispatch import cache, request
from fastgru.gru.layout import Lengths, check_lengths, is_integer, send
from fastgru.loss import check
from fastgru.loss.autograd import Run, by_stock


class Plan(NamedTuple):
    run: Run  # gives one loss for each row, or in all
    adapt: Callable[[Tensor], Tensor] | None = None  # what each input passes through first
    on_triton: check.Subject | None = None  # for the first-use check


def planned_loss(
    new_plan: Callable[..., Plan],
    name: str,
    inputs: Sequence[Tensor],
    target: Tensor,
    lengths: Lengths | None,
    class_weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """The first input, called `name` in messages, has one row for each element of `target`.

    `new_plan` takes the reduction, the target, the class weights and the inputs.
    """
    x, tensors, plan = inputs[0], (target, *inputs), None
    if class_weight is not None:
        if not isinstance(class_weight, Tensor):
            raise TypeError(f"class_weight must be a tensor, got {type(class_weight).__name__}")
        tensors += (class_weight,)
    if (modes := _torch.modes(x, True)) is not None:
        absent = (lengths is None, class_weight is None)
        given = (len(inputs), absent, ignore_index, smoothing, reduction)
        # A plan serves any number of rows, so a batch with new lengths finds an earlier one.
        shape = tuple(x.shape)
        form = (shape[-1:], target.shape == shape[:-1], 0 in shape, x.is_contiguous())
        plan = cache.find(key := (form, given, modes, request.name), tensors)
    if plan is None:
        _check(x, name, target, lengths, ignore_index, smoothing, reduction)
        plan = new_plan(reduction, target, class_weight, *inputs)
        why = plan.on_triton and check.problem(plan.on_triton, smoothing, class_weight is not None)
        plan = Plan(by_stock, plan.adapt) if why else plan
        constant = type(ignore_index) is int and isinstance(smoothing, float | int)
        if modes is not None and constant and why != CAPTURING:
            cache.keep(key, tensors, plan, any_size=(0, 1))

    run, adapt, _ = plan
    if adapt is not None:
        inputs = [adapt(tensor) for tensor in inputs]
    if lengths is not None:
        lengths = send(check_lengths(lengths, x.shape[0], x.shape[1], x.device)[0], x.device)
    if class_weight is not None:
        class_weight = class_weight.double() if x.dtype is torch.float64 else class_weight.float()
    classes = target if target.dtype is torch.int64 else target.long()
    ignored = ignore_index if isinstance(ignore_index, int) else int(ignore_index)
    loss = run(
        Targets(classes, lengths, class_weight, ignored, float(smoothing), reduction), inputs
    )
    return loss.view(target.shape) if reduction == "none" else loss


def check_class_weight(class_weight: Tensor | None, classes: int, device: torch.device) -> None:
    if class_weight is None:
        return
    if not class_weight.is_floating_point():
        raise TypeError(f"class_weight must be floating point, got {class_weight.dtype}")
    if class_weight.shape != (classes,):
        raise ValueError(f"class_weight must be ({classes},), got {list(class_weight.shape)}")
    if class_weight.device != device:
        raise RuntimeError(f"target is on {device}, but class_weight is on {class_weight.device}")
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "the loss is not differentiable with respect to class_weight, as F.cross_entropy is "
            "not with respect to weight; pass class_weight.detach()"
        )


def _check(
    x: Tensor,
    name: str,
    target: Tensor,
    lengths: Lengths | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {smoothing}")
    if not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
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
    if lengths is not None and x.dim() != 3:
        raise ValueError(f"lengths needs {name} of three dimensions, got {list(x.shape)}")
