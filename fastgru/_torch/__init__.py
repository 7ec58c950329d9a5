"""Every private name of PyTorch's that fastgru uses is in this package.

This module has the questions about tensors and about the modes that are active.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _functorch, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.utils import _python_dispatch, _pytree

any_autocast = torch._C._is_any_autocast_enabled
transforms_active = torch._C._are_functorch_transforms_active
leaves = _pytree.tree_leaves
cudnn_enabled = torch._C._get_cudnn_enabled
# The public names for these two each take as long as a launch.
current_card: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
EXTENSION_FILE = torch._C.__file__

TRANSFORMED = "a function transform is active"
BEYOND_FIRST_ORDER = "forward mode or a function transform that no kernel serves is active"
EXPORTED = "the model is being exported or traced"
INTERCEPTED = "a dispatch mode is watching PyTorch's operators"
PLAIN = (Tensor, torch.nn.Parameter)
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to load Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _exporting() -> bool:
    return is_exporting()  # when traced, torch 2.11 says yes for every compiled call


def constant_when_exported(
    function: Callable[..., _Result], tensor: Tensor, *sizes: int
) -> _Result:
    """`function(tensor, *sizes)`. Where `torch.export` takes `tensor` as a constant, this is
    computed once for the whole export and becomes a constant too, in place of the operations."""
    if torch.compiler.is_dynamo_compiling() or not is_exporting() or type(tensor) is not Tensor:
        return function(tensor, *sizes)
    if (export := torch._guards.TracingContext.try_get()) is None:  # another thread exports
        return function(tensor, *sizes)
    sizes = tuple(map(int, sizes))  # a symbolic size cannot be a key
    known, key = vars(export).setdefault("_fastgru_constants", {}), (function, tensor, *sizes)
    if key not in known:
        with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            known[key] = function(tensor, *sizes)
    return known[key]


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """A function of shape, strides and dtype. A card must be the current one.

    This is what Inductor's programs call. It skips the dispatcher, and takes a third of the time.
    """
    if device.type in ("cpu", "cuda"):
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return lambda shape, strides, dtype: torch.empty(shape, dtype=dtype, device=device)


def guard(tensors: Sequence[Tensor], any_size: Collection[int] = ()) -> Callable[..., bool]:
    """A quick test that other tensors have the types, sizes, strides, dtypes, devices and
    `requires_grad` of these, and that operators would take the same way through the dispatcher.

    At the indices in `any_size`, only the number of axes is compared, not the sizes or strides.
    """
    first = {id(tensor): index for index, tensor in reversed(list(enumerate(tensors)))}
    unique = [tensors[index] for index in first.values()]
    if len(unique) == len(tensors):
        sizes, strides = (
            [[None] * t.dim() if i in any_size else [*of(t)] for i, t in enumerate(tensors)]
            for of in (Tensor.size, Tensor.stride)
        )
        dims: Any = {"dynamic_dims_sizes": sizes, "dynamic_dims_strides": strides}
        return TensorGuards(*tensors, **dims).check
    # PyTorch's guard refuses a tensor that comes twice, as tied weights do.
    places = [first[id(tensor)] for tensor in tensors]
    fixed = {id(tensor) for index, tensor in enumerate(tensors) if index not in any_size}
    matches = guard(unique, [i for i, tensor in enumerate(unique) if id(tensor) not in fixed])
    return lambda *others: (
        all(other is others[place] for other, place in zip(others, places, strict=True))
        and matches(*(others[index] for index in first.values()))
    )


def modes(x: Tensor, is_cell: bool) -> Hashable | None:
    """What a plan depends on and `guard` does not see, or None where no plan may be kept."""
    if (
        is_compiling()
        or type(x) not in PLAIN
        or _is_tracing()
        or _len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    ):
        return None
    lowered = any_autocast() and (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"))
    return is_grad_enabled(), lowered, x.is_cuda and (cudnn_enabled(), _tf32_flag(is_cell))


def thread_pool() -> int | None:
    """The address of `torch_parallel_for`, of PyTorch's stable C interface."""
    # Outside Windows, a look-up in one library goes on to those that it loaded.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


def takes_gradient(tensor: Tensor | None) -> bool:
    """Whether a backward pass may reach it, at any level of the active transforms."""
    if tensor is None or not is_grad_enabled():
        return False
    if type(tensor) not in PLAIN:  # a subclass may refuse to tell
        return True
    if not is_compiling():
        while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def allows_tf32(device: torch.device, dtype: torch.dtype, is_cell: bool) -> bool:
    if device.type != "cuda" or dtype is not torch.float32:
        return False
    return _tf32_flag(is_cell) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def _tf32_flag(is_cell: bool) -> bool:
    """`nn.GRUCell` follows the matmul flag, and `nn.GRU` follows cuDNN's.

    Reading them through `torch.backends` takes as long as a launch.
    """
    flag = "rnn" if cudnn_enabled() and not is_cell else "matmul"
    return torch._C._get_fp32_precision_getter("cuda", flag) == "tf32"


def _intercepted() -> bool:
    # The flag is quick to read but covers all threads; a pre-dispatch mode is not on the stack.
    return _len_torch_dispatch_stack() > 0 or (
        _python_dispatch._is_in_torch_dispatch_mode
        and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def obstacle(tensors: Iterable[Tensor | None]) -> str | None:
    """Why no kernel may run on `tensors` here, or None if one may.

    `TRANSFORMED` is given only if there is no other reason, since a kernel can run below it.
    """
    compiling = is_compiling()
    transformed = transforms_active()
    if forward_ad._current_level >= 0 or (transformed and (compiling or not _is_first_order())):
        return BEYOND_FIRST_ORDER
    if _exporting() if compiling else _is_tracing():
        return EXPORTED
    if not compiling and _intercepted():
        return INTERCEPTED
    for tensor in tensors:
        if tensor is None:
            continue
        if transformed:
            tensor = torch.func.debug_unwrap(tensor)
        if type(tensor) not in PLAIN:
            return f"{type(tensor).__name__} is a tensor subclass"
        if tensor.layout is not torch.strided:
            return f"a tensor's layout is {tensor.layout}"
        if not compiling and tensor.is_neg():
            return "a tensor is a lazily negated view"
        if not compiling and (tensor._is_zerotensor() or not torch._C._has_storage(tensor)):
            return "a tensor has no memory of its own"
    return TRANSFORMED if transformed else None


def exports_to_onnx() -> bool:
    """The exporter's flag covers all threads, so this one must also be seen to trace."""
    traced = torch.compiler.is_dynamo_compiling() or _is_tracing() or _intercepted()
    return traced and _in_onnx_export()


@constant_when_compiled
def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def in_transform() -> bool:
    return transforms_active() or forward_ad._current_level >= 0


def _is_first_order() -> bool:
    """Whether the active transforms are only `vmap`s and at most one `grad`."""
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    others = [kind for kind in kinds if kind != _functorch.TransformType.Vmap]
    return others in ([], [_functorch.TransformType.Grad])


def readable(tensor: Tensor) -> Tensor | None:
    """The values of `tensor`, if Python can look at them without waiting or tracing constants."""
    if not tensor.is_cpu or is_compiling() or _is_tracing() or _intercepted():
        return None
    plain = torch.func.debug_unwrap(tensor) if transforms_active() else tensor
    return plain if type(plain) is Tensor else None


def assert_later(holds: Tensor, message: str) -> None:
    """Fail unless all of `holds` is true, without waiting for its device."""
    if (is_compiling() or not _is_tracing()) and not transforms_active():
        torch._assert_async(holds.all(), message)
