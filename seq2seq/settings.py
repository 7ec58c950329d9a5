"""Everything that shapes a model and its training. Each field is an option of `seq2seq train`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from seq2seq.messages import InputError


def _option(default: Any, help: str, *, least: float = 0, below: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "below": below})


def _choice(*choices: str, help: str) -> Any:
    return field(default=choices[0], metadata={"help": help, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    model: str = _choice("bidirectional", "textbook", help="the architecture")
    attention: bool = _option(True, "attend to the source (bidirectional model only)")
    embedding: int = _option(256, "embedding size", least=1)
    hidden: int = _option(384, "decoder size; each encoder direction has half", least=1)
    layers: int = _option(1, "GRU layers on each side", least=1)
    heads: int = _option(4, "attention heads", least=1)
    tokeniser: str = _choice("subwords", "words", help="subwords, or lowercased whole words")
    source_subwords: int = _option(6000, "most source subwords, beyond single characters")
    target_subwords: int = _option(4000, "most target subwords, beyond single characters")
    batch_size: int = _option(64, "pairs a step, over all processes", least=1)
    rate: float = _option(0.003, "peak learning rate")
    warmup: float = _option(0.04, "share of the run in which the rate rises", below=1)
    decay: bool = _option(True, "let the rate fall to zero over the rest of the run")
    beta2: float = _option(0.98, "Adam's decay of squared gradients", below=1)
    weight_decay: float = _option(0.1, "decoupled weight decay")
    dropout: float = _option(0.3, "dropout probability", below=1)
    dropout_ramp: int = _option(10, "epochs over which dropout rises (bidirectional model only)")
    label_smoothing: float = _option(0.1, "label smoothing", below=1)
    seed: int = _option(0, "seed of weights, split, order and dropout", below=2**32)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, rule = getattr(self, option.name), option.metadata
            if "choices" in rule:
                valid, wanted = value in rule["choices"], " or ".join(rule["choices"])
            else:
                valid, wanted = rule["least"] <= value < rule["below"], f"at least {rule['least']}"
                wanted += f" and below {rule['below']}" if rule["below"] < math.inf else ""
            if not valid:
                raise InputError(f"{flag(option.name)} must be {wanted}, not {value}")
        if self.model == "textbook":
            if self.attention:
                raise InputError("the textbook model has no attention: add --no-attention")
        elif self.hidden % 2:
            raise InputError(f"--hidden must be even for two directions, not {self.hidden}")
        elif self.attention and self.embedding % self.heads:
            raise InputError(f"--embedding {self.embedding} is no multiple of --heads {self.heads}")


PRESETS = {
    "default": Settings(),
    "textbook": Settings(
        model="textbook",
        attention=False,
        embedding=32,
        hidden=32,
        layers=2,
        tokeniser="words",
        rate=0.005,
        warmup=0.0,
        decay=False,
        beta2=0.999,
        weight_decay=0.0,
        dropout=0.1,
        label_smoothing=0.0,
    ),
}
DEFAULT_EPOCHS = 12
DEFAULT_BEAM = 5
DEFAULT_LENGTH_PENALTY = 1.0
