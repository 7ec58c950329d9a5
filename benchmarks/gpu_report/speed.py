"""Jobs that time the GRU as users call it, with the host's time and under CUDA graphs."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor, nn

import fastgru
from benchmarks.gpu_report.checks import captured
from benchmarks.lengths import draw_lengths, pack
from fastgru.backends import cpu
from fastgru.checking.isolation import Record, attempt
from fastgru.dispatch import gpu
from fastgru.tuning.measuring import served
from fastgru.tuning.timing import race
from fastgru.tuning.workloads import DTYPES, Case, Workload, running

Timed = Callable[[], Any]
Measure = Callable[[Case, str, torch.device, float], Record]
Tables = Literal["none", "report"]  # what `auto` consults

_DRAWS = 1000  # more batches than a timing has calls, unless one takes under 50 us

# By the case's name: the module's options, and the call's with their sizes for each position.
STEP_OPTIONS: dict[str, tuple[dict[str, Any], dict[str, bool]]] = {
    "AUGRU": ({}, {"hold": False}),
    "GRU-D": ({}, {"decay": True}),
    "reset-before": ({"reset_after": False}, {}),
}


def time_cases(
    measure: Measure,
    kernel: str,
    precision: str,
    device: torch.device,
    tables: Tables,
    folder: Path,
    cases: Sequence[Case],
    seconds: float,
) -> Iterator[Record]:
    """`measure` of each case, on one kernel or on `auto`. The report's table is in `folder`."""
    with _choosing_by(tables, folder), running(kernel, precision):
        for case in cases if kernel == "auto" else served(kernel, precision, device, cases):
            yield attempt({"case": case._asdict()}, measure, case, precision, device, seconds)


def as_called(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    """Seconds a call of each side in each mode. Packed input has new lengths at each call."""
    both = _pair(case, precision, device)
    batches = _packed_batches(both["stock"]) if case.form == "packed" else []

    def contender(workload: Workload, call: Timed) -> Timed:
        drawn = itertools.cycle(batches)

        def on_new_lengths() -> Any:
            workload.x, workload.packing, workload.incoming[0] = next(drawn)
            return call()

        return on_new_lengths if batches else call

    return {
        mode: race({n: contender(w, getattr(w, call)) for n, w in both.items()}, device, seconds)
        for mode, call in (("inference", "infer"), ("training", "train"))
    }


def _packed_batches(workload: Workload) -> list[tuple[Tensor, list[Tensor], Tensor]]:
    """Inputs, packings and incoming gradients, made ahead so that the clock does not see it."""
    steps, batch = workload.case[:2]
    x, incoming = (
        torch.randn(steps * batch, each.shape[1], dtype=each.dtype, device=each.device)
        for each in (workload.x, workload.incoming[0])
    )
    return [
        (x[:positions].requires_grad_(), packing, incoming[:positions])
        for positions, packing in pack(draw_lengths(_DRAWS, steps, batch), x.device)
    ]


def eager(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    record, both = as_called(case, precision, device, seconds), _pair(case, precision, device)
    record["training_route"] = both["ours"].explain()
    if device.type == "cuda":
        record["peak_bytes"] = {name: peak_bytes(each.train, device) for name, each in both.items()}
    return record


def graphed(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    both = _pair(case, precision, device)
    calls = {name: (each.infer, each.train) for name, each in both.items()}
    try:
        return _replayed(calls, device, seconds)
    except RuntimeError as error:
        if case.form != "packed":
            raise
        return {"skipped": str(error)[-300:]}  # neither side promises to capture an upload


def beside_lstm(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    """Under graphs, with `nn.LSTM` as stock: only that gets cuDNN's large persistent kernel."""
    ours = _pair(case, precision, device)["ours"]
    lstm = nn.LSTM(case.input_size, case.hidden, device=device, dtype=ours.x.dtype)
    x = ours.x.detach().requires_grad_()

    def infer() -> Any:
        with torch.no_grad():
            return lstm.eval()(x)

    def train() -> Any:
        return torch.autograd.grad(lstm.train()(x)[0], [x, *lstm.parameters()], ours.incoming)

    return _replayed({"stock": (infer, train), "ours": (ours.infer, ours.train)}, device, seconds)


def beside_loop(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    """Training with step options, beside the reference loop, which projects its input at once."""
    options, factors = STEP_OPTIONS[case.name]
    place: dict[str, Any] = {"device": device, "dtype": DTYPES[precision]}
    gru = fastgru.GRU(case.input_size, case.hidden, **options, **place)
    x = torch.randn(case.steps, case.batch, case.input_size, **place, requires_grad=True)
    incoming = torch.randn(case.steps, case.batch, case.hidden, **place)
    given = {
        name: torch.rand(incoming.shape[: 2 + for_each_unit], **place, requires_grad=True)
        for name, for_each_unit in factors.items()
    }

    def train(backend: str) -> object:
        with fastgru.backend(backend):
            output, _ = gru(x, **given)
        return torch.autograd.grad(output, [x, *given.values(), *gru.parameters()], incoming)

    calls = {"stock": partial(train, "torch"), "ours": partial(train, "auto")}
    route = fastgru.explain(gru, x, **given)
    return {"training": race(dict(calls), device, seconds), "training_route": route.reason}


def host_cost(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    """Launches and the host's time of a short call, where they are the whole cost."""
    return {
        f"{name} {mode}": _host_cost(call, device)
        for name, each in _pair(case, precision, device).items()
        for mode, call in (("inference", each.infer), ("training", each.train))
    }


def time_threads(cases: Sequence[Case], counts: Sequence[int], seconds: float) -> Iterator[Record]:
    """The C++ kernels beside stock, on as many of `counts` threads as this host has cores."""
    usual, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))
    for threads in [] if cpu.problem else [count for count in counts if count <= cores]:
        torch.set_num_threads(threads)
        for case in cases:
            label = {"threads": threads, "case": case._asdict()}
            yield attempt(label, as_called, case, "float32", torch.device("cpu"), seconds)
    torch.set_num_threads(usual)


def peak_bytes(function: Timed, device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    function()
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def _choosing_by(tables: Tables, folder: Path) -> Iterator[None]:
    with mock.patch.dict(
        os.environ, FASTGRU_TABLES=str(folder if tables == "report" else os.devnull)
    ):
        gpu.reload_tables()
        yield
    gpu.reload_tables()


def _pair(case: Case, precision: str, device: torch.device) -> dict[str, Workload]:
    stock = Workload(case, DTYPES[precision], device)
    return {"stock": stock, "ours": stock.variant(ours=True)}


def _replayed(
    calls: Mapping[str, tuple[Timed, Timed]], device: torch.device, seconds: float
) -> Record:
    """Each side's inference and training as graphs. A rehearsal calls them as they are."""
    record = {}
    for index, mode in enumerate(("inference", "training")):
        replays = {name: pair[index] for name, pair in calls.items()}
        if device.type == "cuda":
            replays = {name: captured(call)[0].replay for name, call in replays.items()}
        record[mode] = race(replays, device, seconds)
    return record


def _host_cost(call: Timed, device: torch.device) -> Record:
    on_gpu = device.type == "cuda"
    calls = 20 if on_gpu else 1  # too few to fill the launch queue, which would block
    call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    record: Record = {"host_seconds": (time.perf_counter() - start) / calls}
    if on_gpu:
        torch.cuda.synchronize(device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize(device)
        events = profile.events() or []
        on_card = torch.autograd.DeviceType.CUDA
        record["launches"] = [event.name[:60] for event in events if event.device_type == on_card]
    return record
