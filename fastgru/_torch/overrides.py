"""Puts a Python function in front of one of PyTorch's own operators, for `patch`."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C._dynamo import eval_frame

Operator = torch._ops.OpOverload


def override(functions: Mapping[Operator, Callable[..., object]]) -> Callable[[], None]:
    """Offer each composite operator's calls to a function first, which declines with None.

    Returns the way to undo it.
    """
    # A compiled model leaves its graph for `nn.GRU`; Dynamo would then trace these frames instead.
    skip = eval_frame._FrameAction.SKIP
    for entry in (_or_decompose, _or_redispatch):
        eval_frame.set_code_exec_strategy(entry.__code__, eval_frame._FrameExecStrategy(skip, skip))
    library = torch.library.Library("aten", "IMPL")
    for operator, function in functions.items():
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(operator, functools.partial(_or_decompose, operator, function), key)
        # Inference mode skips those keys. On CPU and CUDA, exports would stop decomposing it.
        below = functools.partial(_or_redispatch, operator, function)
        library.impl(operator, below, "BackendSelect", with_keyset=True)
        operator._dispatch_cache.clear()

    def undo() -> None:
        library._destroy()
        for operator in functions:
            operator._dispatch_cache.clear()

    return undo


def _or_decompose(
    operator: Operator, function: Callable[..., object], *arguments: object
) -> object:
    if torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):
        return operator.decompose(*arguments)
    results = function(*arguments)
    return own_code(operator, *arguments) if results is None else results


def own_code(operator: Operator, *arguments: object) -> tuple[Tensor, ...]:
    """Run a composite operator as if it had no override."""
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments)


def _or_redispatch(
    operator: Operator,
    function: Callable[..., object],
    keys: torch._C.DispatchKeySet,
    *arguments: object,
) -> object:
    if (results := function(*arguments)) is not None:
        return results
    below = keys & torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    return operator.redispatch(below, *arguments)
