"""Both losses on each backend against float64 stock."""

import math

import pytest
import torch
from torch import func
from torch.nn import functional as F

import fastgru
from fastgru import linear_cross_entropy, masked_cross_entropy
from tests.oracle import assert_close, double, gradients, relative_error, restride, stock_loss
from tests.processes import torchrun

LENGTHS = [4, 2, 0]
REDUCTIONS = ["mean", "sum", "none"]


def stock_linear(hidden, weight, target, bias=None, lengths=None, **options):
    return stock_loss(F.linear(hidden, weight, bias), target, lengths, **options)


def with_gradients(loss, inputs):
    return [loss, *gradients([loss], inputs)]


def class_weights(classes, device="cpu"):
    """Strided, and with a class that weighs nothing if there are many."""
    weights = torch.rand(classes, 2, device=device).mul(3).add(0.1)[:, 0]
    weights[9:10] = 0
    return weights


def check(logits, target, device, lengths=None, weighted=False, **options):
    logits = logits.to(device).requires_grad_()
    exact = double(logits)
    if weighted:
        options["class_weight"] = class_weights(logits.shape[-1], device)
    loss = masked_cross_entropy(logits, target.to(device), lengths, **options)
    expected = stock_loss(exact, target, lengths, **options)
    assert_close(with_gradients(loss, [logits]), with_gradients(expected, [exact]))


@pytest.mark.parametrize("classes", [1, 2, 17, 200, 5003])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_values(device, classes, reduction, smoothing, weighted):
    if classes == 1:
        smoothing = 0.0  # the exact answer is zero, which leaves no relative error to speak of
    target = torch.randint(classes, (3, 4))
    target[0, 1] = -100
    options = {"reduction": reduction, "label_smoothing": smoothing}
    check(torch.randn(3, 4, classes) * 3, target, device, LENGTHS, weighted, **options)


@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3), (0,), (2, 0)])
def test_any_leading_shape(device, shape):
    check(torch.randn(*shape, 7), torch.randint(7, shape), device, reduction="none", ignore_index=2)


@pytest.mark.parametrize("kind", ["strided", "transposed", "misaligned"])
def test_strides(device, kind):
    check(restride(torch.randn(6, 37), kind), torch.randint(37, (12,))[::2], device)


def test_large_logits_keep_their_digits(device):
    check(torch.randn(6, 37) + 1e5, torch.randint(37, (6,)), device, label_smoothing=0.2)


def test_mean_is_over_live_tokens(device):
    logits, target = torch.ones(3, 4, 10, device=device), torch.ones(3, 4, device=device).int()
    assert masked_cross_entropy(logits, target, LENGTHS).item() == pytest.approx(math.log(10))
    each = masked_cross_entropy(logits, target, LENGTHS, reduction="none")
    assert_close(each, math.log(10) * torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]))


def test_nothing_live(device):
    check(torch.randn(3, 4, 10), torch.zeros(3, 4).long(), device, [0, 0, 0])
    check(torch.randn(3, 10), torch.full((3,), -100), device)
    check(torch.randn(3, 10), torch.full((3,), -100), device, weighted=True)


