"""Drawn pairs, written by other libraries with drawn variations, read back the same."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
from xml.etree import ElementTree

import openpyxl
import pytest
import xlsxwriter

from seq2seq import read_corpus

WORDS = ["gate", "früh", "門", "привет", "مرحبا", "😀", "7", "3.5", "=1+1", "R&D", "<b>", "a,b"]
WORDS += ["c;d", "it's", "#1", "\\n"]
WORDS += ['"so"', '5"', "{x}", "[sound]", "_x", "50%"]
HEADERS = [("en", "de"), ("English", "German"), ("en-US", "es-419"), ("eng_Latn", "zho_Hans")]
HEADERS += [("src", "tgt"), ("sourceString", "targetString"), ("text_en", "text_pt_BR")]


def draw_pairs(draw):
    def sentence():
        return " ".join(["Some", *draw.choices(WORDS, k=draw.randint(2, 7))]) + draw.choice(".!?")

    return [(sentence(), sentence()) for _ in range(draw.randint(5, 40))]


def broken(draw, text, line_break="\n"):
    return text.replace(" ", line_break, 1) if draw.random() < 0.2 else text


def draw_rows(draw, pairs, line_break="\n"):
    """A table with or without a header. A header allows keys before the sides."""
    rows = [[broken(draw, side, line_break) for side in pair] for pair in pairs]
    if draw.random() < 0.3:
        return rows
    rows.insert(0, list(draw.choice(HEADERS)))
    if draw.random() < 0.5:
        rows = [[f"msg_{n}" if n else "id", *row] for n, row in enumerate(rows)]
    if draw.random() < 0.3:
        rows = [[*row[:-1], "", row[-1]] for row in rows]
    return rows


def write_delimited(draw, pairs):
    suffix, delimiter = draw.choice([(".csv", ","), (".csv", ";"), (".csv", "\t"), (".tsv", "\t")])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL][: 1 + (suffix == ".csv")])
    style = {"quoting": quoting, "lineterminator": draw.choice(["\n", "\r\n"])}
    csv.writer(text := io.StringIO(), delimiter=delimiter, **style).writerows(
        draw_rows(draw, pairs)
    )
    return suffix, text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig"]))


def write_anki(draw, pairs):
    name, delimiter = draw.choice([("tab", "\t"), ("Semicolon", ";"), ("|", "|")])
    markup, deck = draw.random() < 0.5, draw.random() < 0.5

    def field(text):
        if markup:
            first, rest = (ElementTree.Element(tag) for tag in ("b", "div"))
            first.text, _, rest.text = text.partition(" ")
            text = "".join(ElementTree.tostring(part).decode() for part in (first, rest))
        return text + draw.choice(["", "[sound:a1.mp3]"])

    text = io.StringIO()
    text.write(f"#separator:{name}\n#html:{json.dumps(markup)}\n" + "#deck column:1\n" * deck)
    rows = ([*["My deck"] * deck, *map(field, pair)] for pair in pairs)
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return ".txt", text.getvalue().encode()


def write_json(draw, pairs):
    names, parent = draw.choice(HEADERS), draw.choice([None, "translation", "text", "list"])
    records = []
    for number, pair in enumerate(pairs):
        fields = [(name, broken(draw, side)) for name, side in zip(names, pair, strict=True)]
        texts = dict(draw.sample(fields, 2) if number else fields)
        records.append({"id": number, "checked": True} | ({parent: texts} if parent else texts))
    records = pairs if parent == "list" else records
    style = {"ensure_ascii": draw.random() < 0.5, "indent": draw.choice([None, 2, "\t"])}
    values = draw.choice([[records], records])
    text = "\n".join(json.dumps(value, **style) for value in values)
    return draw.choice([".json", ".jsonl"]), text.encode(draw.choice(["utf-8", "utf-8-sig"]))


def write_tmx(draw, pairs):
    def add(parent, tag, text=None, tail=None, **attributes):
        child = ElementTree.SubElement(parent, tag, attributes)
        child.text, child.tail = text, tail
        return child

    root = ElementTree.Element("tmx", draw.choice([{}, {"xmlns": "http://www.lisa.org/tmx14"}]))
    in_header = draw.random() < 0.5
    add(root, "header", srclang=draw.choice(["en", "EN-US"]) if in_header else "*all*")
    body = add(root, "body")
    for pair in pairs:
        unit = add(body, "tu", **({} if in_header else {"srclang": "en"}))
        add(unit, "note", "No text.")
        tags = draw.choice(["en", "en-US", "EN-gb", "en_US"]), draw.choice(["de", "de-DE", "deu"])
        for tag, text in draw.sample(list(zip(tags, pair, strict=True)), 2):
            first, second, rest = text.split(" ", 2)
            segment = add(add(unit, "tuv", **{"xml:lang": tag}), "seg", first)
            match draw.randrange(5):
                case 0:
                    segment.text = text
                case 1:
                    add(segment, "ph", tail=f"{second} {rest}", type="lb")
                case 2:
                    add(segment, "bpt", "{\\b ", f" {second}", i="1")
                    add(segment, "ept", "}", f" {rest}", i="1")
                case 3:
                    add(add(segment, "ph", "{", f" {second} {rest}", type="fnote"), "sub", "Note.")
                case 4:
                    add(add(segment, "hi", " ", f" {rest}"), "it", "<i>", second, pos="begin")
    encoding = draw.choice(["utf-8", "utf-16", "gb18030", "iso-8859-1"])
    return ".tmx", ElementTree.tostring(root, encoding, xml_declaration=True)


def write_xlsx(draw, pairs):
    options = {"strings_to_formulas": False, "constant_memory": draw.random() < 0.5}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as book:
        sheet, top, left = book.add_worksheet(), draw.randrange(3), draw.randrange(3)
        for line, row in enumerate(draw_rows(draw, pairs, draw.choice(["\r\n", "\r", "\n"])), top):
            sheet.write_row(line, left, row)
        hidden = book.add_worksheet()
        hidden.write_row(0, 0, ["draft", "done"])
        hidden.hide()
    if draw.random() < 0.3:
        openpyxl.load_workbook(content).save(content := io.BytesIO())
    return ".xlsx", content.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"corpus/{name}", content)
    return packed.getvalue()


@pytest.mark.parametrize("write", [write_delimited, write_anki, write_json, write_tmx, write_xlsx])
def test_drawn_pairs_come_back(tmp_path, write):
    packers = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    for seed in range(40):
        pairs = draw_pairs(draw := random.Random(seed))
        suffix, content = write(draw, pairs)
        packing = draw.choice([*packers, ".zip", "", ""])
        path = tmp_path / f"{seed}{suffix}{packing}"
        path.write_bytes(
            packers[packing](content) if packing in packers else zipped(path.stem, content)
        )
        assert read_corpus(path).pairs == pairs, path.name
