"""Launch the loss's kernels, on logits that are given or that are made a chunk at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.backends.gpu.program import NULL, Program
from fastgru.backends.gpu.sizes import ceil_div
from fastgru.backends.loss_interface import Targets, new_layer_gradients
from fastgru.backends.torch import loss as stock_loss
from fastgru.backends.triton import loss_kernels
from fastgru.backends.triton.launch import INTERPRETED, Kernel
from fastgru.backends.triton.tiles import padded

_WIDEST_BLOCK = 4096
_SMALLEST_TILE = 512  # logits a program, and a warp; narrow rows share one
_CHUNK_LOGITS = 1 << 26
# Each chunk reads and writes the weight's whole gradient, so its logits may be as large as that.
_ROWS_A_FEATURE = 2


class Loss:
    """For logits of one shape: a matrix with any strides, or else more axes, made dense."""

    def __init__(self, options: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> None:
        self.options, self._kind = options, (device, dtype)
        self._programs: dict[Any, Program] = {}  # a saved-tensor hook may change the strides

    def forward(self, logits: Tensor, classes: Tensor, lengths: Tensor | None) -> Any:
        """The loss and the statistics."""
        if INTERPRETED:  # it skips device asserts
            flat = classes.flatten()
            chosen = flat[stock_loss.live_rows(Targets(flat, lengths, *self.options))]
            if (bad := chosen[(chosen < 0) | (chosen >= logits.shape[-1])]).numel():
                raise IndexError(f"Target {int(bad[0])} is out of bounds")
        if (program := self._programs.get(key := (logits.stride(), _alignment(logits)))) is None:
            program = self._programs[key] = self._record_forward(logits)
        return program.run(logits, classes, lengths)

    def backward(self, grad: Tensor, _: Any, logits: Tensor, *saved: Any) -> Sequence[Tensor]:
        classes, _, stats = saved
        return self.gradient(logits, classes, stats, grad)[:1]

    def gradient(
        self, logits: Tensor, *rest: Tensor, in_place: bool = False, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`rest` is the classes, the statistics and the loss's gradient. Also return the rows of
        `hidden` with zeros where masked."""
        key = (
            logits.stride(),
            _alignment(logits),
            in_place,
            0 if hidden is None else hidden.shape[-1],
        )
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._record_backward(logits, *key[2:])
        return program.run(logits, *rest, hidden)

    def _record_forward(self, logits: Tensor) -> Program:
        program, kernel, named = self._begin("row_losses", logits)
        count, reduction = named["count"], self.options[-1]
        named["targets"], named["lengths"] = program.given(2)
        loss = program.new((count,) if reduction == "none" else (), torch.float32)
        stats = program.new((3 * count + 1,), torch.float32)
        named.update(stats=stats, result=loss, losses=loss if reduction == "none" else NULL)
        kernel.add(program, (ceil_div(count, kernel.constants["ROWS"]), 1, 1), named)
        if reduction != "none":
            _reducer(reduction == "mean").add(program, (1, 1, 1), named)
        return program.returns(loss, stats)

    def _record_backward(self, logits: Tensor, in_place: bool, features: int) -> Program:
        program, kernel, named = self._begin("row_gradients", logits)
        count, sizes = named["count"], kernel.constants
        named.update(zip(("targets", "stats", "scales", "hidden"), program.given(4), strict=True))
        named["out"] = named["logits"] if in_place else program.new(logits.shape)
        named["scale_stride"] = int(self.options[-1] == "none")
        tiles = ceil_div(count, sizes["ROWS"]) * ceil_div(named["classes"], sizes["BLOCK"])
        kernel.add(program, (tiles, 1, 1), named)
        named["live"] = program.new((count, features)) if features else NULL
        if features:
            grid = (ceil_div(count * features, _WIDEST_BLOCK), 1, 1)
            _row_masker(program.dtype, features).add(program, grid, named)
        return program.returns(named["out"], named["live"])

    def _begin(self, name: str, logits: Tensor) -> tuple[Program, Kernel, dict[str, Any]]:
        program, (*leading, classes) = Program(*self._kind, _alignment(logits)), logits.shape
        steps, ignore_index, smoothing, _ = self.options
        row_stride, class_stride = logits.stride() if logits.dim() == 2 else (classes, 1)
        # Whole vectors can be loaded only if every row starts and ends on one.
        multiple = next(size for size in (8, 4, 1) if (classes | row_stride) % size == 0)
        block = min(_WIDEST_BLOCK, padded(classes))
        kernel = _kernel(name, program.dtype, block, multiple, class_stride == 1, smoothing != 0)
        named = {
            "logits": program.given(1, strided=logits.dim() == 2)[0],
            "count": math.prod(leading),
            "classes": classes,
            "row_stride": row_stride,
            "class_stride": class_stride,
            "smoothing": smoothing,
            "steps": steps,
            "ignore_index": ignore_index,
        }
        return program, kernel, named


def _alignment(logits: Tensor) -> int:
    """Logits are too large to copy for the sake of their address."""
    return math.gcd(logits.data_ptr(), 16)


