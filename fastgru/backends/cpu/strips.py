"""A frozen weight matrix: the form that is stored, and the strips that the kernel reads.

The strips are laid out for one width of vector; csrc/core/packed.h describes them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

LARGEST_BYTE = 127  # and -127 the smallest, so that two products fit in 16 bits
_BLOCK_UNITS, _BLOCK_INPUTS = 8, 4


class Stored(NamedTuple):
    """The same on every processor."""

    weight: Tensor  # (gates * hidden, depth), in float32, 16 bits or int8
    bias: Tensor  # float32
    scale: Tensor | None = None  # float32, in int8 alone: the factor of each row of `weight`

    @staticmethod
    def of(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> "Stored":
        if dtype is not torch.int8:
            return Stored(weight.to(dtype), bias)
        scale = weight.abs().amax(1) / LARGEST_BYTE
        steps = (weight / scale.unsqueeze(1)).nan_to_num(0).round()
        return Stored(steps.clamp(-LARGEST_BYTE, LARGEST_BYTE).to(dtype), bias, scale)

    def dequantized(self) -> Tensor:
        return self.weight.float() if self.scale is None else self.weight * self.scale.unsqueeze(1)


def _headers(dtype: torch.dtype) -> int:
    return 3 if dtype is torch.int8 else 1


def one_lane_strips(stored: Stored, gates: int) -> Tensor:
    """For where there is no kernel. With one lane, a strip is a row behind its header."""
    weight, bias, scale = stored
    header = torch.stack([bias] if scale is None else [bias, scale, torch.zeros_like(scale)], 1)
    per_lane = 4 // weight.itemsize
    rows = torch.cat(
        [header.view(weight.dtype), F.pad(weight, (0, -weight.shape[1] % per_lane))], 1
    )
    return (
        rows.view(gates, len(rows) // gates, rows.shape[1] // per_lane, per_lane)
        .transpose(0, 1)
        .flatten(0, 1)
    )


def _read_sparse(vectors: Tensor, strips: int, depth: int) -> tuple[Tensor, Tensor]:
    """The headers of sparse strips, and their weights as (strips, lanes, inputs with padding).

    Every size follows from the shapes, so that a compiler can trace this.
    """
    lanes, headers = vectors.shape[1] * vectors.itemsize // 4, _headers(vectors.dtype)
    abreast, block_vectors = math.ceil(lanes / _BLOCK_UNITS), vectors.itemsize
    starts_at = 1 + strips * headers
    lines_at = starts_at + math.ceil((strips + 1) / lanes)
    blocks = 2 * lanes * (len(vectors) - lines_at) // (2 * lanes * block_vectors + abreast)
    columns_at = lines_at + blocks * block_vectors

    ends = vectors[starts_at:lines_at].flatten().view(torch.int32)[1 : strips + 1]
    owners = torch.bucketize(torch.arange(blocks, device="cpu"), ends, right=True).unsqueeze(1)
    columns = vectors[columns_at:].flatten().view(torch.uint16)[: blocks * abreast].long()
    lines = vectors[lines_at:columns_at]
    if vectors.dtype is not torch.int8:
        lines = lines.view(blocks, _BLOCK_INPUTS, lanes).transpose(1, 2)
    block = (lanes // abreast, _BLOCK_INPUTS)
    weight = vectors.new_zeros(strips, abreast, math.ceil(depth / _BLOCK_INPUTS) + 1, *block)
    places = owners, torch.arange(abreast, device="cpu"), columns.view(blocks, abreast)
    weight[places] = lines.reshape(blocks, abreast, *block)
    return (
        vectors[1:starts_at].view(strips, headers, -1),
        weight.transpose(2, 3).flatten(3).flatten(1, 2),
    )


def unpack(strips: Tensor, hidden: int, depth: int, gates: int = 3) -> Stored:
    lanes, headers = strips.shape[2] * strips.itemsize // 4, _headers(strips.dtype)

    def matrix(part: Tensor, together: int, columns: int) -> Tensor:
        split = part.reshape(len(part) // gates, gates, -1, lanes, together).permute(1, 0, 3, 2, 4)
        by_gate = split.flatten(3).flatten(1, 2)[:, :hidden, :columns]
        return by_gate.flatten(0, 1).clone(memory_format=torch.contiguous_format)

    if strips.shape[1] == 1 and depth:
        header, lines = _read_sparse(strips.squeeze(1), gates * math.ceil(hidden / lanes), depth)
        together = lines.shape[2]
    else:
        header, lines = strips[:, :headers], strips[:, headers:]
        together = 4 if strips.dtype is torch.int8 else 1
    bias, *rest = matrix(header.view(torch.float32), 1, 2).unbind(1)
    weight = matrix(lines, together, depth)
    return Stored(weight, bias.clone(), rest[0].clone() if rest else None)
