"""One GRU layer on a GPU: large products over all steps, around the recurrence.

Direction 1 runs from the last step to the first. A dead step leaves its row's state as it is, and
a reset there has no effect. Dead positions exist in padded input only: packed input has none.
"""

import enum
from dataclasses import dataclass
from typing import Protocol

from fastgru.backends.gpu.program import NULL, Pointer, Program
from fastgru.backends.interface import Call, Form
from fastgru.backends.sizes import Size


class Saved(enum.IntEnum):
    """What forward leaves at each position. Before that, the first three hold the projection."""

    R = 0
    Z = 1
    N = 2
    HIDDEN_N = 3  # the candidate's hidden product with its bias; with the reset before it, r * READ
    STATE = 4  # after any reset, before decay
    READ = 5  # what the hidden products read; only with decay or a recurrent mask


class Gradient(enum.IntEnum):
    """Before activation. The first three are the input product's, the last three the hidden's."""

    N = 0
    R = 1
    Z = 2
    HIDDEN_N = 3


PROJECTED_SLOTS = 3
WEIGHTS = [f"{name}{way}" for way in ("", "_reverse") for name in ("w_ih", "w_hh", "b_ih", "b_hh")]


def saved_slots(form: Form) -> int:
    """The last of them is what the hidden products read."""
    return (Saved.READ if form.decay or form.recurrent_mask else Saved.STATE).value + 1


@dataclass
class Layer:
    """Kernels take these by name. Each tensor is contiguous, and an absent one counts as zeros."""

    steps: Size
    batch: int
    directions: int
    positions: Size
    input_size: int
    slots: int  # `saved_slots`, or `PROJECTED_SLOTS` if no backward pass follows
    offsets: Pointer
    lengths: Pointer
    reset: Pointer
    x: Pointer  # (positions, input_size)
    gates: Pointer  # (positions, directions, slots, hidden); anything where dead, NaN included
    recurrent_mask: Pointer  # (directions, batch, hidden), like every state

    # With one direction, the reverse ones repeat the others.
    w_ih: Pointer
    w_hh: Pointer
    w_ih_reverse: Pointer
    w_hh_reverse: Pointer
    b_ih: Pointer = NULL
    b_hh: Pointer = NULL
    b_ih_reverse: Pointer = NULL
    b_hh_reverse: Pointer = NULL

    # (positions, directions, hidden), with these strides.
    decay: Pointer = NULL
    decay_position: int = 0
    decay_direction: int = 0
    decay_unit: int = 0
    hold: Pointer = NULL
    hold_position: int = 0
    hold_direction: int = 0
    hold_unit: int = 0

    h0: Pointer = NULL
    output: Pointer = NULL  # (positions, directions, hidden), zero where dead
    h_n: Pointer = NULL

    # Backward fills those that are there, with zeros where dead, and leaves `gates` as it is.
    grad_output: Pointer = NULL  # given; anything where dead
    grad_h_n: Pointer = NULL  # given
    gate_grads: Pointer = NULL  # (positions, directions, len(Gradient), hidden)
    grad_x: Pointer = NULL
    grad_h0: Pointer = NULL
    grad_decay: Pointer = NULL  # shaped like the output, as is the next
    grad_hold: Pointer = NULL
    grad_weights: tuple[Pointer, ...] = ()  # in the weights' order
    groups: int = 0  # as in `Needs`


class Recurrence(Protocol):
    """Adds to a program the loop over time, in all directions, of layers with one input size."""

    projects: bool  # forward multiplies the input itself, and in inference needs no `gates`

    def forward(self, program: Program, layer: Layer) -> None: ...

    def backward(self, program: Program, layer: Layer) -> None: ...


class Products(Protocol):
    """Adds to a program a layer's products over all steps."""

    def project(self, program: Program, call: Call, layer: Layer) -> None: ...

    def input_gradient(self, program: Program, call: Call, layer: Layer) -> None: ...

    def weight_gradients(self, program: Program, call: Call, layer: Layer) -> None: ...


def by_name(weights: tuple[Pointer, ...] | range, directions: int) -> dict[str, Pointer]:
    """A layer's weights or their gradients, under the names that `Layer` has for the weights."""
    count = len(weights) // directions
    names = WEIGHTS if count == 4 else [name for name in WEIGHTS if name.startswith("w")]
    return dict(zip(names, (*weights[:count], *weights[-count:]), strict=True))
