"""Cross-entropy over rows of logits: one read forward, one read and one write backward."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgru.backends.triton.launch import Kernel, or_null
from fastgru.backends.triton.primitives import is_given, load_float, loop_bound, store_float
from fastgru.backends.triton.tiles import ceil_div, padded
from fastgru.seam import Targets

_WIDEST_BLOCK = 4096
_SMALLEST_TILE = 2048  # logits a program; narrow rows share one


def loss_forward(logits: Tensor, targets: Targets) -> Tensor:
    rows, classes = logits.shape
    stats = logits.new_empty((4, rows), dtype=torch.float32)
    kernel = _kernel_for("row_losses", logits, targets)
    kernel.launch(
        logits.device,
        (ceil_div(rows, kernel.constants["ROWS"]), 1, 1),
        (logits, targets.classes, stats, or_null(targets.lengths, torch.int64)),
        (*_sizes(logits, targets), targets.steps, targets.ignore_index),
    )
    if logits.is_cpu:  # the interpreter skips device asserts
        chosen = targets.classes[stats[1] != 0]
        if (bad := chosen[(chosen < 0) | (chosen >= classes)]).numel():
            raise IndexError(f"Target {int(bad[0])} is out of bounds for {classes} classes")
    return stats


def loss_backward(
    logits: Tensor, targets: Targets, stats: Tensor, scale: Tensor, out: Tensor
) -> None:
    rows, classes = logits.shape
    kernel = _kernel_for("row_gradients", logits, targets)
    tiles = ceil_div(rows, kernel.constants["ROWS"]) * ceil_div(classes, kernel.constants["BLOCK"])
    kernel.launch(
        logits.device,
        (tiles, 1, 1),
        (logits, targets.classes, stats.contiguous(), scale, out),
        (*_sizes(logits, targets), scale.stride(0)),
    )


def product(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
) -> None:
    if out.dtype != a.dtype and not a.is_cuda:  # only CUDA has a product that widens its result
        a, b = a.to(out.dtype), b.to(out.dtype)
    addend = out if accumulate else bias
    if out.dtype == a.dtype:
        if addend is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(addend.to(out.dtype), a, b, out=out)
    elif addend is None:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        torch.addmm(out if accumulate else out.copy_(addend), a, b, out_dtype=out.dtype, out=out)


def _sizes(logits: Tensor, targets: Targets) -> tuple[float, ...]:
    return (*logits.shape, *logits.stride(), float(targets.smoothing))


def _kernel_for(name: str, logits: Tensor, targets: Targets) -> Kernel:
    classes = logits.shape[1]
    row_stride, class_stride = logits.stride()
    # Whole vectors can be loaded only if every row starts and ends on one.
    multiple = next(size for size in (8, 4, 1) if (classes | row_stride) % size == 0)
    block = min(_WIDEST_BLOCK, padded(classes))
    return _kernel(name, block, multiple, class_stride == 1, targets.smoothing != 0)


@functools.cache
def _kernel(name: str, block: int, multiple: int, dense: bool, smooth: bool) -> Kernel:
    constants = {
        "ROWS": max(1, _SMALLEST_TILE // block),
        "BLOCK": block,
        "MULTIPLE": multiple,
        "DENSE": dense,
        "SMOOTH": smooth,
    }
    function = {"row_losses": row_losses, "row_gradients": row_gradients}[name]
    warps = 8 if block == _WIDEST_BLOCK else 4
    return Kernel(function, constants, num_warps=warps, debug=True)  # debug keeps the assert


@triton.jit
def row_losses(
    logits: tl.tensor,
    targets: tl.tensor,
    stats: tl.tensor,
    lengths: tl.tensor,
    count: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    smoothing: tl.float32,
    steps: tl.int64,
    ignore_index: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    DENSE: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    classes = _known_multiple(classes, MULTIPLE)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    target = tl.load(targets + rows, mask=present, other=0)
    live = present & (target != ignore_index)
    if is_given(lengths):
        live &= rows % steps < tl.load(lengths + rows // steps, mask=present, other=0)
    valid = (target >= 0) & (target < classes)
    tl.device_assert(valid | ~live, "fastgru: a target is outside [0, classes)")
    starts = logits + rows * _known_multiple(row_stride, MULTIPLE)

    # Sums are relative to `shift`: the maximum so far, or 0 while that is minus infinity.
    maximum = tl.full((ROWS,), float("-inf"), tl.float32)
    shift = tl.zeros((ROWS,), tl.float32)
    exponentials = tl.zeros((ROWS, BLOCK), tl.float32)
    differences = tl.zeros((ROWS,), tl.float32)
    for start in range(0, loop_bound(classes), BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        mask = live[:, None] & (columns < classes)
        values = load_float(starts[:, None] + _strided(columns, class_stride, DENSE), mask)
        values = tl.where(mask, values, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(values, 1))
        new_shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        shifted = values - new_shift[:, None]
        exponentials = exponentials * tl.exp(maximum - new_shift)[:, None] + tl.exp(shifted)
        if SMOOTH:
            differences += (shift - new_shift) * start + tl.sum(tl.where(mask, shifted, 0.0), 1)
        maximum, shift = new_maximum, new_shift

    log_sum = tl.log(tl.sum(exponentials, 1))
    chosen = load_float(starts + _strided(target, class_stride, DENSE), live & valid)
    loss = log_sum - (chosen - maximum)
    if SMOOTH:
        loss = (1.0 - smoothing) * loss + smoothing * (log_sum - differences / classes)
    results = (tl.where(valid, loss, float("nan")), 1.0, maximum, log_sum)
    for stat in tl.static_range(4):
        tl.store(stats + rows, tl.where(live, results[stat], 0.0), mask=present)
        stats += count


@triton.jit
def row_gradients(
    logits: tl.tensor,
    targets: tl.tensor,
    stats: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    smoothing: tl.float32,
    scale_stride: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    DENSE: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    classes = _known_multiple(classes, MULTIPLE)
    blocks = tl.cdiv(classes, BLOCK).to(tl.int32)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    present = rows < count
    live = load_float(stats + count + rows, present) != 0
    maximum = load_float(stats + count + count + rows, present)
    log_sum = load_float(stats + count + count + count + rows, present)
    scale = load_float(scales + rows * scale_stride, present)
    target = tl.load(targets + rows, mask=present, other=0)

    starts = logits + rows * _known_multiple(row_stride, MULTIPLE)
    values = load_float(starts + _strided(columns, class_stride, DENSE), live & (columns < classes))
    wanted = tl.where(columns == target, 1.0, 0.0)
    if SMOOTH:
        wanted = wanted * (1.0 - smoothing) + smoothing / classes.to(tl.float32)
    grad = tl.where(live, (tl.exp(values - maximum - log_sum) - wanted) * scale, 0.0)
    store_float(out + rows * classes + columns, grad, present & (columns < classes))


@triton.jit
def _known_multiple(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """The same size, in a form from which the compiler can tell its divisor."""
    return size // MULTIPLE * MULTIPLE


@triton.jit
def _strided(columns: tl.tensor, stride: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    return columns if DENSE else columns * stride
