"""What the first-use check costs a program, and what it catches."""

import os
import random
import subprocess
import sys
import warnings
from collections import Counter

import pytest
import torch

import fastgru
from fastgru.checking import first_use
from fastgru.dispatch import cache
from tests import card
from tests.card.scripts import SCRIPTS


@pytest.fixture(autouse=True)
def as_a_new_process():
    def forget():
        first_use.verdicts.clear()
        first_use.warned.clear()
        cache.forget()

    forget()
    return forget


def children(launches):
    return {launch.process for launch in launches} - {os.getpid()}


def binaries(launches):
    ours = [each for each in launches if each.process == os.getpid()]
    return Counter(each.binary if each.library == "driver" else each.name for each in ours)


@pytest.mark.parametrize("device", [card.H100, card.RTX_4090])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_checks_just_what_it_runs_with_few_children(name, device, as_a_new_process):
    def launches_of_script():
        random.seed(0)
        with torch.cuda.device(device), card.listening("driver", "cublas") as launches:
            SCRIPTS[name]()
        return [
            each for each in launches if each.library == "driver" or each.name == "cublasGemmEx"
        ]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastgru")
        cold = launches_of_script()
        as_a_new_process()
        warm = launches_of_script()
    assert set(binaries(cold) - binaries(warm)) == set(binaries(warm)) != set()
    waits = {"cluster" in each.name for each in warm if each.cooperative or "cluster" in each.name}
    assert len(children(cold)) <= len(waits) <= 2
    assert not children(warm)


def layer(hidden=512, batch=16):
    return fastgru.GRU(8, hidden, device=card.RTX_4090), torch.empty(9, batch, 8).to(card.RTX_4090)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (card.miscomputing("grid"), "wrong numbers"),
        (card.stalling("stepped_backward"), "no answer"),
    ],
)
def test_a_wrong_or_stalling_kernel_costs_one_warning(fault, words, monkeypatch, as_a_new_process):
    monkeypatch.setattr(first_use, "STALL_SECONDS", 1)
    with fault, torch.no_grad(), pytest.warns(match=words) as caught:
        for size in ((512, 16), (512, 3), (400, 16)):
            assert fastgru.explain(*layer(*size)).kernel == "stepped"
    assert len(caught) == 1
    as_a_new_process()
    with torch.no_grad(), card.listening() as launches, pytest.warns(match="delete"):
        assert fastgru.explain(*layer()).kernel == "stepped"
    assert not launches


NEARLY_FULL = """
import torch, fastgru
print(fastgru.explain(fastgru.GRU(8, 24, device="cuda"), torch.empty(9, 4, 8).cuda()).kernel)
"""


def test_a_reference_that_cannot_start_is_held_against_no_kernel():
    def kernel():
        done = subprocess.run([sys.executable, "-c", NEARLY_FULL], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    with card.failing("cublasCreate"):
        assert kernel() == ""
    assert kernel() == "rowwise"


def test_nothing_is_checked_or_kept_during_a_capture(as_a_new_process):
    gru, x = layer(24)

    def route_in_a_capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()), warnings.catch_warnings():
            warnings.filterwarnings("error", "fastgru")
            return fastgru.explain(gru, x)

    with torch.cuda.device(card.RTX_4090):
        assert route_in_a_capture().backend == "torch"
        assert fastgru.explain(gru, x).kernel == "rowwise"
        as_a_new_process()
        assert route_in_a_capture().kernel == "rowwise"


def test_a_wrong_loss_kernel_costs_one_warning():
    logits, target = torch.empty(4, 9, device="cuda"), torch.zeros(4, device="cuda").long()
    with card.miscomputing("loss"), pytest.warns(match="loss kernel failed") as caught:
        fastgru.masked_cross_entropy(logits, target)
        with card.listening() as launches:
            fastgru.masked_cross_entropy(logits, target)
    assert len(caught) == 1 and not launches


def test_no_lock_is_held_while_the_callers_own_work_is_awaited(monkeypatch):
    """That work may wait for another rank, which needs the lock first."""
    order, locked = [], first_use._locked
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda _: order.append("wait"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: order.append("wait for all streams"))
    monkeypatch.setattr(first_use, "_locked", lambda path: order.append("lock") or locked(path))
    assert fastgru.explain(*layer(24)).kernel == "rowwise"
    assert order == ["wait", "lock"]


def test_a_thread_that_outlives_the_main_one_may_make_the_first_call():
    code = (
        "import threading, torch, fastgru\n"
        "gru, x = fastgru.GRU(8, 24, device='cuda'), torch.empty(9, 4, 8).cuda()\n"
        "serve = lambda: threading.main_thread().join() or print(fastgru.explain(gru, x).kernel)\n"
        "threading.Thread(target=serve).start()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "rowwise\n", done.stderr
