"""Loss and greedy BLEU on the pairs that training does not see."""

import time

import torch

from seq2seq.batches import group_by_length
from seq2seq.scoring import Scorer
from seq2seq.text.corpus import Pair, references_by_source
from seq2seq.translator import Translator

_TIMED_PAIRS = 64


@torch.no_grad()
def validate(translator: Translator, pairs: list[Pair]) -> tuple[float, float]:
    """Nats a token without label smoothing, and BLEU."""
    references = references_by_source(pairs)
    scorer = Scorer(list(references.values()), translator.target.lowercases)
    bleu = scorer.bleu(translator.translate(references, beam=1))["score"]
    encoded = translator.encode(pairs)
    loss = sum(
        translator.model(encoded.batch(rows, translator.device))
        for rows in group_by_length(encoded.lengths, 128)
    )
    return float(loss) / int(encoded.targets.lengths.sum()), bleu


def seconds_to_validate(translator: Translator, pairs: list[Pair]) -> float:
    """Judged from a sample. It errs on the long side: an untrained model seldom stops early."""
    sample = pairs[:: max(1, len(pairs) // _TIMED_PAIRS)]
    validate(translator, sample[:1])  # first calls load and compile
    start = time.perf_counter()
    validate(translator, sample)
    return (time.perf_counter() - start) * len(pairs) / len(sample)
