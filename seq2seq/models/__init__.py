"""The two architectures, behind the one interface that training and search use."""

from torch import Tensor, nn

from seq2seq.batches import Batch

Memory = tuple[Tensor, ...]
"""What the decoder keeps of the source: tensors with one row a sentence, shared by its beams."""


class Model(nn.Module):
    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """The loss under teacher forcing, summed over live target tokens."""
        raise NotImplementedError

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Memory]:
        """The decoder's first state, (layers, batch, hidden), and the memory of the source."""
        raise NotImplementedError

    def advance(self, tokens: Tensor, state: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Decode one step of (batch, beams) tokens from a (layers, batch * beams, hidden) state.

        Returns the logits, (batch, beams, vocabulary), and the next state.
        """
        raise NotImplementedError

    def start_epoch(self, epoch: int) -> None:
        """Told before training on an epoch, counted from 0."""


def decoder_input(target: Tensor, bos: int) -> Tensor:
    """The target, (batch, steps), one step late."""
    return nn.functional.pad(target, (1, -1), value=bos)
