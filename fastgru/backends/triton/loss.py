"""Launch the loss's kernels, on logits that are given or that are made a chunk at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgru.backends.gpu.program import NULL, Program
from fastgru.backends.loss_interface import Targets, new_layer_gradients, stats_size
from fastgru.backends.sizes import POSITIONS, STEPS, ceil_div
from fastgru.backends.torch import loss as stock_loss
from fastgru.backends.triton import loss_kernels
from fastgru.backends.triton.launch import INTERPRETED, Kernel
from fastgru.backends.triton.tiles import padded

_WIDEST_BLOCK = 4096
_SMALLEST_TILE = 512  # logits per program and per warp; narrow rows share a tile
_CHUNK_LOGITS = 1 << 26
# Each chunk reads and writes the weight's whole gradient, so its logits may be as large as that.
_ROWS_PER_FEATURE = 2
_MOST_PROGRAMS = 1024


class _Logits(NamedTuple):
    """What a program depends on, which is not the number of rows."""

    classes: int
    strides: tuple[int, int] | None  # of a matrix; logits of more axes are made dense
    alignment: int  # logits are too large to copy for the sake of their address
    dtype: torch.dtype
    device: torch.device
    smoothing: float
    reduction: str
    weighted: bool


def _describe(logits: Tensor, targets: Targets) -> tuple[object, ...]:
    """The fields of `_Logits`. A plain tuple is quicker to make, and this runs on every call."""
    return (
        logits.shape[-1],
        logits.stride() if logits.dim() == 2 else None,
        math.gcd(logits.data_ptr(), 16),
        logits.dtype,
        logits.device,
        targets.smoothing,
        targets.reduction,
        targets.class_weight is not None,
    )


def loss_forward(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    classes, lengths, class_weight, ignore_index, _, _ = targets
    if INTERPRETED:  # it skips device asserts
        chosen = classes.flatten()[stock_loss.live_rows(targets)]
        if (bad := chosen[(chosen < 0) | (chosen >= logits.shape[-1])]).numel():
            raise IndexError(f"Target {int(bad[0])} is out of bounds")
    program = _forward_program(_describe(logits, targets), ignore_index)
    sizes = 1 if lengths is None else classes.shape[1], classes.numel()
    return program.run(logits, classes, class_weight, lengths, sizes=sizes)


def loss_backward(logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor) -> Tensor:
    rows, _ = backward_and_live_rows(logits, targets, stats, grad, None)
    return rows if logits.dim() == 2 else rows.view_as(logits)


def backward_and_live_rows(
    logits: Tensor,
    targets: Targets,
    stats: Tensor,
    grad: Tensor,
    hidden: Tensor | None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """Two matrices: the logits' gradient, and the rows of `hidden` with zeros where masked."""
    features = 0 if hidden is None else hidden.shape[-1]
    program = _backward_program(_describe(logits, targets), features, in_place)
    given = logits, targets.classes, targets.class_weight, stats, grad, hidden
    return program.run(*given, sizes=(1, targets.classes.numel()))


@functools.lru_cache(_MOST_PROGRAMS)
def _forward_program(described: tuple[object, ...], ignore_index: int) -> Program:
    logits = _Logits._make(described)
    program, kernel, named = _begin("row_losses", logits)
    (lengths,), reduced = program.given(1), logits.reduction != "none"
    loss = program.new(() if reduced else (POSITIONS,), torch.float32)
    stats = program.new((stats_size(POSITIONS),), torch.float32)
    named.update(lengths=lengths, steps=STEPS, ignore_index=ignore_index)
    named.update(stats=stats, result=loss, losses=NULL if reduced else loss)
    kernel.add(program, (ceil_div(POSITIONS, kernel.constants["ROWS"]), 1, 1), named)
    if reduced:
        _reducer(logits.reduction == "mean", logits.weighted).add(program, (1, 1, 1), named)
    return program.returns(loss, stats)


@functools.lru_cache(_MOST_PROGRAMS)
def _backward_program(described: tuple[object, ...], features: int, in_place: bool) -> Program:
    logits = _Logits._make(described)
    program, kernel, named = _begin("row_gradients", logits)
    sizes = kernel.constants
    named["stats"], named["scales"], named["hidden"] = program.given(3)
    named["out"] = named["logits"] if in_place else program.new((POSITIONS, logits.classes))
    named["scale_stride"] = int(logits.reduction == "none")
    tiles = ceil_div(POSITIONS, sizes["ROWS"]) * ceil_div(logits.classes, sizes["BLOCK"])
    kernel.add(program, (tiles, 1, 1), named)
    named["live"] = program.new((POSITIONS, features)) if features else NULL
    if features:
        grid = (ceil_div(POSITIONS * features, _WIDEST_BLOCK), 1, 1)
        _row_masker(program.dtype, features).add(program, grid, named)
    return program.returns(named["out"], named["live"])


