"""SentencePiece subwords, for any script and for words that training never saw."""

import io
import random
import unicodedata
from typing import Self

from seq2seq.text import BOS, EOS, MAX_CHARACTERS, PAD, RESERVED, UNK

_MOST_SENTENCES = 300_000


def _single_spaced(sentences: list[str]) -> list[str]:
    return [" ".join(sentence.split()) for sentence in sentences]


class Subwords:
    suffix = ".model"
    lowercases = False
    never_emitted = (UNK, PAD, BOS)

    def __init__(self, stored: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._stored = stored
        self._processor = SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(stored)

    @classmethod
    def learn(cls, sentences: list[str], subwords: int, fold: bool) -> Self:
        """Every character, and up to `subwords` longer pieces.

        `fold` merges cases and look-alike characters: right for text that is only ever read.
        """
        from sentencepiece import SentencePieceTrainer

        alphabet: set[str] = set()
        for sentence in sentences:
            alphabet.update(sentence)
        if len(sentences) > _MOST_SENTENCES:
            sentences = random.Random(0).sample(sentences, _MOST_SENTENCES)
        # Alone as well, since the sample may miss a character and the trainer skips "<pad>".
        sentences = sentences + sorted(alphabet)
        alphabet.update(unicodedata.normalize("NFKC", " ".join(alphabet)).casefold())
        stored = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(_single_spaced(sentences)),
            model_writer=stored,
            model_type="bpe",
            vocab_size=len(RESERVED) + len(alphabet) + 1 + subwords,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="nmt_nfkc_cf" if fold else "identity",
            max_sentence_length=4 * MAX_CHARACTERS,
            unk_id=UNK,
            pad_id=PAD,
            bos_id=BOS,
            eos_id=EOS,
            minloglevel=2,
        )
        return cls(stored.getvalue())

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(stored)

    def to_bytes(self) -> bytes:
        return self._stored

    def __len__(self) -> int:
        return len(self._processor)

    def to_tokens(self, indices: list[int]) -> list[str]:
        return self._processor.id_to_piece(indices)

    def encode(self, sentences: list[str]) -> list[list[int]]:
        return self._processor.encode(_single_spaced(sentences), add_eos=True)

    def decode(self, tokens: list[int]) -> str:
        return self._processor.decode(tokens)
