"""What passes between the GRU or the loss and a backend, and what a backend implements."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where the steps of each row lie. Its tensors are contiguous and on the input's device.

    Step `t` of row `b` is position `offsets[t] + b`, and is live while `t < lengths[b]`.
    """

    steps: int
    batch: int
    offsets: Tensor | None = None  # int64 (steps,), packed input only; None means t * batch
    lengths: Tensor | None = None  # int64 (batch,), always given with offsets; None means steps
    reset: Tensor | None = None  # bool, one a position: the state is zeroed before that step


class Call(NamedTuple):
    """All that the choice of a GPU kernel may depend on."""

    device: torch.device
    dtype: torch.dtype
    steps: int
    batch: int
    input_size: int
    hidden: int
    directions: int
    ragged: bool  # packed input or lengths
    training: bool  # a backward pass may follow
    tf32: bool
    needs_kernel: bool  # cuDNN is no option: resets, empty rows, device lengths, torch.compile
    layers: int = 1


def on_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    return tf32 or dtype != torch.float32


class Route(NamedTuple):
    """Which code serves a call, and why."""

    backend: str  # torch, cpu, triton or cuda
    reason: str
    kernel: str = ""  # which of the backend's kernels, where it has several
    tf32: bool = False  # float32 products may round their operands to TF32


class Needs(NamedTuple):
    """Which gradients a backward pass must compute."""

    input: bool
    state: bool
    weights: bool


class Targets(NamedTuple):
    """Which rows of the logits count, and against what. Tensors are on the logits' device."""

    classes: Tensor  # int64 (rows,), contiguous
    lengths: Tensor | None  # int64 (rows / steps,): row i needs i % steps < lengths[i // steps]
    steps: int
    ignore_index: int
    smoothing: float
    reduction: str  # mean, sum or none

    def loss_shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.reduction == "none" else ()

    def new_loss_and_stats(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The results of `LossBackend.loss_forward`, unfilled."""
        rows = logits.shape[0]
        stats = logits.new_empty(3 * rows + 1, dtype=torch.float32)
        return stats.new_empty(self.loss_shape(rows)), stats


def new_layer_gradients(
    hidden: Tensor, weight: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of `LossBackend.linear_loss`, unfilled."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    return [
        hidden.new_empty(*shape, dtype=torch.float32) if needed else None
        for shape, needed in shapes
    ]


class ScanBackend(Protocol):
    """One GRU layer over all steps, in one or both directions.

    Arguments are checked already: plain tensors of one dtype and device, with any strides and
    alignment, at least one step and one row. `x` is (steps, batch, features), or (positions,
    features) when packed. `weights` holds, for each direction, `w_ih, w_hh` and then, in a layer
    with bias, `b_ih, b_hh`. States are (directions, batch, hidden), and None stands for zeros.
    Results are new contiguous tensors of that dtype, none a view.
    """

    def new_saved(self, x: Tensor, hidden: int, directions: int) -> Tensor:
        """Allocate what forward leaves for backward. Works on fake tensors and symbolic sizes."""

    def scan_forward(
        self,
        x: Tensor,
        h0: Tensor | None,
        weights: Sequence[Tensor],
        directions: int,
        layout: Layout,
        route: Route,
        saved: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output, (*x.shape[:-1], directions * hidden) and zero where dead, and h_n."""

    def scan_backward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        directions: int,
        layout: Layout,
        route: Route,
        saved: Tensor,
        grad_output: Tensor | None,
        grad_h_n: Tensor | None,
        needs: Needs,
    ) -> tuple[Tensor | None, Tensor | None, list[Tensor]]:
        """Return the gradients of x, h0 and weights (None or [] if not needed); keep `saved`."""


class LossBackend(Protocol):
    """Cross-entropy of (rows, classes) logits, with any strides and one row or more.

    A loss is float32: a scalar or, without reduction, (rows,) with zeros where masked.
    """

    def loss_forward(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the loss and, for backward alone, float32 statistics of (3 * rows + 1,)."""

    def loss_backward(
        self, logits: Tensor, targets: Targets, stats: Tensor, grad: Tensor
    ) -> Tensor:
        """Return the logits' gradient, contiguous and of their dtype, given the loss's."""

    def linear_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        scale: Tensor | None,
        needs: Sequence[bool],
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the loss of `F.linear(hidden, weight, bias)`, and float32 gradients as needed.

        Without reduction, they are those of the rows' losses weighted by `scale` (rows,).
        """
