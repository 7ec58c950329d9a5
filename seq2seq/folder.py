"""The model folder: what its files are called, and how each is checked and atomically replaced."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seq2seq.messages import InputError
from seq2seq.settings import MAX_WEIGHTS, Settings
from seq2seq.text.codec import CONVENTIONS, Codec
from seq2seq.text.tables import Layout

FORMAT = 3
_NOT_IN_FORMAT_1: dict[str, Any] = {
    "copy": False,
    "split": False,
    "patience": 0,
    "cpu_bfloat16": False,
}
_MOST_BYTES = {"config": 100_000, "text": 100_000_000, "tensors": 13 * MAX_WEIGHTS}


class Config(NamedTuple):
    settings: Settings
    digests: dict[str, str]
    """The SHA-256 of each tokeniser's file."""
    seal: str | None
    """A digest of all this, which the weights' checksum includes. None in format 1."""
    columns: tuple[str, str] | None = None
    """The --columns that the corpus was read with."""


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
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged or belongs to something else: {error}") from error


def _read(path: Path, kind: str) -> bytes:
    """Never mapped: Windows cannot replace a mapped file."""
    if path.stat().st_size > _MOST_BYTES[kind] or not path.is_file():
        raise ValueError(f"it is no plain file of at most {_MOST_BYTES[kind]:,} bytes")
    return path.read_bytes()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(tensors: dict[str, Tensor], facts: str) -> str:
    digest = hashlib.sha256(facts.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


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
        """Refuse to overwrite trained weights, or another program's files of the same names."""
        started = self.config.exists() and self.read_config()
        if self.model.exists() or (started and self._has_trained()):
            raise InputError(
                f"{self.path} already holds a model: add --resume to go on, or choose another --out"
            )
        if started:
            return  # a run that died before its first step may start again
        texts = [self.path / name for name in Codec.file_names(settings)]
        for file in (self.checkpoint, self.metrics, self.plot, *texts):
            if file.exists():
                raise InputError(f"training would overwrite {file}: choose another --out")

    def _has_trained(self) -> bool:
        return self.checkpoint.exists() and bool(self.read_tensors(self.checkpoint)[0]["steps"])

    def create(self, settings: Settings, codec: Codec, columns: tuple[str, str] | None) -> None:
        self.checkpoint.unlink(missing_ok=True)
        texts = dict(zip(Codec.file_names(settings), codec.to_bytes(), strict=True))
        digests = {name: _sha256(content) for name, content in texts.items()}
        config = {"format": FORMAT, "settings": asdict(settings), "sha256": digests}
        config |= {"columns": columns} if columns else {}
        write_atomically(self.config, json.dumps(config, indent=2).encode() + b"\n")
        for name, content in texts.items():
            write_atomically(self.path / name, content)

    def read_config(self) -> Config:
        if not self.config.exists():
            raise InputError(f"{self.path} is not a model folder: it has no {self.config.name}")
        with reading(self.config):
            config = json.loads(_read(self.config, "config"))
            if config["format"] == 1:
                stored = config["settings"]
                since = _NOT_IN_FORMAT_1 | {"target_tokeniser": stored["tokeniser"]}
                return Config(Settings(**stored, **since), {}, None)
            if config["format"] <= FORMAT:
                seal = _sha256(json.dumps(config, sort_keys=True).encode())
                columns = Layout(config.get("columns")).columns
                return Config(Settings(**config["settings"]), dict(config["sha256"]), seal, columns)
        raise InputError(
            f"{self.path} has format {config['format']}, and this release reads up to format "
            f"{FORMAT}: upgrade fastgru"
        )

    def read_codec(self) -> Codec:
        settings, digests, seal, _ = self.read_config()
        parts: dict[str, Any] = {}
        for name in Codec.file_names(settings):
            if name == CONVENTIONS and name not in digests:  # formats 1 and 2 have none
                continue
            with reading(self.path / name):
                stored = _read(self.path / name, "text")
                if seal and _sha256(stored) != digests.get(name):
                    raise ValueError(f"its checksum is not the one in {self.config.name}")
                parts |= Codec.part_from_bytes(name, stored, settings)
        return Codec(**parts)

    def write_tensors(self, path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        from safetensors.torch import save

        # Copies, since the weights of a small model and of cuDNN's GRU share one buffer.
        apart = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        text = json.dumps(facts)
        metadata = {"seq2seq": text, "sha256": _checksum(apart, text)}
        write_atomically(path, save(apart, metadata | {"config": self.read_config().seal or ""}))

    def read_tensors(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        from safetensors.torch import load

        seal = self.read_config().seal
        with reading(path):
            content = _read(path, "tensors")
            tensors = load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            metadata = header["__metadata__"]
            if seal or "sha256" in metadata:
                if metadata["sha256"] != _checksum(tensors, metadata["seq2seq"]):
                    raise ValueError("its checksum does not match")
            elif not all(_looks_trained(name, tensor) for name, tensor in tensors.items()):
                raise ValueError("it holds values that training never gives")
            facts = json.loads(metadata["seq2seq"])
        if seal and metadata.get("config") != seal:
            raise InputError(
                f"{self.config} is damaged or changed since {path} was saved: undo any edit"
            )
        return tensors, facts


def remembered_columns(*folders: str | Path | None) -> tuple[str, str] | None:
    """The --columns of the first of these folders in which training has started."""
    started = [Folder(path) for path in folders if path and Folder(path).config.exists()]
    return started[0].read_config().columns if started else None


def _looks_trained(name: str, tensor: Tensor) -> bool:
    """For format 1, which has no checksum: no value is absurd, and no row of weights is zeros."""
    zeroed = tensor.dim() == 2 and name != "moments" and not tensor.any(1).all()
    return bool(tensor.dtype == torch.float32 and (tensor.abs() < 1e12).all() and not zeroed)
