"""A model with its tokenisers: lines in, lines out."""

import heapq
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from seq2seq.text import (
    BOS,
    EOS,
    MAX_PARAGRAPH,
    MAX_SENTENCE,
    OFFER_SLOTS,
    PAD,
    SLOTS,
    UNK,
    Pair,
    clean,
    is_text,
)
from seq2seq.text.checks import LOSSES
from seq2seq.text.codec import Codec
from seq2seq.text.corpus import Pairs, as_corpus, checked_pair
from seq2seq.text.masks import Masked
from seq2seq.text.sentences import join_sentences, split_sentences
from seq2seq.text.stems import with_made_up_stems

_HYPOTHESES_AT_ONCE = 640
_MOST_OUTPUT_TOKENS = 8000
_CUT = "reached the limit on its output's length, and was cut"
_UNSEEN = "has symbols that training never saw, so its translation may be wrong"


class Hypothesis(NamedTuple):
    text: str
    score: float
    """Log-probability over length to the power of the penalty; the mean over a line's sentences."""
    caveats: tuple[str, ...] = ()


class _Sentence(NamedTuple):
    source: str
    masked: Masked
    line_end: str = ""
    """The line feed after it, in a text of several lines."""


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
        require("langcodes", "rapidfuzz", "regex", "safetensors", "sentencepiece", "sentencex")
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
        _warn(range(1, len(best) + 1), best)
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
        found = self._hypotheses(sentences, count, beam, length_penalty)
        # Where the best has lost something, the rest of the beam may hold one that has not.
        # Formats 1 and 2 keep their translations, and only get the note.
        failed = [index for index, own in enumerate(found) if not _is_whole(own[0])]
        if failed and beam > 1 and self.codec.conventions:
            again = [sentences[index] for index in failed]
            wider = self._hypotheses(again, max(count, beam), beam, length_penalty)
            for index, own in zip(failed, wider, strict=True):
                found[index] = list(filter(_is_whole, own)) or found[index]
        each = iter(found)
        return [_best_combinations(list(islice(each, len(line))), count) for line in parts]

    def evaluate(
        self,
        pairs: Pairs,
        beam: int = DEFAULT_BEAM,
        length_penalty: float = DEFAULT_LENGTH_PENALTY,
        lowercase: bool = False,
    ) -> dict[str, Any]:
        """BLEU, chrF, exact match and edit rate, and those of two baselines."""
        require("rapidfuzz", "sacrebleu")
        from seq2seq.evaluation import Evaluation

        corpus = as_corpus(pairs, MAX_PARAGRAPH, self.columns)
        if corpus.skipped:
            warnings.warn(corpus.summary(), stacklevel=2)
        long = {s for s in corpus.lines if max(map(len, self._split(s))) > MAX_SENTENCE}
        if long:
            skipped = f"skipped {len(long):,}, with a sentence of over {MAX_SENTENCE:,} characters"
            if len(long) == len(corpus.lines):
                raise InputError(f"no source is left to score: {skipped}")
            warnings.warn(skipped, stacklevel=2)
        kept = [pair for pair in corpus.pairs if pair[0] not in long]
        evaluation = Evaluation(kept, self.settings, self.codec, lowercase)
        best = [found[0] for found in self.n_best(evaluation.sources, 1, beam, length_penalty)]
        _warn([corpus.lines[source] for source in evaluation.sources], best)
        metrics = ["bleu"] * (not evaluation.of_words) + ["chrf", "exact_match", "edit_rate"]
        scores = evaluation.scores([one.text for one in best], metrics)
        baselines = evaluation.baselines(metrics)
        if defeat := evaluation.defeat({m: scores[m]["score"] for m in metrics}, baselines):
            warnings.warn(defeat, stacklevel=2)
        return scores | {"baselines": baselines, "sentences": len(evaluation.rows), "beam": beam}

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
        masks = (sentence.masked for sentence in self._sentences(0, line))
        sentence = next((one for one in masks if one.text), Masked("", []))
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
        if training_seed is not None and self.settings.made_up:
            pairs = with_made_up_stems(pairs, self.settings.made_up, training_seed)
        pairs = self.codec.mask_pairs(pairs, training_seed)
        return EncodedPairs(
            Sentences.encode([source for source, _ in pairs], self.source.encode),
            Sentences.encode([target for _, target in pairs], self.target.encode),
        )

    def _sentences(self, index: int, line: str) -> list[_Sentence]:
        if not isinstance(line, str):
            raise TypeError(f"line {index + 1} is no string but {line!r:.100}")
        _check_length(index, "has", line, MAX_PARAGRAPH)
        if not is_text(line):
            raise BadLine(index, "holds NUL or half a character: if it is UTF-16, give --encoding")
        sentences = []
        for part in line.strip().split("\n"):
            for source in self._split(clean(part)):
                _check_length(index, "has a sentence of", source, MAX_SENTENCE)
                sentences.append(_Sentence(source, self.codec.mask(source)))
            sentences[-1] = sentences[-1]._replace(line_end="\n")
        return [*sentences[:-1], sentences[-1]._replace(line_end="")]

    def _split(self, line: str) -> list[str]:
        full_stops = self.codec.conventions.full_stops if self.codec.conventions else {}
        return (self.split and split_sentences(line, self.settings.language, full_stops)) or [line]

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
                    (PAD, BOS) if self.settings.pointer else self.target.never_emitted,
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
        if self.settings.pointer:  # it may copy the characters that it does not know
            return Slots(source.new_tensor([UNK]), (source == UNK).sum(1, keepdim=True), False)
        if not self.source.slots:
            return None
        counts = (source[..., None] == source.new_tensor(self.source.slots)).sum(1)
        required = [slot not in OFFER_SLOTS for slot in SLOTS[: len(self.source.slots)]]
        return Slots(
            source.new_tensor(self.target.slots), counts, source.new_tensor(required).bool()
        )

    def _hypotheses(
        self, sentences: list[_Sentence], count: int, beam: int, length_penalty: float
    ) -> list[list[Hypothesis]]:
        # Different subwords can spell the same text, so look for more than are wanted.
        wanted = 1 if count == 1 else min(2 * count, MAX_BEAM)
        encoded = self.source.encode([sentence.masked.text for sentence in sentences])
        found = self._search(encoded, wanted, max(beam, wanted), length_penalty)
        return list(map(self._decoded, sentences, encoded, found))

    def _decoded(
        self, sentence: _Sentence, source: list[int], found: list[Found]
    ) -> list[Hypothesis]:
        # A vocabulary of words has met <unk> in training, and answers with it.
        unseen = (_UNSEEN,) if UNK in source and not self.source.lowercases else ()
        by_text: dict[str, Hypothesis] = {}
        for tokens, score, cut in found:
            text, notes = self.codec.decode(sentence.source, sentence.masked, tokens)
            caveats = unseen + notes + (_CUT,) * cut
            by_text.setdefault(text, Hypothesis(text + sentence.line_end, score, caveats))
        return list(by_text.values())


def _is_whole(hypothesis: Hypothesis) -> bool:
    return LOSSES.isdisjoint(hypothesis.caveats)


def _warn(numbers: Iterable[int], hypotheses: list[Hypothesis]) -> None:
    """One warning for each kind of caveat, with the first line that has it."""
    lines = defaultdict(list)
    for number, hypothesis in zip(numbers, hypotheses, strict=True):
        for caveat in hypothesis.caveats:
            lines[caveat].append(number)
    for caveat, (first, *rest) in lines.items():
        others = f" (so did {len(rest):,} more)" if rest else ""
        warnings.warn(f"line {first} {caveat}{others}", stacklevel=3)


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
