"""Launch the stepped or the grid kernel."""

import functools
import math

import torch
from torch import Tensor

from fastgru.backends.gpu import card
from fastgru.backends.gpu.layer import Layer
from fastgru.backends.gpu.program import NULL, Program
from fastgru.backends.interface import Call, Form
from fastgru.backends.sizes import STEPS, Size
from fastgru.backends.triton import stepped, tiles
from fastgru.backends.triton.barrier import COUNTER_STRIDE
from fastgru.backends.triton.launch import INTERPRETED, Kernel

_LARGEST_HIDDEN = 16384  # offsets into w_hh are 32-bit
_MOST_POSITIONS = 2**31 - 2**20  # so are positions, with room for rounding up; their offsets are 64


def problem(call: Call, kernel: str) -> str | None:
    """Why that kernel cannot serve the call, or None if it can."""
    turns = call.steps * _turns_per_step(call.form)
    if call.hidden > _LARGEST_HIDDEN or max(call.steps * call.batch, turns) > _MOST_POSITIONS:
        return "the call is too large for the Triton kernels' 32-bit indices"
    # One program fits on each multiprocessor whatever its registers and shared memory.
    if (
        kernel == "grid"
        and math.prod(_tiling(call, True)[1]) > card.identify(call.device).processors
    ):
        return "the grid kernel would need more programs than the card runs at once"
    return None


def programs_can_meet(grid: tuple[int, int, int]) -> bool:
    """The interpreter runs programs one after another, so there each turn needs its own launch."""
    return not INTERPRETED or grid[1] == 1


class Recurrence:
    projects = False

    def __init__(self, call: Call, kernel: str) -> None:
        self._call, self._whole = call, kernel == "grid"
        self._turns = STEPS * _turns_per_step(call.form)
        self._state_size = call.directions * call.batch * call.hidden

    def forward(self, program: Program, layer: Layer) -> None:
        form = self._call.form
        turns = self._turns + int(form.decay or form.recurrent_mask)
        parts = 2 if form.reset_after else 3
        exchange = program.scratch("exchange", parts * self._state_size)
        self._add(program, layer, True, turns, {"exchange": exchange})

    def backward(self, program: Program, layer: Layer) -> None:
        turns = self._turns + (1 if layer.grad_h0 or layer.grad_decay else 0)
        self._add(program, layer, False, turns, {})

    def _add(
        self, program: Program, layer: Layer, forward: bool, turns: Size, own: dict[str, int | Size]
    ) -> None:
        call = self._call
        tiling, grid = _tiling(call, forward)
        whole = self._whole and programs_can_meet(grid)
        tf32 = call.tf32 and call.dtype == torch.float32
        kernel = _kernel(
            forward, call.dtype, call.hidden, layer.slots, call.form, tiling, tf32, whole
        )
        if kernel.constants.get("TRANSPOSED"):
            shape = (3, call.hidden, call.hidden)
            for name in ("w_hh", "w_hh_reverse")[: call.directions]:
                own[name] = own["w_hh_reverse"] = copy = program.scratch(name, math.prod(shape))
                program.apply(_transpose, (copy, shape), (getattr(layer, name), shape))
        own.update(carry=NULL, counters=NULL, first=0, last=turns)
        if whole:
            count = grid[0] * call.directions * COUNTER_STRIDE.value
            own["counters"] = program.piece(count * torch.int64.itemsize, fill=0)
        else:
            own["carry"] = program.scratch("carry", self._state_size, torch.float32)
        program.blocks_wait |= whole and grid[1] > 1
        kernel.add(program, grid, vars(layer) | own, None if whole else turns)


def _turns_per_step(form: Form) -> int:
    return 1 if form.reset_after else 2


def _transpose(out: Tensor, gates: Tensor) -> None:
    out.copy_(gates.mT)


def _tiling(call: Call, forward: bool) -> tuple[tiles.Tiling, tuple[int, int, int]]:
    sizes = (call.batch, call.hidden, call.directions)
    tiling = tiles.stepped_tiling(
        card.identify(call.device), call.dtype, call.tf32, *sizes, forward
    )
    return tiling, tiling.grid(*sizes)


@functools.cache
def _kernel(
    forward: bool,
    dtype: torch.dtype,
    hidden: int,
    slots: int,
    form: Form,
    tiling: tiles.Tiling,
    tf32: bool,
    cooperative: bool,
) -> Kernel:
    constants = {name.upper(): value for name, value in (form._asdict() | tiling._asdict()).items()}
    # A warp group reads TF32 only along the sum, so backward is given the weights transposed.
    transposed = tf32 and tiling.rows >= tiles.WARP_GROUP_ROWS and tiling.depth < hidden
    return Kernel(
        stepped.stepped_forward if forward else stepped.stepped_backward,
        dtype,
        constants | {"HIDDEN": hidden, "SLOTS": slots, "TF32": tf32, "TRANSPOSED": transposed},
        num_warps=tiling.warps,
        num_stages=tiles.STAGES,
        maxnreg=255,  # or the assembler spills to make room for a second program
        launch_cooperative_grid=cooperative,
    )
