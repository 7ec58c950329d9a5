"""PyTorch's `quantize_dynamic` on our modules."""

import warnings

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic

import fastgru
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.mark.parametrize("which", [{"0"}, {fastgru.GRU, fastgru.GRUCell}])
@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_a_module_that_is_asked_for_is_quantized_as_stock_is(kind, which):
    model, x = nn.Sequential(kind(3, 5)), torch.randn(4, 2, 3)
    x = x if kind is nn.GRU else x[0]
    expected = quantize_dynamic(model)
    found = quantize_dynamic(fastgru.convert(model), which)
    assert type(found[0]) is type(expected[0])
    assert_close(found(x), expected(x), 0)


def test_an_option_that_stock_lacks_is_refused():
    with pytest.raises(ValueError, match="lacks activation"):
        quantize_dynamic(nn.Sequential(fastgru.GRU(3, 5, activation="relu")), {"0"})


def test_a_module_that_is_passed_over_says_so_unless_it_is_frozen():
    model = fastgru.convert(nn.Sequential(nn.GRU(3, 5)))
    with pytest.warns(UserWarning, match="revert"):
        quantize_dynamic(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*revert")
        quantize_dynamic(fastgru.freeze(model))
