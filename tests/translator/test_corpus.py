import unicodedata

import pytest

from seq2seq import InputError
from seq2seq.text import MAX_CHARACTERS
from seq2seq.text.corpus import Layout, hold_out, read_corpus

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
    "header", ["English\tFrench", "en\tfr", "EN-us\tpt_BR", "Source text\tTarget text", "eng\t中文"]
)
def test_a_header_is_no_pair(read, header):
    corpus = read(f"Phrases\t\n{header}\n{TSV}")
    assert (corpus.pairs, corpus.skipped) == (PAIRS, {"title": [1], "header": [2]})
    assert read(f"{header}\n{TSV}", header=False).pairs[0] == tuple(header.split("\t"))


@pytest.mark.parametrize("first", [("No", "No"), ("Hi", "Salut"), ("English.", "Anglais.")])
def test_a_short_first_pair_is_no_header(read, first):
    text = "\t".join(first) + "\n" + TSV
    assert read(text).pairs == [first, *PAIRS]
    assert read(text, header=True).pairs == PAIRS


def test_spreadsheet_preambles(read):
    assert read("sep=;\n" + SEMICOLONS, suffix=".csv").pairs == PAIRS
    assert read("Phrases, part 2\n\nen,fr\n" + COMMAS, suffix=".csv").pairs == PAIRS
    assert read("Phrases, part 2\nen,fr\n" + COMMAS, suffix=".csv").pairs == PAIRS


def test_columns_pick_and_order_the_sides(read):
    text = "id\tquestion\tanswer\n" + "".join(f"7\t{line}\n" for line in TSV.splitlines())
    flipped = [pair[::-1] for pair in PAIRS]
    assert read(text, columns=("Answer", "question")).pairs == flipped
    assert read(text, columns=("3", "2"), header=True).pairs == flipped


def test_skipped_rows_have_reasons_and_line_numbers(read):
    text = f'a,b\n"two\nlines",c\nalone\n,d\ne,f,g\n{"x" * (MAX_CHARACTERS + 1)},h\n\ni,j\n'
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
        (["a\tb\n".encode("utf-16-le")], {}, "side0.txt holds NUL.*--encoding"),
        ([TSV], {"encoding": "klingon"}, "--encoding klingon"),
        ([""], {}, "no sentence pairs in .*side0.txt"),
        (["a b\nc d\n"], {}, "too few columns"),
        ([TSV.replace("\n", "\r")], {}, "CR alone"),
        (['"a"\t"b"\n' * 5], {}, "in quotes"),
        (['a,b\n"c,d\ne,f\n'], {"suffix": ".csv"}, "line 2: not valid CSV"),
        (["a, b;c, d\n"], {"suffix": ".csv"}, "--delimiter"),
        (["1\ta\tb\n2\tc\td\n"], {}, "column 1 .* holds no sentences.*--columns"),
        (["key\ten\tfr\nx\ta\tb\n"], {}, "key, en, fr.*--columns"),
        (["target\tsource\na\tb\n"], {}, "--columns"),
        ([TSV], {"columns": ("1", "german")}, "no column 'german'"),
        ([TSV], {"columns": ("1", "1")}, "twice"),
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
        (["tatoeba/cmn.txt"], 24_818),
        (["multi30k/train.de", "multi30k/train.en"], 29_000),
    ],
)
def test_real_corpora_are_read_whole(real_data, files, count):
    corpus = read_corpus([real_data / file for file in files])
    assert (len(corpus.pairs), corpus.skipped) == (count, {})
