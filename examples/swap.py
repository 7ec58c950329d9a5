"""Swap the GRU inside an existing model, and time a training step before and after."""

import copy
import timeit

import torch
from torch import nn

import fastgru


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, 1)

    def forward(self, series):
        return self.head(self.gru(series)[0][:, -1])


stock = Forecaster()
fast = fastgru.convert(copy.deepcopy(stock))
series = torch.randn(32, 100, 16)
torch.testing.assert_close(fast(series), stock(series))


def seconds(model):
    return min(timeit.repeat(lambda: model(series).square().mean().backward(), number=3))


print(f"speed-up of a training step: {seconds(stock) / seconds(fast):.1f}x")
