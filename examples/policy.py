"""Train a recurrent policy on rollouts in which episodes end and begin at any step."""

import timeit

import torch

import fastgru

stock, fast = torch.nn.GRU(32, 64), fastgru.GRU(32, 64)
fast.load_state_dict(stock.state_dict())
observations, first_state = torch.randn(128, 16, 32), torch.randn(1, 16, 64)
episode_starts = torch.rand(128, 16) < 0.05


def step_by_step():
    """With nn.GRU, the rollout is cut up so that the state can be cleared."""
    state, features = first_state, []
    for observation, starts in zip(observations, episode_starts, strict=True):
        output, state = stock(observation[None], state.masked_fill(starts[:, None], 0))
        features.append(output)
    return torch.cat(features)


def in_one_call():
    return fast(observations, first_state, reset=episode_starts)[0]


def seconds(features):
    return min(timeit.repeat(lambda: features().square().mean().backward(), number=2))


torch.testing.assert_close(in_one_call(), step_by_step())
print(f"speed-up of an update: {seconds(step_by_step) / seconds(in_one_call):.1f}x")
