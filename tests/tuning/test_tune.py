"""Jobs in processes of their own, and the table that `tune` makes of their results."""

import pytest
import torch

from fastgru.__main__ import main
from fastgru.checking.isolation import Outcome, attempt, run_job
from fastgru.dispatch import table
from fastgru.tuning import measuring
from fastgru.tuning.workloads import Case
from tests.tuning import jobs

CPU = torch.device("cpu")
CASE = Case(8, 2, 4, 4)
GOOD, BAD = {"passed": True}, {"passed": False}


def ended(*records, failure=None):
    return Outcome(list(records), failure, "")


def timed(stock, ours):
    times = {"stock": stock, "ours": ours}
    return ended({"case": CASE._asdict(), "inference": times, "training": times})


def test_a_crash_keeps_earlier_records():
    outcome = run_job(jobs.crash, limit=300)
    assert (outcome.records, outcome.failure) == ([GOOD], "exit status 3")
    assert outcome.verdict == "unfinished"


def test_a_hang_is_stopped():
    assert run_job(jobs.hang, limit=1).failure == "stopped after 1 s"


def test_an_exception_fails_only_its_record():
    record = attempt({"check": "division"}, lambda: {"value": 1 / 0})
    assert record["passed"] is False
    assert "ZeroDivisionError" in record["exception"]


@pytest.mark.parametrize(
    ("outcomes", "passed"),
    [
        ([ended(GOOD), timed(8, 6)], True),
        ([ended(GOOD), timed(8, 6), ended(failure="exit status 1")], True),
        ([ended(GOOD), timed(8, 6), ended(GOOD, failure="exit status 86")], False),
        ([ended(GOOD, BAD), timed(8, 6)], False),
        ([ended(GOOD, BAD | {"cause": "OSError: No space left on device"})], None),
        ([ended(GOOD), timed(8, 6), ended(GOOD, failure="exit status -9")], True),
        ([ended(GOOD, failure="stopped after 1 s"), timed(8, 6)], None),
        ([ended()], None),
    ],
)
def test_only_a_kernel_that_passed_everything_joins_those_timed_before(outcomes, passed, tables):
    found = table.Table(tables, {}, {})
    measuring.enter(found, "grid", "float16", CPU, [ended(GOOD), timed(4, 2)])
    measuring.enter(found, "stepped", "float16", CPU, outcomes)
    assert found.passed["float16"].get("stepped") is passed
    seconds = {"cudnn": 4, "grid": 2} | ({"stepped": 3} if passed else {})
    assert list(found.entries.values()) == [seconds] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_tune_merges_into_the_table_that_auto_finds(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(measuring, "short_stacks", lambda *sizes: [])  # slow in the interpreter
    before = {CASE.call("float32", CPU): {"cudnn": 2, "grid": 1}}
    table.Table(table.users_path(CPU), {"float32": {"grid": False}}, before).write()
    sizes = ["--hidden", "4", "--batch", "2", "--steps", "1"]
    assert main(["tune", "--device=cpu", "--precision=float32", "--kernel=stepped", *sizes]) == 0
    found = table.find(CPU)
    assert found.passed == {"float32": {"grid": False, "stepped": True}}
    new = [entry for call, entry in found.entries.items() if before.get(call) != entry]
    assert [set(entry) for entry in new] == [{"cudnn", "stepped"}] * 4
    assert len(found.entries) == 5


def test_tune_names_a_missing_gpu(capsys):
    assert main(["tune", "--device", "cuda:99"]) == 2
    assert "cuda:99" in capsys.readouterr().err
