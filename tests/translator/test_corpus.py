import csv
import io
import random
import unicodedata

import pytest

from seq2seq import InputError
from seq2seq.text import MAX_SENTENCE
from seq2seq.text.corpus import hold_out, read_corpus
from seq2seq.text.files import line_groups
from seq2seq.text.tables import Layout

PAIRS = [
    ("Go.", "Va !"),
    ('"Stop," he said.', "« Arrête », dit-il."),
    ("Hi; bye.", "Salut; adieu."),
]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
COMMAS = 'Go.,Va !\n"""Stop,"" he said.","« Arrête », dit-il."\nHi; bye.,Salut; adieu.\n'
SEMICOLONS = 'Go.;Va !\n"""Stop,"" he said.";« Arrête », dit-il.\n"Hi; bye.";"Salut; adieu."\n'


@pytest.fixture
def read(tmp_path):
    def read(*contents, suffix=".txt", **layout):
        paths = [tmp_path / f"side{number}{suffix}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_corpus(paths, Layout(**layout))

    return read


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip("\n"),
        lambda text: "\n" + text.replace("\n", "\n \n\n"),
        lambda text: "My phrases\n" + text,
        lambda text: unicodedata.normalize("NFD", text),
    ],
    ids=["clean", "bom", "crlf", "no final newline", "blank rows", "title", "decomposed"],
)
@pytest.mark.parametrize(
    ("suffix", "text"), [(".txt", TSV), (".csv", COMMAS), (".CSV", SEMICOLONS)]
)
def test_everyday_variations_give_the_same_pairs(read, save, suffix, text):
    assert read(save(text), suffix=suffix).pairs == PAIRS


def test_a_column_of_credits_is_ignored(read):
    assert read(TSV.replace("\n", "\tCC-BY 2.0 (France) #12\n")).pairs == PAIRS


@pytest.mark.parametrize("character", "\r\v\f\x1c\x85\u2028\u2029")
def test_only_lf_ends_a_line(read, character):
    expected = [(f"a{character}b", "c"), ("d", "e")]
    assert read(f"a{character}b\tc\nd\te\n").pairs == expected
    assert read(f"a{character}b\nd\n", "c\ne\n").pairs == expected


@pytest.mark.parametrize(
    "header",
    [
        *("English\tFrench", "en\tfr", "EN-us\tpt_BR", "Source text\tTarget text", "eng\t中文"),
        *("en\tkin", "de\tfr", "English words/sentences\tFrench words/sentences", "src\ttgt"),
        *("source\treference", "Front\tBack", "sentence1\tsentence2", "0\t1"),
        *("Deutsch (CH)\tfrançais:", "text_en\ttext_fr", "eng_Latn\tkin_Latn"),
        "lummi_sentence\tenglish_sentence",
        *(
            "en-US\tes-419",
            "sourceString\ttargetString",
            "Word\tTranslation",
            "de-CH-1996\tzh-Hant-TW",
        ),
    ],
)
def test_a_header_is_no_pair(read, header):
    corpus = read(f"Phrases\t\n{header}\n{TSV}")
    assert (corpus.pairs, corpus.skipped) == (PAIRS, {"title": [1], "header": [2]})
    assert read(f"{header}\n{TSV}", header=False).pairs[0] == tuple(header.split("\t"))


@pytest.mark.parametrize(
    "first",
    [
        ("No", "No"),
        ("Hi", "Salut"),
        ("English.", "Anglais."),
        ("Yes", "Oui"),
        ("English", "anglais"),
    ],
)
def test_a_short_first_pair_is_no_header(read, first):
    text = "\t".join(first) + "\n" + TSV
    assert read(text).pairs == [first, *PAIRS]
    assert read(text, header=True).pairs == PAIRS


def test_spreadsheet_preambles(read):
    assert read("sep=;\n" + SEMICOLONS, suffix=".csv").pairs == PAIRS
    assert read("Phrases, part 2\n\nen,fr\n" + COMMAS, suffix=".csv", header=True).pairs == PAIRS
    assert read(f"en,fr\n{COMMAS}" * 2, suffix=".csv").pairs == PAIRS * 2


GLOSSARY = [("house", "casa"), ("my", "mi"), ("cat", "gato"), ("dog", "perro"), ("bread", "pan")]


@pytest.mark.parametrize("header", ["", "en,es\n", "English,Spanish\n"])
def test_a_glossarys_short_words_are_no_language_codes(read, header):
    assert read(header + "\n".join(map(",".join, GLOSSARY)), suffix=".csv").pairs == GLOSSARY


