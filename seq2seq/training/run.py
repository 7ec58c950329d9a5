"""`seq2seq train`: from pairs to a model folder, within a budget, and on from a checkpoint."""

import hashlib
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seq2seq.batches import Batch
from seq2seq.folder import Folder, Tokeniser, reading
from seq2seq.messages import InputError, note
from seq2seq.plots import plot_history
from seq2seq.settings import DEFAULT_EPOCHS, PRESETS, Settings, flag
from seq2seq.text import PAD
from seq2seq.text.corpus import Pair, hold_out
from seq2seq.text.subwords import Subwords
from seq2seq.text.words import Vocab
from seq2seq.training.loop import EpochResult, Loop, Schedule
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.processes import Processes, join
from seq2seq.training.record import Record
from seq2seq.training.step import Step
from seq2seq.training.validation import seconds_to_validate, validate
from seq2seq.translator import Translator, choose_device

_VALIDATION_SOURCES = 1000
_EXIT_SECONDS = 2.0  # for the plot, and for Python to start and end


@dataclass(frozen=True)
class Request:
    """What the user asked for. What is left out comes from the preset, or from the resumed run."""

    folder: Folder
    pairs: list[Pair]
    valid: list[Pair] | None = None
    preset: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    minutes: float | None = None
    resume: bool = False
    device: str | None = None
    started: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class Start:
    """Where every process begins."""

    settings: Settings
    tokenisers: tuple[Tokeniser, Tokeniser]
    record: Record
    checkpoint: dict[str, Tensor] | None = None


def train(request: Request) -> None:
    """Raises KeyboardInterrupt after saving, if the run was told to stop."""
    with join(choose_device(request.device)) as (processes, device), ExitStack() as stack:
        start = processes.from_leader(lambda: _prepare(request, stack))
        if _digest(request) != start.record.data:
            raise InputError(
                f"cannot resume: {request.folder.path} was trained or validated on other data"
            )
        Run(request, start, processes, device).train()


def _digest(request: Request) -> str:
    digest = hashlib.sha256()
    for pairs in (request.pairs, request.valid or []):
        for source, target in pairs:
            digest.update(f"{source}\t{target}\n".encode())
        digest.update(b"\n")
    return digest.hexdigest()


def _split(request: Request, seed: int) -> tuple[list[Pair], list[Pair]]:
    if request.valid:
        return request.pairs, request.valid
    return hold_out(request.pairs, _VALIDATION_SOURCES, seed)


def _prepare(request: Request, stack: ExitStack) -> Start:
    """The folder stays claimed until `stack` closes."""
    folder = request.folder
    if request.resume and folder.checkpoint.exists():
        stack.enter_context(folder.claimed())
        return _resume(request)
    if request.resume and folder.model.exists():
        raise InputError(f"cannot resume: {folder.checkpoint} is gone")
    settings = replace(PRESETS[request.preset or "default"], **request.options)
    stack.enter_context(folder.claimed())
    folder.check_unused(settings)
    pairs, _ = _split(request, settings.seed)
    sources, targets = [source for source, _ in pairs], [target for _, target in pairs]
    tokenisers: tuple[Tokeniser, Tokeniser]
    if settings.tokeniser == "words":
        tokenisers = Vocab.learn(sources), Vocab.learn(targets)
    else:
        tokenisers = (
            Subwords.learn(sources, settings.source_subwords, fold=True),
            Subwords.learn(targets, settings.target_subwords, fold=False),
        )
    folder.create(settings, tokenisers)
    epochs = request.epochs or (None if request.minutes else DEFAULT_EPOCHS)
    return Start(settings, tokenisers, Record(_digest(request), epochs, request.minutes))


def _resume(request: Request) -> Start:
    folder = request.folder
    settings = folder.read_settings()
    asked = (asdict(PRESETS[request.preset]) if request.preset else {}) | request.options
    for name, value in asked.items():
        if value != getattr(settings, name):
            raise InputError(
                f"cannot resume with {flag(name)} {value}: "
                f"{folder.path} was trained with {getattr(settings, name)}"
            )
    record, checkpoint = Record.load(folder)
    if request.epochs or request.minutes:
        record.epochs, record.minutes = request.epochs, request.minutes
    return Start(settings, folder.read_tokenisers(settings), record, checkpoint)


