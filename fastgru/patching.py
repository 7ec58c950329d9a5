"""`patch`: PyTorch's GRU operators call our kernels, so no class and no code has to change."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru._torch.overrides import Operator, override, own_code
from fastgru.backends.interface import Kind, Route
from fastgru.gru.arguments import Options, OptionValues, cell_options
from fastgru.gru.plan import plan_of
from fastgru.gru.run import run_plan

# The operator's own arguments are the first of `Options`, and packed input has no `batch_first`.
_STOCK_STEP = Options(bias=True)[Options._fields.index("batch_first") + 1 :]
_DENSE, _PACKED = torch.ops.aten.gru.input, torch.ops.aten.gru.data
_CELL = torch.ops.aten.gru_cell.default
_lock = threading.Lock()
_undo: Callable[[], None] | None = None
observer: Callable[[Route], None] | None = None  # told of every call


def patch() -> None:
    """Put every `nn.GRU` and `nn.GRUCell` of this process on our kernels, whatever its thread."""
    global _undo
    with _lock:
        _undo = _undo or override({_DENSE: _dense, _PACKED: _packed, _CELL: _cell})


def unpatch() -> None:
    """Undo `patch`."""
    global _undo
    with _lock:
        if _undo is not None:
            _undo()
        _undo = None


def is_patched() -> bool:
    return _undo is not None


def as_served(route: Route) -> Route:
    """Inside PyTorch's operator, a call that no kernel serves directly is left to PyTorch."""
    if route.kind is Kind.KERNEL or route.kind is Kind.STOCK:
        return route
    reason = route.reason if route.backend == "torch" else "the call is compiled or transformed"
    return Route("torch", reason, kind=Kind.STOCK)


def _serve(
    operator: Operator,
    arguments: tuple[object, ...],
    input: Tensor | PackedSequence,
    hx: Tensor,
    weights: Sequence[Tensor],
    options: OptionValues,
) -> object:
    """The operator's results, or None where PyTorch's code is to run as it is."""
    try:
        plan, _ = plan_of(input, hx, weights, options)
    except (ValueError, RuntimeError, IndexError) as error:  # PyTorch raises its own errors
        if observer is not None:
            observer(Route("torch", str(error), kind=Kind.STOCK))
        return None
    if observer is not None:
        observer(as_served(plan.route))
    if plan.route.kind is Kind.KERNEL and not plan.spec.unbatched:
        output, h_n = run_plan(plan, input, hx, weights, None, None)
        return output if h_n is None else (output.data if operator is _PACKED else output, h_n)
    if plan.on_cudnn and plan.spec.autocast is not None:  # cuDNN answers any autocast with float16
        results = own_code(operator, *arguments)
        return tuple(result.to(plan.spec.autocast.results) for result in results)
    return None


def _dense(*arguments: Any) -> object:
    x, hx, weights, *settings = arguments
    return _serve(_DENSE, arguments, x, hx, weights, (*settings, *_STOCK_STEP))


def _packed(*arguments: Any) -> object:
    x, sizes, hx, weights, *settings = arguments
    packed = PackedSequence._make((x, sizes, None, None))
    return _serve(_PACKED, arguments, packed, hx, weights, (*settings, False, *_STOCK_STEP))


def _cell(*arguments: Any) -> object:
    weights = [weight for weight in arguments[2:] if weight is not None]
    options = cell_options(len(weights), True, "tanh")
    return _serve(_CELL, arguments, arguments[0], arguments[1], weights, options)
