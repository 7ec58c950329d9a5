"""The first-use check of the Triton loss kernels, which compares them with PyTorch in float64."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru import backends, dispatch
from fastgru.backends.loss_interface import Targets
from fastgru.backends.torch import loss as stock_loss
from fastgru.checking import comparison, first_use
from fastgru.checking.isolation import Record

_KERNEL = "loss"
_LENGTHS = (3, 0, 5, 1)


class Subject(NamedTuple):
    """What picks the binaries for dense logits, besides the loss's options."""

    device: torch.device
    dtype: torch.dtype
    classes: int
    reduction: str
    has_gradient: bool
    masked_features: int = 0  # of the hidden rows, if backward also zeroes the masked ones


def problem(logits: Subject, smoothing: float, weighted: bool) -> str | None:
    """Why `auto` may not use the kernels. A backend that is named is not checked."""
    if logits.device.type != "cuda" or dispatch.request.name != "auto":
        return None
    subject = (*logits[1:], smoothing != 0, weighted)
    run = partial(first_use.in_thread, logits.device, compare, logits, smoothing, weighted)
    if why := first_use.verdict(logits.device, _KERNEL, subject, run):
        first_use.warn({_KERNEL: why})
    return why


def compare(described: Subject, smoothing: float, weighted: bool) -> Record:
    device, dtype, classes, reduction, has_gradient, features = described
    classes = max(classes, 2)  # with one class all is zero, and the binary is the same
    triton, generator = backends.load("triton"), torch.Generator("cpu").manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values + 0.5).to(device)

    shape = (len(_LENGTHS), max(_LENGTHS))
    chosen = torch.randint(classes, shape, generator=generator, device="cpu")
    chosen[0, 1] = ignored = -100
    lengths, weight = torch.tensor(_LENGTHS, device=device), draw(classes) if weighted else None
    targets = Targets(chosen.to(device), lengths, weight, ignored, smoothing, reduction)
    logits = (4 * draw(chosen.numel(), classes)).to(dtype)
    hidden = draw(chosen.numel(), features).to(dtype) if features else None
    grad = draw(*targets.new_loss().shape)

    def ours() -> list[Tensor]:
        loss, stats = triton.loss_forward(logits, targets)
        if not has_gradient:
            return [loss]
        found = triton.backward_and_live_rows(logits, targets, stats, grad, hidden)
        return [loss, *(each for each in found if each is not None)]

    wide = logits.double().requires_grad_()
    wide_weight = None if weight is None else weight.double()
    exact = [stock_loss.loss(wide, targets._replace(class_weight=wide_weight))]
    if has_gradient:
        with torch.autograd.set_multithreading_enabled(False):
            exact += torch.autograd.grad(exact, wide, grad.double())
        if hidden is not None:
            exact.append(hidden.double() * stock_loss.live_rows(targets)[:, None])
    return comparison.agreement(
        _KERNEL, ours, [each.detach() for each in exact], comparison.error_limit(dtype)
    )
