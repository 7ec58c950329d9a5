"""The host's time for a call on a GPU, real or simulated, and with changing lengths on a CPU too.

tests/card/python -m benchmarks.host_time
"""

import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

import fastgru
from benchmarks.lengths import draw_lengths, pack
from benchmarks.pages import duration, fill, table
from fastgru.cli.info import describe_cpu
from fastgru.tuning.workloads import running

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/results/host-time.json", ROOT / "docs/gpu-kernels.md"
MODES = ("inference", "training")
ROUNDS, CALLS = 31, 20  # too few calls to fill a card's queue of launches, which would block
HIDDEN = 32
LONGEST, ROWS = 60, 16  # of a batch whose rows differ in length

Call = Callable[[], object]


def _in_mode(mode: str, forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Call:
    if mode == "inference":
        return forward
    grad = torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def _seconds(mode: str, *rounds_of_each: Sequence[Sequence[Call]]) -> list[float]:
    """Each contender's median seconds a call. They take turns, so that all meet the same noise."""

    def seconds_of(calls: Sequence[Call]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    with torch.set_grad_enabled(mode == "training"):
        rounds = [list(map(seconds_of, turns)) for turns in zip(*rounds_of_each, strict=True)]
    return [median(each) for each in zip(*rounds, strict=True)]


class Nothing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.detach())
    backward = staticmethod(lambda ctx, grad: grad)


def fixed_shapes() -> dict[str, list[float]]:
    """Seconds in each mode, at sizes so small that a real card keeps up with the host."""

    def new(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float16, device="cuda", requires_grad=True)

    def measure(forward: Callable[[], Tensor], *leaves: Tensor) -> list[float]:
        calls = {mode: _in_mode(mode, forward, leaves) for mode in MODES}
        return [_seconds(mode, [[call] * CALLS] * ROUNDS)[0] for mode, call in calls.items()]

    found, x = {}, new(4, 2, HIDDEN)
    for kernel, layers in itertools.product(("rowwise", "cluster", "grid"), (1, 4)):
        gru = fastgru.GRU(HIDDEN, HIDDEN, layers, dtype=x.dtype, device=x.device)
        with running(kernel, "float16"):
            name = f"`{kernel}`, {layers} layer{'s' * (layers > 1)}"
            found[name] = measure(lambda gru=gru: gru(x)[0], x, *gru.parameters())
    target, weight, bias = x.new_zeros(4, 2, dtype=torch.int64), new(8, HIDDEN), new(8)
    found["`masked_cross_entropy`"] = measure(partial(fastgru.masked_cross_entropy, x, target), x)
    linear = partial(fastgru.linear_cross_entropy, x, weight, target, bias)
    found["`linear_cross_entropy`"] = measure(linear, x, weight, bias)
    found["for scale: an empty autograd function"] = measure(partial(Nothing.apply, x), x)
    return found


def changing_lengths(device: torch.device, form: str, mode: str) -> list[float]:
    """Seconds for a batch that is repeated, and for one whose lengths are new.

    Both are timed on the same draws, since on a CPU the lengths also decide the arithmetic.
    """
    gru = fastgru.GRU(HIDDEN, HIDDEN, device=device)
    weights, values = list(gru.parameters()), torch.randn(LONGEST * ROWS, HIDDEN, device=device)

    def call_on(lengths: Tensor, positions: int, packing: list[Tensor]) -> Call:
        if form == "packed":
            given: Any = PackedSequence(values[:positions], *packing)
            forward = lambda: gru(given)[0].data  # noqa: E731
        else:
            given = values.view(LONGEST, ROWS, HIDDEN)[: lengths.max()]
            forward = lambda: gru(given, lengths=lengths)[0]  # noqa: E731
        grad = torch.ones_like(given.data)
        train = lambda: torch.autograd.grad(forward(), weights, grad)  # noqa: E731
        return forward if mode == "inference" else train

    def new_round() -> list[Call]:
        drawn = draw_lengths(CALLS, LONGEST, ROWS)
        return [
            call_on(row, *packed) for row, packed in zip(drawn, pack(drawn, device), strict=True)
        ]

    rounds = [new_round() for _ in range(ROUNDS)]
    new, repeated = _seconds(mode, rounds, rounds)  # the second turn has just seen its batches
    return [repeated, new]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU; tests/card/python gives it a simulated one")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    fixed, changing = fixed_shapes(), {}
    for place, form, mode in itertools.product(("GPU", "CPU"), ("packed", "padded"), MODES):
        device = torch.device("cuda" if place == "GPU" else "cpu")
        with fastgru.backend("cuda" if place == "GPU" else "cpu"):
            changing[f"{place}, {form}, {mode}"] = changing_lengths(device, form, mode)

    commit = subprocess.check_output(["git", "describe", "--always"], cwd=ROOT, text=True).strip()
    card = ("a simulated " if "SIMULATED_CARD" in os.environ else "") + torch.cuda.get_device_name()
    machine = f"GPU: {card}. CPU: {describe_cpu()}. torch {torch.__version__}; fastgru at {commit}."
    record = {"machine": machine, "inference, training": fixed, "repeated, new": changing}
    RESULTS.write_text(json.dumps(record, indent=1) + "\n")
    calls = table(["call", *MODES], ([name, *map(duration, both)] for name, both in fixed.items()))
    rows = (
        [name, duration(repeated), duration(new), f"{new / repeated:.2f}"]
        for name, (repeated, new) in changing.items()
    )
    lengths = table(["call", "repeated lengths", "new lengths", "ratio"], rows)
    fill(PAGE, {"host time": f"{machine}\n\n{calls}\n\n{lengths}"})


if __name__ == "__main__":
    main()
