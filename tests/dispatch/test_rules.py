"""The choice on cards that have no table of their own."""

import json
import statistics
import sys
import threading

import pytest
import torch

from benchmarks.gpu_report.__main__ import RESULTS
from benchmarks.gpu_report.parts import table_of
from fastgru import dispatch
from fastgru.backends import registry
from fastgru.backends.interface import Call, Form, Kind
from fastgru.cli import info
from fastgru.dispatch import gpu, table
from tests.dispatch.cards import DEVICES

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("cards")

CALL = Call(DEVICES["A100"], torch.float16, 100, 16, 64, 64, training=True)


def chosen(requested="auto", **changes):
    route = gpu.choose(CALL._replace(**changes), requested).route
    return route.kernel or route.backend


def test_the_rules_stay_near_the_best_of_the_h100s_record():
    """They were fitted to it, so this only guards them against a careless change."""
    (path,) = RESULTS.glob("gpu-report_*h100*.json")
    results = json.loads(path.read_text())["results"]
    results = {name: result for name, result in results.items() if "resident" not in name}  # gone
    times = table_of(results, path, DEVICES["H100"]).entries
    slowdowns = []
    for call, seconds in times.items():
        allowed = [
            k for k in registry.KERNELS if k in seconds and not registry.loses_range(call, k)
        ]
        best = min(seconds[each] for each in (*allowed, table.CUDNN))
        kernel = gpu.choose(call, "auto").route.kernel or table.CUDNN
        slowdowns.append(seconds[kernel] / best)
    assert len(slowdowns) == 546
    assert statistics.mean(slowdowns) <= 1.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["T4", "without Triton"])
def test_a_kernel_serves_where_triton_does_not(name, dtype, monkeypatch):
    if name == "without Triton":
        monkeypatch.setitem(sys.modules, "fastgru.backends.triton", None)
    there = {"device": DEVICES[name], "dtype": dtype, "tf32": dtype == torch.float32}
    assert chosen(**there) == chosen(**there, ragged=True, packed_positions=900) == "rowwise"
    route = gpu.choose(CALL._replace(**there, hidden=4096, needs_kernel=True), "auto").route
    assert route.backend == "torch" and "Triton" in route.reason


def test_compiled_code_counts_only_on_kernels_that_serve(monkeypatch):
    def kind(**changes):
        return dispatch.choose(CALL._replace(**changes), [], False).route.kind

    monkeypatch.setattr(dispatch, "is_compiling", lambda: True)
    assert kind(hidden=4096) is kind(device=DEVICES["T4"]) is Kind.COMPILED
    assert kind(device=DEVICES["T4"], hidden=129) is Kind.STOCK


def test_cudnn_keeps_what_is_in_doubt():
    assert chosen(hidden=1024, input_size=1024) == "grid"
    assert chosen(hidden=2048, input_size=2048, batch=256) == "torch"
    assert chosen(dtype=torch.float32) == "rowwise"
    assert chosen(dtype=torch.float32, hidden=256) == "torch"  # no tensor cores
    assert chosen(hidden=160, training=False) == "torch"  # one launch of cuDNN's
    assert chosen(hidden=160, training=False, dtype=torch.bfloat16) == "grid"  # but not in this


def test_many_rows_share_their_weights():
    assert chosen(hidden=128) == "rowwise"
    assert chosen(hidden=128, batch=256) == "cluster"


def test_a_call_that_cudnn_cannot_serve_gets_a_kernel_at_any_size():
    large = {"hidden": 2048, "input_size": 2048, "batch": 2048}
    assert chosen(**large, needs_kernel=True) == chosen("triton", **large) == "stepped"
    assert chosen(form=Form(reset_after=False), needs_kernel=True) == "grid"


def test_what_no_kernel_serves_says_why():
    assert "float64" in gpu.choose(CALL._replace(dtype=torch.float64), "triton").route.reason
    assert "too large" in gpu.choose(CALL._replace(steps=2**31), "triton").route.reason


def test_a_forced_kernel_stays_in_its_thread():
    seen = []
    with gpu.force_kernel("stepped"):
        thread = threading.Thread(target=lambda: seen.append(chosen()))
        thread.start()
        thread.join()
        seen.append(chosen())
    assert [*seen, chosen()] == ["rowwise", "stepped", "rowwise"]
    with pytest.raises(ValueError, match="warp"), gpu.force_kernel("warp"):
        pass


def test_info_names_each_kernel_and_the_table():
    text = info.describe_gpu(DEVICES["H200"])
    assert "NVIDIA H200, sm_90" in text and "cluster: usable" in text and "rules decide" in text
