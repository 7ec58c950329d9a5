"""The `seq2seq` command line. Parsing imports no torch, so that help comes at once."""

import ctypes
import math
import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Sequence
from dataclasses import fields
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from seq2seq import commands
from seq2seq.messages import InputError, note
from seq2seq.settings import (
    DEFAULT_BEAM,
    DEFAULT_LENGTH_PENALTY,
    PRESETS,
    Settings,
    flag,
)
from seq2seq.text.tables import DELIMITERS


def main(argv: Sequence[str] | None = None) -> int:
    started = time.perf_counter()
    arguments = _parser().parse_args(argv)
    arguments.started = started
    _keep_freed_memory()
    _spin_briefly()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        arguments.command(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        note(f"seq2seq: error: {error}")
        return 1
    except MemoryError:
        note("seq2seq: error: out of memory")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _keep_freed_memory() -> None:
    """By default glibc hands each step's tensors back to the system, and faults them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)


def _spin_briefly() -> None:
    """Spinning for milliseconds, as OpenMP's idle threads do, halves the speed on a busy machine.

    This much still bridges the gap between two operators. The runtimes read it as torch loads.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1500")
        os.environ.setdefault("KMP_BLOCKTIME", "1")


def _parser() -> ArgumentParser:
    parser = ArgumentParser("seq2seq", description="Train and use a GRU translator.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., None], *groups: Callable[[Any], None]) -> ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(command=run)
        for add_group in groups:
            add_group(subparser)
        return subparser

    demo = command(commands.demo, _add_layout, _add_device)
    demo.add_argument("--data", type=Path, metavar="FILE", help="use the first 600 pairs of this")
    demo.add_argument("--epochs", type=_positive(int), default=300, help="default: 300")

    command(commands.train, _add_corpus, _add_run, _add_layout, _add_device, _add_settings)

    translate = command(commands.translate, _add_model, _add_layout, _add_device)
    translate.add_argument("file", nargs="?", metavar="FILE", help="default: standard input")
    translate.add_argument(
        "--attention", type=Path, metavar="PICTURE", help="draw the first sentence's heat map"
    )
    translate.add_argument(
        "--n-best", type=_positive(int), metavar="K", help="K hypotheses a line, as JSON Lines"
    )

    evaluate = command(commands.evaluate, _add_model, _add_corpus, _add_layout, _add_device)
    evaluate.add_argument("--lowercase", action="store_true", help="ignore case when scoring")
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")

    inspect = command(commands.inspect, _add_corpus, _add_layout)
    inspect.add_argument(
        "--pairs",
        action="store_true",
        help="print only the pairs, as read. Not meant for a spreadsheet, which would run text "
        "that begins with = as a formula",
    )
    return parser


def _positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def _sides(text: str) -> tuple[str, ...]:
    return tuple(side.strip() for side in text.split(","))


def _add_corpus(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", metavar="CORPUS", help="a table of pairs, or source sentences")
    add("target_file", nargs="?", metavar="TARGET_FILE", help="their translations, line by line")


def _add_layout(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the input")
    add = group.add_argument
    add(
        "--columns",
        type=_sides,
        metavar="S,T",
        help="source and target, by number, name or language; 1+3,2 joins columns. A model "
        "remembers them (default: as the model or the header says, else 1,2)",
    )
    add("--header", action=BooleanOptionalAction, help="whether the first row names the columns")
    add("--delimiter", choices=DELIMITERS, help="default: tab, or what a .csv file uses")
    add("--quotes", action=BooleanOptionalAction, help="whether cells are quoted as in CSV")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    add("--encoding", default="utf-8", help="of the input (default: utf-8)")


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a model folder")
    add("--beam", type=_positive(int), default=DEFAULT_BEAM, help="1 is greedy (%(default)s)")
    add(
        "--length-penalty",
        type=float,
        default=DEFAULT_LENGTH_PENALTY,
        help="higher favours longer output (%(default)s)",
    )
    add("--split", action=BooleanOptionalAction, help="by sentences (default: as the model says)")


def _add_run(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the model folder to write")
    add("--preset", choices=PRESETS, default="default", help="textbook: the book's model")
    add("--epochs", type=_positive(int), help="default: by the corpus, unless --minutes is set")
    add("--minutes", type=_positive(float), help="a bound on the whole command")
    add("--resume", action="store_true", help="go on from the folder's checkpoint")
    add("--from", dest="parent", metavar="MODEL", help="go on from this model, on the new pairs")
    add("--valid", nargs="+", metavar="FILE", help="a corpus to validate on (default: a split)")


def _add_settings(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "Unless given, these follow the corpus.")
    for option in fields(Settings):
        kind: dict[str, Any] = {
            "type": option.type,
            "metavar": "CODE" if option.type is str else "N",
        }
        if option.type is bool:
            kind = {"action": BooleanOptionalAction}
        elif "choices" in option.metadata:
            kind = {"choices": option.metadata["choices"]}
        group.add_argument(flag(option.name), help=option.metadata["help"], **kind)
