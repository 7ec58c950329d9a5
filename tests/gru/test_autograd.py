"""What autograd can do to `nn.GRU`, and what it cannot, done to ours."""

from unittest import mock

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fastgru
from fastgru.backends.interface import Choice, Route
from fastgru.backends.torch import reference
from fastgru.backends.torch import stock as stock_backend
from fastgru.dispatch import gpu
from tests.oracle import assert_close, double, gradients, pair


def compare(scenario, device="cpu", **options):
    """Run `scenario(module, x, h0)` on ours and on float64 stock."""
    ours, stock = pair(3, 5, device=device, **options)
    states = ours.num_layers * (1 + ours.bidirectional)
    x = torch.randn(4, 2, 3, device=device, requires_grad=True)
    h0 = torch.randn(states, 2, 5, device=device, requires_grad=True)
    expected = scenario(stock, double(x), double(h0))
    assert_close(scenario(ours, x, h0), expected)


def test_second_backward_with_a_retained_graph(device):
    def scenario(module, x, h0):
        outputs, wanted = module(x, h0), [x, h0, *module.parameters()]
        return [*gradients(outputs, wanted, retain_graph=True), *gradients(outputs[:1], wanted)]

    compare(scenario, device, num_layers=2)


def test_loss_on_h_n_alone_in_eval_mode(device):
    compare(
        lambda module, x, h0: gradients(module.eval()(x, h0)[1:], [x, *module.parameters()]),
        device,
        num_layers=2,
        bidirectional=True,
    )


@pytest.mark.parametrize("trained", range(6))
def test_everything_frozen_but_one(device, trained):
    def scenario(module, x, h0):
        tensors = [x, h0, *module.parameters()]
        for index, tensor in enumerate(tensors):
            tensor.requires_grad_(index == trained)
        return gradients(module(x, h0), [tensors[trained]])

    compare(scenario, device)


@pytest.mark.parametrize("batch_first", [False, True])
def test_outputs_belong_to_the_caller(backend, device, batch_first):
    if (backend, device) == ("torch", "cuda"):
        pytest.skip("cuDNN saves its output")

    def scenario(module, x, h0):
        output, h_n = module(x.transpose(0, 1) if batch_first else x, h0)
        layout = torch.tensor([*output.stride(), output._is_view(), h_n._is_view()])
        output.mul_(2).relu_()
        before = output.clone()
        h_n.add_(1)
        assert output.equal(before)
        return [layout, output, *gradients((output, h_n), [x, h0, *module.parameters()])]

    compare(scenario, device, batch_first=batch_first)


@pytest.mark.parametrize("frozen", [None, 0, 2, 3])
@pytest.mark.parametrize("edited", range(6))
def test_an_edit_before_backward_raises_where_stock_does(device, edited, frozen):
    def scenario(module, x, h0):
        tensors = [x, h0, *module.parameters()]
        if frozen is not None:
            tensors[frozen].requires_grad_(False)
        outputs = module(x, h0)
        with torch.no_grad():
            tensors[edited].add_(1)
        try:
            return gradients(outputs, [t for t in tensors if t.requires_grad])
        except RuntimeError as error:
            assert "inplace" in str(error)
            return []

    compare(scenario, device)


