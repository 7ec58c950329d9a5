"""The default model: a bidirectional encoder, and a decoder that attends after its recurrence.

Attention feeds nothing back into the GRU, so teacher forcing is one scan. Tensors are time-major.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastgru
from seq2seq.batches import Batch
from seq2seq.models import Memory, Model, decoder_input
from seq2seq.models.layers import Linear, dropout, linear
from seq2seq.settings import Settings
from seq2seq.text import BOS, PAD


class BidirectionalModel(Model):
    def __init__(self, source_size: int, target_size: int, settings: Settings) -> None:
        super().__init__()
        self.settings, self.ramp = settings, 1.0
        width, hidden, layers = settings.embedding, settings.hidden, settings.layers
        between = settings.dropout if layers > 1 else 0
        self.source_embedding = nn.Parameter(torch.randn(source_size, width) * width**-0.5)
        self.target_embedding = nn.Parameter(torch.randn(target_size, width) * width**-0.5)
        self.encoder = fastgru.GRU(width, hidden // 2, layers, dropout=between, bidirectional=True)
        self.decoder = fastgru.GRU(width, hidden, layers, dropout=between)
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        # With attention, these give keys and values, and queries and the decoder's residual term.
        projected = 2 * width if settings.attention else width
        # Softmax ignores a bias on the keys: Adam would only amplify its rounding noise.
        self.from_encoder = Linear(hidden, projected, bias=False)
        self.from_decoder = Linear(hidden, projected)
        self.mixed_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.widen, self.narrow = Linear(width, 2 * width), Linear(2 * width, width)
        self.output_bias = nn.Parameter(torch.zeros(target_size))

    def start_epoch(self, epoch: int) -> None:
        # Dropout slows learning, and there is little to overfit until the data has repeated.
        self.ramp = min(1, (epoch + 1) / (self.settings.dropout_ramp + 1))

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        return fastgru.linear_cross_entropy(
            self.teacher_forced(batch)[0],
            self.target_embedding,
            batch.target.t(),
            self.output_bias,
            ignore_index=PAD,
            label_smoothing=label_smoothing,
            reduction="sum",
        )

    def teacher_forced(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """What the output layer reads, and attention as (batch, heads, target, source)."""
        state, memory = self.encode(batch.source, batch.source_lengths)
        return self._read_out(self._scan(batch, state), memory)

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        embedded = self._embed(source.t(), self.source_embedding)
        output, final = self.encoder(embedded, lengths=lengths)
        state = torch.cat((final[0::2], final[1::2]), 2)
        if not self.settings.attention:
            return state, (self.from_encoder(self._drop(self.encoder_norm(state[-1]))),)
        keys, values = self.from_encoder(self._drop(self.encoder_norm(output))).chunk(2, -1)
        # Adding the embedding lets a rare word reach the output without crossing the GRU.
        values = values + embedded
        padding = (source == PAD)[:, None, None]
        return state, (self._by_head(keys), self._by_head(values), padding)

    def advance(self, tokens: Tensor, state: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        output, state = self._step(tokens, state)
        return self._logits(self._read_out(output, memory)[0]), state

    def _scan(self, batch: Batch, state: Tensor) -> Tensor:
        embedded = self._embed(decoder_input(batch.target, BOS).t(), self.target_embedding)
        return self.decoder(embedded, state, lengths=batch.target_lengths)[0]

    def _step(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self._embed(tokens.reshape(1, -1), self.target_embedding)
        output, state = self.decoder(embedded, state)
        # A sentence's beams take the place of time steps, so its memory is never copied.
        return output.view(*tokens.shape, -1).transpose(0, 1), state

    def _logits(self, features: Tensor) -> Tensor:
        features = features.transpose(0, 1).contiguous()
        return linear(features, self.target_embedding, self.output_bias)

    def _read_out(
        self, output: Tensor, memory: Memory, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`bias` is added to the attention scores."""
        own = self.from_decoder(self._drop(self.decoder_norm(output)))
        context, weights = memory[0], None
        if self.settings.attention:
            keys, values, padding = memory
            queries, own = own.chunk(2, -1)
            scores = self._by_head(queries) @ keys.mT * keys.shape[-1] ** -0.5
            scores = scores if bias is None else scores + bias
            weights = scores.masked_fill_(padding, -torch.inf).softmax(-1)
            context = (weights @ values).permute(2, 0, 1, 3).flatten(2)
        mixed = self.mixed_norm(own + context)
        mixed = mixed + self.narrow(self.widen(mixed).relu())
        return self._drop(self.output_norm(mixed)), weights

    def _embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        scale: float | Tensor = table.shape[1] ** 0.5
        if self.training and (hidden := self.settings.token_dropout * self.ramp):
            scale = scale * (torch.rand(*tokens.shape, 1, device=tokens.device) >= hidden)
        return self._drop(F.embedding(tokens, table) * scale)

    def _by_head(self, x: Tensor) -> Tensor:
        """(steps, batch, width) as (batch, heads, steps, width / heads)."""
        return x.unflatten(2, (self.settings.heads, -1)).permute(1, 2, 0, 3).contiguous()

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.settings.dropout * self.ramp) if self.training else x
