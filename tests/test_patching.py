"""Stock's modules under `patch`."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastgru
from fastgru import patching
from tests.oracle import assert_close, gradients

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2, 2, 24).view(4, 2, 3)


@pytest.fixture
def served(monkeypatch):
    """Patches, and lists the backend of each call."""
    backends = []
    monkeypatch.setattr(patching, "observer", lambda route: backends.append(route.backend))
    fastgru.patch()
    fastgru.patch()
    yield backends
    fastgru.unpatch()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 5, 2, bidirectional=True, batch_first=True)
        self.cell = nn.GRUCell(3, 5, bias=False)

    def forward(self, x):
        packed = pack_padded_sequence(x, torch.tensor([1, 2, 2, 1]), True, enforce_sorted=False)
        (output, h_n), (of_packed, packed_h_n) = self.gru(x), self.gru(packed)
        return output, h_n, of_packed.data, packed_h_n, self.cell(x[0])


def in_a_thread(model):
    results = []
    thread = threading.Thread(target=lambda: results.append(model(X)))
    thread.start()
    thread.join()
    return results[0]


WAYS = {
    "eager": lambda model: model(X),
    "scripted": lambda model: torch.jit.script(model)(X),
    "thread": in_a_thread,
    "inference mode": torch.inference_mode()(lambda model: model(X)),
}


@pytest.mark.parametrize("way", WAYS)
def test_stock_modules_take_the_kernel(served, way):
    model = Everything()
    exact = copy.deepcopy(model).double()
    found = WAYS[way](model)
    assert served == ["cpu"] * 3 and type(model.gru) is nn.GRU
    expected = exact(X.double())
    assert served[3:] == ["torch"] * 3
    assert_close(found, expected)
    if way != "inference mode":
        assert_close(gradients(found, model.parameters()), gradients(expected, exact.parameters()))


def test_unpatch_restores_stock_to_the_bit(served):
    model = Everything()
    with fastgru.backend("torch"):
        expected = model(X)
    assert fastgru.explain(model.gru, X).backend == "cpu"
    fastgru.unpatch()
    fastgru.unpatch()
    served.clear()
    assert_close(model(X), expected, 0)
    assert not served and fastgru.explain(model.gru, X).backend == "torch"


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    return counter.get_total_flops()


def operators(program):
    return [str(node.target) for node in program.graph.nodes]


def onnx_operators(model):
    return [node.op_type for node in torch.onnx.export(model, (X,), verbose=False).model.graph]


def quantised(model):
    result = torch.ao.quantization.quantize_dynamic(model)
    return type(result[0]), result(X)[0].tolist()


def per_sample(model):
    grad = torch.func.grad(lambda x: model(x)[0].square().sum())
    return grad(X).tolist(), torch.func.jvp(model, (X,), (X,))[1][0].tolist()


TOOLS = {
    "flops": flops,
    "export": lambda model: operators(torch.export.export(model, (X,))),
    "decomposed": lambda model: operators(torch.export.export(model, (X,)).run_decompositions()),
    "onnx": onnx_operators,
    "trace": lambda model: [n.kind() for n in torch.jit.trace(model, X).inlined_graph.nodes()],
    "quantize_dynamic": quantised,
    "transforms": per_sample,
    "meta": lambda model: copy.deepcopy(model).to("meta")(X.to("meta"))[0].shape,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_behave_as_without_it(served, tool):
    model = nn.Sequential(nn.GRU(3, 5)).eval()
    found = TOOLS[tool](model)
    fastgru.unpatch()
    assert found == TOOLS[tool](model)


def test_a_compiled_model_gives_stocks_results(served):
    model = nn.Sequential(nn.GRU(3, 5))
    exact = copy.deepcopy(model).double()
    for allowed in (False, True):
        torch._dynamo.reset()
        with torch._dynamo.config.patch(allow_rnn=allowed):
            found = torch.compile(model, backend="aot_eager")(X)
        assert allowed or served == ["cpu"]
        expected = exact(X.double())
        assert_close(gradients(found, model.parameters()), gradients(expected, exact.parameters()))


def test_what_we_refuse_is_left_to_stock(served):
    cell = nn.GRUCell(3, 5)
    cell.bias_ih = None
    assert_close(cell(X[0]), copy.deepcopy(cell).double()(X[0].double()))
    with pytest.raises(RuntimeError, match="inconsistent input_size"):
        cell(X[0, :, :2])
