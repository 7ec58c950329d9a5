"""The translator's figures, through its own commands. Each record is JSON in benchmarks/results/.

    export SEQ2SEQ_DATA=DIR        # holds multi30k/ and tatoeba/
    python -m benchmarks.translator quality multi30k --minutes 5 --out MODEL
    python -m benchmarks.translator quality fra --minutes 30 --out OTHER_MODEL
    python -m benchmarks.translator speed MODEL --joeynmt PACKAGES

Options that `quality` does not know go on to `seq2seq train`. `speed` wants a model trained on
multi30k, and a folder with JoeyNMT (see benchmarks/joeynmt_speed.py).
"""

import argparse
import csv
import json
import os
import platform
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from seq2seq.text.corpus import Pair, hold_out, read_corpus, references_by_source
from seq2seq.translator import Translator

ROOT = Path(__file__).parents[1]
SAMPLES = 8
TEST_SOURCES = 1000


def data(*parts: str) -> Path:
    if "SEQ2SEQ_DATA" not in os.environ:
        sys.exit("set SEQ2SEQ_DATA to the folder that holds multi30k/ and tatoeba/")
    return Path(os.environ["SEQ2SEQ_DATA"], *parts)


def multi30k(part: str) -> list[Path]:
    return [data("multi30k", f"{part}.{language}") for language in ("de", "en")]


def run(module: str, *arguments: object, **environment: str) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, encoding="utf-8")


def write_pairs(path: Path, pairs: list[Pair]) -> Path:
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


def metrics(folder: Path) -> list[dict[str, float]]:
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


def tokens_per_second(folder: Path) -> float:
    rows = metrics(folder)
    seconds = sum(row["tokens"] / row["tokens_per_second"] for row in rows)
    return sum(row["tokens"] for row in rows) / seconds


def quality(arguments: argparse.Namespace, options: list[str], scratch: Path) -> dict[str, Any]:
    """Train within the minutes, then score sources that neither training nor validation saw."""
    train: list[Any]
    if arguments.corpus == "multi30k":
        train = [*multi30k("train"), "--valid", *multi30k("val")]
        test = multi30k("val" if arguments.tuning else "test_2016_flickr")
    else:
        pairs = read_corpus([data("tatoeba", f"{arguments.corpus}.txt")]).pairs
        kept, held = hold_out(pairs, TEST_SOURCES, seed=1)
        train = [write_pairs(scratch / "train.txt", kept)]
        test = [write_pairs(scratch / "test.txt", held)]
    model, start = arguments.out, time.perf_counter()
    run("seq2seq", "train", *train, "--out", model, "--minutes", arguments.minutes, *options)
    seconds = time.perf_counter() - start

    references = references_by_source(read_corpus(test).pairs)
    sources = random.Random(0).sample(list(references), SAMPLES)
    translations = Translator.load(model).translate(sources)
    return {
        "test": [path.name for path in test],
        "command_seconds": seconds,
        "lowercased": json.loads(run("seq2seq", "evaluate", model, *test, "--json", "--lowercase")),
        "cased": json.loads(run("seq2seq", "evaluate", model, *test, "--json")),
        "tokens_per_second": tokens_per_second(model),
        "settings": json.loads((model / "config.json").read_text())["settings"],
        "epochs": metrics(model),
        "samples": [
            {"source": source, "translation": translation, "references": references[source]}
            for source, translation in zip(sources, translations, strict=True)
        ],
    }


def speed(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Training tokens a second and seconds to translate the test set, of ours and JoeyNMT."""
    training: dict[str, float] = {}
    for name, backend, options in [
        ("fastgru", "auto", []),
        ("fastgru at JoeyNMT's sizes", "auto", ["--hidden", 512]),
        ("torch backend", "torch", []),
    ]:
        folder = scratch / f"model{len(training)}"
        command = ["train", *multi30k("train"), "--valid", *multi30k("val"), *options]
        budget = ["--minutes", arguments.minutes, "--device", "cpu"]
        run("seq2seq", *command, *budget, "--out", folder, FASTGRU_BACKEND=backend)
        training[name] = tokens_per_second(folder)

    translator = Translator.load(arguments.model, "cpu")
    lines = [source for source, _ in read_corpus(multi30k("test_2016_flickr")).pairs]
    start = time.perf_counter()
    translations = translator.translate(lines, beam=5)
    seconds = time.perf_counter() - start
    produced = sum(map(len, translator.target.encode(translations)))
    growth = produced / sum(map(len, translator.source.encode(lines)))

    task = [data("multi30k"), arguments.model.resolve(), scratch, arguments.joeynmt_steps, growth]
    report = run("benchmarks.joeynmt_speed", *task, PYTHONPATH=str(arguments.joeynmt))
    joeynmt = json.loads(report.splitlines()[-1])
    return {
        "training_tokens_per_second": training | {"joeynmt": joeynmt["tokens_per_second"]},
        "translation_seconds": {"fastgru": seconds, "joeynmt": joeynmt["seconds"]},
        "output_tokens": {"fastgru": produced, "joeynmt": joeynmt["output_tokens"]},
        "sentences": len(lines),
        "joeynmt": joeynmt["version"],
    }


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, cwd=ROOT)
    return {
        "cpu": model[1] if model else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
        "commit": commit.stdout.decode().strip(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the translator's quality or speed.")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("quality", help=quality.__doc__, allow_abbrev=False).add_argument
    add("corpus", choices=["multi30k", "fra", "cmn"])
    add("--minutes", type=float, required=True)
    add("--out", type=Path, required=True, help="a new folder for the model")
    add("--tuning", action="store_true", help="score multi30k's val, and write no record")
    add = commands.add_parser("speed", help=speed.__doc__).add_argument
    add("model", type=Path, help="a model trained on multi30k")
    add("--joeynmt", type=Path, required=True, help="the folder that JoeyNMT is installed in")
    add("--minutes", type=float, default=0.6, help="for each of our three training runs")
    add("--joeynmt-steps", type=int, default=60)
    arguments, options = parser.parse_known_args()
    if options and arguments.command == "speed":
        parser.error(f"unrecognized arguments: {' '.join(options)}")

    with tempfile.TemporaryDirectory() as scratch:
        if arguments.command == "speed":
            name, record = "speed", speed(arguments, Path(scratch))
        else:
            name = f"{arguments.corpus}-{arguments.minutes:g}min"
            record = quality(arguments, options, Path(scratch))
    text = json.dumps({"machine": machine()} | record, indent=1, ensure_ascii=False)
    print(text)
    if not getattr(arguments, "tuning", False):
        (arguments.results / f"translator-{name}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
