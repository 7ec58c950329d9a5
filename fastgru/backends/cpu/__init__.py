"""The C++ backend. The extension reads any strides and checks every tensor that it is given."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastgru._torch import thread_pool
from fastgru.backends.cpu.stack import NativeStack, saved_floats
from fastgru.backends.cpu.strips import Stored, one_lane_strips
from fastgru.backends.interface import Call
from fastgru.backends.loss_interface import Targets, as_rows, new_layer_gradients

extension: Any = None
problem: str | None = None
try:
    extension = importlib.import_module("fastgru._cpu")
    extension.use_thread_pool(thread_pool(), False)
except ImportError as error:
    _note = Path(__file__).parents[2] / "build_problem.txt"
    _cause = _note.read_text().strip() if _note.exists() else error
    problem = f"the C++ extension is not available: {_cause}"


def describe_saved(call: Call, positions: int) -> tuple[int, torch.dtype]:
    return saved_floats(call, positions), torch.float32


def prepare(call: Call, kernel: str) -> NativeStack:
    return NativeStack(extension, call, kernel)


def pack(matrix: Stored, gates: int = 3) -> Tensor:
    """A frozen matrix as the strips that this processor reads. A linear layer has one gate."""
    if not extension or not matrix.weight.numel():  # no kernel serves a layer without inputs
        return one_lane_strips(matrix, gates)
    weight, *rest = (part if part is None else part.contiguous() for part in matrix)
    strips = matrix.weight.new_empty(extension.packed_shape(weight, gates))
    extension.pack(weight, *rest, strips, gates)
    return strips


def linear(x: Tensor, strips: Tensor, outputs: int) -> Tensor:
    """A frozen linear layer's float32 output for the matrix `x`, which may not be empty."""
    output = x.new_empty(x.shape[0], outputs, dtype=torch.float32)
    extension.linear(x, strips, output, get_num_threads())
    return output


def loss_forward(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    loss, stats = targets.new_loss(), targets.new_stats()
    extension.loss_forward(as_rows(logits), _dense(targets), stats, loss, get_num_threads())
    return loss, stats


def loss_backward(logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor) -> Tensor:
    out = logits.new_empty(*logits.shape)
    extension.loss_backward(
        as_rows(logits), _dense(targets), stats.contiguous(), grad, as_rows(out), get_num_threads()
    )
    return out


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    scale: Tensor | None,
    needs: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    loss, grads = targets.new_loss(), new_layer_gradients(hidden, weight, needs)
    extension.linear_loss(
        hidden, weight, bias, _dense(targets), scale, loss, *grads, get_num_threads()
    )
    return loss, grads


def _dense(targets: Targets) -> Targets:
    """The same targets as the extension reads them: contiguous, with at most two axes."""
    classes, lengths, class_weight, ignore_index, smoothing, reduction = targets
    return Targets(
        (classes if classes.dim() <= 2 else classes.flatten()).contiguous(),
        None if lengths is None else lengths.contiguous(),
        None if class_weight is None else class_weight.contiguous(),
        ignore_index,
        smoothing,
        reduction,
    )
