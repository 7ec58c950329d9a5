"""Sizes that are known only when a program runs, since they follow from the input's length."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar


@dataclass(frozen=True)
class Size:
    """An integer expression in the call's steps and positions, as Python source."""

    source: str

    def __add__(self, other: "int | Size") -> "Size":
        return Size(f"({self.source} + {_source(other)})")

    def __mul__(self, other: int) -> "Size":
        return Size(f"({self.source} * {_source(other)})")

    def __floordiv__(self, other: "int | Size") -> "Size":
        return Size(f"({self.source} // {_source(other)})")

    def __neg__(self) -> "Size":
        return Size(f"(-{self.source})")

    __radd__, __rmul__ = __add__, __mul__


STEPS, POSITIONS = Size("steps"), Size("positions")
Count = TypeVar("Count", int, Size)


def ceil_div(count: Count, size: "int | Count") -> Count:
    return -(-count // size)


def dense_strides(shape: Sequence[int | Size]) -> tuple[int | Size, ...]:
    return tuple(accumulate(shape[::-1], operator.mul, initial=1))[-2::-1]


def evaluator(values: tuple[object, ...]) -> Callable[[int, int], Any]:
    """A function of steps and positions that gives these nested tuples with each `Size` worked out.

    As one compiled expression it takes about a microsecond, where a call for each would take ten.
    """
    return eval(f"lambda steps, positions: {_source(values)}")


def _source(value: Any) -> str:
    if isinstance(value, Size):
        return value.source
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_source(each)}, ' for each in value)})"
    return repr(float(value) if isinstance(value, float) else operator.index(value))
