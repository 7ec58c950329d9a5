"""The functions of *Dive into Deep Learning*'s chapter, on the shared reader, loop and search."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fastgru
from seq2seq.batches import Batch, Sentences
from seq2seq.messages import InputError, note
from seq2seq.models.textbook import ReadersModel, TextbookModel
from seq2seq.search import search
from seq2seq.text import EOS
from seq2seq.text.corpus import Layout, read_corpus
from seq2seq.text.words import Vocab, split_words
from seq2seq.training.loop import EpochResult, Loop, Schedule
from seq2seq.training.optimiser import Optimiser
from seq2seq.training.step import GraphedStep, Step, with_fresh_leaves

DEMO_PAIRS = Path(__file__).parent / "data" / "model_written_en_fr.txt"


class ShuffledBatches:
    """X, X_valid_len, Y, Y_valid_len in a fresh order at each pass, cut from whole tensors."""

    def __init__(self, corpus: Batch, batch_size: int, truncated: int) -> None:
        self.corpus, self.batch_size, self.truncated = corpus, batch_size, truncated

    def __len__(self) -> int:
        return math.ceil(len(self.corpus.source) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.corpus.source), device=self.corpus.source.device)
        parts = (tensor.index_select(0, order).split(self.batch_size) for tensor in self.corpus)
        return map(Batch, *parts)

    def for_training(self, device: torch.device) -> "ShuffledBatches":
        """On `device`, without the steps that are padding in every row."""
        X, X_valid_len, Y, Y_valid_len = self.corpus
        corpus = X[:, : X_valid_len.max()], X_valid_len, Y[:, : Y_valid_len.max()], Y_valid_len
        return ShuffledBatches(_on_device(corpus, device), self.batch_size, self.truncated)


def _on_device(batch: Iterable[Tensor], device: torch.device) -> Batch:
    return Batch(*(tensor.to(device) for tensor in batch))


def _check_positive(**arguments: int) -> None:
    for name, value in arguments.items():
        if value < 1:
            raise InputError(f"{name} must be at least 1, not {value}")


def load_data_nmt(
    batch_size: int,
    num_steps: int,
    num_examples: int | None = 600,
    path: str | Path | None = None,
    *,
    layout: Layout | None = None,
) -> tuple[ShuffledBatches, Vocab, Vocab]:
    """Batches and vocabularies of the first `num_examples` pairs of `path` (None: all of them).

    Without a path, the pairs are the model-written English-French ones that ship with the package.
    """
    _check_positive(batch_size=batch_size, num_steps=num_steps)
    if num_examples is not None:
        _check_positive(num_examples=num_examples)
    corpus = read_corpus([DEMO_PAIRS if path is None else path], layout)
    if corpus.skipped:
        note(corpus.summary())
    pairs = corpus.pairs[:num_examples]
    tensors: list[Tensor] = []
    vocabs, cut = [], np.zeros(len(pairs), bool)
    for sentences in zip(*pairs, strict=True):
        vocabs.append(Vocab.learn(sentences))
        encoded = vocabs[-1].encode(list(sentences))
        cut |= [len(row) > num_steps for row in encoded]
        fitted = Sentences([*row[:num_steps][:-1], EOS] for row in encoded)
        tensors += fitted.padded(np.arange(len(pairs)), num_steps)
    if truncated := int(cut.sum()):
        note(f"cut {truncated:,} of {len(pairs):,} pairs to {num_steps} tokens, <eos> included")
    return ShuffledBatches(Batch(*tensors), batch_size, truncated), vocabs[0], vocabs[1]


def train_seq2seq(
    net: nn.Module,
    data_iter: Any,
    lr: float,
    num_epochs: int,
    tgt_vocab: Vocab,
    device: torch.device | str,
    *,
    progress: bool = True,
) -> list[EpochResult]:
    """Go on training `net` by teacher forcing, and return each epoch's loss and speed."""
    _check_positive(num_epochs=num_epochs)
    if not 0 <= lr < math.inf:
        raise InputError(f"lr must be finite and not negative, not {lr}")
    if not len(data_iter):
        raise InputError("data_iter holds no batches")
    device = torch.device(device)
    model = _as_model(net.to(device).train(), tgt_vocab)
    own_data = isinstance(data_iter, ShuffledBatches)
    num_steps = (data_iter.corpus if own_data else next(iter(data_iter)))[2].shape[1]
    model.zero_grad()
    graphed = False
    if own_data and isinstance(model, TextbookModel):
        data_iter = data_iter.for_training(device)
        graphed = _capturable(model, data_iter.corpus)
    model = with_fresh_leaves(model) if graphed else model
    # The book differentiates the sum of MaskedSoftmaxCELoss, which matters to clipping.
    step = (GraphedStep if graphed else Step)(model, Optimiser(model, divisor=num_steps))

    def epoch(*_: int) -> tuple[int, Iterator[Batch]]:
        return len(data_iter), (_on_device(batch, device) for batch in data_iter)

    loop = Loop(step, epoch, Schedule(lr, num_epochs))
    history = [result for result in loop.run(progress) if result]
    if progress:
        speed = sum(epoch.tokens for epoch in history) / sum(epoch.seconds for epoch in history)
        note(f"loss {history[-1].loss:.3f} nats a token, {speed:,.0f} tokens/s on {device}")
    return history


