"""Compile a kernel once and launch it without Triton's per-call dispatch.

That dispatch costs several times the launch itself, and recompiles whenever an integer becomes 1
or a multiple of 16. Here only the constants, the dtype and one alignment flag pick a binary.
"""

import functools
import inspect
import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

INTERPRETED: bool = triton.knobs.runtime.interpret

# Annotations for the pointers whose elements are not of the kernel's own dtype.
Floats: Any = tl.pointer_type(tl.float32)
Integers: Any = tl.pointer_type(tl.int64)
Flags: Any = tl.pointer_type(tl.int1)

Grid = tuple[int, int, int]
Pointers = Sequence[Tensor | None]  # a kernel tells None from a tensor with `is_given`

_ELEMENTS = {"fp32": torch.float32, "int64": torch.int64, "int1": torch.bool}
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.bool: "*u1",
}
_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}
_NO_HOOKS = (None, None, None)
_interpreter_lock = threading.Lock()  # it patches triton.language while it runs
# Triton unloads a binary that is collected, as one is when two threads race to fill a cache.
# A queued launch or a captured graph may still need it.
_loaded: list[CompiledKernel] = []


class Kernel:
    """A Triton function with its dtype, constants and compiler options.

    Its parameters are pointers, then scalars annotated with their type, then constants.
    """

    def __init__(
        self, function: Any, dtype: torch.dtype, constants: dict[str, Any], **options: Any
    ) -> None:
        self.function = function
        self.parameters = inspect.signature(function.fn).parameters
        self.constants = {name: constants[name] for name in self.parameters if name.isupper()}
        self.options = {"sanitize_overflow": False, "enable_fp_fusion": True, **options}
        self.dtypes = [
            dtype if kind is tl.tensor else _ELEMENTS[kind.element_ty.name]
            for kind in (parameter.annotation for parameter in self.parameters.values())
            if kind is tl.tensor or isinstance(kind, tl.pointer_type)
        ]
        self._floating = [each.is_floating_point for each in self.dtypes]
        self._constant_values = tuple(self.constants.values())
        self._launchers: dict[tuple[int, bool], tuple[Any, tuple[Any, ...]]] = {}

    def launch(
        self,
        device: torch.device,
        grid: Grid,
        pointers: Pointers,
        scalars: Sequence[float],
        repeats: Iterable[Sequence[int]] = ((),),
    ) -> None:
        """Launch on the current stream, once for each of `repeats`, which are the last scalars."""
        if INTERPRETED:
            return self._interpret(device, grid, pointers, scalars, repeats)
        # The public names for the current card and stream each take as long as the launch.
        if (index := device.index) != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(device, grid, pointers, scalars, repeats)
        stream = torch._C._cuda_getCurrentRawStream(index)
        addresses = [0 if pointer is None else pointer.data_ptr() for pointer in pointers]
        bits = functools.reduce(operator.or_, itertools.compress(addresses, self._floating))
        key = (index, bits % 16 == 0)
        run, head = self._launchers.get(key) or self._load(key)
        for last_scalars in repeats:
            run(*grid, stream, *head, *addresses, *scalars, *last_scalars, *self._constant_values)
        return None

    def compile(self, target: GPUTarget, aligned: bool) -> CompiledKernel:
        """Build for floating-point pointers that are all `aligned` to 16 bytes, or not."""
        signature = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if index < len(self.dtypes):
                signature[name] = _POINTER_TYPES[self.dtypes[index]]
            elif parameter.annotation is tl.constexpr:
                signature[name] = "constexpr"
            else:
                signature[name] = _SCALAR_TYPES[parameter.annotation.name]
        hints = {
            (index,): [["tt.divisibility", 16]]
            for index, floating in enumerate(self._floating)
            if aligned and floating
        }
        source = ASTSource(self.function, signature, self.constants, hints)
        return triton.compile(source, target=target, options=self.options)

    def _load(self, key: tuple[int, bool]) -> tuple[Any, tuple[Any, ...]]:
        binary = self.compile(triton.runtime.driver.active.get_current_target(), key[1])
        binary[1, 1, 1]  # loads it on this card, before another thread can find it half loaded
        _loaded.append(binary)
        self._launchers[key] = binary.run, (binary.function, binary.packed_metadata, *_NO_HOOKS)
        return self._launchers[key]

    def _interpret(
        self,
        device: torch.device,
        grid: Grid,
        pointers: Pointers,
        scalars: Sequence[float],
        repeats: Iterable[Sequence[int]],
    ) -> None:
        tensors = [
            torch.empty(0, dtype=dtype, device=device) if pointer is None else pointer.detach()
            for pointer, dtype in zip(pointers, self.dtypes, strict=True)
        ]
        assert [tensor.dtype for tensor in tensors] == self.dtypes  # a card would not notice
        with _interpreter_lock, np.errstate(all="ignore"):
            for last_scalars in repeats:
                self.function[grid](*tensors, *scalars, *last_scalars, **self.constants)
