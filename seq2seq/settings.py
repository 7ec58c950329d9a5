"""Everything that shapes a model and its training. Each field is an option of `seq2seq train`."""

from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from seq2seq.messages import InputError

TOKENISERS = ("subwords", "characters", "tokens", "words")
DEFAULT_BEAM, MAX_BEAM = 5, 1000
DEFAULT_LENGTH_PENALTY = 1.0
MAX_WEIGHTS = 500_000_000


def _number(default: float, help: str, *, least: float = 0, below: float) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "below": below})


def _size(default: int, help: str, *, least: int = 1, most: int) -> Any:
    return _number(default, help, least=least, below=most + 1)


def _plain(default: bool | str, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def _choice(*choices: str, help: str) -> Any:
    return field(default=choices[0], metadata={"help": help, "choices": choices})


def flag(name: str, value: object = None) -> str:
    """The option that sets `name`, with `value` if one is given."""
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option}" if value is None else f"--{option} {value}"


@dataclass(frozen=True)
class Settings:
    """The defaults suit a large corpus of sentences. `training.defaults` fits them to others."""

    model: str = _choice("bidirectional", "textbook", help="the architecture")
    attention: bool = _plain(True, "attend to the source (bidirectional model only)")
    embedding: int = _size(256, "embedding size", most=4096)
    hidden: int = _size(384, "decoder size; each encoder direction has half", most=4096)
    layers: int = _size(1, "GRU layers on each side", most=16)
    heads: int = _size(4, "attention heads", most=64)
    ensemble: int = _size(1, "models that train apart and translate together", most=16)
    tokeniser: str = _choice(*TOKENISERS, help="of the source, and of the target unless it is set")
    target_tokeniser: str = _choice(*TOKENISERS, help="of the target")
    keep_case: bool = _plain(False, "tell the source's capitals from its small letters")
    source_subwords: int = _size(6000, "most source subwords", least=0, most=250_000)
    target_subwords: int = _size(4000, "most target subwords", least=0, most=250_000)
    copy: bool = _plain(True, "carry over numbers, unseen names, addresses, emoji and the like")
    pointer: bool = _plain(False, "let the model copy the source's characters")
    made_up: float = _number(0.0, "share of the pairs whose stem is made up in training", below=1)
    split: bool = _plain(True, "translate a line sentence by sentence")
    language: str = _plain("en", "the source's language code, for abbreviations when splitting")
    output_ratio: float = _number(3.0, "most output tokens for each source token", below=10_000)
    patience: int = _size(
        3, "tokens that search allows a hypothesis to catch up", least=0, most=100
    )
    batch_size: int = _size(64, "pairs a step, over all processes", most=65_536)
    rate: float = _number(0.003, "peak learning rate", below=100)
    warmup: float = _number(0.04, "share of the run in which the rate rises", below=1)
    decay: bool = _plain(True, "let the rate fall to zero over the rest of the run")
    beta2: float = _number(0.98, "Adam's decay of squared gradients", below=1)
    weight_decay: float = _number(0.1, "decoupled weight decay", below=100)
    dropout: float = _number(0.3, "dropout probability", below=1)
    token_dropout: float = _number(0.0, "probability of hiding a whole input token", below=1)
    dropout_ramp: int = _size(10, "epochs over which both dropouts rise", least=0, most=1_000_000)
    label_smoothing: float = _number(0.1, "label smoothing", below=1)
    cpu_bfloat16: bool = _plain(True, "train in mixed precision on a CPU that has bfloat16")
    seed: int = _size(0, "seed of weights, split, order and dropout", least=0, most=2**32 - 1)

    def __post_init__(self) -> None:
        for option in fields(self):
            check_setting(option.name, getattr(self, option.name))
        if self.model == "textbook":
            if self.attention:
                raise InputError("the textbook model has no attention: add --no-attention")
        elif self.hidden % 2:
            raise InputError(f"--hidden must be even for two directions, not {self.hidden}")
        elif self.attention and self.embedding % self.heads:
            raise InputError(f"--embedding {self.embedding} is no multiple of --heads {self.heads}")
        characters = self.tokeniser == self.target_tokeniser == "characters"
        if self.pointer and not (characters and self.keep_case and self.attention):
            raise InputError("--pointer needs --tokeniser characters, --keep-case and --attention")
        if self.made_up and not self.pointer:
            raise InputError("--made-up needs --pointer")
        self.check_weights(0, 0)

    def check_weights(self, source_size: int, target_size: int) -> None:
        """Refuse a model that is too large, by a count that errs on the high side."""
        width, hidden = self.embedding, self.hidden
        recurrent = 6 * hidden * (width + 2 * hidden * self.layers)
        dense = 4 * width * (width + hidden) + (
            target_size * hidden if self.model == "textbook" else 0
        )
        weights = self.ensemble * (recurrent + dense + (source_size + target_size) * width)
        if weights > MAX_WEIGHTS:
            raise InputError(
                f"the model would have about {weights:,} weights, and the limit is "
                f"{MAX_WEIGHTS:,}: lower --hidden, --embedding, --layers or the subwords"
            )


def check_setting(name: str, value: Any) -> None:
    option: Any = Settings.__dataclass_fields__.get(name)
    if option is None:
        raise InputError(f"there is no setting {name!r}")
    rule = option.metadata
    valid = type(value) is option.type or (option.type is float and type(value) is int)
    if "choices" in rule:
        valid, wanted = value in rule["choices"], " or ".join(rule["choices"])
    elif "below" in rule:
        valid = valid and rule["least"] <= value < rule["below"]
        wanted = f"at least {rule['least']} and below {rule['below']}"
        if option.type is int:
            wanted = f"a whole number from {rule['least']} to {rule['below'] - 1:,}"
    else:
        wanted = "true or false" if option.type is bool else "text"
    if not valid:
        raise InputError(f"{flag(name)} must be {wanted}, not {value!r:.100}")


def check_search(count: int, beam: int, length_penalty: float) -> None:
    for name, size in (("beam", beam), ("number of hypotheses", count)):
        if not (isinstance(size, Integral) and 1 <= int(size) <= MAX_BEAM):
            raise InputError(f"the {name} must be from 1 to {MAX_BEAM:,}, not {size}")
    if not 0 <= length_penalty <= 5:
        raise InputError(f"the length penalty must be from 0 to 5, not {length_penalty}")


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "textbook": {
        "model": "textbook",
        "attention": False,
        "embedding": 32,
        "hidden": 32,
        "layers": 2,
        "ensemble": 1,
        "tokeniser": "words",
        "copy": False,
        "batch_size": 64,
        "rate": 0.005,
        "warmup": 0.0,
        "decay": False,
        "beta2": 0.999,
        "weight_decay": 0.0,
        "dropout": 0.1,
        "label_smoothing": 0.0,
        "cpu_bfloat16": False,
    },
}
