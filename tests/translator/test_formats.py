import bz2
import datetime
import gzip
import json
import lzma
import zipfile

import openpyxl
import pytest
import xlsxwriter

from seq2seq import InputError, Layout, read_corpus

PAIRS = [("Go.", "Va !"), ('=1+1 is "two".', "<deux> & c'est tout.")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS).encode()
JSONL = "".join(
    json.dumps({"id": number, "translation": {"en": source, "fr": target}}) + "\n"
    for number, (source, target) in enumerate(PAIRS)
).encode()
TMX = b"""<?xml version="1.0"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="EN"/><body>
<tu><tuv xml:lang="fr"><seg>Va !</seg></tuv><tuv xml:lang="en"><seg>G<hi>o</hi>.</seg></tuv></tu>
<tu><tuv xml:lang="en"><seg>=1+1 is "two".</seg></tuv>
<tuv xml:lang="fr"><note>no</note><seg>&lt;deux&gt; &amp; c'est tout.</seg></tuv></tu>
</body></tmx>"""


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, **layout):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        return read_corpus([tmp_path / name], Layout(**layout)).pairs

    return read


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    {"a.txt": TSV, "a.jsonl": JSONL, "a.tmx": TMX}.items(),
    ids=["tsv", "jsonl", "tmx"],
)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.items(),
)
def test_every_form_gives_the_same_pairs(read, name, content, suffix, pack):
    assert read(name + suffix, pack(content)) == PAIRS


def test_fields_are_matched_by_name(read):
    lines = b'{"fr": "Va !", "en": "Go."}\n\n{"en": "Hi.", "fr": null}\n{"en": 7, "fr": "sept"}'
    assert read("a.jsonl", lines, columns=("en", "fr")) == [("Go.", "Va !"), ("7", "sept")]


@pytest.mark.parametrize("first", [b'{"en": null, "fr": "x"}', b'{"fr": "x"}'])
def test_a_record_that_lacks_a_side_does_not_turn_the_corpus_round(read, first):
    assert read("a.jsonl", first + b"\n" + JSONL) == PAIRS


@pytest.mark.parametrize("columns", [(1, 2), ("source", "target")])
def test_nested_fields_do_not_displace_a_records_own(read, columns):
    records = [{"meta": {"source": "a book"}, "source": s, "target": t} for s, t in PAIRS]
    assert read("a.json", json.dumps(records).encode(), columns=columns) == PAIRS


def test_references_in_a_list_are_not_passed_over(read):
    records = [{"src": s, "mt": f"not {t}", "refs": [t]} for s, t in PAIRS]
    with pytest.raises(InputError, match=r"2 \(mt\), 3 \(refs.1\)"):
        read("a.json", json.dumps(records).encode())
    assert read("a.json", columns=("src", "refs.1")) == PAIRS


def test_a_list_for_each_side_is_no_list_of_pairs(read):
    sides = [[f"{word} {n}." for n in range(40)] for word in ("Room", "Salle")]
    with pytest.raises(InputError, match="more than two columns"):
        read("a.json", json.dumps(sides).encode())


def test_a_zip_archive_with_one_corpus(read, tmp_path):
    write_zip(tmp_path / "a.zip", {"_about.txt": "credits", "fra.txt": TSV})
    assert read("a.zip") == PAIRS
    write_zip(tmp_path / "b.zip", {"a.en": "Go.", "a.fr": "Va !"})
    with pytest.raises(InputError, match=r"a\.en, a\.fr: unpack"):
        read("b.zip")


def test_a_workbook(read, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["My phrases"], [], ["English", "French"], *PAIRS, [7, "sept"]]:
        workbook.active.append([None, *row])
    workbook.active["B5"].data_type = "s"  # text, though it starts like a formula
    workbook.create_sheet("Empty")
    workbook.save(tmp_path / "a.xlsx")
    assert read("a.xlsx") == [*PAIRS, ("7", "sept")]

    workbook.create_sheet("More").append(["Hi.", "Salut."])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="--sheet"):
        read("a.xlsx")
    assert read("a.xlsx", sheet="More") == [("Hi.", "Salut.")]


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (12, "0", "12"),
        (datetime.date(2020, 3, 5), "yyyy-mm-dd", "2020-03-05"),
        (datetime.date(2020, 3, 5), "d mmmm yyyy", None),
        (0.5, "0%", None),
        (7, "000", None),
        (12.5, "0", None),
    ],
)
def test_a_cell_is_read_as_it_shows_or_refused(read, tmp_path, value, form, shown):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b", value], book.add_format({"num_format": form}))
    assert read("a.xlsx") == [("a", "b")]
    if shown:
        assert read("a.xlsx", columns=(3, 1)) == [(shown, "a")]
    else:
        with pytest.raises(InputError, match=f"cell C1 has the display format {form}"):
            read("a.xlsx", columns=(3, 1))


