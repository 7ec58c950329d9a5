"""The other forms of the step, in each way that the C++ kernel divides them among threads."""

import pytest
import torch

from fastgru.backends import cpu
from fastgru.backends.interface import Call, Form, Layout, Multipliers, Needs
from fastgru.backends.torch import reference
from tests.oracle import assert_close, double

ALL = Form(reset_after=False, relu=True, decay=True, hold=True, recurrent_mask=True)
FORMS = {
    "everything": ALL,
    "reset after": ALL._replace(reset_after=True, relu=False),
    "reset before alone": Form(reset_after=False),
}
REGIMES = {  # steps, batch, input, hidden, layers, directions
    "one step in place": (1, 2, 61, 250, 1, 1),
    "thin": (9, 34, 5, 7, 3, 1),
    "one unit": (4, 4, 2, 1, 2, 2),
    "units apart": (5, 2, 31, 301, 2, 1),
    "units and directions apart": (4, 4, 17, 290, 1, 2),
}


def draw(form, regime, narrow, ragged):
    """A call, the operands that take gradients, its layout and its masks."""
    steps, batch, features, hidden, layers, directions = REGIMES[regime]
    form = form._replace(decay=form.decay and directions == 1)
    sizes = (steps, batch, features, hidden, directions)
    call = Call(torch.device("cpu"), torch.float32, *sizes, layers=layers, form=form)
    stock = torch.nn.GRU(features, hidden, layers, bidirectional=directions == 2)
    lengths = torch.arange(batch).flip(0).add(steps).remainder(steps + 1) if ragged else None
    reset = torch.rand(steps, batch) < 0.2 if ragged and directions == 1 else None
    shape = (1, steps, batch, 1, 1) if narrow else (layers, steps, batch, directions, hidden)
    factors = [torch.rand(shape) if given else None for given in (form.decay, form.hold)]
    for factor in factors:
        if factor is not None and ragged:
            factor[:, ~reference.live_steps(lengths, steps)] = float("nan")
    masks = (
        torch.rand(call.state_shape) if form.recurrent_mask else None,
        torch.rand(layers - 1, *call.output_shape) if layers > 1 else None,
    )
    x, h0 = torch.randn(steps, batch, features), torch.randn(call.state_shape)
    operands = [x, h0, *factors, *(weight.detach() for weight in stock.parameters())]
    return call, operands, Layout(None, lengths, reset), masks


def exact(call, operands, layout, masks, grads):
    x, h0, decay, hold, *weights = inputs = [
        None if tensor is None else double(tensor).requires_grad_() for tensor in operands
    ]
    multipliers = Multipliers(
        decay, hold, *(mask if mask is None else mask.double() for mask in masks)
    )
    outputs = reference.stack(call, x, h0, weights, layout, multipliers)
    wanted = [tensor for tensor in inputs if tensor is not None]
    return [*outputs, *torch.autograd.grad(outputs, wanted, [grad.double() for grad in grads])]


def native(call, operands, layout, masks, grads, groups=0):
    x, h0, decay, hold, *weights = operands
    stack, given = cpu.prepare(call, ""), (weights, layout, Multipliers(decay, hold, *masks))
    saved = stack.new_saved(x)
    outputs = stack.forward(x, h0, *given, saved)
    assert_close(stack.forward(x, h0, *given, None), outputs, 1e-6)
    needs = Needs(True, True, True, call.form.decay, call.form.hold, groups)
    found = stack.backward(x, *given, saved, *grads, needs)
    pairs = ((found.decay, decay), (found.hold, hold))
    of_factors = [grad.sum_to_size(factor.shape) for grad, factor in pairs if factor is not None]
    return [*outputs, found.x, found.h0, *of_factors, *found.weights]


@pytest.mark.parametrize(("narrow", "ragged"), [(True, True), (False, False)])
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("form", FORMS)
def test_forms(instruction_set, threads, form, regime, narrow, ragged):
    call, *_ = drawn = draw(FORMS[form], regime, narrow, ragged)
    grads = [torch.randn(call.output_shape), torch.randn(call.state_shape)]
    assert_close(native(*drawn, grads), exact(*drawn, grads))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("regime", ["thin", "units and directions apart"])
@pytest.mark.parametrize("form", [Form(), ALL])
@pytest.mark.parametrize("rows", [1, 2])
def test_each_group_gets_the_gradients_of_its_own_rows(threads, form, regime, ragged, rows):
    call, operands, *_ = drawn = draw(form, regime, narrow=True, ragged=ragged)
    grads = [torch.randn(call.output_shape), torch.randn(call.state_shape)]
    count, groups = len(operands) - 4, call.batch // rows
    found = native(*drawn, grads, groups)[-count:]
    for group in (0, 1, groups - 1):
        own = (torch.arange(call.batch) // rows == group).unsqueeze(1)
        expected = exact(*drawn, [grad * own for grad in grads])[-count:]
        assert_close([grad[group] for grad in found], expected)
