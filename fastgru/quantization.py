"""Enters our classes in `quantize_dynamic`'s table, which holds exact classes."""

import copy

from torch import nn
from torch.ao.quantization.quantization_mappings import get_default_dynamic_quant_module_mappings

from fastgru.conversion import revert
from fastgru.modules import GRU, GRUCell, options_beyond_stock

_QUANTIZED = get_default_dynamic_quant_module_mappings()


class _AsStock:
    @staticmethod
    def from_float(module: nn.Module) -> nn.Module:
        if options := options_beyond_stock(module):
            raise ValueError(
                f"PyTorch's quantized GRU lacks {' and '.join(options)}; use fastgru.freeze"
            )
        stock = revert(copy.copy(module))
        return _QUANTIZED[type(stock)].from_float(stock)


_QUANTIZED.update({GRU: _AsStock, GRUCell: _AsStock})
