"""What the kernels and their choice know of a card, and of the software around it."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path
from typing import NamedTuple

import torch

_PACKAGE = Path(__file__).resolve().parents[2]


class Card(NamedTuple):
    arch: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that a block may ask for
    name: str = ""


INTERPRETER = Card(80, 8, 227 * 1024, "interpreter")


@functools.cache
def identify(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", 0)  # ROCm's lack it
    return Card(
        10 * found.major + found.minor, found.multi_processor_count, shared_bytes, found.name
    )


@functools.cache
def triton_version() -> str | None:
    """Without importing it. Nightly builds and Windows install it under other names."""
    for name in ("triton", "pytorch-triton", "triton-windows"):
        for found in importlib.metadata.distributions(name=name):
            return found.version
    return None


def cuda_sources() -> list[Path]:
    """The CUDA kernels' files, from inside an installed package or beside a checkout's."""
    root = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
    return [*root.glob("gates.h"), *sorted(root.glob("cuda/*.cu*"))]


@functools.cache
def code_digest() -> str:
    """Changes with all that makes or checks a kernel, so that no verdict or timing goes stale."""
    files = [*sorted(_PACKAGE.rglob("*.py")), *cuda_sources()]
    parts = [torch.__version__, triton_version(), *map(Path.read_bytes, files)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
