"""What PyTorch is doing around a call, and whether a kernel may read a tensor's memory.

PyTorch has no public names for most of this; the private ones are all used here.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.utils import _python_dispatch

any_autocast = torch._C._is_any_autocast_enabled
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # in this backward pass

TRANSFORMED = "a function transform or forward-mode differentiation is active"
EXPORTED = "the model is being exported or traced"
INTERCEPTED = "a dispatch mode is watching PyTorch's operators"
PLAIN = (Tensor, torch.nn.Parameter)
_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to load Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _exporting() -> bool:
    return is_exporting()  # when traced, torch 2.11 says yes for every compiled call


def allows_tf32(is_cell: bool) -> bool:
    """Stock's cell follows the matmul flag, and its GRU follows cuDNN's.

    Reading them through `torch.backends` takes as long as a launch.
    """
    flag = "rnn" if torch._C._get_cudnn_enabled() and not is_cell else "matmul"
    return torch._C._get_fp32_precision_getter("cuda", flag) == "tf32"


def _intercepted() -> bool:
    # The flag is quick to read but covers all threads; a pre-dispatch mode is not on the stack.
    return _len_torch_dispatch_stack() > 0 or (
        _python_dispatch._is_in_torch_dispatch_mode
        and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def obstacle(tensors: Iterable[Any]) -> str | None:
    """Why no kernel may run on `tensors` here, if anything stands in the way."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return TRANSFORMED
    compiling = is_compiling()
    if _exporting() if compiling else _is_tracing():
        return EXPORTED
    if not compiling and _intercepted():
        return INTERCEPTED
    for tensor in tensors:
        if type(tensor) in PLAIN:
            if not compiling and tensor.is_neg():
                return "a tensor is a lazily negated view"
        elif tensor is not None:
            return f"{type(tensor).__name__} is a tensor subclass"
    return None


def maps_input_alone(x: Tensor, weights: Iterable[Tensor]) -> bool:
    """Whether the innermost transform is a `vmap` over `x`, with the same weights throughout."""
    if is_compiling() or not _functorch.is_batchedtensor(x):
        return False
    innermost = _functorch.maybe_get_level(x) == _functorch.maybe_current_level()
    return innermost and not any(map(_functorch.is_functorch_wrapped_tensor, weights))


def is_awaited(node: Any) -> bool:
    """Whether this backward pass has a use for a gradient that is sent to an autograd node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def needs_reference(grads: Iterable[Tensor | None]) -> bool:
    """Whether this backward pass is itself differentiated, batched or otherwise beyond a kernel."""
    return (
        torch.is_grad_enabled()
        or obstacle(grads) not in (None, INTERCEPTED)
        or any(
            g is not None and (not torch._C._has_storage(g) or g._is_zerotensor()) for g in grads
        )
    )


def readable(tensor: Tensor) -> Tensor | None:
    """The values of `tensor`, if Python can look at them without waiting or fixing a graph."""
    if not tensor.is_cpu or is_compiling() or _is_tracing() or _intercepted():
        return None
    plain = torch.func.debug_unwrap(tensor)
    return plain if type(plain) is Tensor else None


def assert_later(holds: Tensor, message: str) -> None:
    """Fail unless all of `holds` is true, without waiting for its device."""
    if (is_compiling() or not _is_tracing()) and not _are_functorch_transforms_active():
        torch._assert_async(holds.all(), message)
