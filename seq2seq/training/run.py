"""The training loop: from a start to a model folder, within a budget."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch

from seq2seq.batches import Batch
from seq2seq.folder import Folder, reading, remembered_columns
from seq2seq.machine import choose_device, multiplies_bfloat16, threads_for
from seq2seq.messages import InputError, note, require
from seq2seq.settings import PRESETS, flag
from seq2seq.text import PAD
from seq2seq.text.corpus import Pairs, as_corpus
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.processes import Processes, join
from seq2seq.training.progress import Budget, EpochResult, Meter, rate_at
from seq2seq.training.start import VALIDATION_SOURCES, Request, Start, prepare
from seq2seq.training.step import Step
from seq2seq.training.stopping import stop_requests
from seq2seq.training.validation import Validation
from seq2seq.translator import Translator

_SECONDS_BETWEEN_SAVES = 600
_EXIT_SECONDS = 2.0  # for the plot, and for Python to start and end


def train(
    corpus: Pairs,
    out: str | Path,
    *,
    valid: Pairs | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    resume: bool = False,
    start_from: str | Path | None = None,
    preset: str = "default",
    device: str | torch.device | None = None,
    **settings: Any,
) -> Translator:
    """`seq2seq train`, with its options as keywords. Returns the model that it kept."""
    started = time.perf_counter()
    if preset not in PRESETS:
        raise InputError(f"the preset must be {' or '.join(PRESETS)}, not {preset!r}")
    columns = remembered_columns(out if resume else None, start_from)
    corpora = [as_corpus(one, remembered=columns) for one in (corpus, valid) if one is not None]
    for read in corpora:
        note(f"{read.summary()}\n{read.first_pairs()}")
    request = Request(
        Folder(out),
        corpora[0].pairs,
        valid=corpora[1].pairs if corpora[1:] else None,
        columns=corpora[0].columns,
        language=corpora[0].language,
        options=PRESETS[preset]
        | {n: v.item() if isinstance(v, np.generic) else v for n, v in settings.items()},
        epochs=epochs,
        minutes=minutes,
        resume=resume,
        parent=None if start_from is None else Folder(start_from),
        device=device,
        started=started,
    )
    with torch.random.fork_rng(devices=[]):
        carry_out(request)
    return Translator.load(out, device)


def carry_out(request: Request) -> None:
    """Raises KeyboardInterrupt after saving, if the run was told to stop."""
    require("matplotlib", "rapidfuzz", "regex", "sacrebleu", "safetensors")
    require("langcodes", "sentencepiece", "sentencex")
    with join(choose_device(request.device)) as (processes, device), ExitStack() as stack:
        start = processes.from_leader(lambda: prepare(request, stack))
        if request.digest != start.record.data:
            raise InputError(
                f"cannot resume: {request.folder.path} was trained or validated on other data. If "
                "the file is the same, read it as then: see --columns, --header and --quotes"
            )
        if _train_until_stopped(request, start, processes, device):
            raise KeyboardInterrupt


def _train_until_stopped(
    request: Request, start: Start, processes: Processes, device: torch.device
) -> bool:
    """Whether it was told to stop. The run must end with this frame, before its process group."""
    run = Run(request, start, processes, device)
    with threads_for(run.model), stop_requests() as stop:
        run.train(stop)
        if processes.leads:
            run.report(stop.is_set())
    return stop.is_set()


class Run:
    def __init__(
        self, request: Request, start: Start, processes: Processes, device: torch.device
    ) -> None:
        self.request, self.processes, self.device = request, processes, device
        self.folder, self.record = request.folder, start.record
        self.settings = settings = start.settings
        torch.manual_seed(settings.seed)
        translator = Translator(settings, start.codec, device)
        self.model = translator.model
        pairs, held_out = request.split(settings.seed)
        self.data = translator.encode(pairs, training_seed=settings.seed)
        self.validation = Validation(translator, held_out or pairs[:VALIDATION_SOURCES])

        # A fixed divisor weighs all tokens alike. DDP has already divided by the processes.
        usual_tokens = settings.batch_size * float(self.data.targets.lengths.mean())
        self.optimiser = Optimiser(
            self.model, usual_tokens / processes.count, settings.beta2, settings.weight_decay
        )
        weights = self.model.state_dict()
        for name, inherited in (start.inherited or {}).items():
            weights[name][: len(inherited)] = inherited  # a vocabulary may have grown
        if saved := start.checkpoint:
            with reading(self.folder.checkpoint):
                self.model.load_state_dict({name: saved[name] for name in weights})
                self.optimiser.load_state(saved)
        mixed = multiplies_bfloat16(device) and (device.type == "cuda" or settings.cpu_bfloat16)
        parallel = processes.parallel(self.model)
        self.step = Step(parallel, self.optimiser, settings.label_smoothing, mixed)
        if processes.leads:
            self._announce(len(pairs), len(held_out))

    def train(self, stop: Event) -> None:
        settings, position, processes = self.settings, self.record.position, self.processes
        budget, reserve = processes.from_leader(self._open)
        origin = time.perf_counter() - position.seconds
        share = budget.share(position, reserve)
        if share >= 1 and not position.batch and processes.leads:
            note("this run has used its budget: to go on, give more --epochs or --minutes")

        with Meter(self.step, position, processes, processes.leads, share) as meter:
            # An epoch that was saved halfway is still to be closed, even if its time has run out.
            while share < 1 or position.batch:
                self.model.train()
                self.model.start_epoch(position.epoch)
                count, batches = self._epoch(position.epoch, position.batch)
                half_step = 0.5 / count / budget.epochs
                share = budget.share(position, reserve, count)
                saved_at = time.perf_counter()
                meter.restart_clock()
                for batch in batches:
                    rate = rate_at(
                        share + half_step, settings.rate, settings.warmup, settings.decay
                    )
                    self.optimiser.set_rate(rate)
                    self.step(batch)
                    position.batch += 1

                    # Every process must take the same turns, so they share one clock and verdict.
                    now = time.perf_counter()
                    position.seconds, read, save, stopping = processes.total([
                        (now - origin) * processes.leads,
                        meter.due,
                        now - saved_at > _SECONDS_BETWEEN_SAVES,
                        stop.is_set(),
                    ])  # fmt: skip
                    share = budget.share(position, reserve, count)
                    if position.batch == count or share >= 1:
                        break
                    if read or save or stopping:
                        meter.read(share)
                    if save or stopping:
                        # Until an epoch is kept, half of one is better than no model at all.
                        processes.from_leader(lambda: self._save(keep=not self.record.history))
                        saved_at = time.perf_counter()
                        meter.restart_clock()
                    if stopping:
                        return stop.set()

                result = meter.close_epoch(share)
                # The last validation may follow straight on that of a whole epoch.
                reserve = 2 * processes.from_leader(lambda: self._finish_epoch(result, meter))  # noqa: B023
                if processes.total([stop.is_set()])[0]:
                    return stop.set()
                if share < 1:
                    share = budget.share(position, reserve)

    def report(self, stopped: bool) -> None:
        if history := self.record.history:
            from seq2seq.plots import plot_history

            plot_history(history, self.folder.plot)
            note(f"{self.folder.path} holds epoch {self.record.kept}")
            for row in history:
                if row["epoch"] == self.record.kept and "valid_edit_rate" in row:  # not in format 1
                    note(self.validation.compare(row))
        if stopped:
            note("saved: add --resume to the same command to go on")

    def _announce(self, pairs: int, held_out: int) -> None:
        settings, record = asdict(self.settings), self.record
        unused = [] if "subwords" in settings.values() else ["source_subwords", "target_subwords"]
        budget = {"epochs": record.epochs, "minutes": record.minutes}
        chosen = {name: value for name, value in (settings | budget).items() if value is not None}
        note(f"settings: {' '.join(flag(n, v) for n, v in chosen.items() if n not in unused)}")
        weights = sum(weight.numel() for weight in self.model.parameters())
        note(f"training {weights:,} weights on {self.device} with {pairs:,} pairs")
        check = f"{held_out:,} others" if held_out else "the same: too few to hold any out"
        note(f"validating on {check}")
        if held_out and not self.request.valid:
            note("to train on those too, name the corpus itself with --valid")
        if self.request.resume and not self.folder.checkpoint.exists():
            note(f"{self.folder.path} has no checkpoint to resume: this is a new run")

    def _open(self) -> tuple[Budget, float]:
        """Put the folder in order. Returns the budget, and the seconds to keep for the end."""
        record, start = self.record, time.perf_counter()
        if not self.folder.checkpoint.exists():
            self._save(keep=False)  # never a model without a checkpoint
        elif record.position.epoch or record.position.batch:
            self._check_kept_model()
        if not record.minutes:
            return Budget(record.epochs or math.inf, math.inf), 0.0
        reserve = 2 * (time.perf_counter() - start) + self.validation.estimate_seconds()
        spent = time.perf_counter() - self.request.started + _EXIT_SECONDS
        if 60 * record.minutes <= spent + reserve:
            raise InputError(
                f"--minutes {record.minutes:g} leaves no time to train: preparing, validating and "
                f"saving take {spent + reserve:.0f} seconds"
            )
        return Budget(record.epochs or math.inf, 60 * record.minutes - spent), reserve

    def _check_kept_model(self) -> None:
        record = self.record
        try:
            kept = Translator.load(self.folder.path, self.device)
        except InputError:
            note(f"{self.folder.model} is missing or damaged: restoring it from the checkpoint")
            record.kept, record.worst_kept = record.position.epoch, None
            self._save(keep=True)
            return
        if record.history and record.kept is None:  # format 1 kept the best BLEU
            best = max(record.history, key=lambda row: (row["valid_bleu"], -row["valid_loss"]))
            scores, error = Validation(kept, self.validation.pairs)()
            record.judge(int(best["epoch"]), scores["valid_edit_rate"], error)

    def _epoch(self, epoch: int, done: int) -> tuple[int, Iterator[Batch]]:
        """The epoch's number of batches, and those after the first `done`."""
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

    def _finish_epoch(self, result: EpochResult, meter: Meter) -> float:
        """Validate and save. Returns the seconds that took."""
        start, record = time.perf_counter(), self.record
        scores, error = self.validation()
        record.history.append({
            "epoch": result.epoch,
            "seconds": record.position.seconds,
            "train_loss": result.loss,
            "valid_loss": scores["valid_loss"],
            "valid_bleu": scores["valid_bleu"],
            "tokens": result.tokens,
            "tokens_per_second": round(result.tokens_per_second),
        } | scores)  # fmt: skip
        self._save(keep=record.judge(result.epoch, scores["valid_edit_rate"], error))
        meter.clear_bar()
        note(
            "epoch {epoch}: validation loss {valid_loss:.3f}, BLEU {valid_bleu:.1f}, exact match "
            "{valid_exact_match:.1f}%, edit rate {valid_edit_rate:.1f}%".format(
                **record.history[-1]
            )
        )
        return time.perf_counter() - start

    def _save(self, keep: bool) -> None:
        self.record.save(self.folder, self.model.state_dict(), self.optimiser.state(), keep)
