import os
import signal

import pytest
import torch

if torch.cuda.is_available():
    torch.backends.cudnn.rnn.fp32_precision = "ieee"  # the tolerances are those of float32
else:
    os.environ["TRITON_INTERPRET"] = "1"

import fastgru
from fastgru.dispatch import cache, check
from tests.oracle import device_of


@pytest.fixture(autouse=True, scope="session")
def signals_arrive():
    """A shell's `&` and `nohup` have them ignored, here and in every child."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    if torch.cuda.is_available():  # the tests check the kernels; a child for each size takes hours
        monkeypatch.setattr(check, "problem", lambda *_: None)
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
