"""The model folder: what its files are called, and how each is read and atomically replaced."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from seq2seq.messages import InputError
from seq2seq.settings import Settings
from seq2seq.text.subwords import Subwords
from seq2seq.text.words import Vocab

FORMAT = 1
Tokeniser = Subwords | Vocab
_TOKENISERS: dict[str, type[Tokeniser]] = {"subwords": Subwords, "words": Vocab}
_SIDES = ("source", "target")


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever this is cut short, `path` keeps its old content."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file behind whatever its parser raises."""
    from safetensors import SafetensorError

    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{path} is damaged or belongs to something else: {error}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    from safetensors.torch import save

    # Copies, since the weights of a small model and of cuDNN's GRU share one buffer.
    apart = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    write_atomically(path, save(apart, {"seq2seq": json.dumps(facts)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import safe_open

    with reading(path), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, json.loads((file.metadata() or {}).get("seq2seq", "{}"))


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.model = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.plot = self.path / "training.png"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, which would mix their files with ours. A killed run lets go."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is training in {self.path}") from None
        with held:
            yield

    def check_unused(self, settings: Settings) -> None:
        """Refuse to overwrite a model, or another program's files of the same names."""
        if self.model.exists():
            raise InputError(
                f"{self.path} already holds a model: add --resume to go on, or choose another --out"
            )
        if self.config.exists():
            self.read_settings()  # a run that died before its first model may start again
            return
        for file in (self.checkpoint, self.metrics, self.plot, *self._tokeniser_files(settings)):
            if file.exists():
                raise InputError(f"training would overwrite {file}: choose another --out")

    def create(self, settings: Settings, tokenisers: tuple[Tokeniser, Tokeniser]) -> None:
        self.checkpoint.unlink(missing_ok=True)
        config = {"format": FORMAT, "settings": asdict(settings)}
        write_atomically(self.config, json.dumps(config, indent=2).encode() + b"\n")
        for file, tokeniser in zip(self._tokeniser_files(settings), tokenisers, strict=True):
            write_atomically(file, tokeniser.to_bytes())

    def read_settings(self) -> Settings:
        if not self.config.exists():
            raise InputError(f"{self.path} is not a model folder: it has no {self.config.name}")
        with reading(self.config):
            config = json.loads(self.config.read_bytes())
            if config["format"] > FORMAT:
                raise InputError(
                    f"{self.path} has format {config['format']}, and this release reads up to "
                    f"format {FORMAT}: upgrade fastgru"
                )
            return Settings(**config["settings"])

    def read_tokenisers(self, settings: Settings) -> tuple[Tokeniser, Tokeniser]:
        def read(file: Path) -> Tokeniser:
            with reading(file):
                return _TOKENISERS[settings.tokeniser].from_bytes(file.read_bytes())

        source, target = self._tokeniser_files(settings)
        return read(source), read(target)

    def _tokeniser_files(self, settings: Settings) -> list[Path]:
        return [self.path / (side + _TOKENISERS[settings.tokeniser].suffix) for side in _SIDES]
