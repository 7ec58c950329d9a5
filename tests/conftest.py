import os
import re
import signal

import pytest
import torch

if torch.cuda.is_available():
    torch.backends.cudnn.rnn.fp32_precision = "ieee"  # the tolerances are those of float32
else:
    os.environ["TRITON_INTERPRET"] = "1"

import fastgru
from fastgru.checking import first_use
from fastgru.dispatch import cache
from fastgru.loss import check as loss_check
from tests import card
from tests.oracle import device_of

# Their tests run on a GPU if there is one, whatever their parameters.
GPU_FILES = (
    "tests/backends/cuda/test_options.py",
    "tests/backends/cuda/test_scan.py",
    "tests/backends/cuda/test_shared.py",
    "tests/backends/gpu/test_products.py",
    "tests/backends/triton/test_recurrence.py",
    "tests/card/test_first_use.py",
    "tests/card/test_routes.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that want a GPU, for `-m gpu`."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        chosen = [parameters.get(name) for name in ("backend", "name", "device")]
        skips = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
        needs_one = any(re.fullmatch("needs a.* GPU", reason) for reason in skips)
        if needs_one or item.nodeid.startswith(GPU_FILES) or "triton" in chosen or "cuda" in chosen:
            item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A rehearsal stops where a test fails on the zeros that it has read from a simulated card."""
    if not card.REHEARSING or item.nodeid.startswith("tests/card/"):
        return (yield)
    try:
        with card.listening("read") as reads:
            return (yield)
    except AssertionError:
        if reads:
            pytest.xfail("it needs the card's numbers")
        raise


@pytest.fixture(autouse=True, scope="session")
def signals_arrive():
    """A shell's `&` and `nohup` have them ignored, here and in every child."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    if torch.cuda.is_available():  # the tests check the kernels themselves
        monkeypatch.setattr(first_use, "problem", lambda *_: None)
        monkeypatch.setattr(loss_check, "problem", lambda *_: None)
    cache.forget()  # a test may have planted a choice
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    """Each backend in turn, by name, so that nothing falls back unnoticed."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with fastgru.backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return device_of(backend)
