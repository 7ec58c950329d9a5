"""Train a small GRU to imitate a distortion pedal, and export it for filter.c."""

import torch
from torch import nn

import fastgru


class Pedal(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = fastgru.GRU(1, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, samples):  # (steps, rows, 1)
        return self.head(self.gru(samples)[0])


model = Pedal()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(500):
    clean = torch.rand(32, 16, 1) - 0.5
    distorted = torch.tanh(4 * clean[1:] + 2 * clean[:-1])
    loss = nn.functional.mse_loss(model(clean)[1:], distorted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

frozen = fastgru.freeze(model, linear=True)
fastgru.export_c(frozen, "pedal.h")
note = 0.5 * torch.sin(torch.arange(48000) * (2 * torch.pi * 440 / 48000))
note.numpy().tofile("in.raw")
print(f"wrote pedal.h and a second of samples, in.raw; the loss is {loss:.1e}")
