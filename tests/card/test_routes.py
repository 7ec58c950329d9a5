"""Which code serves a call on a card, where that depends on more than its sizes."""

import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from fastgru import dispatch
from fastgru.checking import first_use
from tests import card


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "problem", lambda *_: None)


def new(*shape):
    return torch.empty(shape, device="cuda")


def test_packed_batches_of_new_lengths_share_plans_and_keep_their_own_sizes():
    gru = fastgru.GRU(8, 200, device="cuda")
    random.seed(0)
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        for _ in range(50):
            lengths = [random.randint(5, 30) for _ in range(32)]
            packed = pack_padded_sequence(new(max(lengths), 32, 8), lengths, enforce_sorted=False)
            with card.listening() as launches:
                gru(packed)[0].data.sum().backward()
            for given in (launch.arguments for launch in launches):
                assert given.get("steps", max(lengths)) == max(lengths)
                assert given.get("positions", sum(lengths)) == sum(lengths)
    assert choose.call_count == 2  # up to 512 positions, and up to 1,024


@pytest.mark.parametrize(("hidden", "kernel"), [(256, "cluster"), (257, "grid"), (512, "grid")])
def test_auto_keeps_float32s_range(hidden, kernel):
    gru, x = fastgru.GRU(8, hidden, device="cuda"), new(100, 16, 8)
    assert fastgru.explain(gru, x).kernel == kernel
    assert fastgru.explain(gru.half(), x.half()).kernel == "cluster"


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_patched_module_keeps_the_autocast_dtype_on_every_route(packed, mode, request):
    gru, backends = nn.GRU(1024, 1024, device=card.RTX_4090), []
    fastgru.patch()
    request.addfinalizer(fastgru.unpatch)
    with mode(), torch.autocast("cuda", torch.bfloat16):
        for batch in (16, 1024):
            x = torch.empty(16, batch, 1024, device=card.RTX_4090)
            x = pack_padded_sequence(x, [16] * batch) if packed else x
            output, h_n = gru(x)
            assert output.data.dtype is h_n.dtype is torch.bfloat16
            backends.append(fastgru.explain(gru, x).backend)
    assert backends == ["triton", "torch"]


def test_a_kernel_serves_when_cudnn_is_switched_off():
    gru, x = fastgru.GRU(1024, 1024).to(card.RTX_4090), new(16, 1024, 1024).to(card.RTX_4090)
    assert fastgru.explain(gru, x).backend == "torch"
    with torch.backends.cudnn.flags(enabled=False):
        assert fastgru.explain(gru, x).backend == "triton"
    assert fastgru.explain(gru, x).backend == "torch"


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, fastgru
weights, x = list(fastgru.GRU(8, 24, device="cuda").parameters()), torch.empty(9, 4, 8).cuda()
gru = torch.compile(fastgru.functional.gru, backend="aot_eager", fullgraph=True)
gru(x, None, weights)[0].sum().backward()
"""


def test_compiled_training_needs_no_triton():
    with card.listening() as launches:
        subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True)
    assert {each.name for each in launches} == {f"fastgru_rowwise_{w}ward" for w in ("for", "back")}
