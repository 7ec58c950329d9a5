"""Functions that tell the TorchScript ONNX exporter (`dynamo=False`) what to put in its graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, Value

from fastgru import _torch

Attributes = Mapping[str, int | str | Sequence[str]]
Results = Callable[[], tuple[Tensor, Tensor]]


class Builder(Protocol):
    """What the exporter hands to `symbolic`."""

    graph: torch.Graph
    op: Callable[..., Value]


class GruOperator(torch.autograd.Function):
    """ONNX's GRU operator. The exporter traces, so it also needs the operator's results."""

    @staticmethod
    def forward(
        ctx: object, results: Results, attributes: Attributes, *inputs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with _torch.untraced():
            output, h_n = (result.detach() for result in results())
        return output.clone(), h_n.clone()

    @staticmethod
    def symbolic(
        builder: Builder, results: Results, attributes: Attributes, *inputs: Value | None
    ) -> Value:
        def absent() -> Value:
            return builder.op("prim::Constant").setType(torch.OptionalType.ofTensor())

        typed = {f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in attributes.items()}
        given = [absent() if value is None else value for value in inputs]
        return builder.op("GRU", *given, outputs=2, **typed)


class FixedLength(torch.autograd.Function):
    """The identity, which stops the export if the first axis of its input is dynamic.

    The exporter unrolls a loop as it traces, and learns only afterwards which axes are dynamic.
    """

    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def symbolic(builder: Builder, x: Value) -> Value:
        # The exporter can lose track of a size even where no input has a dynamic axis.
        if _sizes(x)[0] is None and any(None in _sizes(each) for each in builder.graph.inputs()):
            raise RuntimeError(
                "a GRU with reset, decay, hold, zoneout or random masks is exported unrolled, so "
                "it needs a fixed number of steps. Leave the time axis out of dynamic_axes; to run "
                "any length, export one step and pass h_n back as hx. If the number is fixed and "
                "the exporter lost track of it, reshape the GRU's input to it, with no size of -1."
            )
        return x


def _sizes(value: Value) -> Sequence[int | None]:
    """None stands for what is dynamic or unknown."""
    kind = value.type()
    sizes = kind.varyingSizes() if isinstance(kind, torch.TensorType) else []
    return [None] if sizes is None else sizes
