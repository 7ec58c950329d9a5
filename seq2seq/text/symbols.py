"""Tokenisers that need only a list: lowercased words, characters, and tokens as given."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Self

from seq2seq.text import BOS, EOS, PAD, RESERVED, UNK

_SPELLING = {ord(mark): f" {mark} " for mark in ",.!?"} | {0x2019: "'", 0x200B: "", 0xAD: ""}
_PIECE = re.compile(r"\W?\w+|\W")


def split_pieces(text: str) -> list[str]:
    """Decomposed text as words, each with the mark or space before it."""
    return _PIECE.findall(unicodedata.normalize("NFD", text))


def split_words(sentence: str) -> list[str]:
    """The textbook's tokens."""
    words = unicodedata.normalize("NFC", sentence).lower().translate(_SPELLING).split()
    # A sentence that spells out "<eos>" must not end there.
    return [RESERVED[UNK] if word in RESERVED else word for word in words]


class Symbols:
    """Tokens as given: what stands between spaces."""

    suffix = ".json"
    lowercases = False
    never_emitted: tuple[int, ...] = (UNK, PAD, BOS)
    slots: tuple[int, ...] = ()
    _least_count = 1

    def __init__(self, symbols: Iterable[str], fold: bool = False) -> None:
        """`fold` ignores case: right for text that is only ever read."""
        self.fold = fold
        self.symbols = [*RESERVED, *symbols]
        # The reserved names are left out, so that text which spells one stays text.
        self._numbers = {s: n for n, s in enumerate(self.symbols) if n >= len(RESERVED)}

    @classmethod
    def learn(cls, sentences: Iterable[str], fold: bool = False) -> Self:
        return cls([], fold).extended(sentences)

    def extended(self, sentences: Iterable[str]) -> Self:
        """With the new symbols of `sentences` after the present ones."""
        counts = Counter(symbol for sentence in sentences for symbol in self.split(sentence))
        common = (symbol for symbol, count in counts.most_common() if count >= self._least_count)
        new = [symbol for symbol in common if symbol not in self._numbers]
        return type(self)([*self._numbers, *new], self.fold)

    @classmethod
    def from_bytes(cls, stored: bytes, fold: bool) -> Self:
        symbols = json.loads(stored)
        if tuple(symbols[: len(RESERVED)]) != RESERVED or not "".join(symbols).encode():
            raise ValueError("not a list of symbols")
        return cls(symbols[len(RESERVED) :], fold)

    def to_bytes(self) -> bytes:
        return json.dumps(self.symbols, ensure_ascii=False).encode()

    def __len__(self) -> int:
        return len(self.symbols)

    def split(self, sentence: str) -> list[str]:
        return (sentence.casefold() if self.fold else sentence).split()

    def to_tokens(self, indices: list[int]) -> list[str]:
        return [self.symbols[index] for index in indices]

    def encode(self, sentences: list[str]) -> list[list[int]]:
        number = self._numbers.get
        return [[*(number(s, UNK) for s in self.split(sentence)), EOS] for sentence in sentences]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self.to_tokens(tokens))


class Characters(Symbols):
    """Decomposed characters: an accent apart from its letter, and a Hangul syllable as letters.

    A word that is among the symbols, such as a grammatical tag, stays whole.
    """

    def split(self, sentence: str) -> list[str]:
        pieces = split_pieces(" ".join(super().split(sentence)))
        return [s for piece in pieces for s in ([piece] if piece in self._numbers else piece)]

    def decode(self, tokens: list[int], source: str = "") -> str:
        """Each <unk> stands for the next unknown character of `source`."""
        unknown = (symbol for symbol in self.split(source) if symbol not in self._numbers)
        symbols = (next(unknown, "") if token == UNK else self.symbols[token] for token in tokens)
        return unicodedata.normalize("NFC", "".join(symbols))


class Words(Symbols):
    """The textbook's: lowercased words that were seen twice."""

    lowercases = True
    never_emitted = (PAD, BOS)
    _least_count = 2

    def split(self, sentence: str) -> list[str]:
        return split_words(sentence)

    def extended(self, sentences: Iterable[str]) -> Self:
        known = super().extended(sentences)._numbers
        return type(self)(word for word in known if word != RESERVED[UNK])
