"""Check each device primitive on the card, so that a wrong result there points to its cause.

The expected values are computed here. The tests hold the primitives' host version to the same ones.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastgru.backends.cuda import driver, variants
from fastgru.backends.cuda.variants import Variant

_THREADS = 128
# As in probes.cu.
_ROUNDS = 5
_RING_ROUNDS, _RING_BLOCKS = 2 * variants.RING_SLOTS + 1, 4


def check_primitives(device: torch.device | None = None) -> dict[str, bool]:
    """Whether each primitive that the card has does what its host version does.

    One that cannot run is False, with a warning. A crash fails all later ones: suspect the first.
    """
    if device is None:
        on_gpu = torch.cuda.is_available()
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
    arch = driver.card(device).arch
    checks: dict[str, Callable[[torch.device], bool]] = {
        "activations": _activations,
        "shuffle": _shuffle,
        "rounding_float16": partial(_rounding, torch.float16),
    }
    if arch >= variants.MMA_ARCH:  # older cards have only `rowwise`
        for dtype, name in variants.FORMATS.items():
            checks[f"rounding_{name}"] = partial(_rounding, dtype)
            checks[f"mma_{name}"] = partial(_mma, dtype)
        checks.update(shared_memory=_shared_memory, scaling=_scaling, ring=_ring)
    if arch >= variants.CLUSTER_ARCH:
        checks.update({f"peer_stores_{n}": partial(_peer_stores, n) for n in (8, 6)})

    passed = dict.fromkeys(checks, False)
    for name, check in checks.items():
        try:
            passed[name] = check(device)
        except RuntimeError as error:
            warnings.warn(f"the probe {name} did not run: {error}", stacklevel=2)
    return passed


def _run(variant: Variant, device: torch.device, *given: Tensor) -> Tensor:
    """Give each thread one row of up to 16 bytes from each tensor; return its 4 words."""
    threads = len(given[0])
    words = torch.zeros(threads, 3, 4, dtype=torch.int32, device="cpu")
    for index, tensor in enumerate(given):
        row = tensor.contiguous().view(torch.int32)
        words[:, index, : row.shape[1]] = row
    found = torch.zeros(threads, 4, dtype=torch.int32, device=device)
    words = words.to(device)
    exchange = found.new_full((variants.RING_SLOTS, threads, 4), -1)
    values = [tensor.data_ptr() for tensor in (words, found, exchange)]  # as in `arguments.PROBE`
    driver.load(variant, device).launch((threads // variant.threads, 1), values)
    return found.cpu()


def _variant(probe: str, dtype: torch.dtype = torch.float16) -> Variant:
    return Variant("probes", dtype, _THREADS, probe=probe)


def _integers(bound: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-bound, bound, shape, generator=generator, dtype=torch.int32)


def _close(found: Tensor, expected: Tensor, rtol: float = 0, atol: float = 0) -> bool:
    values = found.view(torch.float32).double()
    return torch.allclose(values, expected.double(), rtol, atol, equal_nan=True)


def _activations(device: torch.device) -> bool:
    sizes = torch.logspace(-12, 2, _THREADS - 4, dtype=torch.float32)
    x = torch.cat([sizes, sizes.new_tensor([0, 1e30, math.inf, math.nan])])
    x = torch.stack([x, -x], dim=1)
    expected = torch.cat([x.double().sigmoid(), x.double().tanh()], dim=1)
    return _close(_run(_variant("activations"), device, x), expected, rtol=2e-5, atol=1e-30)


def _rounding(dtype: torch.dtype, device: torch.device) -> bool:
    x = _integers(2**13, _THREADS, 4).float() / 64  # many lie halfway between two neighbours
    x[0] = x.new_tensor([math.inf, math.nan, 1e30, 3e-7])
    if dtype == torch.float32:
        expected = ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
    else:
        expected = x.to(dtype)
    return _close(_run(_variant("rounding", dtype), device, x), expected)


def _mma(dtype: torch.dtype, device: torch.device) -> bool:
    per_word = 4 // dtype.itemsize
    a = _integers(9, 16, 8 * per_word).to(dtype)  # small integers, so that every sum is exact
    b = _integers(7, 8 * per_word, 8).to(dtype)
    c = _integers(99, 16, 8).float()

    # Lane 4g + t. The comment on `mma` in primitives.cuh has the same layouts in words.
    a_lanes = a.view(2, 8, 2, 4, per_word).permute(1, 3, 2, 0, 4).reshape(32, -1)
    b_lanes = b.view(2, 4, per_word, 8).permute(3, 1, 0, 2).reshape(32, -1)

    def c_lanes(matrix: Tensor) -> Tensor:
        return matrix.view(2, 8, 4, 2).permute(1, 2, 0, 3).reshape(32, 4)

    found = _run(_variant("mma", dtype)._replace(threads=32), device, a_lanes, b_lanes, c_lanes(c))
    return _close(found, c_lanes(a.double() @ b.double() + c))


def _shuffle(device: torch.device) -> bool:
    words, lanes = _integers(2**30, _THREADS, 4), _integers(16, _THREADS, 4) + 16
    expected = words.view(-1, 32, 4).gather(1, lanes.view(-1, 32, 4).long()).view(-1, 4)
    return torch.equal(_run(_variant("shuffle"), device, words, lanes), expected)


def _shared_memory(device: torch.device) -> bool:
    words = _integers(2**30, _THREADS, 4)
    variant = _variant("shared_memory")._replace(shared_fragments=32)  # past the default 48 KiB
    return torch.equal(_run(variant, device, words), words[torch.arange(_THREADS) ^ 1].flip(0))


def _scaling(device: torch.device) -> bool:
    values = (_integers(2**11, _THREADS, 8) * 15.0).half()
    values[0, :2] = values.new_tensor([math.inf, -math.inf])
    # Down to the least subnormal number, as a factor and as a product.
    factors = torch.exp2(-(torch.arange(8 * _THREADS) % 25.0)).half().view(-1, 8)
    found = _run(_variant("scaling"), device, values, factors).view(torch.float16)
    return torch.equal(found, (values.float() * factors).half())


def _ring(device: torch.device) -> bool:
    words = _integers(2**30, _RING_BLOCKS, _THREADS, 4)
    words[0, 0, 0] = -1  # the mark of an empty word, which arrives as its neighbour
    thread = torch.arange(_THREADS)
    senders_block = (torch.arange(_RING_BLOCKS)[:, None] + thread) % _RING_BLOCKS
    moved = words[..., :3].masked_fill(words[..., :3] == -1, -2)
    for _ in range(_RING_ROUNDS):
        moved = moved[senders_block, (thread + 1) % _THREADS]
    found = _run(_variant("ring")._replace(cooperative=True), device, words.view(-1, 4))
    return torch.equal(found, torch.cat([moved, words[..., 3:]], 2).view(-1, 4))


def _peer_stores(blocks: int, device: torch.device) -> bool:
    words = _integers(2**30, 2, blocks, _THREADS, 4)  # two clusters
    sender = (torch.arange(_THREADS) - 1) % _THREADS
    senders_block = (torch.arange(blocks)[:, None] - sender) % blocks
    expected = words
    for _ in range(_ROUNDS):
        expected = expected[:, senders_block, sender]
    found = _run(_variant("peer_stores")._replace(blocks=blocks), device, words.view(-1, 4))
    return torch.equal(found, expected.reshape(-1, 4))
