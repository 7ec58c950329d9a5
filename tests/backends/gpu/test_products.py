"""The products over all steps, by Triton and by cuBLAS, and the `cuda` backend without Triton."""

import ctypes
from unittest import mock

import pytest
import torch

import fastgru
from fastgru.backends import registry
from fastgru.backends.gpu import cublas
from fastgru.backends.interface import NO_MULTIPLIERS, Call, Form, Layout, Needs
from fastgru.backends.torch import reference
from tests.backends.cuda.emulation import emulate
from tests.oracle import Case, assert_close, check_gru, gradients, stock_loss

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TYPES = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}


def gemm_as_documented(handle, turn_a, turn_b, m, n, k, alpha, *rest):
    """`cublasGemmEx` on host memory."""

    def matrix(address, kind, pitch, rows, columns, turned=False):
        rows, columns = (columns, rows) if turned else (rows, columns)
        assert pitch >= rows
        size = ((columns - 1) * pitch + rows) * TYPES[kind].itemsize
        memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=TYPES[kind])
        stored = memory.as_strided((rows, columns), (1, pitch))
        return stored.T if turned else stored

    a, b, c = (
        matrix(*rest[:3], m, k, turn_a),
        matrix(*rest[3:6], k, n, turn_b),
        matrix(*rest[7:10], m, n),
    )
    assert a.dtype == b.dtype and c.dtype in (a.dtype, torch.float32)
    assert rest[10] in ((69, 77) if a.dtype == torch.float32 else (68,))
    beta = rest[6]._obj.value
    c.copy_(alpha._obj.value * a.double() @ b.double() + (beta * c.double() if beta else 0))
    return 0


@pytest.fixture
def gemm(monkeypatch):
    """Counts the calls of cuBLAS, for which a model stands in where there is no card."""
    spy = mock.Mock(wraps=cublas._gemm() if DEVICE.type == "cuda" else gemm_as_documented)
    monkeypatch.setattr(cublas, "_gemm", lambda: spy)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(cublas, "serves", lambda _: True)
        monkeypatch.setattr(torch.cuda, "current_blas_handle", int)
    return spy


@pytest.fixture
def without_triton(monkeypatch, gemm):
    monkeypatch.setattr(registry, "triton_problem", lambda _: "Triton is absent")


@pytest.fixture
def t4(without_triton):
    with fastgru.backend("cuda"), emulate(arch=75) if DEVICE.type == "cpu" else mock.MagicMock():
        yield


@pytest.mark.parametrize(
    "case",
    [
        Case(input=70, hidden=64, layers=2, bidirectional=True, lengths=[2, 5, 1], packed=True),
        Case(input=70, hidden=64, lengths=[3, 0, 5], bias=False, strides="misaligned"),
    ],
    ids=["packed", "padded"],
)
def test_the_cuda_backend_stands_without_triton(t4, gemm, case):
    check_gru(case, "cuda")
    assert gemm.called


def test_without_triton_the_losses_are_stocks(t4):
    logits = torch.randn(5, 7, device=DEVICE, requires_grad=True)
    target = torch.arange(5, device=DEVICE)
    found, expected = fastgru.masked_cross_entropy(logits, target), stock_loss(logits, target)
    assert_close(
        [found, *gradients([found], [logits])], [expected, *gradients([expected], [logits])]
    )
    with fastgru.backend("triton"), pytest.raises(RuntimeError, match="Triton is absent"):
        fastgru.masked_cross_entropy(logits, target)


def compare_with_reference(call, groups, tolerance=1e-5):
    """The stepped kernel's gradients, with NaN in the padding."""
    pytest.importorskip("triton")
    gru = fastgru.GRU(
        call.input_size, call.hidden, bidirectional=call.directions == 2, bias=call.bias
    )
    weights = [weight.detach().to(DEVICE, call.dtype) for weight in gru.parameters()]
    x, grad = (
        torch.randn(*call.leading, n).to(weights[0])
        for n in (call.input_size, call.output_shape[-1])
    )
    lengths = torch.arange(call.batch, device=DEVICE) % call.steps + 1
    x[~reference.live_steps(lengths, call.steps)] = torch.nan
    common = (Layout(lengths=lengths), NO_MULTIPLIERS)
    stack = registry.prepare(call, "stepped")
    saved = stack.new_saved(x).fill_(torch.nan)
    stack.forward(x, None, weights, *common, saved)
    found = stack.backward(
        x, weights, *common, saved, grad, None, Needs(True, False, True, groups=groups)
    )

    x, *weights = exact = [tensor.double().requires_grad_() for tensor in (x, *weights)]
    terms = reference.stack(call, x, None, weights, *common)[0] * grad
    parts = [
        torch.autograd.grad(part.sum(), exact, retain_graph=True)
        for part in terms.chunk(groups or 1, 1)
    ]
    of_x, *of_weights = map(torch.stack, zip(*parts, strict=True))
    expected = [of_x.sum(0), *(each if groups else each[0] for each in of_weights)]
    assert_close([found.x, *found.weights], expected, tolerance)


CALL = Call(DEVICE, torch.float32, 3, 6, 5, 7, 2, ragged=True, training=True)


@pytest.mark.parametrize("groups", [0, 3, 6])
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("by_cublas", [False, True])
def test_gradients_for_groups_of_rows(request, monkeypatch, by_cublas, reset_after, groups):
    monkeypatch.setattr("fastgru.backends.triton.products._MOST_GROUPS", 4)
    if by_cublas:
        request.getfixturevalue("without_triton")
    compare_with_reference(CALL._replace(form=Form(reset_after), bias=groups != 3), groups)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 1, 3), (1, 2, 3, 1)])
def test_cublas_takes_sizes_of_one(without_triton, sizes):
    compare_with_reference(Call(DEVICE, torch.float32, *sizes, ragged=True, training=True), 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_large_weight_gradients_are_cublass(gemm, monkeypatch, dtype):
    monkeypatch.setattr("fastgru.backends.triton.products.CUBLAS_WORK", {2: 0, 4: 0})
    tolerance = 2 * torch.finfo(dtype if dtype.itemsize == 2 else torch.float16).eps
    compare_with_reference(CALL._replace(dtype=dtype, tf32=dtype.itemsize == 4), 0, tolerance)
    assert gemm.call_count == 6
