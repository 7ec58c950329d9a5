"""The times that `tune` has measured on the user's card, with today's code."""

import functools
import json
import math
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from fastgru import caches
from fastgru.backends.gpu import card
from fastgru.backends.interface import Call

CUDNN = "cudnn"
DTYPES = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
_SIZES = ("steps", "batch", "input_size", "hidden", "directions", "layers")
_FIELDS = ("training", "ragged", *_SIZES)  # of `Call`, as a file has them
_NEAR = 3.0  # in units of `_distance`; a measurement further away says little about a call


class Table(NamedTuple):
    path: Path
    passed: dict[str, dict[str, bool]]  # by precision, whether each checked kernel passed
    entries: dict[Call, dict[str, float]]  # seconds per call, for cuDNN and each kernel

    def add(self, call: Call, kernel: str, stock: float, ours: float) -> None:
        """Each kernel runs beside cuDNN in its own process, so only their ratio carries over."""
        seconds = self.entries.setdefault(call, {})
        seconds[kernel] = seconds.setdefault(CUDNN, stock) * ours / stock

    def write(self) -> None:
        rows = [
            {"precision": precision_of(call), "seconds": seconds}
            | {name: getattr(call, name) for name in _FIELDS}
            for call, seconds in self.entries.items()
        ]
        content = {"code": card.code_digest(), "passed": self.passed, "entries": rows}
        caches.write(self.path, json.dumps(content).encode())

    def nearest(self, call: Call) -> Call | None:
        """The measured call that says most about this one."""
        distances = {
            measured: distance
            for measured in self.entries
            if precision_of(measured) == precision_of(call)
            and measured.training == call.training
            and cudnn_persists(measured) == cudnn_persists(call)
            and (distance := _distance(measured, call)) <= _NEAR
        }
        return min(distances, key=distances.__getitem__, default=None)


def cudnn_persists(call: Call) -> bool:
    """Whether cuDNN walks all steps in one launch, which makes it several times faster."""
    small = call.hidden <= (128 if call.training else 192)
    return small and not call.ragged and call.dtype != torch.bfloat16


def precision_of(call: Call) -> str:
    tf32 = call.tf32 and call.dtype == torch.float32
    return "tf32" if tf32 else str(call.dtype).removeprefix("torch.")


def users_path(device: torch.device) -> Path:
    name = re.sub(r"[^a-z0-9.]+", "-", card.identify(device).name.lower()).strip("-")
    version = ".".join(torch.__version__.split(".")[:2])
    return caches.directory("tables", "FASTGRU_TABLES") / f"{name}_torch-{version}.json"


@functools.cache
def find(device: torch.device) -> Table:
    """The user's table for this card. It is empty if there is none, or if other code made it."""
    path = users_path(device)
    found = Table(path, {}, {})
    try:
        content = json.loads(path.read_bytes())
        if content.get("code") != card.code_digest():
            return found
        for row in content["entries"]:
            numbers = (*(row[name] for name in _SIZES), *row["seconds"].values())
            if not all(0 < number < math.inf for number in numbers):
                raise ValueError(f"impossible entry {row}")
            fields, precision = {name: row[name] for name in _FIELDS}, row["precision"]
            call = Call(device, DTYPES[precision], tf32=precision == "tf32", **fields)
            found.entries[call] = row["seconds"]
        found.passed.update({name: dict(kernels) for name, kernels in content["passed"].items()})
    except OSError:
        pass
    except (ValueError, LookupError, TypeError, AttributeError):
        message = f"fastgru ignores the table {path}, which is damaged"
        warnings.warn(f"{message}. `python -m fastgru tune` writes a new one.", stacklevel=2)
        return Table(path, {}, {})
    return found


def _distance(one: Call, other: Call) -> float:
    """A weighted sum of log2 ratios. The hidden size matters most, and the input size least."""
    return (
        2 * abs(math.log2(one.hidden / other.hidden))
        + abs(math.log2(one.batch * one.directions / (other.batch * other.directions)))
        + abs(math.log2(one.steps / other.steps)) / 2
        + abs(math.log2(one.input_size / other.input_size)) / 4
        + abs(math.log2(one.layers / other.layers))
        + 2 * (one.ragged != other.ragged)
    )
