import random

import pytest

from seq2seq.text import NAME_SLOTS, NUMBER_SLOTS, OFFER_SLOTS, SLOTS, checks
from seq2seq.text.copying import Copier

ALPHABET = "The quick brown fox jumps over the lazy dog, 0123456789 times!? I see it: 5% of $+"
COPIER = Copier.learn([(ALPHABET, "Rien.")], with_slots=True)
A, B, ONE, TWO = *NAME_SLOTS[:2], *NUMBER_SLOTS[:2]
OFFER = OFFER_SLOTS[0]


def translated(source, output, copier=COPIER):
    """What the user gets when the model says `output`."""
    return copier.restore(source, copier.mask(source), output)


@pytest.mark.parametrize(
    "span",
    [
        *("1971", "3,000.50", "12:30", "2024-01-05", "B12", "A320", "Zorblat", "Anna O'Quux"),
        *(
            "-5",
            "−5",
            ".5",
            "€5",
            "1.5e-3",
            "2½",
            "+1 (555) 123-4567",
            "src/main.py",
            "C++",
            "--all",
        ),
        *("Saint-Malo", "iPhone", "a.b+c@example.co.uk", "https://example.org/a?b=1", "notes.txt"),
        *(
            "{name}",
            "{0}",
            "{{ user }}",
            "${HOME}",
            "%d",
            "%s",
            "%1$s",
            "%(count)d",
            "%.2f",
            "@tom",
        ),
        *(
            "user_name",
            "/usr/bin",
            "<br/>",
            "👍🏽",
            "👨‍👩‍👧",
            "🇫🇷",
            "1️⃣",
            "€",
            "你好",
            "Привет, мир",
            SLOTS[0],
        ),
        *("%S", "%c", "%zu", "%.*s", "%,d", "%%", "%-+08.3Lf", "%2$*1$d", "% d", "%#llx", "%1$tY"),
        *("%NAME%", r"\n", r"\u00e9", ":name", "<0>", "</1>", "#{x}", "$(CC)", "%<n>s", "283,45 €"),
        "{n, plural, one {# dog} other {{g, select, f {her} other {his}} # dogs}}",
    ],
)
def test_a_span_becomes_one_slot_and_comes_back(span):
    masked = COPIER.mask(f"I see {span} times.")
    ((slot, text),) = masked.copies
    assert (masked.text, text) == (f"I see {slot} times.", span)
    assert masked.restore(f"Je vois {slot} fois.") == (f"Je vois {span} fois.", ())
    assert masked.restore("Je vois !") == (f"Je vois {span} !", (checks.APPENDED,))


@pytest.mark.parametrize("text", ["I see 50%over it", "I see 5 % of it", "I see it:the dog"])
def test_prose_is_no_placeholder(text):
    assert all(copy.isdigit() for _, copy in COPIER.mask(text).copies)


def test_the_text_of_a_link_is_translated():
    source = "I see [the dog](https://example.org/a_(b)) over it."
    assert COPIER.mask(source).text == f"I see {A}the dog{B} over it."
    output = "Je vois [le chien](https://example.org/a_(b))."
    assert translated(source, f"Je vois {A}le chien{B}.") == (output, ())


def test_only_numbered_arguments_may_change_places():
    swapped = f"{A} vu {ONE}"
    assert translated("see: %lu %s", swapped) == ("%lu vu %s", (checks.ORDER_LOST,))
    assert translated("see: %1$lu %2$s", swapped) == ("%2$s vu %1$lu", ())


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("I see 1, 2, 3, 4, 5 times", "than the model can tell apart"),
        ("I see 1,500 times", "may now mean something else"),
        ("_Jumps", "access key"),
        ("I see {n, plural, one {it} other {dogs}}", "plural form"),
    ],
)
def test_what_may_be_wrong_gets_a_note(source, note):
    (found,) = translated(source, COPIER.mask(source).text)[1]
    assert note in found


@pytest.mark.parametrize(
    ("english", "french"),
    [
        *[("1,500.5", "1 500,5"), ("-2.5", "-2,5"), ("$1,234,567.89", "$1 234 567,89")],
        *[(same, same) for same in ("1500", "1.2.3", "10.100.200.250", "12:30", "v1.5", "%.2f")],
    ],
)
def test_a_number_keeps_its_value(english, french):
    pairs = [(f"{ALPHABET} 10,000 over 3.5", "10 000 sur 3,5")]
    forth, back = Copier.learn(pairs, True), Copier.learn([pairs[0][::-1]], True)
    for copier, source, target in ((forth, english, french), (back, french, english)):
        ((slot, _),) = copier.mask(f"sur {source}").copies
        assert translated(f"sur {source}", f"x {slot}", copier) == (f"x {target}", ())
        assert copier.mask_pair((f"sur {source}", f"x {target}"))[1] == f"x {slot}"


