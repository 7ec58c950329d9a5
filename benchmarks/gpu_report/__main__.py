"""Check the kernels on a GPU, time them beside cuDNN, and say which targets hold.

Needs only PyTorch and Triton. Each part ends within 9 minutes, and all add to one JSON file.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_report import targets
from benchmarks.gpu_report.parts import PARTS, Parts, table_of
from benchmarks.gpu_report.programs import ROOT
from benchmarks.gpu_report.runner import Results, Runner, outcome
from fastgru import caches
from fastgru.backends.gpu import card
from fastgru.backends.registry import KERNELS
from fastgru.checking.isolation import Record
from fastgru.dispatch import table

RESULTS = ROOT / "benchmarks" / "results"


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a job failed or did not finish. A missed speed target is only reported."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, help="default: all, or none to --merge")
    parser.add_argument("--merge", nargs="+", type=Path, default=[], help="records of other runs")
    parser.add_argument("--kernel", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--out", type=Path, help="a folder; default: benchmarks/results")
    parser.add_argument("--commit", help="for a copy of the checkout that has no git history")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, and needs no GPU")
    args = parser.parse_args(arguments)
    names = args.part or (() if args.merge else PARTS)
    if names and not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --rehearse runs the same steps on the CPU")

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    others = {path: json.loads(path.read_text()) for path in args.merge}
    setting = _setting(device, args) if names else others[args.merge[0]]["setting"]
    if setting["rehearsal"] and args.out is None:
        parser.error("a rehearsal needs --out: its numbers are no results")
    directory = (args.out or RESULTS).resolve()
    table_path = directory / setting["table"]
    path = directory / f"gpu-report_{table_path.name}"
    for other, report in others.items():
        if differences := _differences(setting, report["setting"]):
            parser.error(f"cannot merge {other}: it differs in {', '.join(differences)}")
    results = _earlier_results(setting, path, RESULTS / path.name)
    for report in others.values():
        results = _merged(results, report["results"])

    def save() -> list[Record]:
        rows = targets.assess(results)
        rows = [row | {"met": None} for row in rows] if setting["rehearsal"] else rows
        report = {"setting": setting, "targets": rows, "results": results}
        caches.write(path, json.dumps(report).encode())
        return rows

    # The drawn shapes change with every change of the code, so no code is fitted to them.
    seed = int(setting["sources"], 16)
    parts = Parts(Runner(device, results, save), args.kernel, table_path, seed, args.rehearse)
    for name in names:
        table_of(results, table_path, device).write()
        parts.run(name)
    rows = save()

    verdicts = {name: outcome(result).verdict for name, result in results.items()}
    troubles = [name for name, verdict in verdicts.items() if verdict in ("failed", "unfinished")]
    for name in troubles[:3]:
        failed = [record for record in results[name]["records"] if record.get("passed") is False]
        detail = failed[0] if failed and not name.startswith("tests/") else results[name]["log"]
        print(f"-- {name}: {str(detail)[-1200:]}")
    print(targets.render(rows))
    print(f"did not pass: {', '.join(troubles) or 'nothing'}\nwrote {path}")
    return 1 if troubles else 0


def sources_digest() -> str:
    """Tells whether two runs measured the same code, where there is no git history to ask."""
    sources = hashlib.sha256()
    for folder in ("fastgru", "csrc", "seq2seq"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cu", ".cuh"):
                sources.update(path.read_bytes())
    return sources.hexdigest()[:16]


def _setting(device: torch.device, args: argparse.Namespace) -> Record:
    return {
        "card": card.identify(device).name,
        "arch": card.identify(device).arch,
        "table": table.users_path(device).name,
        "rehearsal": args.rehearse or "SIMULATED_CARD" in os.environ,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": card.triton_version(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "sources": sources_digest(),
        "commit": args.commit or _commit(),
    }


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _differences(setting: Record, other: Record) -> list[str]:
    """The commit may differ, since `sources` tells whether the code does."""
    return [key for key in setting if key != "commit" and setting[key] != other.get(key)]


def _merged(known: Results, added: Results) -> Results:
    """Two runs may both have checked a kernel. Then a failure counts most, and a stop least."""
    weights = ("unfinished", "skipped", "passed", "failed")

    def weight(result: Record) -> int:
        return weights.index(outcome(result).verdict)

    return known | {
        name: max(result, known.get(name, result), key=weight) for name, result in added.items()
    }


def _earlier_results(setting: Record, *paths: Path) -> dict[str, Record]:
    """What other parts found for the same card, versions and sources."""
    for path in filter(Path.exists, paths):
        report = json.loads(path.read_text())
        if not _differences(setting, report["setting"]):
            return dict(report["results"])
        if path == paths[0]:  # it is about to be replaced, and a card is hard to come by
            shutil.copy(path, path.with_suffix(".previous.json"))
    return {}


if __name__ == "__main__":
    sys.exit(main())
