"""`explain`: which backend serves a module's call, and why."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.modules import rnn
from torch.nn.utils.rnn import PackedSequence

from fastgru import dispatch, patching
from fastgru.backends.interface import Kind, Route
from fastgru.freezing.modules import Frozen, describe_frozen
from fastgru.gru.arguments import OptionValues, per_step_of
from fastgru.gru.layout import Lengths
from fastgru.gru.plan import plan_of
from fastgru.modules import GRU, GRUCell, describe_cell, describe_gru


def explain(
    module: torch.nn.Module,
    input: Tensor | PackedSequence,
    hx: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
    decay: Tensor | None = None,
    hold: Tensor | None = None,
) -> Route:
    """Say which `.backend` would serve `module(input, ...)` here and now, and the `.reason`."""
    if not isinstance(module, rnn.GRU | rnn.GRUCell):
        raise TypeError(f"explain takes a GRU or a GRUCell, got {type(module).__name__}")
    if (
        wrapper := vars(module).get("forward")
    ) is not None:  # only a call can tell where that leads
        keywords = {"hx": hx, "lengths": lengths, "reset": reset, "decay": decay, "hold": hold}
        cards = {weight.device for weight in module.parameters() if weight.is_cuda}
        with torch.random.fork_rng(cards), dispatch.recording() as routes:
            wrapper(input, **{k: v for k, v in keywords.items() if v is not None})
        return routes[0] if routes else _on_stock("the forward on this instance calls PyTorch's")
    if not (isinstance(module, GRU | GRUCell) or patching.is_patched()):
        return _on_stock("this is PyTorch's module; fastgru.convert or fastgru.patch speeds it up")
    options: OptionValues
    if isinstance(module, Frozen):
        weights, options = describe_frozen(cast(Frozen, module))
    elif isinstance(module, rnn.GRU):
        weights, options = describe_gru(module)
    else:
        weights, options = describe_cell(module)
    per_step = per_step_of(input, reset, decay, hold)
    route = plan_of(input, hx, weights, options, lengths, per_step)[0].route
    return route if isinstance(module, GRU | GRUCell) else patching.as_served(route)


def _on_stock(reason: str) -> Route:
    return Route("torch", reason, kind=Kind.STOCK)
