"""What reaches the driver: each launch's arguments, shape, card and stream."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from cuda.bindings import driver

import fastgru
from fastgru.tuning.workloads import running
from tests import card

STEPS, BATCH, FEATURES, HIDDEN = 3, 9, 64, 32
EACH_BACKEND = pytest.mark.parametrize("kernel", ["rowwise", "grid"])


def new(*shape, device=card.H100):
    return torch.empty(shape, dtype=torch.float16, device=device, requires_grad=True)


def stack(device=card.H100):
    layers = numpy.int64(2)  # a launcher takes only Python's integers
    gru = fastgru.GRU(FEATURES, HIDDEN, layers, bidirectional=True, dtype=torch.float16)
    return gru.to(device), new(STEPS, BATCH, FEATURES, device=device)


@contextlib.contextmanager
def launches_of(kernel):
    with running(kernel, "float16"), card.listening() as launches:
        yield launches


def forward(kernel, gru, x):
    with launches_of(kernel) as launches:
        gru(x)
    return launches


def addresses(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("kernel", "forwards", "backward", "grid"),
    [
        ("rowwise", ["fastgru_rowwise_forward"], "fastgru_rowwise_backward", [9, 2, 1]),
        ("cluster", ["project", "fastgru_cluster_forward"], "fastgru_cluster_backward", [2, 2, 1]),
        ("grid", ["project", "stepped_forward"], "stepped_backward", [1, 2, 2]),
    ],
)
def test_two_layers_reach_the_driver_whole(kernel, forwards, backward, grid):
    gru, x = stack()
    h0, grad_output = new(4, BATCH, HIDDEN), new(STEPS, BATCH, 2 * HIDDEN)
    leaves = {"x": x, "h0": h0, **dict(gru.named_parameters())}
    with launches_of(kernel) as launches:
        output, h_n = gru(x, h0)
        grads = torch.autograd.grad(output, list(leaves.values()), grad_output)
    named = {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    at = addresses(**leaves, **named, output=output, h_n=h_n, grad_output=grad_output)

    gradients = [backward, "weight_gradients", "input_gradient"]
    assert [launch.name for launch in launches] == forwards * 2 + gradients * 2
    recurrences = [launch for launch in launches if launch.name in (forwards[-1], backward)]
    for launch, layer in zip(recurrences, (0, 1, 1, 0), strict=True):
        given = launch.arguments
        assert (launch.grid, launch.cooperative) == (grid, kernel == "grid")
        assert (given["steps"], given["batch"], given["offsets"]) == (STEPS, BATCH, 0)
        for name, parameter in {"w_hh": "weight_hh", "b_hh": "bias_hh"}.items():
            if name in given:
                assert given[name] == at[f"{parameter}_l{layer}"]
                assert given[f"{name}_reverse"] == at[f"{parameter}_l{layer}_reverse"]

    low, high, high_back, low_back = (launch.arguments for launch in recurrences)
    projections = launches[0].arguments, launches[len(forwards)].arguments
    assert [given["x"] for given in projections] == [at["x"], low["output"]]
    assert [given["w_ih"] for given in projections] == [at["weight_ih_l0"], at["weight_ih_l1"]]
    assert (high["output"], high_back["grad_output"]) == (at["output"], at["grad_output"])
    state_bytes = h0[:2].nbytes
    for name, pair in {"h0": (low, high), "h_n": (low, high)}.items():
        assert [given[name] for given in pair] == [at[name], at[name] + state_bytes]
    assert low_back["grad_h0"] == at["grad_h0"] == high_back["grad_h0"] - state_bytes
    assert high["gates"] - low["gates"] == STEPS * 5 * state_bytes
    assert high_back["grad_h_n"] == low_back["grad_h_n"] == 0

    high_weights, high_input, _, low_weights, low_input = (each.arguments for each in launches[-5:])
    assert high_weights["gates"] == high["gates"]
    assert high_weights["grad_w_hh_reverse"] == at["grad_weight_hh_l1_reverse"]
    assert low_weights["grad_b_ih"] == at["grad_bias_ih_l0"]
    assert (high_input["grad_x"], low_input["grad_x"]) == (low_back["grad_output"], at["grad_x"])
    if kernel == "grid":
        assert len({low["counters"], high["counters"]} - {0}) == 2
        assert [(given["first"], given["last"]) for given in (low, low_back)] == [(0, 3), (0, 4)]


def test_the_stepped_kernel_takes_a_launch_a_step():
    every = [launch.arguments for launch in forward("stepped", *stack())]
    steps = [(given["first"], given["last"]) for given in every if "last" in given]
    assert steps == [(0, 1), (1, 2), (2, 3)] * 2


def misalign(weight):
    weight.data = new(weight.numel() + 1).data[1:].view_as(weight)
    assert weight.data_ptr() % 16 == 2


@pytest.mark.parametrize("kernel", ["cluster", "grid"])
def test_a_kernel_gets_a_copy_of_a_misaligned_weight(kernel):
    gru, x = stack()
    usual = [launch.binary for launch in forward(kernel, gru, x)]
    misalign(gru.weight_hh_l0)
    launches = forward(kernel, gru, x)
    assert launches[1].arguments["w_hh"] % 16 == 0
    assert [launch.binary for launch in launches] == usual


def test_the_losses_reach_the_driver():
    logits, target = new(2, 3, 40), torch.zeros(2, 3, dtype=torch.int64, device=card.H100)
    with launches_of("stepped") as launches:
        loss = fastgru.masked_cross_entropy(logits, target, ignore_index=-7, label_smoothing=0.25)
        (grad,) = torch.autograd.grad(loss, logits)
    assert [launch.name for launch in launches] == ["row_losses", "reduce_losses", "row_gradients"]
    rows, mean, gradients = (launch.arguments for launch in launches)
    expected = {"count": 6, "classes": 40, "smoothing": 0.25, "ignore_index": -7}
    assert rows.items() >= (expected | addresses(logits=logits, targets=target)).items()
    assert mean["result"] == loss.data_ptr()
    assert (gradients["stats"], gradients["out"]) == (rows["stats"], grad.data_ptr())


@EACH_BACKEND
@pytest.mark.parametrize("device", [card.H100, card.SECOND_H100])
def test_both_passes_run_on_the_tensors_card_and_its_current_stream(kernel, device):
    gru, x = stack(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.cuda.device(card.H100), launches_of(kernel) as launches:
        gru(x)[0].sum().backward()
    assert {(each.card, each.stream) for each in launches} == {(x.device.index, stream.cuda_stream)}


@EACH_BACKEND
def test_a_new_thread_has_no_context_and_needs_none(kernel):
    gru, x = stack()
    expected = [launch.name for launch in forward(kernel, gru, x)]
    with ThreadPoolExecutor(1) as pool:
        assert [each.name for each in pool.submit(forward, kernel, gru, x).result()] == expected


@contextlib.contextmanager
def under_another_cards_context():
    _, context = driver.cuDevicePrimaryCtxRetain(1)
    driver.cuCtxPushCurrent(context)
    yield
    assert int(driver.cuCtxPopCurrent()[1]) == int(context)


@EACH_BACKEND
def test_the_callers_context_is_current_again_after_a_call(kernel):
    gru, x = stack()
    with under_another_cards_context():
        assert {launch.card for launch in forward(kernel, gru, x)} == {0}


def layer(hidden, device=card.H100):
    gru = fastgru.GRU(8, hidden, bidirectional=True, dtype=torch.float16, device=device)
    return gru, new(STEPS, 24, 8, device=device)


def test_a_cluster_and_a_cooperative_launch_have_their_shape():
    cluster = forward("cluster", *layer(256))[-1]
    assert (cluster.grid, cluster.block, cluster.cooperative) == ([24, 2, 1], [128, 1, 1], False)
    persistent = forward("persistent", *layer(2048))[-1]
    assert persistent.cooperative and persistent.shared_bytes > 0


def test_the_drivers_refusal_becomes_a_reason_and_leaves_the_context():
    gru, x = layer(240)  # a size that no other test has loaded
    refused = pytest.raises(RuntimeError, match="no room for a cluster of 8")
    with under_another_cards_context(), card.failing("cuOccupancyMaxActiveClusters"), refused:
        forward("cluster", gru, x)


@pytest.mark.parametrize(("device", "in_triton"), [(card.RTX_4090, True), (card.T4, False)])
def test_the_products_are_cublas_where_triton_cannot_run(device, in_triton):
    gru, x = stack(device)
    with running("rowwise", "float16"), card.listening("driver", "cublas") as launches:
        gru(x)[0].sum().backward()
    products = {each.name for each in launches if not each.name.startswith("fastgru_rowwise")}
    assert products == ({"weight_gradients", "input_gradient"} if in_triton else {"cublasGemmEx"})
