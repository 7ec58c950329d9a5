"""A model with its tokenisers: sentences in, sentences out."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from seq2seq.batches import EncodedPairs, Sentences, group_by_length
from seq2seq.folder import Folder, Tokeniser, read_tensors, reading
from seq2seq.messages import InputError, require
from seq2seq.models import Model
from seq2seq.models.bidirectional import BidirectionalModel
from seq2seq.models.textbook import EncoderDecoder, Seq2SeqDecoder, Seq2SeqEncoder, TextbookModel
from seq2seq.search import search
from seq2seq.settings import DEFAULT_BEAM, DEFAULT_LENGTH_PENALTY, Settings
from seq2seq.text import EOS, check_length
from seq2seq.text.corpus import Pair, clean

_HYPOTHESES_AT_ONCE = 640


class Alignment(NamedTuple):
    source: list[str]
    target: list[str]
    weights: np.ndarray
    """(target, source), the mean over the heads."""


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"{name} is not a device: try cpu, cuda or cuda:1") from None
    on_a_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
    if device.type != "cpu" and not on_a_gpu:
        raise InputError(f"device {name} is neither the CPU nor a CUDA GPU of this machine")
    return device


def _build_model(settings: Settings, source_size: int, target_size: int) -> Model:
    if settings.model == "bidirectional":
        return BidirectionalModel(source_size, target_size, settings)
    sizes = settings.embedding, settings.hidden, settings.layers, settings.dropout
    encoder, decoder = Seq2SeqEncoder(source_size, *sizes), Seq2SeqDecoder(target_size, *sizes)
    return TextbookModel(EncoderDecoder(encoder, decoder))


class Translator:
    def __init__(
        self, settings: Settings, source: Tokeniser, target: Tokeniser, device: torch.device
    ) -> None:
        """An untrained translator. `load` gives a trained one."""
        self.settings, self.source, self.target, self.device = settings, source, target, device
        self.model = _build_model(settings, len(source), len(target)).to(device)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None) -> Self:
        """Open a model folder, on a GPU if there is one. No code in the folder is run."""
        require("safetensors", "sentencepiece")
        folder = Folder(path)
        settings = folder.read_settings()
        if not folder.model.exists():
            raise InputError(f"{path} holds no {folder.model.name}: training has not saved one")
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away
            translator = cls(settings, *folder.read_tokenisers(settings), choose_device(device))
        with reading(folder.model):
            translator.model.load_state_dict(read_tensors(folder.model)[0])
        return translator

    def translate(
        self,
        lines: Iterable[str],
        beam: int = DEFAULT_BEAM,
        length_penalty: float = DEFAULT_LENGTH_PENALTY,
    ) -> list[str]:
        """One translation for each line, in order. A blank line gives an empty one."""
        return [self.target.decode(row) for row in self._search(lines, beam, length_penalty)]

    @torch.inference_mode()
    def align(
        self, line: str, beam: int = DEFAULT_BEAM, length_penalty: float = DEFAULT_LENGTH_PENALTY
    ) -> Alignment:
        """Where the model looked for each token of its translation."""
        if not (isinstance(self.model, BidirectionalModel) and self.settings.attention):
            raise InputError("this model was trained without attention")
        target = [*self._search([line], beam, length_penalty)[0], EOS]
        (source,) = self.source.encode([clean(line)])
        pair = EncodedPairs(Sentences([source]), Sentences([target]))
        _, weights = self.model.teacher_forced(pair.batch(np.arange(1), self.device))
        assert weights is not None
        names = self.source.to_tokens(source), self.target.to_tokens(target)
        return Alignment(*names, weights[0].mean(0).cpu().numpy())

    def encode(self, pairs: list[Pair]) -> EncodedPairs:
        return EncodedPairs(
            Sentences.encode([source for source, _ in pairs], self.source.encode),
            Sentences.encode([target for _, target in pairs], self.target.encode),
        )

    def _search(self, lines: Iterable[str], beam: int, length_penalty: float) -> list[list[int]]:
        if isinstance(lines, str):
            raise TypeError("translate takes a list of sentences, not one string")
        if beam < 1:
            raise InputError(f"the beam must be at least 1, not {beam}")
        if not 0 <= length_penalty <= 5:
            raise InputError(f"the length penalty must be from 0 to 5, not {length_penalty}")
        sentences = [clean(line) for line in lines]
        for number, sentence in enumerate(sentences, 1):
            check_length(sentence, f"line {number}")
        encoded = Sentences.encode(sentences, self.source.encode)
        filled = np.flatnonzero(encoded.lengths > 1)
        results: list[list[int]] = [[] for _ in sentences]
        self.model.eval()
        for group in group_by_length(encoded.lengths[filled], max(1, _HYPOTHESES_AT_ONCE // beam)):
            rows = filled[group]
            source, lengths = encoded.padded(rows)
            found = search(
                self.model,
                source.to(self.device),
                lengths,
                limits=3 * lengths + 10,
                never_emitted=self.target.never_emitted,
                beams=beam,
                length_penalty=length_penalty,
            )
            for row, tokens in zip(rows, found, strict=True):
                results[row] = tokens
        return results
