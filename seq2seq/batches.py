"""Sentences as padded tensors, in batches of like length."""

from array import array
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from seq2seq.text import PAD

_ENCODED_AT_ONCE = 50_000
_TOKENS_A_ROW = 128  # batches of longer sentences get fewer rows, which bounds their memory
_BATCHES_A_POOL = 100


class Batch(NamedTuple):
    """Sentences as (batch, steps), each ending in <eos>, and their lengths."""

    source: Tensor
    source_lengths: Tensor
    target: Tensor
    target_lengths: Tensor


class Sentences:
    """Token numbers of many sentences in one array."""

    def __init__(self, encoded: Iterable[list[int]]) -> None:
        tokens, lengths = array("i"), array("q")
        for sentence in encoded:
            tokens.extend(sentence)
            lengths.append(len(sentence))
        self.tokens, self.lengths = np.asarray(tokens), np.asarray(lengths)
        self.starts = self.lengths.cumsum() - self.lengths

    @classmethod
    def encode(cls, text: list[str], encode: Callable[[list[str]], list[list[int]]]) -> Self:
        """Encode in parts, since Python's lists take ten times the memory of the array."""
        starts = range(0, len(text), _ENCODED_AT_ONCE)
        return cls(chain.from_iterable(encode(text[i : i + _ENCODED_AT_ONCE]) for i in starts))

    def padded(self, rows: np.ndarray, steps: int | None = None) -> tuple[Tensor, Tensor]:
        lengths = self.lengths[rows]
        positions = np.arange(steps or lengths.max())
        tokens = self.tokens.take(self.starts[rows, None] + positions, mode="clip")
        padded = np.where(positions < lengths[:, None], tokens, PAD)
        return torch.from_numpy(padded).long(), torch.from_numpy(lengths)


def group_by_length(lengths: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Row numbers in batches of like length, shortest first."""
    order = np.argsort(lengths, kind="stable")
    groups = []
    while len(order):
        longest = int(lengths[order[:batch_size][-1]])
        count = max(1, min(batch_size, batch_size * _TOKENS_A_ROW // longest))
        groups.append(order[:count])
        order = order[count:]
    return groups


class EncodedPairs:
    def __init__(self, sources: Sentences, targets: Sentences) -> None:
        self.sources, self.targets = sources, targets
        self.lengths = np.maximum(sources.lengths, targets.lengths)

    def batch(self, rows: np.ndarray, device: torch.device) -> Batch:
        """Lengths stay on the host, where reading them waits for nothing."""
        source, source_lengths = self.sources.padded(rows)
        target, target_lengths = self.targets.padded(rows)
        source, target = (side.to(device, non_blocking=True) for side in (source, target))
        return Batch(source, source_lengths, target, target_lengths)

    def shuffled(self, batch_size: int, generator: np.random.Generator) -> list[np.ndarray]:
        """One epoch. Sorting within random pools keeps padding low and batch mates varied."""
        order = generator.permutation(len(self.lengths))
        pool_size = batch_size * _BATCHES_A_POOL
        groups = [
            pool[rows]
            for pool in np.split(order, range(pool_size, len(order), pool_size))
            for rows in group_by_length(self.lengths[pool], batch_size)
        ]
        return [groups[index] for index in generator.permutation(len(groups))]
