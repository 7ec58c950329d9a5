"""The GPU report, end to end under Triton's interpreter, and how it judges its results."""

import json
import os
import pickle
from unittest import mock

import pytest
import torch

import fastgru
from benchmarks.gpu_report import __main__ as report_command
from benchmarks.gpu_report import cases, page, parts, runner, speed, targets
from fastgru.checking.isolation import Outcome
from fastgru.tuning.workloads import Case

pytest.importorskip("triton")


def in_this_process(job, limit, environment, wrapper):
    """Thirty processes would spend minutes on importing PyTorch."""
    with mock.patch.dict(os.environ, environment):
        return Outcome(json.loads(json.dumps(list(pickle.loads(pickle.dumps(job))()))), None, "")


def result(*records, failure=None):
    return {"records": list(records), "failure": failure, "log": ""}


def timed(case, stock, ours):
    times = {"stock": stock, "ours": ours}
    return {"case": case._asdict(), "inference": times, "training": times}


def judged(results, words):
    rows = [row for row in targets.assess(results) if words in row["target"]]
    return [(row["measured"] and round(row["measured"], 6), row["met"]) for row in rows]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
def test_the_rehearsal_runs_in_parts_and_reaches_each_speed_target(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "run_job", in_this_process)
    monkeypatch.setattr(parts.shutil, "which", lambda name: name)
    digest = report_command.sources_digest()  # the sources may be edited while this runs
    monkeypatch.setattr(report_command, "sources_digest", lambda: digest)
    common = ["--rehearse", "--out", str(tmp_path), "--kernel", "grid", "--part"]
    assert report_command.main([*common, "essential", "tf32", "float16", "drawn"]) == 0
    assert report_command.main([*common, "extras", "host", "sanitize"]) == 0

    (path,) = tmp_path.glob("gpu-report_*.json")
    report = json.loads(path.read_text())
    assert report["setting"]["rehearsal"]
    assert all(row["met"] is None for row in report["targets"])
    beyond_it = ("bfloat16", "cluster", "peak memory", "the test suite", "the loss over", "copy")
    for row in report["targets"]:
        assert row["measured"] or any(words in row["target"] for words in beyond_it), row
    sections = page.sections(report)
    assert all("|" in sections[name] for name in ("summary", "models", "drawn", "threads"))


def record_in(folder, results, **changes):
    setting = {"table": "card.json", "rehearsal": False, "sources": "0", "commit": "a"} | changes
    path = folder / f"{len(list(folder.iterdir()))}.json"
    path.write_text(json.dumps({"setting": setting, "results": results}))
    return str(path)


def test_records_merge_without_a_gpu_and_no_failure_is_lost(tmp_path):
    right, wrong, stopped = result({"passed": True}), result({"passed": False}), result(failure="x")
    first = record_in(tmp_path, {"a": right, "b": wrong, "c": right, "d": stopped})
    second = record_in(tmp_path, {"b": right, "c": stopped, "d": right, "e": right}, commit="b")
    assert report_command.main(["--merge", first, second, "--out", str(tmp_path)]) == 1
    merged = json.loads((tmp_path / "gpu-report_card.json").read_text())["results"]
    assert merged == dict.fromkeys("acde", right) | {"b": wrong}


def test_records_of_different_code_do_not_merge(tmp_path, capsys):
    records = [record_in(tmp_path, {}, sources=sources) for sources in "01"]
    with pytest.raises(SystemExit):
        report_command.main(["--merge", *records, "--out", str(tmp_path)])
    assert "differs in sources" in capsys.readouterr().err


def test_a_packed_timing_has_new_lengths_at_each_call_and_the_same_for_both_sides():
    def listen(module, arguments):
        seen[isinstance(module, fastgru.GRU)].append(tuple(arguments[0].batch_sizes.tolist()))

    seen = [], []
    with torch.nn.modules.module.register_module_forward_pre_hook(listen):
        speed.as_called(Case(20, 8, 3, 4, form="packed"), "float32", torch.device("cpu"), 0)
    stock, ours = seen
    assert stock == ours
    assert len(set(ours)) == len(ours) / 2 > 1  # inference and training take the same batches


def test_a_target_is_judged_only_if_every_case_was_measured():
    fast, slow = timed(cases.MODELS[0], 40, 1), timed(cases.PUBLISHED[-1], 9, 10)
    name, models = "auto/tf32/auto", "over cuDNN, mean of the model shapes"
    assert judged({name: result(fast, slow)}, models) == [(40, True)] * 2
    assert judged({name: result(fast, slow)}, "tf32, worst") == [(0.9, False)]
    for partly in (result(fast, failure="stopped"), result(fast, {"skipped": "out of memory"})):
        assert judged({name: partly}, "tf32, worst") == [(40, None)]


def test_large_layers_are_compared_with_grid_case_by_case():
    shapes = cases.LARGE["tf32"]
    results = {
        "graphs/tf32/auto": result(*(timed(case, 99, case.batch) for case in cases.PUBLISHED)),
        "large/tf32": result(*(timed(case, 1, 96) for case in shapes)),
    }
    assert judged(results, "over the grid kernel") == [(1.5, False), (None, None)]


def test_the_pages_hold_the_stored_records_figures():
    (path,) = report_command.RESULTS.glob("gpu-report_*h100-80gb*.json")
    sections = page.sections(json.loads(path.read_text()))
    assert sections.pop("gpu") in (report_command.ROOT / "README.md").read_text()
    assert all(section in page.PAGE.read_text() for section in sections.values())
