"""A model remembers the --columns that it was trained with."""

import json

import pytest

import seq2seq
from seq2seq.cli import main
from seq2seq.sources import source_lines

from .conftest import TINY

ENDINGS = {"PST": "ed", "SG": "s"}
ROWS = [(v, v + end, tags) for v in ("walk", "jump", "talk") for tags, end in ENDINGS.items()]
SOURCES = [f"{lemma} {tags}" for lemma, _, tags in ROWS]


def laid_out(*columns, delimiter="\t"):
    return "".join(delimiter.join(row[column] for column in columns) + "\n" for row in ROWS)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "verbs.tsv").write_text(laid_out(0, 1, 2))
    return tmp_path / "verbs.tsv"


@pytest.fixture
def model(table, tmp_path, no_plot, capsys):
    arguments = ["train", table, "--columns", "1+3,2", "--out", tmp_path / "model", "--epochs", 1]
    assert main(list(map(str, arguments + TINY))) == 0
    assert "from column 1+3 to 2\n  walk PST => walked" in capsys.readouterr().err
    return tmp_path / "model"


@pytest.mark.filterwarnings("ignore:line 1 reached the limit")
def test_translate_and_evaluate_read_as_training_did(cli, model, table, tmp_path):
    def sources(*arguments, stdin=""):
        result = cli("translate", model, *arguments, "--n-best", 1, stdin=stdin.encode())
        return [json.loads(line)["source"] for line in result.out.splitlines()]

    assert sources(table) == SOURCES
    for text in (laid_out(0, 1, 2), laid_out(0, 2), laid_out(0, 2, delimiter=" ")):
        assert sources(stdin=text) == SOURCES
    assert sources("--columns", "2", stdin=laid_out(0, 1, 2)) == [row[1] for row in ROWS]

    scores = json.loads(cli("evaluate", model, table, "--json").out)
    assert scores["sentences"] == len(ROWS)
    (tmp_path / "joined.tsv").write_text("".join(f"{a} {c}\t{b}\n" for a, b, c in ROWS))
    for file in (table, tmp_path / "joined.tsv"):
        assert seq2seq.Translator.load(model).evaluate(file) == scores


def test_training_goes_on_with_the_same_columns(cli, model, table, tmp_path):
    assert cli("train", table, "--out", model, "--resume", "--epochs", 2).code == 0
    child = seq2seq.train(table, tmp_path / "child", start_from=model, epochs=1)
    assert child.columns == ("1+3", "2")


@pytest.mark.parametrize("columns", [(0, 1, 2), (2, 0)])
def test_names_are_found_in_any_table_with_or_without_the_target(tmp_path, columns):
    header = ",".join(("lemma", "form", "tags")[column] for column in columns)
    (tmp_path / "a.csv").write_text(f"{header}\n{laid_out(*columns, delimiter=',')}\n")
    groups = source_lines(str(tmp_path / "a.csv"), "a", seq2seq.Layout(), ("lemma+tags", "form"))
    assert list(groups) == [["", *SOURCES, ""]]


def test_a_row_without_the_sources_columns_is_refused(table):
    with pytest.raises(seq2seq.InputError, match=r"line 1 has 3 columns, and 1\+4 is not found"):
        list(source_lines(str(table), "a", seq2seq.Layout(), ("1+4", "2")))
