"""How `freeze` checks itself, and gives more bits to the matrices that need them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from fastgru.backends import cpu
from fastgru.freezing import precision
from tests.oracle import assert_close, relative_error

X = torch.randn(40, 3, 64, generator=torch.Generator().manual_seed(0))
INT8, HALF, FULL = torch.int8, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def choices(frozen):
    return [t.dtype for key, t in frozen.state_dict().items() if "frozen_weight" in key]


class Amplifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = fastgru.GRU(1, 64), nn.Linear(64, 1)

    def forward(self, x):
        return self.out(self.gru(x)[0]) + x


def chords(steps, rows):
    time = torch.arange(steps).view(-1, 1, 1, 1)
    tones = torch.sin(time * 0.4 * torch.rand(rows, 1, 4) ** 2 + 6 * torch.rand(rows, 1, 4))
    return tones.mean(-1) * 0.01 ** torch.rand(rows, 1)


@pytest.fixture(scope="module")
def amplifier():
    """Trained to clip its input hard, which takes a high gain inside the recurrence."""
    torch.manual_seed(0)
    model, updates = Amplifier(), 600
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, updates)
    for _ in range(updates):
        x = chords(40, 16)
        optimiser.zero_grad()
        F.mse_loss(model(x)[10:], 0.3 * torch.tanh(500 * x.roll(3, 0))[10:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
    return model


def test_a_trained_amplifier_stays_silent_and_keeps_its_sound(amplifier, monkeypatch):
    silence, sound = torch.zeros(2000, 1, 1), chords(2000, 4)
    frozen = fastgru.freeze(amplifier, INT8)
    tone = (frozen(silence) - amplifier(silence)).square().mean().sqrt()
    assert tone < 0.003
    assert relative_error(frozen(sound), amplifier(sound)) < 10 ** (-30 / 20)
    monkeypatch.setitem(precision._USUAL_ERRORS, INT8, torch.inf)
    unchecked = fastgru.freeze(amplifier, INT8)
    assert (unchecked(silence) - amplifier(silence)).square().mean().sqrt() > 5 * tone


def test_an_example_without_a_pause_does_not_hide_the_tone(amplifier):
    loud = 3 * torch.randn(300, 4, 1)
    assert INT8 not in choices(fastgru.freeze(amplifier, INT8, example=loud))


def test_an_example_of_one_frame_is_repeated_until_errors_have_built_up():
    cell = fastgru.GRUCell(1, 64, bias=False)
    cell.weight_hh[128:] = 4 * torch.randn(64, 64)  # chaotic, once an input has stirred it
    assert choices(fastgru.freeze(cell, INT8, example=torch.ones(1, 1))) == [FULL, FULL]


def test_the_choices_do_not_depend_on_the_processor(amplifier, instruction_set, dot_products):
    model = nn.ModuleList([amplifier, nn.GRU(64, 64)])
    found = choices(fastgru.freeze(model, INT8))
    cpu.extension.use_instruction_set(cpu.extension.instruction_sets()[0])
    assert found == choices(fastgru.freeze(model, INT8))


def test_nor_on_the_extension_or_the_callers_modes(amplifier, monkeypatch):
    model = nn.ModuleList([amplifier, nn.GRU(64, 64)])
    expected = fastgru.freeze(model, INT8)
    with torch.autocast("cpu"), fastgru.backend("triton"), torch.inference_mode():
        assert repr(fastgru.freeze(model, INT8)) == repr(expected)
    monkeypatch.setattr(cpu, "extension", None)
    monkeypatch.setattr(cpu, "problem", "it was not built")
    assert choices(fastgru.freeze(model, INT8)) == choices(expected)


@pytest.mark.parametrize("dtype", [INT8, torch.bfloat16, HALF], ids=str)
@pytest.mark.parametrize(
    "options", [{"num_layers": 4}, {"bias": False}, {"bidirectional": True}, {"activation": "relu"}]
)
def test_an_ordinary_gru_keeps_the_dtype(dtype, options):
    assert set(choices(fastgru.freeze(fastgru.GRU(64, 64, **options), dtype))) == {dtype}


@pytest.mark.parametrize(
    ("dtype", "size", "tolerance"), [(INT8, 1e3, 2e-2), (INT8, 1e-3, 2e-2), (HALF, 1e6, 1e-3)]
)
def test_a_feature_of_another_size_keeps_its_digits(dtype, size, tolerance):
    gru, x = nn.GRU(64, 70), X.clone()
    gru.weight_ih_l0[:, 5] /= size
    x[..., 5] *= size
    frozen = fastgru.freeze(gru, dtype)
    assert choices(frozen)[1] is dtype
    assert_close(frozen(x), gru(x), tolerance)


def test_a_dead_unit_with_a_large_column_in_the_next_layer():
    gru = nn.GRU(64, 64, 2)
    for weight in gru.all_weights[0]:
        weight[128] = 0  # the candidate of unit 0
    gru.weight_ih_l1[:, 0] *= 1e3
    frozen = fastgru.freeze(gru, INT8)
    assert choices(frozen) == [INT8, INT8, HALF, INT8]
    assert_close(frozen(X), gru(X), 2e-2)


def with_large_units(units, size, layers):
    """A ReLU GRU in whose first layer these units are larger, and whose function is the same."""
    gru = fastgru.GRU(64, 64, layers, activation="relu")
    for weight in gru.all_weights[0]:
        weight[128:][units] *= size
    for weight in [gru.weight_hh_l0, *(layer[0] for layer in gru.all_weights[1:])]:
        weight[:, units] /= size
    return gru


@pytest.mark.parametrize("layers", [1, 2])
def test_relu_with_one_unit_far_larger_than_the_others(layers):
    gru = with_large_units(0, 1e3, layers)
    assert_close(fastgru.freeze(gru, INT8)(X)[0][..., 1:], gru(X)[0][..., 1:], 2e-2)


@pytest.mark.parametrize("layers", [1, 2])
def test_relu_states_so_large_that_float16_loses_their_weights(layers):
    gru = with_large_units(slice(None), 1e6, layers)
    assert_close(fastgru.freeze(gru, HALF)(X), gru(X), 1e-3)


def test_nan_in_a_weight_stays_nan_and_loads():
    gru = nn.GRU(64, 64)
    gru.weight_hh_l0[0, 0] = torch.nan
    frozen = pickle.loads(pickle.dumps(fastgru.freeze(gru, INT8)))
    assert frozen(X)[0].isnan().equal(gru(X)[0].isnan())


class OwnForward(nn.GRU):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return super().forward(packed)[1]


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.subclass = parametrizations.weight_norm(OwnForward(64, 64), "weight_hh_l0")
        self.ours = fastgru.GRU(64, 64, batch_first=True)
        self.cell, self.unused = nn.GRUCell(64, 64), nn.GRU(64, 64)
        for name, weight in self.named_parameters():
            if "weight_ih" in name:
                weight[:, 0] = 0

    def forward(self, x, lengths):
        self.subclass(x, lengths)
        self.ours(x, lengths=lengths, hold=torch.full_like(x[..., 0], 0.5))
        state = None
        for frame in x[0]:
            state = self.cell(frame, state)
        x.zero_()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("dtype", [FULL, torch.float64], ids=str)
def test_an_example_shows_what_the_weights_do_not(by_name, dtype):
    """An unused feature, such as a time stamp, is so large that int8 rounds the others to zero."""
    model, x = Several().to(dtype), X.to(dtype, copy=True).transpose(0, 1)
    x[..., 0] = 1e4
    example = {"x": x, "lengths": [9, 40, 3]}
    assert set(choices(fastgru.freeze(model, INT8))) == {INT8}
    frozen = fastgru.freeze(model, INT8, example=example if by_name else (*example.values(),))
    assert choices(frozen) == [HALF, INT8] * 3 + [INT8, INT8]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(64, 64)
        self.register_buffer("state", torch.zeros(1, 3, 64))

    def forward(self, x):
        output, self.state = self.gru(x + torch.randn_like(x), self.state)
        return output


@pytest.mark.parametrize("example", [None, X])
def test_the_check_leaves_no_trace_and_is_the_same_under_any_seed(example):
    model = Stateful()
    generator = torch.get_rng_state()
    frozen = fastgru.freeze(model, INT8, example=example)
    assert torch.get_rng_state().equal(generator)
    assert model.training and frozen.training and type(model.gru) is nn.GRU
    assert not model.state.any() and not frozen.state.any()
    torch.manual_seed(1)
    assert fastgru.freeze(model, INT8, example=example).gru.frozen_error == frozen.gru.frozen_error


def test_print_shows_each_choice_and_the_error_while_it_holds():
    gru, x = nn.GRU(20, 200, bias=False), torch.randn(300, 2, 20)
    frozen = fastgru.freeze(gru, INT8, example=x)
    shown, error = repr(copy.deepcopy(frozen)).split(", error=")
    assert shown == "FrozenGRU(20, 200, bias=False, frozen=(ih_l0: float32, hh_l0: int8)"
    measured = relative_error(frozen(x)[0], gru(x)[0])
    assert float(error.removesuffix("%)")) / 100 == pytest.approx(measured, rel=0.2)
    frozen.load_state_dict(fastgru.freeze(nn.GRU(20, 200)).state_dict())
    assert repr(frozen).endswith("frozen=(ih_l0: float32, hh_l0: float32))")


@pytest.mark.parametrize(("value", "words"), [(0.0, "only zeros"), (torch.nan, "not finite")])
def test_an_example_that_can_show_nothing_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        fastgru.freeze(nn.GRU(64, 64), INT8, example=torch.full((5, 1, 64), value))