@pytest.mark.parametrize(
    ("header", "extra"),
    [
        ("id\ten\tfr", "msg_{}"),
        ("id\ten\tfr", "{}"),
        ("source\tenglish_sentence\tfrench_sentence", "talks"),
        ("key\tsource\ttarget", "title"),
    ],
)
def test_a_header_that_names_two_sides_picks_them(read, header, extra):
    rows = [f"{extra.format(n)}\t{line}" for n, line in enumerate(TSV.splitlines())]
    assert read("\n".join([header, *rows])).pairs == PAIRS


@pytest.mark.parametrize(
    ("row", "flaw"),
    [
        ("eng\tfra\tSentence {n}.\tPhrase {n}.", "one value"),
        ("{label}\tSentence {n}.\tPhrase {n}.", "a few labels"),
        ("Sentence {n}.\t{label}", "a few labels"),
        ("msg_{n}\tSentence {n}.\tPhrase {n}.", "keys"),
        ("Sentence {n}.\t{n}\tPhrase {n}.", "keys"),
        ("menu.item{n}\tSentence {n}.", "keys"),
    ],
)
def test_a_column_is_a_side_only_if_it_holds_sentences(read, row, flaw):
    text = "\n".join(row.format(n=n, label=["news", "talks"][n % 2]) for n in range(24))
    with pytest.raises(InputError, match=f"holds {flaw}.*--columns"):
        read(text)
    assert len(read(text, columns=("1", "2")).pairs) == 24


@pytest.mark.parametrize("first", ["save{letter}", "2024-01-01 10:00:{n}"])
def test_words_or_times_beside_two_columns_of_sentences_are_no_side(read, first):
    row = first + "\tIt is {n}.\tIl est {n}."
    with pytest.raises(InputError, match="--columns"):
        read("\n".join(row.format(n=n, letter=letter) for n, letter in enumerate("abcdef")))


def test_numbers_can_be_a_side(read):
    assert len(read("".join(f"{n}\tnumber {n}\n" for n in range(30))).pairs) == 30


@pytest.mark.parametrize("row", ["{n}\t{text}.", "{text}\t{n}", "{n}.\t{text}"])
def test_row_numbers_are_no_side(read, row):
    texts = ["the gate is open", "we need more bread", "her garden is small", "it rains all day"]
    with pytest.raises(InputError, match=r"holds row numbers.*--columns"):
        read("\n".join(row.format(n=n, text=text) for n, text in enumerate(texts, 1)))


@pytest.mark.parametrize("header", ["", "lemma\tform\ttags\n"])
def test_tags_that_tell_sources_apart_are_not_dropped(read, header):
    endings = {"V;PST": "ed", "V;3;SG": "s"}
    rows = [(v, v + end, tags) for v in ("walk", "jump", "talk") for tags, end in endings.items()]
    text = header + "\n".join(map("\t".join, rows))
    with pytest.raises(InputError, match=r"--columns 1\+3,2, or ignore it with --columns 1,2"):
        read(text)
    joined = [(f"{lemma} {tags}", form) for lemma, form, tags in rows]
    assert read(text, columns=("lemma+tags", "form") if header else ("1+3", "2")).pairs == joined


@pytest.mark.parametrize("credit", ["#{n} by user{n}", "CC-BY {name}", "news"])
def test_credits_beside_several_translations_are_ignored(read, credit):
    credits = [credit.format(n=n, name=["Ann", "Bo"][n % 2]) for n in range(8)]
    text = "".join(f"Go {n // 2}.\tVa {n} !\t{credit}\n" for n, credit in enumerate(credits))
    assert len(read(text).pairs) == 8


def test_a_rare_comment_is_no_tag(read):
    rows = ["source\ttarget\tcomment", "Go.\tVa !\t", "Go.\tAllez !\tcheck", "Hi.\tSalut.\tcheck"]
    rows += [f"Room {n}.\tSalle {n}.\t" for n in range(5)]
    assert len(read("\n".join(rows)).pairs) == 8


@pytest.mark.parametrize("header", ["target\tsource", "French (target)\tsource_en", "fr\tsource"])
def test_the_header_says_which_side_is_the_source(read, header):
    assert read(f"{header}\n{TSV}").pairs == [pair[::-1] for pair in PAIRS]


