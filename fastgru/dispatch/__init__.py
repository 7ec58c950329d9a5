"""Which backend serves a call, and why. Nothing else decides."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru.backends import cpu
from fastgru.dispatch import bfloat16, context, gpu
from fastgru.seam import Call, Layout, Route

BACKENDS = ("auto", "torch", "cpu", "triton", "cuda")
LOOP = "loop"  # the `torch` backend's kernel for what nn.GRU cannot do
FOLD = "fold"  # and for `vmap`, whose axis joins the batch in a call that is routed anew
CELL = "cell"  # in place of a kernel, in a compiled route: a cell follows another TF32 flag
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ON_CPU = ("auto", "cpu")  # the requests that the C++ kernel answers
_FEW_LOGITS = 1 << 26
_CPU = Route("cpu", "the C++ kernel serves CPU tensors")


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


class _Request(threading.local):
    def __init__(self, name: str) -> None:
        self.name = name


_request = _Request(_known(os.environ.get("FASTGRU_BACKEND") or "auto", "FASTGRU_BACKEND"))


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Use one backend for this thread's calls. A call that it cannot serve raises."""
    previous, _request.name = _request.name, _known(name, "backend")
    # Autograd's own threads would recompute a checkpoint without seeing the request.
    threaded = name == "auto" and torch.autograd.is_multithreading_enabled()
    try:
        with torch.autograd.set_multithreading_enabled(threaded):
            yield
    finally:
        _request.name = previous


def _refusal(x: Tensor, tensors: Sequence[Tensor | None], requested: str) -> str | None:
    """Why no kernel of the requested backend can take these tensors."""
    if requested == "torch":
        return "the torch backend was requested"
    if reason := context.obstacle(tensors):
        return reason
    if x.layout is not torch.strided:
        return f"the input's layout is {x.layout}"
    if x.dtype not in _KERNEL_DTYPES:
        return f"no kernel computes in {x.dtype}"
    if x.is_cpu:
        if requested in _ON_CPU:
            return cpu.problem
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "the tensors are on the CPU"
    if requested == "cpu" or not x.is_cuda:
        return f"the tensors are on {x.device}"
    return None


def _fall_back(reason: str, requested: str, kernel: str = "") -> Route:
    if requested != "auto" and requested != "torch":
        raise RuntimeError(f"the {requested} backend cannot serve this call: {reason}")
    return Route("torch", reason, kernel)


@context.constant_when_compiled
def _gpu_problem(device: torch.device, dtype: torch.dtype, requested: str) -> str | None:
    """Why GPU kernels cannot serve calls of every size, if they cannot."""
    batch = hidden = 4096  # sizes that are left to the stepped kernel
    call = Call(device, dtype, 1, batch, 1, hidden, 1, False, False, False, True)
    route = gpu.choose(call, "auto" if requested == "auto" else "triton")
    return route.reason if route.backend == "torch" else None


def choose_kernel(
    x: Tensor,
    weights: Sequence[Tensor],
    directions: int,
    layout: Layout,
    requested: str,
    training: bool,
    is_cell: bool,
    needs_kernel: bool,
    layers: int = 1,
) -> Route:
    """The route of a call that `_refusal` has passed."""
    if x.is_cpu and requested in _ON_CPU:
        return _CPU
    sizes = (layout.steps, layout.batch, x.shape[-1], weights[1].shape[1], directions)
    ragged = layout.lengths is not None
    tf32 = x.is_cuda and x.dtype is torch.float32 and context.allows_tf32(is_cell)
    call = Call(x.device, x.dtype, *sizes, ragged, training, tf32, needs_kernel, layers)
    route = gpu.choose(call, requested)
    if route.backend == "torch":
        return _fall_back(route.reason, requested, LOOP if needs_kernel else "")
    return route


