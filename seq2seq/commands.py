"""What each command does. Results go to standard output, and all else to standard error.

Each command imports what it needs, since torch alone takes a second or more.
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

from seq2seq.messages import InputError, note, require, show
from seq2seq.settings import Settings
from seq2seq.text import MAX_CHARACTERS, check_length
from seq2seq.text.corpus import Layout, Pair, clean, read_corpus, references_by_source
from seq2seq.text.lines import line_groups

_EXAMPLES_SHOWN = 3


def demo(arguments: Namespace) -> None:
    """Train the textbook's English-French model and translate four sentences."""
    from seq2seq import demo
    from seq2seq.translator import choose_device

    demo.demo(arguments.data, _layout(arguments), arguments.epochs, choose_device(arguments.device))


def train(arguments: Namespace) -> None:
    """Train a translator on a corpus of sentence pairs."""
    require("matplotlib", "sacrebleu", "safetensors", "sentencepiece")
    pairs = _read_pairs(_corpus_files(arguments), arguments)
    valid = _read_pairs(arguments.valid, arguments) if arguments.valid else None
    from seq2seq.folder import Folder
    from seq2seq.training import run

    options = {option.name: getattr(arguments, option.name) for option in fields(Settings)}
    request = run.Request(
        Folder(arguments.out),
        pairs,
        valid,
        arguments.preset,
        {name: value for name, value in options.items() if value is not None},
        arguments.epochs,
        arguments.minutes,
        arguments.resume,
        arguments.device,
        arguments.started,
    )
    run.train(request)


def translate(arguments: Namespace) -> None:
    """Translate a sentence a line, as the lines arrive."""
    from seq2seq.translator import Translator

    translator = Translator.load(arguments.folder, arguments.device)
    search = arguments.beam, arguments.length_penalty
    if picture := arguments.attention:
        require("matplotlib")
        from seq2seq.plots import check_picture_path, plot_attention

        check_picture_path(picture)
    for lines in _lines_to_translate(arguments.file, arguments.encoding):
        if picture and (first := next(filter(None, lines), None)):
            plot_attention(translator.align(first, *search), picture)
            picture = None
        for translation in translator.translate(lines, *search):
            show(translation)
        sys.stdout.flush()
    if picture:
        raise InputError(f"there was no sentence to draw in {picture}")


def evaluate(arguments: Namespace) -> None:
    """Score a model with sacreBLEU and chrF, against all references of each source."""
    require("sacrebleu")
    references = references_by_source(_read_pairs(_corpus_files(arguments), arguments))
    from seq2seq.scoring import Scorer
    from seq2seq.translator import Translator

    translator = Translator.load(arguments.folder, arguments.device)
    translations = translator.translate(references, arguments.beam, arguments.length_penalty)
    scorer = Scorer(list(references.values()), arguments.lowercase or translator.target.lowercases)
    bleu, chrf = scorer.bleu(translations), scorer.chrf(translations)
    if arguments.json:
        facts = {"sentences": len(translations), "beam": arguments.beam}
        show(json.dumps({"bleu": bleu, "chrf": chrf} | facts, indent=2))
    else:
        for name, result in (("BLEU", bleu), ("chrF", chrf)):
            show(f"{name} {result['score']:.2f}  {result['signature']}")


def inspect(arguments: Namespace) -> None:
    """Show what is read from a corpus, and what is skipped and why."""
    if arguments.pairs:
        for pair in _read_pairs(_corpus_files(arguments), arguments):
            show("\t".join(pair))
        return
    corpus = read_corpus(_corpus_files(arguments), _layout(arguments))
    show(corpus.summary())
    show(f"distinct sources: {len({source for source, _ in corpus.pairs}):,}")
    for side, name in enumerate(("source", "target")):
        lengths = [len(pair[side]) for pair in corpus.pairs]
        mean = sum(lengths) / len(lengths)
        show(f"{name} characters: mean {mean:.0f}, longest {max(lengths):,}")
    for source, target in corpus.pairs[:_EXAMPLES_SHOWN]:
        show(f"{source} => {target}")


def _layout(arguments: Namespace) -> Layout:
    return Layout(arguments.columns, arguments.header, arguments.delimiter, arguments.encoding)


def _corpus_files(arguments: Namespace) -> list[str]:
    return [file for file in (arguments.corpus, arguments.target_file) if file is not None]


def _read_pairs(files: list[str], arguments: Namespace) -> list[Pair]:
    corpus = read_corpus(files, _layout(arguments))
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        note(corpus.summary())
    return corpus.pairs


def _lines_to_translate(file: str | None, encoding: str) -> Iterator[list[str]]:
    """Groups of lines, up to one that is too long. On a terminal, each follows a prompt."""
    from_stdin = file is None or file == "-"
    name, count = "standard input" if from_stdin else str(file), 0
    stream: Any
    with nullcontext(sys.stdin.buffer) if from_stdin else open(name, "rb") as stream:
        prompt = "> " if stream.isatty() else ""
        print(prompt, end="", file=sys.stderr, flush=True)
        for group in line_groups(stream, name, encoding):
            lines = [clean(line) for line in group]
            too_long = (index for index, line in enumerate(lines) if len(line) > MAX_CHARACTERS)
            stop = next(too_long, len(lines))
            yield lines[:stop]
            if stop < len(lines):
                check_length(lines[stop], f"{name}, line {count + stop + 1}")
            count += len(lines)
            print(prompt if lines else prompt and "\n", end="", file=sys.stderr, flush=True)
