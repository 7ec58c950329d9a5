"""Finding the corpora, running the commands and reading what they leave."""

import csv
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from seq2seq.text import Pair

ROOT = Path(__file__).parents[2]


def data(*parts: str) -> Path:
    if "SEQ2SEQ_DATA" not in os.environ:
        sys.exit("set SEQ2SEQ_DATA to the folder of corpora that docs/scores.md describes")
    return Path(os.environ["SEQ2SEQ_DATA"], *parts)


def multi30k(part: str) -> list[Path]:
    return [data("multi30k", f"{part}.{language}") for language in ("de", "en")]


def run(module: str, *arguments: object, **environment: str) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, encoding="utf-8")


def write_pairs(path: Path, pairs: list[Pair]) -> Path:
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


def metrics(folder: Path) -> list[dict[str, float]]:
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


def tokens_per_second(folder: Path) -> float:
    rows = metrics(folder)
    seconds = sum(row["tokens"] / row["tokens_per_second"] for row in rows)
    return sum(row["tokens"] for row in rows) / seconds


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, cwd=ROOT)
    return {
        "cpu": model[1] if model else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "commit": commit.stdout.decode().strip(),
    }
