"""`freeze(linear=True)`, and what `export_c` refuses."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastgru
from fastgru.backends import cpu
from fastgru.freezing import DTYPES
from fastgru.freezing.linear import FrozenLinear
from tests.oracle import assert_close

ERRORS = dict(zip(DTYPES, (1e-6, 4e-3, 5e-4, 1.5e-2), strict=True))


def frozen_linear(dtype=torch.int8):
    return fastgru.freeze(nn.Linear(100, 90), dtype, linear=True)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_input_agrees_with_float64(backend, dtype):
    layer = nn.Linear(100, 90, bias=backend == "cpu")
    frozen = fastgru.freeze(layer, dtype, linear=True)
    assert f"weight: {str(dtype)[6:]}" in repr(frozen)
    with fastgru.backend(backend):
        for x in (torch.randn(100), torch.randn(100, 7).T, torch.randn(2, 3, 100).transpose(0, 1)):
            assert_close(frozen(x), layer.double()(x.double()), ERRORS[dtype])
        assert frozen(torch.ones(2, 0, 100)).shape == (2, 0, 90)
        with torch.autocast("cpu"):
            found = frozen(x.bfloat16())
        assert torch.equal(found, frozen(x.bfloat16().float()))


def test_float16_weights_keep_their_denormals(instruction_set):
    layer = nn.Linear(100, 90, bias=False)
    layer.weight.data[:9] *= 1e-4
    frozen = fastgru.freeze(layer, torch.float16, linear=True)
    assert torch.equal(frozen(torch.eye(100)).T, layer.weight.half().float())


def test_only_plain_layers_are_frozen_and_only_on_request():
    wrapped = nn.Linear(2, 2)
    wrapped.forward = torch.neg
    others = [wrapped, nn.MultiheadAttention(2, 1).out_proj, nn.Linear(2, 2, dtype=torch.cfloat)]
    model = nn.ModuleList([nn.Linear(2, 2), nn.GRU(2, 2), *others])
    for linear in (False, True):
        kinds = [isinstance(each, FrozenLinear) for each in fastgru.freeze(model, linear=linear)]
        assert kinds == [linear, False, False, False, False]
    assert type(model[0]) is nn.Linear


def test_pruned_parametrized_and_tied_weights_are_frozen_as_they_are():
    model, x = (
        nn.Sequential(nn.Embedding(5, 5), *(nn.Linear(5, 5) for _ in range(3))),
        torch.arange(5),
    )
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[2], "weight", 0.5)
    parametrizations.weight_norm(model[3])
    frozen = fastgru.freeze(model, linear=True)
    assert [name for name, _ in frozen.named_parameters()] == ["0.weight"]
    with torch.no_grad():
        assert_close(frozen(x), model(x))


def test_a_layer_that_int8_would_spoil_gets_more_bits():
    layer, x = nn.Linear(100, 90), torch.randn(20, 100)
    layer.weight.data[:, 0], x[:, 0] = 0, 1e3  # the other features would round to zero
    assert fastgru.freeze(layer, torch.int8, linear=True).strips[0].dtype is torch.int8
    frozen = fastgru.freeze(layer, torch.int8, example=x, linear=True)
    assert_close(frozen(x), layer(x), ERRORS[torch.float16])

    layer.weight.data[:, 0] = 1e3  # as for a tiny feature, which noise finds without an example
    assert fastgru.freeze(layer, torch.int8, linear=True).strips[0].dtype is torch.float16


def test_what_is_stored_loads_on_another_processor(instruction_set, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "extension", None)
        patch.setattr(cpu, "problem", "there is no extension")
        stored, x = frozen_linear(), torch.randn(3, 100)
    state, loaded = stored.state_dict(), frozen_linear(torch.float32)
    assert list(state) == ["frozen_format", "frozen_weight", "frozen_bias", "frozen_scale"]
    loaded.load_state_dict(state)
    with fastgru.backend("torch"):
        expected = stored(x)
    for other in (loaded, pickle.loads(pickle.dumps(stored)), copy.deepcopy(stored)):
        assert_close(other(x), expected, 1e-6)
    with pytest.raises(RuntimeError, match="format 99"):
        loaded.load_state_dict(state | {"frozen_format": torch.tensor(99)})
    with pytest.raises(RuntimeError, match="not frozen"):
        loaded.load_state_dict(nn.Linear(100, 90).state_dict())


def test_a_wrong_call_says_why():
    frozen, x = frozen_linear(), torch.randn(3, 100)
    for wrong, words in [
        (x[:, 1:], "99 features"),
        (x.double(), "float32"),
        (x.to("meta"), "CPU"),
        (x.clone().requires_grad_(), "no gradients"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=words):
            frozen(wrong)
    with pytest.raises(AttributeError, match="frozen module has no weight"):
        frozen.weight  # noqa: B018


def test_it_compiles_exports_and_maps():
    frozen, x = frozen_linear(), torch.randn(2, 3, 100)
    assert torch.equal(torch.compile(frozen, backend="aot_eager", fullgraph=True)(x), frozen(x))
    assert_close(torch.export.export(frozen, (x,)).module()(x), frozen(x), 1e-6)
    assert_close(torch.vmap(frozen)(x), frozen(x), 1e-6)


class Amplified(nn.GRU):
    def forward(self, input):
        return super().forward(10 * input)


def hooked(register):
    layer = frozen_linear(None)
    register(layer, print)
    return layer


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ({"encoder": nn.GRU(1, 1)}, "encoder is not frozen"),
        ({"head": nn.Linear(1, 1)}, "holds no frozen"),
        ({"gru": fastgru.freeze(Amplified(1, 1))}, "gru has a forward"),
        ({"head": hooked(nn.Module.register_forward_pre_hook)}, "head has a forward"),
        ({"head": hooked(nn.Module.register_forward_hook)}, "head has a forward"),
        ({"a\0b": frozen_linear(None)}, "rename"),
    ],
)
def test_a_refused_export_leaves_the_file_alone(tmp_path, modules, words):
    (path := tmp_path / "model.h").write_text("earlier")
    with pytest.raises((TypeError, ValueError), match=words):
        fastgru.export_c(nn.ModuleDict(modules), path)
    assert path.read_text() == "earlier"
