"""The GPU report, rehearsed on the card."""

import json
import subprocess
import sys

from benchmarks.gpu_report import cases, page, parts, targets


def rehearse(folder, *options):
    """The estimates by part, and the record."""
    command = [sys.executable, "-m", "tests.card.report_budget", "--out", folder, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    estimates = [json.loads(line) for line in done.stdout.splitlines() if line[:7] == '{"part"']
    (record,) = folder.glob("gpu-report_*.json")
    return {each["part"]: each for each in estimates}, json.loads(record.read_text())


def test_the_first_part_fits_a_bare_machine_and_answers_its_three_questions(tmp_path):
    estimates, report = rehearse(tmp_path, "--part", "essential")
    checked, *_, timed = estimates["essential"]["seconds"]
    assert checked <= parts.SECONDS - parts.TIMING_SECONDS
    assert timed - checked <= parts.TIMING_SECONDS

    measured = [
        row["target"] for row in targets.assess(report["results"]) if row["met"] is not None
    ]
    for words in ("accuracy", "the test suite", "tf32 inference over", "tf32 training over"):
        assert any(target.startswith(words) for target in measured), words
    assert all(f"| {case.name} |" in page.sections(report)["models"] for case in cases.MODELS)


def test_the_other_parts_run_at_tiny_sizes(tmp_path):
    others = ["tf32", "drawn", "extras", "host", "sanitize"]
    estimates, _ = rehearse(tmp_path, "--rehearse", "--kernel", "cluster", "--part", *others)
    assert all(estimates[part]["binaries"] for part in others)
