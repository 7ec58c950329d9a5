"""The first-use check, with Triton's interpreter as the card where there is none."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

import fastgru
from fastgru.backends import registry
from fastgru.backends.gpu import card
from fastgru.backends.interface import Call, Form, Needs
from fastgru.checking import comparison, first_use
from fastgru.checking.isolation import Outcome
from fastgru.dispatch import gpu
from tests.backends.cuda.emulation import emulate
from tests.oracle import assert_close, device_of, double, gradients, pair

pytest.importorskip("triton")
from tests.dispatch import planted

DEVICE = torch.empty(0, device=device_of("triton")).device
CALL = Call(DEVICE, torch.float32, 2, 4, 3, 16, training=True, needs=Needs(True, False, True))
ENDED = Outcome([{}, {"passed": True}], None, "")
NOT_STARTED = Outcome([], "exit status 1", "all CUDA-capable devices are busy")
TIMED_OUT = Outcome([{}], "stopped after 300 s", "")
real_problem = first_use.problem


@pytest.fixture(autouse=True)
def unknown_card(monkeypatch):
    monkeypatch.setattr(card, "identify", lambda device: planted.CARD)
    monkeypatch.setattr(first_use, "problem", real_problem)


@pytest.fixture
def child(monkeypatch):
    """Answers in place of the child process."""
    monkeypatch.setattr(first_use, "run_job", answers := mock.Mock(return_value=ENDED))
    return answers


@pytest.fixture
def comparisons(monkeypatch):
    """Answers in place of the comparison of numbers."""
    monkeypatch.setattr(comparison, "compare", answers := mock.Mock(return_value={"passed": True}))
    return answers


def as_a_new_process():
    first_use.verdicts.clear()
    first_use.warned.clear()
    gpu.reload_tables()


def problem(call=CALL, fault=None, tuned=False):
    stack = planted.Faulty(registry.prepare(call, "grid"), fault)
    return first_use.problem(call, "grid", stack, tuned)


def failures(folder):
    return [path for path in folder.glob("checks/*.json") if '"passed": false' in path.read_text()]


@pytest.mark.parametrize(
    ("fault", "words", "kept"),
    [
        ("gradient", "wrong numbers", True),
        ("stall", "no answer", True),
        ("crash", "ended early", False),
    ],
)
def test_a_planted_fault_costs_one_warning_and_the_result_is_right(
    fault, words, kept, monkeypatch, tmp_path
):
    monkeypatch.setattr(first_use, "job", partial(planted.job, fault))
    ours, stock = pair(3, 16, device=DEVICE)
    x = torch.randn(2, 4, 3, device=DEVICE, requires_grad=True)
    state = torch.get_rng_state()
    with planted.planted(fault), fastgru.backend("triton"), pytest.warns(match=words) as caught:
        found = ours(x)
        assert torch.equal(state, torch.get_rng_state())
        found = [*found, *gradients(found, list(ours.parameters()))]
        assert fastgru.explain(ours, x[:1]).kernel == "stepped"
    assert len([each for each in caught if "fastgru" in str(each.message)]) == 1
    expected = stock(double(x))
    assert_close(found, [*expected, *gradients(expected, list(stock.parameters()))])
    assert len(failures(tmp_path)) == kept


def test_a_sound_kernel_is_checked_once_by_all_who_start_together(child, comparisons):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(problem, [CALL] * 3)) == [None] * 3
    as_a_new_process()
    assert problem(CALL._replace(steps=8, batch=5)) is None
    assert child.call_count == comparisons.call_count == 1


def test_each_binary_has_its_own_verdict_and_all_share_one_child(child, comparisons, monkeypatch):
    others = [{"hidden": 17}, {"dtype": torch.float16}, {"form": Form(relu=True)}, {"needs": None}]
    for count, changes in enumerate([{}, *others, {"batch": 4000}, {"ragged": True}], 1):
        problem(CALL._replace(**changes))
        assert (child.call_count, comparisons.call_count) == (1, count)
    as_a_new_process()
    monkeypatch.setattr(card, "triton_version", lambda: "9.9")
    monkeypatch.setattr(card, "code_digest", card.code_digest.__wrapped__)
    problem()
    assert (child.call_count, comparisons.call_count) == (2, count + 1)


def test_a_damaged_verdict_or_a_cache_that_takes_none_costs_a_check(
    child, comparisons, tmp_path, monkeypatch
):
    problem()
    for path in tmp_path.glob("checks/*.json"):
        path.write_text('{"passed": "')
    for count in (2, 3):
        as_a_new_process()
        assert problem() is None
        assert child.call_count == comparisons.call_count == count
        monkeypatch.setenv("FASTGRU_CHECKS", str(path / "under a file"))


def test_without_a_child_a_kernel_that_waits_needs_tune(child, comparisons):
    child.return_value = NOT_STARTED
    assert "python -m fastgru tune" in problem()
    assert comparisons.call_count == 0
    as_a_new_process()
    assert problem(tuned=True) is None
    assert comparisons.call_count == 1


def test_a_check_sees_none_of_the_callers_modes_and_leaves_the_generator():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE.type), torch.device("meta"):
        stack = registry.prepare(CALL, "stepped")
        assert first_use.problem(CALL, "stepped", stack, False) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", [*planted.TROUBLES, "a busy node"])
def test_only_the_kernels_own_failure_is_stored(fault, child, tmp_path):
    child.return_value = TIMED_OUT if fault == "a busy node" else ENDED
    with planted.planted(fault):
        why = problem()
    assert why is not None
    assert len(failures(tmp_path)) == ("delete" in why) == (fault == "trap")


def test_a_kernel_that_does_not_compile_is_passed_over(monkeypatch):
    stack = mock.Mock(programs=mock.Mock(side_effect=RuntimeError("ptxas is missing")))
    assert "ptxas is missing" in first_use.problem(CALL, "grid", stack, False)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the report runs it on a card")
def test_a_cuda_kernel_passes_under_emulation():
    with emulate():
        record = comparison.examine(CALL._replace(dtype=torch.float16, hidden=32), "cluster")
    assert record["passed"], record


def test_a_fault_on_one_form_of_input_is_found():
    call = CALL._replace(dtype=torch.float16, needs=None)
    with planted.planted("packed output"):
        assert comparison.compare(call._replace(ragged=True), "grid")["passed"]
        assert not comparison.compare(call._replace(ragged=True, packed_positions=8), "grid")[
            "passed"
        ]


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.float16, "form": Form(True, True, True, True, True), "bias": False},
        {"tf32": True, "form": Form(reset_after=False), "layers": 3, "directions": 2},
    ],
)
def test_a_sound_kernel_passes_with_the_step_options(changes):
    record = comparison.compare(CALL._replace(ragged=True, **changes), "stepped")
    assert record["passed"], record


@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        ("padding", {"ragged": True, "batch": 1, "needs": None}),
        ("groups", {"needs": Needs(False, False, True, groups=2)}),
    ],
)
def test_padding_and_groups_are_checked(fault, changes):
    assert comparison.compare(CALL._replace(**changes), "grid")["passed"]
    with planted.planted(fault):
        assert not comparison.compare(CALL._replace(**changes), "grid")["passed"]


def test_float16_holds_the_exact_gradients_of_a_huge_batch():
    call = CALL._replace(dtype=torch.float16, batch=2**18, hidden=4)
    assert all(
        each.half().isfinite().all() for each in comparison.Trial(call, "stepped", True).exact()
    )
