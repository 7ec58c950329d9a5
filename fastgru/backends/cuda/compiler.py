"""Compile a variant with NVRTC, which needs neither a toolkit nor a GPU, and keep it on disk."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from fastgru import caches
from fastgru.backends.cuda import arguments
from fastgru.backends.cuda.variants import KernelError, Variant
from fastgru.backends.gpu.card import cuda_sources

_DIGEST_BYTES = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's count of registers, spills and shared memory


@functools.cache
def sources() -> Mapping[str, str]:
    """The kernels' files by name."""
    if not (paths := cuda_sources()):
        raise KernelError("the CUDA sources are missing from this installation")
    files = {path.name: path.read_text(encoding="utf-8") for path in paths}
    return files | {"arguments.cuh": arguments.header()}


def cubin(variant: Variant, arch: int) -> bytes:
    """The variant's machine code for `sm_{arch}`, compiled only if the cache lacks it."""
    recipe = (version(), variant.source, _options(variant, arch), sources())
    name = f"{variant.source}-{hashlib.sha256(repr(recipe).encode()).hexdigest()}"
    path = caches.directory("kernels", "FASTGRU_KERNEL_CACHE") / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    code = compile_variant(variant, arch).cubin
    with contextlib.suppress(OSError):  # a full or read-only disk costs time, no more
        caches.write(path, hashlib.sha256(code).digest() + code)
    return code


def version() -> tuple[int, ...]:
    return _checked(_nvrtc().nvrtcVersion())


def compile_variant(variant: Variant, arch: int) -> Compiled:
    nvrtc = _nvrtc()
    name = f"{variant.source}.cu"
    files = {file.encode(): text.encode() for file, text in sources().items()}
    main = files.pop(name.encode())
    options = [option.encode() for option in _options(variant, arch)]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(main, name.encode(), len(files), list(files.values()), list(files))
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace").strip()
        if status:
            raise KernelError(f"NVRTC cannot compile {name} for sm_{arch}: {log or status.name}")
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(variant: Variant, arch: int) -> list[str]:
    return [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v", *variant.macros]


def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelError(
            f"NVRTC is missing; it comes with cuda-bindings and nvidia-cuda-nvrtc ({error})"
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise KernelError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get(program, buffer))
    return bytes(buffer)
