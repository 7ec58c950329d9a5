"""Swaps the class of a model's GRUs, which keeps their parameters, hooks and modes."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn
from torch.nn.modules import rnn  # users may set `nn.GRU` to ours
from torch.nn.utils import parametrize

from fastgru.modules import GRU, GRUCell, options_beyond_stock

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {rnn.GRU: GRU, rnn.GRUCell: GRUCell}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
# PyTorch's forward calls these and ours does not, so a class that overrides one is left alone.
_SKIPPED_METHODS = (
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "get_expected_hidden_size",
    "permute_hidden",
)


def with_base(cls: type, base: type) -> type:
    """The class in which `base` takes the place of PyTorch's own class among the bases of `cls`."""
    users, _ = vars(cls).get("_fastgru_bases", (cls, None))
    return base if issubclass(base, users) else _derived(users, base)


@functools.cache
def _derived(cls: type, base: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_derived, (cls, base), module.__getstate__()  # pickle cannot find it by name

    # `base` goes between the user's class and PyTorch's, where their `super().forward` arrives.
    bases = cls, base
    namespace = {"__reduce_ex__": reduce, "__module__": cls.__module__, "_fastgru_bases": bases}
    return type(cls.__name__, bases, namespace)


def _new_derived(cls: type, base: type) -> object:
    return object.__new__(with_base(cls, base))


def _new_converted(cls: type) -> object:
    """Stored pickles of a converted subclass call this."""
    return object.__new__(_converted(cls))


def _converted(cls: type) -> type:
    stock = next(stock for stock in _OURS if issubclass(cls, stock))
    overrides = any(
        getattr(cls, name, None) is not getattr(stock, name, None) for name in _SKIPPED_METHODS
    )
    return cls if overrides or issubclass(cls, _OURS[stock]) else with_base(cls, _OURS[stock])


def _reverted(cls: type) -> type:
    users, base = vars(cls).get("_fastgru_bases", (cls, None))
    return users if base in _STOCK else _STOCK.get(cls, cls)


def _grus_of(model: nn.Module, function: str) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, tuple(_OURS))]


def swap_class(module: nn.Module, replacement: Callable[[type], type]) -> None:
    cls = type(module)
    if parametrize.is_parametrized(module):
        # Removing a parametrization expects its class on top, with the module's as its base.
        module.__class__ = type(cls.__name__, (replacement(cls.__bases__[0]),), dict(vars(cls)))
    else:
        module.__class__ = replacement(cls)
    _rebind_forward(module, cls.forward)


def _rebind_forward(module: nn.Module, old: Callable[..., object]) -> None:
    """Wrappers that put `forward` on the instance keep the old one there or in a closure."""
    stale, new = types.MethodType(old, module), types.MethodType(type(module).forward, module)

    def is_stale(value: object) -> bool:
        return isinstance(value, types.MethodType) and value == stale

    own = vars(module)
    own.update({name: new for name, value in own.items() if is_stale(value)})
    for cell in getattr(own.get("forward"), "__closure__", None) or ():
        if cell != types.CellType() and is_stale(cell.cell_contents):  # an empty one raises
            cell.cell_contents = new


def convert(model: Model) -> Model:
    """Make every `nn.GRU` and `nn.GRUCell` in `model` ours, in place, and return `model`."""
    if not (modules := _grus_of(model, "convert")):
        warnings.warn(
            f"this {type(model).__name__} holds no nn.GRU or nn.GRUCell to convert; "
            "fastgru.patch() also reaches those that are scripted or built later",
            stacklevel=2,
        )
    for module in modules:
        swap_class(module, _converted)
    return model


def revert(model: Model) -> Model:
    """Make every GRU and cell in `model` PyTorch's, in place, unless that lacks its options."""
    for module in _grus_of(model, "revert"):
        if not options_beyond_stock(module):
            swap_class(module, _reverted)
    return model
