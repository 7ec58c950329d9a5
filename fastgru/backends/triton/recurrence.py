"""Launch the resident, stepped or grid kernel for a walk over time."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastgru.backends.triton import resident, stepped, tiles
from fastgru.backends.triton.barrier import COUNTER_STRIDE
from fastgru.backends.triton.launch import INTERPRETED, Kernel, Pointer, each_direction, or_null
from fastgru.backends.triton.layer import BackwardWalk, ForwardWalk
from fastgru.seam import Call, Layout, Route

_LARGEST_HIDDEN = 16384  # offsets into w_hh are 32-bit
_MOST_POSITIONS = 2**31 - 2**20  # so are positions, with room for rounding up; their offsets are 64


def problem(call: Call, kernel: str) -> str | None:
    """Why that kernel cannot serve the call, or None if it can."""
    if call.hidden > _LARGEST_HIDDEN or call.steps * call.batch > _MOST_POSITIONS:
        return "the call is too large for the Triton kernels' 32-bit indices"
    card = tiles.card_of(call.device)
    sizes = (call.batch, call.hidden, call.directions)
    tiling = _tiling(kernel, card, call.dtype, call.tf32, *sizes)
    if tiling is None:
        return f"the weights of hidden size {call.hidden} do not fit on one multiprocessor"
    # One program fits on each multiprocessor whatever its registers and shared memory.
    if kernel == "grid" and math.prod(tiling.grid(*sizes)) > card.processors:
        return "the grid kernel would need more programs than the card runs at once"
    return None


def walk_forward(walk: ForwardWalk, layout: Layout, route: Route) -> None:
    gates, dtype = walk.gates, walk.gates.dtype
    pointers = [
        gates,
        *each_direction(walk.w_hh, dtype),
        *each_direction(walk.b_hh, dtype),
        or_null(walk.h0, dtype),
        walk.output,
        walk.h_n,
        *_timeline(layout),
    ]
    if route.kernel == "resident":
        _launch(resident.resident_forward, gates, pointers, layout, route)
    else:
        pointers.append(gates.new_empty((2, *walk.h_n.shape)) if layout.steps > 1 else dtype)
        _launch(stepped.stepped_forward, gates, pointers, layout, route, layout.steps)


def walk_backward(walk: BackwardWalk, layout: Layout, route: Route) -> None:
    saved, dtype = walk.saved, walk.saved.dtype
    pointers = [
        saved,
        *each_direction(walk.w_hh, dtype),
        or_null(walk.grad_output, dtype),
        or_null(walk.grad_h_n, dtype),
        walk.gate_grads,
        or_null(walk.grad_h0, dtype),
        *_timeline(layout),
    ]
    if route.kernel == "resident":
        _launch(resident.resident_backward, saved, pointers, layout, route)
    else:
        turns = layout.steps + (walk.grad_h0 is not None)
        _launch(stepped.stepped_backward, saved, pointers, layout, route, turns)


def _timeline(layout: Layout) -> tuple[Pointer, Pointer, Pointer]:
    return (
        or_null(layout.offsets, torch.int64),
        or_null(layout.lengths, torch.int64),
        or_null(layout.reset, torch.bool),
    )


def _launch(
    function: Any,
    gates: Tensor,
    pointers: list[Pointer],
    layout: Layout,
    route: Route,
    turns: int = 0,
) -> None:
    _, directions, slots, hidden = gates.shape
    device, dtype, sizes = gates.device, gates.dtype, (layout.batch, hidden, directions)
    tiling = _tiling(route.kernel, tiles.card_of(device), dtype, route.tf32, *sizes)
    if tiling is None:
        raise ValueError(f"the {route.kernel} kernel cannot serve hidden size {hidden}")
    grid = tiling.grid(*sizes)
    cooperative = route.kernel == "grid" and programs_can_meet(grid)
    repeats: Iterable[tuple[int, ...]] = [()]
    if cooperative:
        counters = grid[0] * directions * COUNTER_STRIDE.value
        pointers += [torch.float32, gates.new_zeros(counters, dtype=torch.int64)]
        repeats = [(0, turns)]
    elif turns:
        carry = gates.new_empty(sizes, dtype=torch.float32) if turns > 1 else torch.float32
        pointers += [carry, torch.int64]
        repeats = zip(range(turns), range(1, turns + 1), strict=True)
    tf32 = route.tf32 and dtype == torch.float32
    kernel = _kernel(function.__name__, hidden, slots, tiling, tf32, cooperative)
    kernel.launch(device, grid, pointers, (layout.steps, layout.batch), repeats)


def programs_can_meet(grid: tuple[int, int, int]) -> bool:
    """The interpreter runs programs one after another, so there it takes a launch a turn."""
    return not INTERPRETED or grid[1] == 1


@functools.lru_cache(maxsize=4096)
def _tiling(
    kernel: str,
    card: tiles.Card,
    dtype: torch.dtype,
    tf32: bool,
    batch: int,
    hidden: int,
    directions: int,
) -> tiles.Tiling | None:
    return tiles.TILINGS[kernel](card, dtype, tf32, batch, hidden, directions)


@functools.cache
def _kernel(
    name: str, hidden: int, slots: int, tiling: tiles.Tiling, tf32: bool, cooperative: bool
) -> Kernel:
    constants = {
        "HIDDEN": hidden,
        "SLOTS": slots,
        "ROWS": tiling.rows,
        "UNITS": tiling.units,
        "DEPTH": tiling.depth,
        "SPLIT": tiling.split,
        "TF32": tf32,
    }
    return Kernel(
        getattr(stepped if tiling.depth else resident, name),
        constants,
        num_warps=tiling.warps,
        num_stages=tiles.STAGES,
        maxnreg=255,  # or the assembler spills to make room for a second program
        launch_cooperative_grid=cooperative,
    )
