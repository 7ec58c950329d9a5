"""Both losses under higher-order autograd, `torch.func` and `torch.compile`."""

import pytest
import torch
import torch._dynamo
from torch import func
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fastgru import linear_cross_entropy, masked_cross_entropy
from tests.loss.test_losses import LENGTHS, class_weights, layer, stock_linear
from tests.oracle import assert_close, double, gradients


def both_losses(reduction="mean", weighted=False):
    """Functions of (hidden, weight, bias): our two ways to the loss, and stock's."""
    target, options = torch.randint(53, (3, 4)), {"reduction": reduction}
    if weighted:
        options.update(class_weight=class_weights(53), label_smoothing=0.1)
    lengths = torch.tensor(LENGTHS)
    return (
        lambda h, w, b: masked_cross_entropy(F.linear(h, w, b), target, lengths, **options),
        lambda h, w, b: linear_cross_entropy(h, w, target, b, lengths, **options),
        lambda h, w, b: stock_linear(h, w, target, b, lengths, **options),
    )


def second_derivative(loss, *inputs):
    first = gradients([loss(*inputs).sin()], inputs, create_graph=True)
    return gradients([grad.square() for grad in first], inputs)


def checkpointed(loss, *inputs, reentrant):
    checkpoint(loss, *inputs, use_reentrant=reentrant).sum().backward()
    return [tensor.grad for tensor in inputs]


def anomaly_checked(loss, *inputs):
    with torch.autograd.set_detect_anomaly(True):
        return gradients([loss(*inputs)], inputs)


SCENARIOS = {
    "double backward": second_derivative,
    "jvp": lambda loss, *inputs: func.jvp(loss, inputs, inputs),
    "jacrev": lambda loss, *inputs: func.jacrev(loss, (0, 1, 2))(*inputs),
    "batched backward": lambda loss, *inputs: torch.autograd.functional.jacobian(
        loss, inputs, vectorize=True
    ),
    "checkpoint": lambda *arguments: checkpointed(*arguments, reentrant=False),
    "reentrant checkpoint": lambda *arguments: checkpointed(*arguments, reentrant=True),
    "anomaly mode": anomaly_checked,
    "inference mode": torch.inference_mode()(lambda loss, *inputs: loss(*inputs)),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("which", [0, 1], ids=["masked", "linear"])
@pytest.mark.parametrize("weighted", [False, True])
def test_autograd(which, reduction, scenario, weighted):
    losses, inputs, run = both_losses(reduction, weighted), layer(), SCENARIOS[scenario]
    assert_close(run(losses[which], *inputs), run(losses[2], *map(double, inputs)))


@pytest.mark.parametrize("which", [0, 1], ids=["masked", "linear"])
def test_per_sample_gradients(which):
    losses, (_, weight, bias) = both_losses(weighted=True), layer()
    samples = torch.randn(2, 3, 4, 9)
    found = func.vmap(func.grad(losses[which], 1), (0, None, None))(samples, weight, bias)
    each = [func.grad(losses[2], 1)(*map(double, (hidden, weight, bias))) for hidden in samples]
    assert_close(found, torch.stack(each))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("reduction", "compiler", "weighted"),
    [("mean", "inductor", True), ("none", "aot_eager", False)],
)
def test_one_compiled_graph_for_any_number_of_steps(reduction, compiler, weighted):
    options = {"reduction": reduction, "class_weight": class_weights(53) if weighted else None}

    def losses(hidden, weight, bias, target, lengths):
        logits = F.linear(hidden, weight, bias)
        return (
            masked_cross_entropy(logits, target, lengths, **options),
            linear_cross_entropy(hidden, weight, target, bias, lengths, **options),
        )

    torch._dynamo.reset()
    compiled = torch.compile(losses, backend=compiler, fullgraph=True, dynamic=True)
    for steps in (4, 7):
        inputs = [torch.randn(3, steps, 9, requires_grad=True), *layer()[1:]]
        rest = (torch.randint(53, (3, steps)), torch.tensor(LENGTHS))
        with torch._dynamo.config.patch(error_on_recompile=True):
            found, expected = compiled(*inputs, *rest), losses(*inputs, *rest)
        assert_close([*found, *gradients(found, inputs)], [*expected, *gradients(expected, inputs)])


def test_opcheck():
    hidden, weight, bias = layer(classes=9)
    rows = hidden.detach().flatten(0, 1).requires_grad_()
    operators = torch.ops.fastgru
    target, lengths = torch.randint(9, (3, 4)), torch.tensor(LENGTHS)
    for reduction, class_weight in (("mean", torch.rand(9)), ("none", None)):
        rest = ("cpu", target, lengths, class_weight, -100, 0.1, reduction)
        torch.library.opcheck(operators.loss, (rows, *rest))
        loss, stats = operators.loss(rows.detach(), *rest)
        torch.library.opcheck(operators.loss_backward, (rows.detach(), stats, loss, *rest))
        needs = [reduction == "mean"] * 3
        torch.library.opcheck(operators.linear_loss, (rows, weight, bias, None, needs, *rest))


@pytest.mark.parametrize("edited", ["logits", "target", "class_weight"])
def test_a_compiled_backward_refuses_a_tensor_that_shrank(edited):
    given = {"logits": torch.randn(6, 9), "target": torch.arange(6), "class_weight": torch.rand(9)}
    logits, target, class_weight = given.values()
    rest = ("cpu", target, None, class_weight, -100, 0.1, "mean")
    loss, _ = torch.ops.fastgru.loss(logits.requires_grad_(), *rest)
    given[edited].data = given[edited].data[:2]
    with pytest.raises(RuntimeError, match="since the forward pass"):
        loss.backward()
