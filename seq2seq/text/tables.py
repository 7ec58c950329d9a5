"""Rows of tab-separated text and of CSV."""

import csv
import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from seq2seq.messages import InputError
from seq2seq.text.files import MAX_FILE_BYTES, Budget

Row = tuple[int, list[str]]
"""A line number and its cells. With tuples of cells, garbage collection takes quadratic time."""

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";"}
_SAMPLE_ROWS = 1000
_ANKI_SEPARATORS = DELIMITERS | {"pipe": "|", "colon": ":", "space": " "}
_ANKI_LINE = re.compile(r"#(separator|html|columns|tags|deck|notetype|\w+ column):([^\r]*)")
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *"((?:[^"]++|"")*+)" *(?![^\t\r\n])')
_HTML_BREAK = re.compile(r"</?(br|div|p|li|td|tr|hr|h\d)\b[^<>]*>|&nbsp;", re.I)
_HTML_MARKUP = re.compile(r"<(style|script|rt|rp)\b[^<>]*>[^<]*|<[/!]?[a-z-][^<>]*>", re.I)


@dataclass(frozen=True)
class Layout:
    """How to read a corpus. What is None is worked out from the file."""

    columns: tuple[str, str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    quotes: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter not in (None, *DELIMITERS):
            raise InputError(f"the delimiter is {' or '.join(DELIMITERS)}, not {self.delimiter!r}")
        if self.columns:
            object.__setattr__(self, "columns", tuple(map(str, self.columns)))


def column_parts(side: str) -> list[str]:
    """The numbers or names in one side of --columns. "C++" is one name."""
    return [part.strip() for part in re.split(r"(?<=[^+])\+(?=[^+])", side)]


class Table(NamedTuple):
    rows: list[Row]
    names: list[str] | None = None
    """The columns' names, in a format that states them."""
    of_languages: bool = False
    """Whether the format says that every column is a language."""
    even: bool = False
    """Whether a row that is wider than the others has been split inside a sentence."""
    formatted: Mapping[int, tuple[int, str]] = {}
    """By column, the last cell that a spreadsheet shows differently: its line and its format."""


def delimited(lines: list[str], budget: Budget, is_csv: bool, layout: Layout) -> Table:
    name, delimiter = str(budget.path), DELIMITERS.get(layout.delimiter or "")
    comments = list(takewhile(lambda line: line.startswith("#"), lines))
    anki = {found[1]: found[2] for found in map(_ANKI_LINE.match, comments) if found}
    lines[: len(comments)] = ["" if _ANKI_LINE.match(line) else line for line in comments]
    if stated := anki.get("separator"):
        delimiter = delimiter or _ANKI_SEPARATORS.get(stated.strip().lower(), stated[0])
        budget.spend(sum(line.count(delimiter) for line in lines))
    if is_csv and lines and lines[0].strip() in ("sep=,", "sep=;"):  # Excel's own hint
        delimiter, lines[0] = delimiter or lines[0].strip()[-1], ""
    is_csv = is_csv or delimiter in (",", ";")
    delimiter = delimiter or (_csv_delimiter(lines, name) if is_csv else "\t")
    quotes = layout.quotes
    if quotes is None:
        quotes = is_csv or bool(anki) or _has_csv_quotes(lines, name, ask=not layout.delimiter)
    plain = enumerate((line.split(delimiter) for line in lines), 1)
    rows = _unquoted(lines, delimiter, name) if quotes else plain
    return _anki_notes(rows, anki, delimiter) if anki else Table(list(rows), even=is_csv)


def _anki_notes(rows: Iterable[Row], options: dict[str, str], delimiter: str) -> Table:
    """Notes as Anki exports them. `options` are the #key:value lines at the top."""
    metadata = {value.strip() for key, value in options.items() if key.endswith(" column")}

    def text(column: int, cell: str) -> str:
        cell = re.sub(r"\[sound:[^][]*\]", "", cell)
        if options.get("html", "").strip().lower() == "true":
            cell = html.unescape(_HTML_MARKUP.sub("", _HTML_BREAK.sub(" ", cell)))
        return "" if str(column) in metadata else re.sub(" +", " ", cell)

    notes = [(line, [text(*cell) for cell in enumerate(cells, 1)]) for line, cells in rows if cells]
    names = [text(*cell) for cell in enumerate(options.get("columns", "").split(delimiter), 1)]
    return Table(notes, names if any(names) else None)


def usual_width(rows: Iterable[Row]) -> tuple[int, int]:
    """The commonest number of cells among rows with two or more, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], -item[0]), default=(0, 0))


def is_table(lines: list[str], suffix: str) -> bool:
    """Whether nearly every line has several cells."""
    head = [line for line in lines[:_SAMPLE_ROWS] if line.strip()]
    if suffix == ".csv":
        return any(_support(head, delimiter) > 0.8 * len(head) for delimiter in DELIMITERS.values())
    return sum("\t" in line.strip() for line in head) > 0.8 * len(head)


def _support(lines: list[str], delimiter: str) -> int:
    """How many of the first rows `delimiter` splits alike."""
    rows: list[Row] = []
    with suppress(InputError):  # with the right delimiter, reading the whole file raises it again
        rows.extend(islice(_unquoted(lines, delimiter, ""), _SAMPLE_ROWS))
    return usual_width(rows)[1]


def _csv_delimiter(lines: list[str], name: str) -> str:
    support = {key: _support(lines, delimiter) for key, delimiter in DELIMITERS.items()}
    best, second, _ = sorted(support, key=support.__getitem__, reverse=True)
    if support[best] == support[second] > 0:
        raise InputError(f"{name} could be split at {best}s or at {second}s: give --delimiter")
    return DELIMITERS[best] if support[best] else ","


def _unquoted(lines: list[str], delimiter: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES // 2 - 1)  # a long cell costs its row, not the file
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start}: not valid CSV ({error}). Put quotes around a cell that holds "
            "a quote or a line break, and double each quote inside it, or give --no-quotes"
        ) from None


def _has_csv_quotes(lines: list[str], name: str, ask: bool) -> bool:
    """Whether tab-separated text is quoted as CSV is, or its quotes belong to the sentences."""
    if not (quotes := sum(line.count('"') for line in lines)):
        return False
    # A match with a tab and a line break is a quotation that runs on over several pairs.
    quoted = [c for c in _QUOTED_CELL.findall("\n".join(lines)) if not ("\t" in c and "\n" in c)]
    literal = quotes - sum(2 + cell.count('"') for cell in quoted)
    # Without a doubled quote, a tab or a line break, quotes around a cell may be its own.
    needed = sum(bool(re.search('["\t\r\n]', cell)) for cell in quoted)
    if needed and not literal:
        return True
    # Spreadsheets quote a cell for its commas, and some programs quote every cell.
    for_commas = not literal and all("," in cell for cell in quoted)
    if ask and (2 * needed > literal or len(quoted) > max(3, literal / 2) or for_commas):
        raise InputError(
            f"{name} has cells in quotes, which may or may not belong to the sentences: give "
            "--quotes to remove them, or --no-quotes to keep them"
        )
    return False
