"""The bytes and lines of a file, an archive or a pipe, within limits. Only LF ends a line."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader, BytesIO
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from seq2seq.messages import InputError, require

MAX_LINE, MAX_FILE_BYTES = 1_000_000, 1 << 32
_BASE_BUDGET, _BUDGET_PER_BYTE, _MAX_BUDGET, _CELL_COST = 10_000_000, 500, 1 << 34, 50
_CHUNK_BYTES, _CELLS_PER_MEMBER = 1 << 17, 100
_NO_CORPUS = re.compile(r"(^|/)([_.]|readme|license|$)[^/]*$", re.I)
_UNREAD = {".7z", ".arrow", ".docx", ".ods", ".parquet", ".pdf", ".tar", ".tgz", ".xls", ".zip"}
_OTHER_FORMATS = {
    rb"(?=<)(?s:.*)<tmx[\s>]": "TMX: give it a name that ends in .tmx",
    rb"(?=<)(?s:.*)<xliff[\s>]": "XLIFF: convert it with Translate Toolkit's xliff2po and po2csv",
    rb"<\?xml[^\t]*\n": "XML: export it as TMX, CSV or xlsx",
    rb'(#.*\n|msgctxt .*\n|\s)*msgid "': "gettext PO: convert it with Translate Toolkit's po2csv",
    rb"\xde\x12\x04\x95|\x95\x04\x12\xde": "gettext MO: convert it with msgunfmt, then po2csv",
}


class Budget:
    """How much a file may yield: an amount that grows with its size on disk."""

    def __init__(self, path: Path) -> None:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        self.path, self.spent = path, 0
        size = size if path.is_file() else MAX_FILE_BYTES  # a pipe has no size
        self.limit = min(_MAX_BUDGET, _BASE_BUDGET + _BUDGET_PER_BYTE * size)

    def spend(self, cells: int, characters: int = 0) -> None:
        self.spent += _CELL_COST * cells + characters
        if self.spent > self.limit:
            raise InputError(
                f"{self.path} expands to more than its limit of {self.limit:,} characters, where "
                f"a cell counts as {_CELL_COST}: unpack it, or save its pairs as plain text"
            )

    def read(self, stream: IO[bytes]) -> bytes:
        """All of a stream. Each delimiter, tag or entity costs a parser as much as a cell."""
        content = BytesIO()
        while chunk := stream.read(_CHUNK_BYTES):
            self.spend(len(chunk) - len(chunk.translate(None, b"\t\n,;<[{&")), len(chunk))
            content.write(chunk)
        return content.getvalue()


class BudgetedZip(ZipFile):
    """An archive whose members are paid for each time that they are opened."""

    def __init__(self, file: Path | IO[bytes], budget: Budget) -> None:
        super().__init__(file)
        self.budget = budget

    def open(self, name: str, *_: object) -> BytesIO:  # type: ignore[override]
        if self.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # others: no bound
            path = self.budget.path
            raise InputError(f"{path} is zipped with another method than deflate: unpack it")
        self.budget.spend(_CELLS_PER_MEMBER)
        with super().open(name) as stream:
            return BytesIO(self.budget.read(stream))


def line_groups(
    stream: BufferedIOBase, name: str, encoding: str, longest: int = MAX_LINE
) -> Iterator[list[str]]:
    """Yield the complete lines that have arrived, without waiting for a pipe to deliver more."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    unfinished, count, at_end = "", 0, False
    while not at_end:
        chunk = stream.read1(_CHUNK_BYTES)
        at_end = not chunk
        try:
            text = decoder.decode(chunk, final=at_end)
        except UnicodeError:
            example = "utf-16" if chunk[:2] in (b"\xff\xfe", b"\xfe\xff") else "cp1252"
            raise InputError(
                f"{name} is not {encoding} text: save it as UTF-8, or name its encoding, as in "
                f"--encoding {example}. An archive or a workbook is known by the ending of its name"
            ) from None
        *lines, unfinished = (unfinished + text.replace("\ufeff", "")).split("\n")
        if at_end and unfinished:
            lines.append(unfinished)
        for index, line in enumerate([*lines, unfinished]):
            if len(line.removesuffix("\r")) > longest:
                yield lines[:index]
                raise InputError(
                    f"{name}, line {count + index + 1} is longer than the limit of {longest:,} "
                    "characters. Only LF ends a line"
                )
        count += len(lines)
        yield lines


def read_lines(stream: BufferedReader, name: str, encoding: str) -> list[str]:
    # Dropping a byte-order mark and NULs lets the patterns match UTF-16 too.
    start = stream.peek()[:8192].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    for pattern, form in _OTHER_FORMATS.items():
        if re.match(pattern, start):
            raise InputError(f"{name} is {form}")
    lines = [line for group in line_groups(stream, name, encoding) for line in group]
    # A single tab-separated pair may have a CR inside a sentence.
    if len(lines) == 1 and "\r" in lines[0].strip() and lines[0].count("\t") != 1:
        raise InputError(f"{name} ends its lines with CR alone: save it with LF or CRLF line ends")
    return lines


@contextmanager
def parsing(name: object, form: str) -> Iterator[None]:
    """Name the file behind whatever a library raises on its content."""
    try:
        yield
    except (InputError, ModuleNotFoundError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        cause = error.__cause__ or error  # openpyxl wraps what goes wrong, our own refusals too
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"{name} is damaged or is not {form}: {cause}") from error


def unpacked(path: Path, budget: Budget) -> tuple[BufferedReader, str]:
    """A stream of the content, and the suffix that tells its format."""
    name, suffix, content = path.name, path.suffix.lower(), None
    if suffix == ".zip":
        with parsing(path, "a zip archive"), BudgetedZip(path, budget) as archive:
            members = [one for one in archive.namelist() if not _NO_CORPUS.search(one)]
            if len(members) != 1:
                listed = ", ".join(members[:5]) or "no corpus"
                raise InputError(f"{path} holds {listed}: unpack it, and name the corpus in it")
            name, content = members[0], archive.read(members[0])
    elif suffix in (".gz", ".bz2", ".xz", ".zst"):
        require("xopen")
        from xopen import xopen

        with parsing(path, f"a {suffix} file"), xopen(path, "rb", threads=0) as stream:
            name, content = path.stem, budget.read(stream)
    if (suffix := Path(name).suffix.lower()) in _UNREAD:
        raise InputError(f"{path} holds {suffix} data: unpack it, or export it as CSV or xlsx")
    return path.open("rb") if content is None else BufferedReader(BytesIO(content)), suffix
