"""The default model with a pointer: each output token is either generated or copied.

Both sides share one vocabulary. A gate mixes the output layer with the first attention head,
which is read as a distribution over the source's tokens.
"""

import torch
from torch import Tensor, nn

import fastgru
from seq2seq.batches import Batch
from seq2seq.models import Memory
from seq2seq.models.bidirectional import BidirectionalModel
from seq2seq.models.layers import Linear
from seq2seq.settings import Settings
from seq2seq.text import PAD

_LEAST_PROBABILITY = 1e-30  # keeps the logarithm and its gradient finite
_LONG_SOURCE = 50  # tokens. In a word, whose parts may change places, position counts for less


class PointerModel(BidirectionalModel):
    def __init__(self, size: int, settings: Settings) -> None:
        super().__init__(size, size, settings)
        self.source_embedding = self.target_embedding
        # How strongly each head prefers the source's positions near the output's own.
        self.nearness = nn.Parameter(torch.linspace(2, 0, settings.heads)[:, None, None])
        self.gate = Linear(settings.embedding, 1)

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        features, weights = self.teacher_forced(batch)
        layer = features, self.target_embedding, batch.target.t(), self.output_bias
        generated = -fastgru.linear_cross_entropy(*layer, ignore_index=PAD, reduction="none")
        matches = batch.target[:, :, None] == batch.source[:, None]
        copied = (weights[:, 0].float() * matches).sum(2).t()
        mixed = self._mix(features, generated.exp()[..., None], copied[..., None])[..., 0]
        loss = -mixed.masked_fill(batch.target.t() == PAD, 0).sum()
        if not label_smoothing:
            return loss
        # Only the output layer is smoothed, since the pointer cannot reach every token.
        uniform = fastgru.linear_cross_entropy(
            *layer, ignore_index=PAD, label_smoothing=1.0, reduction="sum"
        )
        return torch.lerp(loss, uniform, label_smoothing)

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor]:
        state, memory = self.encode(batch.source, batch.source_lengths)
        steps = torch.arange(batch.target.shape[1], device=state.device)
        return self._attend(self._scan(batch, state[:-1]), memory, steps)

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        """The state has one more layer, which counts the steps."""
        state, memory = super().encode(source, lengths)
        return torch.cat((state, torch.zeros_like(state[:1]))), (*memory, source)

    def advance(self, tokens: Tensor, state: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        (output, recurrent), steps = self._step(tokens, state[:-1]), state[-1:]
        features, weights = self._attend(output, memory, steps[0, :1, 0])
        generated, pointer = self._logits(features).softmax(2), weights[:, 0]
        source = memory[-1][:, None].expand_as(pointer)
        copied = torch.zeros_like(generated).scatter_add_(2, source, pointer)
        mixed = self._mix(features.transpose(0, 1), generated, copied)
        return mixed, torch.cat((recurrent, steps + 1))

    def _attend(self, output: Tensor, memory: Memory, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Characters repeat, so content alone would lose the place in a long text."""
        source = memory[-1]
        positions = torch.arange(source.shape[1], device=steps.device)
        distances = (positions - steps[:, None]).abs().log1p()
        need = ((source != PAD).sum(1) / _LONG_SOURCE).clamp_max(1)[:, None, None, None]
        features, weights = self._read_out(output, memory[:-1], -need * self.nearness * distances)
        assert weights is not None
        return features, weights

    def _mix(self, features: Tensor, generated: Tensor, copied: Tensor) -> Tensor:
        """The log-probability of tokens, from their probabilities under each of the two ways."""
        gate = self.gate(features).float()
        mixed = gate.sigmoid() * copied + (-gate).sigmoid() * generated
        return (mixed + _LEAST_PROBABILITY).log()
