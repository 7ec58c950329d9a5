"""Where a run begins: from nothing, from another model, or from its own checkpoint."""

import hashlib
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from seq2seq.folder import Folder
from seq2seq.messages import InputError
from seq2seq.settings import Settings, check_setting, flag
from seq2seq.text import Pair
from seq2seq.text.codec import Codec
from seq2seq.text.corpus import hold_out
from seq2seq.text.sentences import splitter_language
from seq2seq.training import defaults, trial
from seq2seq.training.record import Record
from seq2seq.translator import Translator

VALIDATION_SOURCES = 1000
_MOST_EPOCHS = 1_000_000
_FIXED_BY_WEIGHTS = (
    *("model", "attention", "embedding", "hidden", "layers", "heads", "ensemble", "tokeniser"),
    *("target_tokeniser", "keep_case", "source_subwords", "target_subwords", "copy", "pointer"),
)
_RATE_FOR_TRAINED_WEIGHTS = 0.001


@dataclass(frozen=True)
class Request:
    """What the user asked for. What is left out follows the corpus, or the resumed run."""

    folder: Folder
    pairs: list[Pair]
    valid: list[Pair] | None = None
    columns: tuple[str, str] | None = None
    """The --columns that the pairs were read with, for the folder to remember."""
    language: str = ""
    """The source's language, if the corpus names it."""
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    minutes: float | None = None
    resume: bool = False
    parent: Folder | None = None
    device: str | torch.device | None = None
    started: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            check_setting(name, value)
        if self.epochs is not None and self.epochs not in range(1, _MOST_EPOCHS + 1):
            raise InputError(f"--epochs must be from 1 to {_MOST_EPOCHS:,}, not {self.epochs}")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InputError(f"--minutes must be above 0, not {self.minutes}")

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for pairs in (self.pairs, self.valid or []):
            for source, target in pairs:
                digest.update(f"{source}\t{target}\n".encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def split(self, seed: int) -> tuple[list[Pair], list[Pair]]:
        """The pairs to train on, and those to validate on."""
        if self.valid:
            return self.pairs, self.valid
        return hold_out(self.pairs, VALIDATION_SOURCES, seed)


@dataclass(frozen=True)
class Start:
    settings: Settings
    codec: Codec
    record: Record
    checkpoint: dict[str, Tensor] | None = None
    inherited: dict[str, Tensor] | None = None
    """The weights of the model that the run goes on from."""


def prepare(request: Request, stack: ExitStack) -> Start:
    """The folder stays claimed until `stack` closes."""
    folder = request.folder
    if request.resume and folder.checkpoint.exists():
        stack.enter_context(folder.claimed())
        return _resume(request)
    if request.resume and folder.model.exists():
        raise InputError(f"cannot resume: {folder.checkpoint} is gone. --from can use the model")
    pairs, held_out = request.split(request.options.get("seed", 0))
    parent = Translator.load(request.parent.path, "cpu") if request.parent else None
    settings = _settings(request, pairs, held_out, parent)
    stack.enter_context(folder.claimed())
    folder.check_unused(settings)
    codec = parent.codec.extended(pairs, settings) if parent else Codec.learn(pairs, settings)
    settings.check_weights(len(codec.source), len(codec.target))
    if "output_ratio" not in request.options:
        ratio = max(settings.output_ratio, defaults.output_ratio(pairs, codec))
        settings = replace(settings, output_ratio=ratio)
    folder.create(settings, codec, request.columns)
    epochs = request.epochs
    if not (epochs or request.minutes):
        epochs = defaults.epochs(len(pairs), settings)
        epochs = max(min(epochs, defaults.LEAST_EPOCHS), epochs // 4) if parent else epochs
    record = Record(request.digest, epochs, request.minutes)
    return Start(settings, codec, record, inherited=parent.model.state_dict() if parent else None)


def _settings(
    request: Request, pairs: list[Pair], held_out: list[Pair], parent: Translator | None
) -> Settings:
    options = request.options
    if "language" in options and not splitter_language(options["language"]):
        raise InputError(f"--language {options['language']:.100} is no language code, such as de")
    if parent is None:
        options = {"language": request.language or "en"} | options
        text = defaults.for_text(pairs, options)
        if held_out and _needs_trial(request, pairs, text):
            tokeniser = trial.better_tokeniser(pairs, held_out)
            text = defaults.for_text(pairs, options | {"tokeniser": tokeniser})
        model = defaults.for_model(pairs, text["tokeniser"], text.get("pointer", False))
        return Settings(**text | model | options)
    assert request.parent
    fixed = {name: value for name, value in options.items() if name in _FIXED_BY_WEIGHTS}
    _check_unchanged(fixed, parent.settings, request.parent, "go on")
    fitted = defaults.for_model(pairs, parent.settings.tokeniser, parent.settings.pointer)
    training = {name: value for name, value in fitted.items() if name not in _FIXED_BY_WEIGHTS}
    training |= {"rate": _RATE_FOR_TRAINED_WEIGHTS, "seed": 0}
    return replace(parent.settings, **training | options)


def _needs_trial(request: Request, pairs: list[Pair], text: dict[str, Any]) -> bool:
    sides = ("tokeniser", "target_tokeniser")
    open_to_choice = all(text[side] == "subwords" and side not in request.options for side in sides)
    affordable = (request.epochs or math.inf) * len(pairs) >= trial.LEAST_PAIRS_SEEN
    in_time = (request.minutes or math.inf) >= trial.LEAST_MINUTES
    return open_to_choice and affordable and in_time and defaults.are_phrases(pairs)


def _resume(request: Request) -> Start:
    folder = request.folder
    settings = folder.read_config().settings
    _check_unchanged(request.options, settings, folder, "resume")
    try:
        record, checkpoint = Record.load(folder)
    except InputError as error:
        raise InputError(f"{error}. If the model still opens, --from can go on from it") from error
    if request.epochs or request.minutes:
        record.epochs, record.minutes = request.epochs, request.minutes
    return Start(settings, folder.read_codec(), record, checkpoint)


def _check_unchanged(options: dict[str, Any], used: Settings, folder: Folder, verb: str) -> None:
    for name, value in asdict(used).items():
        if options.get(name, value) != value:
            raise InputError(
                f"cannot {verb} with {flag(name, options[name])}: "
                f"{folder.path} was trained with {flag(name, value)}"
            )
