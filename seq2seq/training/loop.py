"""The training loop of both `train_seq2seq` and `seq2seq train`."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from seq2seq.batches import Batch
from seq2seq.training.processes import Processes
from seq2seq.training.step import Step

_SECONDS_BETWEEN_READINGS = 0.5
_SECONDS_BETWEEN_PAUSES = 600

Epoch = Callable[[int, int], tuple[int, Iterable[Batch]]]
"""Given an epoch and how many of its batches are done: its number of batches, and the rest."""


@dataclass
class Schedule:
    """The rate over a run, which ends with its epochs or its seconds, whichever come first."""

    rate: float
    epochs: float = math.inf
    seconds: float = math.inf
    warmup: float = 0.0
    decay: bool = False

    def rate_at(self, share: float) -> float:
        if share < self.warmup:
            return self.rate * share / self.warmup
        return self.rate * max(0, 1 - share) / (1 - self.warmup) if self.decay else self.rate


@dataclass
class Position:
    """How far a run has come. With the weights and the optimiser, all that resuming needs."""

    epoch: int = 0
    batch: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    epoch_tokens: float = 0.0
    epoch_seconds: float = 0.0


@dataclass(frozen=True)
class EpochResult:
    epoch: int
    loss: float
    """Nats a live target token."""
    tokens: int
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


class Loop:
    def __init__(
        self,
        step: Step,
        epoch: Epoch,
        schedule: Schedule,
        position: Position | None = None,
        processes: Processes | None = None,
    ) -> None:
        self.step, self.epoch, self.schedule = step, epoch, schedule
        self.position, self.processes = position or Position(), processes or Processes()
        self.stop_requested = False
        self._bar: Any = None

    @property
    def finished(self) -> bool:
        return self._share(self.position.epoch, self.position.seconds) >= 1

    def run(self, progress: bool) -> Iterator[EpochResult | None]:
        """Train. Yields each epoch's result, and None where an unfinished epoch should be saved."""
        if progress:
            from tqdm.auto import tqdm

            shape = "{percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
            done = self._share(self.position.epoch, self.position.seconds)
            self._bar = tqdm(total=1, initial=min(1, done), bar_format=shape, smoothing=0)
        try:
            yield from self._train()
        finally:
            if self._bar is not None:
                self._bar.close()

    def clear_bar(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _train(self) -> Iterator[EpochResult | None]:
        position, schedule = self.position, self.schedule
        origin = time.perf_counter() - position.seconds
        # An epoch that was saved halfway is still to be closed, even if its time has run out.
        while not self.finished or position.batch:
            self.step.model.train()
            self._read_at = paused_at = time.perf_counter()
            count, batches = self.epoch(position.epoch, position.batch)
            half_step = self._share(0.5 / count, 0)
            share = self._share(position.epoch + position.batch / count, position.seconds)
            for batch in batches:
                self.step.optimiser.set_rate(schedule.rate_at(share + half_step))
                self.step(batch)
                position.batch += 1
                now = time.perf_counter()
                # Every process must take the same turns, so they share one clock and one verdict.
                position.seconds, read, pause, stop = self.processes.total([
                    (now - origin) * self.processes.leads,
                    now - self._read_at > _SECONDS_BETWEEN_READINGS,
                    now - paused_at > _SECONDS_BETWEEN_PAUSES,
                    self.stop_requested,
                ])  # fmt: skip
                share = self._share(position.epoch + position.batch / count, position.seconds)
                ends = position.batch == count or share >= 1
                if read or pause or stop or ends:
                    self._read_totals(share)
                if ends:
                    yield self._close_epoch()
                elif pause or stop:
                    yield None
                    self._read_at = paused_at = time.perf_counter()
                if stop or share >= 1:
                    return
                if ends:
                    break

    def _share(self, epochs: float, seconds: float) -> float:
        return max(epochs / self.schedule.epochs, seconds / self.schedule.seconds)

    def _read_totals(self, share: float) -> None:
        """The only place where the loop waits for a GPU."""
        position = self.position
        loss, tokens = self.processes.total(self.step.totals.tolist())
        self.step.totals.zero_()
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss became {loss} in epoch {position.epoch + 1}: try a lower learning rate"
            )
        now = time.perf_counter()
        position.epoch_loss += loss
        position.epoch_tokens += tokens
        position.epoch_seconds += now - self._read_at
        self._read_at = now
        if self._bar is not None:
            result = self._result()
            status = f"epoch {result.epoch}, loss {result.loss:.3f}"
            self._bar.set_postfix_str(f"{status}, {result.tokens_per_second:,.0f} tokens/s", False)
            self._bar.update(min(1, share) - self._bar.n)

    def _result(self) -> EpochResult:
        position = self.position
        loss = position.epoch_loss / max(1, position.epoch_tokens)
        seconds = position.epoch_seconds
        return EpochResult(position.epoch + 1, loss, round(position.epoch_tokens), seconds)

    def _close_epoch(self) -> EpochResult:
        result, position = self._result(), self.position
        position.epoch, position.batch = position.epoch + 1, 0
        position.epoch_loss = position.epoch_tokens = position.epoch_seconds = 0.0
        return result
