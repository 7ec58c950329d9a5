"""Settings that follow the corpus. Each is only a default: the user's options come first."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from statistics import correlation, mean, median
from typing import Any

import numpy as np

from seq2seq.settings import Settings
from seq2seq.text import Pair, sample
from seq2seq.text.codec import Codec
from seq2seq.text.sentences import split_sentences
from seq2seq.text.stems import copied_share

LEAST_EPOCHS, _MOST_EPOCHS = 12, 100
_TINY_CORPUS, _SMALL_CORPUS, _LARGE_CORPUS = 1000, 5000, 60_000
_FEW_STEMS = 300
_SHORT = 40  # characters
_ENDS_A_SENTENCE = re.compile(r"[.!?。！？؟।][\s\"'»”’)]*$")
_WITH_A_POINTER: dict[str, Any] = {"tokeniser": "characters", "target_tokeniser": "characters"}
_WITH_A_POINTER |= {"keep_case": True, "model": "bidirectional", "attention": True, "copy": True}


def _share(flags: Iterable[bool]) -> float:
    return mean(map(float, flags))


def _are_sentences(texts: list[str]) -> bool:
    return _share(bool(_ENDS_A_SENTENCE.search(text[-10:])) for text in texts) > 0.5


def are_phrases(pairs: list[Pair]) -> bool:
    """Short texts that are no sentences. Only a trial shows which tokeniser suits them."""
    sides = [list(side) for side in zip(*sample(pairs), strict=True)]
    return all(median(map(len, side)) <= 2 * _SHORT and not _are_sentences(side) for side in sides)


def _kind_of_text(texts: list[str]) -> str:
    """The tokeniser that suits one side."""
    tokens = [text.split() for text in texts]
    short = median(map(len, texts)) <= _SHORT
    if short and _share(any(map(str.isdigit, text)) for text in texts) > 0.8:
        kind = "characters"  # dates, amounts and codes
    elif _are_sentences(texts):
        return "subwords"
    else:
        kind = "characters" if short and median(map(len, tokens)) <= 2 else "subwords"
    # Sounds, tags and number words: several to a row, from a small set.
    count, distinct = sum(map(len, tokens)), {token for row in tokens for token in row}
    closed = len(distinct) <= min(300, count / 20) and not any(map(str.isdigit, distinct))
    return "tokens" if closed and median(map(len, tokens)) > 2 else kind


def _case_matters(pairs: list[Pair], tokeniser: str) -> bool:
    def has_inner_capital(text: str) -> bool:
        return any(a.islower() and b.isupper() for a, b in pairwise(text))

    if tokeniser == "tokens" or _share(has_inner_capital(source) for source, _ in pairs) > 0.1:
        return True
    # Names among common words, whose capital the target keeps.
    both = _share(source[0].isupper() and target[0].isupper() for source, target in pairs)
    neither = _share(source[0].islower() and target[0].islower() for source, target in pairs)
    return tokeniser == "characters" and min(both, neither) > 0.01


def for_text(pairs: list[Pair], options: dict[str, Any]) -> dict[str, Any]:
    """How text becomes tokens."""
    some = sample(pairs)
    sources, targets = [source for source, _ in some], [target for _, target in some]
    source, target = _kind_of_text(sources), _kind_of_text(targets)
    of_words = target == "characters"
    pointer = "tokens" not in (source, target) and _is_mostly_copied(pairs, of_words)
    if "subwords" in (source, target) and not any(
        _share(any(map(str.isdigit, text)) for text in side) > 0.8 for side in (sources, targets)
    ):
        # Beside sentences, short text is sentences too: terse ones, or in an unspaced script.
        source, target = ("tokens" if kind == "tokens" else "subwords" for kind in (source, target))
    if "tokeniser" in options:
        source = target = options["tokeniser"]
    agreed = all(options.get(name, value) == value for name, value in _WITH_A_POINTER.items())
    pointer = options.get("pointer", pointer and agreed)
    language = options.get("language", "en")
    several = _share(len(split_sentences(text, language, {})) > 1 for text in sources)
    chosen = {
        "tokeniser": source,
        "target_tokeniser": target,
        "keep_case": _case_matters(some, source),
        "source_subwords": min(6000, 200 + len(pairs) // 4),
        "target_subwords": min(4000, 200 + len(pairs) // 6),
        "split": source in ("subwords", "words") and several < 0.2,
    }
    if pointer:
        return (
            chosen | _WITH_A_POINTER | {"pointer": True, "split": chosen["split"] and not of_words}
        )
    return chosen


def _is_mostly_copied(pairs: list[Pair], of_words: bool) -> bool:
    """Sentences need a larger share, and a large corpus of them is learnt faster in subwords."""
    if of_words:
        return copied_share(pairs) > 1 / 3
    return len(pairs) < _SMALL_CORPUS and copied_share(pairs) > 0.6


def for_model(pairs: list[Pair], tokeniser: str, pointer: bool = False) -> dict[str, Any]:
    """Sizes and regularisation."""
    count = len(pairs)
    if pointer:
        return _for_pointer(pairs)
    by_heart = {"rate": 0.004, "dropout": 0.1, "dropout_ramp": 5}
    if count < _SMALL_CORPUS:
        width, hidden = (96, 192) if count < _TINY_CORPUS else (128, 320)
        return by_heart | {"embedding": width, "hidden": hidden, "batch_size": 32}
    if tokeniser not in ("characters", "tokens"):
        # A corpus that comes round often in a run is soon overfitted.
        often = {"weight_decay": 0.25, "dropout": 0.25, "token_dropout": 0.1, "dropout_ramp": 3}
        return often if count < _LARGE_CORPUS else {}
    if _is_glossary(pairs):
        return by_heart | {"embedding": 192, "hidden": 512}
    # One model soon learns the exceptions by heart, and a larger one guesses no better.
    sizes = {"embedding": 96, "hidden": 192, "ensemble": 3 if count < _LARGE_CORPUS else 1}
    return sizes | {"rate": 0.005, "weight_decay": 0.3, "dropout_ramp": 5}


def _for_pointer(pairs: list[Pair]) -> dict[str, Any]:
    if len(pairs) >= _SMALL_CORPUS:
        sizes = {"embedding": 96, "hidden": 256, "rate": 0.005}
        return sizes | {"weight_decay": 0.3, "dropout": 0.2, "dropout_ramp": 5}
    short = median(len(target) for _, target in pairs) <= _SHORT
    sizes = {"embedding": 64, "hidden": 128, "ensemble": 3 if short else 1, "batch_size": 32}
    made_up = 0.95 if len(pairs) < _FEW_STEMS else 0.5
    return sizes | {"rate": 0.004, "weight_decay": 0.3, "dropout_ramp": 0, "made_up": made_up}


def _is_glossary(pairs: list[Pair]) -> bool:
    """Where rules turn one word into another, their lengths go together. In a glossary, hardly."""
    sources, targets = ([len(text) for text in side] for side in zip(*sample(pairs), strict=True))
    return len({*sources}) > 1 and len({*targets}) > 1 and correlation(sources, targets) < 0.6


def epochs(count: int, settings: Settings) -> int:
    """More for a small corpus, which takes few steps in each unless made-up stems enlarge it."""
    if settings.made_up:
        return 5 if count < _FEW_STEMS else 10
    steps = min(5000, 400 + 3 * count // 2)
    return max(LEAST_EPOCHS, min(_MOST_EPOCHS, steps // math.ceil(count / settings.batch_size)))


def output_ratio(pairs: list[Pair], codec: Codec) -> float:
    """Room for the longest targets, bar the odd pair that is misaligned."""
    some = sample(pairs, 5000)
    sources = codec.source.encode([source for source, _ in some])
    targets = codec.target.encode([target for _, target in some])
    ratios = [len(target) / len(source) for source, target in zip(sources, targets, strict=True)]
    return max(3.0, math.ceil(1.25 * float(np.quantile(ratios, 0.999, method="higher"))) * 1.0)
