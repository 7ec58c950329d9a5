"""The error of int8 on a trained translator's GRUs, on the calls that translating a file makes.

python -m benchmarks.cpu.trained MODEL SOURCE_LINES
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from seq2seq import Translator

LINES = 200


@torch.no_grad()
def errors(gru: nn.GRU, frozen: nn.GRU, calls: list[tuple]) -> list[float]:
    """Of the outputs of `freeze` and of `quantize_dynamic`, relative to float32's."""
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        theirs = torch.ao.quantization.quantize_dynamic(nn.Sequential(gru), {nn.GRU})[0]
    exact, *rounded = (
        torch.cat([module(*call)[0].data.flatten() for call in calls])
        for module in (gru, frozen, theirs)
    )
    return [float((output - exact).norm() / exact.norm()) for output in rounded]


def main() -> None:
    translator = Translator.load(sys.argv[1], "cpu")
    names = {m: name for name, m in translator.model.named_modules() if isinstance(m, nn.GRU)}
    calls: dict[nn.GRU, list[tuple]] = {gru: [] for gru in names}

    def record(gru: nn.GRU, arguments: tuple, keywords: dict) -> None:
        x, *state = (tensor.clone() for tensor in arguments)
        if "lengths" in keywords:
            x = pack_padded_sequence(x, keywords["lengths"], enforce_sorted=False)
        calls[gru].append((x, *state))

    hooks = [gru.register_forward_pre_hook(record, with_kwargs=True) for gru in names]
    translator.translate(Path(sys.argv[2]).read_text().splitlines()[:LINES])
    for hook in hooks:
        hook.remove()
    for gru, name in names.items():
        frozen = fastgru.freeze(gru, torch.int8)
        ours, theirs = errors(fastgru.revert(gru).eval(), frozen, calls[gru])
        print(f"{name}: int8 {ours:.2%}, quantize_dynamic {theirs:.2%}, ratio {ours / theirs:.2f}")
        print(f"  {frozen}")


if __name__ == "__main__":
    main()
