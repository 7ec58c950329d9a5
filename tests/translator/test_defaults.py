import random
import threading
from contextlib import ExitStack

import pytest

import seq2seq
from benchmarks.translator.tasks import dates, numbers
from seq2seq.folder import Folder
from seq2seq.text.symbols import Characters, Symbols
from seq2seq.textbook.data import DEMO_PAIRS
from seq2seq.training import defaults
from seq2seq.training.start import Request, prepare


def words(count, letters="abcdefghiklmnoprstu", seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(letters, k=generator.randint(3, 7))) for _ in range(count)]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (seq2seq.read_corpus([DEMO_PAIRS]).pairs, ("subwords", "subwords", False, True)),
        ([(w, " ".join(w)) for w in words(500)], ("characters", "tokens", False, False)),
        ([(" ".join(w), w) for w in words(500)], ("tokens", "characters", True, False)),
        ([(w, w[::-1]) for w in words(500)], ("characters", "characters", False, False)),
        ([(w, "क") for w in words(500, "aAiIkt")], ("characters", "characters", True, False)),
        ([(w, w) for w in words(500, "Aaaab")], ("characters", "characters", True, False)),
        (dates(500), ("characters", "characters", False, False)),
        (numbers(500), ("characters", "tokens", False, False)),
        ([("我很好", "I am well.")] * 9, ("subwords", "subwords", False, True)),
        ([("I came. I saw.", "Je vins. Je vis.")] * 9, ("subwords", "subwords", False, False)),
    ],
    ids="sentences sounds spelling words scheme names dates numbers unspaced paragraphs".split(),  # noqa: SIM905
)
def test_text_settings_follow_the_corpus(pairs, expected):
    chosen = defaults.for_text(pairs, {})
    names = "tokeniser", "target_tokeniser", "keep_case", "split"
    assert tuple(chosen[name] for name in names) == expected


def test_a_glossary_gets_room_to_memorise_and_spelling_rules_get_an_ensemble():
    glossary = list(zip(words(5000), words(5000, seed=1), strict=True))
    spelling = [(word, " ".join(word)) for word in words(5000)]
    large, small = (defaults.for_model(pairs, "characters") for pairs in (glossary, spelling))
    assert (large["hidden"], small["hidden"], small["ensemble"]) == (512, 192, 3)


def test_hangul_is_read_and_written_as_letters():
    characters = Characters.learn(["한글"])
    (tokens,) = characters.encode(["근할"])
    assert (len(tokens), characters.decode(tokens[:-1])) == (7, "근할")


def test_a_token_that_spells_a_marker_stays_text():
    symbols = Symbols.from_bytes(Symbols.learn(["a <eos> b"]).to_bytes(), fold=False)
    assert min(symbols.encode(["a <eos> b"])[0][:-1]) > 3


def test_a_glossary_is_learnt_with_no_options(tmp_path, no_plot):
    pairs = list(dict(zip(words(600), words(600, seed=1), strict=True)).items())
    translator = seq2seq.train(pairs, tmp_path)
    assert translator.evaluate(pairs)["exact_match"]["score"] > 80
    assert translator.translate(["😀", "привет"]) == ["😀", "привет"]
    with pytest.warns(UserWarning, match="never saw"):
        translator.translate(["abcz"])


def test_long_targets_get_room_and_the_choices_are_printed(tmp_path, no_plot, capsys):
    pairs = [(digit, f"{digit}x" * 20) for digit in "123"]
    done = []
    options = {"tokeniser": "characters", "embedding": 8, "hidden": 8, "epochs": 1}
    thread = threading.Thread(target=lambda: done.append(seq2seq.train(pairs, tmp_path, **options)))
    thread.start()  # where no signal can be handled
    thread.join()
    assert done[0].settings.output_ratio * 2 > 41
    assert "--target-tokeniser characters --no-keep-case" in capsys.readouterr().err


def test_python_names_a_wrong_argument(tmp_path):
    with pytest.raises(seq2seq.InputError, match="no setting 'hiden'"):
        seq2seq.train(DEMO_PAIRS, tmp_path, hiden=8)
    with pytest.raises(TypeError, match="a pair is two strings"):
        seq2seq.train(["a.de", "a.en"], tmp_path)


@pytest.mark.parametrize("tokeniser", ["characters", "subwords"])
def test_a_trial_tells_transliteration_from_translation(tmp_path, tokeniser):
    generator, script = (
        random.Random(0),
        str.maketrans("abcdefghiklmnoprstu", "абцдефгхиклмнопрсту"),
    )
    if tokeniser == "characters":
        lexicon = {word: word.translate(script) for word in words(1000)}
    else:
        lexicon = dict(zip(words(100), words(100, "абцдефгхиклмнопрсту", seed=1), strict=True))
    rows = [generator.sample(sorted(lexicon), generator.randint(2, 4)) for _ in range(400)]
    pairs = [(" ".join(row), " ".join(map(lexicon.get, row))) for row in rows]
    assert defaults.for_text(pairs, {})["tokeniser"] == "subwords"
    with ExitStack() as stack:
        assert prepare(Request(Folder(tmp_path), pairs), stack).settings.tokeniser == tokeniser
