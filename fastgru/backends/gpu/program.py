"""Allocations and launches that are worked out once, and replayed on each call's tensors."""

import contextlib
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from fastgru import _torch
from fastgru.backends.sizes import Size, ceil_div, dense_strides, evaluator

# The index of an address in a call's list of them: first those of tensors, and from the end those
# within tensors.
Pointer = int
NULL: Pointer = 0
_WIDEST_LOAD = 16  # bytes
_PIECE = 256  # pieces of a buffer are as aligned as `cudaMalloc` would make them
_NOT_CONTIGUOUS = 1  # in place of an address, and so aligned to nothing

Shape = tuple[int | Size, ...]
Late = Sequence[Any]  # what was given to `Program.late`, with this run's sizes
Part = tuple[Pointer, Shape] | tuple[Pointer, Shape, torch.dtype]
Tensors = list[Tensor | None]
# Given the tensors, the addresses, the stream and the late values.
Step = Callable[[Tensors, list[int], int, Late], object]


class Program:
    """Declare what is `given`, add the rest, and end with `returns`.

    It holds no tensor, and threads may share it. Kernels may count on floating-point pointers being
    multiples of `alignment`: a given tensor that is not is copied, so no address picks a binary.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, alignment: int) -> None:
        self.device, self.dtype, self.alignment = device, dtype, math.gcd(alignment, _WIDEST_LOAD)
        self.card = device.index if device.type == "cuda" else None  # else interpreted or emulated
        self.steps: list[Step] = []
        self.context: Any = None  # the driver's, if the steps need it to be current
        self.binaries: set[str] = set()  # describes the code that the steps run
        self.blocks_wait = False  # in some launch, on each other, so that it could hang
        self._allocate = _torch.allocator(device)
        self._strided = [True]
        self._shapes: list[Shape] = []  # of the new tensors
        self._dtypes: list[torch.dtype] = []
        self._owners: list[Pointer] = []  # for each address within a tensor
        self._offsets: list[int | Size] = []  # in bytes
        self._late: list[object] = []
        self._buffers: dict[int | None, Pointer] = {}
        self._scratch: dict[tuple[str, int | Size], Pointer] = {}

    def given(self, count: int, strided: bool = False) -> range:
        """The next arguments of `run`, which may be None. Unless `strided`, it makes them dense."""
        self._strided += [strided] * count
        return range(len(self._strided) - count, len(self._strided))

    def new(self, shape: Sequence[int | Size], dtype: torch.dtype | None = None) -> Pointer:
        self._shapes.append(tuple(shape))
        self._dtypes.append(dtype or self.dtype)
        return len(self._strided) + len(self._shapes) - 1

    def scratch(self, name: str, count: int | Size, dtype: torch.dtype | None = None) -> Pointer:
        """Workspace, which all who ask with this name and size use in turn."""
        key = name, count * (dtype or self.dtype).itemsize
        if key not in self._scratch:
            self._scratch[key] = self.piece(key[1])
        return self._scratch[key]

    def piece(self, size: int | Size, fill: int | None = None) -> Pointer:
        """Reserve a private slice of the one buffer that has this `fill` in every byte."""
        if fill not in self._buffers:
            self._buffers[fill] = new = self.new((0,), torch.uint8)
            if fill is not None:
                self.steps.append(lambda tensors, *_: cast(Tensor, tensors[new]).fill_(fill))
        buffer = self._buffers[fill]
        index = buffer - len(self._strided)
        (used,) = self._shapes[index]
        self._shapes[index] = (used + ceil_div(size, _PIECE) * _PIECE,)  # type: ignore[type-var]
        return self._within(buffer, used)

    def at(self, pointer: Pointer, elements: int | Size) -> Pointer:
        return self._within(pointer, elements * self.dtype.itemsize)

    def _within(self, pointer: Pointer, offset: int | Size) -> Pointer:
        if not (pointer and offset):
            return pointer
        if pointer < 0:
            pointer, offset = self._owners[pointer], self._offsets[pointer] + offset
        self._owners.insert(0, pointer)
        self._offsets.insert(0, offset)
        return -len(self._owners)

    def late(self, value: object) -> int:
        """Where a step will find this number or nested tuple, with each `Size` in it worked out."""
        self._late.append(value)
        return len(self._late) - 1

    def apply(self, function: Callable[..., object], *parts: Part) -> None:
        """Add a call of `function` on views, each given as (pointer, shape) and maybe a dtype."""
        views = self.views(parts)
        self.steps.append(lambda tensors, _, __, late: function(*views(tensors, late)))
        self.binaries.add(getattr(function, "func", function).__qualname__)

    def views(self, parts: Sequence[Part]) -> Callable[[Tensors, Late], Tensors]:
        """A function of a run's tensors and late values that gives the views of `apply`."""
        owners = [self._owners[part[0]] if part[0] < 0 else part[0] for part in parts]
        dtypes = [part[2] if len(part) == 3 else self.dtype for part in parts]
        places = self.late([(self._offsets[p[0]] if p[0] < 0 else 0, p[1]) for p in parts])
        return lambda tensors, late: [
            _view(tensors[owner], dtype, *place)
            for owner, dtype, place in zip(owners, dtypes, late[places], strict=True)
        ]

    def returns(self, *results: Pointer) -> "Program":
        self._results = itemgetter(*results)
        strides = [dense_strides(shape) for shape in self._shapes]
        self._evaluate = evaluator((self._shapes, strides, self._offsets, self._late))
        return self

    def run(self, *given: Tensor | None, sizes: tuple[int, int] = (0, 0)) -> Any:
        """Enqueue on the card's current stream, for the steps and positions in `sizes`.

        Nothing waits, so a CUDA graph can capture it.
        """
        card, stream = self.card, 0
        if card is not None:
            if card != _torch.current_card() or (self.context and not self.context.is_current()):
                with torch.cuda.device(card), self.context or contextlib.nullcontext():
                    return self.run(*given, sizes=sizes)
            stream = _torch.current_stream(card)
        shapes, strides, offsets, late = self._evaluate(*sizes)
        tensors = [None, *given, *map(self._allocate, shapes, strides, self._dtypes)]
        addresses = [
            0
            if tensor is None
            else tensor.data_ptr()
            if tensor.is_contiguous()
            else _NOT_CONTIGUOUS
            for tensor in tensors
        ]
        if math.gcd(*addresses) % self.alignment:
            tensors[: len(self._strided)] = map(self._usable, tensors, self._strided)
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if offsets:
            inner = zip(self._owners, offsets, strict=True)
            addresses += [addresses[owner] and addresses[owner] + offset for owner, offset in inner]
        for step in self.steps:
            step(tensors, addresses, stream, late)
        return self._results(tensors)

    def _usable(self, tensor: Tensor | None, strided: bool) -> Tensor | None:
        if tensor is None or strided:
            return tensor
        if tensor.is_floating_point() and tensor.data_ptr() % self.alignment:
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.contiguous()


def _view(
    tensor: Tensor | None, dtype: torch.dtype, offset: int, shape: Sequence[int]
) -> Tensor | None:
    if tensor is None:
        return None
    assert tensor.dtype in (dtype, torch.uint8)  # a card would not notice
    start = tensor.storage_offset() + offset // dtype.itemsize
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), start, shape)  # type: ignore[call-overload]
