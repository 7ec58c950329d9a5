import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fastgru
from seq2seq import InputError, Translator
from seq2seq.messages import show
from seq2seq.plots import plot_attention
from seq2seq.scoring import Scorer
from seq2seq.text import MAX_CHARACTERS
from seq2seq.textbook import DEMO_PAIRS
from seq2seq.translator import Alignment

from .conftest import TINY, python

STORED = Path(__file__).parent / "format1"
ENGLISH, FRENCH = ["I have a cat.", "She's tired."], ["J'ai un chat.", "Elle est fatiguée."]


def test_help_and_inspect_import_no_torch():
    for arguments in (["--help"], ["train", "--help"], ["inspect", DEMO_PAIRS]):
        call = python("-X", "importtime", "-m", "seq2seq", *arguments)
        result = subprocess.run(**call, capture_output=True, text=True, check=True)
        assert result.stdout
        assert "torch" not in result.stderr


def test_the_demo_needs_no_extras():
    blocked = "dict.fromkeys(['matplotlib', 'sacrebleu', 'safetensors', 'sentencepiece'])"
    script = f"import sys; sys.modules.update({blocked}); import seq2seq.__main__"
    result = subprocess.run(**python("-c", script, "demo"), capture_output=True, encoding="utf-8")
    lines = result.stdout.splitlines()
    assert "model-written" in lines[0]
    assert lines[1].startswith("backend: ")
    assert lines[2:] == [
        "go . => va !, bleu 1.000",
        "i lost . => j'ai perdu ., bleu 1.000",
        "he's calm . => il est calme ., bleu 1.000",
        "i'm home . => je suis chez moi ., bleu 1.000",
    ]


def test_a_missing_extra_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("seq2seq.messages.find_spec", lambda _: None)
    assert "pip install '.[translate]'" in cli("train", DEMO_PAIRS, "--out", tmp_path).err


