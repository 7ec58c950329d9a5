"""Feed a GRU one frame at a time, as a live audio model does."""

import timeit

import torch

import fastgru

stock, fast = torch.nn.GRU(64, 128), fastgru.GRU(64, 128)
fast.load_state_dict(stock.state_dict())
frames = torch.randn(500, 1, 64).split(1)


@torch.inference_mode()
def stream(gru):
    state = None
    for frame in frames:
        _, state = gru(frame, state)
    return state


def seconds(gru):
    return min(timeit.repeat(lambda: stream(gru), number=1)) / len(frames)


torch.testing.assert_close(stream(fast), stream(stock))
before, after = seconds(stock), seconds(fast)
print(f"{after * 1e6:.1f} us a frame; speed-up: {before / after:.1f}x")
