"""sacreBLEU and chrF of a translator, against every reference of each source sentence."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

_HAN = re.compile(r"[\u3400-\u9fff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana: scripts without spaces between words.
_OTHER_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


def _bleu_tokeniser(references: Sequence[list[str]]) -> str:
    text = "".join(sentences[0] for sentences in references)
    if len(_OTHER_UNSPACED.findall(text)) > len(text) / 5:
        return "char"
    return "zh" if len(_HAN.findall(text)) > len(text) / 5 else "13a"


class Scorer:
    """Scores translations of the sources whose references it is given, in their order."""

    def __init__(self, references: Sequence[list[str]], lowercase: bool) -> None:
        self._streams: Any = list(zip_longest(*references))
        self._lowercase = lowercase
        self._bleu = BLEU(lowercase, force=True, tokenize=_bleu_tokeniser(references))

    def bleu(self, translations: list[str]) -> dict[str, Any]:
        return self._score(self._bleu, translations)

    def chrf(self, translations: list[str]) -> dict[str, Any]:
        return self._score(CHRF(lowercase=self._lowercase), translations)

    def _score(self, metric: BLEU | CHRF, translations: list[str]) -> dict[str, Any]:
        score = metric.corpus_score(translations, self._streams).score
        return {"score": score, "signature": str(metric.get_signature())}
