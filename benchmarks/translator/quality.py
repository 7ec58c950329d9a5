"""Trains on a corpus with no options but the files and the time, and scores unseen sources."""

import json
import random
import time
from pathlib import Path
from typing import Any

from benchmarks.translator import tasks
from benchmarks.translator.runs import data, metrics, multi30k, run, tokens_per_second, write_pairs
from seq2seq import Translator, read_corpus
from seq2seq.scoring import Scorer
from seq2seq.text import Pair
from seq2seq.text.corpus import hold_out, references_by_source

GENERATED = {"dates": tasks.dates, "digits": tasks.numbers}
INFLECTION = [
    f"{language}-{size}"
    for size in ("low", "medium")
    for language in ("german", "spanish", "turkish")
]
CORPORA = ["multi30k", "fra", "cmn", "g2p-fre", "g2p-dut", "g2p-kor", *GENERATED, *INFLECTION]
CORPORA += ["spelling"]
SAMPLES, TEST_SOURCES, GENERATED_PAIRS, SENTENCES_A_LINE = 8, 1000, 3000, 5


def files(corpus: str, tuning: bool, scratch: Path) -> tuple[list[Any], list[Path]]:
    """The arguments of `train`, and the files to score on."""
    if corpus == "multi30k":
        test = multi30k("val" if tuning else "test_2016_flickr")
        return [*multi30k("train"), "--valid", *multi30k("val")], test
    if corpus.startswith("g2p-"):
        train, dev, held = (data("g2p", f"{corpus[4:]}_{p}.tsv") for p in ("train", "dev", "test"))
        return [train, "--valid", dev], [dev if tuning else held]
    if corpus in INFLECTION:
        language, size = corpus.split("-")
        train, dev = (data("inflection", f"{language}-{p}.tsv") for p in (f"train-{size}", "dev"))
        return [train, "--columns", "1+3,2"], [dev]
    if corpus == "spelling":
        return [data("spelling", "ridges-train.tsv")], [data("spelling", "ridges-dev.tsv")]
    if corpus in GENERATED:
        pairs = GENERATED[corpus](GENERATED_PAIRS + TEST_SOURCES)
        parts = pairs[:GENERATED_PAIRS], pairs[GENERATED_PAIRS:]
    else:
        parts = hold_out(read_corpus([data("tatoeba", f"{corpus}.txt")]).pairs, TEST_SOURCES, 1)
    return [write_pairs(scratch / "train.txt", parts[0])], [
        write_pairs(scratch / "test.txt", parts[1])
    ]


def quality(
    corpus: str, model: Path, scratch: Path, options: list[Any], tuning: bool = False
) -> dict[str, Any]:
    train, test = files(corpus, tuning, scratch)
    start = time.perf_counter()
    run("seq2seq", "train", *train, "--out", model, *options)
    seconds = time.perf_counter() - start

    translator = Translator.load(model)
    pairs = read_corpus(test, remembered=translator.columns).pairs
    references = references_by_source(pairs)
    sources = random.Random(0).sample(list(references), SAMPLES)
    start = time.perf_counter()
    translator.translate(references)
    return {
        "options": list(map(str, options)),
        "test": [path.name for path in test],
        "command_seconds": seconds,
        "translation_seconds": time.perf_counter() - start,
        "lowercased": translator.evaluate(pairs, lowercase=True),
        "cased": translator.evaluate(pairs),
        **(paragraphs(translator, pairs) if corpus == "fra" else {}),
        "tokens_per_second": tokens_per_second(model),
        "settings": json.loads((model / "config.json").read_text())["settings"],
        "epochs": metrics(model),
        "samples": [
            {"source": source, "translation": translation, "references": references[source]}
            for source, translation in zip(sources, translator.translate(sources), strict=True)
        ],
    }


def paragraphs(translator: Translator, pairs: list[Pair]) -> dict[str, Any]:
    """BLEU with several sentences to a line."""

    def joined(texts: list[str]) -> list[str]:
        starts = range(0, len(texts), SENTENCES_A_LINE)
        return [" ".join(texts[start : start + SENTENCES_A_LINE]) for start in starts]

    shuffled = random.Random(0).sample(list(dict(pairs).items()), TEST_SOURCES)
    sources, targets = map(list, zip(*shuffled, strict=True))
    scorer = Scorer([[line] for line in joined(targets)], lowercase=True)
    return {
        "paragraph_bleu": {
            "one line": scorer.bleu(translator.translate(joined(sources)))["score"],
            "five lines": scorer.bleu(joined(translator.translate(sources)))["score"],
        },
    }