def test_masked_positions_may_hold_anything(device):
    logits, target = torch.randn(3, 4, 10), torch.randint(10, (3, 4))
    logits[1, 2], logits[1, 3], logits[2] = math.nan, math.inf, -math.inf
    target[1, 2], target[2] = 10**12, -7
    check(logits, target, device, LENGTHS, label_smoothing=0.1)
    check(logits, target, device, LENGTHS, weighted=True, label_smoothing=0.1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_minus_infinity_for_other_classes(device):
    logits = torch.randn(3, 9000)
    logits[:, :8500] = logits[:, -1] = -math.inf
    check(logits, torch.tensor([8500, 8700, 8998]), device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_live_nan_is_not_hidden(device, value):
    logits = torch.randn(2, 40, device=device)
    logits[0, 33] = value
    each = masked_cross_entropy(logits, torch.ones(2, device=device).long(), reduction="none")
    assert each.isnan().tolist() == [True, False]


def test_logits_survive_and_backward_repeats(device):
    logits = torch.randn(5, 10, device=device, requires_grad=True)
    before = logits.detach().clone()
    loss = masked_cross_entropy(logits, torch.arange(5, device=device), reduction="none")
    first = gradients([loss.mul_(2)], [logits], retain_graph=True)
    assert_close([logits, *gradients([loss], [logits])], [before, *first], 0)


@pytest.mark.parametrize("bad", [10, -1])
@pytest.mark.parametrize("class_weight", [None, torch.ones(10)])
def test_a_live_target_out_of_range_raises(device, bad, class_weight):
    if device == "cuda":
        pytest.skip("a device assert ends the process")
    target = torch.tensor([0, bad])
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)target"):
        masked_cross_entropy(torch.zeros(2, 10), target, class_weight=class_weight)
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)target"):
        linear_cross_entropy(
            torch.zeros(2, 3), torch.zeros(10, 3), target, class_weight=class_weight
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precision_is_summed_in_float32(device, dtype):
    logits, target = torch.randn(4, 3001), torch.arange(4)
    logits[target, target] = 15  # so sure that the probability would round to 1
    logits = logits.to(device, dtype).requires_grad_()
    exact = double(logits)
    loss, grad = with_gradients(masked_cross_entropy(logits, target.to(device)), [logits])
    expected, expected_grad = with_gradients(stock_loss(exact, target), [exact])
    assert (loss.dtype, grad.dtype) == (torch.float32, dtype)
    assert abs(loss.item() - expected.item()) < 1e-5
    assert (
        relative_error(grad[target, target], expected_grad[target, target]) < torch.finfo(dtype).eps
    )


def test_offsets_beyond_two_to_the_31():
    # The pages of torch.empty cost nothing until they are touched.
    logits = torch.empty(2**21 + 1, 1024, dtype=torch.bfloat16)
    target = torch.full((len(logits),), -100)
    logits[-1], target[-1] = torch.randn(1024), 5
    with fastgru.backend("cpu"):
        loss = masked_cross_entropy(logits, target)
    assert_close(loss, stock_loss(logits[-1:].double(), target[-1:]))


def layer(device="cpu", dtype=torch.float32, classes=53):
    shapes = ((3, 4, 9), (classes, 9), (classes,))
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def chunk_triton_logits(monkeypatch, rows):
    monkeypatch.setattr("fastgru.backends.triton.loss._CHUNK_LOGITS", rows * 53)
    monkeypatch.setattr("fastgru.backends.triton.loss._ROWS_PER_FEATURE", 0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("lengths", [None, LENGTHS, [0, 0, 0]])
@pytest.mark.parametrize("bias", [False, True])
def test_linear(device, monkeypatch, reduction, lengths, bias):
    chunk_triton_logits(monkeypatch, 4)
    inputs, target = layer(device)[: 2 + bias], torch.randint(53, (3, 4))
    exact = [double(tensor) for tensor in inputs]
    target[0, 1] = -100
    inputs[0].data[0, 1] = math.nan
    options = {"lengths": lengths, "reduction": reduction, "label_smoothing": 0.1}
    loss = linear_cross_entropy(*inputs[:2], target.to(device), *inputs[2:], **options)
    expected = stock_linear(*exact[:2], target, *exact[2:], **options)
    gradients([loss], inputs, retain_graph=True)
    assert_close(with_gradients(loss * 3, inputs), with_gradients(expected * 3, exact))


def each_loss(hidden, weight, bias, target, **options):
    logits = F.linear(hidden, weight, bias)
    return [
        masked_cross_entropy(logits, target, LENGTHS, **options),
        linear_cross_entropy(hidden, weight, target, bias, LENGTHS, **options),
    ]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_linear_with_class_weights(device, monkeypatch, linear_way, reduction, smoothing):
    chunk_triton_logits(monkeypatch, 4)
    inputs, target, weights = layer(device), torch.randint(53, (12,)), class_weights(53, device)
    hidden, weight, bias = exact = [double(tensor) for tensor in inputs]
    target[1] = -100
    options = {"reduction": reduction, "label_smoothing": smoothing}
    rows = inputs[0].flatten(0, 1)
    loss = linear_cross_entropy(
        rows, inputs[1], target.to(device), inputs[2], class_weight=weights, **options
    )
    logits = F.linear(hidden.flatten(0, 1), weight, bias)
    expected = F.cross_entropy(logits, target, weights.to(logits), **options)
    assert_close(with_gradients(loss, inputs), with_gradients(expected, exact))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_mean_of_targets_that_weigh_nothing_is_zero(device, smoothing):
    inputs, target = layer(device), torch.full((3, 4), 9, device=device)
    options = {"class_weight": class_weights(53, device), "label_smoothing": smoothing}
    for loss in each_loss(*inputs, target, **options):
        assert not any(tensor.any() for tensor in with_gradients(loss, inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_class_weights_of_any_dtype_and_scale_under_autocast(device, dtype, scale):
    inputs, target = layer(device), torch.randint(53, (3, 4))
    exact = [double(tensor) for tensor in inputs]
    options = {"class_weight": (class_weights(53, device) * scale).to(dtype)}
    with torch.autocast(device, torch.float16):
        losses = each_loss(*inputs, target.to(device), **options)
    for loss in losses:
        expected = stock_linear(*exact[:2], target, exact[2], LENGTHS, **options)
        assert_close(with_gradients(loss, inputs), with_gradients(expected, exact), 5e-3)


def test_class_weights_that_require_grad_serve_evaluation():
    logits, target, weights = torch.randn(4, 5), torch.arange(4), torch.rand(5).requires_grad_()
    with torch.no_grad():
        loss = masked_cross_entropy(logits, target, class_weight=weights)
        assert_close(loss, stock_loss(logits.double(), target, class_weight=weights))
    with pytest.raises(RuntimeError, match="not differentiable"):
        masked_cross_entropy(logits, target, class_weight=weights)


def test_vmap_over_class_weights():
    inputs, target, each = layer(), torch.randint(53, (3, 4)), torch.rand(2, 53)
    found = func.vmap(lambda weights: each_loss(*inputs, target, class_weight=weights))(each)
    logits = F.linear(*map(double, inputs))
    expected = [stock_loss(logits, target, LENGTHS, class_weight=weights) for weights in each]
    assert_close(found, [torch.stack(expected)] * 2)


def test_an_undefined_gradient_stays_undefined(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, loss: loss.clone())
        backward = staticmethod(lambda ctx, grad: None)

    inputs = layer(device)
    for loss in each_loss(*inputs, torch.randint(53, (3, 4), device=device)):
        assert torch.autograd.grad(Stop.apply(loss), inputs, allow_unused=True) == (None,) * 3


def test_saved_tensors_may_come_back_strided(device, linear_way):
    inputs, target = layer(device), torch.randint(53, (3, 4), device=device)
    options = {"reduction": "none", "class_weight": torch.rand(53, device=device)}
    expected = gradients(each_loss(*inputs, target, **options), inputs)
    hooks = (lambda tensor: torch.stack([tensor, tensor], -1), lambda pair: pair[..., 0])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        losses = each_loss(*inputs, target, **options)
    assert_close(gradients(losses, inputs), expected)


@pytest.fixture(params=["chunks", "kept"])
def linear_way(request, monkeypatch):
    monkeypatch.setattr(fastgru.dispatch, "keeps_logits", lambda *_: request.param == "kept")


@pytest.mark.parametrize(("reduction", "bias"), [("mean", True), ("none", False)])
def test_linear_on_strided_rows_with_nan(device, linear_way, reduction, bias):
    inputs, target = layer(device)[: 2 + bias], torch.randint(53, (3, 4))
    inputs[0] = restride(inputs[0].detach(), "transposed").requires_grad_()
    exact = [double(tensor) for tensor in inputs]
    inputs[0].data[1, 3] = math.nan
    options = {"lengths": LENGTHS, "reduction": reduction}
    loss = linear_cross_entropy(*inputs[:2], target.to(device), *inputs[2:], **options)
    expected = stock_linear(*exact[:2], target, *exact[2:], **options)
    assert_close(with_gradients(loss, inputs), with_gradients(expected, exact))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_what_is_masked_keeps_its_zeros_under_any_gradient(device, linear_way, reduction, value):
    inputs, target = layer(device), torch.randint(53, (3, 4), device=device)
    for loss in each_loss(*inputs, target, reduction=reduction):
        of_hidden, *of_layer = torch.autograd.grad(loss, inputs, torch.full_like(loss, value))
        assert not of_hidden[1, 2:].any() and not of_hidden[2].any()
        assert not any(grad.isfinite().any() for grad in (of_hidden[0], *of_layer))
    for loss in each_loss(*inputs, torch.full_like(target, -100), reduction=reduction):
        grads = torch.autograd.grad(loss, inputs, torch.full_like(loss, value))
        assert not any(grad.any() for grad in grads)


def test_a_plan_serves_only_calls_like_its_own(device):
    logits, target = torch.randn(3, 4, 6), torch.randint(6, (3, 4))
    for options in ({}, {"ignore_index": 1}, {"label_smoothing": 0.2}, {"reduction": "sum"}) * 2:
        for lengths in (None, LENGTHS):
            with torch.no_grad():
                masked_cross_entropy(logits.to(device), target.to(device), lengths, **options)
            check(logits, target, device, lengths, **options)
            check(logits, target, device, lengths, weighted=True, **options)


def test_new_lengths_find_the_plan_and_the_programs(backend, device, linear_way, monkeypatch):
    def run(batch, steps):
        inputs = [torch.randn(batch, steps, 9, device=device, requires_grad=True), *head]
        exact = [double(tensor) for tensor in inputs]
        target, lengths = torch.randint(53, (batch, steps)), torch.randint(1, steps, (batch,))
        for loss in (
            masked_cross_entropy(F.linear(*inputs), target.to(device), lengths),
            linear_cross_entropy(*inputs[:2], target.to(device), inputs[2], lengths),
        ):
            expected = stock_linear(*exact[:2], target, exact[2], lengths)
            assert_close(with_gradients(loss, inputs), with_gradients(expected, exact))

    head = layer(device)[1:]
    run(3, 4)
    monkeypatch.setattr(fastgru.dispatch, "choose_loss", None)
    if backend == "triton":
        monkeypatch.setattr("fastgru.backends.triton.loss.Program", None)
    run(2, 19)
    with pytest.raises(ValueError, match="shaped like"):
        linear_cross_entropy(
            layer(device)[0], head[0], torch.zeros(4, 3, device=device).long(), head[1], LENGTHS
        )


def test_classes_may_be_spread_over_processes():
    done = torchrun("tests.loss.class_parallel")
    assert done.stdout.count("losses agree") == 2, done.stderr


@pytest.mark.parametrize("trained", range(3))
def test_linear_with_one_trained_input(device, linear_way, trained):
    inputs, target = layer(device), torch.randint(53, (3, 4))
    exact = [double(t.requires_grad_(i == trained)) for i, t in enumerate(inputs)]
    loss = linear_cross_entropy(*inputs[:2], target.to(device), inputs[2])
    expected = stock_linear(*exact[:2], target, exact[2])
    assert_close(
        with_gradients(loss, [inputs[trained]]), with_gradients(expected, [exact[trained]])
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows_a_chunk", [4, 12])
def test_linear_in_low_precision(device, monkeypatch, autocast, rows_a_chunk):
    chunk_triton_logits(monkeypatch, rows_a_chunk)
    inputs, target = layer(device, torch.float16), torch.randint(53, (3, 4))
    if autocast:
        inputs[1] = inputs[1].detach().float().requires_grad_()
    exact = [double(tensor) for tensor in inputs]
    with torch.autocast(device, torch.float16, enabled=autocast):
        loss = linear_cross_entropy(*inputs[:2], target.to(device), inputs[2])
    assert loss.dtype is torch.float32
    expected = stock_linear(*exact[:2], target, exact[2])
    assert_close(with_gradients(loss, inputs), with_gradients(expected, exact), 3e-3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.zeros(4, 3).long()}, ValueError, r"target \[4, 3\]"),
        ({"target": torch.zeros(3, 4)}, TypeError, "integer"),
        ({"target": torch.zeros(3, 4, device="meta").long()}, RuntimeError, "meta"),
        ({"ignore_index": None}, TypeError, "ignore_index"),
        ({"lengths": [5, 0, 0]}, ValueError, "got 5"),
        ({"lengths": [1, 1]}, ValueError, "3 rows"),
        ({"reduction": "average"}, ValueError, "average"),
        ({"label_smoothing": 1.5}, ValueError, "1.5"),
        ({"class_weight": [1.0] * 9}, TypeError, "class_weight must be a tensor"),
        ({"class_weight": torch.ones(9).long()}, TypeError, "class_weight must be floating"),
        ({"class_weight": torch.ones(8)}, ValueError, r"class_weight must be \(9,\)"),
        ({"class_weight": torch.ones(1, 9)}, ValueError, r"class_weight must be \(9,\)"),
        ({"class_weight": torch.ones(9, device="meta")}, RuntimeError, "class_weight is on meta"),
        ({"class_weight": torch.ones(9, requires_grad=True)}, RuntimeError, "not differentiable"),
    ],
)
def test_bad_arguments(changes, error, message):
    options = {"target": torch.zeros(3, 4).long(), **changes}
    with pytest.raises(error, match=message):
        masked_cross_entropy(torch.zeros(3, 4, 9), **options)
    with pytest.raises(error, match=message):
        linear_cross_entropy(torch.zeros(3, 4, 5), torch.zeros(9, 5), **options)


def test_bad_layer():
    hidden, target = torch.zeros(3, 9), torch.zeros(3).long()
    with pytest.raises(ValueError, match="weight must be"):
        linear_cross_entropy(hidden, torch.zeros(9, 5), target)
    with pytest.raises(ValueError, match="bias must be"):
        linear_cross_entropy(hidden, torch.zeros(5, 9), target, torch.zeros(4))
    with pytest.raises(RuntimeError, match="float64"):
        linear_cross_entropy(hidden, torch.zeros(5, 9).double(), target)
    with pytest.raises(ValueError, match="three dimensions"):
        masked_cross_entropy(hidden, target, [1, 1, 1])
