"""The Triton loss kernels against float64 stock."""

import pytest
import torch
import torch.nn.functional as F

from fastgru.backends import triton as backend
from fastgru.backends.loss_interface import Targets
from fastgru.checking.comparison import relative_error
from fastgru.loss import check
from tests.backends.triton.test_recurrence import DEVICE, interpreted


def compare(logits, smoothing=0.0, limit=1e-5, class_weight=None):
    """Six rows: row 1 is ignored, and rows 4 and 5 lie past their length."""
    classes = torch.full((6,), logits.shape[1] - 1, device=DEVICE)
    classes[1] = classes[4:] = -100
    scale = torch.rand(6, device=DEVICE)
    exact = logits.double().requires_grad_()
    weight = None if class_weight is None else class_weight.double()
    losses = F.cross_entropy(exact, classes, weight, reduction="none", label_smoothing=smoothing)
    losses.backward(scale.double())

    logits[1], logits[4:], classes[5] = torch.nan, torch.inf, 2**40
    lengths = torch.tensor([2**40, 1], device=DEVICE)
    targets = Targets(classes.view(2, 3), lengths, class_weight, -100, smoothing, "none")
    found, stats = backend.loss_forward(logits, targets)
    out, _ = backend.backward_and_live_rows(
        logits, targets, stats, scale, None, logits.is_contiguous()
    )
    assert not found[[1, 4, 5]].any() and not out[[1, 4, 5]].any()
    assert relative_error([found], [losses.detach()]) <= 1e-5
    assert relative_error([out], [exact.grad]) <= limit


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("classes", [2, 200, 201, 4096, 9001])
def test_any_number_of_classes(classes, smoothing):
    compare(3 * torch.randn(6, classes, device=DEVICE), smoothing)


def test_a_quarter_of_a_million_classes():
    compare(torch.randn(6, 256_000, device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precisions_round_only_the_gradient(dtype):
    compare(torch.randn(6, 300, device=DEVICE).to(dtype), 0.1, limit=torch.finfo(dtype).eps / 2)


def test_strided_logits():
    compare(torch.randn(40, 6, device=DEVICE).T)
    compare(torch.randn(6, 43, device=DEVICE)[:, 3:])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_offset_loses_no_digits(weighted):
    logits = torch.randn(6, 9001, device=DEVICE) + torch.linspace(1e4, 1e4 + 5, 9001).to(DEVICE)
    compare(logits, 0.3, class_weight=torch.rand(9001, device=DEVICE) if weighted else None)


def test_a_leading_block_of_minus_infinity():
    logits = torch.randn(6, 9001, device=DEVICE) - 500
    logits[:, :8200] = -torch.inf
    compare(logits)


@interpreted
@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_target_raises(bad):
    with pytest.raises(IndexError, match=f"Target {bad} "):
        backend.loss_forward(
            torch.zeros(2, 5), Targets(torch.tensor([0, bad]), None, None, -100, 0.0, "sum")
        )


def test_a_mean_over_more_rows_than_one_block():
    logits, classes = torch.randn(9001, 3, device=DEVICE), torch.randint(3, (9001,), device=DEVICE)
    loss, _ = backend.loss_forward(logits, Targets(classes, None, None, 2, 0.0, "mean"))
    exact = F.cross_entropy(logits.double(), classes, ignore_index=2)
    assert relative_error([loss], [exact]) <= 1e-6


@pytest.mark.parametrize(
    ("dtype", "classes", "reduction", "smoothing", "weighted"),
    [
        (torch.float32, 1, "sum", 0.1, False),
        (torch.float16, 5000, "mean", 0.0, True),
        (torch.float32, 37, "none", 0.1, True),
    ],
)
def test_the_first_use_check_tells_right_from_wrong(
    dtype, classes, reduction, smoothing, weighted, monkeypatch, request
):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # which must not reach the kernels
    subject = check.Subject(DEVICE, dtype, classes, reduction, True, 8)
    assert check.compare(subject, smoothing, weighted)["passed"]
    real = backend.backward_and_live_rows
    monkeypatch.setattr(backend, "backward_and_live_rows", lambda *a: (real(*a)[0], a[-1]))
    assert not check.compare(subject, smoothing, weighted)["passed"]
