"""`torch.func` on the kernels, against the same transforms of the float64 loop."""

import copy
from unittest import mock

import pytest
import torch
from torch import func
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from fastgru.backends.torch import reference
from tests.oracle import assert_close, gradients, pair

COUNT = 3


def flat(tree):
    return torch.utils._pytree.tree_leaves(tree)


def compare(scenario, form, on_kernel=True):
    """`scenario(loss, weights, xs, extras)`: `xs` and `extras` have a first axis to map over."""
    options = {"num_layers": 2, "bidirectional": form != "options"}
    if form == "options":
        options |= {"reset_after": False, "batch_first": True, "zoneout": 0.2}
    module = (fastgru.GRUCell(3, 4) if form == "cell" else fastgru.GRU(3, 4, **options)).eval()
    xs = torch.randn(COUNT, 2, 3) if form == "cell" else torch.randn(COUNT, 2, 2, 3)
    extras = torch.rand(COUNT, 2, 4) if form == "cell" else torch.rand(COUNT, 4, 2, 4)

    def results(module, dtype):
        def loss(weights, x, extra):
            keywords = {"hx": extra}
            if form == "packed":
                sizes = pack_padded_sequence(torch.zeros(2, 2), [2, 1])
                x = sizes._replace(data=x.flatten(0, 1)[:3])
            if form == "options":
                keywords = {"decay": extra[:2], "hold": extra[2:, :, 0], "lengths": [1, 2]}
                keywords["reset"] = extra[:2, :, 0] < 0.3
            outputs = func.functional_call(module, weights, (x,), keywords)
            output, h_n = (outputs, outputs) if form == "cell" else outputs
            return (output[0] if form == "packed" else output).sin().sum() + h_n.square().sum()

        weights = {name: weight.detach() for name, weight in module.named_parameters()}
        return flat(scenario(loss, weights, xs.to(dtype), extras.to(dtype)))

    expected = results(copy.deepcopy(module).double(), torch.float64)
    stepper = AssertionError if on_kernel else reference._stepper
    with mock.patch.object(reference, "_stepper", side_effect=stepper):
        assert_close(results(module, torch.float32), expected)


def ensemble(weights):
    return {name: torch.stack([w, -w, 2 * w]) for name, w in weights.items()}


EVERY = (0, 1, 2)
FIRST_ORDER = {
    "grad": lambda f, w, xs, e: func.grad(f, EVERY)(w, xs[0], e[0]),
    "vjp": lambda f, w, xs, e: func.vjp(f, w, xs[0], e[0])[1](xs.new_tensor(2.0)),
    "jacrev": lambda f, w, xs, e: func.jacrev(lambda *given: f(*given) * torch.arange(1, 3), EVERY)(
        w, xs[0], e[0]
    ),
    "per sample": lambda f, w, xs, e: func.vmap(func.grad(f, EVERY), (None, 0, 0))(w, xs, e),
    "per sample, one state": lambda f, w, xs, e: func.vmap(func.grad(f, EVERY), (None, 0, None))(
        w, xs, e[0]
    ),
    "per sample, nested": lambda f, w, xs, e: func.vmap(
        func.vmap(func.grad(f, EVERY), (None, 0, None)), (None, None, 0)
    )(w, xs, e[:2]),
    "ensemble": lambda f, w, xs, e: func.vmap(func.grad_and_value(f, EVERY), (0, None, 0))(
        ensemble(w), xs[0], e
    ),
    "ensemble per sample": lambda f, w, xs, e: func.vmap(
        func.vmap(func.grad(f), (None, 0, 0)), (0, None, None)
    )(ensemble(w), xs, e),
    "grad of a mapped sum": lambda f, w, xs, e: func.grad(
        lambda w, xs: func.vmap(f, (0, 0, None))(w, xs, e[0]).sum(), (0, 1)
    )(ensemble(w), xs),
}


