"""The losses, forward and backward, beside stock's: 10,000 classes and half the positions live."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fastgru

BATCH, STEPS, CLASSES, HIDDEN = 64, 32, 10_000, 256


@pytest.fixture
def target():
    torch.manual_seed(0)
    dead = torch.arange(STEPS) >= torch.linspace(0, STEPS, BATCH)[torch.randperm(BATCH), None]
    return torch.randint(CLASSES, (BATCH, STEPS)).masked_fill(dead, -100).flatten()


@pytest.mark.parametrize("contender", ["fastgru", "stock"])
def test_masked_cross_entropy(measure, target, contender):
    logits = torch.randn(len(target), CLASSES, requires_grad=True)
    loss = fastgru.masked_cross_entropy if contender == "fastgru" else F.cross_entropy
    call = lambda: torch.autograd.grad(loss(logits, target), logits)  # noqa: E731
    measure(call, "other", "masked_cross_entropy", contender)


@pytest.mark.parametrize("contender", ["fastgru", "stock"])
def test_class_weight_with_label_smoothing(measure, target, contender):
    logits, weights = torch.randn(len(target), CLASSES, requires_grad=True), torch.rand(CLASSES)
    if contender == "fastgru":
        loss = partial(fastgru.masked_cross_entropy, class_weight=weights, label_smoothing=0.1)
    else:
        loss = partial(F.cross_entropy, weight=weights, label_smoothing=0.1)
    call = lambda: torch.autograd.grad(loss(logits, target), logits)  # noqa: E731
    measure(call, "other", "masked_cross_entropy, class weights and smoothing", contender)


LINEAR = {
    "fastgru": fastgru.linear_cross_entropy,
    "stock": lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight), target),
    "F.linear_cross_entropy": lambda *arguments: F.linear_cross_entropy(*arguments),
    "F.linear_cross_entropy, chunked": lambda *arguments: F.linear_cross_entropy(
        *arguments, options=torch.nn.LinearCrossEntropyOptions()
    ),
}


@pytest.mark.parametrize("contender", LINEAR)
def test_linear_cross_entropy(measure, target, contender):
    layer = [torch.randn(rows, HIDDEN).div_(4).requires_grad_() for rows in (len(target), CLASSES)]
    call = lambda: torch.autograd.grad(LINEAR[contender](*layer, target), layer)  # noqa: E731
    measure(call, "other", "linear_cross_entropy", contender)
