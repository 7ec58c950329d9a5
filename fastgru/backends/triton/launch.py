"""Compile a kernel once and launch it without Triton's per-call dispatch.

That dispatch costs several times the launch itself, and recompiles whenever an integer becomes 1
or a multiple of 16. Here only the constants, the dtype and the program's alignment pick a binary.
"""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from fastgru.backends.gpu.program import Late, Pointer, Program, Tensors
from fastgru.backends.sizes import Size

INTERPRETED: bool = triton.knobs.runtime.interpret

# Annotations for the pointers whose elements are not of the kernel's own dtype.
Floats: Any = tl.pointer_type(tl.float32)
Integers: Any = tl.pointer_type(tl.int64)
Flags: Any = tl.pointer_type(tl.int1)

Launcher = tuple[Callable[..., None], tuple[object, ...]]  # and the arguments after the stream
Grid = tuple[int | Size, int | Size, int | Size]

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
    It tells a null pointer with `is_given`.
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
        self._variables = [name for name in self.parameters if name not in self.constants]
        self._recipe = (function.fn.__name__, dtype, self.constants, self.options)
        self._launchers: dict[tuple[int | None, int], Launcher] = {}

    def add(
        self, program: Program, grid: Grid, arguments: Mapping[str, Any], turns: Size | None = None
    ) -> None:
        """Add a launch, or one for each of `turns`: the last two scalars are then t and t + 1."""
        values = itemgetter(*self._variables)(arguments)
        pointers, scalars = values[: len(self.dtypes)], values[len(self.dtypes) :]
        own = program.late((grid, scalars[:-2] if turns else scalars, turns or 0))
        program.binaries.add(repr((*self._recipe, program.alignment)))
        if INTERPRETED:
            return self._add_interpreted(program, pointers, own)
        if (key := (program.card, program.alignment)) not in self._launchers:
            with torch.cuda.device(program.card):
                self._launchers[key] = self._load(program.alignment)
        run, head = self._launchers[key]
        pick, constants = itemgetter(*pointers), tuple(self.constants.values())

        def launch(_: object, addresses: list[int], stream: int, late: Late) -> None:
            grid, scalars, turns = late[own]
            if not turns:
                run(*grid, stream, *head, *pick(addresses), *scalars, *constants)
                return
            same = (*grid, stream, *head, *pick(addresses), *scalars)
            for turn in range(turns):
                run(*same, turn, turn + 1, *constants)

        return program.steps.append(launch)

    def compile(self, target: GPUTarget, alignment: int) -> CompiledKernel:
        """Build for floating-point pointers that are all multiples of `alignment`."""
        signature = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if index < len(self.dtypes):
                signature[name] = _POINTER_TYPES[self.dtypes[index]]
            elif parameter.annotation is tl.constexpr:
                signature[name] = "constexpr"
            else:
                signature[name] = _SCALAR_TYPES[parameter.annotation.name]
        hints = {
            (index,): [["tt.divisibility", alignment]]
            for index, dtype in enumerate(self.dtypes)
            if dtype.is_floating_point and alignment > dtype.itemsize
        }
        source = ASTSource(self.function, signature, self.constants, hints)
        return triton.compile(source, target=target, options=self.options)

    def _load(self, alignment: int) -> Launcher:
        binary = self.compile(triton.runtime.driver.active.get_current_target(), alignment)
        binary[1, 1, 1]  # loads it on this card, before another thread can find it half loaded
        _loaded.append(binary)
        return binary.run.__call__, (binary.function, binary.packed_metadata, *_NO_HOOKS)

    def _add_interpreted(self, program: Program, pointers: Sequence[Pointer], own: int) -> None:
        typed = zip(pointers, self.dtypes, strict=True)
        views = program.views([(pointer, (1,), dtype) for pointer, dtype in typed])

        def interpret(tensors: Tensors, _: object, __: int, late: Late) -> None:
            given = [
                torch.empty(0, dtype=dtype, device=program.device) if view is None else view
                for view, dtype in zip(views(tensors, late), self.dtypes, strict=True)
            ]
            grid, scalars, turns = late[own]
            with _interpreter_lock, np.errstate(all="ignore"):
                for turn in range(turns or 1):
                    last = (turn, turn + 1) if turns else ()
                    self.function[grid](*given, *scalars, *last, **self.constants)

        program.steps.append(interpret)
