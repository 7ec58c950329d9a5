import random

import pytest

from seq2seq.text.sentences import join_sentences, learn_full_stops, split_sentences


def test_a_line_is_split_at_the_ends_of_its_sentences():
    sentences = ["Mr. Lee paid 3.50 for me.", "I'm OK.", "Are you?", "我很好。", "你呢？"]
    assert split_sentences(" ".join(sentences), "en", {}) == sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["We won :( I'm home.", "I'm sad.", "He left :) Go."],
        ['"I met Mr. Lee.', "I'm sad.", 'We won."'],
        ["(I'm home.", "I'm sad.)"],
        ["I'm home…", "We won…"],
        ["<b>I'm home.", "I'm sad.</b>", "Go."],
        ['"Stop!" he said.'],
        ["“我很好。", "你呢？”"],
    ],
)
def test_quotes_and_brackets_hide_no_sentence(sentences):
    assert split_sentences(" ".join(sentences).replace("。 ", "。"), "en", {}) == sentences


def test_sentences_are_joined_as_their_script_does():
    assert join_sentences(["你好。", "再见。"]) == "你好。再见。"
    assert join_sentences(["Salut.", "", "Adieu."]) == "Salut. Adieu."


@pytest.mark.parametrize(
    "sentence",
    [
        "Er feiert seinen 7. Geburtstag.",
        "See vol. 7 of it.",
        "Voici M. Dupont.",
        "{n, plural, one {Done. One file.} other {Done. Many files.}}",
    ],
)
@pytest.mark.parametrize("language", ["en", "de", "fr"])
def test_in_doubt_a_sentence_stays_whole(sentence, language):
    assert split_sentences(sentence, language, {}) == [sentence]


def test_the_corpus_shows_which_full_stops_end_a_sentence():
    corpus = ["Ask Ing. Roth.", "Ing. Lang is 40.", "We left. They left too.", "We left. Why?"]
    sentences = ["Ing. Berg is 20.", "We left.", "So did he."]
    assert split_sentences(" ".join(sentences), "en", learn_full_stops(corpus)) == sentences


@pytest.mark.parametrize("language", ["de", "DE", "de-DE", "de_AT", "deu", "ger"])
def test_every_code_of_a_language_selects_its_abbreviations(language):
    assert len(split_sentences("Ein Mann bzw. Junge.", language, {})) == 1


def test_splitting_loses_no_text():
    generator = random.Random(0)
    pieces = [*'.!?…。"()7A', " ", " ", "\u00a0", "\u2028", "\r", "Go", "vol", "</b>", "好"]
    for _ in range(1000):
        line = "".join(generator.choices(pieces, k=12)).strip()
        rest = line
        for sentence in split_sentences(line, "en", {}):
            assert rest.lstrip().startswith(sentence), line
            rest = rest.lstrip().removeprefix(sentence)
        assert not rest
