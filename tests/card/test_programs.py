"""Whole programs on the card: the manual's examples, the demo and the translator."""

import pytest
import torch

from seq2seq import cli
from seq2seq.textbook import demo
from seq2seq.textbook.data import DEMO_PAIRS
from seq2seq.training.step import Step
from seq2seq.training.validation import Validation
from tests import card
from tests.test_docs import PAGES, ROOT, code_of

GPU_PAGES = [page for page in PAGES if 'device="cuda"' in code_of(page)]


def passes(launches):
    """How many times a recurrent kernel of ours ran forward, and backward."""
    names = [launch.name for launch in launches if launch.library == "driver"]
    return [sum(name.endswith(end) for name in names) for end in ("_forward", "_backward")]


@pytest.mark.parametrize("page", GPU_PAGES, ids=lambda page: page.stem)
def test_the_manuals_gpu_examples_reach_a_kernel(page):
    with card.listening() as launches:
        exec(compile(code_of(page), str(page), "exec"), {})
    assert passes(launches)[0] > 0


def test_the_manuals_per_sample_gradients_take_one_pass_each_way():
    with torch.device("cuda"):
        example = code_of(ROOT / "docs/transforms.md")
        exec(example, {})  # with the first-use check's launches
        with card.listening() as launches:
            exec(example, {})
    assert passes(launches) == [1, 1]


def test_the_demo_trains_in_a_graph_of_our_kernels(monkeypatch, capsys):
    monkeypatch.setattr(demo, "predict_seq2seq", lambda *_: ("", None))  # it follows the values
    with card.listening("driver", "graph", "cudnn") as launches:
        assert cli.main(["demo", "--device", "cuda", "--epochs", "3"]) == 0
    assert "backend: cuda" in capsys.readouterr().out
    assert {launch.library for launch in launches} == {"driver", "graph"}
    captured = [launch for launch in launches if launch.captured]
    assert passes(captured) == [4, 4]  # two layers in each of the encoder and the decoder
    assert "row_gradients" in {launch.name for launch in captured}


def test_the_translator_trains_on_our_kernels(tmp_path, monkeypatch):
    def validate(self):
        scores = dict.fromkeys(("valid_bleu", "valid_exact_match", "valid_edit_rate"), 0.0)
        return scores | {"valid_loss": self._loss(self.groups[0])}, 0.0

    def step(self, batch):
        with card.listening("driver", "cudnn") as launches:
            real_step(self, batch)
        steps.append(launches)

    steps, real_step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", step)
    monkeypatch.setattr(Validation, "__call__", validate)  # its search follows the values
    monkeypatch.setattr(torch.Tensor, "isfinite", lambda _: torch.tensor(True))
    monkeypatch.setattr("seq2seq.plots.plot_history", lambda *_: None)
    options = ["--out", str(tmp_path / "model"), "--device", "cuda", "--epochs", "1"]
    assert cli.main(["train", str(DEMO_PAIRS), *options]) == 0
    assert {launch.library for launches in steps for launch in launches} == {"driver"}
    assert all(min(passes(launches)) >= 2 for launches in steps)  # the encoder and the decoder
    assert (tmp_path / "model/model.safetensors").exists()
