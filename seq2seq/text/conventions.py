"""What a model keeps of its corpus beside the tokenisers, for splitting and for a baseline."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from seq2seq.text import Pair, sample
from seq2seq.text.sentences import learn_full_stops

_MOST_PAIRS, _MOST_WORDS = 300_000, 200_000


@dataclass(frozen=True)
class Conventions:
    full_stops: dict[str, bool] = field(default_factory=dict)
    """Whether a full stop after each of these words ends a sentence."""
    lookup: dict[str, str] = field(default_factory=dict)
    """The most frequent translation of each source word."""

    @classmethod
    def learn(cls, pairs: list[Pair], earlier: Self | None = None) -> Self:
        pairs, earlier = sample(pairs, _MOST_PAIRS), earlier or cls()
        full_stops = learn_full_stops([source for source, _ in pairs])
        return cls(earlier.full_stops | full_stops, earlier.lookup | _learn_lookup(pairs))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        parts = json.loads(stored)
        "".join(parts["lookup"].values())  # raises unless all are text
        return cls(dict(parts["full_stops"]), parts["lookup"])

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), ensure_ascii=False).encode()

    def look_up(self, source: str) -> str:
        """A translation word by word, which leaves unknown words as they are."""
        return " ".join(self.lookup.get(word, word) for word in source.split())


def _learn_lookup(pairs: list[Pair]) -> dict[str, str]:
    """From sources of one word, and from pairs with equally many words on both sides."""
    counts = Counter[Pair]()
    for source, target in pairs:
        words = source.split()
        translations = target.split() if words[1:] else [target]
        if len(words) == len(translations):
            counts.update(zip(words, translations, strict=True))
    lookup: dict[str, str] = {}
    for (word, translation), _ in counts.most_common(_MOST_WORDS):
        lookup.setdefault(word, translation)
    return lookup
