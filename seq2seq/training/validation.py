"""Loss and greedy BLEU on the pairs that training does not see."""

import time

import torch

from seq2seq.batches import group_by_length
from seq2seq.scoring import Scorer
from seq2seq.text.corpus import Pair, references_by_source
from seq2seq.translator import Translator

_PAIRS_AT_ONCE = 128
_PASSES_A_VALIDATION = 3  # the loss is one, and the search of a young model runs long


def validate(translator: Translator, pairs: list[Pair]) -> tuple[float, float]:
    """Nats a token without label smoothing, and BLEU."""
    references = references_by_source(pairs)
    scorer = Scorer(list(references.values()), translator.target.lowercases)
    return _loss(translator, pairs), scorer.bleu(translator.translate(references, beam=1))["score"]


def seconds_to_validate(translator: Translator, pairs: list[Pair]) -> float:
    """Judged from the loss of a sample, for planning until a real validation has been timed."""
    sample = pairs[:: max(1, len(pairs) // _PAIRS_AT_ONCE)][:_PAIRS_AT_ONCE]
    _loss(translator, sample)  # first calls load and compile
    start = time.perf_counter()
    _loss(translator, sample)
    return (time.perf_counter() - start) * _PASSES_A_VALIDATION * len(pairs) / len(sample)


@torch.no_grad()
def _loss(translator: Translator, pairs: list[Pair]) -> float:
    encoded, model = translator.encode(pairs), translator.model.eval()
    groups = group_by_length(encoded.lengths, _PAIRS_AT_ONCE)
    total = sum(model(encoded.batch(rows, translator.device)) for rows in groups)
    return float(total) / int(encoded.targets.lengths.sum())