def _begin(name: str, logits: _Logits) -> tuple[Program, Kernel, dict[str, Any]]:
    """A program that is given the logits, the classes and the class weights."""
    program = Program(logits.device, logits.dtype, logits.alignment)
    classes, is_matrix = logits.classes, logits.strides is not None
    row_stride, class_stride = logits.strides or (classes, 1)
    # Whole vectors can be loaded only if every row starts and ends on one.
    multiple = next(size for size in (8, 4, 1) if (classes | row_stride) % size == 0)
    block, smooth = min(_WIDEST_BLOCK, padded(classes)), logits.smoothing != 0
    dense = class_stride == 1
    kernel = _kernel(name, logits.dtype, block, multiple, dense, smooth, logits.weighted)
    (values,), (targets, class_weight) = program.given(1, strided=is_matrix), program.given(2)
    named = {
        "logits": values,
        "targets": targets,
        "class_weight": class_weight,
        "count": POSITIONS,
        "classes": classes,
        "row_stride": row_stride,
        "class_stride": class_stride,
        "smoothing": logits.smoothing,
    }
    return program, kernel, named


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    scale: Tensor | None,
    needs: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    # Masked rows are zeroed, not dropped: counting the live ones would wait for the GPU.
    live = stock_loss.live_rows(targets)
    hidden = torch.where(live.unsqueeze(1), hidden, 0)
    classes = torch.where(live, targets.classes.flatten(), targets.ignore_index)
    count = len(hidden)
    most = max(_ROWS_PER_FEATURE * hidden.shape[1], _CHUNK_LOGITS // len(weight))
    size = ceil_div(count, ceil_div(count, most))  # even chunks
    buffer = hidden.new_empty(size, len(weight))
    losses = hidden.new_empty(count, dtype=torch.float32)
    factor = 1 / stock_loss.divisor(targets, live).float() if targets.reduction == "mean" else None
    early, late = factor, None
    if factor is not None and hidden.dtype == torch.float16:
        # One over the number of rows would underflow in float16, so it comes last, in float32.
        weighted = targets.class_weight is not None
        late = 1 / live.sum().clamp_min(1).float() if weighted else factor
        early = factor / late if weighted else None
    if scale is None:
        scale = (losses.new_ones(1) if early is None else early).repeat(count)
    grads = new_layer_gradients(hidden, weight, needs)
    grad_hidden, grad_weight, grad_bias = grads

    for start in range(0, count, size):
        part = slice(start, start + size)
        rows = hidden[part]
        chunk = targets._replace(classes=classes[part], lengths=None, reduction="none")
        logits = buffer[: len(rows)]
        if bias is None:
            torch.mm(rows, weight.t(), out=logits)
        else:
            torch.addmm(bias, rows, weight.t(), out=logits)
        losses[part], stats = loss_forward(logits, chunk)
        if any(needs):
            backward_and_live_rows(logits, chunk, stats, scale[part], None, in_place=True)
        if grad_hidden is not None:
            _add_product(grad_hidden[part], logits, weight, keep=False)
        if grad_weight is not None:
            _add_product(grad_weight, logits.t(), rows, keep=start > 0)
        if grad_bias is not None:
            _add_product(grad_bias[None], logits.new_ones(1, len(rows)), logits, keep=start > 0)

    if factor is None:
        return losses if targets.reduction == "none" else losses.sum(), grads
    return losses.sum() * factor, [g if g is None or late is None else g.mul_(late) for g in grads]


def _add_product(out: Tensor, a: Tensor, b: Tensor, keep: bool) -> None:
    """Add `a @ b` to the float32 `out`, or replace it."""
    if a.is_cuda and a.dtype != out.dtype:  # only CUDA has a product that widens its result
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(keep), out=out)
    else:
        out.addmm_(a.float(), b.float(), beta=int(keep))


@functools.cache
def _kernel(
    name: str,
    dtype: torch.dtype,
    block: int,
    multiple: int,
    dense: bool,
    smooth: bool,
    weighted: bool,
) -> Kernel:
    constants = {
        "ROWS": max(1, _SMALLEST_TILE // block),
        "BLOCK": block,
        "MULTIPLE": multiple,
        "DENSE": dense,
        "SMOOTH": smooth,
        "WEIGHTED": weighted,
    }
    warps = min(max(1, block // _SMALLEST_TILE), 2 * dtype.itemsize)
    # Without `debug`, Triton drops the assert that checks the targets.
    return Kernel(getattr(loss_kernels, name), dtype, constants, num_warps=warps, debug=True)


@functools.cache
def _reducer(mean: bool, weighted: bool) -> Kernel:
    constants = {"BLOCK": 8192, "MEAN": mean, "WEIGHTED": weighted}
    return Kernel(loss_kernels.reduce_losses, torch.float32, constants, num_warps=16)


@functools.cache
def _row_masker(dtype: torch.dtype, features: int) -> Kernel:
    constants = {"FEATURES": features, "BLOCK": _WIDEST_BLOCK}
    return Kernel(loss_kernels.zero_masked_rows, dtype, constants, num_warps=8)
