"""Writes the figures of docs/scores.md from the records."""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.pages import fill, table

SENTENCES = {
    "multi30k-5min": "Multi30k, German to English",
    "multi30k-30min": "Multi30k, German to English",
    "fra-5min": "Tatoeba, English to French",
    "cmn-4min": "Tatoeba, English to Chinese",
}
WORDS = {
    "g2p-fre": "French spelling to sound",
    "g2p-dut": "Dutch spelling to sound",
    "g2p-kor": "Korean spelling to sound",
    "dates": "dates to ISO form",
    "digits": "digits to words",
}
COPYING = {
    f"{language}-{size}": f"{language.title()} inflection, from {rows} rows"
    for size, rows in (("low", "100"), ("medium", "1,000"))
    for language in ("german", "spanish", "turkish")
} | {"spelling": "historical German spelling, by row"}


def write_page(results: Path, page: Path) -> None:
    records = {
        path.stem.removeprefix("translator-"): json.loads(path.read_text(encoding="utf-8"))
        for path in results.glob("translator-*.json")
    }
    sections = {"sentences": _sentences(records), "words": _words(records)}
    sections["copying"] = _copying(records)
    if "paragraph_bleu" in records.get("fra-5min", {}):
        sections |= _french(records["fra-5min"])
    if "speed" in records:
        sections["joeynmt"] = _speed(records["speed"])
    fill(page, sections)


def _sentences(records: dict[str, Any]) -> str:
    rows = [
        [
            title,
            f"{record['command_seconds'] / 60:.0f}",
            *(f"{record['lowercased'][name]['score']:.1f}" for name in ("bleu", "chrf")),
            f"{record['tokens_per_second']:,.0f}",
            record["machine"]["commit"],
        ]
        for key, title in SENTENCES.items()
        if (record := records.get(key))
    ]
    return table(["corpus", "minutes", "BLEU", "chrF", "training tokens a second", "commit"], rows)


def _words(records: dict[str, Any]) -> str:
    records = {key.rpartition("-")[0]: record for key, record in records.items()}
    wrong = {
        key: 100 - records[key]["cased"]["exact_match"]["score"] for key in WORDS if key in records
    }
    rows = [
        [
            WORDS[key],
            f"{records[key]['command_seconds']:.0f}",
            f"{share:.1f}%",
            records[key]["machine"]["commit"],
        ]
        for key, share in wrong.items()
    ]
    if len(sounds := [share for key, share in wrong.items() if key.startswith("g2p")]) == 3:
        rows.insert(3, ["the mean of the three", "", f"{mean(sounds):.1f}%", ""])
    return table(["task", "seconds", "wrong", "commit"], rows)


def _copying(records: dict[str, Any]) -> str:
    rows = [
        [title, f"{record['cased']['exact_match']['score']:.1f}%"]
        for key, title in COPYING.items()
        if (record := records.get(key))
    ]
    return table(["task", "right"], rows)


def _french(record: dict[str, Any]) -> dict[str, str]:
    bleu = record["paragraph_bleu"]
    samples = [[sample["source"], sample["translation"]] for sample in record["samples"][:4]]
    return {
        "paragraphs": table(["five sentences on", "BLEU"], ([k, f"{bleu[k]:.1f}"] for k in bleu)),
        "samples": table(["source", "translation"], samples),
    }


def _speed(record: dict[str, Any]) -> str:
    ours, theirs = (f"{seconds:.1f} s" for seconds in record["translation_seconds"].values())
    speeds = [f"{speed:,.0f}" for speed in record["training_tokens_per_second"].values()]
    header = ["fastgru", "with `--hidden 512`", "`FASTGRU_BACKEND=torch`", "JoeyNMT"]
    return table(
        [f"at commit {record['machine']['commit']}", *header],
        [
            ["training, target tokens a second", *speeds],
            ["translating 1,000 sentences at beam 5, loading aside", ours, "", "", theirs],
        ],
    )
