"""Pairs whose target repeats much of the source, as in inflection and spelling correction."""

import random
from collections import defaultdict
from difflib import SequenceMatcher
from statistics import mean

from rapidfuzz.distance import LCSseq

from seq2seq.text import SLOTS, Pair, sample
from seq2seq.text.symbols import split_pieces

_PAIRS_AN_EPOCH, _MOST_REPEATS = 6000, 64  # a small corpus is repeated, with other stems each time
_UNSEEN_LETTER = SLOTS[0]  # in no alphabet, so it teaches the model to copy what it cannot read
_SHARE_UNSEEN = 0.01


def copied_share(pairs: list[Pair]) -> float:
    """How much of a target stands in its source in the same order: 0 by chance, and 1 if all."""
    sources, targets = zip(*sample(pairs), strict=True)
    middle = len(targets) // 2
    true, chance = (
        mean(LCSseq.similarity(s, t) / len(t) for s, t in zip(sources, order, strict=True))
        for order in (targets, targets[middle:] + targets[:middle])
    )
    return (true - chance) / (1 - chance) if chance < 1 else 0


def find_tags(pairs: list[Pair]) -> list[str]:
    """Words beside the stem that recur and leave no trace in the target, such as ";PL"."""
    traces = defaultdict(list)
    for source, target in dict(sample(pairs, 20_000)).items():
        pieces, letters = split_pieces(source), set("".join(split_pieces(target)))
        for piece in pieces if pieces[1:] else []:
            if len(piece) > 1:
                word = piece[not piece[0].isalnum() :]
                traces[piece].append(mean(letter in letters for letter in word))
    return [piece for piece, shares in traces.items() if shares[1:] and mean(shares) < 0.25]


def with_made_up_stems(pairs: list[Pair], share: float, seed: int) -> list[Pair]:
    """In `share` of the pairs, random letters replace the longest text that both sides have.

    A model that has seen few stems would otherwise learn them by heart instead of copying.
    """
    generator = random.Random(seed)
    stems = [SequenceMatcher(None, *pair, autojunk=False).find_longest_match() for pair in pairs]
    letters = "".join(
        source[start : start + size].lower()
        for (source, _), (start, _, size) in zip(pairs, stems, strict=True)
    )
    letters += _UNSEEN_LETTER * int(_SHARE_UNSEEN * len(letters))

    def made_up(pair: Pair, starts: list[int], size: int) -> Pair:
        size -= generator.randint(1, 2)  # the stem's last letters often choose the ending
        if size < 1 or generator.random() >= share:
            return pair
        stem = "".join(generator.choices(letters, k=max(1, size + generator.randint(-2, 2))))
        stem = stem.capitalize() if pair[0][starts[0]].isupper() else stem
        source, target = (
            text[:start] + stem + text[start + size :]
            for text, start in zip(pair, starts, strict=True)
        )
        return source, target

    return [
        made_up(pair, starts, size)
        for _ in range(max(1, min(_MOST_REPEATS, _PAIRS_AN_EPOCH // len(pairs))))
        for pair, (*starts, size) in zip(pairs, stems, strict=True)
    ]
