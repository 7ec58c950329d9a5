"""Which backend serves a call, and why. Nothing else decides."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru import _torch
from fastgru.backends import cpu, registry
from fastgru.backends.cpu.stack import BFLOAT16_DOTS
from fastgru.backends.gpu import stack
from fastgru.backends.interface import KERNEL_DTYPES, Call, Choice, Kind, Route
from fastgru.dispatch import bfloat16, cache, gpu
from fastgru.dispatch.rules import ROWWISE_HIDDEN

BACKENDS = ("auto", "torch", "cpu", "triton", "cuda")
_ON_CPU = ("auto", "cpu")  # the requests that the C++ kernel answers
_FEW_LOGITS = 1 << 26
_CPU = Route("cpu", "the C++ kernel serves CPU tensors")
_CPU_IN_BFLOAT16 = _CPU._replace(kernel=BFLOAT16_DOTS)


def _checked_name(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


class _Request(threading.local):
    def __init__(self, name: str) -> None:
        self.name = name
        self.routes: list[Route] | None = None


request = _Request(_checked_name(os.environ.get("FASTGRU_BACKEND") or "auto", "FASTGRU_BACKEND"))


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Use one backend for this thread's calls. A call that it cannot serve raises."""
    previous, request.name = request.name, _checked_name(name, "backend")
    # Autograd's own threads would recompute a checkpoint without seeing the request.
    threaded = name == "auto" and torch.autograd.is_multithreading_enabled()
    try:
        with torch.autograd.set_multithreading_enabled(threaded):
            yield
    finally:
        request.name = previous


@contextlib.contextmanager
def recording() -> Iterator[list[Route]]:
    """The routes that this thread's calls take here."""
    cache.forget()
    request.routes = []
    try:
        yield request.routes
    finally:
        request.routes = None


def _problem(device: torch.device, dtype: torch.dtype, requested: str) -> str | None:
    """Why no kernel of the requested backend takes such tensors."""
    if requested == "torch":
        return "the torch backend was requested"
    if dtype not in KERNEL_DTYPES:
        return f"no kernel computes in {dtype}"
    if device.type == "cpu":
        if requested in _ON_CPU:
            return cpu.problem
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "the tensors are on the CPU"
    if requested == "cpu" or device.type != "cuda":
        return f"the tensors are on {device}"
    return None


def _refuse_if_named(reason: str, requested: str) -> None:
    if requested != "auto" and requested != "torch":
        raise RuntimeError(f"the {requested} backend cannot serve this call: {reason}")


def _refuse_gpu_for_frozen(requested: str) -> None:
    if requested not in _ON_CPU:
        _refuse_if_named("the weights are frozen for the CPU", requested)


def _fall_back(reason: str, requested: str, kind: Kind = Kind.STOCK) -> Route:
    _refuse_if_named(reason, requested)
    return Route("torch", reason, kind=kind)


@_torch.constant_when_compiled
def _gpu_problem(device: torch.device, dtype: torch.dtype, kernel: str) -> str | None:
    """Why that kernel cannot run here. The true sizes are not known yet, so one size is tried."""
    call = Call(device, dtype, 1, 1, ROWWISE_HIDDEN, ROWWISE_HIDDEN, training=True)
    return registry.problem(call, kernel)


@_torch.constant_when_compiled
def _triton_problem(device: torch.device) -> str | None:
    return registry.triton_problem(device)


def _is_on_cpu(call: Call, requested: str) -> bool:
    return call.device.type == "cpu" and requested in _ON_CPU


def describe_saved(call: Call, requested: str) -> tuple[int, torch.dtype]:
    """The length and dtype of `Stack.new_saved`, for symbolic sizes too. No kernel changes them."""
    return (cpu if _is_on_cpu(call, requested) else stack).describe_saved(call, call.positions)


def choose_kernel(call: Call, requested: str) -> Choice:
    """The kernel for a call whose sizes are final, and whose tensors a kernel may read."""
    call = call.rounded()
    key = (call, requested, cache.forced_kernel.get())
    if (choice := cache.choices.get(key)) is None:
        if _is_on_cpu(call, requested):
            route = _CPU_IN_BFLOAT16 if bfloat16.rounds_operands(call) else _CPU
            choice = Choice(route, cpu.prepare(call, route.kernel))
        else:
            choice = gpu.choose(call, requested)
        if len(cache.choices) >= cache.MOST_KEYS:
            cache.choices.clear()
        if choice.route.lasting:
            cache.choices[key] = choice
    if choice.stack is None:
        _refuse_if_named(choice.route.reason, requested)
    return choice