class Run:
    def __init__(
        self, request: Request, start: Start, processes: Processes, device: torch.device
    ) -> None:
        self.request, self.processes, self.device = request, processes, device
        self.folder, self.record = request.folder, start.record
        self.settings = settings = start.settings
        torch.manual_seed(settings.seed)
        self.translator = Translator(settings, *start.tokenisers, device)
        self.model = self.translator.model
        pairs, held_out = _split(request, settings.seed)
        self.valid = held_out or pairs[:_VALIDATION_SOURCES]
        self.data = self.translator.encode(pairs)

        # A fixed divisor weighs all tokens alike. DDP has already divided by the processes.
        usual_tokens = settings.batch_size * float(self.data.targets.lengths.mean())
        self.optimiser = Optimiser(
            self.model, usual_tokens / processes.count, settings.beta2, settings.weight_decay
        )
        if saved := start.checkpoint:
            with reading(self.folder.checkpoint):
                self.model.load_state_dict({name: saved[name] for name in self.model.state_dict()})
                self.optimiser.load_state(saved)
        mixed = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        step = Step(processes.parallel(self.model), self.optimiser, settings.label_smoothing, mixed)
        self.schedule = Schedule(
            settings.rate, self.record.epochs or math.inf, math.inf, settings.warmup, settings.decay
        )
        self.loop = Loop(step, self._epoch, self.schedule, self.record.position, processes)
        if processes.leads:
            weights = sum(weight.numel() for weight in self.model.parameters())
            check = f"{len(held_out):,} others" if held_out else "the same: too few to hold any out"
            note(f"training {weights:,} weights on {device} with {len(pairs):,} pairs")
            note(f"validating on {check}")

    def train(self) -> None:
        lead, minutes = self.processes.from_leader, self.record.minutes
        closing = lead(self._open)
        available = lead(lambda: 60 * (minutes or math.inf) - self._elapsed() - _EXIT_SECONDS)
        if available <= closing:
            raise InputError(
                f"--minutes {minutes:g} leaves no time to train: preparing, validating and saving "
                f"take {self._elapsed() + closing + _EXIT_SECONDS:.0f} seconds"
            )
        self.schedule.seconds = available - closing
        if self.loop.finished and self.processes.leads:
            note("this run has used its budget: to go on, give more --epochs or --minutes")
        with self._stopping_on_signals():
            for result in self.loop.run(progress=self.processes.leads):
                closing = lead(lambda: self._save(result))  # noqa: B023
                if result:
                    # The last validation may follow straight on that of a whole epoch.
                    self.schedule.seconds = max(available - 2 * closing, available / 100)
        if self.processes.leads:
            self._report()
        if self.loop.stop_requested:
            raise KeyboardInterrupt

    def _elapsed(self) -> float:
        return time.perf_counter() - self.request.started

    def _open(self) -> float:
        """Make sure of a checkpoint before any model. Returns what closing an epoch may take."""
        saving = 0.0 if self.request.resume and self.folder.checkpoint.exists() else self._save()
        if not self.record.minutes:
            return 0.0
        return 2 * saving + seconds_to_validate(self.translator, self.valid)

    def _epoch(self, epoch: int, done: int) -> tuple[int, Iterator[Batch]]:
        self.model.start_epoch(epoch)
        generator = np.random.default_rng([self.settings.seed, epoch])
        groups = self.data.shuffled(self.settings.batch_size, generator)
        seeds = generator.integers(2**31, size=len(groups)).tolist()
        return len(groups), map(self._batch, groups[done:], seeds[done:])

    def _batch(self, rows: np.ndarray, seed: int) -> Batch:
        # With a seed for each step, a checkpoint needs no generator's state.
        torch.manual_seed(seed + self.processes.rank)
        own = rows[self.processes.rank :: self.processes.count]
        if len(own):
            return self.data.batch(own, self.device)
        # Fewer rows than processes: take part in the step, with nothing live.
        batch = self.data.batch(rows[:1], self.device)
        batch.target.fill_(PAD)
        batch.target_lengths.zero_()
        return batch

    def _save(self, result: EpochResult | None = None) -> float:
        """Save, after validating if an epoch has ended. Returns the seconds that took."""
        start = time.perf_counter()
        if result:
            loss, bleu = validate(self.translator, self.valid)
            if not math.isfinite(loss):
                raise FloatingPointError(f"the validation loss became {loss}: try a lower --rate")
            self.record.history.append({
                "epoch": result.epoch,
                "seconds": self.record.position.seconds,
                "train_loss": result.loss,
                "valid_loss": loss,
                "valid_bleu": bleu,
                "tokens": result.tokens,
                "tokens_per_second": round(result.tokens_per_second),
            })  # fmt: skip
            self.loop.clear_bar()
            note(f"epoch {result.epoch}: validation loss {loss:.3f}, BLEU {bleu:.1f}")
        self.record.save(self.folder, self.model, self.optimiser)
        return time.perf_counter() - start

    def _report(self) -> None:
        if self.record.history:
            plot_history(self.record.history, self.folder.plot)
            best = self.record.best()
            note(f"{self.folder.path} holds epoch {best['epoch']}, BLEU {best['valid_bleu']:.1f}")
        if self.loop.stop_requested:
            note("saved: add --resume to the same command to go on")

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """The first Ctrl-C lets the step finish and saves. A second acts at once."""

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def request_stop(*_: object) -> None:
            self.loop.stop_requested = True
            restore()

        previous = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            restore()
