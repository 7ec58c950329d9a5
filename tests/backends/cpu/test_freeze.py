"""`fastgru.freeze` as its users meet it."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from fastgru.backends import cpu
from tests.oracle import assert_close, relative_error

TOLERANCES = {None: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.int8: 2e-2}
DTYPES = list(TOLERANCES)
X = torch.randn(5, 3, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = self.same = nn.GRU(64, 72, 2, dropout=0.5, bidirectional=True)
        self.cells = nn.ModuleList([fastgru.GRUCell(144, 80, bias=False, activation="relu")])
        self.out = nn.Linear(80, 7)

    def forward(self, x):
        self.gru.flatten_parameters()
        return self.out(self.cells[0](self.gru(x)[0][-1]))


class LastStep(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][-1]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES.items())
def test_a_model_keeps_its_function_and_the_original_its_weights(dtype, tolerance):
    model = Model()
    frozen = fastgru.freeze(model, dtype)
    assert type(model.gru) is nn.GRU and model.gru.training
    assert frozen.gru is frozen.same and isinstance(frozen.gru, nn.GRU)
    assert [name for name, _ in frozen.named_parameters()] == ["out.weight", "out.bias"]
    expected, found = model.eval()(X), frozen.float().cpu().train()(X)
    assert found.dtype is torch.float32
    assert_close(found, expected, tolerance)
    assert fastgru.explain(frozen.gru, X).backend == "cpu"
    model.gru.weight_hh_l0.zero_()
    assert fastgru.revert(fastgru.convert(frozen))(X).equal(found)


def test_every_form_of_input():
    stock = nn.GRU(64, 70, 2, batch_first=True, bidirectional=True)
    frozen, h0 = fastgru.freeze(stock), torch.randn(4, 5, 70)
    packed = pack_padded_sequence(X, [1, 3, 2, 3, 1], batch_first=True, enforce_sorted=False)
    for given in ((X,), (X, h0), (X[0], h0[:, 0]), (X[:0],), (X.transpose(0, 1),), (packed, h0)):
        (output, h_n), (expected, last) = frozen(*given), stock(*given)
        assert_close([output.data, h_n], [expected.data, last])
    frozen.batch_first = stock.batch_first = False
    assert_close(frozen(X), stock(X))


def test_int8_is_small_and_more_accurate_than_quantize_dynamic():
    def size(module):
        torch.save(module, saved := io.BytesIO())
        return saved.tell()

    stock, x = nn.GRU(128, 256, 2), torch.randn(30, 8, 128)
    frozen = fastgru.freeze(stock, torch.int8)
    assert size(frozen) <= 0.3 * size(stock)
    assert sum(t.nbytes for t in frozen.strips) <= 0.3 * sum(t.nbytes for t in stock.parameters())
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.ao.quantization.quantize_dynamic(nn.Sequential(stock), {nn.GRU})
    exact = stock(x)[0]
    assert relative_error(frozen(x)[0], exact) <= 0.7 * relative_error(theirs(x)[0], exact)


def test_a_product_that_would_gain_or_fit_nothing_stays_float32():
    def dtypes(module, dtype):
        state = fastgru.freeze(module, dtype).state_dict()
        return state["frozen_weight_ih"].dtype, state["frozen_weight_hh"].dtype

    assert dtypes(nn.GRUCell(1, 12), torch.int8) == (torch.float32, torch.float32)
    assert dtypes(nn.GRUCell(20, 200), torch.int8) == (torch.float32, torch.int8)
    large = nn.GRUCell(64, 64)
    large.weight_hh[0, 0] = 1e5
    assert dtypes(large, torch.float16) == (torch.float16, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_is_stored_loads_on_another_processor(instruction_set, dtype):
    frozen = fastgru.freeze(Model(), dtype)
    expected, pickled, saved = frozen(X), pickle.dumps(frozen), io.BytesIO()
    assert copy.deepcopy(frozen)(X).equal(expected)
    torch.save(frozen.state_dict(), saved)
    cpu.extension.use_instruction_set(cpu.extension.instruction_sets()[0])
    other = fastgru.freeze(Model(), torch.int8)
    other.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for loaded in (other, pickle.loads(pickled)):
        assert_close(loaded(X), expected, 1e-4)
        torch.testing.assert_close(loaded.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_what_an_earlier_release_stored_gives_the_same_results():
    """A GRU, a cell and a subclass in each dtype, as modules and as a `state_dict`."""
    stored = torch.load(Path(__file__).parent / "frozen_by_6177e3f.pt", weights_only=False)
    x, (converted, output) = stored["x"], stored["converted"]
    assert isinstance(converted, fastgru.GRU)
    assert_close(converted(x), output)
    for pickled, state, results in stored["frozen"]:
        cell = fastgru.GRUCell(3, 5, activation="relu")
        fresh = nn.ModuleList([nn.GRU(3, 5, bidirectional=True), cell, LastStep(3, 5, bias=False)])
        loaded = fastgru.freeze(fresh)
        loaded.load_state_dict(state)
        for model in (pickled, loaded):
            torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
            assert repr(model) == repr(loaded)
            for module, expected in zip(model, results, strict=True):
                assert_close(module(x), expected)


def test_format_1_means_what_it_did():
    weight = torch.arange(-6, 6, dtype=torch.int8).view(6, 2) * 20
    scale, bias = torch.linspace(0.001, 0.006, 6), torch.linspace(-1, 1, 6)
    rest = {"bias_ih_l0": bias, "weight_hh_l0": (weight / 128).half(), "bias_hh_l0": -bias / 2}
    stored = {"format": torch.tensor(1), "weight_ih_l0": weight, "scale_ih_l0": scale, **rest}
    stock, frozen = nn.GRU(2, 2), fastgru.freeze(nn.GRU(2, 2))
    frozen.load_state_dict({f"frozen_{key}": value for key, value in stored.items()})
    stock.load_state_dict({"weight_ih_l0": weight * scale[:, None], **rest})
    x = torch.tensor([[1.27, -0.5], [0.2, 2.54]])  # whole bytes
    assert_close(frozen(x), stock(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frozen_format": torch.tensor(2)}, "format 2"),
        ({"frozen_format": None}, "frozen_format is missing"),
        (nn.GRU(64, 64).state_dict(), "not frozen"),
        ({"frozen_scale_hh_l0": None}, "frozen_scale_hh_l0 is missing"),
        ({"frozen_bias_hh_l0": torch.zeros(5)}, "bias_hh_l0 must have the shape"),
        ({"frozen_weight_hh_l0": torch.zeros(192, 64)}, "must be torch.int8"),
        ({"frozen_weight_hh_l0": torch.full((192, 64), -128, dtype=torch.int8)}, "damaged"),
        *(
            ({"frozen_scale_hh_l0": torch.ones(192).index_fill(0, torch.tensor(7), bad)}, "damaged")
            for bad in (torch.nan, torch.inf, -1e-3)
        ),
        (
            {"frozen_weight_ih_l0": torch.full((192, 64), torch.nan).half()},
            "damaged",
        ),
    ],
)
def test_a_wrong_state_dict_is_refused_whole(change, message):
    frozen, other = (fastgru.freeze(nn.GRU(64, 64), torch.int8) for _ in range(2))
    before = frozen(X)[0]
    with pytest.raises(RuntimeError, match=message):
        frozen.load_state_dict(other.state_dict() | change, strict=False)
    assert frozen(X)[0].equal(before)


def test_absent_keys_are_reported():
    frozen = fastgru.freeze(nn.GRUCell(3, 4))
    assert frozen.load_state_dict({}, strict=False).missing_keys == list(frozen.state_dict())
    live = nn.GRUCell(3, 4)
    assert live.load_state_dict(frozen.state_dict(), False).missing_keys == list(live.state_dict())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_without_the_extension(monkeypatch, dtype):
    model = Model()
    expected = fastgru.freeze(model, dtype)(X)
    monkeypatch.setattr(cpu, "extension", None)
    monkeypatch.setattr(cpu, "problem", "it was not built")
    frozen = fastgru.freeze(model, dtype)
    assert fastgru.explain(frozen.gru, X).reason == "it was not built"
    assert_close(frozen(X), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "reweigh",
    [
        lambda gru, name: prune.l1_unstructured(gru, name, 0.5),
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_computed_weights_are_frozen_as_they_are_now(reweigh):
    with torch.enable_grad():
        gru = reweigh(nn.GRU(64, 70), "weight_hh_l0").eval()
        gru(X)
    for parameter in gru.parameters():
        parameter.mul_(1.5)
    frozen = pickle.loads(pickle.dumps(fastgru.freeze(gru)))
    frozen.load_state_dict(frozen.state_dict())
    assert_close(frozen(X), gru(X))
    assert not [*frozen.parameters(), *frozen.buffers()]


@pytest.mark.parametrize("prepare", [lambda module: module, fastgru.convert])
def test_a_subclass_and_its_hooks_stay(prepare):
    module = prepare(LastStep(64, 70))
    assert_close(pickle.loads(pickle.dumps(fastgru.freeze(module)))(X), module(X))
    module.register_forward_hook(lambda module, inputs, output: -output)
    assert_close(fastgru.freeze(module)(X), module(X))


def test_a_parametrized_tensor_of_a_subclass_stays():
    module = LastStep(64, 70)
    module.gain = nn.Parameter(torch.randn(3, 70))
    parametrizations.weight_norm(module, "gain")
    assert fastgru.freeze(module).gain.equal(module.gain)


def test_autocast_compile_export_and_vmap_give_the_same_function():
    frozen = fastgru.freeze(nn.GRU(64, 70), torch.int8)
    x = X.bfloat16().float()
    expected = frozen(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(frozen(x.bfloat16()), expected, rtol=0, atol=0)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(frozen, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), expected, rtol=0, atol=0)
    assert_close(torch.export.export(frozen, (x,)).module()(x), expected, 1e-4)
    assert_close(torch.vmap(frozen, 1, 1)(x), expected, 1e-4)


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(64, 64, batch_first=True), nn.GRUCell(64, 70)

    def forward(self, x):
        state = None
        for frame in self.gru(x)[0]:
            state = self.cell(frame, state)
        return state


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_export_holds_each_weight_once_and_does_not_unpack_it(dtype):
    frozen = fastgru.freeze(Unrolled(), dtype)
    program = torch.export.export(frozen, (X,))
    torch.export.save(program, saved := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(saved.getvalue())).module()(X), frozen(X), 1e-4)
    shapes = [
        sorted(t.shape for t in each)
        for each in (program.constants.values(), Unrolled().parameters())
    ]
    assert shapes[0] == shapes[1]
    if dtype is not torch.int8:  # PyTorch's operators cannot round what the products read
        operators = {node.target for node in program.graph.nodes}
        assert {torch.ops.aten.gru.input, torch.ops.aten.gru_cell.default} <= operators


def test_an_option_that_is_set_after_freezing_counts():
    relu = fastgru.GRU(64, 70, activation="relu")
    stock = nn.GRU(64, 70)
    stock.load_state_dict(relu.state_dict())
    frozen = fastgru.freeze(stock, torch.float16)
    frozen.activation = "relu"
    assert_close(frozen(X), relu(X), 1e-3)
    assert "error" not in repr(frozen)  # it was measured with tanh


def test_explain_follows_a_wrapped_forward():
    frozen = fastgru.freeze(nn.GRU(64, 70))
    original = frozen.forward
    frozen.forward = lambda x: original(x)
    assert fastgru.explain(frozen, X).backend == "cpu"


def test_calls_that_it_cannot_serve_say_why():
    frozen = fastgru.freeze(nn.GRU(64, 70), torch.int8)
    wanting = X.clone().requires_grad_()
    frozen(wanting)
    with torch.enable_grad():
        assert not frozen(X)[0].requires_grad
        for call in (
            lambda: frozen(wanting),
            lambda: frozen(X, hold=wanting[..., 0]),
            lambda: torch.func.jvp(frozen, (X,), (X,)),
        ):
            with pytest.raises(RuntimeError, match="no gradients"):
                call()
    with pytest.raises(RuntimeError, match="CPU alone"):
        frozen(X.to("meta"))
    with pytest.raises(ValueError, match="float32"):
        frozen(X.double())
    with pytest.raises(RuntimeError, match="63 features"):
        frozen(X[..., 1:])
    with pytest.raises(RuntimeError, match="hidden size"):
        frozen(X, torch.zeros(1, 3, 71))
    with pytest.raises(RuntimeError, match="frozen for the CPU"), fastgru.backend("triton"):
        frozen(X)
    with pytest.raises(AttributeError, match="before freezing"):
        frozen.weight_hh_l0 = nn.Parameter(torch.zeros(210, 70))
    with pytest.raises(AttributeError, match="reads them"):
        frozen.weight_hh_l0.sum()
    with (
        pytest.raises(RuntimeError, match="cannot be traced"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.jit.trace(frozen, X)


def test_what_cannot_be_frozen_is_named():
    with pytest.raises(TypeError, match="Module"):
        fastgru.freeze({})
    with pytest.raises(ValueError, match="dtype"):
        fastgru.freeze(nn.GRU(2, 2), torch.float64)
    with pytest.warns(UserWarning, match="holds no"):
        fastgru.freeze(nn.Linear(2, 2))
    model = Model()
    model.gru.forward = lambda x: x
    with pytest.raises(TypeError, match="gru cannot be frozen"):
        fastgru.freeze(model)
