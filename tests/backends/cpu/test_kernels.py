"""Each regime of the C++ kernels, on each instruction set and with several threads."""

import pytest
import torch

import fastgru
from fastgru.backends import cpu
from fastgru.backends.interface import Layout
from tests.oracle import (
    Case,
    assert_close,
    check_gru,
    double,
    gradients,
    pair,
    restride,
    stock_loss,
)

REGIMES = {
    "one step, weights in place": Case(1, 1, 261, 250),
    "a few rows in place": Case(1, 7, 300, 203),
    "one step, packed once": Case(1, 41, 130, 330, state=False),
    "large weights in place": Case(40, 2, 9, 345),
    "thin": Case(70, 33, 5, 7),
    "thin and alone": Case(600, 1, 1, 3, bias=False),
    "many slices": Case(3, 331, 9, 33),
    "directions apart": Case(40, 1, 50, 70, bidirectional=True),
    "units apart": Case(9, 2, 31, 301, layers=2),
    "units and directions apart": Case(5, 3, 17, 290, bidirectional=True, lengths=[2, 5, 0]),
    "input repacked for each chunk": Case(30, 20, 500, 250),
    "ragged": Case(9, 70, 12, 40, bidirectional=True, lengths=[9] * 3 + [1] * 60 + [0] * 7),
    "packed": Case(6, 12, 20, 270, lengths=[6, 1, 3] * 4, packed=True, reset=True),
    "strided": Case(4, 9, 45, 70, strides="strided", batch_first=True),
    "bfloat16": Case(4, 9, 45, 70, dtype=torch.bfloat16),
    "float16 in place": Case(2, 1, 45, 70, dtype=torch.float16),
}


@pytest.mark.parametrize("regime", REGIMES)
def test_scan(instruction_set, threads, regime):
    check_gru(REGIMES[regime], "cpu")


@pytest.mark.parametrize("regime", ["ragged", "units apart", "thin"])
def test_results_repeat_to_the_bit(threads, regime):
    case = REGIMES[regime]
    module = fastgru.GRU(case.input, case.hidden, bidirectional=True)
    x = torch.randn(case.steps, case.batch, case.input, requires_grad=True)

    def run():
        outputs = module(x, lengths=case.lengths)
        return [*outputs, *gradients(outputs, [x, *module.parameters()])]

    first = run()
    for _ in range(10):
        assert_close(run(), first, 0)


def test_recycled_memory_is_never_shared_by_two_graphs():
    ours, stock = pair(4, 64)
    inputs = torch.randn(3, 30, 250, 4)
    for _ in range(2):
        finals = [ours(x)[1] for x in inputs]
        assert not finals[0].grad_fn.saved_tensors[0].untyped_storage().resizable()
        found = gradients(finals, ours.parameters())
    assert_close(found, gradients([stock(x.double())[1] for x in inputs], stock.parameters()))


LAYERS = {  # rows, features, classes
    "fewer rows than threads": (2, 1, 2),
    "one row": (1, 300, 900),
    "deep": (9, 5000, 21),
    "blocks": (203, 517, 431),
    "shared chunks": (1100, 13, 5501),
    "own chunks": (5003, 19, 3),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("strides", "masked", "frozen"),
    [("dense", False, False), ("transposed", True, False), ("strided", True, True)],
)
def test_linear_loss(instruction_set, threads, layer, strides, masked, frozen):
    rows, features, classes = LAYERS[layer]
    values = torch.randn(rows, features), torch.randn(classes, features) / features**0.5
    hidden, weight = (restride(tensor, strides) for tensor in values)
    bias, target = torch.randn(classes), torch.randint(classes, (rows,))
    if masked:
        target[1::5] = -100
    inputs = [hidden.requires_grad_(), weight.requires_grad_(not frozen), bias.requires_grad_()]
    exact = [double(tensor) for tensor in inputs]
    loss = fastgru.linear_cross_entropy(hidden, weight, target, bias, reduction="none")
    expected = stock_loss(torch.nn.functional.linear(*exact), target, reduction="none")
    found = gradients([loss], [tensor for tensor in inputs if tensor.requires_grad])
    wanted = gradients([expected], [tensor for tensor in exact if tensor.requires_grad])
    assert_close([loss, *found], [expected, *wanted])


@pytest.mark.parametrize("classes", [3, 67, 4099])
@pytest.mark.parametrize("weighted", [False, True])
def test_loss(instruction_set, threads, classes, weighted):
    logits = (torch.randn(9, 7, classes) * 5).requires_grad_()
    target, lengths, exact = torch.randint(classes, (9, 7)), torch.randint(8, (9,)), double(logits)
    options = {"label_smoothing": 0.1, "class_weight": torch.rand(classes) if weighted else None}
    loss = fastgru.masked_cross_entropy(logits, target, lengths, **options)
    expected = stock_loss(exact, target, lengths, **options)
    assert_close([loss, *gradients([loss], [logits])], [expected, *gradients([expected], [exact])])


def test_the_processor_has_the_instruction_sets_that_pytorch_finds():
    has = torch.cpu.get_capabilities().get
    needs = {
        "avx512": ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"),
        "avx2": ("avx2", "fma3", "f16c"),
    }
    expected = [name for name, features in needs.items() if all(map(has, features))]
    assert cpu.extension.instruction_sets()[:-1] == expected


def through_candidate(values, dtype=torch.float32):
    """tanh of each value, from a cell whose update gate is shut."""
    cell = fastgru.GRUCell(1, 1).requires_grad_(False)
    for weight in cell.parameters():
        weight.zero_()
    cell.weight_ih[2], cell.bias_ih[1] = 1, -1000
    return cell.to(dtype)(values.unsqueeze(1)).squeeze(1)


def test_tanh_is_accurate_at_every_scale(instruction_set):
    values = torch.logspace(-30, 2, 20_000)
    values = torch.cat([values, -values])
    assert (through_candidate(values) / values.double().tanh() - 1).abs().max() < 4e-7
    saturated = values[values.abs() > 2]
    assert (through_candidate(saturated) - saturated.double().tanh()).abs().max() < 4e-8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_conversions_match_pytorch(instruction_set, dtype):
    def hand_on(values, result_dtype):
        """A row that takes no step hands its state on, in the dtype of h_n."""
        state, lengths = values.view(1, -1, 1), torch.zeros(len(values)).long()
        x, h_n = torch.zeros_like(state), torch.zeros_like(state, dtype=result_dtype)
        weights = [state.new_zeros(3, 1)] * 2
        gru = cpu.extension.Gru(layers=1, directions=1, hidden=1)
        layout = Layout(lengths=lengths)
        cpu.extension.stack_forward(gru, x, state, weights, layout, None, None, x, h_n, 1)
        torch.testing.assert_close(h_n, state.to(result_dtype), rtol=0, atol=0, equal_nan=True)

    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    hand_on(every, torch.float32)
    exact = every.float()
    hand_on(torch.cat([exact, exact[:-1] / 2 + exact[1:] / 2, torch.randn(9999) * 1e5]), dtype)
