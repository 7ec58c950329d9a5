"""The kernels' arguments: one list of fields gives both the C structs and the host's packing."""

from collections.abc import Mapping

from fastgru.backends.gpu.layer import Gradient, Saved

_NUMBER, _GIVEN, _FILLED = "long long", "const Element*", "Element*"


class Struct:
    """A kernel's one parameter. Every field is 8 bytes wide, and 0 stands for an absent tensor."""

    def __init__(self, name: str, own: Mapping[str, str], base: "Struct | None" = None) -> None:
        self.fields: dict[str, str] = {**(base.fields if base else {}), **own}
        self.index = {field: index for index, field in enumerate(self.fields)}
        members = "".join(f"  {kind} {field};\n" for field, kind in own.items())
        self.name = name
        self.declaration = f"struct {name}{f' : {base.name}' if base else ''} {{\n{members}}};\n"


def _both_directions(name: str) -> dict[str, str]:
    return {name: _GIVEN, f"{name}_reverse": _GIVEN}


def _strided(name: str) -> dict[str, str]:
    """A tensor of (positions, directions, hidden), and its strides in elements."""
    return {name: _GIVEN} | {
        f"{name}_{axis}": _NUMBER for axis in ("position", "direction", "unit")
    }


LAYER = Struct(
    "Layer",
    {
        "steps": _NUMBER,
        "batch": _NUMBER,
        "directions": _NUMBER,
        "offsets": "const long long*",
        "lengths": "const long long*",
        "reset": "const unsigned char*",
        **_both_directions("w_hh"),
        **_strided("decay"),
        **_strided("hold"),
        "recurrent_mask": _GIVEN,  # (directions, batch, hidden)
        "exchange": "Word*",  # `Geometry.exchange_bytes`, all bits set before each launch
        "rows": _NUMBER,  # `Geometry.rows`
    },
)
FORWARD = Struct(
    "Forward",
    {
        **_both_directions("b_hh"),
        "h0": _GIVEN,
        "gates": _FILLED,  # (positions, directions, slots, hidden)
        "slots": _NUMBER,  # all of `Saved` that the form has, if backward may follow
        "output": _FILLED,
        "h_n": _FILLED,
        # Only a variant that `projects` reads these. It needs no `gates` in inference.
        "x": _GIVEN,  # (positions, input_size)
        "input_size": _NUMBER,
        **_both_directions("w_ih"),
        **_both_directions("b_ih"),
    },
    LAYER,
)
BACKWARD = Struct(
    "Backward",
    {
        "saved": _GIVEN,
        "grad_output": _GIVEN,
        "grad_h_n": _GIVEN,
        "gate_grads": _FILLED,  # (positions, directions, 4, hidden)
        "grad_h0": _FILLED,
        "grad_decay": _FILLED,  # (positions, directions, hidden), like the next
        "grad_hold": _FILLED,
    },
    LAYER,
)
PROBE = Struct("ProbeData", {"given": "const Words<4>*", "found": "Words<4>*", "exchange": "Word*"})


def header() -> str:
    """The text of `arguments.cuh`."""
    parts = ['#pragma once\n#include "words.cuh"\nnamespace fastgru {\n']
    for slots in (Saved, Gradient):
        members = ", ".join(f"{slot.name.lower()} = {slot.value}" for slot in slots)
        parts.append(f"struct {slots.__name__} {{ enum {{ {members} }}; }};\n")
    parts += [struct.declaration for struct in (LAYER, FORWARD, BACKWARD, PROBE)]
    return "".join(parts) + "}\n"
