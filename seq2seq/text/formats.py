"""Tables from JSON, TMX and xlsx."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from io import BufferedReader
from itertools import filterfalse, product
from typing import TYPE_CHECKING, TypeVar

from seq2seq.messages import InputError, require
from seq2seq.text.files import Budget, BudgetedZip, parsing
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
_NATIVE_CODES = ("{*}bpt", "{*}ept", "{*}it", "{*}ph", "{*}ut", "{*}sub")
_BREAK = re.compile(r"^(x-)?([lpc]b|br|tab)\b|</?(br|p|div|li|td)\b|\\(line|par|tab)\b", re.I)
# U+FFFC, Unicode's stand-in for an object, marks a placeholder. Chinese and Japanese take no space.
_BETWEEN_WORDS = re.compile(r"(?<=[\w.,:;!?])\ufffc+(?=[^\W\u2e80-\u9fff])")
_XLSX_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_", re.I)


def _rows(records: Records[Key], names: Sequence[Key], budget: Budget) -> list[Row]:
    budget.spend(len(records) * len(names))
    return [(line, [texts.get(name, "") for name in names]) for line, texts in records]


def _field_names(records: Records[str]) -> list[str]:
    # Records that lack a field say less about the order.
    fullest = sorted(dict.fromkeys(tuple(texts) for _, texts in records), key=len, reverse=True)
    return list(dict.fromkeys(name for names in fullest for name in names))


def read_json(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    """A row for each object, in an array or one after another, and a column for each text."""
    path, records = budget.path, []
    with parsing(path, f"JSON with --encoding {layout.encoding}"):
        for line, value in _json_values(stream.read().decode(layout.encoding)):
            if isinstance(value, dict) and isinstance(value.get("translation"), dict):
                value = value["translation"]  # as Hugging Face writes them
            if not isinstance(value, dict | list):
                raise InputError(f"{path}, record {line} is no JSON object: write one for a pair")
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


def _json_texts(value: dict | list, prefix: str, budget: Budget) -> Iterator[tuple[str, str]]:
    """A record's own texts, then the nested ones. A null keeps its place among the columns."""
    items = list(value.items() if isinstance(value, dict) else enumerate(value, 1))
    budget.spend(0, len(prefix) * len(items))
    yield from ((f"{prefix}{k}", item or "") for k, item in items if isinstance(item, str | None))
    for key, item in items:
        if isinstance(item, dict | list):  # a list may be long, and two items show what it holds
            nested = item[:2] if isinstance(item, list) else item
            yield from _json_texts(nested, f"{prefix}{key}.", budget)


def read_tmx(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    """A column for each language tag, the source's first, and a row for each way to read a unit."""
    require("langcodes", "lxml")
    from langcodes import tag_distance
    from lxml.etree import Entity, iterparse

    records: Records[str] = []
    default, stated = "", Counter[str]()
    with parsing(budget.path, "TMX without entity declarations"):
        units = iterparse(stream, tag=("{*}header", "{*}tu"), resolve_entities=False)
        for _, unit in units:
            if unit.tag.endswith("header"):
                default = unit.get("srclang", "")
                continue
            for entity in unit.iter(Entity):
                raise ValueError(f"it uses {entity.text}")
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
    """The running text. Native codes hold the original document's markup and footnotes."""
    if not len(segment):
        return segment.text or ""
    for code in list(segment.iter(_NATIVE_CODES)):
        is_break = _BREAK.search(f"{code.get('type')} {code.text}")
        is_placeholder = code.tag.endswith("ph") and code.get("type") != "index"
        code.clear(keep_tail=True)
        code.text = " " if is_break else "\ufffc" if is_placeholder else ""
    text = _BETWEEN_WORDS.sub(" ", segment.xpath("string()"))
    return re.sub(" +", " ", text.replace("\ufffc", ""))


def read_xlsx(stream: BufferedReader, budget: Budget, layout: Layout) -> Table:
    require("defusedxml", "openpyxl")  # openpyxl refuses entities when defusedxml is there
    from openpyxl.reader.excel import ExcelReader

    # openpyxl warns about styles and names, which it would lose in saving.
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)
    with parsing(budget.path, "an xlsx workbook without a password"), quiet:
        reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
        reader.archive = BudgetedZip(stream, budget)
        reader.read()
        if not (sheets := reader.wb.worksheets):
            raise ValueError("no sheet was found. Save Strict Open XML as an ordinary workbook")
        named = [sheet for sheet in sheets if sheet.title == layout.sheet]
        wanted = named if layout.sheet else [one for one in sheets if one.sheet_state == "visible"]
        tables = [table for sheet in wanted if (table := _sheet_table(sheet, budget)).rows]
    if len(tables) > 1 or (layout.sheet and not tables):
        titles = ", ".join(reader.wb.sheetnames)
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
    used = {column for _, texts in records for column in texts}
    columns = range(min(used, default=0), max(used, default=0) + 1)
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
