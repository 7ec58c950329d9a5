"""A model with its tokenisers: lines in, lines out."""

import heapq
import warnings
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from seq2seq.batches import EncodedPairs, Sentences, group_by_length
from seq2seq.folder import Folder, reading
from seq2seq.machine import choose_device, threads_for
from seq2seq.messages import InputError, require
from seq2seq.models import decoder_input
from seq2seq.models.architectures import build_model
from seq2seq.models.bidirectional import BidirectionalModel
from seq2seq.search import Found, Slots, log_probabilities, search
from seq2seq.settings import DEFAULT_BEAM, DEFAULT_LENGTH_PENALTY, MAX_BEAM, Settings, check_search
from seq2seq.text import BOS, EOS, MAX_PARAGRAPH, MAX_SENTENCE, PAD, UNK, Pair, clean, is_text
from seq2seq.text.codec import Codec
from seq2seq.text.copying import Masked
from seq2seq.text.corpus import Pairs, as_corpus, checked_pair, references_by_source
from seq2seq.text.sentences import join_sentences, split_sentences
from seq2seq.text.symbols import split_words

if TYPE_CHECKING:
    from seq2seq.scoring import Scorer

_HYPOTHESES_AT_ONCE = 640
_MOST_OUTPUT_TOKENS = 8000
_CUT = "reached the limit on its output's length, and was cut"
_UNSEEN = "has symbols that training never saw, so its translation may be wrong"
_GUESSED = "was left as it is: its words are unseen, and were taken for names"


class Hypothesis(NamedTuple):
    text: str
    score: float
    """Log-probability over length to the power of the penalty; the mean over a line's sentences."""
    caveats: tuple[str, ...] = ()


class Alignment(NamedTuple):
    source: list[str]
    target: list[str]
    weights: np.ndarray
    """(target, source), the mean over the heads."""


class BadLine(InputError):
    def __init__(self, index: int, fault: str) -> None:
        super().__init__(index, fault)
        self.index, self.fault = index, fault

    def __str__(self) -> str:
        return f"line {self.index + 1} {self.fault}"


