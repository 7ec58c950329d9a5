"""Batched beam search. With one beam it is greedy search."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seq2seq.models import Model
from seq2seq.text import BOS, EOS

_NATS_FOR_AN_UNPLACED_SLOT = 4.0
_BLOCK = 64


class Found(NamedTuple):
    tokens: list[int]
    """Without <eos>."""
    score: float
    cut: bool
    """Whether it reached its limit instead of <eos>."""


class Slots(NamedTuple):
    """Tokens that a translation may have as often as its source does, and no more often."""

    tokens: Tensor
    counts: Tensor
    """(sentences, slots)"""
    required: Tensor | bool = True
    """For each slot, whether a translation that leaves it out is penalised."""


def _steps_between_checks(device: torch.device) -> int:
    """Asking a GPU which sentences have ended means waiting for it, so ask seldom."""
    return 1 if device.type == "cpu" else 8


def log_probabilities(logits: Tensor, banned: Tensor) -> Tensor:
    return logits.index_fill_(2, banned, -torch.inf).log_softmax(2, torch.float32)


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` over the last of three axes, in any order.

    On a CPU that is slow and `amax` is fast, so look only into the blocks with the largest maxima.
    """
    blocks = x.shape[2] // _BLOCK
    if not x.is_cpu or blocks < 4 * count:
        return x.topk(count, sorted=False)
    maxima = x[..., : blocks * _BLOCK].unflatten(2, (blocks, _BLOCK)).amax(3)
    starts = maxima.topk(count, sorted=False).indices[..., None] * _BLOCK
    rest = torch.arange(blocks * _BLOCK, x.shape[2]).expand(*x.shape[:2], -1)
    places = torch.cat(((starts + torch.arange(_BLOCK)).flatten(2), rest), 2)
    values, picks = x.gather(2, places).topk(count, sorted=False)
    return values, places.gather(2, picks)


@torch.inference_mode()
def search(
    model: Model,
    source: Tensor,
    lengths: Tensor,
    limits: Tensor,
    never_emitted: Sequence[int],
    beams: int = 1,
    length_penalty: float = 1.0,
    *,
    count: int = 1,
    patience: int = 0,
    slots: Slots | None = None,
    bos: int = BOS,
    eos: int = EOS,
) -> list[list[Found]]:
    """Up to `count` translations of each row, best first, of at most `limits[row]` tokens.

    A hypothesis scores its log-probability over `length ** length_penalty`. A sentence is done
    once `count` finished hypotheses beat all that are still growing, even if those gained
    `patience` more tokens for free. Without patience, short translations win too often.
    """
    device, sentences = source.device, len(source)
    check_every, longest = _steps_between_checks(device), int(limits.max())
    limits, banned = limits.to(device), torch.tensor(never_emitted, device=device)
    state, memory = model.encode(source, lengths)
    results: list[list[Found]] = [[] for _ in range(sentences)]

    # One row for each sentence still in the search. It starts with a single beam.
    rows = torch.arange(sentences, device=device)
    tokens = torch.full((sentences, 1), bos, device=device)
    scores = torch.zeros(sentences, 1, device=device)
    history = tokens.new_empty(sentences, 1, 0)
    owed = slots.counts[:, None] if slots else history
    best = tokens.new_empty(sentences, count, 0)
    best_scores = torch.full((sentences, count), -torch.inf, device=device)

    for length in range(1, longest + 1):
        logits, state = model.advance(tokens, state, memory)
        gains = log_probabilities(logits, banned)
        if slots:
            gains[..., slots.tokens] = gains[..., slots.tokens].masked_fill(owed <= 0, -torch.inf)
            gains[..., eos] -= _NATS_FOR_AN_UNPLACED_SLOT * ((owed > 0) & slots.required).any(2)
        width, choices = tokens.shape[1], min(beams, logits.shape[2])
        gains, candidates = largest(gains, choices)
        scores, picks = (scores[..., None] + gains).flatten(1).topk(min(beams, width * choices))
        tokens, parents = candidates.flatten(1).gather(1, picks), picks // choices
        own = torch.arange(len(rows), device=device)[:, None]
        history = torch.cat((history[own, parents], tokens[..., None]), 2)
        if slots:
            owed = owed[own, parents] - (tokens[..., None] == slots.tokens).long()

        penalty = length**length_penalty
        ended = (tokens == eos) | (limits == length)[:, None]
        finished = torch.cat((best_scores, scores.masked_fill(~ended, -torch.inf) / penalty), 1)
        best_scores, ranks = (x[:, :count] for x in finished.sort(descending=True, stable=True))
        best = torch.cat((torch.nn.functional.pad(best, (0, 1), value=eos), history), 1)[own, ranks]
        scores = scores.masked_fill(ended, -torch.inf)
        growing = scores.amax(1) / (length + patience) ** length_penalty > best_scores[:, -1]
        # Freezing a done sentence makes its result independent of when it leaves the batch.
        scores = scores.masked_fill(~growing[:, None], -torch.inf)

        state_rows = own * width + parents
        if length % check_every == 0 or length == longest:
            kept = growing.nonzero()[:, 0]
            if len(kept) < len(rows):
                done = (tensor[~growing].tolist() for tensor in (rows, best, best_scores, limits))
                for row, *found in zip(*done, strict=True):
                    results[row] = _unpadded(*found, eos=eos)
                if not len(kept):
                    break
                live = rows, tokens, scores, history, owed, best, best_scores, limits, state_rows
                rows, tokens, scores, history, owed, best, best_scores, limits, state_rows = (
                    tensor.index_select(0, kept) for tensor in live
                )
                memory = tuple(tensor.index_select(0, kept) for tensor in memory)
        state = state.index_select(1, state_rows.flatten())

    return results


def _unpadded(rows: list[list[int]], scores: list[float], limit: int, *, eos: int) -> list[Found]:
    rows = [row[: [*row, eos].index(eos)] for row in rows]
    found = [Found(row, score, len(row) == limit) for row, score in zip(rows, scores, strict=True)]
    return found[:1] + [other for other in found[1:] if other.score > -torch.inf]
