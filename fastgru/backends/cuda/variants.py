"""The compile-time shape of each kernel: threads, cluster size, and where the weights lie."""

from typing import NamedTuple

import torch

FORMATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "tf32"}
MMA_ARCH = 80
CLUSTER_ARCH = 90
ROWWISE_HIDDEN = 128  # the largest whose weights fit in a block's registers as float32
FRAGMENT_BYTES = 16  # a lane's share of one mma's weights

_CLUSTER_ROWS = 8
# (hidden units a block, blocks a cluster), smallest first. The backward walk needs even clusters.
_SHAPES = ((32, 1), (64, 1), (96, 1), (128, 1), (32, 6), (32, 8), (64, 6), (64, 8))

# How many fragments a thread's registers hold beside the rest of a step, by threads a block.
_REGISTER_FRAGMENTS = {128: 42, 256: 46, 384: 24, 512: 16}
_PADDING_FRAGMENTS = 4  # what the bounds checks cost, in a cluster whose last units are padding


class KernelError(RuntimeError):
    """NVRTC or the driver cannot build, load or launch a kernel."""


class Variant(NamedTuple):
    """One compilation of `csrc/cuda/{source}.cu`."""

    source: str
    dtype: torch.dtype
    threads: int
    blocks: int = 1
    shared_fragments: int = 0  # a thread, in dynamic shared memory
    hidden: int = 0
    units: int = 0  # hidden units a block
    rows: int = 0  # of the batch, for each cluster
    probe: str = ""

    @property
    def entry(self) -> str:
        return f"fastgru_{self.source}"

    @property
    def dynamic_shared_bytes(self) -> int:
        return self.shared_fragments * self.threads * FRAGMENT_BYTES

    @property
    def macros(self) -> list[str]:
        values = {**self._asdict(), "format": FORMATS[self.dtype]}
        del values["source"], values["dtype"], values["rows"]
        return [f"-DFASTGRU_{name.upper()}={value}" for name, value in values.items()]


def max_hidden(kernel: str, dtype: torch.dtype, arch: int) -> int:
    """The largest hidden size whose weights fit on a card of that architecture."""
    if kernel == "rowwise":
        return ROWWISE_HIDDEN
    return 128 if arch < CLUSTER_ARCH else 1024 // dtype.itemsize


def walk_variant(kernel: str, walk: str, dtype: torch.dtype, hidden: int) -> Variant:
    """The `forward` or `backward` walk, for a hidden size up to `max_hidden`."""
    units, blocks = next(shape for shape in _SHAPES if shape[0] * shape[1] >= hidden)
    source = f"{kernel}_{walk}"
    if kernel == "rowwise":  # two lanes share a unit, unless one warp holds them all
        threads = units if units == 32 else 2 * units
        return Variant(source, dtype, threads, hidden=hidden, units=units, rows=1)
    threads = units * _CLUSTER_ROWS // 2
    fragments = 3 * units * (units * blocks) * dtype.itemsize // (threads * FRAGMENT_BYTES)
    room = _REGISTER_FRAGMENTS[threads]
    if blocks > 1 and hidden < units * blocks:
        room -= _PADDING_FRAGMENTS
    in_shared = max(0, fragments - room)
    return Variant(source, dtype, threads, blocks, in_shared, hidden, units, _CLUSTER_ROWS)
