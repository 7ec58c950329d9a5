"""Swaps the class of a model's GRUs, which keeps their parameters, hooks and modes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fastgru.modules import GRU, GRUCell

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {nn.GRU: GRU, nn.GRUCell: GRUCell}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
# Stock's forward calls these and ours does not.
_STOCK_STEPS = (
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_hidden_size",
    "permute_hidden",
)


def _new_converted(cls: type) -> Any:
    return object.__new__(_converted(cls))


@functools.cache
def _converted(cls: type) -> type:
    if cls in _OURS:
        return _OURS[cls]
    stock = nn.GRU if issubclass(cls, nn.GRU) else nn.GRUCell
    overrides = any(
        getattr(cls, step, None) is not getattr(stock, step, None) for step in _STOCK_STEPS
    )
    if overrides or issubclass(cls, _OURS[stock]):
        return cls

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (cls,), module.__getstate__()  # pickle cannot find us by name

    # Ours goes between the user's class and stock, where its `super().forward` arrives.
    namespace = {"__reduce_ex__": reduce, "__module__": cls.__module__, "_unconverted": cls}
    return type(cls.__name__, (cls, _OURS[stock]), namespace)


def _reverted(cls: type) -> type:
    return _STOCK.get(cls) or vars(cls).get("_unconverted", cls)


def _swap_classes(model: Model, replacement: Callable[[type], type]) -> Model:
    for module in model.modules():
        if not isinstance(module, nn.GRU | nn.GRUCell):
            continue
        cls = type(module)
        if parametrize.is_parametrized(module):
            # Removing a parametrization expects its class on top, with the module's as its base.
            base = replacement(cls.__bases__[0])
            module.__class__ = type(cls.__name__, (base,), dict(vars(cls)))
        else:
            module.__class__ = replacement(cls)
    return model


def convert(model: Model) -> Model:
    """Make every `nn.GRU` and `nn.GRUCell` in `model` ours, in place, and return `model`."""
    return _swap_classes(model, _converted)


def revert(model: Model) -> Model:
    """Make every `fastgru.GRU` and `GRUCell` in `model` stock, in place, and return `model`."""
    return _swap_classes(model, _reverted)
