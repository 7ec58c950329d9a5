"""All that stands between a model and text: a tokeniser for each side, and the copier."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from seq2seq.settings import Settings
from seq2seq.text import Pair
from seq2seq.text.conventions import Conventions
from seq2seq.text.copying import Copier
from seq2seq.text.masks import Masked
from seq2seq.text.stems import find_tags
from seq2seq.text.subwords import Subwords
from seq2seq.text.symbols import Characters, Symbols, Words

_COPIER, CONVENTIONS = "copy.json", "corpus.json"
Tokeniser = Subwords | Symbols
_KINDS: dict[str, type[Tokeniser]] = {
    "subwords": Subwords,
    "characters": Characters,
    "tokens": Symbols,
    "words": Words,
}


@dataclass(frozen=True)
class Codec:
    source: Tokeniser
    target: Tokeniser
    copier: Copier | None = None
    conventions: Conventions | None = None
    """None in formats 1 and 2."""

    @classmethod
    def learn(cls, pairs: list[Pair], settings: Settings) -> Self:
        slots = settings.copy and settings.tokeniser == settings.target_tokeniser == "subwords"

        def learn(side: int, kind: str, subwords: int, fold: bool) -> Tokeniser:
            sentences, tokeniser = [pair[side] for pair in pairs], _KINDS[kind]
            if issubclass(tokeniser, Symbols):
                return tokeniser.learn(sentences, fold)
            return Subwords.learn(sentences, subwords, fold, slots)

        copier = Copier.learn(pairs, slots) if settings.copy else None
        if settings.pointer:
            shared = Characters(find_tags(pairs)).extended(chain(*pairs))
            return cls(shared, shared, copier, Conventions.learn(pairs))
        return cls(
            learn(0, settings.tokeniser, settings.source_subwords, not settings.keep_case),
            learn(1, settings.target_tokeniser, settings.target_subwords, False),
            copier,
            Conventions.learn(pairs),
        )

    def extended(self, pairs: list[Pair], settings: Settings) -> Self:
        """Able to spell `pairs` too. Every token keeps its number."""
        sources, targets = zip(*pairs, strict=True)
        if settings.pointer:
            sources = targets = sources + targets
        return type(self)(
            self.source.extended(sources),
            self.target.extended(targets),
            self.copier and Copier.learn(pairs, bool(self.source.slots), self.copier),
            Conventions.learn(pairs, self.conventions),
        )

    @staticmethod
    def file_names(settings: Settings) -> list[str]:
        source, target = _KINDS[settings.tokeniser], _KINDS[settings.target_tokeniser]
        names = ["source" + source.suffix, "target" + target.suffix]
        return names + [_COPIER] * settings.copy + [CONVENTIONS]

    @staticmethod
    def part_from_bytes(name: str, stored: bytes, settings: Settings) -> dict[str, Any]:
        """The argument of `Codec` that one of `file_names` holds."""
        if name == _COPIER:
            return {"copier": Copier.from_bytes(stored)}
        if name == CONVENTIONS:
            return {"conventions": Conventions.from_bytes(stored)}
        if name.startswith("source"):
            return {"source": _KINDS[settings.tokeniser].from_bytes(stored, not settings.keep_case)}
        return {"target": _KINDS[settings.target_tokeniser].from_bytes(stored, fold=False)}

    def to_bytes(self) -> list[bytes]:
        parts = self.source, self.target, self.copier, self.conventions
        return [part.to_bytes() for part in parts if part]

    def decode(self, source: str, masked: Masked, tokens: list[int]) -> tuple[str, tuple[str, ...]]:
        """The text of a translation of `source`, and the notes on it."""
        if isinstance(self.target, Characters):
            text = self.target.decode(tokens, masked.text)
        else:
            text = self.target.decode(tokens)
        return self.copier.restore(source, masked, text) if self.copier else (text, ())

    def mask(self, sentence: str) -> Masked:
        return self.copier.mask(sentence) if self.copier else Masked(sentence, [])

    def mask_pairs(self, pairs: list[Pair], training_seed: int | None = None) -> list[Pair]:
        if not (self.copier and self.source.slots):
            return pairs
        if training_seed is None:
            return [self.copier.mask_pair(pair) for pair in pairs]
        return self.copier.training_pairs(pairs, training_seed)