def test_a_model_without_slots_is_checked_where_its_corpus_passes():
    keeps = Copier.learn([("teh 12 %s", "the 12 %s")], with_slots=False)
    assert translated("teh 21", "the 12", keeps)[1] == (checks.NUMBER_LOST,)
    assert translated("teh %s", "the s", keeps)[1] == (checks.PLACEHOLDER_LOST,)
    assert translated("%s %d", "%d %s", keeps)[1] == (checks.ORDER_LOST,)
    spells = Copier.learn([("12", "twelve")], with_slots=False)
    assert translated("21", "twenty one", spells) == ("twenty one", ())


def test_a_first_word_is_only_offered_for_copying():
    source = "Zorblat jumps over Quux."
    assert COPIER.mask(source).text == f"{OFFER} Zorblat jumps over {A}."
    assert translated(source, f"{OFFER} saute {A}.") == ("Zorblat saute Quux.", ())
    output, (note,) = translated(source, f"Il saute {A}.")
    assert (output, "no name" in note) == ("Il saute Quux.", True)


def test_the_corpus_shows_which_offers_to_take():
    nouns = [(f"ein {a}{b}", "a thing") for a in "ABCDEF" for b in "aeiou"]
    copier = Copier.learn([*nouns, ("mit Ada", "with Ada")], True)
    assert copier.training_pairs(nouns, seed=1)[0] in [
        (f"ein {s} Aa", "a thing") for s in OFFER_SLOTS
    ]
    assert copier.mask_pair(("mit Ada", "with Ada")) == (f"mit {OFFER} Ada", f"with {OFFER}")
    assert translated("ein Dach", "a roof", copier) == ("a roof", ())


def test_an_unseen_character_of_the_corpus_own_script_is_not_copied():
    assert not Copier.learn([("我很好。", "I am well.")], True).mask("我很累。").copies


def test_known_words_are_translated_in_any_case():
    assert not COPIER.mask("THE Quick-Brown fox sees lazier dogs.").copies


def test_slots_follow_a_change_of_order_and_are_reused_in_order():
    assert translated("I see Ann over Bob", f"{B} sous {A}") == ("Bob sous Ann", ())
    masked = COPIER.mask("1, 2, 3, 4, 5, 6 times")
    assert masked.restore(masked.text.replace("times", "fois"))[0] == "1, 2, 3, 4, 5, 6 fois"


def test_training_masks_only_what_the_target_has_as_it_is():
    pair = "I Ann the 1 of 19 over 3", "19 et 1, Ann et Anna, trois 13"
    assert COPIER.mask_pair(pair) == (
        f"I {A} the {ONE} of {TWO} over 3",
        f"{TWO} et {ONE}, {A} et Anna, trois 13",
    )


def test_the_corpus_decides_what_is_copied():
    spelt = [(f"I have {n} cats.", "I have some cats.") for n in range(30)]
    assert Copier.learn(spelt, True).kinds == ["code", "name", "offer"]
    nouns = [(f"ein {a}{b}", "a thing") for a in "ABCDEF" for b in "aeiou"]
    assert Copier.learn(nouns, True).kinds == ["code", "number", "offer"]
    places = [("in London", "à Londres"), ("in Oslo", "à Oslo")]
    assert Copier.learn(places, True).mask("in London, in Oslo").text == f"in London, in {A}"


def test_drawn_text_survives_masking():
    pieces = [
        *" .,!@%{}[]()\\:<>/_-$1aZé好😀\u200d\ufe0f\u0301`",
        "fox",
        "http://",
        "www.",
        "%d",
        SLOTS[1],
    ]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=generator.randrange(12))) for _ in range(2000)]
    for text in texts + [piece * (2000 // len(piece)) + "a" for piece in pieces]:
        masked = COPIER.mask(text)
        output = masked.text
        for slot, word in masked.copies:  # a model that takes an offer leaves its word out
            output = output.replace(f"{OFFER} {word}", OFFER) if slot == OFFER else output
        assert masked.restore(output) == (text, ())


def test_one_end_of_a_quotation_stays_outside_and_mere_marks_pass_through():
    assert [COPIER.mask(text).text for text in ('"I see.', "I see.)", '"I see."')] == [
        "I see.",
        "I see.",
        '"I see."',
    ]
    assert COPIER.mask("I see „it.“").after == ""
    assert COPIER.mask("...").restore("") == ("...", ())
