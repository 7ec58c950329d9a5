"""Jobs that check a GRU kernel on the card: against float64, for repeatability, and in a graph."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from fastgru.backends import registry
from fastgru.backends.interface import Form
from fastgru.checking.comparison import FLOAT32_LIMIT, examine, relative_error
from fastgru.checking.isolation import Record, attempt
from fastgru.dispatch import gpu
from fastgru.tuning.measuring import served
from fastgru.tuning.workloads import DTYPES, Case, Workload, running

# Odd sizes, each form of input, and enough rows and units for several programs of each kernel.
CASES = (
    Case(9, 19, 5, 13, 2, "padded", state=True),
    Case(1, 3, 24, 32, bias=False),
    Case(33, 37, 40, 128, 2, "packed", state=True),
    Case(12, 21, 33, 200, 1, "reset", state=True),
    Case(21, 70, 64, 512, 2, "padded"),
    Case(6, 150, 96, 1024, 1, "packed", state=True),
    Case(4, 16, 48, 2048, 1, "reset", state=True),
)
FORMS = (Form(relu=True, decay=True, hold=True, recurrent_mask=True), Form(reset_after=False))
REHEARSAL_CASES = (Case(2, 3, 5, 13, 2, "padded", state=True),)


def accuracy(case: Case, precision: str, device: torch.device) -> Record:
    """Outputs and gradients against float64 stock. Call it inside `running`."""
    stock = Workload(case, DTYPES[precision], device)
    exact = stock.variant(dtype=torch.float64).train()
    exact += exact[:2]
    ours = stock.variant(ours=True)
    error = relative_error([*ours.train(), *ours.infer()], exact)
    limit = FLOAT32_LIMIT
    if precision != "float32":
        # cuDNN may use TF32 or not as it likes, so the yardstick is float16, of the same digits.
        rounded = stock.variant(dtype=torch.float16) if precision == "tf32" else stock
        limit = 2 * relative_error(rounded.train(), exact[:-2])
    return {"passed": error <= limit, "error": error, "limit": limit}


def check_kernel(
    kernel: str, precision: str, device: torch.device, cases: Sequence[Case], repeats: int
) -> Iterator[Record]:
    """Accuracy on each case that the kernel serves; the other checks on the longest of them."""
    if not (cases := served(kernel, precision, device, cases)):
        return
    with running(kernel, precision):
        for case in cases:
            label = {"check": "accuracy", "case": case._asdict()}
            yield attempt(label, accuracy, case, precision, device)
        case = max(cases, key=lambda case: case.steps * case.hidden)._replace(form="padded")
        for form in FORMS:
            call = case.call(precision, device)._replace(form=form, directions=1)
            if not registry.problem(call, kernel):
                yield attempt({"check": "options", "form": form._asdict()}, examine, call, kernel)
        ours = Workload(case, DTYPES[precision], device).variant(ours=True)
        yield attempt({"check": "repeatable", "repeats": repeats}, _repeatable, ours, repeats)
        if device.type == "cuda":
            yield attempt({"check": "never waits"}, _never_waits, ours)
            other = torch.device("cuda", (device.index + 1) % torch.cuda.device_count())
            if other != device and served(kernel, precision, other, [case]):
                yield attempt({"check": "another card"}, accuracy, case, precision, other)
            yield attempt({"check": "CUDA graph"}, _replays, ours.variant(ours=True))


def check_primitives(device: torch.device) -> Iterator[Record]:
    """The CUDA kernels' building blocks, one at a time."""
    if served("rowwise", "float16", device, [Case(1, 1, 64, 64)]):
        from fastgru.backends.cuda import probes

        for name, passed in probes.check_primitives(device).items():
            yield {"check": name, "passed": passed}


def check_first_use(device: torch.device) -> Iterator[Record]:
    """What a user's first call waits for, with its child process and no verdict kept."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, FASTGRU_CHECKS=empty):
        for hidden in (64, 1024):
            call, start = Case(256, 16, hidden, hidden).call("tf32", device), time.perf_counter()
            with warnings.catch_warnings(record=True, action="always") as caught:
                route = gpu.choose(call, "auto").route
            record = {"route": route.reason, "seconds": time.perf_counter() - start}
            complaints = [str(each.message) for each in caught if "fastgru" in str(each.message)]
            yield record | {"passed": not complaints, "warnings": complaints}


def exercise_kernel(
    kernel: str, precision: str, device: torch.device, cases: Sequence[Case]
) -> Iterator[Record]:
    """Run our kernels and none of cuDNN's, for a sanitizer to watch."""
    with running(kernel, precision):
        for case in served(kernel, precision, device, cases):
            ours = Workload(case, DTYPES[precision], device).variant(ours=True)
            finite = all(result.isfinite().all() for result in (*ours.train(), *ours.infer()))
            yield {"case": case._asdict(), "passed": finite}


def _repeatable(ours: Workload, repeats: int) -> Record:
    first = ours.train()
    differing = first[0].new_zeros((), dtype=torch.int64)  # read once: waiting is slow
    for _ in range(repeats):
        for again, result in zip(ours.train(), first, strict=True):
            differing += (again != result).sum()
    return {"passed": int(differing) == 0, "differing": int(differing)}


def _never_waits(ours: Workload) -> Record:
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return {"passed": True}


def captured(call: Callable[[], Sequence[Tensor]]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
    """A call as a graph, captured on a side stream, and the tensors that it fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        return graph, call()


def _replays(ours: Workload) -> Record:
    """Replay twice on changed input."""
    with torch.cuda.device(ours.x.device):  # streams and graphs belong to the current card
        graph, replayed = captured(ours.train)
        ours.x.detach().mul_(0.5)
        graph.replay()
        graph.replay()
    return {"passed": all(map(torch.equal, replayed, ours.train()))}
