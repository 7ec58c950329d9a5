"""Loss and greedy scores on the pairs that training does not see."""

import math
import time

import numpy as np
import torch

from seq2seq.batches import group_by_length
from seq2seq.evaluation import BASELINES, Evaluation
from seq2seq.text import Pair
from seq2seq.translator import Translator

_COMPARED = ("exact_match", "edit_rate")
_PAIRS_AT_ONCE = 128
_LEAST_TO_JUDGE = 20  # an early epoch can get fewer sources all right by luck
_PASSES_A_VALIDATION = 3  # the loss is one, and the search of a young model runs long


class Validation:
    def __init__(self, translator: Translator, pairs: list[Pair]) -> None:
        self.translator, self.pairs = translator, pairs
        self.encoded = translator.encode(pairs)
        self.groups = group_by_length(self.encoded.lengths, _PAIRS_AT_ONCE)
        self.evaluation = Evaluation(pairs, translator.settings, translator.codec)

    def __call__(self) -> tuple[dict[str, float], float]:
        """The columns of metrics.csv, and the standard error of the edit rate."""
        loss = sum(map(self._loss, self.groups)) / int(self.encoded.targets.lengths.sum())
        if not math.isfinite(loss):
            raise FloatingPointError(f"the validation loss became {loss}: try a lower --rate")
        found = self.translator.n_best(self.evaluation.sources, 1, beam=1)
        scores = self.evaluation.scores([best.text for (best,) in found], ("bleu", *_COMPARED))
        columns = {f"valid_{metric}": result["score"] for metric, result in scores.items()}
        error = scores["edit_rate"]["standard_error"] if len(found) >= _LEAST_TO_JUDGE else math.inf
        return {"valid_loss": loss} | columns, error

    def compare(self, row: dict[str, float]) -> str:
        """The scores in a row of metrics.csv beside those of the baselines, and any defeat."""
        model = {metric: row[f"valid_{metric}"] for metric in _COMPARED}
        baselines = self.evaluation.baselines(_COMPARED)
        named = {"the model": model} | {BASELINES[name]: own for name, own in baselines.items()}
        lines = [
            "  {}: exact match {exact_match:.1f}%, edit rate {edit_rate:.1f}%".format(name, **own)
            for name, own in named.items()
        ]
        defeat = self.evaluation.defeat(model, baselines)
        return "\n".join(["on the validation pairs", *lines, *[defeat] * bool(defeat)])

    def estimate_seconds(self) -> float:
        """Judged from the loss of one batch, for planning until a real validation is timed."""
        rows = self.groups[len(self.groups) // 2]
        self._loss(rows)  # first calls load and compile
        start = time.perf_counter()
        self._loss(rows)
        return (time.perf_counter() - start) * _PASSES_A_VALIDATION * len(self.groups)

    @torch.no_grad()
    def _loss(self, rows: np.ndarray) -> float:
        """In nats, without label smoothing."""
        batch = self.encoded.batch(rows, self.translator.device)
        return float(self.translator.model.eval()(batch))
