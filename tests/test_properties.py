"""Drawn options, sizes, strides, dtypes, lengths and resets against float64 stock.

FASTGRU_DRAWS sets the number of draws for the C++ kernel; the slower backends get a share of it.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

import fastgru
from fastgru.backends import cpu
from tests.card import SIMULATED
from tests.oracle import Case, double, gradients, gru_results, restride, stock_loss

DRAWS = int(os.environ.get("FASTGRU_DRAWS", "300"))
SHARE = {"cpu": 1, "torch": 5, "triton": 40}
STRIDES = st.sampled_from(["dense", "transposed", "strided", "misaligned"])
SIZES = st.integers(1, 20) | st.integers(1, 70)


def drawing(backend, share=1):
    count = max(1, DRAWS // SHARE[backend] // share)
    checks = list(HealthCheck)
    options = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=checks
    )
    return lambda test: seed(2027)(options(test))


def dtypes(backend):
    low = [torch.float16, torch.bfloat16]
    return st.sampled_from([torch.float32] * 3 + low * (backend != "torch"))


def step_options(backend, bidirectional):
    multiplier, rate = st.sampled_from(["rows", "units", "bool"]), st.just(0.3)
    options = {"hold": multiplier, "activation": st.just("relu")}
    options |= dict.fromkeys(["dropout", "recurrent_dropout", "zoneout"], rate)
    options |= {} if bidirectional else {"decay": multiplier}
    options |= {} if backend == "cuda" else {"reset_after": st.just(False)}
    return st.fixed_dictionaries({}, optional=options)


@st.composite
def cases(draw, backend):
    wide = backend == "cpu" and draw(st.integers(0, 9)) == 9
    steps, batch = draw(st.integers(1, 6)), draw(st.integers(1, 4) | st.integers(1, 19))
    form = draw(st.sampled_from(["dense", "lengths", "packed"]))
    lengths = st.lists(st.integers(int(form == "packed"), steps), min_size=batch, max_size=batch)
    bidirectional = draw(st.booleans())
    return Case(
        steps,
        batch,
        input=draw(SIZES),
        hidden=draw(st.integers(70, 300) if wide else SIZES),
        layers=1 if wide else draw(st.integers(1, 3)),
        bidirectional=bidirectional,
        bias=draw(st.booleans()),
        batch_first=draw(st.booleans()),
        state=draw(st.booleans()),
        lengths=None if form == "dense" else draw(lengths),
        packed=form == "packed",
        reset=not bidirectional and draw(st.booleans()),
        strides=draw(STRIDES),
        dtype=draw(dtypes(backend)),
        **draw(st.just({}) | step_options(backend, bidirectional)),
    )


def near(results, expected, tolerance):
    """A drawn tensor may be one number that nearly cancels, so all of them give the scale too."""
    scale = max(tensor.abs().max() for tensor in expected if tensor.numel()) / 10
    return SIMULATED or all(
        (ours.cpu().double() - exact).norm() <= tolerance * max(exact.norm(), scale)
        for ours, exact in zip(results, expected, strict=True)
    )


def tolerance_of(dtype):
    return 1e-5 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps


def assert_near(results, expected, dtype):
    assert near(results, expected, tolerance_of(dtype))


@pytest.fixture
def vary_cpu():
    """Draws the instruction set and the threads."""
    sets, threads = cpu.extension.instruction_sets(), torch.get_num_threads()

    def vary(data):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        cpu.extension.use_instruction_set(data.draw(st.sampled_from(sets)))
        torch.set_num_threads(data.draw(st.sampled_from([1, 3])))

    yield vary
    cpu.extension.use_instruction_set(sets[0])
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:dropout option")
def test_gru(backend, vary_cpu):
    @drawing(backend)
    @given(cases(backend), st.data())
    def check(case, data):
        vary_cpu(data)
        ours, exact, stock = gru_results(case, backend)
        # A unit or two can cancel beyond what the dtype holds, and then stock misses as well.
        assume(case.hidden > 2 or near(stock(), exact, tolerance_of(case.dtype) / 4))
        assert_near(ours, exact, case.dtype)

    check()


def test_loss(backend, device, vary_cpu):
    @drawing(backend, share=2)
    @given(st.integers(1, 5), st.integers(1, 5), SIZES | st.integers(1, 3000), st.data())
    def check(batch, steps, classes, data):
        vary_cpu(data)
        dtype, classes = data.draw(dtypes(backend)), classes + 1
        logits = restride(torch.randn(batch, steps, classes).to(device, dtype), data.draw(STRIDES))
        target, exact = torch.randint(classes, (batch, steps)), double(logits.requires_grad_())
        options = {
            "lengths": torch.randint(steps + 1, (batch,)) if data.draw(st.booleans()) else None,
            "ignore_index": data.draw(st.sampled_from([-100, 0, 1])),
            "label_smoothing": data.draw(st.sampled_from([0.0, 0.1, 1.0])),
            "reduction": data.draw(st.sampled_from(["mean", "sum", "none"])),
            "class_weight": torch.rand(classes).to(device) if data.draw(st.booleans()) else None,
        }
        loss = fastgru.masked_cross_entropy(logits, target.to(device), **options)
        expected = stock_loss(exact, target, **options)
        assert_near([loss], [expected], torch.float32)
        assert_near(
            [loss, *gradients([loss], [logits])], [expected, *gradients([expected], [exact])], dtype
        )

    check()