def test_an_export_with_keys_flags_and_empty_columns(read):
    rows = [f"a.c:{n}\t{line}\t\tFalse\t" for n, line in enumerate(TSV.splitlines())]
    corpus = read("\n".join(["location\tsource\ttarget\tid\tfuzzy\tcontext", *rows]))
    assert corpus.pairs == PAIRS
    assert "from column 2 (source) to 3 (target)" in corpus.summary()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tab_separated_text_as_pandas_writes_it(read, quoting):
    rows = [*PAIRS, ("One line\nand another.", "Une ligne\net une autre.")]
    csv.writer(text := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    assert read(text.getvalue()).pairs == [
        *PAIRS,
        ("One line and another.", "Une ligne et une autre."),
    ]


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello."', "« Bonjour. »"), ("Go.", "Va !")],
        [('"We came.', "Nous venions."), ('We left."', "Nous partions.")],
        [('"Hi," I said.', '"Salut"'), ('A 5" nail.', 'Un clou de 5".')],
    ],
)
def test_literal_quotes_stay(read, pairs):
    assert read("\n".join(map("\t".join, pairs))).pairs == pairs


def test_an_option_settles_quotes(read):
    text = '"Yes, I do."\tOui.\n'
    assert read(text, quotes=True).pairs == [("Yes, I do.", "Oui.")]
    assert read(text, quotes=False).pairs == [('"Yes, I do."', "Oui.")]


@pytest.mark.parametrize(
    ("cell", "reason"), [("x" * 200_000, "longer"), ("a\0b", "NUL")], ids=["long", "NUL"]
)
def test_one_bad_cell_costs_one_row(read, cell, reason):
    corpus = read(f"{COMMAS}{cell},y\n", suffix=".csv")
    assert corpus.pairs == PAIRS
    assert f"skipped 1, {reason}" in corpus.summary()


@pytest.mark.parametrize("run", ["_", "_a", " (", "a-", '"', "a.", "\u0301"])
def test_long_runs_make_nothing_backtrack(read, run):
    first = f"Name: {run * 900}!\tNom : {run * 900}!\n"
    assert len(read(first + TSV).pairs) == 4


def test_marks_are_ordered_in_short_runs(read):
    """Ordering a whole run takes quadratic time."""
    run = "\u0301" * 16 + "\u0316" * 16
    ordered = unicodedata.normalize("NFC", run)
    assert read(f"x{run * 50}\te\u0301\n").pairs == [("x" + ordered * 50, "é")]


def test_the_header_that_pandas_writes_above_its_index(read):
    rows = "".join(f"{n}\t{line}\n" for n, line in enumerate(TSV.splitlines() * 2))
    assert read("\t0\t1\n" + rows, columns=(2, 3)).pairs == PAIRS * 2


def test_an_endless_line_is_refused_early():
    class Endless:
        served = 0

        def read1(self, size):
            self.served += size
            return b"a" * size

    with pytest.raises(InputError, match="line 1 is longer than the limit of 1,000,000"):
        list(line_groups(stream := Endless(), "input", "utf-8"))
    assert stream.served < 2_000_000


def test_drawn_files_are_read_or_refused(read):
    pieces = [
        *'\t\t\n\n\n,;"" \r\0_(#é',
        "en",
        "fr",
        "id",
        "source",
        "English",
        "sep=;",
        "7",
        "Go.",
        "zh-Hans",
    ]
    pieces += ["und", "x-y", "qaa", "en-en-en", '{"a":', '"b"', "}", "<tu>", "\ud800"]
    generator, outcomes = random.Random(0), set()
    for _ in range(1500):
        text = "".join(generator.choices(pieces, k=generator.randrange(40)))
        suffix = generator.choice([".txt", ".txt", ".csv", ".csv", ".jsonl", ".tmx", ".gz", ".zip"])
        try:
            pairs = read(text.encode(errors="replace"), suffix=suffix).pairs
            assert all(side and "\n" not in side for pair in pairs for side in pair)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_columns_pick_and_order_the_sides(read):
    text = "id\tquestion\tanswer\n" + "".join(f"7\t{line}\n" for line in TSV.splitlines())
    flipped = [pair[::-1] for pair in PAIRS]
    assert read(text, columns=("Answer", "question")).pairs == flipped
    assert read(text, columns=("3", "2"), header=True).pairs == flipped


def test_skipped_rows_have_reasons_and_line_numbers(read):
    text = f'a,b\n"two\nlines",c\nalone\n,d\ne,f,g\n{"x" * (MAX_SENTENCE + 1)},h\n\ni,j\n'
    corpus = read(text, suffix=".csv")
    assert corpus.pairs == [("a", "b"), ("two lines", "c"), ("i", "j")]
    assert list(corpus.skipped.values()) == [[4], [5], [6], [7], [8]]
    assert "skipped 1, one side is blank: line 5" in corpus.summary()


