"""What `seq2seq translate` reads: lines as they arrive, or the source's columns of a table."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from io import BufferedReader
from typing import cast

from seq2seq.messages import NOTES, InputError
from seq2seq.text import MAX_PARAGRAPH
from seq2seq.text.columns import Side, joined
from seq2seq.text.corpus import read_table
from seq2seq.text.files import line_groups
from seq2seq.text.tables import Layout, column_parts

_ROWS_AT_ONCE = 2000


def source_lines(
    file: str | None, name: str, layout: Layout, remembered: tuple[str, str] | None
) -> Iterator[list[str]]:
    """Groups of sources, one for each line or row. A model that joins columns reads them again."""
    joins = remembered and len(column_parts(remembered[0])) > 1
    columns = layout.columns or (remembered if joins else None)
    if columns and file:
        yield from _table_sources(file, replace(layout, columns=columns), columns[0])
        return
    if replace(layout, columns=None) != Layout(encoding=layout.encoding):
        raise InputError("the options for reading a table need a FILE and --columns")
    done = 0
    for lines in _arriving_lines(file, name, layout.encoding):
        if columns:
            side = _numbered(columns[0])
            rows = enumerate((line.split("\t") for line in lines), done + 1)
            lines = [_source(cells, side, columns[0], f"{name}, line {n}") for n, cells in rows]
        done += len(lines)
        yield lines


def _table_sources(file: str, layout: Layout, source: str) -> Iterator[list[str]]:
    """Titles and the header give blank lines, so that the output lines up with the file."""
    # Only the source's names are looked for in a header, since the target's column may be absent.
    table, columns = read_table([file], replace(layout, columns=(source, source)))
    side = columns.find(source) if columns.header else _numbered(source)
    columns.check_formats(side or ())
    sources = [
        _source(cells, side, source, f"{file}, line {line}") if line > columns.header_line else ""
        for line, cells in table.rows
    ]
    for start in range(0, len(sources), _ROWS_AT_ONCE):
        yield sources[start : start + _ROWS_AT_ONCE]


def _numbered(source: str) -> Side | None:
    """The columns, unless a header is needed to find them."""
    parts = column_parts(source)
    numbers = [int(part) - 1 for part in parts if part.isdecimal() and len(part) < 10]
    return tuple(numbers) if len(numbers) == len(parts) and min(numbers) >= 0 else None


def _source(cells: Sequence[str], side: Side | None, source: str, place: str) -> str:
    if side and len(cells) > max(side):
        return joined(cells, side)
    if len(cells) == len(column_parts(source)):  # the source's columns alone
        order = tuple(map(sorted(side).index, side)) if side else tuple(range(len(cells)))
        return joined(cells, order)
    if any(cell.strip() for cell in cells[1:]):
        raise InputError(
            f"{place} has {len(cells)} columns, and {source} is not found among them: give "
            "--columns with the right numbers, or a FILE with a header"
        )
    return "".join(cells)


def _arriving_lines(file: str | None, name: str, encoding: str) -> Iterator[list[str]]:
    """Groups of lines. On a terminal, each follows a prompt."""
    with (
        open(file, "rb") if file else nullcontext(cast(BufferedReader, sys.stdin.buffer)) as stream
    ):
        prompt = "> " if stream.isatty() else ""
        NOTES.write(prompt)
        for lines in line_groups(stream, name, encoding, MAX_PARAGRAPH):
            yield lines
            NOTES.write(prompt if lines else prompt and "\n")
