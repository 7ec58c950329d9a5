"""What a call keeps for later: plans that never go stale, and no more memory than stock."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastgru
from fastgru import dispatch
from fastgru.dispatch import cache
from fastgru.gru import layout, run
from tests.oracle import assert_close, double, gradients, pair

X = torch.linspace(-2, 2, 24).view(4, 2, 3)


def test_calls_that_are_alike_are_routed_once():
    modules = [fastgru.GRU(3, 5), fastgru.GRU(3, 5), fastgru.GRU(3, 6)]
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        for module in modules * 3:
            module(torch.randn(4, 2, 3))
    assert choose.call_count == 2


@pytest.mark.parametrize("form", ["dense", "batch_first", "lengths", "packed", "hold"])
def test_new_lengths_take_the_plan_of_earlier_ones(form, device):
    ours, stock = pair(3, 5, 2, batch_first=form == "batch_first", device=device)

    def run(module, x, lengths):
        if form == "packed":
            output, h_n = module(pack_padded_sequence(x, lengths))
            results = output.data, h_n
        elif form == "lengths" and module is stock:
            output, h_n = module(pack_padded_sequence(x, lengths))
            results = pad_packed_sequence(output)[0], h_n
        else:
            given = {"lengths": lengths, "hold": x.new_zeros(x.shape[:2])}
            keywords = {form: given[form]} if form in given and module is ours else {}
            results = module(x.transpose(0, 1) if module.batch_first else x, **keywords)
        return [*results, *gradients(results, list(module.parameters()))]

    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        for lengths in ([3, 2], [4, 3]):
            x = torch.randn(lengths[0], 2, 3, device=device)
            assert_close(run(ours, x, lengths), run(stock, double(x), lengths))
    assert choose.call_count == 1


def test_a_kept_plan_still_checks_what_has_a_value_for_each_step():
    gru = fastgru.GRU(3, 5)
    gru(X, hold=torch.zeros(4, 2))
    with pytest.raises(ValueError, match="hold must be shaped like the input"):
        gru(X[:3], hold=torch.zeros(4, 2))
    gru(X[:1])
    with pytest.raises(RuntimeError, match="larger than 0"):
        gru(X[:0])


@pytest.mark.parametrize("name", ["dropout", "zoneout", "recurrent_dropout"])
def test_a_probability_that_is_a_tensor_may_be_annealed_in_place(name):
    annealed, probability = fastgru.GRU(3, 5, 2), torch.tensor(0.0)
    fixed = copy.deepcopy(annealed)
    setattr(annealed, name, probability)
    before = annealed(X)
    probability.fill_(1)
    setattr(fixed, name, 1.0)
    assert torch.equal(annealed(X)[0], fixed(X)[0])
    assert not torch.equal(before[0], fixed(X)[0])


def test_the_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_KEYS", 4)
    monkeypatch.setattr(cache, "MOST_PLANS_PER_KEY", 2)
    for batch in range(1, 12):
        for hidden in range(1, 5):
            fastgru.GRU(1, hidden)(torch.ones(1, batch, 1))
            assert sum(map(len, cache._plans.values())) <= 8


def test_a_kept_plan_yields_to_every_change():
    ours, stock = pair(3, 5, 2, dropout=1.0)

    def check(dtype=torch.float32, tolerance=1e-5):
        found, expected = ours(X.to(dtype)), stock(X.double())
        assert [tensor.requires_grad for tensor in found] == [t.requires_grad for t in expected]
        assert_close(found, expected, tolerance)

    check()
    for change in (nn.Module.eval, nn.Module.train, lambda module: module.requires_grad_(False)):
        change(ours), change(stock)
        check()
    ours.bias_hh_l1.requires_grad_(), stock.bias_hh_l1.requires_grad_()
    check()
    with torch.no_grad():
        check()
    with FlopCounterMode(display=False) as counter:
        check()
    assert counter.get_flop_counts()["GRU"]
    with fastgru.backend("torch"):
        assert fastgru.explain(ours, X).backend == "torch"
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert ours(X.bfloat16())[0].dtype is torch.promote_types(dtype, torch.bfloat16)
    ours.double()
    check(torch.float64, 1e-12)
    ours.bias_ih_l0.data = ours.bias_ih_l0.data[:3]
    with pytest.raises(RuntimeError, match="bias_ih"):
        ours(X.double())


def test_the_whole_stack_is_one_node():
    ours = fastgru.GRU(3, 5, 3, dropout=0.5, bidirectional=True)
    output, h_n = ours(X)
    leaves = [node.variable for node, _ in output.grad_fn.next_functions if node is not None]
    assert output.grad_fn is h_n.grad_fn
    assert all(a is b for a, b in zip(leaves, ours.parameters(), strict=True))


def test_stocks_operator_gets_no_offsets():
    with mock.patch.object(run, "packed_layout", side_effect=AssertionError):
        ours, stock = pair(3, 5)
        packed = pack_padded_sequence(X.double(), [4, 2])
        assert_close(ours.double()(packed)[1], stock(packed)[1])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_frozen_gru_lets_go_of_its_input(checkpointed):
    embedding, gru = nn.Embedding(7, 3), fastgru.GRU(3, 5, 2, dropout=0.1).requires_grad_(False)
    inputs = []

    def model(tokens):
        x = embedding(tokens)
        inputs.append(weakref.ref(x.untyped_storage()))
        return gru(x)[0].sum()

    tokens = torch.ones(4, 2).long()
    loss = checkpoint(model, tokens, use_reentrant=False) if checkpointed else model(tokens)
    gc.collect()
    assert not checkpointed or inputs[0]() is None
    loss.backward()
    gc.collect()
    assert embedding.weight.grad.any() and loss.grad_fn is not None
    assert all(reference() is None for reference in inputs)


@pytest.mark.parametrize("capturing", [False, True])
def test_a_graph_capture_refuses_host_tensors_that_could_change(monkeypatch, capturing):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    card = torch.device("cuda")
    assert layout.check_lengths([2, 1], 2, 4, card)[0].tolist() == [2, 1]
    if capturing:
        with pytest.raises(RuntimeError, match=r"CUDA graph.*lengths"):
            layout.check_lengths(torch.tensor([2, 1]), 2, 4, card)
    else:
        assert layout.check_lengths(torch.tensor([2, 1]), 2, 4, card)[1]


def test_tied_weights_find_their_plan():
    ours, stock = pair(5, 5, 2)
    x = torch.randn(4, 2, 5)
    with mock.patch.object(dispatch, "choose", wraps=dispatch.choose) as choose:
        for tied in ("weight_hh_l1", "weight_hh_l1", "weight_ih_l1"):
            for module in (ours, stock):
                setattr(module, tied, module.weight_hh_l0)
            assert_close(ours(x), stock(x.double()))
    assert choose.call_count == 2


def test_a_residual_added_in_place_to_a_frozen_grus_input_is_freed():
    gru = fastgru.GRU(3, 3).requires_grad_(False)
    x, h0 = (torch.ones(steps, 2, 3, requires_grad=True) * 2 for steps in (4, 1))
    output, h_n = gru(x, h0)
    x += output
    h0 += h_n
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, h0)]
    del x, h0, output, h_n
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
