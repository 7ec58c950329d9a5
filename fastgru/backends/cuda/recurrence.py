"""The walk over time as one launch of the cluster kernel, and which calls it can serve."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgru.backends.cuda import driver, variants
from fastgru.backends.cuda.driver import Argument
from fastgru.backends.triton.layer import BackwardWalk, ForwardWalk
from fastgru.seam import Call, Layout, Route

_MAX_POSITIONS = 2**31 - 1  # the kernel numbers them in 32 bits; its byte offsets have 64
_WIDEST_LOAD = 8  # bytes


def problem(call: Call) -> str | None:
    """Why NVRTC, the card or the kernel cannot serve this call, or None if they can."""
    if call.dtype not in variants.FORMATS:
        return f"the CUDA kernel does not compute in {call.dtype}"
    if call.dtype == torch.float32 and not call.tf32:
        return "the CUDA kernel multiplies float32 as TF32, which is switched off"
    if call.steps * call.batch > _MAX_POSITIONS:
        return f"the CUDA kernel takes at most {_MAX_POSITIONS} steps times rows"
    return _load_problem(call.device, call.dtype, call.hidden, call.training)


def walk_forward(walk: ForwardWalk, layout: Layout, route: Route) -> None:
    inputs = _aligned([*_both(walk.b_hh), walk.h0], walk.gates.shape[-1])
    arguments = [*inputs, walk.gates, walk.gates.shape[2], walk.output, walk.h_n]
    _launch("forward", walk.w_hh, layout, arguments)


def walk_backward(walk: BackwardWalk, layout: Layout, route: Route) -> None:
    inputs = _aligned([walk.saved, walk.grad_output, walk.grad_h_n], walk.saved.shape[-1])
    _launch("backward", walk.w_hh, layout, [*inputs, walk.gate_grads, walk.grad_h0])


@functools.cache
def _load_problem(
    device: torch.device, dtype: torch.dtype, hidden: int, training: bool
) -> str | None:
    try:
        arch = driver.architecture(device)
        if arch < variants.MMA_ARCH:
            return f"the CUDA kernel needs sm_{variants.MMA_ARCH} or later, not sm_{arch}"
        if hidden > (most := variants.max_hidden(dtype, arch)):
            return f"on sm_{arch} the CUDA kernel holds hidden sizes up to {most} in {dtype}"
        for source in ("forward", "backward") if training else ("forward",):
            driver.load(variants.walk_variant(source, dtype, hidden), device)
    except variants.KernelError as error:
        return str(error)
    return None


def _launch(source: str, w_hh: Sequence[Tensor], layout: Layout, rest: list[Argument]) -> None:
    """The arguments are in the order of the kernel's struct, which starts with its `Layout`."""
    directions, first = len(w_hh), w_hh[0]
    hidden = first.shape[1]
    kernel = driver.load(variants.walk_variant(source, first.dtype, hidden), first.device)
    sizes = (layout.steps, layout.batch, directions)
    rows = (layout.offsets, layout.lengths, layout.reset)
    arguments = [*sizes, *rows, *_aligned(_both(w_hh), hidden), *rest]
    kernel.launch(-(-layout.batch // variants.ROWS), directions, arguments)


def _both(directions: Sequence[Tensor]) -> list[Tensor | None]:
    return [*directions, None, None][:2]


def _aligned(tensors: Sequence[Tensor | None], hidden: int) -> list[Tensor | None]:
    """Copy the rare tensor that starts less aligned than its rows, which the kernel relies on."""
    return [
        tensor.clone()
        if tensor is not None
        and tensor.data_ptr() % math.gcd(hidden * tensor.itemsize, _WIDEST_LOAD)
        else tensor
        for tensor in tensors
    ]
