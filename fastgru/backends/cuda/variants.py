"""The compile-time shape of each kernel: threads, cluster size, and where the weights lie."""

import math
from typing import NamedTuple

import torch

from fastgru.backends.gpu.card import Card
from fastgru.backends.interface import PLAIN, Call, Form

FORMATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "tf32"}
OLDEST_ARCH = 70
MMA_ARCH = 80
CLUSTER_ARCH = 90
ROWWISE_HIDDEN = 128  # the largest whose weights fit in a block's registers as float32
RING_SLOTS = 18  # ring.cuh says why
FRAGMENT_BYTES = 16  # a lane's share of one mma's weights

_MAX_POSITIONS = 2**31 - 1  # the kernels number them in 32 bits; their byte offsets have 64

# `rowwise` projects its input where that is no dearer than loading the projection, or where all
# steps' multiplications take about as long as a launch.
_FREE_FEATURES, _MOST_FEATURES, _FEATURES_A_LAUNCH = 8, 64, 2048

_TILE_ROWS, _TILE_UNITS = 8, 16  # of one mma
_TF32_HIDDEN = 256  # the most that a cluster holds as TF32, which has more range than scales give
# (hidden units a block, blocks a cluster), smallest first. The backward pass needs even clusters.
_SHAPES = ((32, 1), (64, 1), (96, 1), (128, 1), (32, 6), (32, 8), (64, 6), (64, 8))

# How many fragments a thread's registers hold beside the rest of a step, by threads a block.
_REGISTER_FRAGMENTS = {128: 42, 256: 46, 384: 24, 512: 16}
_PADDING_FRAGMENTS = 4  # what the bounds checks cost, in a cluster whose last units are padding
_FACTOR_FRAGMENTS = 3  # and what each of decay, hold and the recurrent mask costs

_PERSISTENT_HIDDEN = 2048  # a warp loads its whole share of the state at once
_PERSISTENT_WARPS = 8
_PERSISTENT_REGISTERS = 172  # of a thread, for the weights and the operand
_SUMS_BYTES = 512  # a warp's, for one tile
_RESERVED_BYTES = 1024  # of shared memory, which ptxas may count as the kernel's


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
    form: Form = PLAIN
    projects: int = 0  # if it projects its input itself: the most features that it takes
    scaled: bool = False  # float32 is multiplied as float16 with scales, in place of TF32
    cooperative: bool = False  # all its blocks must be on the card at once
    row_tiles: int = 0  # the most of a task of `persistent`
    gates_at_once: int = 1  # whose gradients it loads together
    probe: str = ""

    @property
    def entry(self) -> str:
        return f"fastgru_{self.source}"

    @property
    def dynamic_shared_bytes(self) -> int:
        return self.shared_fragments * self.threads * FRAGMENT_BYTES

    @property
    def macros(self) -> list[str]:
        values = {**self._asdict(), **self.form._asdict(), "format": FORMATS[self.dtype]}
        values["ring_slots"] = RING_SLOTS
        del values["source"], values["dtype"], values["form"]
        return [
            f"-DFASTGRU_{name.upper()}={int(value) if isinstance(value, bool) else value}"
            for name, value in values.items()
        ]


class Geometry(NamedTuple):
    """How one layer's pass is launched."""

    variant: Variant
    grid: tuple[int, int]  # blocks
    exchange_bytes: int = 0
    rows: int = 0  # of the batch, in a task of `persistent`


def geometry(kernel: str, which: str, call: Call, card: Card) -> Geometry:
    """For the `forward` or `backward` pass. Raises why, if the kernel cannot serve the call."""
    if call.dtype not in FORMATS:
        raise KernelError(f"the {kernel} kernel does not compute in {call.dtype}")
    if not call.form.reset_after:
        raise KernelError(f"the {kernel} kernel does not serve reset_after=False")
    if call.steps * call.batch > _MAX_POSITIONS:
        raise KernelError(f"the {kernel} kernel takes at most {_MAX_POSITIONS} steps times rows")
    if kernel != "rowwise" and call.dtype == torch.float32 and not call.tf32:
        raise KernelError(f"the {kernel} kernel multiplies float32 as TF32, which is switched off")
    oldest = OLDEST_ARCH if kernel == "rowwise" and call.dtype != torch.bfloat16 else MMA_ARCH
    if card.arch < oldest:
        raise KernelError(
            f"in {call.dtype} the {kernel} kernel needs sm_{oldest} or later, not sm_{card.arch}"
        )
    if call.hidden > (most := max_hidden(kernel, card)):
        raise KernelError(f"on this card the {kernel} kernel holds hidden sizes up to {most}")
    variant = Variant(f"{kernel}_{which}", call.dtype, 0, hidden=call.hidden, form=call.form)
    return _GEOMETRIES[kernel](variant._replace(scaled=is_scaled(call, kernel)), call, card)


def is_scaled(call: Call, kernel: str) -> bool:
    """Whether float32 is multiplied as float16 with scales, since TF32 would not fit on chip."""
    too_large = kernel == "persistent" or (kernel == "cluster" and call.hidden > _TF32_HIDDEN)
    return call.dtype == torch.float32 and too_large


def max_hidden(kernel: str, card: Card) -> int:
    """The largest hidden size; a card may lack the shared memory for some below it."""
    if kernel == "rowwise":
        return ROWWISE_HIDDEN
    if kernel == "cluster":
        return 128 if card.arch < CLUSTER_ARCH else 512
    return min(_PERSISTENT_HIDDEN, 2 * _TILE_UNITS * card.processors)


