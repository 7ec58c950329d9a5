"""What shipped tables and the user's own make of the choice."""

import json
import shutil
import warnings

import pytest
import torch

from fastgru.backends.gpu import registry
from fastgru.backends.interface import Call
from fastgru.dispatch import gpu, table
from tests.dispatch.cards import DEVICES

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("cards")

CALL = Call(DEVICES["A100"], torch.float16, 100, 16, 256, 256, training=True)

# As the first release's `tune` wrote it.
FORMAT_2 = """{"identity": {"format": 2, "card": "NVIDIA A100-SXM4-80GB", "torch": "2.11",
"triton": "3.6", "cudnn": 919}, "passed": {"float16": {"resident": true, "stepped": true,
"grid": true, "rowwise": true, "cluster": false}}, "entries": [
{"precision": "float16", "training": true, "ragged": false, "steps": 128, "batch": 64,
"input_size": 256, "hidden": 256, "directions": 1, "layers": 1,
"seconds": {"cudnn": 0.004, "stepped": 0.001, "grid": 0.002}},
{"precision": "float16", "training": false, "ragged": false, "steps": 4, "batch": 16,
"input_size": 32, "hidden": 32, "directions": 1, "layers": 4,
"seconds": {"cudnn": 0.000164, "resident": 0.000228, "rowwise": 0.000237}}]}"""


def chosen(requested="auto", **changes):
    route = gpu.choose(CALL._replace(**changes), requested).route
    return route.kernel or route.backend


def store(call=CALL, passed=(), **seconds):
    entries = {call: table.Entry(seconds)}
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


def test_a_shipped_table_serves_its_architecture_until_the_user_has_a_nearer_one():
    call = Call(DEVICES["H200"], torch.float16, 256, 256, 1024, 1024, training=True)
    route = gpu.choose(call, "auto").route
    assert route.kernel == "grid" and "sm90.json" in route.reason
    store(call._replace(steps=128), cudnn=1, grid=2, stepped=2)
    assert gpu.choose(call, "auto").route.backend == "torch"
    assert "sm90.json" in gpu.choose(call._replace(hidden=512), "auto").route.reason


def test_a_kernel_that_a_table_does_not_know_keeps_its_place():
    store(CALL._replace(device=DEVICES["H200"]), cudnn=3, grid=2, stepped=1)
    assert chosen(device=DEVICES["H200"]) == "cluster"


def test_a_table_of_the_first_release_opens_whole(tables):
    tables.mkdir()
    (tables / "nvidia-a100-sxm4-80gb_torch-2.11.json").write_text(FORMAT_2)
    with warnings.catch_warnings(action="error"):
        (found,) = table.find(CALL.device)
    stored = json.loads(FORMAT_2)
    assert found.passed == stored["passed"]
    assert [entry.seconds for entry in found.entries.values()] == [
        row["seconds"] for row in stored["entries"]
    ]
    found.write()
    assert table.read(found.path, CALL.device) == found
    assert chosen(steps=128, batch=64) == "stepped"
    # There the slower host of that release decided, which says nothing of today's.
    assert chosen(steps=4, input_size=32, hidden=32, layers=4, training=False) == "rowwise"


def test_calls_of_about_one_size_share_one_search(monkeypatch):
    searches = []
    monkeypatch.setattr(table, "nearest", searches.append)
    for steps in range(64, 128):
        assert chosen(batch=steps, ragged=True, packed_positions=9 * steps) == "grid"
    assert len(searches) == 4


def test_the_choice_does_not_ask_for_cudnns_version(monkeypatch, tables):
    """PyTorch raises there if the library is mismatched, even where the user has disabled it."""
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: pytest.fail("it was asked"))
    tables.mkdir()
    shutil.copy(table.SHIPPED / "sm90.json", table.users_path(CALL.device))
    assert chosen() == "grid"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:-20],
        lambda text: "[]",
        lambda text: text.replace('"stepped": 1', '"stepped": "fast"'),
        lambda text: text.replace('"hidden": 256', '"hidden": 0'),
        lambda text: text.replace('"format": 3', '"format": 4'),
    ],
)
def test_a_bad_table_is_ignored_with_one_message(spoil):
    path = store(cudnn=3, grid=2, stepped=1)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert chosen() == chosen(steps=50) == "grid"
    assert len(caught) == 1
