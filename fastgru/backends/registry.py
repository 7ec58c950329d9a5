"""The GPU kernels, and which calls each can serve. Importing this loads no Triton."""

import functools
from typing import NamedTuple

import torch

from fastgru import backends
from fastgru.backends.gpu import cublas
from fastgru.backends.gpu.stack import Stack
from fastgru.backends.interface import KERNEL_DTYPES, Call


class Traits(NamedTuple):
    backend: str  # launches it, and knows which sizes and cards it fits
    blocks_wait: bool  # its blocks wait on each other, so it could hang and is always checked
    proven: bool = True  # a card has passed the GPU report with it; else it is off by default


# From the fastest where it fits to the one that fits everywhere.
KERNELS = {
    "rowwise": Traits("cuda", blocks_wait=False),
    "cluster": Traits("cuda", blocks_wait=True),
    "persistent": Traits("cuda", blocks_wait=True, proven=False),
    "grid": Traits("triton", blocks_wait=True),
    "stepped": Traits("triton", blocks_wait=False),
}


def problem(call: Call, name: str) -> str | None:
    """Why that kernel cannot serve the call, or None if it can. This may compile it."""
    kernel = KERNELS[name]
    if call.dtype not in KERNEL_DTYPES:
        return f"no GPU kernel computes in {call.dtype}"
    if (why := triton_problem(call.device)) is None:  # then the products are Triton's
        why = backends.load("triton").problem(call, "stepped")
    elif kernel.backend != "triton":
        why = None if cublas.serves(call.device) else f"cuBLAS is not at hand, and {why}"
    return why or backends.load(kernel.backend).problem(call, name)


def loses_range(call: Call, name: str) -> bool:
    """Whether the kernel multiplies float32 as float16 with scales, so that small values vanish
    beside large ones."""
    return KERNELS[name].backend == "cuda" and backends.load("cuda").is_scaled(call, name)


def prepare(call: Call, name: str) -> Stack:
    products = cublas if triton_problem(call.device) else backends.load("triton")
    return Stack(
        call,
        functools.partial(backends.load(KERNELS[name].backend).Recurrence, kernel=name),
        products,
    )


@functools.cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot run on the device, or None if it can."""
    try:
        from fastgru.backends.triton import INTERPRETED
    except (ImportError, AttributeError) as error:
        return f"Triton 3.6 or later is needed ({error})"
    if device.type != "cuda":
        serves = INTERPRETED and device.type == "cpu"
        return None if serves else "Triton needs a CUDA tensor, or TRITON_INTERPRET=1 on the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs an NVIDIA card of compute capability 8.0 or later"
    return None if INTERPRETED else _driver_problem()


@functools.cache
def _driver_problem() -> str | None:
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # it builds a C module on first use, and fails in many ways
        return f"Triton cannot start its CUDA driver ({error})"
    return None