def _rowwise(variant: Variant, call: Call, card: Card) -> Geometry:
    units = 32 * math.ceil(call.hidden / 32)
    threads = units if units == 32 else 2 * units  # two lanes share a unit, but in a lone warp
    features = max(_FREE_FEATURES, min(_MOST_FEATURES, _FEATURES_A_LAUNCH // call.steps))
    if variant.source.endswith("forward") and call.input_size <= features:
        variant = variant._replace(projects=_MOST_FEATURES)
    return Geometry(variant._replace(threads=threads, units=units), (call.batch, call.directions))


def _cluster(variant: Variant, call: Call, card: Card) -> Geometry:
    units, blocks = next(shape for shape in _SHAPES if shape[0] * shape[1] >= call.hidden)
    threads = units * _TILE_ROWS // 2
    itemsize = 2 if variant.scaled else call.dtype.itemsize
    fragments = 3 * units * (units * blocks) * itemsize // (threads * FRAGMENT_BYTES)
    room = _REGISTER_FRAGMENTS[threads] - _displaced_fragments(variant, card)
    if blocks > 1 and call.hidden < units * blocks:
        room -= _PADDING_FRAGMENTS
    # The rest of shared memory, as in cluster_forward.cu; the backward pass needs no more.
    row_bytes = units * blocks * itemsize + 32 + variant.scaled * units * blocks // 2
    buffer_bytes = _TILE_ROWS * row_bytes + 6 * units // _TILE_UNITS * _SUMS_BYTES + 16
    most = (card.shared_bytes - min(2, blocks) * buffer_bytes) // (threads * FRAGMENT_BYTES)
    in_shared = max(0, fragments - max(1, room))
    if in_shared > most + 1:  # the registers can take one more
        raise _no_room(call)
    variant = variant._replace(
        threads=threads, blocks=blocks, units=units, shared_fragments=min(in_shared, most)
    )
    return Geometry(variant, (math.ceil(call.batch / _TILE_ROWS) * blocks, call.directions))


def _no_room(call: Call) -> KernelError:
    return KernelError(f"this card cannot hold the weights of hidden size {call.hidden} on chip")


def _displaced_fragments(variant: Variant, card: Card) -> int:
    """How many fewer the registers hold than in a plain step in 16 bits."""
    factors = variant.form.decay + variant.form.hold + variant.form.recurrent_mask
    scales = 4 + 2 * variant.cooperative + 4 * (card.arch > CLUSTER_ARCH)  # found with ptxas
    return _FACTOR_FRAGMENTS * factors + scales * variant.scaled


def _persistent(variant: Variant, call: Call, card: Card) -> Geometry:
    """Small blocks have shorter steps. Large ones leave room for more groups, to share the rows."""
    variant = variant._replace(threads=32 * _PERSISTENT_WARPS, cooperative=True)
    batch_tiles = math.ceil(call.batch / _TILE_ROWS)
    options = []
    for units in (_TILE_UNITS, 2 * _TILE_UNITS):
        passes = {
            source: _placed(variant._replace(source=source, units=units), card)
            for source in ("persistent_forward", "persistent_backward")
        }
        groups = card.processors // math.ceil(call.hidden / units)
        if groups and all(placed.row_tiles for placed in passes.values()):
            turns = math.ceil(batch_tiles * call.directions / groups)
            options.append((turns, units, groups, passes[variant.source]))
    if not options:
        raise _no_room(call)
    _, units, groups, variant = min(options)

    if groups >= call.directions:
        groups -= groups % call.directions
    side_by_side = max(1, groups // call.directions)
    turns = math.ceil(batch_tiles / (side_by_side * variant.row_tiles))
    task_tiles = math.ceil(batch_tiles / (side_by_side * turns))
    tasks = math.ceil(batch_tiles / task_tiles) * call.directions
    groups, blocks = min(groups, tasks), math.ceil(call.hidden / units)

    # As in persistent.cuh.
    record_words = 64 * (1 if variant.source.endswith("forward") else 3) + 8 * variant.scaled
    records = groups * task_tiles * blocks * units // _TILE_UNITS
    exchange_bytes = 4 * RING_SLOTS * records * record_words
    return Geometry(variant, (blocks, groups), exchange_bytes, task_tiles * _TILE_ROWS)


def _placed(variant: Variant, card: Card) -> Variant:
    """With its weights in registers and shared memory, and the rows that the rest has room for."""
    forward, tiles = variant.source.endswith("forward"), variant.units // _TILE_UNITS
    slices = math.ceil(variant.hidden / (_TILE_UNITS * _PERSISTENT_WARPS))  # of a warp
    gates_at_once = 1 if forward or slices > 8 else 3
    operand_registers = slices * (2 * gates_at_once + variant.scaled)
    sums = 12 * (tiles - 1) * (forward and variant.scaled)  # beyond those of three tiles
    room = (_PERSISTENT_REGISTERS - operand_registers - sums) // 4
    room -= _displaced_fragments(variant, card)
    if variant.hidden % (_TILE_UNITS * _PERSISTENT_WARPS):
        room -= _PADDING_FRAGMENTS
    variant = variant._replace(
        shared_fragments=max(0, 3 * tiles * slices - room), gates_at_once=gates_at_once
    )
    left = card.shared_bytes - _RESERVED_BYTES - variant.dynamic_shared_bytes
    tile_bytes = (3 if forward else 1) * tiles * _PERSISTENT_WARPS * _SUMS_BYTES
    with_a_thread = 2 * variant.threads // (variant.units * _TILE_ROWS)
    return variant._replace(row_tiles=max(0, min(with_a_thread, left // tile_bytes)))


_GEOMETRIES = {"rowwise": _rowwise, "cluster": _cluster, "persistent": _persistent}
