import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fastgru
from seq2seq import InputError, Translator
from seq2seq.messages import show
from seq2seq.plots import plot_attention
from seq2seq.scoring import Scorer
from seq2seq.search import Found
from seq2seq.text import MAX_PARAGRAPH, MAX_SENTENCE, NUMBER_SLOTS
from seq2seq.textbook.data import DEMO_PAIRS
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


def without_extras(*arguments):
    extras = "defusedxml langcodes language_data lxml matplotlib openpyxl rapidfuzz regex "
    extras += "sacrebleu safetensors sentencepiece sentencex xopen"
    script = (
        f"import sys; sys.modules.update({dict.fromkeys(extras.split())}); import seq2seq.__main__"
    )
    return subprocess.run(**python("-c", script, *arguments), capture_output=True, encoding="utf-8")


def test_a_text_file_needs_no_extras(tmp_path):
    (tmp_path / "a.txt").write_text("cat\tchat\ndog\tchien\n")
    result = without_extras("inspect", tmp_path / "a.txt", "--pairs")
    assert result.stdout == "cat\tchat\ndog\tchien\n"
    assert "line 1 is read as a pair" in result.stderr


def test_the_demo_needs_no_extras():
    result = without_extras("demo")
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


def test_one_line_out_for_each_line_in(cli, trained):
    text = "\ufeffI have a cat.\r\n\n \nShe's\u2028tired.\n你好 \x1b"
    result = cli("translate", trained, stdin=text.encode())
    assert result.out.split("\n")[:4] == [FRENCH[0], "", "", FRENCH[1]]
    assert (result.code, result.out.count("\n"), result.err) == (0, 5, "")


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("a" * (MAX_SENTENCE + 1), "has a sentence of 2,001 characters"),
        ("Go. " * MAX_PARAGRAPH, "is longer than the limit of 20,000"),
        ("a\0b", "holds NUL"),
    ],
    ids=["sentence", "paragraph", "NUL"],
)
def test_translate_answers_up_to_a_bad_line(cli, trained, tmp_path, line, fault):
    path = tmp_path / "input.txt"
    path.write_text(f"{ENGLISH[0]}\n{'Go. ' * MAX_SENTENCE}\n{line}\nGo.\n")
    result = cli("translate", trained, path, "--beam", 1)
    assert (result.code, result.out.count("\n")) == (1, 2)
    assert f"input.txt, line 3 {fault}" in result.err
    with pytest.raises(InputError, match="line 3"):
        Translator.load(trained).translate(path.read_text().splitlines())


def test_a_curly_apostrophe_is_read_as_a_straight_one(trained):
    assert Translator.load(trained).translate(["She’s tired."]) == FRENCH[1:]


def test_a_paragraph_is_translated_sentence_by_sentence(cli, trained):
    paragraph = " ".join(ENGLISH * 3).encode()
    assert cli("translate", trained, stdin=paragraph).out == " ".join(FRENCH * 3) + "\n"
    assert cli("translate", trained, "--no-split", stdin=paragraph).out.count(FRENCH[0]) < 3


@pytest.mark.filterwarnings("ignore:line")
def test_what_cannot_be_translated_reaches_the_output(trained):
    spans = [
        "1971",
        "Zorblat",
        "a.b@example.org",
        "{name}",
        "%d",
        "👍🏽",
        "Привет",
        "12, 13, 14, 15, 16",
    ]
    translator = Translator.load(trained)
    for span, text in zip(
        spans, translator.translate(f"I have {s} here." for s in spans), strict=True
    ):
        assert all(text.count(part) == 1 for part in span.split(", ")), text
    alone = ["😀", "Привет, как дела?", "42"]
    assert translator.translate([*alone, f"🎉 {ENGLISH[0]} 🎉"]) == [*alone, f"🎉 {FRENCH[0]} 🎉"]


def test_format_2_notes_a_line_that_is_taken_for_a_name(cli):
    result = cli("translate", STORED.parent / "format2/subwords", stdin=b"Theresa")
    assert (result.out, "taken for names" in result.err) == ("Theresa\n", True)


def test_a_hypothesis_that_loses_nothing_is_preferred(trained, monkeypatch):
    translator = Translator.load(trained)
    lost, whole = translator.target.encode(["J'ai un chat.", f"J'ai {NUMBER_SLOTS[0]} chat."])
    found = [Found(lost[:-1], -1.0, False), Found(whole[:-1], -2.0, False)]
    monkeypatch.setattr(translator, "_search", lambda _, count, *__: [found[:count]])
    assert translator.translate(["I have 7 cat."]) == ["J'ai 7 chat."]
    with pytest.warns(UserWarning, match="line 1 has text that the model did not place"):
        assert translator.translate(["I have 7 cat."], beam=1) == ["J'ai un chat 7."]


def test_a_text_of_several_lines_keeps_them(trained):
    text = f"{ENGLISH[0]}\r\n\n{ENGLISH[1]} {ENGLISH[0]}\n{ENGLISH[1]}\n"
    expected = f"{FRENCH[0]}\n\n{FRENCH[1]} {FRENCH[0]}\n{FRENCH[1]}"
    assert Translator.load(trained).translate([text]) == [expected]