def memory(*units, srclang="en"):
    """A unit is its attributes, then a language and a segment for each variant."""
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    body = "".join(f"<tu {u[0]}>{''.join(map(variant, u[1::2], u[2::2]))}</tu>" for u in units)
    return f'<tmx><header srclang="{srclang}"/><body>{body}</body></tmx>'.encode()


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('one<ph x="1"/>two', "one two"),
        ("one <ph>{1}</ph> two<ph/>.", "one two."),
        ("one<ut>&lt;br/&gt;</ut>two", "one two"),
        ('un<bpt i="1">&lt;b&gt;</bpt>done<ept i="1">&lt;/b&gt;</ept>', "undone"),
        ("你<ph/>好<!-- no text -->。", "你好。"),
    ],
)
def test_native_codes_leave_words_whole_and_apart(read, segment, text):
    assert read("a.tmx", memory(("", "en", segment, "fr", "a"))) == [(text, "a")]


def test_a_memory_with_three_languages_and_two_translations(read):
    content = memory(("", "en-US", "a", "de-DE", "b", "fr-FR", "c", "fr-FR", "d"))
    with pytest.raises(InputError, match=r"1 \(en-US\), 2 \(de-DE\), 3 \(fr-FR\)"):
        read("a.tmx", content)
    assert read("a.tmx", columns=("en", "fr")) == [("a", "c"), ("a", "d")]
    assert read("a.tmx", columns=("German", "en_us")) == [("b", "a")]


def test_regions_are_one_side_unless_a_unit_has_both(read):
    units = [("", "en-US", "a", "de", "b"), ("", "de", "d", "en-GB", "c")]
    assert read("a.tmx", memory(*units)) == [("a", "b"), ("c", "d")]
    assert read("a.tmx", columns=("en-GB", "de")) == [("c", "d")]
    both = ("", "en-US", "e", "en-GB", "f")
    assert read("a.tmx", memory(both, srclang="en-GB")) == [("f", "e")]
    for columns in (None, ("en", "de")):
        with pytest.raises(InputError, match=r"more than.*en-US.*en-GB"):
            read("a.tmx", memory(*units, both), columns=columns)
    with pytest.raises(InputError, match="more than two"):
        read("a.tmx", memory(("", "en", "a", "zh-CN", "b"), ("", "en", "c", "zh-TW", "d")))


def test_a_rare_language_is_a_side_too(read):
    with pytest.raises(InputError, match="more than two"):
        read("a.tmx", memory(("", "en", "a", "aaa", "b", "de", "c")))


def test_tags_that_are_not_valid_stay_apart(read):
    units = [("", "EN-GB", "a", "DA-01", "b"), ("", "EN-GB", "c", "EL-01", "d")]
    with pytest.raises(InputError, match="more than two"):
        read("a.tmx", memory(*units))
    assert read("a.tmx", columns=("en", "DA-01")) == [("a", "b")]


def test_a_units_own_source_language_counts(read):
    unit = ("en", "a", "de", "b")
    assert read("a.tmx", memory(('srclang="de-AT"', *unit))) == [("b", "a")]
    with pytest.raises(InputError, match=r"srclang de and en.*--columns"):
        read("a.tmx", memory(('srclang="de"', *unit), ("", *unit)))


def test_an_anki_export_names_its_columns(read):
    text = "#separator:comma\n#tags column:3\n#columns:Back,Front,Tags\n<a>,b&amp;,verbs\n"
    assert read("a.txt", text.encode()) == [("b&amp;", "<a>")]
    assert read("a.csv", b"#deck:Numbers\n#1;one\n") == [("#1", "one")]


WIDE = [f"f{number}" for number in range(250)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt.gz", b"\n" * 1_000_000),
        ("a.txt.zip", b"a" * 30_000_000),
        ("a.txt.gz", b"#html:true\n" + (b"&a" * 1000 + b"\tb\n") * 1000),
        ("a.jsonl.gz", json.dumps(dict.fromkeys(WIDE, "a")).encode() + b"\n{}" * 100_000),
        ("a.json.gz", json.dumps({"a" * 1_000_000: dict.fromkeys(WIDE, "a")}).encode()),
        ("a.tmx.gz", memory(["", *(x for name in WIDE for x in (name, "a"))], *[[""]] * 10_000)),
        ("a.tmx", memory(["", *(x for name in WIDE * 2 for x in (name, "a"))])),
    ],
    ids=["blank lines", "characters", "entities", "fields", "names", "languages", "translations"],
)
def test_a_small_file_yields_little(read, tmp_path, name, content):
    if name.endswith(".zip"):
        write_zip(tmp_path / name, {"a.txt": content})
    else:
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match="expands to more than its limit"):
        read(name)


