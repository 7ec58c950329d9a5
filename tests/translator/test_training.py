import csv
import errno
import io
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from seq2seq import Translator
from seq2seq.folder import Folder
from seq2seq.textbook.data import DEMO_PAIRS
from seq2seq.training.progress import rate_at
from seq2seq.training.record import Record
from seq2seq.training.step import Step
from seq2seq.training.validation import Validation

from .conftest import TINY, python

COMMAND = ["train", DEMO_PAIRS, *TINY, "--batch-size", 70]  # eight steps an epoch


@pytest.fixture
def train(cli, tmp_path, no_plot):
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
    rates = [rate_at(share, 2.0, warmup=0.2, decay=True) for share in (0.1, 0.2, 0.6, 1)]
    assert rates == pytest.approx([1, 2, 1, 0])


@pytest.mark.parametrize("step", [3, 8, 13])
@pytest.mark.parametrize(
    "options",
    [[], ["--cpu-bfloat16"], ["--preset", "textbook"]],
    ids=["plain", "mixed", "textbook"],
)
def test_resuming_after_ctrl_c_gives_the_same_weights(train, tmp_path, monkeypatch, step, options):
    assert train("whole", "--epochs", 3, *options).code == 0
    before_call(monkeypatch, Step, "__call__", step, lambda *_: signal.raise_signal(signal.SIGINT))
    assert train("broken", "--epochs", 3, *options).code == 130
    assert len(Translator.load(tmp_path / "broken").n_best(["Go."], 1)) == 1
    assert train("broken", "--resume", *options).code == 0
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
    call = python("-m", "seq2seq", *COMMAND, "--epochs", 12, "--out", folder)
    with subprocess.Popen(**call) as process:
        while not (folder / "model.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    Translator.load(folder)
    assert train("killed", "--resume").code == train("whole", "--epochs", 12).code == 0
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
    rates, seen, validate = iter([50.0, 20.0, 30.0]), [], Validation.__call__

    def with_planted_rate(self):
        seen.append(self.translator.model.output_bias.detach().clone())
        return validate(self)[0] | {"valid_edit_rate": next(rates)}, 1.0

    monkeypatch.setattr(Validation, "__call__", with_planted_rate)
    assert "holds epoch 2" in train("run", "--epochs", 3).err
    assert torch.equal(Translator.load(tmp_path / "run", "cpu").model.output_bias, seen[1])


@pytest.mark.parametrize(
    ("edit_rates", "kept"),
    [([50, 20, 21], 3), ([20, 21, 22, 23], 3), ([20, 30, 10], 3), ([80, 100, 120], 3)],
    ids=["within chance", "a slow slide", "a recovery", "nothing generalises"],
)
def test_the_latest_epoch_is_kept_unless_clearly_worse(edit_rates, kept):
    record = Record("", None, None)
    for epoch, rate in enumerate(edit_rates, 1):
        record.judge(epoch, rate, standard_error=1)
    assert record.kept == kept


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGTERM"])
def test_a_run_saves_when_its_terminal_is_gone(train, tmp_path, monkeypatch, name):
    def hang_up(*_):
        reader, writer = os.pipe()
        os.close(reader)
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.FileIO(writer, "w")))
        for _ in range(1 if name == "SIGINT" else 2):  # both the shell and the system send SIGHUP
            signal.raise_signal(getattr(signal, name))

    before_call(monkeypatch, Step, "__call__", 8, hang_up)
    assert train("run", "--epochs", 3).code == 130
    assert Record.load(Folder(tmp_path / "run"))[0].position.epoch == 1


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "absent"])
def test_a_run_needs_no_standard_error(train, tmp_path, monkeypatch, closed):
    (stream := io.StringIO()).close()
    monkeypatch.setattr(sys, "stderr", stream if closed else None)
    result = train("run", "--epochs", 2)
    assert (result.code, result.out, len(metrics(tmp_path / "run"))) == (0, "", 2)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_lost_model_is_restored_from_the_checkpoint(train, tmp_path, harm):
    train("run", "--epochs", 1)
    model = tmp_path / "run" / "model.safetensors"
    before = load(model.read_bytes())
    harm(model)
    assert "--resume" in train("run").err
    assert "restoring it" in train("run", "--resume").err
    torch.testing.assert_close(load(model.read_bytes()), before, atol=0, rtol=0)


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
import gc, pathlib, torch
from seq2seq.cli import main

def destroy(real=torch.distributed.destroy_process_group):
    assert torch.nn.parallel.DistributedDataParallel not in map(type, gc.get_objects())
    real()

torch.distributed.destroy_process_group = destroy
assert main() == 0
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not any("gloo" in name for name in names), names
"""


def test_two_processes_match_one(train, tmp_path):
    # 506 pairs in batches of 101 end with a single pair, which leaves one process idle.
    options = ["--epochs", 2, "--dropout", 0, "--batch-size", 101, "--no-copy"]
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
