"""Draws the lengths of batches, since real training seldom meets the same ones twice."""

import torch
from torch import Tensor


def draw_lengths(count: int, steps: int, batch: int) -> Tensor:
    """`count` rows of lengths, each uniform from 1 to `steps`."""
    return torch.randint(1, steps + 1, (count, batch))


def pack(lengths: Tensor, device: torch.device) -> list[tuple[int, list[Tensor]]]:
    """For each row of lengths, its positions and the fields of a `PackedSequence` after `data`."""
    orders = lengths.argsort(dim=1, descending=True)
    indices = zip(orders.to(device), orders.argsort(dim=1).to(device), strict=True)
    sizes = [(row > torch.arange(int(row.max()))[:, None]).sum(1) for row in lengths]
    return [(int(each.sum()), [each, *both]) for each, both in zip(sizes, indices, strict=True)]