@pytest.mark.parametrize(
    ("column", "text"), [(1, "a" * 30_000), (16_383, "a")], ids=["long", "XFD"]
)
def test_a_small_workbook_yields_little(read, tmp_path, column, text):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column(0, column, [text] * 2000)
    with pytest.raises(InputError, match="expands to more than its limit"):
        read("a.xlsx")


def edit_workbook(path, old, new):
    """A workbook of one long sheet, with a replacement in its list of sheets."""
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write_column(0, 0, ["Go."] * 2000)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    write_zip(path, parts | {"xl/workbook.xml": parts["xl/workbook.xml"].replace(old, new)})


def test_a_sheet_is_paid_for_each_time_it_is_named(read, tmp_path):
    again = b'<sheet name="Old" sheetId="2" state="hidden" r:id="rId1"/>' * 100
    edit_workbook(tmp_path / "a.xlsx", b"</sheets>", again + b"</sheets>")
    with pytest.raises(InputError, match="expands to more than its limit"):
        read("a.xlsx")


@pytest.mark.filterwarnings("error")
def test_strict_open_xml_is_refused_by_name(read, tmp_path):
    usual, strict = (
        b"schemas.openxmlformats.org/officeDocument/2006",
        b"purl.oclc.org/ooxml/officeDocument",
    )
    edit_workbook(tmp_path / "a.xlsx", usual, strict)
    with pytest.raises(InputError, match="Strict Open XML"):
        read("a.xlsx")


@pytest.mark.parametrize("name", ["a.zip", "a.xlsx"])
def test_a_zip_that_cannot_be_unpacked_within_a_bound_is_refused(read, tmp_path, name):
    write_zip(tmp_path / name, {"[Content_Types].xml": TSV}, zipfile.ZIP_BZIP2)
    with pytest.raises(InputError, match="another method than deflate: unpack"):
        read(name)


def test_entities_are_not_resolved(read, tmp_path):
    (tmp_path / "other.txt").write_text("elsewhere")
    for value in (f'SYSTEM "{(tmp_path / "other.txt").as_uri()}"', '"inline"'):
        declared = TMX.replace(b'SYSTEM "tmx14.dtd"', f"[<!ENTITY e {value}>]".encode())
        with pytest.raises(InputError, match="without entity declarations"):
            read("a.tmx", declared.replace(b"Va !", b"&e;"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", gzip.compress(TSV, mtime=0)[:-9], "damaged or is not a .gz file"),
        ("a.xlsx", TSV, "damaged or is not an xlsx workbook"),
        ("a.tar.gz", gzip.compress(TSV, mtime=0), "holds .tar data"),
        ("a.parquet", b"PAR1", "holds .parquet data"),
        ("a.jsonl", b'{"en": "Go."}\n{"en": }', "damaged or is not JSON.*line 2"),
        ("a.json", b'[{"en": "Go.", "fr": "Va !"}, 7]', "record 2 is no JSON object"),
        ("a.json", b'{"cat": "chat", "dog": "chien", "cow": "vache"}', "one object with 3 fields"),
        ("a.json", b'{"name": "a", "by": "b", "data": [["c", "d"]]}', "one object with 4 fields"),
        ("a.jsonl", b'{"en": "\\ud800", "fr": "a"}', "half a character"),
        ("a.jsonl", b"[" * 100_000, "is not JSON"),
        ("a.jsonl", b'{"src": "a b", "mt": "c d", "ref": "e f"}\n' * 2, r"2 \(mt\), 3 \(ref\)"),
        ("a.jsonl", b'{"p": "a b", "q": "c d", "r": "e f"}\n' * 2, "more than two columns"),
        ("a.txt", TSV.decode().encode("utf-16"), "--encoding utf-16"),
        ("a.po", b'# French\nmsgid ""\nmsgstr ""\n', "gettext PO.*po2csv"),
        ("a.gmo", b"\xde\x12\x04\x95\0\0\0\0", "gettext MO.*msgunfmt"),
        (
            "a.xlf",
            '<?xml version="1.0"?>\n<xliff version="1.2">'.encode("utf-16"),
            "XLIFF.*xliff2po",
        ),
        ("a.xml", TMX, r"is TMX.*\.tmx"),
        ("a.tmx", b"<xliff/>", "no TMX but xliff"),
    ],
    ids=range(18),
)
def test_the_real_cause_is_named(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)
