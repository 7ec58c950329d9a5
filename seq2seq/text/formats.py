"""Tables from JSON, TMX and xlsx."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from io import BufferedReader, BytesIO
from itertools import filterfalse, product
from typing import TYPE_CHECKING, TypeVar
from zipfile import ZipFile

from seq2seq.messages import InputError, require
from seq2seq.text.files import Budget, parsing
from seq2seq.text.header import language_tag
from seq2seq.text.tables import Layout, Row, Table

if TYPE_CHECKING:
    from lxml.etree import _Element as Element
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

Key = TypeVar("Key", str, int)
Records = list[tuple[int, dict[Key, str]]]
"""For each line, unit or row: its number, and its texts by field name or column number."""

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODES = ("bpt", "ept", "it", "ph", "ut", "sub")
_BREAK = re.compile(r"^(x-)?([lpc]b|br|tab)\b|</?(br|p|div|li|td)\b|\\(line|par|tab)\b", re.I)
# NUL, which XML cannot hold, marks a placeholder. Chinese and Japanese take no space there.
_BETWEEN_WORDS = re.compile(r"(?<=[\w.,:;!?])\0+(?=[^\W\u2e80-\u9fff])")
_XLSX_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_", re.I)


def _rows(records: Records[Key], names: list[Key], budget: Budget) -> list[Row]:
    budget.spend(len(records) * len(names))
    return [(line, [texts.get(name, "") for name in names]) for line, texts in records]


def _field_names(records: Records[Key]) -> list[Key]:
    # Records that lack a field say less about the order.
    fullest = sorted(dict.fromkeys(tuple(texts) for _, texts in records), key=len, reverse=True)
    return list(dict.fromkeys(name for names in fullest for name in names))


def read_json(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    """A row for each object, in an array or one after another, and a column for each text."""
    path, records = budget.path, []
    with parsing(path, f"JSON with --encoding {layout.encoding}"):
        for line, value in _json_values(stream.read().decode(layout.encoding)):
            if isinstance(value, list):
                value = {str(column): text for column, text in enumerate(value, 1)}
            if not isinstance(value, dict):
                raise InputError(f"{path}, record {line} is no JSON object: write one for a pair")
            if isinstance(value.get("translation"), dict):  # as Hugging Face writes them
                value = value["translation"]
            records.append((line, dict(_json_texts(value, "", budget))))
    names = _field_names(records)
    if len(records) == 1 and len(names) != 2 and not layout.columns:
        raise InputError(
            f"{path} is one object with {len(names):,} fields of text. Write an object for each "
            "pair, in an array or a line each. If it is one pair, give --columns"
        )
    return Table(_rows(records, names, budget), None if names[:1] == ["1"] else names)


def _json_values(text: str) -> Iterator[tuple[int, object]]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        value, end = decoder.raw_decode(text, start)
        is_table = isinstance(value, list) and any(isinstance(row, dict | list) for row in value)
        yield from enumerate(value, 1) if is_table else [(line, value)]


def _json_texts(value: dict[str, object], prefix: str, budget: Budget) -> Iterator[tuple[str, str]]:
    budget.spend(0, len(prefix) * len(value))
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _json_texts(item, f"{prefix}{key}.", budget)
        elif item is None or isinstance(item, str):  # a null keeps its place among the columns
            yield prefix + key, item or ""


def read_tmx(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    """A column for each language tag, the source's first, and a row for each way to read a unit."""
    require("langcodes", "lxml")
    from langcodes import tag_distance
    from lxml.etree import iterparse

    records: Records[str] = []
    default, stated = "", Counter[str]()
    with parsing(budget.path, "TMX without entity declarations"):
        units = iterparse(stream, tag=("{*}header", "{*}tu"), resolve_entities=False)
        for _, unit in units:
            if unit.tag.endswith("header"):
                default = unit.get("srclang", "")
                continue
            stated[unit.get("srclang", default)] += 1
            variants: dict[str, list[str]] = {}
            for variant in unit.iterchildren("{*}tuv"):
                tag = variant.get(_XML_LANG, variant.get("lang", ""))
                for segment in variant.iterchildren("{*}seg"):
                    variants.setdefault(language_tag(tag) or tag, []).append(_segment_text(segment))
            number = records[-1][0] + 1 if records else 1
            for texts in product(*variants.values()):
                budget.spend(len(texts), sum(map(len, texts)))
                records.append((number, dict(zip(variants, texts, strict=True))))
            unit.clear()
    if not units.root.tag.endswith("tmx"):
        raise InputError(f"{budget.path} is no TMX but {units.root.tag}: export it as TMX or CSV")
    names = _field_names(records)
    if sources := [tag for written, _ in stated.most_common() if (tag := language_tag(written))]:
        if not layout.columns and any(tag_distance(sources[0], tag) > 25 for tag in sources):
            listed = " and ".join(sources[:5])
            raise InputError(f"the units of {budget.path} have srclang {listed}: give --columns")
        names.sort(key=lambda name: min(25, tag_distance(sources[0], language_tag(name) or "und")))
    return Table(_rows(records, names, budget), names, of_languages=True)


