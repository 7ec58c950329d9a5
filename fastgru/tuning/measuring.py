"""Checks and times a kernel beside `nn.GRU` on many shapes, and enters the result in a table."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from fastgru.backends import registry
from fastgru.checking.comparison import examine
from fastgru.checking.first_use import is_own_failure
from fastgru.checking.isolation import Outcome, Record, attempt
from fastgru.dispatch.table import DTYPES, Table
from fastgru.tuning.timing import race
from fastgru.tuning.workloads import Case, Workload, running

MODES = ("inference", "training")
_KILLED = ("exit status -9", "exit status -15")  # by the host, for memory or time


def check_kernel(
    kernel: str, precision: str, device: torch.device, cases: Sequence[Case]
) -> Iterator[Record]:
    """A job: check the kernel at each size among the cases."""
    calls = [case.call(precision, device) for case in served(kernel, precision, device, cases)]
    for call in dict.fromkeys(call._replace(ragged=False) for call in calls):
        yield attempt({"hidden": call.hidden, "batch": call.batch}, examine, call, kernel)


def time_kernel(
    kernel: str, precision: str, device: torch.device, cases: Sequence[Case], seconds: float
) -> Iterator[Record]:
    """A job: seconds a call for `stock` and `ours` in each mode, through the public module."""
    with running(kernel, precision):
        for case in served(kernel, precision, device, cases):
            yield attempt({"case": case._asdict()}, time_case, case, precision, device, seconds)


def time_case(case: Case, precision: str, device: torch.device, seconds: float) -> Record:
    stock = Workload(case, DTYPES[precision], device)
    ours = stock.variant(ours=True)
    return {
        "inference": race({"stock": stock.infer, "ours": ours.infer}, device, seconds),
        "training": race({"stock": stock.train, "ours": ours.train}, device, seconds),
    }


def served(kernel: str, precision: str, device: torch.device, cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if not registry.problem(case.call(precision, device), kernel)]


def enter(
    table: Table, kernel: str, precision: str, device: torch.device, outcomes: Sequence[Outcome]
) -> None:
    """Merge in one kernel's checks, which come first, and times. All else in the table stays."""
    records = [record for outcome in outcomes for record in outcome.records]
    # A process that dies before its first record may not have reached the kernel.
    endings = [each.failure or "" for each in outcomes if each.records]
    crashed = any("exit status" in ending and ending not in _KILLED for ending in endings)
    sound = not crashed and not any(map(is_own_failure, records))
    if sound and outcomes[0].verdict != "passed":
        return
    table.passed.setdefault(precision, {})[kernel] = sound
    timed = [record for record in records if MODES[0] in record]
    for record, mode in itertools.product(timed if sound else [], MODES):
        call = Case(**record["case"]).call(precision, device)
        table.add(call._replace(training=mode == "training"), kernel, **record[mode])


def shape_grid(
    steps: Sequence[int], batches: Sequence[int], hiddens: Sequence[int], forms: Sequence[str]
) -> list[Case]:
    """Every combination, with as many inputs as hidden units, the smaller ones first."""
    sizes = itertools.product(hiddens, batches, steps, forms)
    return [Case(count, batch, hidden, hidden, form=form) for hidden, batch, count, form in sizes]


def short_stacks(batches: Sequence[int], hiddens: Sequence[int]) -> list[Case]:
    """Few steps through several layers, where the host's time decides."""
    cases = shape_grid([4], batches, hiddens, ["dense"])
    return [case._replace(layers=4) for case in cases if case.hidden <= 256]