def penalty(mapped):
    def scenario(loss, weights, xs, extras):
        leaves = [tensor.requires_grad_() for tensor in (*weights.values(), xs, extras)]
        first = func.grad(loss, EVERY)
        if mapped:
            grads = func.vmap(first, (None, 0, 0))(weights, xs, extras)
        else:
            grads = first(weights, xs[0], extras[0])
        return torch.autograd.grad(sum(grad.square().sum() for grad in flat(grads)), leaves)

    return scenario


HIGHER_ORDER = {
    "autograd over grad": penalty(mapped=False),
    "autograd over per-sample gradients": penalty(mapped=True),
    "hessian": lambda f, w, xs, e: func.hessian(f, 1)(w, xs[0], e[0]),
    "grad of grad": lambda f, w, xs, e: func.grad(
        lambda x: func.grad(f, 1)(w, x, e[0]).square().sum()
    )(xs[0]),
    "jvp of a pull-back": lambda f, w, xs, e: func.jvp(
        func.vjp(f, w, xs[0], e[0])[1], (xs.new_ones(()),), (xs.new_ones(()),)
    ),
}
FORMS = ["dense", "packed", "options", "cell"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scenario", FIRST_ORDER)
def test_first_order_transforms_run_a_kernel(scenario, form):
    compare(FIRST_ORDER[scenario], form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scenario", HIGHER_ORDER)
def test_higher_orders_are_right(scenario, form):
    compare(HIGHER_ORDER[scenario], form, on_kernel=False)


def test_per_sample_gradients_on_each_backend(backend, device):
    gru, xs = fastgru.GRU(3, 4, 2, device=device), torch.randn(3, 2, 2, 3, device=device)

    def loss(weights, x):
        return func.functional_call(gru, weights, x)[0].square().sum()

    found = func.vmap(func.grad(loss), (None, 0))(dict(gru.named_parameters()), xs)
    stock = fastgru.revert(copy.deepcopy(gru)).cpu().double()
    losses = [stock(x.cpu().double())[0].square().sum() for x in xs]
    each = [torch.autograd.grad(one, stock.parameters()) for one in losses]
    assert_close(found.values(), [torch.stack(grads) for grads in zip(*each, strict=True)])


def test_each_member_draws_its_own_masks():
    gru = fastgru.GRU(3, 16, 2, dropout=0.5, recurrent_dropout=0.5, zoneout=0.5)
    xs = torch.ones(2, 4, 2, 3)
    for randomness, same in (("different", False), ("same", True)):
        first, second = func.vmap(lambda x: gru(x)[0], randomness=randomness)(xs)
        assert torch.allclose(first, second, atol=1e-6) == same


def test_dropout_differs_between_members_that_share_their_input():
    gru, x = fastgru.GRU(3, 16, 2, dropout=0.5), torch.ones(4, 2, 3)
    first, second = func.vmap(lambda h: gru(x, h)[0], randomness="different")(
        torch.ones(2, 2, 2, 16)
    )
    assert not torch.allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("cell", [False, True])
def test_no_grad_inside_grad_hides_a_call_from_an_outer_backward_too(cell):
    def second_order(module, x):
        def loss(weights):
            with torch.no_grad():
                target = func.functional_call(module, weights, x.cos())[0]
            return (func.functional_call(module, weights, x)[0] - target).square().sum()

        first = func.grad(loss)(dict(module.named_parameters()))
        return gradients(list(first.values()), module.parameters())

    (ours, stock), x = pair(3, 5, cell=cell), torch.randn(4, 3)
    assert_close(second_order(ours, x), second_order(stock, x.double()))


def test_a_batch_first_input_may_be_refilled_before_the_pullback():
    def pulled_back(module, x):
        weights = dict(module.named_parameters())
        output, pull = func.vjp(lambda own: func.functional_call(module, own, x)[0], weights)
        x.zero_()
        return flat(pull(torch.ones_like(output)))

    (ours, stock), x = pair(3, 5, batch_first=True), torch.randn(2, 4, 3)
    assert_close(pulled_back(ours, x.clone()), pulled_back(stock, x.double()))
