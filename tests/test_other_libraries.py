"""The manual's one-call models beside their libraries' loops, and libraries under `patch`."""

import copy
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from tests.oracle import assert_close, gradients
from tests.test_docs import ROOT, code_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def manual():
    names = {}
    exec(code_of(ROOT / "docs/loops.md"), names)
    return types.SimpleNamespace(**names)


@pytest.fixture
def import_alone(monkeypatch):
    """Import one file of a library without its packages, which load whole frameworks."""

    def load(name):
        top, *inner, _ = name.split(".")
        if (spec := importlib.util.find_spec(top)) is None:
            pytest.skip(f"{top} is not installed")
        for depth in range(len(inner) + 1):
            package = types.ModuleType(".".join([top, *inner[:depth]]))
            package.__path__ = [str(Path(spec.origin).parent.joinpath(*inner[:depth]))]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return importlib.import_module(name)

    return load


def assert_same_with_gradients(found, expected, leaves):
    assert_close([found, *gradients([found], leaves)], [expected, *gradients([expected], leaves)])


def test_gru_d_of_pypots(manual, import_alone):
    model = import_alone("pypots.nn.modules.grud.backbone").BackboneGRUD(7, 3, 5)
    model.rnn_cell.weight_ih.data[10:, 3:8] = 0  # the product that bypasses the reset gate
    x, last_seen, deltas = torch.rand(3, 4, 7, 3) * 3
    arguments = (x.requires_grad_(), (torch.rand(4, 7, 3) < 0.6).float(), deltas, 0.5, last_seen)
    leaves = [x, *(weight for weight in model.parameters() if weight.shape != (15, 11))]
    found, expected = manual.gru_d(model, *arguments), model(*arguments)[1]
    assert_same_with_gradients(found, expected, leaves)


def test_augru_of_deepctr(manual, import_alone):
    loop = import_alone("deepctr_torch.layers.sequence").DynamicGRU(3, 5, gru_type="AUGRU")
    for weight in loop.parameters():
        nn.init.normal_(weight)
    leaves = [torch.randn(6, 3, 3, requires_grad=True), torch.rand(6, 3, requires_grad=True)]
    found, expected = (
        function(*(pack_padded_sequence(t, [4, 6, 1], enforce_sorted=False) for t in leaves)).data
        for function in (lambda *packed: manual.augru(loop.rnn, *packed), loop)
    )
    assert_same_with_gradients(found, expected, [*leaves, *loop.parameters()])


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    return pytest.importorskip("keras")


@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "relu"}, {"use_bias": False}, {"dropout": 0.5, "recurrent_dropout": 0.5}],
)
def test_keras(manual, keras, reset_after, options):
    layer = keras.layers.GRU(5, reset_after=reset_after, return_sequences=True, **options)
    x = torch.randn(2, 6, 3, requires_grad=True)
    layer.build(x.shape)
    layer.set_weights([torch.randn(weight.shape).numpy() / 2 for weight in layer.get_weights()])
    assert_same_with_gradients(manual.from_keras(layer)(x)[0], layer(x), [x])


def test_what_keras_has_and_we_lack_is_refused(manual, keras):
    layers = {
        "go_backwards": keras.layers.GRU(5, go_backwards=True),
        "stateful": keras.layers.GRU(5, stateful=True),
        "hard_sigmoid": keras.layers.GRU(5, recurrent_activation="hard_sigmoid"),
        "elu": keras.layers.GRU(5, "elu"),
        "Bidirectional": keras.layers.Bidirectional(keras.layers.GRU(5)),
    }
    for reason, layer in layers.items():
        layer.build((2, 6, 3))
        with pytest.raises(ValueError, match=reason):
            manual.from_keras(layer)


@pytest.mark.parametrize("linear_before_reset", [0, 1])
@pytest.mark.parametrize(
    ("directions", "names", "attributes"),
    [
        (1, "xwr", {}),
        (1, "xwrb", {"activations": ["Sigmoid", "Relu"]}),
        (2, "xwrb", {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh"] * 2}),
        (2, "xwr", {"direction": "bidirectional", "activations": ["Sigmoid", "Relu"] * 2}),
    ],
)
def test_onnx_runtime(manual, linear_before_reset, directions, names, attributes):
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx").helper
    shapes = {"x": (6, 4, 3), "w": (directions, 15, 3), "r": (directions, 15, 5)}
    feed = {name: torch.randn(shapes.get(name, (directions, 30))).numpy() / 2 for name in names}
    node = helper.make_node(
        "GRU", [*feed], ["y"], hidden_size=5, linear_before_reset=linear_before_reset, **attributes
    )
    *inputs, output = (helper.make_tensor_value_info(name, 1, None) for name in (*feed, "y"))
    graph, opsets = (
        helper.make_graph([node], "gru", inputs, [output]),
        [helper.make_opsetid("", 17)],
    )
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    (expected,) = map(torch.from_numpy, runtime.InferenceSession(model).run(None, feed))
    x = torch.from_numpy(feed.pop("x"))
    assert_close(manual.from_onnx(node, **feed)(x)[0], expected.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("name", "value"),
    [("direction", "reverse"), ("clip", 1.0), ("layout", 1), ("activations", ["Tanh", "Tanh"])],
)
def test_what_onnx_has_and_we_lack_is_refused(manual, name, value):
    node = pytest.importorskip("onnx").helper.make_node("GRU", [*"xwr"], ["y"], **{name: value})
    with pytest.raises(ValueError, match=name):
        manual.from_onnx(node, torch.ones(1, 15, 3), torch.ones(1, 15, 5))


X = torch.linspace(-2, 2, 24).view(4, 2, 3)


def counted_by_thop(model):
    return list(map(torch.tensor, pytest.importorskip("thop").profile(model, (X,), verbose=False)))


def made_private_by_opacus(model):
    opacus = pytest.importorskip("opacus")
    fixed = opacus.validators.ModuleValidator.fix(model)
    assert isinstance(fixed[0], opacus.layers.DPGRU)
    opacus.GradSampleModule(fixed)(X)[0].sum().backward()
    return [weight.grad_sample for weight in fixed.parameters()]


def offloaded_by_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert model[0].weight_hh_l0.is_meta
    return model(X)


@pytest.mark.parametrize("tool", [counted_by_thop, made_private_by_opacus, offloaded_by_accelerate])
def test_a_library_behaves_under_patch_as_without_it(tool):
    model = nn.Sequential(nn.GRU(3, 5, batch_first=True))
    expected = tool(copy.deepcopy(model))
    fastgru.patch()
    try:
        assert_close(tool(model), expected)
    finally:
        fastgru.unpatch()


def test_accelerates_hooks_survive_convert_and_revert():
    model = nn.Sequential(nn.GRU(3, 5))
    expected = offloaded_by_accelerate(model)
    with fastgru.backend("cpu"), fastgru.dispatch.recording() as routes:
        assert_close(fastgru.convert(model)(X), expected)
        assert_close(fastgru.revert(model)(X), expected, 0)
    assert [route.backend for route in routes] == ["cpu"]
