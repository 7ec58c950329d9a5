"""Compile a kernel once and launch it without Triton's per-call dispatch.

That dispatch costs several times the launch itself, and recompiles whenever an integer becomes 1
or a multiple of 16. Here only the constants, the dtypes and one alignment flag pick a binary.
"""

import inspect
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

# A dtype stands for a null pointer to that type, which a kernel detects with `is_given`.
Pointer = Tensor | torch.dtype

_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.bool: "*u1",
}
_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "fp32": "fp32"}
_interpreter_lock = threading.Lock()  # it patches triton.language while it runs
# Triton unloads a binary that is collected, as one is when two threads race to fill a cache.
# A queued launch or a captured graph may still need it.
_loaded: list[CompiledKernel] = []


def or_null(tensor: Tensor | None, dtype: torch.dtype) -> Pointer:
    return dtype if tensor is None else tensor


def each_direction(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Pointer, Pointer]:
    """A weight's pointers for directions 0 and 1."""
    return (tensors[0], tensors[-1]) if tensors else (dtype, dtype)


class Kernel:
    """A Triton function with its constants and compiler options.

    Its parameters are pointers, then scalars annotated with their type, then constants.
    """

    def __init__(self, function: Any, constants: dict[str, Any], **options: Any) -> None:
        self.function = function
        self.parameters = inspect.signature(function.fn).parameters
        self.constants = {name: constants[name] for name in self.parameters if name.isupper()}
        self.options = {"sanitize_overflow": False, "enable_fp_fusion": True, **options}
        self._constant_values = tuple(self.constants.values())
        self._binaries: dict[tuple[object, ...], CompiledKernel] = {}

    def launch(
        self,
        device: torch.device,
        grid: tuple[int, int, int],
        pointers: Sequence[Pointer],
        scalars: Sequence[float],
        repeats: Iterable[Sequence[int]] = ((),),
    ) -> None:
        """Launch on the current stream, once for each of `repeats`, which are the last scalars."""
        if INTERPRETED:
            self._interpret(device, grid, pointers, scalars, repeats)
        elif device.index == torch.cuda.current_device():
            self._enqueue(device.index, grid, pointers, scalars, repeats)
        else:
            with torch.cuda.device(device):
                self._enqueue(device.index, grid, pointers, scalars, repeats)

    def compile(
        self, target: GPUTarget, dtypes: Sequence[torch.dtype], aligned: bool
    ) -> CompiledKernel:
        """Build for pointers to `dtypes`, whose floating-point ones are `aligned` to 16 bytes."""
        signature = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if index < len(dtypes):
                signature[name] = _POINTER_TYPES[dtypes[index]]
            elif parameter.annotation is tl.constexpr:
                signature[name] = "constexpr"
            else:
                signature[name] = _SCALAR_TYPES[parameter.annotation.name]
        hints = {
            (index,): [["tt.divisibility", 16]]
            for index, dtype in enumerate(dtypes)
            if aligned and dtype.is_floating_point
        }
        source = ASTSource(self.function, signature, self.constants, hints)
        return triton.compile(source, target=target, options=self.options)

    def _enqueue(
        self,
        index: int,
        grid: tuple[int, int, int],
        pointers: Sequence[Pointer],
        scalars: Sequence[float],
        repeats: Iterable[Sequence[int]],
    ) -> None:
        addresses, dtypes, aligned = inspect_pointers(pointers)
        driver = triton.runtime.driver.active
        key = (index, aligned, *dtypes)
        binary = self._binaries.get(key)
        if binary is None:
            binary = self.compile(driver.get_current_target(), dtypes, aligned)
            binary[grid]  # loads it on this device, before another thread can find it half loaded
            _loaded.append(binary)
            self._binaries[key] = binary
        run = binary.run
        stream = driver.get_current_stream(index)
        no_hooks = (None, None, None)
        head = (*grid, stream, binary.function, binary.packed_metadata, *no_hooks)
        for last_scalars in repeats:
            run(*head, *addresses, *scalars, *last_scalars, *self._constant_values)

    def _interpret(
        self,
        device: torch.device,
        grid: tuple[int, int, int],
        pointers: Sequence[Pointer],
        scalars: Sequence[float],
        repeats: Iterable[Sequence[int]],
    ) -> None:
        tensors = [
            p.detach() if isinstance(p, Tensor) else torch.empty(0, dtype=p, device=device)
            for p in pointers
        ]
        with _interpreter_lock, np.errstate(all="ignore"):
            for last_scalars in repeats:
                self.function[grid](*tensors, *scalars, *last_scalars, **self.constants)


def inspect_pointers(pointers: Sequence[Pointer]) -> tuple[list[int], list[torch.dtype], bool]:
    """Return their addresses and dtypes, and whether the floating-point ones are all aligned."""
    addresses, dtypes, aligned = [], [], True
    for pointer in pointers:
        if isinstance(pointer, torch.dtype):
            address, dtype = 0, pointer
        else:
            address, dtype = pointer.data_ptr(), pointer.dtype
            if address & 15 and dtype.is_floating_point:
                aligned = False
        addresses.append(address)
        dtypes.append(dtype)
    return addresses, dtypes, aligned
