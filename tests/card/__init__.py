"""Simulated cards under a real CUDA build of PyTorch, with real Triton and NVRTC.

`tests/card/python` starts a process on them. No kernel runs, and every value read back from a card
is zero. All that is set here holds for child processes too.
"""

import contextlib
import inspect
import json
import os
import struct
import sys
import tempfile
from typing import NamedTuple

SIMULATED = "SIMULATED_CARD" in os.environ
REHEARSING = "SIMULATED_CARD_REHEARSES" in os.environ
H100, SECOND_H100, RTX_4090, T4 = (f"cuda:{index}" for index in range(4))


class Launch(NamedTuple):
    library: str  # see `listening`
    name: str
    process: int
    card: int
    stream: int  # as `Stream.cuda_stream`
    captured: bool  # into a CUDA graph
    grid: list[int]
    block: list[int]
    shared_bytes: int  # the dynamic ones
    cooperative: bool
    binary: int  # a hash of the code
    words: list[int]  # the arguments' bits

    @property
    def arguments(self):
        """By name, for fastgru's kernels, `cublasGemmEx` and `cudnnRNNForward`."""
        formats = _parameters(self.name)
        return {
            name: struct.unpack_from(code, struct.pack("Q", word))[0]
            for (name, code), word in zip(formats.items(), self.words, strict=False)
        }


@contextlib.contextmanager
def listening(*libraries):
    """Give a list, which holds the block's launches once it has ended.

    The default library is "driver", for fastgru's and Inductor's kernels. The others are "aten",
    "cublas", "cudnn", "graph" for a replay, "load" for a binary, and "read" for a copy to the host.
    """
    launches = []
    with tempfile.NamedTemporaryFile("r") as log, _setting("SIMULATED_CARD_LOG", log.name):
        try:
            yield launches
        finally:
            lines = log.readlines()
            every = (Launch(*json.loads(line)) for line in lines)
            launches += [each for each in every if each.library in (libraries or ["driver"])]


def only(device):
    """Processes that start in this block see that card alone, as `cuda:0`."""
    return _setting("CUDA_VISIBLE_DEVICES", device.removeprefix("cuda:"))


def rehearsing():
    """In processes that start in this block, kernels compile at once and `torch.equal` holds."""
    return _setting("SIMULATED_CARD_REHEARSES", "1")


def failing(function):
    """`cublasCreate` or `cuModuleLoadData` lacks memory, or `cuOccupancyMaxActiveClusters` room.

    PyTorch keeps and reuses its cuBLAS handles, so the first of these needs a new process.
    """
    return _setting("SIMULATED_CARD_FAILS", function)


def stalling(launch_name):
    """A process that launches this hangs when it next waits for a card."""
    return _setting("SIMULATED_CARD_STALLS", launch_name)


def miscomputing(kernel):
    """The first-use check finds wrong numbers from this kernel of the registry."""
    return _setting("SIMULATED_CARD_MISCOMPUTES", kernel)


@contextlib.contextmanager
def _setting(variable, value):
    earlier = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        del os.environ[variable]
        os.environ.update({} if earlier is None else {variable: earlier})


def _parameters(name):
    """Each one's name and `struct` format."""
    if name == "cublasGemmEx":
        return dict.fromkeys(("m", "n", "k", "a", "b", "c", "compute_type"), "q")
    if name == "cudnnRNNForward":
        return dict.fromkeys(("data_type", "math_type"), "q")
    if name.startswith("fastgru_"):
        from fastgru.backends.cuda import arguments

        return dict.fromkeys(getattr(arguments, name.split("_")[-1].upper()).fields, "q")
    modules = [each for path, each in sys.modules.items() if "fastgru.backends.triton." in path]
    kernel = next(vars(each)[name] for each in modules if hasattr(vars(each).get(name), "fn"))
    return {
        key: {"int32": "i", "fp32": "f"}.get(getattr(parameter.annotation, "name", None), "q")
        for key, parameter in inspect.signature(kernel.fn).parameters.items()
        if not key.isupper()
    }