def test_parallel_files_stay_aligned(read):
    corpus = read("a\n\nc\tc\n\n\n", "A\nB\nC")
    assert corpus.pairs == [("a", "A"), ("c c", "C")]
    assert corpus.skipped == {"one side is blank": [2]}


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (["a\nb\nc\n", "A\nB\n"], {}, "side0.txt has 3 lines but .*side1.txt has 2"),
        ([TSV.encode("cp1252")], {}, "side0.txt is not utf-8.*--encoding"),
        (["a\tb\n".encode("utf-16-le")], {}, "NUL.*--encoding"),
        ([TSV], {"encoding": "klingon"}, "--encoding klingon"),
        ([""], {}, "no sentence pairs in .*side0.txt"),
        (["a b\nc d\n"], {}, "too few columns"),
        ([TSV.replace("\n", "\r")], {}, "CR alone"),
        (['"a"\t"b"\n' * 5], {}, "in quotes.*--quotes"),
        (['"Yes, I do."\tOui.\n'], {}, "--no-quotes"),
        ([TSV, TSV], {}, "side0.txt is a table"),
        ([COMMAS, COMMAS], {"suffix": ".csv"}, "side0.csv is a table"),
        (["my,mi\ncat,gato\n"], {"suffix": ".csv"}, "line 1 .*--header or --no-header"),
        (["Phrases, part 2\nen,fr\n" + COMMAS], {"suffix": ".csv"}, "line 2 .*--header"),
        (['a,b\n"c,d\ne,f\n'], {"suffix": ".csv"}, "line 2: not valid CSV"),
        (["a, b;c, d\n"], {"suffix": ".csv"}, "--delimiter"),
        (["1\ta\tb\n2\tc\td\n"], {}, "column 1 .* holds keys.*--columns"),
        (["key\ten\tfr\tde\nx\ta\tb\tc\n"], {}, r"2 \(en\), 3 \(fr\), 4 \(de\).*--columns"),
        ([TSV], {"columns": ("1", "german")}, "no column 'german'"),
        ([TSV], {"columns": ("1", "1")}, "twice"),
        ([TSV], {"columns": ("1+2", "2")}, "twice"),
        ([TSV], {"columns": ("1+2",)}, "a source and a target"),
        (["No\tEnglish\n1\tGo.\n2\tRun.\n"], {}, "holds row numbers"),
        (["text\tmt\tref\na b\tc d\te f\n"], {}, "more than two columns"),
        (["en\tfr\tde\na b\tc d\te f\n"], {}, "more than two columns"),
        (["Hanzi\tPinyin\tEnglish\n山\tshān\thill\n"], {}, "more than two columns"),
        (["一\t\tyī\tone\n二\t\tèr\ttwo\n人\t亻\trén\tman\n"], {}, "more than two columns"),
        (["source\ttarget\tnote\na b\t\tc d\n"], {}, r"nothing in column 2 \(target\)"),
        (["key\tsource\ttarget\na.c:1\tGo.\t\n"], {}, r"nothing in column 3 \(target\)"),
    ],
)
def test_what_cannot_be_read_is_named(read, contents, options, message):
    with pytest.raises(InputError, match=message):
        read(*contents, **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding(read, encoding):
    assert read(TSV.encode(encoding), encoding=encoding).pairs == PAIRS


def test_characters_that_straddle_two_reads(read):
    assert read("你好\t世界!\n" * 30_000).pairs == [("你好", "世界!")] * 30_000


def test_the_split_keeps_a_source_on_one_side():
    pairs = [(case(f"word {n}"), str(n)) for n in range(200) for case in (str.lower, str.upper)]
    kept, held = hold_out(pairs, 1000, seed=3)
    assert (len(kept), len(held)) == (380, 20)
    assert not {target for _, target in kept} & {target for _, target in held}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        (["tatoeba/fra.txt"], 167_130),
        *(([f"g2p/{language}_train.tsv"], 8000) for language in ("dut", "fre", "kor")),
        (["tatoeba/cmn.txt"], 24_818),
        (["multi30k/train.de", "multi30k/train.en"], 29_000),
    ],
)
def test_real_corpora_are_read_whole(real_data, files, count):
    corpus = read_corpus([real_data / file for file in files])
    assert (len(corpus.pairs), corpus.skipped) == (count, {})
