"""A short trial of both tokenisers, for text that may be phrases or names to transliterate."""

from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from seq2seq.machine import threads_for
from seq2seq.messages import note
from seq2seq.settings import Settings
from seq2seq.text import Pair, sample
from seq2seq.text.codec import Codec
from seq2seq.training import defaults
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.progress import rate_at
from seq2seq.training.step import Step
from seq2seq.translator import Translator

LEAST_PAIRS_SEEN, LEAST_MINUTES = 40_000, 0.5
"""In a shorter run, the trial would take more than about a tenth."""
_STEPS, _MOST_PAIRS, _HELD_OUT = 150, 2000, 100
_SMALL_MODEL: dict[str, Any] = {"embedding": 64, "hidden": 96, "batch_size": 16, "rate": 0.01}
_CLEARLY_LOWER = 0.7  # a close result goes to subwords, which train faster and have slots


def better_tokeniser(pairs: list[Pair], held_out: list[Pair]) -> str:
    pairs, held_out = sample(pairs, _MOST_PAIRS), sample(held_out, _HELD_OUT)
    subwords, characters = (_loss(name, pairs, held_out) for name in ("subwords", "characters"))
    note(f"a short trial's loss: {subwords:.2f} with subwords, {characters:.2f} with characters")
    return "characters" if characters < _CLEARLY_LOWER * subwords else "subwords"


def _loss(tokeniser: str, pairs: list[Pair], held_out: list[Pair]) -> float:
    """In nats for each character of the held-out targets, so that tokenisers compare."""
    settings = Settings(
        **defaults.for_text(pairs, {"tokeniser": tokeniser}) | _SMALL_MODEL, dropout=0
    )
    cpu, generator = torch.device("cpu"), np.random.default_rng(0)
    torch.manual_seed(0)
    translator = Translator(settings, Codec.learn(pairs, settings), cpu)
    model, data = translator.model, translator.encode(pairs)
    usual_tokens = settings.batch_size * float(data.targets.lengths.mean())
    step = Step(model, Optimiser(model, usual_tokens, settings.beta2))
    epochs = (data.shuffled(settings.batch_size, generator) for _ in range(_STEPS))
    with threads_for(model):
        for done, rows in enumerate(islice(chain.from_iterable(epochs), _STEPS)):
            step.optimiser.set_rate(rate_at((done + 0.5) / _STEPS, settings.rate, 0.1, decay=True))
            step(data.batch(rows, cpu))
    with torch.no_grad():
        loss = model.eval()(translator.encode(held_out).batch(np.arange(len(held_out)), cpu))
    return float(loss) / sum(len(target) for _, target in held_out)