def test_training_leaves_a_model_metrics_and_a_plot(trained):
    assert Translator.load(trained).translate(ENGLISH) == FRENCH
    assert len((trained / "metrics.csv").read_text().splitlines()) == 1 + 14
    assert (trained / "training.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_runs_on_another_backend(trained):
    with fastgru.backend("torch"):
        assert Translator.load(trained, "cpu").translate(ENGLISH) == FRENCH


@pytest.mark.parametrize(("name", "text"), [("default", "Il est là."), ("textbook", "il est là .")])
def test_folders_of_format_1_still_open_and_resume(cli, tmp_path, name, text):
    assert Translator.load(STORED / name).translate(["He's there."]) == [text]
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    result = cli("train", STORED / "pairs.txt", "--out", tmp_path, "--resume", "--epochs", 61)
    assert (result.code, result.err.count("validation loss")) == (0, 1)


def test_one_line_out_for_each_line_in(cli, trained):
    text = "\ufeffI have a cat.\r\n\n \nShe's\u2028tired.\n你好 \x1b"
    result = cli("translate", trained, stdin=text.encode())
    assert result.out.split("\n")[:4] == [FRENCH[0], "", "", FRENCH[1]]
    assert (result.code, result.out.count("\n"), result.err) == (0, 5, "")


def test_translate_stops_at_a_line_that_is_too_long(cli, trained, tmp_path):
    path = tmp_path / "input.txt"
    path.write_text(f"{ENGLISH[0]}\n{'a' * MAX_CHARACTERS}\n{'a' * (MAX_CHARACTERS + 1)}\nGo.\n")
    result = cli("translate", trained, path, "--beam", 1)
    assert (result.code, result.out.count("\n")) == (1, 2)
    assert "input.txt, line 3 has 2,001 characters" in result.err
    with pytest.raises(InputError, match="line 3"):
        Translator.load(trained).translate(path.read_text().splitlines())


def test_translate_answers_before_its_input_ends(trained):
    call = python("-m", "seq2seq", "translate", trained)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(**call, **pipes) as process:
        for english, french in zip(ENGLISH, FRENCH, strict=True):
            print(english, file=process.stdin, flush=True)
            assert process.stdout.readline() == french + "\n"
    assert process.returncode == 0


def test_the_attention_picture(cli, trained, tmp_path):
    source, target, weights = Translator.load(trained).align(ENGLISH[0])
    assert weights.shape == (len(target), len(source))
    assert weights.sum(1) == pytest.approx(1, abs=1e-5)
    result = cli("translate", trained, "--attention", tmp_path / "a.svg", stdin=b"\nI have a cat.")
    assert result.out == f"\n{FRENCH[0]}\n"
    assert "▁chat" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_text_stays_text_in_pictures_and_on_terminals(tmp_path):
    plot_attention(Alignment([r"$\oops{$"], ["$a$"], np.ones((1, 1))), tmp_path / "a.svg")
    assert r"$\oops{$" in (tmp_path / "a.svg").read_text(encoding="utf-8")

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    show("é\t\x1b[2J", terminal := Terminal())
    assert terminal.getvalue() == "é\t\\x1b[2J\n"


def test_evaluate_scores_against_all_references(cli, trained, tmp_path):
    path = tmp_path / "test.txt"
    rows = zip([ENGLISH[0], *ENGLISH], ["Un chat est à moi.", *FRENCH], strict=True)
    path.write_text("".join(f"{source}\t{target}\n" for source, target in rows), encoding="utf-8")
    scores = json.loads(cli("evaluate", trained, path, "--json").out)
    assert scores["sentences"] == 2
    assert [scores[name]["score"] for name in ("bleu", "chrf")] == pytest.approx([100, 100])
    assert "nrefs:var|case:mixed" in scores["bleu"]["signature"]


def test_a_lowercased_model_is_scored_lowercased(cli, tmp_path):
    (tmp_path / "test.txt").write_text("He's there.\tIL EST LÀ.\n", encoding="utf-8")
    bleu, chrf = cli("evaluate", STORED / "textbook", tmp_path / "test.txt").out.splitlines()
    assert "case:lc" in bleu
    assert chrf.startswith("chrF 100.00")


def test_chinese_is_scored_by_character():
    result = Scorer([["我今天很高兴见到你。"]], lowercase=False).bleu(["我今天很高兴见到他。"])
    assert "tok:zh" in result["signature"]
    assert result["score"] > 50


def test_inspect(cli, tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("en;fr\nGo.;Va !\nalone\n")
    assert cli("inspect", path, "--pairs", "--columns", "fr,en").out == "Va !\tGo.\n"
    assert "skipped 1, too few columns: line 3" in cli("inspect", path).out


def test_a_single_pair_trains(cli, tmp_path):
    (tmp_path / "one.txt").write_text("Hi.\t嗨。\n", encoding="utf-8")
    result = cli("train", tmp_path / "one.txt", "--out", tmp_path / "model", "--epochs", 1, *TINY)
    assert result.code == 0
    assert "too few to hold any out" in result.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"format": 2}', "has format 2"),
        ("config.json", b"[", "config.json is damaged"),
        ("model.safetensors", b"cut short", "model.safetensors is damaged"),
        ("target.model", b"cut short", "target.model is damaged"),
    ],
)
def test_a_folder_that_cannot_be_opened_is_named(cli, tmp_path, name, content, message):
    shutil.copytree(STORED / "default", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    result = cli("translate", tmp_path)
    assert result.code == 1
    assert message in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hidden", 7], "--hidden must be even"),
        (["--heads", 7], "no multiple of --heads"),
        (["--dropout", 1], "--dropout must be at least 0 and below 1"),
        (["--rate", "nan"], "--rate must be"),
        (["--model", "textbook"], "--no-attention"),
        (["--device", "abacus"], "abacus is not a device"),
        (["--valid", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(cli, tmp_path, options, message):
    result = cli("train", DEMO_PAIRS, "--out", tmp_path / "model", *options)
    assert (result.code, list(tmp_path.iterdir())) == (1, [])
    assert message in result.err
