"""`GRU` and `GRUCell`: PyTorch's modules with another forward."""

import warnings
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.modules import rnn  # users may set `nn.GRU` to ours
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch
from fastgru._torch.weights import cell_weights, flat_weights
from fastgru.gru.arguments import (
    Options,
    OptionValues,
    cell_options,
    check_options,
    needs_stock_class,
    per_step_of,
)
from fastgru.gru.layout import Lengths
from fastgru.gru.run import run


class _Step(NamedTuple):
    """The options that PyTorch's modules lack, as the last fields of `Options` have them."""

    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    reset_after: bool = True
    activation: str = "tanh"


_STOCK_STEP = _Step()


def step_of(module: object) -> _Step:
    return _Step._make(getattr(module, "_fastgru_step", _STOCK_STEP))


def options_beyond_stock(module: object) -> dict[str, float | str]:
    step = step_of(module)._asdict()
    return {name: value for name, value in step.items() if value != getattr(_STOCK_STEP, name)}


def _is_users_subclass(module: object) -> bool:
    """Freezing, parametrizations and FSDP derive classes too, but those are not the user's."""
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return not packages <= {"fastgru", "torch", "builtins"}


class _BeyondStock:
    """Keeps the options apart from a subclass's own attributes, which may have the same names."""

    _fastgru_step: tuple[float | str, ...] = tuple(_STOCK_STEP)
    _fastgru_names: tuple[str, ...] = ()

    def _set_options(self, **options: float | str) -> None:
        own = not _is_users_subclass(self)
        names = [name for name in options if own or options[name] != getattr(_STOCK_STEP, name)]
        self._fastgru_names = tuple(names)
        for name in names:
            setattr(self, name, options[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fastgru_names or (name in _Step._fields and not _is_users_subclass(self)):
            step = step_of(self)._replace(**{name: value})
            check_options(Options(bias=True, **step._asdict()))
            if isinstance(self, rnn.GRUCell) and name in ("recurrent_dropout", "zoneout") and value:
                raise AttributeError(f"a GRUCell has no {name}; a GRU has")
            self._fastgru_step = tuple(step)
        elif name == "qconfig" and value is None and not hasattr(self, "frozen_options"):
            # This is how PyTorch marks a module whose exact class is not among those to quantize.
            warnings.warn(
                "quantization leaves this GRU as it is, since fastgru's classes do not count as "
                "nn.GRU or nn.GRUCell. To quantize it, call fastgru.revert(model) first, or use "
                "fastgru.freeze(model, torch.int8).",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        own = "".join(f", {name}={value!r}" for name, value in options_beyond_stock(self).items())
        return super().extra_repr() + own  # type: ignore[misc]

    def __prepare_scriptable__(self) -> NoReturn:
        raise needs_stock_class("torch.jit.script")


class GRU(_BeyondStock, rnn.GRU):
    """`torch.nn.GRU` on fused kernels, with the same arguments, weights and results.

    `forward` takes more keywords. `lengths`, one integer a row, gives the result of packing and
    unpacking. The others are shaped like the input without its last axis. Before a step, `reset`
    zeroes a row's state and `decay` multiplies it; after it, `hold` is the share of the old state
    that stays. These two may also have a value for each hidden unit.
    """

    def __init__(
        self,
        *args: Any,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        reset_after: bool = True,
        activation: str = "tanh",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            reset_after=reset_after,
            activation=activation,
        )

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *keywords: Tensor | None,  # the TorchScript ONNX exporter passes all four by position
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        decay: Tensor | None = None,
        hold: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        if keywords and any(value is not None for value in keywords):
            if len(keywords) != 4 or not _torch.exports_to_onnx():
                raise TypeError("lengths, reset, decay and hold must be passed by keyword")
            lengths, reset, decay, hold = keywords
        per_step = per_step_of(input, reset, decay, hold)
        weights, options = describe_gru(self)
        return run(input, hx, weights, options, lengths, per_step)


class GRUCell(_BeyondStock, rnn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels, with the same arguments, weights and results."""

    def __init__(
        self, *args: Any, reset_after: bool = True, activation: str = "tanh", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(reset_after=reset_after, activation=activation)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        weights, options = describe_cell(self)
        return run(input, hx, weights, options, None, None)[0]


# These two serve PyTorch's modules too: a wrapper may hold our forward after `revert`.


def describe_gru(module: rnn.GRU) -> tuple[list[Tensor], OptionValues]:
    """Its weights as they are now, and its options."""
    return flat_weights(module), (
        module.bias,
        module.num_layers,
        module.dropout,
        module.training,
        module.bidirectional,
        module.batch_first,
        *getattr(module, "_fastgru_step", _STOCK_STEP),
        False,
    )


def describe_cell(module: rnn.GRUCell) -> tuple[list[Tensor], OptionValues]:
    weights = cell_weights(module)
    if weights[2] is None or weights[3] is None:
        given = [bias for bias in weights[2:] if bias is not None]
        biases = [torch.zeros_like(given[0]) if b is None else b for b in weights[2:] if given]
        weights = weights[:2] + biases
    _, _, reset_after, activation = getattr(module, "_fastgru_step", _STOCK_STEP)
    return weights, cell_options(len(weights), reset_after, activation)
