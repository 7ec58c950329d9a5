"""Corpora of words: copying by the pointer, the hold-out, and scores by row."""

import json

import pytest

import seq2seq
from seq2seq.text.corpus import hold_out
from seq2seq.text.stems import find_tags
from seq2seq.training import defaults

from .test_defaults import words


def inflected(stems, separator=";"):
    forms = {f"V{separator}PST": "ge{}t", f"N{separator}PL": "{}en"}
    return [(f"{stem} {tags}", form.format(stem)) for stem in stems for tags, form in forms.items()]


@pytest.fixture(scope="module")
def inflector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inflector")
    options = {"embedding": 32, "hidden": 48, "ensemble": 1, "dropout": 0.0, "rate": 0.01}
    seq2seq.train(inflected(words(12)), folder, epochs=8, cpu_bfloat16=False, **options)
    return folder


@pytest.mark.parametrize("separator", [";", " "])
def test_inflection_gets_the_pointer_and_whole_tags(separator):
    pairs = inflected(words(50), separator)
    assert defaults.for_text(pairs, {})["pointer"]
    assert set(find_tags(pairs)) == {" V", " N", f"{separator}PST", f"{separator}PL"}
    for options in ({"pointer": False}, {"attention": False}, {"tokeniser": "subwords"}):
        assert "pointer" not in defaults.for_text(pairs, options)


def test_a_dozen_stems_teach_the_model_to_copy_others(inflector):
    translator = seq2seq.Translator.load(inflector)
    assert translator.evaluate(inflected(words(100, seed=1)))["exact_match"]["score"] > 70
    with pytest.warns(UserWarning, match="never saw"):
        texts = translator.translate(f"{stem[:2]}ж{stem[2:]} N;PL" for stem in words(20, seed=2))
    assert sum(text[2] == "ж" for text in texts) > 10


def test_every_row_of_words_counts_and_notes_name_the_line(cli, inflector, tmp_path):
    known = inflected(words(12))[0][0]
    (output,) = seq2seq.Translator.load(inflector).translate([known])
    rows = [f"{known}\t{output}"] * 3 + [f"{known}\tother", "", "aжb N;PL\taжb N;PL"]
    (tmp_path / "test.txt").write_text("\n".join(rows), encoding="utf-8")
    result = cli("evaluate", inflector, tmp_path / "test.txt", "--json")
    scores = json.loads(result.out)
    assert (scores["sentences"], scores["exact_match"]["score"]) == (5, 60)
    assert scores["baselines"]["unchanged"]["exact_match"] == 20
    assert "bleu" not in scores
    assert "line 6 has symbols" in result.err


def test_evaluate_says_when_the_model_loses_to_doing_nothing(cli, inflector, tmp_path):
    (tmp_path / "test.txt").write_text("abc N;PL\tabc N;PL\n")
    result = cli("evaluate", inflector, tmp_path / "test.txt")
    assert "(unchanged 100.00, lookup 100.00)" in result.out
    assert "the model does worse than the unchanged source" in result.err


def test_no_frequent_source_is_held_out():
    pairs = [(word, word) for word in words(39)] + [("ist", "ist")] * 30
    held = {source for seed in range(200) for source, _ in hold_out(pairs, 1000, seed)[1]}
    assert held == set(words(39))