class KeptLogits:
    """A linear loss that keeps its logits. Forward never reads masked rows, so it masks nothing."""

    def __init__(self, options: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> None:
        self.options, self._loss = options, Loss(options, device, dtype)

    def forward(self, *operands: Any) -> Sequence[Tensor]:
        logits = F.linear(*operands[:-2])
        return *self._loss.forward(logits, operands[-2], operands[-1]), logits

    def backward(self, grad: Tensor, needs: Sequence[bool], *saved: Any) -> Sequence[Any]:
        hidden, weight, *_, classes, _, stats, logits = saved
        # A masked row's gradient is zero, but zero times NaN is not.
        found, live = self._loss.gradient(
            logits, classes, stats, grad, hidden=hidden if needs[1] else None
        )
        rows = found.view(-1, len(weight))
        return (
            found.matmul(weight) if needs[0] else None,
            rows.t().mm(live) if needs[1] else None,
            rows.sum(0) if needs[-1] and len(needs) == 3 else None,
        )[: len(needs)]


@functools.lru_cache(maxsize=1024)
def _loss_for(shape: torch.Size, *arguments: Any) -> Loss:
    return Loss(*arguments)


def loss_forward(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    loss = _loss_for(logits.shape, targets[2:], logits.device, logits.dtype)
    return loss.forward(logits, targets.classes, targets.lengths)


def loss_backward(
    logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor, in_place: bool = False
) -> Tensor:
    loss = _loss_for(logits.shape, targets[2:], logits.device, logits.dtype)
    return loss.gradient(logits, targets.classes, stats, grad, in_place=in_place)[0]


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
    classes = torch.where(live, targets.classes, targets.ignore_index)
    count = len(hidden)
    most = max(_ROWS_A_FEATURE * hidden.shape[1], _CHUNK_LOGITS // len(weight))
    size = ceil_div(count, ceil_div(count, most))  # even chunks
    buffer = hidden.new_empty(size, len(weight))
    losses = hidden.new_empty(count, dtype=torch.float32)
    # In float16 a mean's factor would underflow, so there it comes last, in float32.
    factor = 1 / live.sum().clamp_min(1).float() if targets.reduction == "mean" else None
    late = factor is not None and hidden.dtype == torch.float16
    if scale is None:
        scale = (losses.new_ones(1) if factor is None or late else factor).repeat(count)
    grads = new_layer_gradients(hidden, weight, needs)
    grad_hidden, grad_weight, grad_bias = grads

    for start in range(0, count, size):
        part = slice(start, start + size)
        rows = hidden[part]
        chunk = Targets(classes[part], None, 1, targets.ignore_index, targets.smoothing, "none")
        logits = buffer[: len(rows)]
        if bias is None:
            torch.mm(rows, weight.t(), out=logits)
        else:
            torch.addmm(bias, rows, weight.t(), out=logits)
        losses[part], stats = loss_forward(logits, chunk)
        if any(needs):
            loss_backward(logits, chunk, stats, scale[part], in_place=True)
        if grad_hidden is not None:
            _add_product(grad_hidden[part], logits, weight, keep=False)
        if grad_weight is not None:
            _add_product(grad_weight, logits.t(), rows, keep=start > 0)
        if grad_bias is not None:
            _add_product(grad_bias[None], logits.new_ones(1, len(rows)), logits, keep=start > 0)

    if factor is None:
        return losses if targets.reduction == "none" else losses.sum(), grads
    return losses.sum() * factor, [g.mul_(factor) if late and g is not None else g for g in grads]


def _add_product(out: Tensor, a: Tensor, b: Tensor, keep: bool) -> None:
    """Add `a @ b` to the float32 `out`, or replace it."""
    if a.is_cuda and a.dtype != out.dtype:  # only CUDA has a product that widens its result
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(keep), out=out)
    else:
        out.addmm_(a.float(), b.float(), beta=int(keep))


@functools.cache
def _kernel(
    name: str, dtype: torch.dtype, block: int, multiple: int, dense: bool, smooth: bool
) -> Kernel:
    constants = {
        "ROWS": max(1, _SMALLEST_TILE // block),
        "BLOCK": block,
        "MULTIPLE": multiple,
        "DENSE": dense,
        "SMOOTH": smooth,
    }
    warps = min(max(1, block // _SMALLEST_TILE), 2 * dtype.itemsize)
    # Debugging keeps the assert.
    return Kernel(getattr(loss_kernels, name), dtype, constants, num_warps=warps, debug=True)


@functools.cache
def _reducer(mean: bool) -> Kernel:
    constants = {"BLOCK": 8192, "MEAN": mean}
    return Kernel(loss_kernels.reduce_losses, torch.float32, constants, num_warps=16)


@functools.cache
def _row_masker(dtype: torch.dtype, features: int) -> Kernel:
    constants = {"FEATURES": features, "BLOCK": _WIDEST_BLOCK}
    return Kernel(loss_kernels.zero_masked_rows, dtype, constants, num_warps=8)
