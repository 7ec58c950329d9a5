"""Lets a backward pass see the tensors that its forward pass saw.

Autograd saves an input by reference and notices only edits in place. Assigning `.data`, as weight
noise and `Module.to` do, gives the same tensor other memory, of any size. `nn.GRU` is safe because
its operations save views of their inputs. A snapshot does the same in a fifth of a view's time.
"""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

_Given = TypeVar("_Given", Tensor, Tensor | None)


def take(tensors: Iterable[_Given]) -> list[_Given]:
    """The tensors' present memory and shapes, without a copy and without their graph."""
    return [tensor if tensor is None else tensor.data for tensor in tensors]


def views(tensors: Iterable[_Given]) -> list[_Given]:
    """Snapshots that stay in the graph, for where the originals cannot be kept beside them."""
    with torch.enable_grad():
        return [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def reconnect(
    snapshots: Iterable[_Given],
    originals: Iterable[_Given],
    edges: Iterable[tuple[Node | None, int]],
) -> list[_Given]:
    """The snapshots' values with the originals' graph, for a backward pass that recomputes.

    `edges` are the `next_functions` of the node that took the originals.
    """
    connected, nodes = [], {node for node, _ in edges}
    for snapshot, tensor in zip(snapshots, originals, strict=True):
        if snapshot is not None and tensor is not None and not tensor.is_set_to(snapshot):
            # A leaf that changes its dtype or device gets a new node, even if it changes back.
            moved = tensor.requires_grad and get_gradient_edge(tensor).node not in nodes
            if moved or (tensor.shape, tensor.dtype) != (snapshot.shape, snapshot.dtype):
                raise RuntimeError(
                    "an input or weight needed for a higher-order gradient has changed its "
                    "shape, dtype or device since the forward pass"
                )
            (tensor,) = views([tensor])
            tensor.data = snapshot
        connected.append(tensor)
    return connected
