"""Bad arguments raise what stock raises, or a message that names them."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastgru

X, H = torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
PACKED = pack_padded_sequence(X, [5, 2])


def assert_raises_like(stock_call, our_call):
    with pytest.raises(Exception) as expected:
        stock_call()
    for training in (False, True):
        with pytest.raises(expected.type), torch.set_grad_enabled(training):
            our_call()


@pytest.mark.parametrize(
    "arguments",
    [
        (X[0, 0],),
        (X[None],),
        (X[:0],),
        (X[..., :2],),
        (X.double(),),
        (X.long(),),
        (X.to("meta"),),
        (X, H[0]),
        (X[:, 0], H),
        (X, H[:, :1]),
        (X, H[..., :1]),
        (X, H.repeat(2, 1, 1)),
        (X, H.double()),
        (X, H.to("meta")),
        (PACKED, H[:, :1]),
        (PACKED, H[0]),
        (PACKED.double(),),
        (pack_padded_sequence(X[..., None], [5, 2]),),
    ],
)
def test_gru_raises_like_stock(backend, arguments):
    assert_raises_like(lambda: nn.GRU(3, 4)(*arguments), lambda: fastgru.GRU(3, 4)(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        (X,),
        (X[0], H),
        (X[0, :, :2],),
        (X[0].double(),),
        (X[0], H[0, :1]),
        (X[0], H[0, 0]),
        (X[0, 0], H[0, :1]),
        (X[0], H[0].double()),
    ],
)
def test_cell_raises_like_stock(backend, arguments):
    stock, ours = nn.GRUCell(3, 4), fastgru.GRUCell(3, 4)
    assert_raises_like(lambda: stock(*arguments), lambda: ours(*arguments))


@pytest.mark.parametrize(
    "options", [{"hidden_size": 0}, {"dropout": 2}, {"proj_size": 2}, {"num_layers": 0}]
)
def test_constructor_raises_like_stock(options):
    options = {"input_size": 3, "hidden_size": 4, **options}
    assert_raises_like(lambda: nn.GRU(**options), lambda: fastgru.GRU(**options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [6, 1]}, ValueError, "5 steps.*got 6"),
        ({"lengths": [-1, 1]}, ValueError, "got -1"),
        ({"lengths": [1]}, ValueError, "each of 2 rows"),
        ({"lengths": [[1, 2]]}, ValueError, "each of 2 rows"),
        ({"lengths": [1.0, 2.0]}, TypeError, "integers"),
        ({"lengths": [True, True]}, TypeError, "integers"),
        ({"reset": torch.zeros(5, 2)}, TypeError, "bool"),
        ({"reset": [[False] * 2] * 5}, TypeError, "bool"),
        ({"reset": torch.zeros(2, 5).bool()}, ValueError, r"\[5, 2\]"),
    ],
)
def test_bad_lengths_and_resets(backend, options, error, message):
    with pytest.raises(error, match=message):
        fastgru.GRU(3, 4)(X, **options)


def test_reset_is_refused_in_two_directions():
    with pytest.raises(ValueError, match="bidirectional"):
        fastgru.GRU(3, 4, bidirectional=True)(X, reset=torch.zeros(5, 2).bool())


def test_lengths_are_refused_beside_packed_input():
    with pytest.raises(ValueError, match="own lengths"):
        fastgru.GRU(3, 4)(PACKED, lengths=[5, 2])


def test_lengths_longer_than_the_packed_data(backend):
    packed = PackedSequence(torch.zeros(5, 3), torch.tensor([2, 2, 1, 1, 1]))
    with pytest.raises(RuntimeError, match=r"lengths \[5, 2\]"):
        fastgru.GRU(3, 4)(packed)


@pytest.mark.parametrize("sizes", [[1, 3], [5, -1], [2**62, 2**62], [4, 0], []])
def test_impossible_batch_sizes(backend, sizes):
    packed = PackedSequence(torch.zeros(4, 3), torch.tensor(sizes, dtype=torch.int64))
    with pytest.raises(RuntimeError, match=r"batch_sizes|packed lengths"):
        fastgru.GRU(3, 4)(packed)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0", "weight_ih_l1"])
@pytest.mark.parametrize("change", [lambda w: w[:-3], lambda w: w[..., :1], lambda w: w[None]])
def test_replaced_weight_of_the_wrong_shape(backend, name, change):
    module = fastgru.GRU(3, 4, 2)
    setattr(module, name, nn.Parameter(change(getattr(module, name))))
    with pytest.raises(RuntimeError, match="has shape"), torch.no_grad():
        module(X)


def test_replaced_weight_of_the_wrong_dtype(backend):
    module = fastgru.GRU(3, 4)
    module.bias_hh_l0.data = module.bias_hh_l0.data.half()
    with pytest.raises(RuntimeError, match="float16"), torch.no_grad():
        module(X)


def test_functional_counts_its_weights():
    with pytest.raises(RuntimeError, match="got 4"):
        fastgru.functional.gru(X, None, list(nn.GRU(3, 4).parameters()), num_layers=2)