def choose(
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    directions: int,
    layout: Layout,
    training: bool,
    beyond_stock: bool,
    layers: int,
    is_cell: bool = False,
) -> Route:
    """The route of a GRU call. `beyond_stock` says that `nn.GRU` has no way to serve it.

    Under `torch.compile` the sizes may be symbolic and the flags may change, so a GPU route only
    carries the requested name, and the registered operator calls `choose_kernel` when it runs.
    """
    requested = _request.name
    if is_cell and is_stock_cell(x):
        return Route("torch", "on a GPU, stock's cell takes less of the host's time")
    reason = _refusal(x, (x, h0, *weights), requested)
    if reason is None and not (layout.batch and x.shape[-1] and weights[1].shape[1]):
        # Nothing to compute, so no kernel is bypassed, whichever was requested.
        return Route("torch", "the batch or a size is zero", LOOP)
    if reason is None and x.is_cpu and requested in _ON_CPU:
        may_decline = requested == "auto" and layout.lengths is None and not beyond_stock
        if may_decline and bfloat16.stock_is_faster(x, *layout[:2], weights[1].shape[1], training):
            return Route("torch", "this processor runs a large bfloat16 layer faster in stock")
        return _CPU
    if reason is None:
        if not is_compiling():
            arguments = (requested, training, is_cell, beyond_stock, layers)
            return choose_kernel(x, weights, directions, layout, *arguments)
        reason = _gpu_problem(x.device, x.dtype, requested)
        if reason is None:
            return Route(requested, "chosen when the compiled graph runs", CELL if is_cell else "")
    if not is_cell and layout.offsets is None and context.maps_input_alone(x, weights):
        return _fall_back("vmap's axis joins the batch, which is routed anew", requested, FOLD)
    loop = beyond_stock or context.obstacle(()) == context.TRANSFORMED
    return _fall_back(reason, requested, LOOP if loop else "")


def is_cpu_inference(x: Tensor, h0: Tensor | None, weights: Sequence[Tensor]) -> bool:
    """A quick test that `choose` would take the C++ kernel, eagerly and with nothing to save.

    It leaves out what the extension refuses by itself: devices, dtypes and sizes.
    """
    if not x.is_cpu or is_compiling() or context.any_autocast():
        return False
    tensors = (x, *weights) if h0 is None else (x, h0, *weights)
    if cpu.problem or _request.name not in _ON_CPU or context.obstacle(tensors):
        return False
    if x.dtype is torch.bfloat16 and x.dim() > 1 and len(weights) > 1 and weights[1].dim() == 2:
        rows = x.shape[:-1].numel()  # no fewer than the batch, whichever axis that is
        if bfloat16.stock_is_faster(x, 1, rows, weights[1].shape[1], training=False):
            return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def is_stock_cell(x: Tensor) -> bool:
    """Whether a cell takes stock's operator, whose three launches on a GPU need no Python."""
    return x.is_cuda and _request.name == "auto" and not (is_compiling() or context.obstacle(()))


def choose_loss(x: Tensor, *others: Tensor | None) -> str:
    """The backend of a loss on `x`. The cuda backend has no loss of its own and uses Triton's."""
    requested = _request.name
    reason = _refusal(x, (x, *others), requested)
    if reason is None:
        if x.is_cpu and requested in _ON_CPU:
            return "cpu"
        reason = _gpu_problem(x.device, x.dtype, "triton")
    return "triton" if reason is None else _fall_back(reason, requested).backend


def keeps_logits(hidden: Tensor, weight: Tensor) -> bool:
    """Whether a linear loss is so small on a GPU that a plain `F.linear` is faster than chunks."""
    if not hidden.is_cuda or _request.name != "auto" or is_compiling():
        return False
    return hidden.shape[0] * weight.shape[0] <= _FEW_LOGITS


def is_cudnn(x: Tensor, *others: Tensor) -> bool:
    """Whether stock's operator is an eager call of cuDNN here, which has no double backward."""
    return x.is_cuda and not (is_compiling() or context.obstacle((x, *others)))
