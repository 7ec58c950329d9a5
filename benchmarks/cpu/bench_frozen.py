"""`fastgru.freeze` beside `quantize_dynamic` and ONNX Runtime, on one thread and on all."""

import time
from functools import partial

import pytest
import torch

from benchmarks.cpu import contenders
from benchmarks.shapes import DEPLOYED, SHAPES, mix

CONTENDERS = {
    "int8": partial(contenders.frozen, dtype=torch.int8),
    "quantize_dynamic": contenders.quantize_dynamic,
    "ONNX Runtime": contenders.onnx_runtime,
}
OTHER_DTYPES = {
    name: partial(contenders.frozen, dtype=getattr(torch, name))
    for name in ("bfloat16", "float16", "float32")
}


def pytest_generate_tests(metafunc):
    moved = mix(metafunc.config.getoption("--mix-seed"))
    runs = [
        pytest.param(shape, threads, name, id=f"{shape.name}-{threads}-{name}")
        for shape in SHAPES + DEPLOYED + moved
        if shape.hidden >= 128
        for threads in sorted({1, torch.get_num_threads()})
        for name in [*CONTENDERS, *(OTHER_DTYPES if is_streamed(shape) else ())]
    ]
    metafunc.parametrize(("shape", "threads", "contender"), runs)


def is_streamed(shape):
    return shape.steps == shape.batch == 1 and not shape.name.startswith("~")


def percentile_99(call, calls=1000):
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(f"{sorted(times)[calls * 99 // 100]:.4g}")


@torch.no_grad()
def test_frozen(measure, benchmark, request, shape, threads, contender):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    work = contenders.workload(shape, ours=False)
    call = (CONTENDERS | OTHER_DTYPES)[contender](work)
    notes = {"shape": shape._asdict(), "threads": threads}
    error = contenders.state_error(shape, work, call(), exported=contender == "ONNX Runtime")
    assert error < 0.2
    measure(call, "frozen", f"{shape.name}, {threads}", contender, **notes)
    benchmark.extra_info[f"{contender} error"] = float(f"{error:.3g}")
    if is_streamed(shape):
        benchmark.extra_info[f"{contender} p99"] = percentile_99(call)
