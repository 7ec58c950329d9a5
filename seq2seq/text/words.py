"""The textbook's tokeniser: lowercased words and a vocabulary of those seen twice."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from seq2seq.text import BOS, EOS, PAD, RESERVED, UNK

_SPELLING = {ord(mark): f" {mark} " for mark in ",.!?"} | {0x2019: "'", 0x200B: "", 0xAD: ""}


def split_words(sentence: str) -> list[str]:
    words = unicodedata.normalize("NFC", sentence).lower().translate(_SPELLING).split()
    # A sentence that spells out "<eos>" must not end there.
    return [RESERVED[UNK] if word in RESERVED else word for word in words]


class Vocab:
    """Numbers for words: `len(vocab)`, `vocab[word]`, `vocab[words]` and `to_tokens`."""

    suffix = ".json"
    lowercases = True
    never_emitted = (PAD, BOS)

    def __init__(self, tokens: Iterable[str]) -> None:
        self.idx_to_token = list(dict.fromkeys([*RESERVED, *tokens]))
        self.token_to_idx = {token: index for index, token in enumerate(self.idx_to_token)}

    @classmethod
    def learn(cls, sentences: Iterable[str]) -> Self:
        counts = Counter(word for sentence in sentences for word in split_words(sentence))
        return cls(word for word, count in counts.most_common() if count > 1)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(json.loads(stored))

    def to_bytes(self) -> bytes:
        return json.dumps(self.idx_to_token, ensure_ascii=False).encode()

    def __len__(self) -> int:
        return len(self.idx_to_token)

    def __contains__(self, token: str) -> bool:
        return token in self.token_to_idx

    def __getitem__(self, tokens: str | Sequence[str]) -> Any:
        if isinstance(tokens, str):
            return self.token_to_idx.get(tokens, UNK)
        return [self[token] for token in tokens]

    def to_tokens(self, indices: Any) -> Any:
        """The word for a number, or the words for a list or tensor of numbers."""
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        if isinstance(indices, int):
            return self.idx_to_token[indices]
        return [self.to_tokens(index) for index in indices]

    def encode(self, sentences: list[str]) -> list[list[int]]:
        return [[*self[split_words(sentence)], EOS] for sentence in sentences]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self.to_tokens(tokens))
