"""A barrier between the programs that share a tile of rows and a direction.

Each group has a counter that starts at zero and only grows. The launch must be cooperative, so
that all programs run at once. One thread performs a scalar atomic for its whole program.
"""

import triton
import triton.language as tl

from fastgru.backends.triton.primitives import ON_GPU

COUNTER_STRIDE = tl.constexpr(16)  # int64s: a cache line for each counter
POLL_LIMIT = tl.constexpr(1 << 26)  # each poll is a trip to the L2 cache, so many seconds


@triton.jit
def arrive(counters: tl.tensor) -> None:
    """Publish all that this program has stored."""
    tl.debug_barrier()
    tl.atomic_add(_own_counter(counters), 1, sem="release", scope="gpu")


@triton.jit
def wait(counters: tl.tensor, rounds: tl.tensor) -> None:
    """Return once the whole group has arrived `rounds` times; abort the kernel if it never does."""
    counter = _own_counter(counters)
    expected = rounds.to(tl.int64) * tl.num_programs(1)
    polls = tl.full((), 0, tl.int32)
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < expected:
        polls += 1
        if polls > POLL_LIMIT:
            _abort()
    tl.debug_barrier()


@triton.jit
def _own_counter(counters: tl.tensor) -> tl.tensor:
    return counters + (tl.program_id(0) * tl.num_programs(2) + tl.program_id(2)) * COUNTER_STRIDE


@triton.jit
def _abort() -> None:
    if ON_GPU:
        tl.inline_asm_elementwise(
            "trap; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )
    else:
        tl.static_assert(False, "a program never reached the grid barrier")
