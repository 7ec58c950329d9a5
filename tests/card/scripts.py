"""Four users' scripts, each with variable lengths, a short last batch and an evaluation.

tests/card/python -m tests.card.scripts NAME
"""

import random
import sys

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru


def train_and_evaluate(step, batches):
    for batch in batches:
        step(*batch).backward()
    with torch.no_grad():
        for batch in batches[-2:]:
            step(*batch)


def inputs(steps, batch, features, learnt=True):
    return torch.randn(steps, batch, features, device="cuda", requires_grad=learnt)


def tagger():
    gru = fastgru.GRU(100, 256, bidirectional=True, device="cuda")

    def step(batch):
        lengths = [random.randint(3, random.choice([20, 60])) for _ in range(batch)]
        packed = pack_padded_sequence(inputs(max(lengths), batch, 100), lengths, False, False)
        return gru(packed)[0].data.sum()

    train_and_evaluate(step, [(32,)] * 12 + [(11,)])


def forecaster():
    gru = fastgru.GRU(12, 64, 2, device="cuda")
    sizes = [(steps, batch) for batch in (64, 128) for steps in (24, 48, 96, 168)]
    train_and_evaluate(lambda *size: gru(inputs(*size, 12, False))[1].sum(), [*sizes, (168, 37)])


def language_model():
    gru = fastgru.GRU(1024, 1024, 2, dropout=0.3, device="cuda")
    vocabulary = torch.empty(33_000, 1024, device="cuda", requires_grad=True)
    sizes = [(random.randint(60, 80), 40) for _ in range(6)]

    def step(*size):
        target = torch.zeros(size, dtype=torch.int64, device="cuda")
        return fastgru.linear_cross_entropy(gru(inputs(*size, 1024))[0], vocabulary, target)

    train_and_evaluate(step, [*sizes, (9, 40), (70, 10)])


def translator():
    encoder = fastgru.GRU(256, 512, bidirectional=True, device="cuda")
    decoder = fastgru.GRU(256, 512, device="cuda")

    def step(steps, batch):
        lengths = [random.randint(steps // 2, steps) for _ in range(batch)]
        _, state = encoder(inputs(steps, batch, 256), lengths=lengths)
        return decoder(inputs(steps + 1, batch, 256), state[:1])[0].sum()

    train_and_evaluate(step, [(steps, 4096 // steps) for steps in (8, 13, 21, 34, 55)] + [(20, 7)])
    with torch.no_grad():  # beam search, in which sentences end one after another
        for sentences in range(32, 0, -3):
            decoder(inputs(1, 5 * sentences, 256), inputs(1, 5 * sentences, 512))


SCRIPTS = {script.__name__: script for script in (tagger, forecaster, language_model, translator)}

if __name__ == "__main__":
    random.seed(0)
    SCRIPTS[sys.argv[1]]()
