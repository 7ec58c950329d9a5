"""The emulated kernel has no race and no stray access, and these checks do catch planted faults."""

import pytest
import torch
from torch import bfloat16, float16, float32

import fastgru
from fastgru.backends.cuda import variants
from fastgru.backends.cuda.probes import check_primitives
from fastgru.backends.cuda.variants import geometry
from fastgru.backends.interface import Call
from tests.backends.cuda.comparison import Case, Problem, emulated_card, running
from tests.backends.cuda.emulation import CARDS, EmulationError

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the products around the kernel need Triton's interpreter"
)

# Five steps use both phases of both barriers.
BLOCK = Case(float16, 32, 5, 3)
CLUSTER = Case(float16, 129, 5, 3)
ROWWISE = Case(float16, 40, 35, 1, kernel="rowwise")  # several warps and chunks
RING = Case(float16, 32, 40, 1, kernel="persistent")  # two blocks, twice around the ring
SCALED = Case(float32, 31, 9, 8, kernel="persistent")


def faults(case, **how):
    with emulated_card(**how) as device:
        return Problem(case).too_far_from_stock(device)


@pytest.mark.parametrize(
    "case",
    [
        Case(bfloat16, 33, 5, 9, "both lengths"),
        Case(float32, 128, 3, 3, "packed reset"),
        Case(float16, 129, 5, 8, "lengths reset"),
        Case(float32, 257, 3, 3),
        Case(bfloat16, 512, 3, 3),
        Case(float32, 7, 35, 2, "both lengths", "rowwise"),
        Case(bfloat16, 128, 19, 2, "packed reset", "rowwise", 70),
        Case(float32, 40, 20, 3, "lengths reset", "persistent"),
    ],
    ids=str,
)
def test_no_data_race(case):
    assert faults(case, sanitizer="races") == {}


@pytest.mark.parametrize(
    "case",
    [
        Case(float16, 3, 9, 9, "both lengths"),
        Case(float32, 126, 9, 3, "packed reset"),
        Case(bfloat16, 130, 8, 1, "bare"),
        Case(float16, 3, 9, 3, "both lengths", "rowwise"),
        Case(float32, 100, 17, 3, "packed reset", "rowwise", 37),
        Case(float16, 19, 20, 3, "both lengths", "persistent"),
    ],
    ids=str,
)
def test_no_access_out_of_bounds_or_misaligned(case):
    assert faults(case, sanitizer="memory") == {}


@pytest.mark.parametrize("kernel", ["cluster", "rowwise", "persistent"])
def test_arguments_may_start_at_any_element(kernel):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view_as(tensor)

    def run(place):
        problem = Problem(BLOCK)
        gru = problem.module(fastgru.GRU, float16, "cpu")
        for weight in gru.parameters():
            weight.data = place(weight.data)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, place):
            results = gru(problem.x, place(problem.h0))
        grads = (place(problem.grad_output), place(problem.grad_h_n))
        return *results, *torch.autograd.grad(results, list(gru.parameters()), grads)

    with emulated_card(sanitizer="memory"), running(kernel):
        torch.testing.assert_close(run(shifted), run(torch.clone), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "multiprocessors", "sanitizer", "units", "grid", "rows"),
    [
        (Case(float16, 40, 3, 30), 3, "races", 16, (3, 1), 32),
        (Case(float32, 36, 7, 37, "both packed"), 2, "memory", 32, (2, 1), 16),
        (Case(bfloat16, 60, 4, 41, "both lengths"), 5, "races", 32, (2, 2), 16),
    ],
    ids=str,
)
def test_a_small_card_takes_rows_in_turns(case, multiprocessors, sanitizer, units, grid, rows):
    card, directions = CARDS[80]._replace(processors=multiprocessors), 1 + bool(case.options)
    call = Call(None, case.dtype, case.steps, case.batch, 1, case.hidden, directions, tf32=True)
    found = geometry("persistent", "forward", call, card)
    assert (found.variant.units, found.grid, found.rows) == (units, grid, rows)
    assert faults(case._replace(kernel="persistent"), card=card, sanitizer=sanitizer) == {}


@pytest.mark.parametrize("dtype", [float16, float32])
def test_the_largest_layers_way_of_holding_weights_and_gradients(dtype, monkeypatch):
    """At a size that emulation can afford."""
    placed = variants._placed

    def crowded(variant, card):
        return placed(variant, card)._replace(shared_fragments=4, gates_at_once=1)

    monkeypatch.setattr(variants, "_placed", crowded)
    assert faults(Case(dtype, 130, 2, 2, kernel="persistent"), sanitizer="memory") == {}


