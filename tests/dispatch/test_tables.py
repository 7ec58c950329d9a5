"""What the user's table makes of the choice."""

import warnings

import pytest
import torch

from fastgru.backends import registry
from fastgru.backends.gpu import card
from fastgru.backends.interface import Call
from fastgru.dispatch import gpu, table
from tests.dispatch.cards import DEVICES

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("cards")

CALL = Call(DEVICES["A100"], torch.float16, 100, 16, 256, 256, training=True)


def chosen(requested="auto", **changes):
    route = gpu.choose(CALL._replace(**changes), requested).route
    return route.kernel or route.backend


def store(call=CALL, passed=(), **seconds):
    entries = {call: seconds}
    table.Table(table.users_path(call.device), {"float16": dict(passed)}, entries).write()
    gpu.reload_tables()
    return table.users_path(call.device)


def test_auto_follows_a_near_measurement_and_says_so():
    assert chosen() == "grid"
    path = store(cudnn=3, grid=2, stepped=1)
    assert chosen() == chosen(steps=70, batch=20) == "stepped"
    assert str(path) in gpu.choose(CALL, "auto").route.reason
    assert chosen(training=False) == chosen(dtype=torch.bfloat16) == "grid"
    assert chosen(steps=1, batch=1) == chosen(device=DEVICES["RTX 4090"]) == "grid"


def test_a_measurement_does_not_carry_across_cudnns_change_of_algorithm():
    store(CALL._replace(hidden=128), cudnn=1, rowwise=2, cluster=2, grid=2, stepped=2)
    assert chosen(hidden=128) == "torch"
    assert chosen(hidden=129) == "grid"


def test_cudnn_wins_ties_unless_it_is_no_option():
    store(cudnn=1, grid=2, stepped=0.99)
    assert chosen() == "torch"
    assert chosen(needs_kernel=True) == chosen("triton") == "stepped"


def test_a_kernel_that_failed_in_tune_is_never_picked():
    store(passed={"grid": False}, cudnn=3, stepped=2, grid=1)
    assert chosen() == chosen("triton", steps=1, batch=1) == "stepped"


def test_a_kernel_that_no_card_has_proven_needs_the_users_own_tune(monkeypatch):
    monkeypatch.setitem(registry.KERNELS, "grid", registry.KERNELS["grid"]._replace(proven=False))
    assert chosen() == chosen(device=DEVICES["H100"], hidden=1024, input_size=1024) == "stepped"
    store(passed={"grid": True}, cudnn=3, stepped=2, grid=1)
    assert chosen() == "grid"


def test_a_kernel_that_a_table_does_not_know_keeps_its_place():
    store(CALL._replace(device=DEVICES["H200"]), cudnn=3, grid=2, stepped=1)
    assert chosen(device=DEVICES["H200"]) == "cluster"


def test_a_table_of_other_code_is_ignored_without_a_word(monkeypatch):
    store(passed={"grid": False}, cudnn=3, grid=2, stepped=1)
    monkeypatch.setattr(card, "code_digest", lambda: "newer")
    with warnings.catch_warnings(action="error"):
        assert chosen() == "grid"


def test_calls_of_about_one_size_share_one_search(monkeypatch):
    searches = []
    monkeypatch.setattr(table.Table, "nearest", lambda _, call: searches.append(call))
    for steps in range(64, 128):
        assert chosen(batch=steps, ragged=True, packed_positions=9 * steps) == "grid"
    assert len(searches) == 4


def test_the_choice_does_not_ask_for_cudnns_version(monkeypatch, tables):
    """PyTorch raises there if the library is mismatched, even where the user has disabled it."""
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: pytest.fail("it was asked"))
    store(cudnn=3, grid=1)
    assert chosen() == "grid"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:-20],
        lambda text: "[]",
        lambda text: text.replace('"stepped": 1', '"stepped": "fast"'),
        lambda text: text.replace('"hidden": 256', '"hidden": 0'),
    ],
)
def test_a_bad_table_is_ignored_with_one_message(spoil):
    path = store(cudnn=3, grid=2, stepped=1)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert chosen() == chosen(steps=50) == "grid"
    assert len(caught) == 1
