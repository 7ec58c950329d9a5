"""Load compiled kernels onto a card and launch them, through the CUDA driver."""

import functools
from array import array
from collections.abc import Sequence
from types import ModuleType, TracebackType
from typing import Any, SupportsInt

import torch

from fastgru import _torch
from fastgru.backends.cuda import compiler
from fastgru.backends.cuda.variants import KernelError, Variant
from fastgru.backends.gpu.card import Card, identify


def card(device: torch.device) -> Card:
    if device.type != "cuda" or torch.version.hip:
        raise KernelError(f"the CUDA kernels need an NVIDIA GPU, and the input is on {device}")
    return identify(device)


class LoadedKernel:
    """A variant on one card. It is never unloaded, as a captured graph may still launch it."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        code = compiler.cubin(variant, card(device).arch)
        self._variant = variant
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._shared_bytes = variant.dynamic_shared_bytes
        self.context = _primary_context(self._index)
        self._threads, self._cooperative = variant.threads, variant.cooperative
        api = _api()
        self._launch = api.cuLaunchCooperativeKernel if self._cooperative else api.cuLaunchKernel
        with self.context:
            module = _call("cuModuleLoadData", code)
            self._function = _call("cuModuleGetFunction", module, variant.entry.encode())
            if self._shared_bytes:
                limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _call("cuFuncSetAttribute", self._function, limit, self._shared_bytes)
            if not self._clusters_that_fit():
                raise KernelError(
                    f"the card has no room for a cluster of {variant.blocks} blocks "
                    f"of {variant.threads} threads"
                )

    def launch(self, grid: tuple[int, int], values: Sequence[int]) -> None:
        """Enqueue on torch's current stream, whichever context is current."""
        with self.context:
            self.enqueue(grid, array("Q", values), _torch.current_stream(self._index))

    def enqueue(self, grid: tuple[int, int], words: "array[int]", stream: int) -> None:
        """`context` must be current. The cluster's size is compiled into the kernel."""
        # The driver takes a list of the parameters' addresses: here one, of the struct.
        addresses = array("Q", words.buffer_info())  # it does not read the length that follows
        # Torch's 0 is the legacy stream, whose own handle is 1; the bindings can be set to read 0
        # as another.
        (x, y), stream, parameters = grid, stream or 1, addresses.buffer_info()[0]
        function, threads, shared_bytes = self._function, self._threads, self._shared_bytes
        if self._cooperative:
            (status,) = self._launch(
                function, x, y, 1, threads, 1, 1, shared_bytes, stream, parameters
            )
        else:
            (status,) = self._launch(
                function, x, y, 1, threads, 1, 1, shared_bytes, stream, parameters, 0
            )
        if status:
            raise KernelError(f"the launch of {self._variant.entry} failed with {status.name}")

    def _clusters_that_fit(self) -> int:
        threads, blocks = self._variant.threads, self._variant.blocks
        if blocks == 1:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return _call(query, self._function, threads, self._shared_bytes)
        api = _api()
        cluster = api.CUlaunchAttribute()
        cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = blocks, 1, 1
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = [cluster], 1
        return _call("cuOccupancyMaxActiveClusters", self._function, config)


def load(variant: Variant, device: torch.device) -> LoadedKernel:
    if isinstance(kernel := _kernel_or_reason(variant, device), str):
        raise KernelError(kernel)
    return kernel


@functools.cache
def _kernel_or_reason(variant: Variant, device: torch.device) -> LoadedKernel | str:
    """A refusal is kept too, or each new shape would compile and load the variant again."""
    try:
        return LoadedKernel(variant, device)
    except KernelError as error:
        if "OUT_OF_MEMORY" in str(error):  # this may pass
            raise
        return str(error)


class _Context:
    """Makes torch's context current: the thread may have another card's, or none yet."""

    def __init__(self, handle: SupportsInt) -> None:
        self._handle, self._address = handle, int(handle)
        self._get_current = _api().cuCtxGetCurrent

    def is_current(self) -> bool:
        # In cuda-bindings 12.9.0, two handles of one context are not equal.
        return int(self._get_current()[1] or 0) == self._address

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._handle)

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        _api().cuCtxPopCurrent()


@functools.cache
def _primary_context(index: int) -> _Context:
    _call("cuInit", 0)
    return _Context(_call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index)))


@functools.cache
def _api() -> ModuleType:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    try:
        result = getattr(_api(), name)(*arguments)
    except (ImportError, OSError, RuntimeError) as error:
        raise KernelError(f"the CUDA driver cannot be called ({error})") from error
    if result[0]:
        raise KernelError(f"{name} failed with {result[0].name}")
    return result[-1]
