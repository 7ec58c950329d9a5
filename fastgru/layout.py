"""Checks a call's lengths, packing and resets, and turns them into a `Layout`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru.dispatch import context
from fastgru.seam import Layout

Lengths = Tensor | Sequence[int]


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`; an upload does not wait for it."""
    if tensor.is_cpu and device.type == "cuda" and context.readable(tensor) is tensor:
        # A pinned copy of our own: the caller may overwrite the original straight away.
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device)


def check_lengths(
    lengths: Lengths, batch: int, steps: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return the lengths on `device`, and on the host too if `nn.GRU` could pack by them."""
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, dtype=None if batch else torch.int64, device="cpu")
    if not is_integer(lengths):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths must hold one value for each of {batch} rows, got shape {list(lengths.shape)}"
        )
    # Our own copy, since backward reads it after the caller may have refilled theirs.
    lengths = lengths.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    plain = context.readable(lengths)
    if plain is None:
        inside = lengths == lengths.clamp(0, steps)
        context.assert_later(inside, "lengths must lie between 0 and the number of steps")
        return _send(lengths, device), None
    shortest, longest = map(int, plain.aminmax()) if batch else (0, 0)
    if shortest < 0 or longest > steps:
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of the input, "
            f"got {shortest if shortest < 0 else longest}"
        )
    return _send(lengths, device), lengths if shortest > 0 and device.type != "meta" else None


def packed_layout(packed: PackedSequence) -> Layout:
    data, given, *orders = packed
    if given.dim() != 1 or given.dtype is not torch.int64 or not (steps := given.shape[0]):
        raise RuntimeError("batch_sizes must be a non-empty 1-D int64 tensor")
    readable, positions = context.readable(given) is not None, data.shape[0]
    in_numpy = readable and not context.obstacle((given,))  # several times faster at these sizes
    arrays: Any = np if in_numpy else torch
    sizes: Any = given.numpy() if in_numpy else given
    ends, batch = sizes.cumsum(0), int(sizes[0])
    if readable and (sizes[-1] < 1 or (sizes[1:] > sizes[:-1]).any()):
        raise RuntimeError(f"batch_sizes must be positive and never grow, got {sizes.tolist()}")
    if readable and batch > positions:
        raise RuntimeError(f"the packed lengths name {batch} rows, but the data has {positions}")
    rows = np.arange(batch) if in_numpy else torch.arange(batch, device="cpu")
    lengths = arrays.searchsorted(-sizes, -rows)
    if readable and ends[-1] != positions:
        raise RuntimeError(
            f"the packed lengths {lengths.tolist()} add up to {int(ends[-1])} steps, but the data "
            f"holds {positions}; was a length larger than the padded input?"
        )
    for indices in orders:
        if indices is not None and indices.shape != (batch,):
            raise RuntimeError(f"the packed input has {batch} rows but {len(indices)} indices")
    both = arrays.concatenate([ends - sizes, lengths])
    both = _send(torch.from_numpy(both) if in_numpy else both, data.device)
    return Layout(steps, batch, *both.split_with_sizes((steps, batch)))


def check_reset(reset: Tensor, input: Tensor, bidirectional: bool) -> Tensor:
    """Return `reset` on the input's device, still in the input's own order of axes."""
    if bidirectional:
        raise ValueError("reset cannot be used with a bidirectional GRU")
    if not isinstance(reset, Tensor) or reset.dtype is not torch.bool:
        raise TypeError(f"reset must be a bool tensor, got {getattr(reset, 'dtype', type(reset))}")
    if reset.shape != input.shape[:-1]:
        raise ValueError(
            f"reset must be shaped like the input without its last axis, {list(input.shape[:-1])}; "
            f"got {list(reset.shape)}"
        )
    return _send(reset, input.device)