def test_the_header_gives_the_language(cli, tmp_path, no_plot):
    (tmp_path / "a.txt").write_text("de\ten\nEin Mann.\tA man.\nEin Hund.\tA dog.\n")
    result = cli("train", tmp_path / "a.txt", "--out", tmp_path / "model", "--epochs", 1, *TINY)
    assert "--language de " in result.err
    assert "a lookup of each word: exact match 100.0%" in result.err
    assert "the model does worse than" in result.err


def test_a_log_gets_few_progress_bars(cli):
    assert cli("demo", "--epochs", 40).err.count("%|") < 5


def test_n_best_gives_json_lines(cli, trained):
    text = f"{ENGLISH[0]}\n\n{ENGLISH[0]} {ENGLISH[1]}\n".encode()
    one, blank, two = map(
        json.loads, cli("translate", trained, "--n-best", 3, stdin=text).out.splitlines()
    )
    assert blank == {"source": "", "hypotheses": [{"text": "", "score": 0}]}
    for record, best in ((one, FRENCH[0]), (two, " ".join(FRENCH))):
        texts, scores = zip(*(entry.values() for entry in record["hypotheses"]), strict=True)
        assert (texts[0], len(set(texts)), list(scores)) == (best, 3, sorted(scores)[::-1])


def test_scoring_given_pairs_agrees_with_the_search(trained):
    translator = Translator.load(trained)
    found = [best.score for (best,) in translator.n_best(ENGLISH, 1, length_penalty=0)]
    pairs = [*zip(ENGLISH, FRENCH, strict=True), (ENGLISH[0], FRENCH[1]), (ENGLISH[0], "猫")]
    *right, wrong, unspellable = translator.score(pairs)
    assert right == pytest.approx(found, abs=1e-3)
    whole = [(" ".join(ENGLISH) + " 😀", " ".join(FRENCH) + " 😀"), ("42", "42")]
    assert translator.score(whole) == pytest.approx([sum(right), 0], abs=1e-3)
    assert unspellable == -np.inf < wrong < min(right) - 3


def test_output_is_never_cut_without_a_word(cli, trained, monkeypatch):
    monkeypatch.setattr("seq2seq.translator._MOST_OUTPUT_TOKENS", 2)
    result = cli("translate", trained, stdin=f"\n{ENGLISH[0]}".encode())
    assert "line 2 reached the limit" in result.err
    with pytest.warns(UserWarning, match="line 1 reached the limit"):
        Translator.load(trained).translate(ENGLISH)


@pytest.mark.parametrize("option", ["--beam", "--n-best"])
def test_a_huge_search_is_refused(cli, trained, option):
    assert "from 1 to 1,000" in cli("translate", trained, option, 10**6, stdin=b"Go.").err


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
    names = "bleu", "chrf", "exact_match", "edit_rate"
    assert [scores[name]["score"] for name in names] == pytest.approx([100, 100, 100, 0])
    assert Translator.load(trained).evaluate(path) == scores
    assert "nrefs:var|case:mixed" in scores["bleu"]["signature"]


def test_evaluate_skips_what_is_too_long_and_says_so(cli, trained, tmp_path):
    rows = f"{ENGLISH[0]}\t{FRENCH[0]}\n{'a' * (MAX_SENTENCE + 1)}\tb\n"
    (tmp_path / "test.txt").write_text(rows, encoding="utf-8")
    result = cli("evaluate", trained, tmp_path / "test.txt", "--json")
    assert json.loads(result.out)["sentences"] == 1
    assert "skipped 1, with a sentence of over 2,000" in result.err


def test_a_lowercased_model_is_scored_lowercased(cli, tmp_path):
    (tmp_path / "test.txt").write_text("He's there.\tIL EST LÀ.\n", encoding="utf-8")
    bleu, chrf, exact, _ = cli(
        "evaluate", STORED / "textbook", tmp_path / "test.txt"
    ).out.splitlines()
    assert exact.startswith("exact match 100.00")
    assert "case:lc" in bleu
    assert chrf.startswith("chrF 100.00")


def test_outputs_of_one_word_are_scored():
    scorer, words = Scorer([["casa"], ["gato", "gata"], ["pan"]], False), ["casa", "gata", "pin"]
    metrics = scorer.bleu, scorer.exact_match, scorer.edit_rate
    assert [metric(words)["score"] for metric in metrics] == pytest.approx(
        [200 / 3, 200 / 3, 100 / 11]
    )
    assert Scorer([["t͡ʃ a"]], False, "tokens").edit_rate(["k a"])["score"] == 50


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
    assert "Hi. => 嗨。" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hidden", 7], "--hidden must be even"),
        (["--hidden", 100_000], "--hidden must be a whole number from 1 to 4,096"),
        (["--hidden", 4096, "--layers", 16], "the limit is 500,000,000"),
        (["--epochs", 10**400], "--epochs must be"),
        (["--from", "absent"], "absent is not a model folder"),
        (["--language", "xx"], "--language xx is no language code"),
        (["--pointer", "--tokeniser", "subwords", "--no-attention"], "--pointer needs"),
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
