"""What a backend implements, and the named records that cross to it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Form(NamedTuple):
    """How a step departs from `nn.GRU`'s. The last three say which `Multipliers` are given."""

    reset_after: bool = True
    relu: bool = False
    decay: bool = False
    hold: bool = False
    recurrent_mask: bool = False


PLAIN = Form()


class Needs(NamedTuple):
    """Which gradients a backward pass must compute."""

    x: bool
    h0: bool
    weights: bool
    decay: bool = False
    hold: bool = False
    # If not 0, the weights' gradients get a first axis of this size: one sum for each of as many
    # equal runs of neighbouring rows. Never with packed input.
    groups: int = 0


def size_class(size: int) -> int:
    """The next power of two, or zero for zero."""
    return size and 1 << (size - 1).bit_length()


class Call(NamedTuple):
    """All that the choice and the preparation of a kernel may depend on.

    `steps` and `packed_positions` only guide those. A `Stack` takes any number of steps.
    """

    device: torch.device
    dtype: torch.dtype
    steps: int
    batch: int
    input_size: int
    hidden: int
    directions: int = 1
    ragged: bool = False  # packed input or lengths
    training: bool = False  # a backward pass may follow
    tf32: bool = False  # float32 products may round their operands to TF32
    needs_kernel: bool = False  # PyTorch's operator cannot serve it, or should not
    layers: int = 1
    bias: bool = True
    packed_positions: int | None = None
    cell: bool = False  # one step, whose tensors have no axis of steps or of layers
    form: Form = PLAIN
    frozen: bool = False  # the weights are the strips of `freeze`, two a layer and direction
    needs: Needs | None = None  # of the backward pass; with None, forward saves nothing for one
    bfloat16_products: bool = False  # a CPU's products may round their operands to bfloat16

    def rounded(self) -> "Call":
        """The call that stands for all of about this length, which share a kernel and a plan."""
        positions = self.packed_positions and size_class(self.packed_positions)
        return self._replace(steps=size_class(self.steps), packed_positions=positions)

    @property
    def leading(self) -> tuple[int, ...]:
        """The axes of the input and the output before their last."""
        if self.packed_positions is not None:
            return (self.packed_positions,)
        return (self.batch,) if self.cell else (self.steps, self.batch)

    @property
    def positions(self) -> int:
        return self.steps * self.batch if self.packed_positions is None else self.packed_positions

    @property
    def input_sizes(self) -> list[int]:
        """For each layer and then each direction."""
        above = [self.directions * self.hidden] * (self.layers - 1)
        return [size for size in (self.input_size, *above) for _ in range(self.directions)]

    @property
    def weights_per_direction(self) -> int:
        """`weight_ih` and `weight_hh`, then their biases if there are any."""
        return 4 if self.bias else 2

    @property
    def weight_count(self) -> int:
        return self.layers * self.directions * self.weights_per_direction

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        """In the order of `nn.GRU.parameters()`."""
        gates = 3 * self.hidden
        of_direction = [
            [(gates, n), (gates, self.hidden), (gates,), (gates,)] for n in self.input_sizes
        ]
        return [shape for shapes in of_direction for shape in shapes[: self.weights_per_direction]]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.leading, self.directions * self.hidden)

    @property
    def state_shape(self) -> tuple[int, ...]:
        if self.cell:
            return (self.batch, self.hidden)
        return (self.layers * self.directions, self.batch, self.hidden)


def on_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    return tf32 or dtype != torch.float32


class Kind(enum.Enum):
    """How a route's code is reached."""

    KERNEL = enum.auto()
    COMPILED = enum.auto()  # a registered operator, which chooses its kernel when it runs
    TRANSFORMED = enum.auto()  # likewise, below the transforms of `torch.func`
    STOCK = enum.auto()  # PyTorch's own GRU operator, which on a GPU is cuDNN
    ONNX = enum.auto()  # ONNX's GRU operator, in an export
    LOOP = enum.auto()  # tensor operations, for what PyTorch's operator cannot do


class Route(NamedTuple):
    """Which code serves a call, and why."""

    backend: str  # torch, cpu, triton or cuda
    reason: str
    kernel: str = ""  # which of the backend's kernels, where it has several
    kind: Kind = Kind.KERNEL
    lasting: bool = True  # it may be kept for calls like this one


class Layout(NamedTuple):
    """Where the steps of each row lie. Its tensors are contiguous and on the input's device.

    Step `t` of row `b` is position `offsets[t] + b`, and is live while `t < lengths[b]`.
    """

    offsets: Tensor | None = None  # int64 (steps,), packed input only; None means t * batch
    lengths: Tensor | None = None  # int64 (batch,), always given with offsets; None means steps
    reset: Tensor | None = None  # bool, one a position: the state is zeroed before that step

    def steps(self, x: Tensor) -> int:
        """Of the time-major or packed input `x`, or of a cell's."""
        if self.offsets is not None:
            return self.offsets.shape[0]
        return x.shape[0] if x.dim() == 3 else 1


DENSE = Layout()


class Multipliers(NamedTuple):
    """Factors of the input's dtype and device, with any strides. A step of every layer is:

        h = decay * h                 after any reset
        g = recurrent_mask * h        what the hidden products read
        new = (1 - z) * n + z * h
        h = hold * h + (1 - hold) * new

    `decay` and `hold` are (layers, *x.shape[:-1], directions, hidden), where any axis may have
    size 1 instead, and may hold anything at dead positions. `decay` has one direction.
    """

    decay: Tensor | None = None
    hold: Tensor | None = None
    recurrent_mask: Tensor | None = None  # shaped like the state
    dropout_masks: Tensor | None = None  # (layers - 1, *output.shape), on what a layer passes up


NO_MULTIPLIERS = Multipliers()


class Gradients(NamedTuple):
    """In the input's dtype or in float32; None or empty where not needed.

    Those of `decay` and `hold` are zero at dead positions. Where the multiplier has an axis of
    size 1 they may have its full size, and the caller sums them.
    """

    x: Tensor | None
    h0: Tensor | None
    weights: Sequence[Tensor]
    decay: Tensor | None = None
    hold: Tensor | None = None


Results = tuple[Tensor, Tensor | None]  # the output, and h_n unless it is a cell's


class Stack(Protocol):
    """All layers and directions of a GRU, prepared for one `Call`. Threads may share it.

    Arguments are checked already: plain tensors of one dtype and device, with any strides and
    alignment, at least one step and one row. `weights` is in the order of `nn.GRU.parameters()`.
    None stands for a state or a gradient of zeros. Results are new and contiguous.
    """

    def new_saved(self, x: Tensor) -> Tensor:
        """Allocate what forward leaves for backward."""

    def forward(
        self,
        x: Tensor,
        h0: Tensor | None,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor | None,
    ) -> Results:
        """Return the output, zero where dead, and h_n, or None for a cell. Neither is a view."""

    def backward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor,
        grad_output: Tensor | None,
        grad_h_n: Tensor | None,
        needs: Needs,
    ) -> Gradients:
        """`saved` stays as it is, since backward may run again."""


class Choice(NamedTuple):
    route: Route
    stack: Stack | None = None  # on a kernel's route