def test_refilled_lengths_and_resets_do_not_reach_backward(device):
    ours, _ = pair(3, 5, device=device)
    x = torch.randn(4, 2, 3, device=device)
    lengths, reset = torch.tensor([4, 2]), torch.rand(4, 2) < 0.5
    expected = gradients(ours(x, lengths=lengths, reset=reset), ours.parameters())
    outputs = ours(x, lengths=lengths, reset=reset)
    lengths.fill_(1)
    reset.logical_not_()
    assert_close(gradients(outputs, ours.parameters()), expected, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def scenario(module, x, h0):
        output, h_n = checkpoint(module, x, h0, use_reentrant=reentrant)
        (output.square().sum() + h_n.sum()).backward()
        return [tensor.grad for tensor in (x, h0, *module.parameters())]

    compare(scenario, device, num_layers=2)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_double_backward(device, packed, tied):
    def scenario(module, x, h0):
        if tied:
            module.weight_hh_l1 = module.weight_hh_l0_reverse = module.weight_hh_l0
        wanted = [x, h0, *module.parameters()]
        given = pack_padded_sequence(x, [2, 4], enforce_sorted=False) if packed else x
        output, h_n = module(given, h0)
        first = gradients((output.data if packed else output, h_n.sin()), wanted, create_graph=True)
        return [*first, *gradients([grad.square() for grad in first], wanted)]

    compare(scenario, device, num_layers=2, bidirectional=True)


def test_double_backward_refuses_an_edited_bias():
    ours, _ = pair(3, 5)
    outputs = ours(torch.randn(4, 2, 3))
    with torch.no_grad():
        ours.bias_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        gradients(outputs, ours.parameters(), create_graph=True)


@pytest.mark.parametrize("batch_first", [False, True])
def test_double_backward_around_cudnn(monkeypatch, batch_first):
    """The wrapper that cuDNN needs, here around the CPU's stock operator."""
    monkeypatch.setattr(fastgru.dispatch, "is_cudnn", lambda *tensors: True)

    def scenario(module, x, h0):
        wanted = [x, h0, *module.parameters()]
        outputs = module(x.transpose(0, 1) if batch_first else x, h0)
        if isinstance(module, fastgru.GRU):
            assert isinstance(outputs[0].grad_fn, stock_backend.SecondOrder._backward_cls)
        plain = gradients(outputs, wanted, retain_graph=True)
        first = gradients([outputs[0].sin()], wanted, create_graph=True)
        return [*plain, *gradients([grad.square() for grad in first], wanted)]

    with fastgru.backend("torch"):
        compare(scenario, num_layers=2, batch_first=batch_first)


def test_dropout_routes_alike_with_and_without_gradients(monkeypatch):
    calls = []
    monkeypatch.setattr(
        gpu,
        "choose",
        lambda call, _: calls.append(call) or Choice(Route("triton", ""), mock.Mock()),
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for enabled in (False, True):
        with torch.set_grad_enabled(enabled), fastgru.backend("triton"):
            fastgru.explain(fastgru.GRU(3, 5, 2, dropout=0.5), torch.ones(4, 2, 3))
    assert calls[0]._replace(needs=None) == calls[1]._replace(needs=None)


@pytest.mark.parametrize("frozen_source", [False, True])
def test_batch_first_input_is_the_callers_again_after_forward(frozen_source):
    def scenario(module, x, h0):
        with torch.inference_mode(frozen_source):
            x = x.detach().transpose(0, 1).contiguous()
        outputs = module(x, h0)
        with torch.inference_mode(frozen_source):
            x.zero_()
        return gradients(outputs, module.parameters())

    compare(scenario, batch_first=True)


def test_expanded_weights_give_per_sample_gradients():
    results, x = [], torch.randn(2, 4, 3)
    for module in pair(3, 5, batch_first=True):
        call = call_for_per_sample_grads(module.float(), batch_size=2)
        call(x)[0].sum().backward()
        results.append([weight.grad_sample for weight in module.parameters()])
    assert_close(*results)


def test_batched_backward(device):
    def scenario(module, x, h0):
        return torch.autograd.functional.jacobian(lambda x: module(x, h0)[1], x, vectorize=True)

    compare(scenario, device)


def test_forward_mode():
    def scenario(module, x, h0):
        with forward_ad.dual_level():
            outputs = module(forward_ad.make_dual(x, x.cos()), h0)
            return [forward_ad.unpack_dual(output).tangent for output in outputs]

    compare(scenario, num_layers=2, bidirectional=True)


@pytest.mark.parametrize(
    "scenario",
    [
        lambda m, x, h0: func.grad(lambda x: m(x, h0)[0].sin().sum())(x),
        lambda m, x, h0: func.jvp(m, (x, h0), (x.cos(), h0.sin()))[1],
        lambda m, x, h0: func.jacrev(lambda h: m(x, h)[1])(h0),
        lambda m, x, h0: func.jacfwd(lambda h: m(x, h)[1])(h0),
        lambda m, x, h0: func.functional_call(m, {n: 2 * w for n, w in m.named_parameters()}, x),
    ],
    ids=["grad", "jvp", "jacrev", "jacfwd", "functional_call"],
)
def test_function_transforms(scenario):
    compare(scenario, num_layers=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("state", ["none", "shared", "mapped"])
def test_vmap_over_inputs_runs_a_kernel_and_has_gradients(state):
    ours, stock = pair(4, 5, 2, batch_first=True, bidirectional=True)
    xs = torch.randn(2, 3, 6, 7, 4, requires_grad=True)  # mapped over axes 1 and 2
    h0 = torch.randn(3, 4, 2, 5, requires_grad=True)

    def run(module, xs, h0, vmap):
        def inner(xs, h0):
            return vmap(lambda x: module(x, None if state == "none" else h0), 1)(xs)

        outer = (inner, (1, 0)) if state == "mapped" else (lambda xs: inner(xs, h0[0]), 1)
        results = vmap(*outer)(*[xs, h0][: 1 + (state == "mapped")])
        return [*results, *gradients(results, [xs, *module.parameters()])]

    def loop(function, axes):
        def looped(*tensors):
            each = map(torch.unbind, tensors, [axes] if isinstance(axes, int) else axes)
            return [torch.stack(part) for part in zip(*map(function, *each), strict=True)]

        return looped

    with mock.patch.object(reference, "_stepper", side_effect=AssertionError):
        found = run(ours, xs, h0, func.vmap)
    assert_close(found, run(stock, double(xs), double(h0), loop))


@pytest.mark.parametrize("chosen", [[0], [1], [2, 5], [0, 1, 2, 3, 4, 5]])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_differentiable_gradient_of_some_inputs(chosen, accumulate):
    x, h0 = torch.randn(3, 2, 4, requires_grad=True), torch.randn(1, 2, 5, requires_grad=True)

    def run(module, x, h0):
        leaves = [x, h0, *module.parameters()]
        wanted, loss = [leaves[index] for index in chosen], module(x * 2, h0)[0].square().sum()
        if accumulate:
            loss.backward(create_graph=True, inputs=wanted)
            first = [leaf.grad for leaf in wanted]
        else:
            first = torch.autograd.grad(loss, wanted, create_graph=True)
        return [*first, *gradients(first, leaves)]

    ours, stock = pair(4, 5)
    assert_close(run(ours, x, h0), run(stock, double(x), double(h0)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_vmap_equals_a_loop(backend):
    ours, _ = pair(3, 5, 2)
    xs, lengths = torch.randn(3, 4, 2, 3), torch.tensor([[4, 1], [0, 2], [3, 3]])
    resets = torch.rand(3, 4, 2) < 0.3

    def call(x, lengths, reset):
        return (*ours(x), *ours(x, lengths=lengths, reset=reset))

    looped = zip(*map(call, xs, lengths, resets), strict=True)
    expected = [torch.stack(each) for each in looped]
    with fastgru.backend(backend):
        assert_close(func.vmap(call)(xs, lengths, resets), expected)
        with pytest.raises(ValueError, match="got 5"):
            func.vmap(call)(xs, lengths + 1, resets)


@pytest.mark.parametrize("cell", [False, True])
def test_per_sample_gradients(cell):
    ours, stock = pair(3, 5, cell=cell)
    xs = torch.randn(6, 4, 3)

    def loss(weights, x):
        return func.functional_call(ours, weights, x)[0].square().sum()

    found = func.vmap(func.grad(loss), (None, 0))(dict(ours.named_parameters()), xs)
    each = [
        torch.autograd.grad(stock(x.double())[0].square().sum(), stock.parameters()) for x in xs
    ]
    assert_close(found.values(), [torch.stack(grads) for grads in zip(*each, strict=True)])


def test_anomaly_mode_sees_no_nan_from_padding(device):
    ours, _ = pair(3, 5, 2, device=device)
    x = torch.randn(4, 2, 3, device=device)
    x[2:, 1] = float("nan")
    with torch.autograd.set_detect_anomaly(True):
        grads = gradients(ours(x.requires_grad_(), lengths=[4, 2]), [x, *ours.parameters()])
    assert all(grad.isfinite().all() for grad in grads)


def test_inference_mode(device):
    compare(torch.inference_mode()(lambda module, x, h0: module(x, h0)), device, num_layers=2)


def test_inference_saves_nothing(device):
    ours, _ = pair(3, 5, device=device)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, id), torch.no_grad():
        output, _ = ours(torch.randn(4, 2, 3, device=device))
    assert output.grad_fn is None and not packed


def test_backward_takes_the_route_of_its_forward():
    ours, stock = pair(3, 5)
    x = torch.randn(4, 2, 3)
    with fastgru.backend("cpu"):
        outputs = ours(x)
    with fastgru.backend("triton"):
        grads = gradients(outputs, ours.parameters())
    assert_close(grads, gradients(stock(x.double()), stock.parameters()))


def test_double_backward_through_a_frozen_gru():
    def scenario(module, x, h0):
        first = gradients(module.requires_grad_(False)(x * 2, h0 * 2), [x, h0], create_graph=True)
        return gradients([grad.square() for grad in first], [x, h0])

    compare(scenario)
    x = torch.randn(4, 2, 3, requires_grad=True)
    edited = x * 2
    outputs = fastgru.GRU(3, 5).requires_grad_(False)(edited)
    edited += 1
    with pytest.raises(RuntimeError, match="inplace"):
        gradients(outputs, [x], create_graph=True)