class Translator:
    def __init__(self, settings: Settings, codec: Codec, device: torch.device) -> None:
        """An untrained translator. `load` gives a trained one."""
        self.settings, self.codec, self.device = settings, codec, device
        self.source, self.target, self.split = codec.source, codec.target, settings.split
        self.model = build_model(settings, codec).to(device)
        self.columns: tuple[str, str] | None = None
        """The --columns that its corpus was read with."""

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None) -> Self:
        """Open a model folder, on a GPU if there is one. No code in the folder is run."""
        require("regex", "safetensors", "sentencepiece", "sentencex")
        folder, device = Folder(path), choose_device(device)
        config, codec = folder.read_config(), folder.read_codec()
        if not folder.model.exists():
            remedy = "train --resume restores it" if folder.checkpoint.exists() else "train one"
            raise InputError(f"{path} holds no {folder.model.name}: {remedy}")
        weights, _ = folder.read_tensors(folder.model)
        with reading(folder.model), torch.random.fork_rng(devices=[]):  # initial weights are unused
            translator = cls(config.settings, codec, device)
            translator.model.load_state_dict(weights)
        translator.columns = config.columns
        return translator

    def translate(
        self,
        lines: Iterable[str],
        beam: int = DEFAULT_BEAM,
        length_penalty: float = DEFAULT_LENGTH_PENALTY,
    ) -> list[str]:
        """One translation for each line, in order. Warns of each that is cut or in doubt."""
        best = [hypotheses[0] for hypotheses in self.n_best(lines, 1, beam, length_penalty)]
        for caveat in (_CUT, _UNSEEN, _GUESSED):
            if numbers := [n for n, one in enumerate(best, 1) if caveat in one.caveats]:
                others = f" (so did {len(numbers) - 1:,} more)" if numbers[1:] else ""
                warnings.warn(f"line {numbers[0]} {caveat}{others}", stacklevel=2)
        return [one.text for one in best]

    def n_best(
        self,
        lines: Iterable[str],
        count: int,
        beam: int = DEFAULT_BEAM,
        length_penalty: float = DEFAULT_LENGTH_PENALTY,
    ) -> list[list[Hypothesis]]:
        """Up to `count` different translations of each line, best first."""
        if isinstance(lines, str):
            raise TypeError("translate takes a list of sentences, not one string")
        check_search(count, beam, length_penalty)
        parts = [self._sentences(index, line) for index, line in enumerate(lines)]
        sentences = [sentence for line in parts for sentence in line]
        # Different subwords can spell the same text, so look for more than are wanted.
        wanted = 1 if count == 1 else min(2 * count, MAX_BEAM)
        encoded = self.source.encode([sentence.text for sentence in sentences])
        found = self._search(encoded, wanted, max(beam, wanted), length_penalty)
        each = map(self._hypotheses, sentences, encoded, found)
        return [_best_combinations(list(islice(each, len(line))), count) for line in parts]

    def evaluate(
        self,
        pairs: Pairs,
        beam: int = DEFAULT_BEAM,
        length_penalty: float = DEFAULT_LENGTH_PENALTY,
        lowercase: bool = False,
    ) -> dict[str, Any]:
        """BLEU, chrF, exact match and edit rate, against all references of each source."""
        corpus = as_corpus(pairs, MAX_PARAGRAPH, self.columns)
        if corpus.skipped:
            warnings.warn(corpus.summary(), stacklevel=2)
        references = references_by_source(corpus.pairs)
        if long := [s for s in references if max(map(len, self._split(s))) > MAX_SENTENCE]:
            skipped = f"skipped {len(long):,}, with a sentence of over {MAX_SENTENCE:,} characters"
            if len(long) == len(references):
                raise InputError(f"no source is left to score: {skipped}")
            warnings.warn(skipped, stacklevel=2)
            for source in long:
                del references[source]
        scorer = self.scorer(list(references.values()), lowercase)
        translations = self.translate(references, beam, length_penalty)
        metrics = scorer.bleu, scorer.chrf, scorer.exact_match, scorer.edit_rate
        scores = {metric.__name__: metric(translations) for metric in metrics}
        return scores | {"sentences": len(translations), "beam": beam}

    def scorer(self, references: list[list[str]], lowercase: bool = False) -> "Scorer":
        require("rapidfuzz", "sacrebleu")
        from seq2seq.scoring import Scorer

        if self.target.lowercases:  # such a model also sets punctuation apart
            references = [[" ".join(split_words(text)) for text in texts] for texts in references]
        unit = "tokens" if self.settings.target_tokeniser == "tokens" else "characters"
        return Scorer(references, lowercase or self.target.lowercases, unit)

    def score(self, pairs: Iterable[Pair]) -> list[float]:
        """The log-probability of each target given its source; -inf if it cannot be spelt."""
        totals, owners, parts = [], [], []
        for index, (source, target) in enumerate(map(checked_pair, pairs)):
            totals.append(0.0)
            _check_length(index, "has a side of", max(source, target, key=len), MAX_PARAGRAPH)
            sources, targets = self._split(clean(source)), self._split(clean(target))
            if len(sources) != len(targets):
                sources, targets = [clean(source)], [clean(target)]
            for source, target in zip(sources, targets, strict=True):
                _check_length(
                    index, "has a sentence of", max(source, target, key=len), MAX_SENTENCE
                )
                text, _, before, after, _ = self.codec.mask(source)
                if text or source != target:  # else `translate` passes it through
                    edges = (before, after) if text else ("", "")
                    owners.append(index)
                    parts.append((_without(source, *edges), _without(target, *edges)))
        for index, gain in zip(owners, self._log_probabilities(parts), strict=True):
            totals[index] += gain
        return totals

    @torch.inference_mode()
    def _log_probabilities(self, pairs: list[Pair]) -> list[float]:
        encoded, totals = self.encode(pairs), torch.zeros(len(pairs), device=self.device)
        banned = torch.tensor(self.target.never_emitted, device=self.device)
        for rows in group_by_length(encoded.lengths, _HYPOTHESES_AT_ONCE):
            batch = encoded.batch(rows, self.device)
            state, memory = self.model.eval().encode(batch.source, batch.source_lengths)
            steps = decoder_input(batch.target, BOS).split(1, 1), batch.target.split(1, 1)
            for previous, token in zip(*steps, strict=True):
                logits, state = self.model.advance(previous, state, memory)
                gains = log_probabilities(logits, banned)[:, 0].gather(1, token)
                totals[rows] += gains.masked_fill(token == PAD, 0)[:, 0]
        return totals.tolist()

    @torch.inference_mode()
    def align(
        self, line: str, beam: int = DEFAULT_BEAM, length_penalty: float = DEFAULT_LENGTH_PENALTY
    ) -> Alignment:
        """Where the model looked for each token of its translation of the first sentence."""
        if not self.settings.attention:
            raise InputError("this model was trained without attention")
        check_search(1, beam, length_penalty)
        sentence = next((one for one in self._sentences(0, line) if one.text), Masked("", []))
        (source,) = self.source.encode([sentence.text])
        target = [*self._search([source], 1, beam, length_penalty)[0][0].tokens, EOS]
        pair = EncodedPairs(Sentences([source]), Sentences([target]))
        batch = pair.batch(np.arange(1), self.device)
        members: Any = [one for one in self.model.modules() if isinstance(one, BidirectionalModel)]
        weights = torch.cat([member.teacher_forced(batch)[1] for member in members], 1)
        copies = dict(sentence.copies)
        source_names, target_names = (
            [copies.get(name, name) for name in names]
            for names in (self.source.to_tokens(source), self.target.to_tokens(target))
        )
        return Alignment(source_names, target_names, weights[0].mean(0).cpu().numpy())

    def encode(self, pairs: list[Pair], training_seed: int | None = None) -> EncodedPairs:
        pairs = self.codec.mask_pairs(pairs, training_seed)
        return EncodedPairs(
            Sentences.encode([source for source, _ in pairs], self.source.encode),
            Sentences.encode([target for _, target in pairs], self.target.encode),
        )

    def _sentences(self, index: int, line: str) -> list[Masked]:
        if not isinstance(line, str):
            raise TypeError(f"line {index + 1} is no string but {line!r:.100}")
        _check_length(index, "has", line, MAX_PARAGRAPH)
        if not is_text(line):
            raise BadLine(index, "holds NUL or half a character: if it is UTF-16, give --encoding")
        sentences = self._split(clean(line))
        for sentence in sentences:
            _check_length(index, "has a sentence of", sentence, MAX_SENTENCE)
        return [self.codec.mask(sentence) for sentence in sentences]

    def _split(self, line: str) -> list[str]:
        return (self.split and split_sentences(line, self.settings.language)) or [line]

    def _search(
        self, sources: list[list[int]], count: int, beam: int, length_penalty: float
    ) -> list[list[Found]]:
        encoded = Sentences(sources)
        filled = np.flatnonzero(encoded.lengths > 1)
        results = [[Found([], 0.0, False)] for _ in sources]
        self.model.eval()
        for group in group_by_length(encoded.lengths[filled], max(1, _HYPOTHESES_AT_ONCE // beam)):
            rows = filled[group]
            source, lengths = encoded.padded(rows)
            source = source.to(self.device)
            limits = (self.settings.output_ratio * lengths + 10).long()
            with threads_for(self.model):
                found = search(
                    self.model,
                    source,
                    lengths,
                    limits.clamp_max(_MOST_OUTPUT_TOKENS),
                    self.target.never_emitted,
                    beam,
                    length_penalty,
                    count=count,
                    patience=self.settings.patience,
                    slots=self._slots(source),
                )
            for row, hypotheses in zip(rows, found, strict=True):
                results[row] = hypotheses
        return results

    def _slots(self, source: torch.Tensor) -> Slots | None:
        if not self.source.slots:
            return None
        counts = (source[..., None] == source.new_tensor(self.source.slots)).sum(1)
        return Slots(source.new_tensor(self.target.slots), counts)

    def _hypotheses(
        self, sentence: Masked, source: list[int], found: list[Found]
    ) -> list[Hypothesis]:
        # A vocabulary of words has met <unk> in training, and answers with it.
        unseen = (_UNSEEN,) if UNK in source and not self.source.lowercases else ()
        doubts = unseen + (_GUESSED,) * sentence.guessed
        by_text: dict[str, Hypothesis] = {}
        for tokens, score, cut in found:
            text = sentence.restore(self.target.decode(tokens))
            by_text.setdefault(text, Hypothesis(text, score, doubts + (_CUT,) * cut))
        return list(by_text.values())


def _without(text: str, before: str, after: str) -> str:
    return text.removeprefix(before).removesuffix(after)


def _check_length(index: int, what: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise BadLine(index, f"{what} {len(text):,} characters and the limit is {limit:,}")


def _best_combinations(sentences: Sequence[list[Hypothesis]], count: int) -> list[Hypothesis]:
    """The best lines that take one hypothesis from each sentence."""
    lines = sentences[0][:count]
    for hypotheses in sentences[1:]:
        # The pair of the i-th and the j-th best has i * j pairs that are at least as good.
        likely = [(a, b) for i, a in enumerate(lines, 1) for b in hypotheses[: count // i]]
        pairs = heapq.nlargest(count, likely, lambda pair: pair[0].score + pair[1].score)
        lines = [
            Hypothesis(
                join_sentences((start.text, end.text)),
                start.score + end.score,
                tuple(dict.fromkeys(start.caveats + end.caveats)),
            )
            for start, end in pairs
        ]
    return [line._replace(score=line.score / len(sentences)) for line in lines]
