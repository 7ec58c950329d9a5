"""Batched beam search. With one beam it is greedy search."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seq2seq.models import Model
from seq2seq.text import BOS, EOS


def _steps_between_checks(device: torch.device) -> int:
    """Asking a GPU which sentences have ended means waiting for it, so ask seldom."""
    return 1 if device.type == "cpu" else 8


@torch.inference_mode()
def search(
    model: Model,
    source: Tensor,
    lengths: Tensor,
    limits: Tensor,
    never_emitted: Sequence[int],
    beams: int = 1,
    length_penalty: float = 1.0,
    bos: int = BOS,
    eos: int = EOS,
) -> list[list[int]]:
    """The best translation of each row, without <eos> and of at most `limits[row]` tokens.

    A hypothesis scores its log-probability over `length ** length_penalty`. A sentence is done
    once its best finished hypothesis beats all that are still growing.
    """
    device, sentences, longest = source.device, len(source), int(limits.max())
    check_every = _steps_between_checks(device)
    limits, banned = limits.to(device), torch.tensor(never_emitted, device=device)
    state, memory = model.encode(source, lengths)
    results = torch.full((sentences, longest), eos, device=device)

    # One row for each sentence still in the search. It starts with a single beam.
    rows = torch.arange(sentences, device=device)
    tokens = torch.full((sentences, 1), bos, device=device)
    scores = torch.zeros(sentences, 1, device=device)
    history = tokens.new_empty(sentences, 1, 0)
    best, best_scores = results.clone(), torch.full((sentences,), -torch.inf, device=device)

    for length in range(1, longest + 1):
        logits, state = model.advance(tokens, state, memory)
        log_probabilities = logits.index_fill_(2, banned, -torch.inf).log_softmax(2, torch.float32)
        width, choices = tokens.shape[1], min(beams, logits.shape[2])
        gains, candidates = log_probabilities.topk(choices, sorted=False)
        scores, picks = (scores[..., None] + gains).flatten(1).topk(min(beams, width * choices))
        tokens, parents = candidates.flatten(1).gather(1, picks), picks // choices
        own_row = torch.arange(len(rows), device=device)
        history = torch.cat((history[own_row[:, None], parents], tokens[..., None]), 2)

        penalty = length**length_penalty
        ended = (tokens == eos) | (limits == length)[:, None]
        top_score, top_beam = (scores.masked_fill(~ended, -torch.inf) / penalty).max(1)
        improved = (top_score > best_scores)[:, None]
        best[:, :length] = torch.where(improved, history[own_row, top_beam], best[:, :length])
        best_scores = torch.maximum(best_scores, top_score)
        scores = scores.masked_fill(ended, -torch.inf)
        growing = scores.amax(1) / penalty > best_scores
        # Freezing a done sentence makes its result independent of when it leaves the batch.
        scores = scores.masked_fill(~growing[:, None], -torch.inf)

        state_rows = own_row[:, None] * width + parents
        if length % check_every == 0 or length == longest:
            kept = growing.nonzero()[:, 0]
            if len(kept) < len(rows):
                results[rows] = best
                if not len(kept):
                    break
                live = rows, tokens, scores, history, best, best_scores, limits, state_rows
                rows, tokens, scores, history, best, best_scores, limits, state_rows = (
                    tensor.index_select(0, kept) for tensor in live
                )
                memory = tuple(tensor.index_select(0, kept) for tensor in memory)
        state = state.index_select(1, state_rows.flatten())

    return [row[: [*row, eos].index(eos)] for row in results.tolist()]
