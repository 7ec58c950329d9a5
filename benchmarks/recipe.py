"""The textbook's recipe: the book's loop on stock PyTorch beside `train_seq2seq`.

    python -m benchmarks.recipe [--device cuda] [--epochs 100]

Both train on the first 600 pairs of $SEQ2SEQ_DATA/tatoeba/fra.txt, or on the demo's pairs when
the variable is unset. A token is a live target token.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import seq2seq

EMBEDDING, HIDDEN, LAYERS, DROPOUT, BATCH, STEPS, RATE = 32, 32, 2, 0.1, 64, 10, 0.005
ROUNDS = 3


class StockNet(nn.Module):
    """The book's network, on nn.GRU and over all ten steps."""

    def __init__(self, source_size: int, target_size: int) -> None:
        super().__init__()
        self.source_embedding = nn.Embedding(source_size, EMBEDDING)
        self.encoder = nn.GRU(EMBEDDING, HIDDEN, LAYERS, dropout=DROPOUT)
        self.target_embedding = nn.Embedding(target_size, EMBEDDING)
        self.decoder = nn.GRU(EMBEDDING + HIDDEN, HIDDEN, LAYERS, dropout=DROPOUT)
        self.dense = nn.Linear(HIDDEN, target_size)
        for name, weight in self.named_parameters():
            if "weight" in name and "embedding" not in name:
                nn.init.xavier_uniform_(weight)

    def forward(self, source: Tensor, shifted: Tensor) -> Tensor:
        _, state = self.encoder(self.source_embedding(source).transpose(0, 1))
        embedded = self.target_embedding(shifted).transpose(0, 1)
        context = state[-1].repeat(len(embedded), 1, 1)
        output, _ = self.decoder(torch.cat((embedded, context), 2), state)
        return self.dense(output).transpose(0, 1)


def train_stock(net: StockNet, data: DataLoader, epochs: int, bos: int, device: str) -> float:
    """The operations of the book's loop, without its plot. Returns the last epoch's loss."""
    optimiser = torch.optim.Adam(net.parameters(), lr=RATE)
    for _ in range(epochs):
        total, tokens = 0.0, 0.0
        for batch in data:
            optimiser.zero_grad()
            source, _, target, lengths = (tensor.to(device) for tensor in batch)
            first = torch.tensor([bos] * len(target), device=device).unsqueeze(1)
            logits = net(source, torch.cat((first, target[:, :-1]), 1))
            weights = torch.ones_like(target)
            weights[torch.arange(STEPS, device=device) >= lengths.unsqueeze(1)] = 0
            losses = nn.functional.cross_entropy(logits.transpose(1, 2), target, reduction="none")
            loss = (losses * weights).mean(1).sum()
            loss.backward()
            gradients = [weight.grad for weight in net.parameters() if weight.grad is not None]
            norm = sum((gradient**2).sum() for gradient in gradients) ** 0.5
            if norm > 1:
                for gradient in gradients:
                    gradient *= 1 / norm
            optimiser.step()
            total, tokens = total + float(loss.detach()), tokens + float(lengths.sum())
    return total / tokens


def compare(device: str, epochs: int) -> dict[str, float]:
    """Tokens a second of each loop: the best of a few alternating runs of `epochs` epochs."""
    folder = os.environ.get("SEQ2SEQ_DATA")
    path = Path(folder, "tatoeba", "fra.txt") if folder else None
    data, source, target = seq2seq.load_data_nmt(BATCH, STEPS, path=path)
    loader = DataLoader(TensorDataset(*data.corpus), BATCH, shuffle=True)
    stock = StockNet(len(source), len(target)).to(device)
    sizes = EMBEDDING, HIDDEN, LAYERS, DROPOUT
    ours = seq2seq.EncoderDecoder(
        seq2seq.Seq2SeqEncoder(len(source), *sizes), seq2seq.Seq2SeqDecoder(len(target), *sizes)
    )
    # Both end by reading their loss, so the clock includes all of a GPU's work.
    loops: dict[str, Callable[[int], object]] = {
        "stock": lambda n: train_stock(stock, loader, n, target["<bos>"], device),
        "fastgru": lambda n: seq2seq.train_seq2seq(
            ours, data, RATE, n, target, device, progress=False
        ),
    }
    for train in loops.values():
        train(1)  # imports and compiles
    tokens = epochs * int(data.corpus.target_lengths.sum())
    speeds = dict.fromkeys(loops, 0.0)
    for _ in range(ROUNDS):
        for name, train in loops.items():
            start = time.perf_counter()
            train(epochs)
            speeds[name] = max(speeds[name], tokens / (time.perf_counter() - start))
    return speeds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tokens a second of the textbook's recipe.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=100)
    arguments = parser.parse_args()
    print(json.dumps(compare(arguments.device, arguments.epochs)))
