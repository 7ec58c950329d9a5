"""Lines of a text file or pipe. Only LF ends a line."""

import codecs
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

from seq2seq.messages import InputError

_CHUNK_BYTES = 1 << 17


def line_groups(stream: BufferedIOBase, name: str, encoding: str) -> Iterator[list[str]]:
    """Yield the complete lines that have arrived, without waiting for a pipe to deliver more."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    advice = "save it as UTF-8, or name its encoding with --encoding"
    unfinished, at_end = "", False
    while not at_end:
        chunk = stream.read1(_CHUNK_BYTES)
        at_end = not chunk
        try:
            text = decoder.decode(chunk, final=at_end)
        except UnicodeError:
            raise InputError(f"{name} is not {encoding} text: {advice}") from None
        if "\0" in text:
            raise InputError(f"{name} holds NUL bytes, so it is not {encoding} text: {advice}")
        *lines, unfinished = (unfinished + text.replace("\ufeff", "")).split("\n")
        if at_end and unfinished:
            lines.append(unfinished)
        yield lines


def read_lines(path: Path, encoding: str) -> list[str]:
    with path.open("rb") as stream:
        lines = [line for group in line_groups(stream, str(path), encoding) for line in group]
    if len(lines) == 1 and "\r" in lines[0].strip() and _looks_like_rows(lines[0]):
        raise InputError(f"{path} ends its lines with CR alone: save it with LF or CRLF line ends")
    return lines


def _looks_like_rows(line: str) -> bool:
    """False for a single tab-separated pair that merely has a CR inside a sentence."""
    return line.count("\t") != 1
