import csv
import errno
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from seq2seq import Translator
from seq2seq.folder import Folder
from seq2seq.textbook import DEMO_PAIRS
from seq2seq.training.loop import Schedule
from seq2seq.training.step import Step

from .conftest import TINY, python

COMMAND = ["train", DEMO_PAIRS, *TINY]


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("seq2seq.training.run.plot_history", lambda *_: None)  # slow; see commands
    return lambda name, *options: cli(*COMMAND, "--out", tmp_path / name, *options)


def before_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), count(1)

    def wrapper(*arguments):
        if next(calls) == number:
            action(*arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def assert_same_run(one, other, tolerance=0):
    for name in ("model.safetensors", "checkpoint.safetensors"):
        weights = load_file(one / name), load_file(other / name)
        torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


def metrics(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with Folder(tmp_path / "model").claimed():
        refused = train("model", "--epochs", 1)
    assert refused.code == 1 and "another run" in refused.err
    assert train("model", "--epochs", 1).code == 0


def test_the_rate_rises_then_falls_to_zero():
    schedule = Schedule(2.0, warmup=0.2, decay=True)
    assert [schedule.rate_at(share) for share in (0.1, 0.2, 0.6, 1)] == pytest.approx([1, 2, 1, 0])


@pytest.mark.parametrize("step", [3, 8, 13])
@pytest.mark.parametrize("options", [[], ["--preset", "textbook"]], ids=["default", "textbook"])
def test_resuming_after_ctrl_c_gives_the_same_weights(train, tmp_path, monkeypatch, step, options):
    assert train("whole", "--epochs", 3, *options).code == 0
    before_call(monkeypatch, Step, "__call__", step, lambda *_: signal.raise_signal(signal.SIGINT))
    assert train("broken", "--epochs", 3, *options).code == 130
    assert len(Translator.load(tmp_path / "broken").translate(["Go."])) == 1
    assert train("broken", "--resume").code == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_full_disk_at_any_write_loses_nothing(train, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train("whole", "--epochs", 2)
    for write in count(1):
        folder = tmp_path / str(write)
        with monkeypatch.context() as patch:
            before_call(patch, os, "fsync", write, fail)
            result = train(folder.name, "--epochs", 2)
        if result.code == 0:
            break
        assert f"No space left on device: '{folder}" in result.err
        assert not list(folder.glob("*.partial"))
        if (folder / "model.safetensors").exists():
            Translator.load(folder)
        assert train(folder.name, "--epochs", 2, "--resume").code == 0
        assert_same_run(tmp_path / "whole", folder)
    assert write > 8


def test_resuming_after_kill_gives_the_same_weights(train, tmp_path):
    folder = tmp_path / "killed"
    with subprocess.Popen(**python("-m", "seq2seq", *COMMAND, "--out", folder)) as process:
        while not (folder / "model.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    Translator.load(folder)
    assert train("killed", "--resume").code == train("whole").code == 0
    assert_same_run(tmp_path / "whole", folder)


def test_a_nan_stops_the_run_and_keeps_the_model(train, tmp_path, monkeypatch):
    def poison(step, _):
        step.model.output_bias.data.fill_(torch.nan)

    before_call(monkeypatch, Step, "__call__", 12, poison)
    result = train("run", "--epochs", 3)
    assert result.code == 1
    assert "loss became nan in epoch 2" in result.err
    for name in ("model.safetensors", "checkpoint.safetensors"):
        assert all(
            tensor.isfinite().all() for tensor in load_file(tmp_path / "run" / name).values()
        )


def test_the_best_model_is_kept(train, tmp_path, monkeypatch):
    scores, seen = iter([1.0, 5.0, 2.0]), []

    def validate(translator, _):
        seen.append(translator.model.output_bias.detach().clone())
        return 1.0, next(scores)

    monkeypatch.setattr("seq2seq.training.run.validate", validate)
    assert "holds epoch 2" in train("run", "--epochs", 3).err
    assert torch.equal(Translator.load(tmp_path / "run", "cpu").model.output_bias, seen[1])


def test_nothing_is_overwritten_or_resumed_wrongly(train, cli, tmp_path):
    folder, other = tmp_path / "run", tmp_path / "other.txt"
    train("run", "--epochs", 1)
    other.write_bytes(DEMO_PAIRS.read_bytes() + b"One more.\tEncore une.\n")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert "already holds a model" in train("run").err
    assert "cannot resume with --hidden 32" in train("run", "--resume", "--hidden", 32).err
    assert "other data" in cli("train", other, "--out", folder, "--resume").err
    assert "used its budget" in train("run", "--resume").err
    assert before == {file: file.read_bytes() for file in folder.iterdir()}

    assert train("run", "--resume", "--epochs", 2).code == 0
    assert [row["epoch"] for row in metrics(folder)] == ["1", "2"]
    (folder / "checkpoint.safetensors").unlink()
    assert "cannot resume" in train("run", "--resume").err


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "source.model"])
def test_other_programs_files_are_left_alone(train, tmp_path, name):
    (tmp_path / name).write_text("{}")
    result = train(".")
    assert (result.code, (tmp_path / name).read_text()) == (1, "{}")
    assert name in result.err


def test_minutes_bound_the_run(train, tmp_path, monkeypatch):
    """On a clock that only training steps move, by a second each."""
    now, rates, step = [0.0], [], Step.__call__

    def slow_step(self, batch):
        now[0] += 1
        rates.append(self.optimiser.rate)
        step(self, batch)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Step, "__call__", slow_step)
    assert train("run", "--minutes", 0.5).code == 0
    assert 25 <= now[0] <= 30
    assert rates[0] < max(rates) / 2
    assert rates[-1] < max(rates) / 10
    assert "no time to train" in train("hasty", "--minutes", 0.01).err


# The command, which must leave none of the group's threads running: they can abort the exit.
TIDY_COMMAND = """
import pathlib
from seq2seq.cli import main

assert main() == 0
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in names), names
"""


def test_two_processes_match_one(train, tmp_path):
    # 506 pairs in batches of 101 end with a single pair, which leaves one process idle.
    options = ["--epochs", 2, "--dropout", 0, "--batch-size", 101]
    assert "506 pairs" in train("one", *options).err
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    torchrun += ["--master-port", port, "--local-addr", "127.0.0.1"]
    torchrun += ["--no-python", sys.executable, "-c", TIDY_COMMAND]
    call = python(*torchrun, *COMMAND, *options, "--out", tmp_path / "two")
    call["env"]["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    subprocess.run(**call, check=True, timeout=300)
    assert_same_run(tmp_path / "one", tmp_path / "two", tolerance=1e-4)
    assert metrics(tmp_path / "one")[1]["tokens"] == metrics(tmp_path / "two")[1]["tokens"]