@pytest.mark.parametrize("case", [CLUSTER, RING], ids=str)
def test_results_do_not_depend_on_the_schedule(case):
    def run(seed):
        with emulated_card(seed=seed) as device:
            return Problem(case).ours(device)

    torch.testing.assert_close(run(1), run(2), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "file", "old", "new"),
    [
        (BLOCK, "cluster_forward.cu", "sync_block();", ""),
        (BLOCK, "cluster_backward.cu", "sync_block();", ""),
        (BLOCK, "mailbox.cuh", "sync_block();", ""),
        (CLUSTER, "cluster_forward.cu", "sums[index % kBuffers]", "sums[0]"),
        (CLUSTER, "mailbox.cuh", "sync_cluster();  // no peer", "//"),
        (CLUSTER, "mailbox.cuh", "step / kBuffers % 2", "0"),
        (CLUSTER, "mailbox.cuh", "messages[step % kBuffers]", "messages[0]"),
        (CLUSTER, "cluster_backward.cu", "gradients[index % kBuffers]", "gradients[0]"),
        (CLUSTER, "cluster_forward.cu", "shared.states.receive(place.steps);", "return;"),
        (ROWWISE._replace(features=70), "rowwise.cuh", "sync_block();  // the positions", "//"),
        (ROWWISE, "rowwise.cuh", "sync_block();  // the inputs", "//"),
        (ROWWISE, "rowwise_forward.cu", "sync_block();  // the new", "//"),
        (ROWWISE, "rowwise_forward.cu", "sync_block();  // the features", "//"),
        (ROWWISE, "rowwise_backward.cu", "gradients[index % 2]", "gradients[0]"),
        (SCALED, "ring.cuh", "sync_block();  // warps", "//"),
        (SCALED, "ring.cuh", "sync_block();  // the block", "//"),
    ],
    ids=str,
)
def test_a_fault_in_the_synchronisation_is_caught(case, file, old, new):
    with pytest.raises(EmulationError, match=r"data race|emulator: "):
        faults(case, sanitizer="races", mutation=(file, old, new))


@pytest.mark.parametrize(
    ("case", "file", "old", "new"),
    [
        (RING, "ring.cuh", "fence_card();", ";"),
        (RING, "ring.cuh", "count % kFenceEvery ==", "count % (2 * kFenceEvery) =="),
        (RING, "ring.cuh", "if (count >= 2)", "if (false)"),
        (RING, "persistent.cuh", "largest != Ring::kEmpty", "true"),
        (SCALED, "persistent.cuh", ", share.scale(slice))", ", 0)"),
        (SCALED, "weights.cuh", "of_rows[k % 2]", "of_rows[0]"),
    ],
    ids=str,
)
def test_a_stale_word_or_a_wrong_scale_is_caught(case, file, old, new):
    assert faults(case, mutation=(file, old, new))


def test_a_slot_emptied_too_early_is_caught():
    with pytest.raises(EmulationError, match="deadlock"):
        faults(
            RING,
            mutation=(
                "ring.cuh",
                "- 2 * slot_words;",
                "- (offset < 2 * slot_words ? 2 : 1) * slot_words;",
            ),
        )


@pytest.mark.parametrize(
    ("file", "old", "new", "wrong"),
    [
        ("weights.cuh", "= odd.at[i];", "= odd.at[1 - i];", "output"),
        ("product.cuh", "to_bits(c[2]), to_bits(c[1])", "to_bits(c[1]), to_bits(c[2])", "output"),
        ("weights.cuh", "word = i / kPerOperandWord,", "word = 1 - i / kPerOperandWord,", "h0"),
    ],
)
def test_a_swapped_fragment_index_is_caught(file, old, new, wrong):
    assert wrong in faults(BLOCK, mutation=(file, old, new))


def test_a_missing_bounds_check_is_caught():
    mutation = ("forward_pair.cuh", "if (place.in_batch) place.store", "place.store")
    with pytest.raises(EmulationError, match="heap-buffer-overflow"):
        faults(BLOCK, sanitizer="memory", mutation=mutation)


def test_a_primitive_that_differs_fails_its_own_probes():
    mutation = ("primitives.cuh", "{b.at[0], b.at[1]}", "{b.at[1], b.at[0]}")
    with emulated_card(mutation=mutation, arch=80):
        failed = {name for name, passed in check_primitives().items() if not passed}
    assert failed == {"mma_float16", "mma_bfloat16", "mma_tf32"}