def choose(call: Call, tensors: Sequence[Tensor], fits_onnx: bool) -> Choice:
    """The route of a GRU call on these tensors. `fits_onnx`: ONNX's operator could serve it."""
    requested = request.name
    if call.frozen:
        _refuse_gpu_for_frozen(requested)
    if fits_onnx and (call.ragged or call.needs_kernel) and _torch.exports_to_onnx():
        choice = Choice(_fall_back(_torch.EXPORTED, requested, Kind.ONNX))
    elif (route := _without_a_kernel_now(call, tensors, requested)) is not None:
        choice = Choice(route)
    else:
        # With cuDNN switched off, `nn.GRU` is a loop of launches that any kernel beats.
        is_loop = call.device.type == "cuda" and not _torch.cudnn_enabled()
        choice = choose_kernel(call._replace(needs_kernel=True) if is_loop else call, requested)
        if choice.stack is None:
            choice = Choice(choice.route._replace(kind=_fallback_kind(call)))
    if request.routes is not None:
        request.routes.append(choice.route)
    return choice


def _fallback_kind(call: Call) -> Kind:
    return Kind.LOOP if call.needs_kernel or _torch.in_transform() else Kind.STOCK


def _without_a_kernel_now(call: Call, tensors: Sequence[Tensor], requested: str) -> Route | None:
    """The route of a call that falls back, or whose kernel is chosen later."""
    obstacle = _torch.obstacle(tensors)
    transformed = obstacle == _torch.TRANSFORMED
    if reason := _problem(call.device, call.dtype, requested) or (not transformed and obstacle):
        return _fall_back(reason, requested, _fallback_kind(call))
    if not (call.batch and call.input_size and call.hidden):
        # Nothing to compute, so no kernel is bypassed, whichever was requested.
        return Route("torch", "the batch or a size is zero", kind=Kind.LOOP)

    on_cpu = _is_on_cpu(call, requested)
    if transformed or is_compiling():
        name = "cpu" if on_cpu else "triton" if requested == "auto" else requested
        reason = None if on_cpu else _gpu_problem(call.device, call.dtype, "stepped")
        # Without Triton, the rowwise CUDA kernel still serves small layers.
        small = reason and call.form.reset_after and call.hidden <= ROWWISE_HIDDEN
        if small and requested != "triton":
            name, reason = "cuda", _gpu_problem(call.device, call.dtype, "rowwise")
        if reason:
            return _fall_back(reason, requested, _fallback_kind(call))
        kind = Kind.TRANSFORMED if transformed else Kind.COMPILED
        return Route(name, "a kernel is chosen once the sizes are final", kind=kind)
    if requested == "auto" and not call.needs_kernel:
        if on_cpu and bfloat16.stock_is_faster(call):
            return _fall_back("this processor runs a large bfloat16 layer faster in nn.GRU", "auto")
        if call.cell and not on_cpu:
            return _fall_back("on a GPU, PyTorch's cell takes less of the host's time", "auto")
    return None


def choose_loss(x: Tensor, *others: Tensor | None) -> str:
    """The backend of a loss on `x`. `cuda` has no loss: it uses Triton's, else PyTorch's."""
    requested = request.name
    reason = _problem(x.device, x.dtype, requested) or _torch.obstacle((x, *others))
    if reason is None:
        if x.is_cpu and requested in _ON_CPU:
            return "cpu"
        if (reason := _triton_problem(x.device)) and requested == "cuda":
            return "torch"
    return "triton" if reason is None else _fall_back(reason, requested).backend


def choose_frozen_linear(x: Tensor) -> str:
    """The backend of a frozen linear layer, whose input is on the CPU."""
    requested = request.name
    _refuse_gpu_for_frozen(requested)
    reason = _problem(x.device, x.dtype, requested) or _torch.obstacle((x,))
    return "cpu" if reason is None else _fall_back(reason, requested).backend


def keeps_logits(hidden: Tensor, weight: Tensor) -> bool:
    """Whether a linear loss is so small on a GPU that a plain `F.linear` is faster than chunks."""
    if not hidden.is_cuda or request.name != "auto" or is_compiling():
        return False
    return math.prod(hidden.shape[:-1]) * weight.shape[0] <= _FEW_LOGITS


def is_cudnn(call: Call, tensors: Sequence[Tensor]) -> bool:
    """Whether PyTorch's operator is an eager call of cuDNN here, which has no double backward."""
    on_cudnn = call.device.type == "cuda" and not call.cell
    return on_cudnn and not (is_compiling() or _torch.obstacle(tensors)) and _torch.cudnn_enabled()
