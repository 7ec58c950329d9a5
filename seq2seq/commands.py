"""What each command does. Results go to standard output, and all else to standard error.

Each command imports what it needs, since torch alone takes a second or more.
"""

import json
import os
import sys
import warnings
from argparse import Namespace
from dataclasses import fields
from typing import TYPE_CHECKING

from seq2seq.messages import InputError, note, require, show
from seq2seq.settings import PRESETS, Settings, check_search
from seq2seq.sources import source_lines
from seq2seq.text import MAX_PARAGRAPH, MAX_SENTENCE
from seq2seq.text.corpus import Corpus, read_corpus
from seq2seq.text.tables import Layout

if TYPE_CHECKING:
    from seq2seq.translator import Hypothesis, Translator

_SCORES = {"bleu": "BLEU", "chrf": "chrF", "exact_match": "exact match", "edit_rate": "edit rate"}


def demo(arguments: Namespace) -> None:
    """Train the textbook's English-French model and translate four sentences."""
    from seq2seq.machine import choose_device
    from seq2seq.textbook.demo import demo

    demo(arguments.data, _layout(arguments), arguments.epochs, choose_device(arguments.device))


def train(arguments: Namespace) -> None:
    """Train a translator on a corpus of pairs."""
    columns = None
    if arguments.resume or arguments.parent:
        from seq2seq.folder import remembered_columns

        columns = remembered_columns(arguments.out if arguments.resume else None, arguments.parent)
    corpus = _read(_corpus_files(arguments), arguments, columns, show_first=True)
    valid = _read(arguments.valid, arguments, columns).pairs if arguments.valid else None
    from seq2seq.folder import Folder
    from seq2seq.training.run import carry_out
    from seq2seq.training.start import Request

    options = {option.name: getattr(arguments, option.name) for option in fields(Settings)}
    given = {name: value for name, value in options.items() if value is not None}
    request = Request(
        Folder(arguments.out),
        corpus.pairs,
        valid=valid,
        columns=corpus.columns,
        language=corpus.language,
        options=PRESETS[arguments.preset] | given,
        epochs=arguments.epochs,
        minutes=arguments.minutes,
        resume=arguments.resume,
        parent=None if arguments.parent is None else Folder(arguments.parent),
        device=arguments.device,
        started=arguments.started,
    )
    carry_out(request)


def translate(arguments: Namespace) -> None:
    """Translate each line, as the lines arrive."""
    count, search = arguments.n_best or 1, (arguments.beam, arguments.length_penalty)
    check_search(count, *search)
    translator = _load(arguments)
    from seq2seq.translator import BadLine

    if picture := arguments.attention:
        require("matplotlib")
        from seq2seq.plots import check_picture_path, plot_attention

        check_picture_path(picture)
    file = None if arguments.file == "-" else arguments.file
    name, done = file or "standard input", 0
    for lines in source_lines(file, name, _layout(arguments), translator.columns):
        # A cell may hold line breaks, and its row still gets one line of output.
        bad, lines = None, [line.replace("\n", " ") for line in lines]
        try:
            results = translator.n_best(lines, count, *search)
        except BadLine as error:  # answer up to it
            bad, lines = error, lines[: error.index]
            results = translator.n_best(lines, count, *search)
        if picture and (first := next(filter(str.strip, lines), None)):
            plot_attention(translator.align(first, *search), picture)
            picture = None
        for line, hypotheses in zip(lines, results, strict=True):
            done += 1
            show(_as_json(line, hypotheses) if arguments.n_best else hypotheses[0].text)
            for caveat in hypotheses[0].caveats:
                note(f"{name}, line {done} {caveat}")
        sys.stdout.flush()
        if bad:
            raise InputError(f"{name}, line {done + 1} {bad.fault}")
    if picture:
        raise InputError(f"there was no sentence to draw in {picture}")


def evaluate(arguments: Namespace) -> None:
    """Score a model by BLEU, chrF, exact match and edit rate, against all references."""
    search = arguments.beam, arguments.length_penalty
    check_search(1, *search)
    translator = _load(arguments)
    pairs = _read(_corpus_files(arguments), arguments, translator.columns, MAX_PARAGRAPH)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(str(message))
        scores = translator.evaluate(pairs, *search, arguments.lowercase)
    if arguments.json:
        show(json.dumps(scores, indent=2))
    else:
        for key, name in _SCORES.items():
            if score := scores.get(key):
                others = ", ".join(f"{n} {own[key]:.2f}" for n, own in scores["baselines"].items())
                show(f"{name} {score['score']:.2f}  {score['signature']}  ({others})")


def inspect(arguments: Namespace) -> None:
    """Show what is read from a corpus, and what is skipped and why."""
    if arguments.pairs:
        for pair in _read(_corpus_files(arguments), arguments):
            show("\t".join(pair))
        return
    corpus = read_corpus(_corpus_files(arguments), _layout(arguments))
    show(corpus.summary())
    show(f"distinct sources: {len({source for source, _ in corpus.pairs}):,}")
    for side, name in enumerate(("source", "target")):
        lengths = [len(pair[side]) for pair in corpus.pairs]
        mean = sum(lengths) / len(lengths)
        show(f"{name} characters: mean {mean:.0f}, longest {max(lengths):,}")
    show(corpus.first_pairs())


def _layout(arguments: Namespace) -> Layout:
    return Layout(**{option.name: getattr(arguments, option.name) for option in fields(Layout)})


def _corpus_files(arguments: Namespace) -> list[str]:
    return [file for file in (arguments.corpus, arguments.target_file) if file is not None]


def _read(
    files: list[str],
    arguments: Namespace,
    remembered: tuple[str, str] | None = None,
    longest: int = MAX_SENTENCE,
    show_first: bool = False,
) -> Corpus:
    corpus = read_corpus(files, _layout(arguments), longest, remembered)
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        note(f"{corpus.summary()}\n{corpus.first_pairs()}" if show_first else corpus.summary())
    return corpus


def _load(arguments: Namespace) -> "Translator":
    from seq2seq.translator import Translator

    translator = Translator.load(arguments.folder, arguments.device)
    if arguments.split is not None:
        translator.split = arguments.split
    return translator


def _as_json(line: str, hypotheses: "list[Hypothesis]") -> str:
    ranked = [{"text": text, "score": round(score, 4)} for text, score, _ in hypotheses]
    record = json.dumps({"source": line.strip(), "hypotheses": ranked}, ensure_ascii=False)
    # Some readers of JSON Lines also end a line at these.
    return record.translate({mark: f"\\u{mark:04x}" for mark in (0x85, 0x2028, 0x2029)})
