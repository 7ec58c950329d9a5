"""A model's scores on some pairs, beside those of two baselines that need no model."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from seq2seq.scoring import Scorer
from seq2seq.settings import Settings
from seq2seq.text import Pair
from seq2seq.text.codec import Codec
from seq2seq.text.corpus import references_by_source
from seq2seq.text.symbols import split_words

BASELINES = {"unchanged": "the unchanged source", "lookup": "a lookup of each word"}


class Evaluation:
    """Scores the translations of `sources`, which are the distinct sources of the pairs."""

    def __init__(
        self, pairs: list[Pair], settings: Settings, codec: Codec, lowercase: bool = False
    ) -> None:
        self._codec = codec
        pairs = [(source, self._as_output(target)) for source, target in pairs]
        by_source = references_by_source(pairs)
        self.sources = list(by_source)
        unit = "tokens" if settings.target_tokeniser == "tokens" else "characters"
        short = median(len(target.split()) for _, target in pairs) < 4
        self.of_words = unit == "tokens" or (settings.target_tokeniser == "characters" and short)
        self.rows = [source for source, _ in pairs] if self.of_words else self.sources
        # A list of words gives alternatives in separate rows. In running text, where rows repeat,
        # each row has one right answer.
        if self.of_words and len(set(pairs)) < len(pairs):
            references = [[target] for _, target in pairs]
        else:
            references = [by_source[source] for source in self.rows]
        self.scorer = Scorer(references, lowercase or codec.target.lowercases, unit)

    def scores(self, translations: list[str], metrics: Sequence[str]) -> dict[str, Any]:
        """The results of the `Scorer` methods that `metrics` names."""
        by_source = dict(zip(self.sources, translations, strict=True))
        texts = [by_source[source] for source in self.rows]
        return {metric: getattr(self.scorer, metric)(texts) for metric in metrics}

    def baselines(self, metrics: Sequence[str]) -> dict[str, dict[str, float]]:
        outputs = {"unchanged": self.sources}
        if conventions := self._codec.conventions:
            outputs["lookup"] = list(map(conventions.look_up, self.sources))
        return {
            name: {
                metric: result["score"]
                for metric, result in self.scores([*map(self._as_output, texts)], metrics).items()
            }
            for name, texts in outputs.items()
        }

    def defeat(self, model: dict[str, float], baselines: dict[str, dict[str, float]]) -> str:
        """A sentence that names the baselines that beat the model, if any do."""

        def rank(scores: dict[str, float]) -> tuple[float, float]:
            return scores["exact_match"] * self.of_words, -scores["edit_rate"]

        better = [BASELINES[name] for name in baselines if rank(baselines[name]) > rank(model)]
        return f"the model does worse than {' and than '.join(better)}" if better else ""

    def _as_output(self, text: str) -> str:
        """A lowercased model also sets punctuation apart."""
        return " ".join(split_words(text)) if self._codec.target.lowercases else text
