"""Keeps plans for calls like those already seen. A plan holds no tensor, so none can go stale."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from fastgru import _torch
from fastgru.backends.interface import Choice

MOST_KEYS = 4096
MOST_PLANS_PER_KEY = 16  # modules of several sizes may take the same input

forced_kernel: ContextVar[str | None] = ContextVar("fastgru_kernel", default=None)
_plans: dict[Hashable, tuple[tuple[Callable[..., bool], object], ...]] = {}
choices: dict[Hashable, Choice] = {}  # compiled and transformed calls ask each time that they run


def forget() -> None:
    _plans.clear()
    choices.clear()


def find(key: Hashable, tensors: Sequence[Tensor]) -> Any:
    """The plan that was kept under `key` for tensors like these, or None."""
    for matches, plan in _plans.get(key, ()):
        if matches(*tensors):
            return plan
    return None


def keep(
    key: Hashable, tensors: Sequence[Tensor], plan: object, any_size: Collection[int] = ()
) -> None:
    """`key` must tell how many tensors there are, and what matters of those in `any_size`."""
    if _torch.obstacle(tensors):
        return
    if len(_plans) >= MOST_KEYS:
        forget()
    _plans[key] = ((_torch.guard(tensors, any_size), plan), *_plans.get(key, ()))[
        :MOST_PLANS_PER_KEY
    ]
