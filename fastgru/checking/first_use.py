"""Checks a kernel on the user's card at its first use, and keeps the verdict.

Numbers are compared in the caller's process. Only a child process can end a hang, so a kernel whose
blocks wait on each other first runs in one, once for a card.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from threading import Thread

import torch

from fastgru import backends, caches
from fastgru.backends import registry
from fastgru.backends.gpu import card
from fastgru.backends.gpu.stack import Stack
from fastgru.backends.interface import Call, Needs
from fastgru.checking import comparison
from fastgru.checking.isolation import Record, attempt, run_job

CAPTURING = "a kernel cannot have its first check while a CUDA graph is captured"
STALL_SECONDS = 30  # for a few steps of a kernel that is compiled already
_CHILD_SECONDS = 300
_TICK = 0.1  # seconds
_TILE_ROWS = 16
# What only a running kernel causes, as PyTorch, Triton and the driver word it.
_KERNEL_FAULT = re.compile(r"illegal.(memory|address|instr)|misaligned.addr|launch.fail", re.I)

verdicts: dict[object, str | None] = {}
warned: set[str] = set()


def problem(call: Call, kernel: str, stack: Stack, tuned: bool) -> str | None:
    """Why a kernel that fits the call may not serve it. `tuned`: it passed in `tune` here."""
    if card.identify(call.device) is card.INTERPRETER:
        return None
    built = attempt({}, lambda: {"programs": stack.programs()})
    if "programs" not in built:
        return _failure(kernel, built)
    if any(program.blocks_wait for program in built["programs"]):
        in_child = functools.partial(_in_child, call, kernel, tuned)
        if why := verdict(call.device, kernel, "it ends", in_child):
            return why
    binaries = sorted(set().union(*(program.binaries for program in built["programs"])))
    # A binary takes other branches for each kind of input, and for one row, one tile or several.
    kinds = (call.ragged, call.packed_positions is None, call.batch > 1, call.batch > _TILE_ROWS)
    layer = (call.dtype, call.tf32, call.input_size, call.hidden, call.directions, call.bias)
    compare = functools.partial(in_thread, call.device, comparison.compare, call, kernel)
    return verdict(call.device, kernel, (*binaries, *kinds, *layer), compare)


def verdict(
    device: torch.device, kernel: str, subject: object, check: Callable[[], Record]
) -> str | None:
    """Why the kernel fails `check`, which runs only if nothing is known of `subject` here."""
    key = (card.identify(device), kernel, subject)
    if key not in verdicts:
        name = hashlib.sha256(repr((key, _compiled_by(kernel))).encode()).hexdigest()[:32]
        path = caches.directory("checks", "FASTGRU_CHECKS") / f"{kernel}-{name}.json"
        if (record := _stored(path)) is None:
            if device.type == "cuda":
                if torch.cuda.is_current_stream_capturing():
                    return CAPTURING
                # A fault of earlier work is the caller's, and is raised to them. That work may wait
                # for another rank that needs this verdict too, so the lock is taken only after it.
                torch.cuda.current_stream(device).synchronize()
            with _locked(path):
                record = _stored(path) or _keep(check(), path)
        again = f"; delete {path} to check again" if _stored(path) else ""
        verdicts[key] = None if record.get("passed") else _failure(kernel, record) + again
    return verdicts[key]


def warn(failures: Mapping[str, str]) -> None:
    """Tell of the kernels that a choice passed over, unless all have been named before."""
    if failures.keys() - warned:
        warned.update(failures)
        warnings.warn(f"fastgru takes a slower route: {'; '.join(failures.values())}", stacklevel=2)


def in_thread(device: torch.device, check: Callable[..., Record], *arguments: object) -> Record:
    """Run a check on the caller's stream in a new thread, which has none of the caller's modes."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    record: Record = {}

    def run() -> None:
        with torch.cuda.stream(stream):
            record.update(attempt({}, check, *arguments))

    thread = Thread(target=run)  # an executor would refuse once the main thread has ended
    thread.start()
    thread.join()
    return record


def job(call: Call, kernel: str, expected: card.Card, seconds: float) -> Iterator[Record]:
    """The child's side. Its first record says that it can use the card, its second the verdict."""
    torch.zeros(1, device=call.device).item()
    if card.identify(call.device) != expected:  # the caller may have changed the visible cards
        return
    yield {}
    call = comparison.with_backward(call._replace(layers=1), kernel, Needs(False, True, False))
    trial = comparison.Trial(call, kernel, all_operands=True)

    def run_to_the_end() -> Record:
        trial.run()[-1].cpu()
        return {"passed": True}

    running = ThreadPoolExecutor(1).submit(attempt, {}, run_to_the_end)
    # Ticks are counted in place of the clock, which goes on while a busy node suspends us.
    if any(wait([running], _TICK).done for _ in range(round(seconds / _TICK))):
        yield running.result()
    else:
        yield {"passed": False, "stalled": True}
        os._exit(1)


def _in_child(call: Call, kernel: str, tuned: bool) -> Record:
    in_child = functools.partial(job, call, kernel, card.identify(call.device), STALL_SECONDS)
    records, failure, _ = run_job(in_child, _CHILD_SECONDS)
    if len(records) == 1:
        return {"skipped": f"its process ended early: {failure}"}
    if records:
        return records[1]
    advice = "no second process can use the card; run python -m fastgru tune"
    return {"passed": True} if tuned else {"skipped": advice}


def _keep(record: Record, path: Path) -> Record:
    """Store only what the kernel itself did. After other trouble, the next process asks again."""
    if record.get("passed") or is_own_failure(record):
        with contextlib.suppress(OSError):
            caches.write(path, json.dumps(record).encode())
    return record


def is_own_failure(record: Record) -> bool:
    """Wrong numbers, a stall or a fault on the card, as opposed to trouble around the kernel."""
    faulted = "cause" not in record or _KERNEL_FAULT.search(record["cause"]) is not None
    return record.get("passed") is False and faulted


def _failure(kernel: str, record: Record) -> str:
    if not is_own_failure(record):
        return f"the {kernel} kernel is unchecked ({record.get('skipped') or record.get('cause')})"
    fault = record.get("cause", "no answer" if "stalled" in record else "wrong numbers")
    return f"the {kernel} kernel failed its check on this card ({fault})"


def _stored(path: Path) -> Record | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(path.read_bytes())
        return record if isinstance(record["passed"], bool) else None
    return None


def _locked(path: Path) -> contextlib.ExitStack:
    """Processes that start at once share one check, or their children could fill the card."""
    from filelock import FileLock

    held = contextlib.ExitStack()
    with contextlib.suppress(OSError, NotImplementedError):  # without the lock, each checks
        path.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(path.with_suffix(".lock"), timeout=2 * _CHILD_SECONDS))
    return held


def _compiled_by(kernel: str) -> object:
    by_nvrtc = kernel in registry.KERNELS and registry.KERNELS[kernel].backend == "cuda"
    return card.code_digest(), by_nvrtc and backends.load("cuda.compiler").version()
