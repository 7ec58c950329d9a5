"""Each recurrent kernel by name, against float64 stock."""

import functools
import inspect
import threading

import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

import fastgru
from benchmarks.gpu_report.checks import accuracy
from fastgru.backends import registry
from fastgru.backends import triton as backend
from fastgru.backends.gpu import card
from fastgru.backends.interface import NO_MULTIPLIERS, Call, Layout, Needs
from fastgru.backends.triton import barrier, products, recurrence, tiles
from fastgru.checking.comparison import relative_error
from fastgru.dispatch import gpu
from fastgru.tuning.workloads import Case, Workload, running
from tests import oracle

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
each_kernel = pytest.mark.parametrize("kernel", ["stepped", "grid"])
interpreted = pytest.mark.skipif(not backend.INTERPRETED, reason="about the interpreter")


def assert_accurate(kernel, case, precision="float32"):
    with running(kernel, precision):
        record = accuracy(case, precision, DEVICE)
    assert record["passed"], record


def scan(kernel, stock, tf32=False, lengths=None):
    """One layer straight through the backend: the results of `Workload.train`."""
    case, weights = stock.case, [weight.detach() for weight in stock.module.parameters()]
    x, sizes = stock.x.detach(), (*stock.x.shape, case.hidden, case.directions)
    call = Call(DEVICE, x.dtype, *sizes, lengths is not None, True, tf32, bias=case.bias)
    common = (weights, Layout(lengths=lengths), NO_MULTIPLIERS)
    stack = registry.prepare(call, kernel)
    saved = stack.new_saved(x)
    results = stack.forward(x, stock.h0.detach(), *common, saved)
    kept = saved.clone()
    grads = stack.backward(x, *common, saved, *stock.incoming, Needs(True, True, True))
    assert torch.equal(saved.view(torch.uint8), kept.view(torch.uint8))
    return [*results, grads.x, *grads.weights, grads.h0]


@each_kernel
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, 1, 1, bias=False),
        Case(4, 3, 5, 13, 2, "padded", state=True),
        Case(3, 17, 7, 19, 2, "packed", state=True),
        Case(4, 5, 18, 32, 1, "reset"),
    ],
    ids=["one", "padded", "packed", "reset"],
)
def test_float32(kernel, case):
    assert_accurate(kernel, case)


@each_kernel
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
def test_low_precisions(kernel, precision):
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    stock = Workload(Case(3, 5, 9, 50, state=True), dtype, DEVICE)
    exact = stock.variant(dtype=torch.float64).train()
    yardstick = stock.variant(dtype=torch.float16) if precision == "tf32" else stock
    found = scan(kernel, stock, tf32=precision == "tf32")
    assert 1e-5 < relative_error(found, exact) <= 2 * relative_error(yardstick.train(), exact)


@pytest.mark.parametrize(
    "tiling",
    [
        tiles.Tiling(16, 16, warps=8, depth=256, split=8),
        tiles.Tiling(32, 16, warps=4, depth=64, split=4),
        tiles.Tiling(64, 64, warps=8, depth=32),
    ],
    ids=["held", "split", "wide"],
)
def test_each_way_to_cut_a_product(tiling, monkeypatch):
    monkeypatch.setattr(tiles, "stepped_tiling", lambda *_: tiling)
    assert_accurate("stepped", Case(2, 3, 4, 70, state=True), "float16")


@pytest.mark.parametrize("rows", [16, 64], ids=["prefetched", "large"])
def test_the_options_with_a_product_in_several_parts(rows, monkeypatch):
    monkeypatch.setattr(tiles, "stepped_tiling", lambda *_: tiles.Tiling(rows, 32, 4, depth=16))
    options = {"reset_after": False, "decay": "rows", "hold": "units", "recurrent_dropout": 0.3}
    oracle.check_gru(oracle.Case(steps=2, **options), "triton")


def test_backward_on_transposed_weights(monkeypatch):
    monkeypatch.setattr(tiles, "stepped_tiling", lambda *_: tiles.Tiling(64, 32, 4, depth=32))
    stock = Workload(Case(3, 3, 4, 70, 2, state=True), torch.float32, DEVICE)
    found = scan("stepped", stock, tf32=True)
    exact = stock.variant(dtype=torch.float64).train()
    yardstick = relative_error(stock.variant(dtype=torch.float16).train(), exact)
    assert relative_error(found, exact) < min(2e-3, 2 * yardstick)


