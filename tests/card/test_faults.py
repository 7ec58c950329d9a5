"""Planted faults take effect, in child processes too, and the card refuses as a real one does."""

import subprocess
import sys

import pytest
import torch

import fastgru
from fastgru.tuning.workloads import running
from tests import card

CHILD = """
import faulthandler, torch
print(torch.cuda.get_device_name())
x = torch.ones(2, 2, device="cuda")
try:
    x @ x
except RuntimeError as error:
    print(error, flush=True)
faulthandler.dump_traceback_later(1, exit=True)
torch.cuda.synchronize()
"""


def test_a_child_meets_the_chosen_card_and_its_faults():
    with (
        card.only(card.RTX_4090),
        card.failing("cublasCreate"),
        card.stalling("aten"),
        card.listening("aten") as launches,
    ):
        child = subprocess.run([sys.executable, "-c", CHILD], capture_output=True, text=True)
    assert "RTX 4090" in child.stdout and "CUBLAS_STATUS_ALLOC_FAILED" in child.stdout
    assert "in synchronize" in child.stderr
    assert len(launches) == 1


def test_a_kernel_that_miscomputes_is_passed_over():
    gru, x = fastgru.GRU(8, 24, device="cuda"), torch.empty(50, 4, 8, device="cuda")
    with running("auto", "float32"), card.miscomputing("rowwise"), pytest.warns(match="rowwise"):
        assert fastgru.explain(gru, x).backend == "torch"


def test_reading_a_value_during_a_capture_is_refused():
    x = torch.ones(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="refuses"):
        x.sum().item()
