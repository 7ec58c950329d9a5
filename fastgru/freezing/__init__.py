"""`freeze`: GRUs for inference on a CPU, whose weights are packed once and may be 8 or 16 bits."""

import copy
import warnings
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules import rnn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastgru import _torch
from fastgru._torch.weights import take_weights
from fastgru.backends import cpu
from fastgru.conversion import Model, convert, with_base
from fastgru.freezing import precision
from fastgru.freezing.c_export import export_c
from fastgru.freezing.linear import FrozenLinear
from fastgru.freezing.modules import Frozen, FrozenGRU, FrozenGRUCell
from fastgru.freezing.probes import Arguments, calls_of_example, linear_probe, probes_of
from fastgru.freezing.storage import DTYPES, Stored
from fastgru.modules import GRU, GRUCell, describe_cell, describe_gru

# Pickles name the classes.
__all__ = ["DTYPES", "Frozen", "FrozenGRU", "FrozenGRUCell", "export_c", "freeze"]

_WEIGHT_HOOKS = (prune.BasePruningMethod, SpectralNorm, WeightNorm)


@torch.no_grad()
def freeze(
    model: Model, dtype: torch.dtype | None = None, *, example: object = None, linear: bool = False
) -> Model:
    """A copy of `model` whose GRUs and cells are packed for inference on a CPU.

    `dtype` is the least precision that their weights may have: `torch.int8`, `bfloat16`, `float16`
    or, by default, `float32`. Input, output and state stay float32. `model` is left as it is.

    Each GRU is run beside float32, and a matrix gets more bits if the error is too large. That is
    done on silence, and on noise or on what the GRU is fed when the model is called with
    `example`: a tuple of arguments, a dict of keyword arguments, or the only argument.

    With `linear=True`, each plain `nn.Linear` is frozen and checked too. Subclasses are not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, got {type(model).__name__}")
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}; got {dtype!r}")
    model = _copy(model)
    found = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, rnn.GRU | rnn.GRUCell) and not isinstance(module, Frozen)
    }
    linears = {name: each for name, each in model.named_modules() if linear and _is_plain(each)}
    if not found and not linears:
        message = f"this {type(model).__name__} holds no nn.GRU or nn.GRUCell that is not frozen"
        warnings.warn(message, stacklevel=3)
    for name, module in found.items():
        if "forward" in vars(module) or not isinstance(convert(module), GRU | GRUCell):
            raise TypeError(
                f"{name or 'this GRU'} cannot be frozen: its forward is wrapped, or it replaces "
                "steps of nn.GRU's forward that a frozen GRU does not take"
            )
    calls = {} if example is None else calls_of_example(_copy(model), found | linears, example)
    for name, module in found.items():
        frozen, weights = _make_frozen(module)
        _pack(frozen, weights, dtype or torch.float32, calls.get(name))
    for name, module in linears.items():
        _freeze_linear(module, dtype or torch.float32, calls.get(name))
    return model


def _is_plain(module: nn.Module) -> bool:
    """Whether it is an `nn.Linear` of real numbers that computes what PyTorch's own does."""
    if parametrize.type_before_parametrizations(module) is not nn.Linear or "forward" in vars(
        module
    ):
        return False
    weight = cast(nn.Linear, module.eval()).weight
    return type(weight) in _torch.PLAIN and weight.is_floating_point() and weight.numel() > 0


def _freeze_linear(module: nn.Module, least: torch.dtype, calls: list[Arguments] | None) -> None:
    def describe(own: nn.Linear) -> tuple[list[Tensor], None]:
        return [own.weight, torch.zeros(own.out_features) if own.bias is None else own.bias], None

    weights = take_weights(module, describe, _WEIGHT_HOOKS, FrozenLinear.live_prefixes)
    matrix = Stored(*(weight.to("cpu", torch.float32) for weight in weights))
    module.__class__ = FrozenLinear
    frozen = cast(FrozenLinear, module)
    if least is torch.float32:
        frozen.strips = [cpu.pack(matrix, gates=1)]
    else:
        probes = [linear_probe(matrix.weight, calls)]
        frozen.strips, frozen.frozen_error = precision.choose([matrix], 1, least, probes)


def _copy(model: Model) -> Model:
    computed = {  # such as a pruned weight, which `deepcopy` refuses
        id(value): value.detach().clone()
        for module in model.modules()
        for held in vars(module).values()
        for value in (held if isinstance(held, list) else [held])
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def _make_frozen(module: nn.Module) -> tuple[Frozen, list[Tensor]]:
    """Give `module` its frozen class, and take its weights out of it."""
    cls = parametrize.type_before_parametrizations(module)
    describe = describe_gru if isinstance(module, rnn.GRU) else describe_cell
    weights = take_weights(module.eval(), describe, _WEIGHT_HOOKS, Frozen.live_prefixes)
    module.__class__ = _frozen_class(cls)
    frozen = cast(Frozen, module)
    frozen._update_options()
    return frozen, [weight.to("cpu", torch.float32) for weight in weights]


def _pack(
    module: Frozen, weights: list[Tensor], least: torch.dtype, calls: list[Arguments] | None
) -> None:
    options, matrices = module.frozen_options, []
    count = len(weights) // (options.layers * (1 + options.bidirectional))
    for first in range(0, len(weights), count):
        w_ih, w_hh, *biases = weights[first : first + count]
        b_ih, b_hh = biases or [w_hh.new_zeros(len(w_hh))] * 2
        matrices += [Stored(w_ih, b_ih), Stored(w_hh, b_hh)]
    if least is torch.float32:
        module.strips = [cpu.pack(matrix) for matrix in matrices]
    else:
        probes = probes_of(options, weights[0], calls)
        module.strips, module.frozen_error = precision.choose(matrices, 3, least, probes)


def _frozen_class(cls: type) -> type:
    return with_base(cls, FrozenGRU if issubclass(cls, rnn.GRU) else FrozenGRUCell)


def _new_frozen(cls: type) -> object:
    """Stored pickles of a frozen subclass call this."""
    return object.__new__(_frozen_class(cls))