def _segment_text(segment: "Element") -> str:
    if not len(segment):
        return segment.text or ""
    text = _BETWEEN_WORDS.sub(" ", "".join(_running_text(segment)))
    return re.sub(" +", " ", text.replace("\0", ""))


def _running_text(element: "Element") -> Iterator[str]:
    """Native codes hold the original document's markup and footnotes, which are no part of it."""
    yield element.text or ""
    for child in element:
        if not isinstance(child.tag, str):  # a comment, a processing instruction or an entity
            if child.tag.__name__ == "Entity":
                raise ValueError(f"it uses {child.text}")
        elif (name := child.tag.rpartition("}")[2]) not in _NATIVE_CODES:
            yield from _running_text(child)
        elif _BREAK.search(f"{child.get('type')} {child.text}"):
            yield " "
        elif name == "ph" and child.get("type") != "index":
            yield "\0"
        yield child.tail or ""


def read_xlsx(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    require("defusedxml", "openpyxl")  # openpyxl refuses entities when defusedxml is there
    from openpyxl import load_workbook

    with parsing(budget.path, "an xlsx workbook"):
        # openpyxl would unpack the parts without a bound, so it gets them unpacked.
        with ZipFile(stream) as packed, ZipFile(parts := BytesIO(), "w") as plain:
            for part in packed.infolist():
                plain.writestr(part.filename, budget.unzip(packed, part))
        with closing(load_workbook(parts, read_only=True, data_only=True)) as book:
            visible = [sheet.title for sheet in book if sheet.sheet_state == "visible"]
            wanted = [layout.sheet] if layout.sheet else visible
            tables = [_sheet_table(sheet, budget) for sheet in book if sheet.title in wanted]
    tables = [table for table in tables if table.rows]
    if len(tables) > 1 or (layout.sheet and not tables):
        titles = ", ".join(book.sheetnames)
        raise InputError(f"{budget.path} has the sheets {titles}: name the corpus with --sheet")
    return tables[0] if tables else Table([])


def _sheet_table(sheet: "Worksheet", budget: Budget) -> Table:
    sheet.reset_dimensions()  # the stated ones may be wrong, or span the whole grid
    records, formatted = [], {}
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [cell for cell in row if cell.value is not None and cell.data_type != "e"]
        texts = {cell.column: _cell_text(cell) for cell in cells}
        budget.spend(0, 8 + len(row) + sum(map(len, texts.values())))  # blanks take time too
        records += [(line, texts)] if texts else []
        for cell in filterfalse(_shows_its_value, cells):
            shown = f"cell {cell.coordinate} has the display format {cell.number_format}"
            formatted[cell.column] = line, shown
    # Tables often stand a column or two from the edge.
    used = _field_names(records)
    columns = list(range(min(used, default=0), max(used, default=0) + 1))
    by_index = {column - columns[0]: cell for column, cell in formatted.items()}
    return Table(_rows(records, columns, budget), formatted=by_index)


def _cell_text(cell: "ReadOnlyCell") -> str:
    if isinstance(cell.value, str):
        text = _XLSX_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), cell.value)
        return re.sub("\r\n?", " ", text)
    text = f"{cell.value:.15g}" if isinstance(cell.value, float) else str(cell.value).upper()
    return text.removesuffix(" 00:00:00")


def _shows_its_value(cell: "ReadOnlyCell") -> bool:
    code = cell.number_format.replace("\\", "").lower()
    if cell.data_type == "d":
        return code == "yyyy-mm-dd" and len(_cell_text(cell)) == len(code)
    return cell.data_type != "n" or code in ("general", "@") or (code == "0" and not cell.value % 1)


READERS = {".json": read_json, ".jsonl": read_json, ".ndjson": read_json}
READERS |= {".tmx": read_tmx, ".xlsx": read_xlsx}
