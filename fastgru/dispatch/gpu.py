"""Which GPU kernel serves a call, or whether cuDNN keeps it. Importing this loads no Triton."""

import contextlib
import functools
from collections.abc import Iterator

from fastgru.backends import registry
from fastgru.backends.gpu import card
from fastgru.backends.interface import Call, Choice, Route
from fastgru.backends.registry import KERNELS
from fastgru.checking import first_use
from fastgru.dispatch import cache, rules, table
from fastgru.dispatch.table import CUDNN

_MARGIN = 1.05  # a kernel must beat cuDNN by this much, as the call is not the shape measured
_OVERHEAD = 1e-5  # seconds that our checks add to `nn.GRU`, which the table timed alone


def choose(call: Call, requested: str) -> Choice:
    """The kernel under `auto`, `triton` or `cuda`: `torch` for cuDNN, or if there is no other."""
    if forced := cache.forced_kernel.get():
        if why := registry.problem(call, forced):
            return Choice(Route("torch", why))
        return Choice(_route(forced, "it was asked for by name"), registry.prepare(call, forced))

    # Batching by tokens brings many batch sizes, so similar ones share a ranking.
    alike = call._replace(batch=_rounded_down(call.batch), packed_positions=None, needs=None)
    problems: list[str] = []
    failures: dict[str, str] = {}
    choice = None
    for kernel, reason, passed in _ranked(alike, requested):
        if kernel == CUDNN:
            problems.insert(0, f"cuDNN: {reason}")
            break
        # Asking whether a kernel fits may compile it, so each is asked only when its turn comes.
        if why := _unfit(call, kernel, requested, passed):
            problems.append(why)
            continue
        stack = registry.prepare(call, kernel)
        checked = requested == "auto" or KERNELS[kernel].blocks_wait
        if not (checked and (why := first_use.problem(call, kernel, stack, bool(passed)))):
            choice = Choice(_route(kernel, reason), stack)
            break
        problems.append(why)
        if why != first_use.CAPTURING:
            failures[kernel] = why
    first_use.warn(failures)
    route, chosen = choice or Choice(Route("torch", "; ".join(dict.fromkeys(problems))))
    return Choice(route._replace(lasting=first_use.CAPTURING not in problems), chosen)


def _unfit(call: Call, kernel: str, requested: str, passed: bool | None) -> str | None:
    if requested == "auto" and registry.loses_range(call, kernel):
        return f"the {kernel} kernel lacks float32's range at this size"
    if passed is False:
        return f"the {kernel} kernel failed in `python -m fastgru tune` on this card"
    return registry.problem(call, kernel)


@contextlib.contextmanager
def force_kernel(kernel: str) -> Iterator[None]:
    """Choose only this kernel here, unchecked. Inside its own `backend`, a misfit raises."""
    if kernel not in KERNELS:
        raise ValueError(f"unknown kernel {kernel!r}: choose from {', '.join(KERNELS)}")
    token = cache.forced_kernel.set(kernel)
    try:
        yield
    finally:
        cache.forced_kernel.reset(token)


def reload_tables() -> None:
    table.find.cache_clear()
    _ranked.cache_clear()
    cache.forget()


@functools.lru_cache(maxsize=4096)
def _ranked(call: Call, requested: str) -> list[tuple[str, str, bool | None]]:
    """The kernels, and cuDNN if it may serve, best first: why, and whether `tune` passed it."""
    reasons, tuned = rules.ranked(call, card.identify(call.device)), table.find(call.device)
    passed = tuned.passed.get(table.precision_of(call), {})
    if requested == "auto":
        offered = [name for name, kernel in KERNELS.items() if kernel.proven or passed.get(name)]
        offered += [] if call.needs_kernel else [CUDNN]
    else:
        offered = [name for name, kernel in KERNELS.items() if kernel.backend == requested]
    order = [name for name in reasons if name in offered]
    if at := tuned.nearest(call):
        seconds = {name: time for name, time in tuned.entries[at].items() if name in order}
        if CUDNN in seconds:
            seconds[CUDNN] = seconds[CUDNN] / _MARGIN + _OVERHEAD
        shape = f"{at.steps} steps, batch {at.batch}, hidden {at.hidden}"
        reasons |= dict.fromkeys(seconds, f"the table {tuned.path} prefers it at {shape}")
        # A table reorders what it measured. A kernel that it does not know keeps its place.
        fastest = iter(sorted(seconds, key=seconds.__getitem__))
        order = [next(fastest) if name in seconds else name for name in order]
    return [(name, reasons[name], passed.get(name)) for name in order]


def _rounded_down(size: int) -> int:
    """Keep only its three highest bits."""
    dropped = max(0, size.bit_length() - 3)
    return size >> dropped << dropped


def _route(kernel: str, reason: str) -> Route:
    return Route(KERNELS[kernel].backend, f"the {kernel} kernel: {reason}", kernel)
