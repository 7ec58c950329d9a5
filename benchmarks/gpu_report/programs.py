"""Jobs that run whole programs on the card: the textbook's recipe, the translator and the tests."""

import contextlib
import csv
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fastgru.checking.isolation import Record

ROOT = Path(__file__).parents[2]
# Where `-m gpu` finds tests that need no package beyond PyTorch, Triton and pytest.
TEST_FILES = [
    *(f"tests/backends/{name}" for name in ("cuda", "gpu", "triton")),
    *("tests/gru", "tests/loss", "tests/translator/test_textbook.py"),
]


def time_recipe(device: torch.device, epochs: int) -> Iterator[Record]:
    from benchmarks import recipe

    yield {"tokens_a_second": recipe.compare(str(device), epochs)}


def train_translator(device: torch.device, options: Sequence[str]) -> Iterator[Record]:
    """`seq2seq train` on the demo's pairs. It passes if its loss falls."""
    needed = ("rapidfuzz", "sacrebleu", "safetensors", "sentencepiece", "sentencex", "xopen")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        yield {"skipped": f"not installed: {', '.join(missing)}"}
        return
    corpus = ROOT / "seq2seq/data/model_written_en_fr.txt"
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory, "model")
        command = [sys.executable, "-m", "seq2seq", "train", corpus, "--out", folder]
        subprocess.run([*command, "--device", str(device), *options], check=True)
        first, *_, last = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    losses = [float(row["train_loss"]) for row in (first, last)]
    speed = float(last["tokens_per_second"])
    yield {"passed": losses[1] < losses[0], "losses": losses, "tokens_a_second": speed}


def run_tests(files: Sequence[str], share: int, shares: int) -> Iterator[Record]:
    """One of `shares` equal shares of the checkout's tests that want a GPU."""
    if importlib.util.find_spec("pytest") is None:
        yield {"skipped": "pytest is not installed"}
        return
    import pytest

    class Share:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            items[:] = items[share::shares]

    with contextlib.chdir(ROOT), tempfile.TemporaryDirectory() as scratch:
        options = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", scratch]
        status = pytest.main([*files, *options], [Share()])
    yield {"passed": status == pytest.ExitCode.OK, "status": int(status)}
