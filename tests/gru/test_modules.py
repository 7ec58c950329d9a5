"""Ours as an `nn.Module`: construction, copying, changed weights, conversion and dispatch."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import fastgru
from fastgru.backends import cpu
from tests.oracle import assert_close, gradients, pair

X = torch.linspace(-2, 2, 24).view(4, 2, 3)


@pytest.mark.parametrize(
    ("stock", "ours", "arguments"),
    [
        (nn.GRU, fastgru.GRU, (3, 5, 2, True, True, 0.1, True)),
        (nn.GRUCell, fastgru.GRUCell, (3, 5)),
    ],
)
def test_one_seed_gives_the_module_of_stock(stock, ours, arguments):
    expected = stock(*arguments)
    torch.manual_seed(0)
    module = ours(*arguments)
    assert isinstance(module, stock) and repr(module) == repr(expected)
    assert list(module.state_dict()) == list(expected.state_dict())
    assert_close(module.parameters(), expected.parameters(), 0)
    module.load_state_dict(expected.state_dict(), strict=True)
    expected.load_state_dict(module.state_dict(), strict=True)


def fused_step(module, name):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(module.parameters(), 0.1, fused=True).step()


def weight_drop(module, name):
    weight = module._parameters.pop(name)
    module.register_parameter("raw", weight)
    module.register_forward_pre_hook(lambda m, _: setattr(m, name, m.raw * (m.raw > 0)))


def load(module, name, assign):
    module.load_state_dict({key: -w for key, w in module.state_dict().items()}, assign=assign)


CHANGES = {
    "data in place": lambda m, name: getattr(m, name).data.mul_(2),
    "data replaced": lambda m, name: setattr(getattr(m, name), "data", getattr(m, name).data * 2),
    "parameter replaced": lambda m, name: setattr(m, name, nn.Parameter(getattr(m, name) * 2)),
    "fused optimiser": fused_step,
    "loaded": lambda m, name: load(m, name, False),
    "assigned": lambda m, name: load(m, name, True),
    "weight norm": parametrizations.weight_norm,
    "parametrized": lambda m, name: parametrize.register_parametrization(m, name, nn.Tanh()),
    "pruned": lambda m, name: prune.l1_unstructured(m, name, 0.5),
    "weight drop": weight_drop,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("cell", [False, True])
def test_weights_are_read_live(device, cell, change):
    results = []
    for module in pair(3, 5, cell=cell, device=device):
        x = X[0].to(next(module.parameters()))
        module(x)
        CHANGES[change](module, "weight_hh" if cell else "weight_hh_l0")
        module(x)
        for parameter in module.parameters():
            parameter.data.mul_(1.5)
        outputs = module(x, module(x) if cell else None)
        results.append([*outputs, *gradients(outputs, module.parameters())])
    assert_close(*results)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_have_their_own_weights(clone):
    ours, stock = pair(3, 5, 2)
    twin = clone(ours)
    ours.weight_hh_l0.data.zero_()
    assert type(twin) is fastgru.GRU
    assert_close(twin(X), stock(X.double()))


def test_meta_device_and_back():
    _, stock = pair(3, 5)
    ours = fastgru.GRU(3, 5, device="meta")
    for options in ({}, {"lengths": [1, 4]}, {"lengths": torch.ones(2, device="meta").long()}):
        assert ours(X.to("meta"), **options)[0].shape == (4, 2, 5)
    ours.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_close(ours(X), stock(X.double()))
    assert_close(ours.double()(X.double()), stock(X.double()), 1e-12)


def test_another_default_device_and_dtype():
    ours, _ = pair(3, 5, 2, dropout=1.0)
    expected = ours(X, lengths=[1, 4])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert_close(ours(X, lengths=[1, 4]), expected, 0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_functional_call_with_the_weights_of_before_a_swap():
    ours, stock = pair(3, 5)
    before = dict(ours.named_parameters())
    load(ours, "", assign=True)
    ours(X)
    assert_close(torch.func.functional_call(ours, before, X), stock(X.double()))


def test_sparse_input_to_a_cell():
    ours, stock = pair(3, 5, cell=True)
    with torch.no_grad():
        assert_close(ours(X[0].to_sparse()), stock(X[0].double()))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("x", "reason"),
    [(X.as_subclass(Tagged), "subclass"), (torch.complex(X, -X).conj().imag, "negated")],
)
def test_tensors_that_a_kernel_must_not_read(x, reason):
    ours, stock = pair(3, 5)
    assert reason in fastgru.explain(ours, x).reason
    assert_close(ours(x), stock(X.double()))


def test_negated_gradient():
    ours, stock = pair(3, 5)
    grad = torch.randn(4, 2, 5)
    lazy = torch.complex(grad, -grad).conj().imag
    assert_close(
        torch.autograd.grad(ours(X)[0], ours.parameters(), lazy),
        torch.autograd.grad(stock(X.double())[0], stock.parameters(), grad.double()),
    )


def test_dispatch_modes_see_the_operators_of_stock():
    counts = []
    for module in pair(3, 5):
        with FlopCounterMode(display=False) as counter:
            module.float()(X)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_explain():
    ours, stock = pair(3, 5)
    assert fastgru.explain(ours, X).backend == "cpu"
    assert fastgru.explain(fastgru.GRUCell(3, 5), X[0]).backend == "cpu"
    assert fastgru.explain(stock, X).backend == "torch"
    route = fastgru.explain(ours.double(), X.double())
    assert route.backend == "torch" and "float64" in route.reason


@pytest.mark.parametrize("rnn", ["tf32", "ieee"])
@pytest.mark.parametrize("matmul", ["tf32", "ieee"])
def test_the_gru_follows_the_tf32_flag_of_cudnn_and_the_cell_that_of_matmul(request, rnn, matmul):
    for flags, value in ((torch.backends.cudnn.rnn, rnn), (torch.backends.cuda.matmul, matmul)):
        request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
        flags.fp32_precision = value
    assert fastgru._torch.allows_tf32(torch.device("cuda"), torch.float32, is_cell=False) == (
        rnn == "tf32"
    )
    assert fastgru._torch.allows_tf32(torch.device("cuda"), torch.float32, is_cell=True) == (
        matmul == "tf32"
    )


def test_a_named_backend_raises_when_it_cannot_serve():
    ours, _ = pair(3, 5)
    with fastgru.backend("cpu"), pytest.raises(RuntimeError, match=r"cpu backend.*float64"):
        ours.double()(X.double())
    with pytest.raises(ValueError, match="one of auto"), fastgru.backend("gpu"):
        pass


def test_fallback_without_the_extension(monkeypatch):
    monkeypatch.setattr(cpu, "problem", "not built")
    monkeypatch.setattr(cpu, "extension", None)
    ours, stock = pair(3, 5)
    assert fastgru.explain(ours, X)[:2] == ("torch", "not built")
    assert_close(ours(X), stock(X.double()))


class LastState(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][-1]


class Unchecked(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return hx * 2


def test_convert_and_revert_keep_what_a_model_holds():
    model = nn.ModuleList([nn.GRU(3, 5), nn.GRU(3, 5), nn.GRUCell(3, 5)])
    model[1].weight_hh_l0 = model[0].weight_hh_l0
    model[1].eval().register_forward_hook(lambda module, x, outputs: outputs[0] + 1)
    parameters, expected = list(model.parameters()), model[1](X)
    optimiser = torch.optim.SGD(parameters, 0.1)

    assert fastgru.convert(fastgru.convert(model)) is model
    assert [type(m) for m in model] == [fastgru.GRU, fastgru.GRU, fastgru.GRUCell]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not model[1].training and model[1].weight_hh_l0 is model[0].weight_hh_l0
    assert_close(model[1](X), expected)
    model[1](X).sum().backward()
    optimiser.step()
    trained = model[1](X)
    assert trained.sum() < expected.sum()

    assert fastgru.revert(model) is model
    assert [type(m) for m in model] == [nn.GRU, nn.GRU, nn.GRUCell]
    assert_close(model[1](X), trained)


def test_convert_keeps_parametrizations():
    module = parametrizations.weight_norm(nn.GRU(3, 5), "weight_hh_l0")
    expected = module(X)
    fastgru.convert(module)
    assert fastgru.explain(module, X).backend == "cpu"
    assert_close(module(X), expected)
    assert not isinstance(fastgru.revert(module), fastgru.GRU)
    parametrize.remove_parametrizations(fastgru.convert(module), "weight_hh_l0")
    assert type(module) is fastgru.GRU
    assert_close(module(X), expected)


def test_convert_keeps_a_subclass_and_speeds_it_up():
    module = LastState(3, 5)
    expected = module(X)
    fastgru.convert(module)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(twin, LastState) and isinstance(twin, fastgru.GRU)
        assert_close(twin(X), expected)
    with fastgru.backend("cpu"), pytest.raises(RuntimeError, match="cpu backend"):
        module.double()(X.double())
    assert type(fastgru.revert(module)) is LastState


def test_convert_leaves_a_subclass_that_changes_the_steps_of_stock():
    assert type(fastgru.convert(Unchecked(3, 5))) is Unchecked


def hook_as_accelerate_does(module):
    module._old_forward = module.forward
    module.forward = partial(lambda m, *arguments: m._old_forward(*arguments), module)


def wrap_as_weight_drop_does(module):
    original = module.forward
    module.forward = lambda *arguments: original(*arguments)


def wrap_out_of_reach(module):
    kept = [module.forward]
    module.forward = lambda *arguments: kept[0](*arguments)


@pytest.mark.parametrize("cell", [False, True])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    "wrap", [hook_as_accelerate_does, wrap_as_weight_drop_does, wrap_out_of_reach]
)
def test_a_forward_stored_on_the_instance(wrap, early, cell):
    module, x = (nn.GRUCell if cell else nn.GRU)(3, 5), X[0]
    expected = module(x)

    def runs_ours():
        output = module(x)
        assert_close(output, expected)
        with fastgru.backend("cpu"):
            try:
                module.double()(x.double())
            except RuntimeError:
                return True
            finally:
                module.float()
        return False

    steps = [wrap, fastgru.convert] if early else [fastgru.convert, wrap]
    for step in steps:
        step(module)
    reachable = wrap is not wrap_out_of_reach
    assert runs_ours() == (fastgru.explain(module, x).backend == "cpu") == (reachable or not early)
    fastgru.revert(module)
    stuck = not (reachable or early)
    assert runs_ours() == (fastgru.explain(module, x).backend == "cpu") == stuck


def test_convert_after_ours_has_taken_the_name_of_stock(monkeypatch):
    older = nn.Sequential(nn.GRU(3, 5), nn.GRUCell(3, 5))
    stock_classes = [type(module) for module in older]
    monkeypatch.setattr(nn, "GRU", fastgru.GRU)
    monkeypatch.setattr(nn, "GRUCell", fastgru.GRUCell)
    assert "PyTorch's module" in fastgru.explain(older[0], X).reason
    assert [type(module) for module in fastgru.convert(older)] == [fastgru.GRU, fastgru.GRUCell]
    assert [type(module) for module in fastgru.revert(older)] == stock_classes


def test_convert_says_when_there_is_nothing_to_convert():
    with pytest.raises(TypeError, match=r"nn\.Module, got list"):
        fastgru.convert([nn.GRU(3, 5)])
    with pytest.warns(UserWarning, match=r"LSTM holds no nn\.GRU"):
        fastgru.convert(nn.LSTM(3, 5))


@pytest.mark.parametrize("base", [nn.GRU, fastgru.GRU])
def test_a_subclass_may_use_the_names_of_our_options(base):
    class Own(base):
        def __init__(self):
            super().__init__(3, 5)
            self.activation, self.zoneout = nn.ReLU(), 0.5

    module, stock = fastgru.convert(Own()), nn.GRU(3, 5)
    stock.load_state_dict(module.state_dict())
    assert isinstance(module.activation, nn.ReLU)
    assert_close(module(X), stock(X))


def test_an_option_that_is_set_later_counts():
    late, early = fastgru.convert(nn.GRU(3, 5)), fastgru.GRU(3, 5, activation="relu")
    late.load_state_dict(early.state_dict())
    late(X)
    late.activation = "relu"
    assert_close(pickle.loads(pickle.dumps(late))(X), early(X), 0)
    with pytest.raises(ValueError, match="zoneout"):
        late.zoneout = 2


@pytest.mark.parametrize("early", [False, True])
def test_an_option_counts_under_a_parametrization(early):
    module, expected = nn.GRU(3, 5).eval(), fastgru.GRU(3, 5, zoneout=0.5).eval()
    expected.load_state_dict(module.state_dict())
    steps = [fastgru.convert, partial(parametrizations.weight_norm, name="weight_hh_l0")]
    for step in steps[:: -1 if early else 1]:
        step(module)
    module.zoneout = 0.5
    assert_close(module(X), expected(X))


@pytest.mark.parametrize("option", ["zoneout", "recurrent_dropout"])
def test_a_cell_refuses_the_options_that_only_a_gru_has(option):
    with pytest.raises(AttributeError, match=f"has no {option}"):
        setattr(fastgru.GRUCell(3, 5), option, 0.5)


def test_tf32_stays_off_where_nvidias_variable_says_so(monkeypatch, request):
    flags, call = torch.backends.cudnn.rnn, (torch.device("cuda"), torch.float32, False)
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    assert fastgru._torch.allows_tf32(*call)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not fastgru._torch.allows_tf32(*call)


def test_modules_that_an_earlier_release_pickled():
    modules, results = torch.load(
        Path(__file__).parent / "modules_of_6cd7b9f.pt", weights_only=False
    )
    for module, expected in zip(modules, results, strict=True):
        assert fastgru.explain(module, X[0]).backend == "cpu"
        assert_close(module(X[0]), expected)
