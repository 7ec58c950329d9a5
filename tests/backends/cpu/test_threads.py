"""The kernels give the same bits on whatever threads they get."""

import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

import fastgru
from fastgru._torch import thread_pool
from fastgru.backends import cpu
from tests.backends.cpu.test_safety import SANITIZED
from tests.oracle import assert_close, gradients

Run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
Pool = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Run, ctypes.c_void_p)
linux_only = pytest.mark.skipif(sys.platform != "linux" or SANITIZED, reason="reads /proc")


@contextmanager
def pool(share, always=True):
    """Puts `share(parts, run)` in the place of PyTorch's pool. Yields the sizes of its jobs."""
    jobs = []

    @Pool
    def parallel_for(begin, end, grain, run, context):
        jobs.append(end)
        return share(end, lambda span: run(*span, context)) or 0

    cpu.extension.use_thread_pool(ctypes.cast(parallel_for, ctypes.c_void_p).value, always)
    try:
        yield jobs
    finally:
        cpu.extension.use_thread_pool(thread_pool(), False)


def queue(workers, ranges=None):
    def share(parts, run):
        count = min(parts, ranges or parts)
        with ThreadPoolExecutor(workers) as executor:
            executor.map(run, pairwise(parts * index // count for index in range(count + 1)))

    return share


POOLS = {
    "grants the caller alone": lambda parts, run: run((0, parts)),
    "grants two threads": queue(2, ranges=2),
    "grants three threads": queue(3, ranges=3),
    "queues the parts for one thread": queue(1),
    "queues the parts for three threads": queue(3),
    "fails": lambda parts, run: 1,
}


def training_step(steps, batch, features, hidden, **options):
    module, classes = fastgru.GRU(features, hidden, **options), 300
    x = torch.randn(steps, batch, features, requires_grad=True)
    weight = torch.randn(classes, module(x)[0].shape[-1], requires_grad=True)
    target = torch.randint(classes, (steps, batch))

    def step():
        with fastgru.backend("cpu"):
            output, h_n = module(x)
            results = [output, h_n, fastgru.linear_cross_entropy(output, weight, target)]
        return [*results, *gradients(results, [x, weight, *module.parameters()])]

    return step


@pytest.mark.parametrize("threads", [2, 6], indirect=True)
@pytest.mark.parametrize("sizes", [(1, 1, 400, 400), (9, 2, 31, 400), (30, 40, 20, 30)])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"reset_after": False}], ids=str)
def test_any_pool_gives_the_same_bits(threads, sizes, options):
    step = training_step(*sizes, **options)
    expected = step()
    for share in POOLS.values():
        with pool(share) as jobs:
            assert_close(step(), expected, 0)
        assert max(jobs) > 1


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_call_from_inside_the_pool_gives_the_same_bits(threads):
    step, found = training_step(9, 2, 31, 400), []
    expected = step()
    assert Pool(thread_pool())(0, 2, 1, Run(lambda *_: found.append(step())), None) == 0
    assert len(found) == 2
    for results in found:
        assert_close(results, expected, 0)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_every_thread_flushes_denormals_as_the_caller_does(threads):
    module = fastgru.GRU(1, 64, bias=False).requires_grad_(False)
    x, state = torch.zeros(2, 512, 1), torch.full((1, 512, 64), 1e-39)
    assert module(x, state)[0].all()
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush them")
        output = module(x, state)[0]
    finally:
        torch.set_flush_denormal(False)
    assert not output.any()


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_a_slow_pool_is_left_alone_and_later_tried_again(threads):
    module, x = fastgru.GRU(64, 64).requires_grad_(False), torch.randn(50, 16, 64)

    def stalls(parts, run):
        time.sleep(0.03)  # loses more than threads can have in credit
        run((0, parts))

    with pool(stalls, always=False) as jobs:
        calls = 0
        for _ in range(100_000):  # far more than the 3.2 s of computing that a loss can cost
            module(x)
            calls += len(jobs) == 1
            if len(jobs) == 2:
                break
    assert len(jobs) == 2
    assert calls > 2


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", "import os, torch, fastgru\n" + code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@linux_only
def test_the_kernels_start_no_threads_and_accept_a_limit():
    code = """
torch.set_num_threads(4)
torch.randn(1 << 20).exp()
before = len(os.listdir("/proc/self/task"))
module, x = fastgru.GRU(31, 400), torch.randn(9, 2, 31)
with fastgru.backend("cpu"):
    found = module(x)[0]
assert len(os.listdir("/proc/self/task")) == before
with fastgru.backend("torch"):
    torch.set_num_threads(1)
    torch.testing.assert_close(found, module.double()(x.double())[0].float())
"""
    run_python(code, OMP_THREAD_LIMIT="3")
