"""A frozen module's matrices: their names, the format that stores them, and the kernel's strips."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru.backends import cpu
from fastgru.backends.cpu.strips import LARGEST_BYTE, Stored, unpack

FORMAT = 1  # of what `state_dict` and pickle store
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)
MOST_INT8_INPUTS = (1 << 17) - 1  # the sum of more could overflow 32 bits

_FORMAT_KEY = "frozen_format"


class Slot(NamedTuple):
    """The place of one matrix."""

    suffix: str  # what follows "weight" in PyTorch's name for it, such as "_ih_l0"
    units: int
    inputs: int
    gates: int = 3  # or 1, in a linear layer

    def unpack(self, strips: Tensor) -> Stored:
        return unpack(strips, self.units, self.inputs, self.gates)

    def keys(self, prefix: str) -> tuple[str, str, str]:
        """Those of the fields of `Stored`. Under its own keys, PyTorch would load raw integers."""
        weight, bias, scale = (f"{prefix}frozen_{field}{self.suffix}" for field in Stored._fields)
        return weight, bias, scale


def save(slots: Sequence[Slot], strips: Sequence[Tensor], prefix: str) -> dict[str, Tensor]:
    """The entries of a `state_dict`."""
    entries = {prefix + _FORMAT_KEY: torch.tensor(FORMAT)}
    for slot, matrix in zip(slots, strips, strict=True):
        pairs = zip(slot.keys(prefix), slot.unpack(matrix), strict=True)
        entries |= {key: tensor for key, tensor in pairs if tensor is not None}
    return entries


def load(slots: Sequence[Slot], entries: dict[str, Tensor], prefix: str) -> list[Tensor]:
    """The strips that `save` was given. Removes their entries, and raises if one is wrong."""
    if (version := entries.pop(prefix + _FORMAT_KEY, None)) is None:
        raise ValueError(f"{prefix}{_FORMAT_KEY} is missing")
    if int(version) != FORMAT:
        raise ValueError(
            f"these weights are frozen in format {int(version)}, and this release of fastgru "
            f"reads format {FORMAT}"
        )
    return [cpu.pack(_take(slot, entries, prefix), slot.gates) for slot in slots]


def _take(slot: Slot, entries: dict[str, Tensor], prefix: str) -> Stored:
    def tensor(key: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        found = entries.pop(key, None)
        if not isinstance(found, Tensor):
            raise ValueError(f"{key} is missing")
        if found.shape != shape or found.dtype not in dtypes:
            raise ValueError(
                f"{key} must have the shape {list(shape)} and be {' or '.join(map(str, dtypes))}, "
                f"got {list(found.shape)} and {found.dtype}"
            )
        return found.detach().cpu()

    (weight_key, bias_key, scale_key), outputs = slot.keys(prefix), slot.gates * slot.units
    weight = tensor(weight_key, (outputs, slot.inputs), *DTYPES)
    bias = tensor(bias_key, (outputs,), torch.float32)
    if weight.itemsize == 2 and not weight.isfinite().all():
        raise ValueError(f"{weight_key} is damaged: freeze makes only finite 16-bit weights")
    if weight.dtype is not torch.int8:
        if scale_key in entries:
            raise ValueError(
                f"{weight_key} has a scale, so it must be torch.int8, got {weight.dtype}"
            )
        return Stored(weight, bias)
    if weight.min() < -LARGEST_BYTE or slot.inputs > MOST_INT8_INPUTS:
        raise ValueError(f"{weight_key} is damaged: freeze does not make such int8 weights")
    scale = tensor(scale_key, (outputs,), torch.float32)
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"{scale_key} is damaged: a scale must be finite and not negative")
    return Stored(weight, bias, scale)
