"""Which GPU kernel serves a call, or whether cuDNN keeps it. Importing this loads no Triton."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from fastgru.dispatch import table
from fastgru.seam import Call, Route

BACKEND_OF = {
    "resident": "triton",
    "stepped": "triton",
    "grid": "triton",
    "rowwise": "cuda",
    "cluster": "cuda",
}
KERNELS = tuple(BACKEND_OF)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_SELF_CONTAINED = ("rowwise", "resident", "stepped")  # their programs never wait on each other
_PREFERRED = ("rowwise", "cluster", "resident", "grid", "stepped")  # where nothing was measured
_NEAR = 3.0  # doublings; a measurement further away says little about a call
_MARGIN = 1.05  # a kernel must beat cuDNN by this much, as the call is not the shape measured
_forced: ContextVar[str | None] = ContextVar("fastgru_kernel", default=None)


def choose(call: Call, requested: str) -> Route:
    """The route under `auto`, `triton` or `cuda`: `torch` for cuDNN, or if there is no other."""
    return _choose(call, requested, _forced.get())


@contextlib.contextmanager
def force_kernel(kernel: str) -> Iterator[None]:
    """Choose only this kernel here. Inside `backend(BACKEND_OF[kernel])`, a misfit raises."""
    if kernel not in KERNELS:
        raise ValueError(f"unknown kernel {kernel!r}: choose from {', '.join(KERNELS)}")
    token = _forced.set(kernel)
    try:
        yield
    finally:
        _forced.reset(token)


def reload_tables() -> None:
    table.find.cache_clear()
    _choose.cache_clear()


def problem(call: Call, kernel: str) -> str | None:
    """Why that kernel cannot serve the call, or None if it can."""
    if call.dtype not in DTYPES:
        return f"no GPU kernel computes in {call.dtype}"
    if why := triton_problem(call.device):  # the CUDA kernel's products are Triton's too
        return why
    from fastgru.backends import triton

    if BACKEND_OF[kernel] == "triton":
        return triton.problem(call, kernel)
    cuda = importlib.import_module("fastgru.backends.cuda")
    return triton.problem(call, "stepped") or cuda.problem(call, kernel)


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
        return "the kernels need an NVIDIA card of compute capability 8.0 or later"
    return None if INTERPRETED else _driver_problem()


def describe() -> list[str]:
    """Lines for `python -m fastgru info`."""
    lines = [f"Triton: {table.triton_version() or 'not installed'}"]
    if not torch.cuda.is_available():
        why = "PyTorch finds none" if torch.version.cuda else "this PyTorch is built without CUDA"
        return [*lines, f"GPU: {why}"]
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        major, minor = torch.cuda.get_device_capability(device)
        state = triton_problem(device) or "Triton kernels usable"
        found = table.find(device)
        lines.append(f"{device}: {torch.cuda.get_device_name(device)}, sm_{major}{minor}, {state}")
        lines.append(f"{device} table: {found.path if found else 'none (python -m fastgru tune)'}")
    return lines


@functools.cache
def _driver_problem() -> str | None:
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception as error:  # it builds a C module on first use, and fails in many ways
        return f"Triton cannot start its CUDA driver ({error})"
    return None


@functools.lru_cache(maxsize=16384)
def _choose(call: Call, requested: str, forced: str | None) -> Route:
    if forced:
        why = problem(call, forced)
        return Route("torch", why) if why else _route(call, forced, "it was asked for by name")
    if why := problem(call, "stepped"):
        return Route("torch", why)

    found = table.find(call.device)
    precision = table.precision_of(call.dtype, call.tf32)
    passed = found.passed.get(precision, {}) if found else {}
    candidates = [kernel for kernel in _PREFERRED if requested in ("auto", BACKEND_OF[kernel])]
    usable = [
        kernel
        for kernel in candidates
        if passed.get(kernel, kernel in _SELF_CONTAINED) and problem(call, kernel) is None
    ]
    may_decline = requested == "auto" and not call.needs_kernel
    if not usable:
        if requested == "auto":
            return Route("torch", "no kernel that fits passed its checks on this card")
        usable = candidates[-1:]  # asked for by name, a backend runs the kernel that serves most
        if why := problem(call, usable[0]):
            return Route("torch", why)

    entry = found.nearest(call) if found else None
    if found and entry and entry.distance(call) <= _NEAR:
        seconds = {kernel: entry.seconds[kernel] for kernel in usable if kernel in entry.seconds}
        if may_decline and table.CUDNN in entry.seconds:
            seconds[table.CUDNN] = entry.seconds[table.CUDNN] / _MARGIN
        if seconds:
            best = min(seconds, key=seconds.__getitem__)
            reason = (
                f"the table {found.path} prefers it at {entry.steps} steps, "
                f"batch {entry.batch}, hidden {entry.hidden}"
            )
            if best == table.CUDNN:
                return Route("torch", f"cuDNN: {reason}")
            return _route(call, best, reason)

    if not may_decline:
        reason = (
            "cuDNN cannot serve this call" if requested == "auto" else f"{requested} was asked for"
        )
        return _route(call, usable[0], reason)
    for kernel in usable:
        if reason_to_win := _expected_win(call, kernel):
            return _route(call, kernel, reason_to_win)
    return Route("torch", "no table covers this call, and no kernel is sure to beat cuDNN on it")


def _expected_win(call: Call, kernel: str) -> str | None:
    """Without measurements: why the kernel should beat cuDNN, going by the launches of each."""
    on_tensor_cores = call.tf32 or call.dtype != torch.float32
    if call.batch * call.input_size * call.hidden > (2**24 if on_tensor_cores else 2**20):
        return None  # the products decide, and cuDNN's are tuned for each card
    if table.cudnn_persists(call):
        host_decides = call.layers > 1 and call.steps < 64 and not call.training
        if kernel == "rowwise" and not host_decides:
            return "its steps are shorter than those of cuDNN's own single launch"
    elif kernel in ("rowwise", "resident"):
        return "it takes one launch where cuDNN takes some for each step"
    elif on_tensor_cores and call.hidden <= 512 and call.batch * call.hidden <= 2**15:
        return "it takes fewer launches than cuDNN, and the products are small"
    return None


def _route(call: Call, kernel: str, reason: str) -> Route:
    return Route(BACKEND_OF[kernel], f"the {kernel} kernel: {reason}", kernel, call.tf32)