def _as_model(net: Any, tgt_vocab: Vocab, save_attention: bool = False) -> Any:
    if TextbookModel.serves(net):
        return TextbookModel(net, tgt_vocab["<bos>"])
    return ReadersModel(net, tgt_vocab["<bos>"], save_attention)


def _capturable(model: TextbookModel, corpus: Batch) -> bool:
    """Stock's GRU needs the lengths on the host, and a graph cannot wait for them."""
    return corpus.source.is_cuda and explain_encoder(model.encoder, corpus).backend != "torch"


def explain_encoder(encoder: Any, batch: Batch) -> Any:
    """Which of fastgru's backends serves a `Seq2SeqEncoder` on this batch, and why."""
    embedded = encoder.embedding(batch.source.t())
    return fastgru.explain(encoder.rnn, embedded, lengths=batch.source_lengths)


def predict_seq2seq(
    net: nn.Module,
    src_sentence: str,
    src_vocab: Vocab,
    tgt_vocab: Vocab,
    num_steps: int,
    device: torch.device | str,
    save_attention_weights: bool = False,
) -> tuple[str, list[Any]]:
    """Translate the whole sentence greedily into at most `num_steps` tokens.

    The list holds the decoder's `attention_weights` after each step, if asked for and it has any.
    """
    _check_positive(num_steps=num_steps)
    model = _as_model(net.to(device).eval(), tgt_vocab, save_attention_weights)
    source = src_vocab[[*split_words(src_sentence), "<eos>"]]
    (tokens,) = search(
        model,
        torch.tensor([source], device=device),
        torch.tensor([len(source)]),
        torch.tensor([num_steps]),
        never_emitted=tgt_vocab[["<pad>", "<bos>"]],
        bos=tgt_vocab["<bos>"],
        eos=tgt_vocab["<eos>"],
    )
    attention = model.attention[: len(tokens) + 1] if isinstance(model, ReadersModel) else []
    return " ".join(tgt_vocab.to_tokens(tokens)), attention


def bleu(pred_seq: str, label_seq: str, k: int) -> float:
    """The book's sentence BLEU over n-grams up to `k`, or up to the prediction's length."""
    _check_positive(k=k)
    prediction, label = pred_seq.split(), label_seq.split()
    if not prediction:
        return 0.0
    score = math.exp(min(0, 1 - len(label) / len(prediction)))
    for n in range(1, min(k, len(prediction)) + 1):
        predicted = _ngrams(prediction, n)
        score *= ((predicted & _ngrams(label, n)).total() / predicted.total()) ** 0.5**n
    return score


def _ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
