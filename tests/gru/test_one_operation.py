"""Eager, compiled, transformed and patched calls are one operation."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

import fastgru
from fastgru import dispatch
from fastgru.backends.interface import Choice, Route
from fastgru.gru import op
from tests.oracle import assert_close, double, gradients, pair
from tests.test_properties import drawing


def by_autograd(function, leaves):
    results = function(*leaves)
    return results, lambda grads: torch.autograd.grad(results, leaves, grads)


def compiled(function, leaves):
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        return by_autograd(torch.compile(function, backend="aot_eager", fullgraph=True), leaves)


def transformed(function, leaves):
    return torch.func.vjp(function, *leaves)


def patched(function, leaves):
    fastgru.patch()
    try:
        return by_autograd(function, leaves)
    finally:
        fastgru.unpatch()


def test_all_four_give_the_same_bits():
    dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
    sizes = st.tuples(*[st.integers(1, 5)] * 2, st.integers(1, 40), st.sampled_from([5, 64, 128]))
    flags = dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    options = st.none() | st.fixed_dictionaries({"num_layers": st.integers(1, 2), **flags})

    @drawing("cpu", share=15)
    @given(sizes, options, dtypes, st.sampled_from([None, torch.bfloat16, torch.float16]))
    @example((4, 3, 16, 128), {}, torch.float32, torch.bfloat16)  # products may be bfloat16's
    def check(sizes, options, dtype, autocast):
        steps, batch, features, hidden = sizes
        name, cell = ("GRUCell", True) if options is None else ("GRU", False)
        stock = getattr(nn, name)(features, hidden, **options or {}, dtype=dtype)
        ours = getattr(fastgru, name)(features, hidden, **options or {}, dtype=dtype)
        x = torch.randn(*[steps] * (not cell), batch, features, dtype=dtype, requires_grad=True)
        names, weights = zip(*stock.named_parameters(), strict=True)

        def results_by(route, module):
            def function(x, *weights):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    results = functional_call(module, dict(zip(names, weights, strict=True)), (x,))
                return (results,) if cell else results

            with fastgru.backend("cpu"):
                results, backward = route(function, (x, *weights))
                return *results, *backward(tuple(result.detach().cos() for result in results))

        expected = results_by(by_autograd, ours)
        for route, module in ((compiled, ours), (transformed, ours), (patched, stock)):
            torch.testing.assert_close(results_by(route, module), expected, rtol=0, atol=0)

    check()


@pytest.mark.parametrize("route", [compiled, transformed])
@pytest.mark.parametrize("passes_without", [1, 2])
def test_the_loop_serves_if_every_kernel_fails_its_check(route, passes_without, monkeypatch):
    """A kernel that turns up for backward alone would read what the loop has not saved."""
    ours, stock = pair(3, 5, 2)
    x, answers = torch.randn(4, 2, 3, requires_grad=True), [Choice(Route("torch", ""))]
    choose, answers = dispatch.choose_kernel, answers * passes_without
    monkeypatch.setattr(op, "_without_kernel", set())
    monkeypatch.setattr(dispatch, "choose_kernel", lambda *a: (answers or [choose(*a)]).pop())

    def function(x, *weights):
        return fastgru.functional.gru(x, None, weights, num_layers=2)

    results, backward = route(function, (x, *ours.parameters()))
    exact = double(x)
    expected = stock(exact)
    wanted = torch.autograd.grad(expected, (exact, *stock.parameters()), expected)
    assert_close([*results, *backward(results)], [*expected, *wanted])
    assert not answers


@pytest.mark.parametrize("edited", ["x", "weight"])
@pytest.mark.parametrize("edit", [torch.Tensor.half, lambda data: data[:2]])
def test_a_compiled_backward_refuses_tensors_of_another_shape_or_dtype(edited, edit):
    weights, x = list(fastgru.GRU(3, 5).parameters()), torch.randn(4, 2, 3, requires_grad=True)
    results, _ = compiled(lambda x, *own: fastgru.functional.gru(x, None, own), (x, *weights))
    tensor = x if edited == "x" else weights[1]
    tensor.data = edit(tensor.data)
    with pytest.raises(RuntimeError, match=r"shape|float16"):
        gradients(results, weights)
