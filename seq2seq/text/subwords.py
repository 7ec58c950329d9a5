"""SentencePiece subwords, for any script and for words that training never saw."""

import io
import random
import unicodedata
from collections.abc import Iterable
from typing import Self

from seq2seq.text import BOS, EOS, MAX_SENTENCE, PAD, RESERVED, SLOTS, UNK

_MOST_SENTENCES = 300_000
_STRAIGHT = str.maketrans("‘’“”", "''\"\"")  # phones and word processors curl quotes unasked


def _tidied(sentences: list[str], straighten: bool) -> list[str]:
    tidy = (" ".join(sentence.split()) for sentence in sentences)
    return [s.translate(_STRAIGHT) if straighten and not s.isascii() else s for s in tidy]


def _alphabet(sentences: Iterable[str]) -> set[str]:
    alphabet: set[str] = set()
    for sentence in sentences:
        alphabet.update(sentence)
    return alphabet


class Subwords:
    suffix = ".model"
    lowercases = False
    never_emitted = (UNK, PAD, BOS)

    def __init__(self, stored: bytes, fold: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        self._stored = stored
        self._processor = SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(stored)
        self.slots = tuple(n for n in self._processor.piece_to_id(list(SLOTS)) if n != UNK)
        """The token numbers of those of `SLOTS` that it has. Format 2 lacks the offers."""
        self._straighten = fold and bool(self.slots)

    @classmethod
    def learn(
        cls, sentences: list[str], subwords: int, fold: bool, with_slots: bool = False
    ) -> Self:
        """Every character, and up to `subwords` longer pieces.

        `fold` merges cases and look-alike characters: right for text that is only ever read.
        """
        from sentencepiece import SentencePieceTrainer

        sentences = _tidied(sentences, fold and with_slots)
        alphabet = _alphabet(sentences)
        if len(sentences) > _MOST_SENTENCES:
            sentences = random.Random(0).sample(sentences, _MOST_SENTENCES)
        # Alone as well, since the sample may miss a character and the trainer skips "<pad>".
        sentences = sentences + sorted(alphabet)
        alphabet.update(unicodedata.normalize("NFKC", " ".join(alphabet)).casefold())
        slots = list(SLOTS) if with_slots else []
        stored = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=stored,
            model_type="bpe",
            vocab_size=len(RESERVED) + len(slots) + len(alphabet) + 1 + subwords,
            user_defined_symbols=slots,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="nmt_nfkc_cf" if fold else "identity",
            max_sentence_length=4 * MAX_SENTENCE,
            unk_id=UNK,
            pad_id=PAD,
            bos_id=BOS,
            eos_id=EOS,
            minloglevel=2,
        )
        return cls(stored.getvalue(), fold)

    def extended(self, sentences: Iterable[str]) -> Self:
        """With the new characters of `sentences` after the present pieces."""
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto.FromString(self._stored)  # type: ignore[attr-defined]
        tidy = _tidied(list(sentences), self._straighten)
        seen = [character for character in _alphabet(tidy) if not character.isspace()]
        for character in sorted(_alphabet(self._processor.normalize(seen))):
            if self._processor.piece_to_id(character) == UNK:
                model.pieces.add(piece=character, score=-len(model.pieces))
        return type(self)(model.SerializeToString(), self._straighten)

    @classmethod
    def from_bytes(cls, stored: bytes, fold: bool) -> Self:
        return cls(stored, fold)

    def to_bytes(self) -> bytes:
        return self._stored

    def __len__(self) -> int:
        return len(self._processor)

    def to_tokens(self, indices: list[int]) -> list[str]:
        return self._processor.id_to_piece(indices)

    def encode(self, sentences: list[str]) -> list[list[int]]:
        return self._processor.encode(_tidied(sentences, self._straighten), add_eos=True)

    def decode(self, tokens: list[int]) -> str:
        return self._processor.decode(tokens)
