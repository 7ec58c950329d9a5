"""The order of the kernels and cuDNN where nothing was measured, from the card's own limits."""

from fastgru.backends.gpu.card import Card
from fastgru.backends.interface import Call, on_tensor_cores
from fastgru.backends.registry import KERNELS
from fastgru.dispatch.table import CUDNN, cudnn_persists

ROWWISE_HIDDEN = 128  # one row of this size fills a multiprocessor


def ranked(call: Call, card: Card) -> dict[str, str]:
    """Best first, each with its reason. Those after cuDNN serve where it cannot."""
    tensor_cores = card.arch >= 80 and on_tensor_cores(call.dtype, call.tf32)
    rows, hidden, size = call.batch * call.directions, call.hidden, call.dtype.itemsize
    # `rowwise` holds all weights for each row, so many rows take turns on the card.
    turns = rows * (max(32, hidden) / ROWWISE_HIDDEN) ** 2 / card.processors
    crowded = turns > (1.5 if size == 2 else 2)
    order = sorted(KERNELS, key=lambda name: name == "rowwise" and crowded and tensor_cores)
    # A multiprocessor's share of a step's products, whose tiles have 16 rows or more.
    work = max(16, rows) * hidden * (hidden + call.input_size) * size / card.processors

    winners, reason = ["rowwise"], "it takes fewer launches than cuDNN, and the products are small"
    most = 2**18 if not tensor_cores else 2**20 if cudnn_persists(call) else 6 * 2**20
    if work > most * (2 if call.steps <= 8 else 1):  # over few steps, cuDNN's set-up weighs too
        winners = []  # the products decide, and cuDNN's are tuned for each card
    elif cudnn_persists(call):
        winners = ["cluster"] if crowded or hidden > ROWWISE_HIDDEN else winners
        reason = "its steps are shorter than those of cuDNN's own single launch"
    elif tensor_cores:
        winners = order
    rest = [name for name in order if name not in winners]
    return (
        dict.fromkeys(winners, reason)
        | {CUDNN: "no kernel that is sure to beat it serves this call"}
        | dict.fromkeys(rest, "it is the first that fits, and cuDNN is no option")
    )