@pytest.mark.parametrize("bias", [True, False])
def test_weight_gradients_summed_in_spans(bias, monkeypatch):
    monkeypatch.setattr(products, "SHORTEST_SPAN", 16)
    monkeypatch.setattr(card, "identify", lambda _: card.Card(80, 64, 99 * 1024))
    assert_accurate("stepped", Case(9, 8, 70, 5, 2, "padded", bias=bias))


@each_kernel
def test_lengths_are_clamped(kernel):
    stock = Workload(Case(3, 4, 2, 6, 2, state=True), torch.float32, DEVICE)
    wild = scan(kernel, stock, lengths=torch.tensor([2**40, -(2**40), 4, -1], device=DEVICE))
    tame = scan(kernel, stock, lengths=torch.tensor([3, 0, 3, 0], device=DEVICE))
    assert all(map(torch.equal, wild, tame))
    assert torch.equal(wild[1][:, 1], stock.h0[:, 1])
    assert not wild[0][:, 1].any()


@each_kernel
def test_small_values_keep_their_digits(kernel):
    stock = Workload(Case(3, 2, 4, 8, bias=False), torch.float32, DEVICE)
    stock.x.detach().mul_(1e-12)
    with running(kernel, "float32"):
        found = stock.variant(ours=True).train()
    assert relative_error(found, stock.variant(dtype=torch.float64).train()) < 1e-5


@each_kernel
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_nan_stays_in_its_row_and_inf_saturates(kernel, precision):
    stock = Workload(Case(3, 3, 4, 5, state=True), torch.float32, DEVICE)
    stock.x.detach()[1, 0, 0], stock.x.detach()[0, 1, 2] = torch.nan, torch.inf
    output = scan(kernel, stock, tf32=precision == "tf32")[0]
    assert output[1:, 0].isnan().all()
    assert output[0].isfinite().all() and output[:, 1:].isfinite().all()


def test_a_kernel_that_does_not_fit_raises():
    with running("grid", "float32"), pytest.raises(RuntimeError, match="more programs"):
        fastgru.GRU(2, 200, device=DEVICE)(torch.zeros(1, 9999, 2, device=DEVICE))


@pytest.fixture
def concurrent_programs(monkeypatch):
    """Make the interpreter run each program on its own thread, as a cooperative launch would."""
    builder, own = interpreter.interpreter_builder, threading.local()
    index = property(lambda _: own.index, lambda _, value: setattr(own, "index", value))
    monkeypatch.setattr(type(builder), "grid_idx", index, raising=False)
    monkeypatch.setattr(recurrence, "programs_can_meet", lambda _: True)
    monkeypatch.setattr(barrier, "POLL_LIMIT", tl.constexpr(20_000))
    prepare = interpreter.GridExecutor.__init__

    def prepare_threads(executor, function, *arguments):
        prepare(executor, function, *arguments)
        threads = []

        def program(index, named):
            own.index = index
            function(**named)

        @functools.wraps(function)
        def start(**named):
            threads.append(threading.Thread(target=program, args=(own.index, named)))
            threads[-1].start()
            if own.index == tuple(size - 1 for size in executor.grid):
                for thread in threads:
                    thread.join()

        start.__signature__ = inspect.signature(function)
        if function.__name__.startswith("stepped"):
            executor.fn = start

    monkeypatch.setattr(interpreter.GridExecutor, "__init__", prepare_threads)


@interpreted
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_grid_programs_meet_at_the_barrier(concurrent_programs):
    assert_accurate("grid", Case(4, 3, 2, 20, 2, "padded", state=True))


@interpreted
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_grid_programs_meet_twice_a_step_and_once_before(concurrent_programs):
    options = {"reset_after": False, "decay": "units", "hold": "rows", "recurrent_dropout": 0.3}
    with gpu.force_kernel("grid"):
        oracle.check_gru(oracle.Case(steps=3, lengths=[3, 0, 2], reset=True, **options), "triton")


@interpreted
def test_a_wait_that_runs_out_is_an_error(monkeypatch):
    monkeypatch.setattr(recurrence, "programs_can_meet", lambda _: True)
    monkeypatch.setattr(barrier, "POLL_LIMIT", tl.constexpr(5))
    with running("grid", "float32"), pytest.raises(Exception, match="never reached"):
        fastgru.GRU(2, 20)(torch.zeros(2, 1, 2))
