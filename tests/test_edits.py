"""Drawn edits between forward and backward. Each leaves PyTorch's gradients, or raises."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fastgru
from tests.card import SIMULATED
from tests.oracle import assert_close, double, gradients, pair, stock_loss, written_out
from tests.test_properties import drawing


def other_values(tensor):
    return tensor.flatten().roll(1).view(tensor.shape).detach()


# These leave the old memory as it was, so backward must work. `nn.GRU`'s does.
REPLACING = {
    "data": lambda t: setattr(t, "data", other_values(t)),
    "data, strided": lambda t: setattr(t, "data", torch.stack([other_values(t)] * 2, -1)[..., 0]),
}
# After these, backward may raise.
OTHERS = {
    "data, smaller": lambda t: setattr(t, "data", t.new_zeros(1)),
    "data, narrower dtype": lambda t: setattr(t, "data", t.data.half()),
    "set_": lambda t: t.set_(other_values(t)),
    "set_, smaller": lambda t: t.set_(t.new_zeros(1)),
    "resize_, smaller": lambda t: t.resize_(1),
    "resize_, larger": lambda t: t.resize_(10_000),
    "in place": lambda t: t.copy_(other_values(t)),
}


def load(module, assign):
    state = {name: other_values(value) for name, value in module.state_dict().items()}
    module.load_state_dict(state, assign=assign)


REPLACING_WEIGHTS = {
    "vector_to_parameters": lambda m: vector_to_parameters(
        -parameters_to_vector(m.parameters()), m.parameters()
    ),
    "load_state_dict, assigning": partial(load, assign=True),
}
OTHERS_OF_WEIGHTS = {
    "load_state_dict": partial(load, assign=False),
    "to": lambda m: m.to(torch.float16),
    "to, and back": lambda m: m.to(torch.float16).to(torch.float32),
}
HOOKS = {
    "none": contextlib.nullcontext,
    "by reference": partial(torch.autograd.graph.saved_tensors_hooks, lambda t: t, lambda t: t),
}


def first_order(outputs, wanted, **options):
    return torch.autograd.grad(sum(output.sum() for output in outputs), wanted, **options)


def second_order(outputs, wanted):
    first = first_order(outputs, wanted, create_graph=True)
    return [*first, *first_order([grad.square() for grad in first], wanted)]


def check_edit(data, module, tensors, ours, stock):
    """`ours` and `stock` map a module and named tensors to outputs. Only ours meets the edit."""
    differentiate = data.draw(st.sampled_from([first_order, second_order]))
    named = tensors | dict(module.named_parameters())
    trainable = [name for name, t in named.items() if t.is_floating_point()]
    trainable = [name for name in trainable if name != "class_weight"]
    trained = data.draw(st.just(trainable) | st.sets(st.sampled_from(trainable), min_size=1))
    for name in trainable:
        named[name].requires_grad_(name in trained)
    exact = {n: double(t) if t.is_floating_point() else t.cpu() for n, t in tensors.items()}
    exact_module = copy.deepcopy(module).to("cpu", torch.float64)

    def wanted(module, tensors):
        return [t for t in (*tensors.values(), *module.parameters()) if t.requires_grad]

    def squared(outputs):  # so that the first gradient depends on the outputs
        return [output.square() for output in outputs]

    expected = differentiate(squared(stock(exact_module, **exact)), wanted(exact_module, exact))

    must_work = data.draw(st.booleans())
    edits = REPLACING if must_work else OTHERS
    if module.state_dict():
        edits = edits | (REPLACING_WEIGHTS if must_work else OTHERS_OF_WEIGHTS)
    name = data.draw(st.sampled_from([*edits]))
    edited = module
    if name in REPLACING | OTHERS:
        edited = named[data.draw(st.sampled_from([*named]))]
    # Under hooks, autograd does not notice edits in place, for `nn.GRU` either.
    in_place = name in ("in place", "load_state_dict")
    with HOOKS["none" if in_place else data.draw(st.sampled_from([*HOOKS]))]():
        outputs = squared(ours(module, **tensors))
    # An edge stays with the graph when its tensor gets another shape or dtype.
    edges = [torch.autograd.graph.get_gradient_edge(t) for t in wanted(module, tensors)]
    try:
        with torch.no_grad():
            edits[name](edited)
        found = differentiate(outputs, edges)
    except RuntimeError:
        if must_work:
            raise
    else:
        assert_close(*(torch.cat([g.flatten() for g in grads]) for grads in (found, expected)))


def test_gru(backend, device):
    if backend == "torch":
        pytest.skip("autograd sees PyTorch's own operations")

    def ours(module, x, h0, **others):
        return module(x, h0, **others)

    def stock(module, x, h0, lengths=None, reset=None, **factors):
        step = {name: factor[None, :, :, None, None] for name, factor in factors.items()}
        return written_out(x, h0, list(module.parameters()), 1, lengths, reset, **step)

    @drawing(backend, share=2)
    @given(st.sampled_from([1, 3]), st.integers(1, 2), st.data())
    def check(steps, layers, data):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        optional = {
            "lengths": torch.tensor([steps, 1]),
            "reset": torch.arange(steps * 2).view(steps, 2) == 2,
            "decay": torch.rand(steps, 2),
            "hold": torch.rand(steps, 2),
        }
        tensors = {"x": torch.randn(steps, 2, 3), "h0": torch.randn(layers, 2, 5)}
        tensors |= {name: t for name, t in optional.items() if data.draw(st.booleans())}
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        if SIMULATED and "lengths" in tensors:  # the oracle would read zeros from the card
            tensors["lengths"] = optional["lengths"]
        check_edit(data, fastgru.GRU(3, 5, layers, device=device), tensors, ours, stock)

    check()


@pytest.mark.parametrize("kind", ["cell", "patched cell", "patched GRU"])
def test_cell_and_patch(kind):
    make = {"cell": fastgru.GRUCell, "patched cell": nn.GRUCell, "patched GRU": nn.GRU}[kind]
    leading = (2,) if kind.endswith("cell") else (1, 2)

    def stock(module, x, h0):
        output = written_out(x.view(1, 2, 3), h0.view(1, 2, 5), list(module.parameters()))[0]
        return [output.view(h0.shape)]

    def ours(module, x, h0):
        output = module(x, h0)
        return [output if kind.endswith("cell") else output[0]]

    @drawing("cpu", share=4)
    @given(st.data())
    def check(data):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        tensors = {"x": torch.randn(*leading, 3), "h0": torch.randn(*leading, 5)}
        check_edit(data, make(3, 5), tensors, ours, stock)

    if kind.startswith("patched"):
        fastgru.patch()
    try:
        with fastgru.backend("cpu"):
            check()
    finally:
        fastgru.unpatch()


@pytest.mark.parametrize("way", ["logits", "chunks", "kept logits"])
def test_losses(backend, device, monkeypatch, way):
    if backend == "torch":
        pytest.skip("autograd sees PyTorch's own operations")
    if (backend, way) == ("cpu", "kept logits"):
        pytest.skip("only a GPU keeps them")
    monkeypatch.setattr(fastgru.dispatch, "keeps_logits", lambda *_: way == "kept logits")

    @drawing(backend, share=3 if backend == "cpu" else 1)
    @given(st.sampled_from(["mean", "none"]), st.data())
    def check(reduction, data):
        def ours(head, x, target, **others):
            if way == "logits":
                return [fastgru.masked_cross_entropy(x, target, **others, **options)]
            layer = (x, head.weight, target, head.bias)
            return [fastgru.linear_cross_entropy(*layer, **others, **options)]

        def stock(head, x, target, **others):
            logits = x if way == "logits" else F.linear(x, head.weight, head.bias)
            return [stock_loss(logits, target, **others, **options)]

        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        options = {"reduction": reduction, "label_smoothing": 0.1}
        tensors = {
            "x": torch.randn(2, 3, 6),
            "target": torch.randperm(6).view(2, 3),
            "lengths": torch.tensor([3, 1]),
            "class_weight": torch.rand(6),
        }
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        head = nn.Identity() if way == "logits" else nn.Linear(6, 6, device=device)
        check_edit(data, head, tensors, ours, stock)

    check()


@pytest.mark.parametrize("transform", ["vjp", "vmap"])
def test_replaced_data_after_a_transform(transform):
    ours, stock = pair(3, 5)
    xs = torch.randn(2, 4, 2, 3, requires_grad=True)
    exact = double(xs)
    expected = torch.stack([stock(x)[0] for x in exact])

    def mapped(xs):
        return func.vmap(lambda x: ours(x)[0])(xs)

    output, pull = func.vjp(mapped, xs) if transform == "vjp" else (mapped(xs), None)
    for tensor in (xs, *ours.parameters()):
        REPLACING["data"](tensor)
    if transform == "vjp":
        assert_close(pull(torch.ones_like(output)), torch.autograd.grad(expected.sum(), exact))
    else:
        found = gradients([output], [xs, *ours.parameters()])
        assert_close(found, gradients([expected], [exact, *stock.parameters()]))
