"""Checks a call's lengths or packing, and makes a `Layout` for the code that needs one."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch
from fastgru.backends.interface import Layout

Lengths = Tensor | Sequence[int]


class Ragged(NamedTuple):
    """What a plan knows about input whose rows differ in length."""

    steps: int
    batch: int
    packed: bool
    packable: bool = True  # `nn.GRU` could pack by the lengths


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def refuse_if_captured(tensor: Tensor, name: str, device: torch.device) -> None:
    if tensor.is_cpu and device.type == "cuda" and not is_compiling():  # noqa: SIM102
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"a CUDA graph would replay the values that {name} has now, since it is on the "
                f"host; put it on {device}"
            )


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`; an upload does not wait for it."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda" and _torch.readable(tensor) is tensor:
        # A pinned copy of our own: the caller may overwrite the original straight away.
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return staged.to(device, non_blocking=True)
    return tensor.to(device)


def check_lengths(
    lengths: Lengths, batch: int, steps: int, device: torch.device
) -> tuple[Tensor, bool]:
    """Return an int64 copy, since backward reads it after the caller may have refilled theirs,
    and whether `nn.GRU` could pack by it."""
    if isinstance(lengths, Tensor):
        refuse_if_captured(lengths, "lengths", device)
    else:
        lengths = torch.tensor(lengths, dtype=None if batch else torch.int64, device="cpu")
    if not is_integer(lengths):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths must hold one value for each of {batch} rows, got shape {list(lengths.shape)}"
        )
    lengths = lengths.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    plain = _torch.readable(lengths)
    if plain is None:
        inside = lengths == lengths.clamp(0, steps)
        _torch.assert_later(inside, "lengths must lie between 0 and the number of steps")
        return lengths, False
    shortest, longest = map(int, plain.aminmax()) if batch else (0, 0)
    if shortest < 0 or longest > steps:
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of the input, "
            f"got {shortest if shortest < 0 else longest}"
        )
    return lengths, shortest > 0 and device.type != "meta"


def check_packed(packed: PackedSequence) -> Ragged:
    data, given, *orders = packed
    if data.dim() != 2:
        raise RuntimeError(f"packed input must have 2 dimensions, got {data.dim()}")
    if given.dim() != 1 or given.dtype is not torch.int64 or not (steps := given.shape[0]):
        raise RuntimeError("batch_sizes must be a non-empty 1-D int64 tensor")
    if (readable := _torch.readable(given)) is None:
        batch = int(given[0])
    else:
        sizes, positions = readable.tolist(), data.shape[0]
        if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
            raise RuntimeError(f"batch_sizes must be positive and never grow, got {sizes}")
        if (batch := sizes[0]) > positions:
            raise RuntimeError(
                f"the packed lengths name {batch} rows, but the data has {positions}"
            )
        if sum(sizes) != positions:
            raise RuntimeError(
                f"the packed lengths {_lengths_of(sizes)} add up to {sum(sizes)} steps, but the "
                f"data holds {positions}; was a length larger than the padded input?"
            )
    for indices in orders:
        if indices is not None and indices.shape != (batch,):
            raise RuntimeError(f"the packed input has {batch} rows but {len(indices)} indices")
    return Ragged(steps, batch, True)


def _lengths_of(sizes: list[int]) -> list[int]:
    lengths: list[int] = []
    for step in range(len(sizes), 0, -1):
        if (ending := sizes[step - 1] - len(lengths)) > 0:
            lengths += [step] * ending
    return lengths


def packed_layout(batch_sizes: Tensor, batch: int, device: torch.device) -> Layout:
    if (readable := _torch.readable(batch_sizes)) is None:
        lengths = torch.searchsorted(-batch_sizes, -torch.arange(batch, device="cpu"))
        both = torch.cat([batch_sizes.cumsum(0) - batch_sizes, lengths])
    else:  # at these sizes, lists are faster than tensor operations
        sizes = readable.tolist()
        values = array("q", [0, *accumulate(sizes[:-1]), *_lengths_of(sizes)])
        both = torch.frombuffer(values, dtype=torch.int64)
    return Layout(*send(both, device).split_with_sizes((batch_sizes.shape[0], batch)))
