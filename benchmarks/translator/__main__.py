"""The translator's figures, through its own commands.

    export SEQ2SEQ_DATA=DIR        # holds g2p/, inflection/, multi30k/, spelling/ and tatoeba/
    python -m benchmarks.translator all
    python -m benchmarks.translator quality multi30k --minutes 5 --out MODEL
    python -m benchmarks.translator speed MODEL --joeynmt PACKAGES

Each writes its records to benchmarks/results/, and the figures of docs/scores.md from them.
Options that `quality` does not know go on to `seq2seq train`. `speed` wants a model trained on
multi30k, and a folder with JoeyNMT (see joeynmt_speed.py).
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.translator.page import COPYING, write_page
from benchmarks.translator.quality import CORPORA, quality
from benchmarks.translator.runs import ROOT, machine
from benchmarks.translator.speed import speed

RESULTS = ROOT / "benchmarks" / "results"
MINUTES: dict[str, float | None] = {"multi30k": 5, "fra": 5, "dates": 0.25, "digits": 0.25}
MINUTES |= {"g2p-fre": 1.75, "g2p-dut": 1.75, "g2p-kor": 1.75}
MINUTES |= dict.fromkeys(COPYING)
"""What `all` runs. None stands for the default number of epochs."""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Measure the translator's quality or speed.")
    parser.add_argument("--results", type=Path, default=RESULTS)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("all", help="every task of docs/scores.md's targets").add_argument
    add("--only", nargs="+", choices=MINUTES, default=list(MINUTES))
    add = commands.add_parser("quality", help="train and score", allow_abbrev=False).add_argument
    add("corpus", choices=CORPORA)
    add("--minutes", type=float)
    add("--out", type=Path, required=True, help="a new folder for the model")
    add("--tuning", action="store_true", help="score the validation set, and write no record")
    add = commands.add_parser("speed", help=speed.__doc__).add_argument
    add("model", type=Path, help="a model trained on multi30k")
    add("--joeynmt", type=Path, required=True, help="the folder that JoeyNMT is installed in")
    add("--minutes", type=float, default=0.6, help="for each of our three training runs")
    add("--joeynmt-steps", type=int, default=60)
    return parser


def save(results: Path, name: str, record: dict[str, Any]) -> None:
    text = json.dumps({"machine": machine()} | record, indent=1, ensure_ascii=False)
    (results / f"translator-{name}.json").write_text(text + "\n", encoding="utf-8")
    if results == RESULTS:
        write_page(results, ROOT / "docs" / "scores.md")
    else:
        print(text)


def name_and_budget(corpus: str, minutes: float | None) -> tuple[str, list[Any]]:
    return (f"{corpus}-{minutes:g}min", ["--minutes", minutes]) if minutes else (corpus, [])


def main() -> None:
    arguments, options = parser().parse_known_args()
    if options and arguments.command != "quality":
        parser().error(f"unrecognized arguments: {' '.join(options)}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if arguments.command == "speed":
            save(arguments.results, "speed", speed(arguments, scratch))
        elif arguments.command == "all":
            for corpus in arguments.only:
                name, budget = name_and_budget(corpus, MINUTES[corpus])
                save(arguments.results, name, quality(corpus, scratch / name, scratch, budget))
        else:
            name, budget = name_and_budget(arguments.corpus, arguments.minutes)
            task = arguments.corpus, arguments.out, scratch, budget + options, arguments.tuning
            if arguments.tuning:
                print(json.dumps(quality(*task), indent=1, ensure_ascii=False))
            else:
                save(arguments.results, name, quality(*task))


if __name__ == "__main__":
    main()
