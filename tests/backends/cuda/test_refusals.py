"""The reasons that the CUDA backend gives for not serving a call."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastgru
from fastgru.backends.cuda import compiler, driver, probes, problem
from fastgru.backends.interface import Call
from tests.backends.cuda.emulation import CARDS, emulate, forget_choices

CALL = Call(torch.device("cpu"), torch.float16, 9, 3, 5, 128, 1, False, True, False, False)


@pytest.mark.parametrize(
    ("arch", "change", "reason"),
    [
        (75, {}, "needs sm_80"),
        (89, {"hidden": 129}, "up to 128"),
        (90, {"hidden": 513}, "up to 512"),
        (90, {"hidden": 513, "dtype": torch.float32, "tf32": True}, "up to 512"),
        (90, {"dtype": torch.float32}, "TF32"),
        (90, {"dtype": torch.float64}, "float64"),
        (90, {"steps": 2**16, "batch": 2**15}, "steps times rows"),
    ],
)
def test_a_call_out_of_range_is_refused(arch, change, reason):
    with emulate(arch=arch):
        assert reason in problem(CALL._replace(**change), "cluster")
        assert arch < 80 or problem(CALL, "cluster") is None


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(driver, "card", lambda device: CARDS[90])
    monkeypatch.setattr(
        driver, "_kernel_or_reason", functools.cache(driver._kernel_or_reason.__wrapped__)
    )
    forget_choices()
    yield
    forget_choices()


def test_a_missing_nvrtc_is_named(hopper, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "NVRTC is missing" in problem(CALL, "cluster")
    with pytest.warns(UserWarning, match="NVRTC is missing"):
        assert set(probes.check_primitives(CALL.device).values()) == {False}


def test_a_failed_compilation_is_quoted_and_not_repeated(hopper, monkeypatch):
    monkeypatch.setattr(compiler, "sources", lambda: {"cluster_forward.cu": "#error planted"})
    assert "planted" in problem(CALL, "cluster")
    monkeypatch.delattr(compiler, "cubin")
    assert "planted" in problem(CALL._replace(steps=10), "cluster")


def test_asked_for_by_name_it_raises_without_a_card():
    gru = fastgru.GRU(5, 32, dtype=torch.float16)
    with fastgru.backend("cuda"), pytest.raises(RuntimeError, match="cuda backend cannot serve"):
        gru(torch.zeros(2, 3, 5, dtype=torch.float16))


def test_importing_fastgru_loads_none_of_this():
    code = "import fastgru, sys; sys.exit('fastgru.backends.cuda' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3]).returncode == 0
    )
