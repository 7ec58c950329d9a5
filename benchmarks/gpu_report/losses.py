"""Jobs that check the losses on the card, and time them beside stock's."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastgru
from benchmarks.gpu_report.speed import peak_bytes
from fastgru.checking.comparison import FLOAT32_LIMIT, relative_error
from fastgru.checking.isolation import Record, attempt
from fastgru.tuning.timing import race
from fastgru.tuning.workloads import DTYPES

Loss = Callable[..., Tensor]


def check_losses(
    device: torch.device, precisions: list[str], classes: list[int], huge: bool
) -> Iterator[Record]:
    with fastgru.backend("triton"):
        for precision in precisions:
            for count in classes:
                for linear in (False, True):
                    label = {"precision": precision, "classes": count, "linear": linear}
                    yield attempt(label, _loss_accuracy, DTYPES[precision], count, linear, device)
        if huge:
            yield attempt({"check": "more than 2^31 logits"}, _huge_loss, device)


def check_bad_target(device: torch.device) -> Iterator[Record]:
    """Alone in its process, as a device assert spoils the CUDA context."""
    logits, target = torch.zeros(2, 5, device=device), torch.tensor([1, 5], device=device)
    with fastgru.backend("triton"):
        try:
            loss = float(fastgru.masked_cross_entropy(logits, target))
        except (IndexError, RuntimeError) as error:
            message = str(error)
            yield {"passed": "assert" in message or "out of bounds" in message, "raised": message}
        else:
            yield {"passed": False, "loss": loss}


def exercise_loss(device: torch.device) -> Iterator[Record]:
    with fastgru.backend("triton"):
        for classes in (201, 5000):
            yield _loss_accuracy(torch.float16, classes, False, device)


def time_losses(device: torch.device, sizes: list[list[int]], seconds: float) -> Iterator[Record]:
    for rows, classes in sizes:
        for precision in ("float32", "bfloat16") if device.type == "cuda" else ("float32",):
            label = {"precision": precision, "rows": rows, "classes": classes}
            yield attempt(label, _time_loss, DTYPES[precision], rows, classes, device, seconds)


def time_others(device: torch.device, seconds: float) -> Iterator[Record]:
    """The linear loss and the cell, beside stock's."""
    layers = [(640, 200, 32), (4096, 32_000, 512), (16_384, 128_000, 1024)]
    for sizes in layers if device.type == "cuda" else [(2, 11, 4)]:
        label = {"name": "linear_cross_entropy", "sizes": sizes}
        yield attempt(label, _time_linear_loss, *sizes, device, seconds)
    yield attempt({"name": "GRUCell", "sizes": (16, 64)}, _time_cell, 16, 64, device, seconds)


def _with_gradients(loss: Loss, *leaves: Tensor) -> list[Tensor]:
    leaves = tuple(leaf.detach().requires_grad_() for leaf in leaves)
    value = loss(*leaves)
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def _loss_accuracy(dtype: torch.dtype, classes: int, linear: bool, device: torch.device) -> Record:
    torch.manual_seed(0)
    lengths = torch.tensor([7, 0, 3], device=device)
    target = torch.randint(classes, (3, 7), device=device)
    masked = target.masked_fill(torch.arange(7, device=device) >= lengths[:, None], -100)
    shapes = [(3, 7, 24), (classes, 24), (classes,)] if linear else [(3, 7, classes)]
    leaves = [torch.randn(shape, device=device).to(dtype) for shape in shapes]

    def stock(*leaves: Tensor) -> Tensor:
        logits = F.linear(*leaves) if linear else leaves[0]
        return F.cross_entropy(logits.flatten(0, 1), masked.flatten(), label_smoothing=0.1)

    def ours(first: Tensor, *rest: Tensor) -> Tensor:
        if not linear:
            return fastgru.masked_cross_entropy(first, target, lengths, label_smoothing=0.1)
        weight, bias = rest
        return fastgru.linear_cross_entropy(
            first, weight, target, bias, lengths, label_smoothing=0.1
        )

    exact = _with_gradients(stock, *(leaf.double() for leaf in leaves))
    error = relative_error(_with_gradients(ours, *leaves), exact)
    limit = FLOAT32_LIMIT
    if dtype != torch.float32:
        limit = 2 * relative_error(_with_gradients(stock, *leaves), exact)
    return {"passed": error <= limit, "error": error, "limit": limit}


def _huge_loss(device: torch.device) -> Record:
    """The last rows lie past 32-bit offsets."""
    rows, classes = 2**15 + 8, 2**16
    logits = torch.randn(rows, classes, dtype=torch.bfloat16, device=device)
    target = torch.randint(classes, (rows,), device=device)
    ours = partial(fastgru.masked_cross_entropy, target=target, reduction="sum")
    stock = partial(F.cross_entropy, target=target[-4:], reduction="sum")
    losses = ours(logits, reduction="none")[-4:]
    grad = _with_gradients(ours, logits)[1][-4:]
    exact_loss, exact_grad = _with_gradients(stock, logits[-4:].double())
    errors = relative_error([losses.sum()], [exact_loss]), relative_error([grad], [exact_grad])
    rounding = torch.finfo(torch.bfloat16).eps / 2
    return {"passed": errors[0] <= FLOAT32_LIMIT and errors[1] <= rounding, "errors": errors}


def _time_loss(
    dtype: torch.dtype, rows: int, classes: int, device: torch.device, seconds: float
) -> Record:
    logits = torch.randn(rows, classes, dtype=dtype, device=device, requires_grad=True)
    target = torch.randint(classes, (rows,), device=device)
    copy, on_gpu = torch.empty_like(logits), device.type == "cuda"

    def stock(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target)

    def step(loss: Loss) -> object:
        return torch.autograd.grad(loss(logits, target), logits)

    torch.compiler.reset()
    compiled = torch.compile(stock, dynamic=False, backend="inductor" if on_gpu else "eager")
    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(step, fastgru.masked_cross_entropy),
        "stock": partial(step, stock),
        "compiled": partial(step, compiled),
        "copy": partial(copy.copy_, logits.detach()),
    }
    with contextlib.nullcontext() if on_gpu else fastgru.backend("triton"):
        times = race(contenders, device, seconds)
    # The loss reads the logits twice and writes a gradient; a copy reads and writes once.
    return {"seconds": times, "share_of_copy_bandwidth": 1.5 * times["copy"] / times["ours"]}


def _time_linear_loss(
    rows: int, classes: int, features: int, device: torch.device, seconds: float
) -> Record:
    layer = [torch.randn(count, features, device=device).bfloat16() for count in (rows, classes)]
    target = torch.randint(classes, (rows,), device=device)
    losses: dict[str, Loss] = {
        "ours": lambda hidden, weight: fastgru.linear_cross_entropy(hidden, weight, target),
        "stock": lambda hidden, weight: F.cross_entropy(F.linear(hidden, weight), target),
    }
    calls = {name: partial(_with_gradients, loss, *layer) for name, loss in losses.items()}
    record: Record = {"seconds": race(dict(calls), device, seconds)}
    if device.type == "cuda":
        record["peak_bytes"] = {name: peak_bytes(call, device) for name, call in calls.items()}
    return record


@torch.no_grad()
def _time_cell(batch: int, hidden: int, device: torch.device, seconds: float) -> Record:
    x = torch.randn(batch, hidden, device=device)
    kinds = {"ours": fastgru.GRUCell, "stock": torch.nn.GRUCell}
    calls = {
        name: partial(kind(hidden, hidden, device=device), x, x) for name, kind in kinds.items()
    }
    return {"seconds": race(dict(calls), device, seconds)}
