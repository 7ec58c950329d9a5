"""Carries over what cannot be translated: numbers, names, addresses, placeholders and the like.

Each such span becomes a slot, one token that the model learns to place, and is put back after.
A rare word whose capital says little, as at the start of a sentence or in German, is only offered:
the model reads a slot and the word, and has learnt whether to write the slot or to translate.
"""

import json
import random
import unicodedata
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import mean
from typing import Self

import regex

from seq2seq.text import NAME_SLOTS, NUMBER_SLOTS, OFFER_SLOTS, Pair, checks, sample
from seq2seq.text.masks import Masked, with_slots
from seq2seq.text.numbers import Notation, depends_on_notation
from seq2seq.text.placeholders import PLACEHOLDER
from seq2seq.text.spans import SPANS, SPANS_OF_FORMAT_2, UNSPACED_LETTER, WORDS, Span, find_whole

_GUESSED = "was left as it is: its words are unseen, and were taken for names"
_CROWDED = "has more numbers, names or placeholders than the model can tell apart"
_NOTATION = "has a number whose point or comma was copied, and may now mean something else"
_UNTRANSLATED = "has words in a plural form or with an access key, which stay untranslated"
_NAME_CHANGED = "begins with an unseen word, which was translated: check that it is no name"

_MEANINGFUL = regex.compile(r"[\p{L}\d]")
_CHOICE = regex.compile(r"\{[^{},]*,\s*(?:plural|select|selectordinal)\s*,")
_ACCESS_KEY = regex.compile(r"\b(\p{L}*)_(\p{L}+)\b")
_PAIRED = ("()", "[]", "«»", "“”", "„“", "„”")

_FAMILIAR = 30  # a name that the corpus has this often is learnt like any word, with its gender
_SHARE_WITH_SLOTS = 0.02  # of the training pairs, for each kind of slot
_FIRST_SLOTS = (0, 0, 0, 1, 2, 3)  # or the later slots would hardly ever be trained


def _is_unpaired(mark: str, text: str) -> bool:
    if mark == '"':
        return text.count(mark) % 2 == 1
    pairs = [pair for pair in _PAIRED if mark and mark in pair]
    return bool(pairs) and not any(
        left in text and right in text for left, right in map(tuple, pairs)
    )


def _letters(text: str) -> str:
    return unicodedata.normalize("NFKD", text).casefold()


@dataclass(frozen=True)
class Copier:
    alphabet: str
    """The characters of the training sources."""
    kinds: list[str]
    """Which of "code", "number" and "name" the corpus carries over; emoji always are. And
    "offer", unless the model has no slots or comes from format 2."""
    words: list[str]
    """The words that the model translates. Any other with a capital may be a name."""
    notations: list[Notation] | None = None
    """Of the source and the target. None in format 2."""
    kept: list[str] | None = None
    """For a model without slots, which of "code" and "number" to check all the same."""

    @classmethod
    def learn(cls, pairs: list[Pair], with_slots: bool, earlier: Self | None = None) -> Self:
        tokens = Counter(token for source, _ in pairs for token in source.split())
        alphabet = set(_letters("".join(tokens))) | set(earlier.alphabet if earlier else "")
        numeric = [pair for pair in pairs if any(map(str.isdigit, pair[0]))]
        notations = [
            Notation.learn(checks.without_code(pair[side]) for pair in sample(numeric, 20_000))
            for side in (0, 1)
        ]
        if earlier and earlier.notations and not all(one.decimal for one in notations):
            notations = earlier.notations
        copier = cls("".join(sorted(alphabet)), [], [], notations, [])
        if not with_slots:
            return replace(copier, kept=[k for k in ("code", "number") if copier._keeps(k, pairs)])
        words = _learn_words(pairs, tokens)
        if earlier:
            return replace(copier, kinds=earlier.kinds, words=sorted(words | {*earlier.words}))
        kinds = [kind for kind in ("code", "number") if _is_carried(kind, pairs)]
        kinds += ["name"] * _carries_names(pairs) + ["offer"]
        return replace(copier, kinds=kinds, words=sorted(words))

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        copier = cls(**json.loads(stored))
        "".join([copier.alphabet, *copier.kinds, *copier.words])  # raises unless all are text
        notations = copier.notations and [Notation(*marks) for marks in copier.notations]
        return replace(copier, notations=notations)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), ensure_ascii=False).encode()

    def mask(self, sentence: str) -> Masked:
        spans, start, end = self._spans(sentence), 0, len(sentence)
        # Emoji and tags around a sentence are no part of its grammar.
        while (
            spans and spans[0].kind == "ornament" and not sentence[start : spans[0].start].strip()
        ):
            start = spans.pop(0).end
        while spans and spans[-1].kind == "ornament" and not sentence[spans[-1].end : end].strip():
            end = spans.pop().start
        inner = sentence[start:end]
        start, end = end - len(inner.lstrip()), start + len(inner.rstrip())
        # Nor is one end of a quotation that runs over several sentences.
        inner = inner.strip()
        start += _is_unpaired(inner[:1], inner) and not (spans and spans[0].start == start)
        end -= _is_unpaired(inner[-1:], inner) and not (spans and spans[-1].end == end)
        end = max(start, end)
        text, copies = with_slots(sentence, spans, start, end)
        copies = [(slot, self._rewritten(c) if slot in NUMBER_SLOTS else c) for slot, c in copies]
        caveats = self._doubts(sentence, copies)
        if (self.kinds or text != sentence) and not _MEANINGFUL.search(text):
            guessed = (_GUESSED,) * any(span.kind == "word" for span in spans)
            inner, _ = Masked(text, copies).restore(text)
            return Masked("", [], sentence[:start] + inner + sentence[end:], "", caveats + guessed)
        crowded = (_CROWDED,) * (len(dict(copies)) < len(copies))
        return Masked(text, copies, sentence[:start], sentence[end:], caveats + crowded)

    def restore(self, source: str, masked: Masked, translation: str) -> tuple[str, tuple[str, ...]]:
        """The translation of `source` with its slots filled, and the notes on it."""
        output, notes = masked.restore(translation, keep_order=bool(self.notations))
        kept = self.kept or self.kinds
        notes += checks.losses(source, output, kept, self._both_notations)
        if "name" in kept and any(s in OFFER_SLOTS and c not in output for s, c in masked.copies):
            notes += (_NAME_CHANGED,)
        return output, tuple(dict.fromkeys(masked.caveats + notes))

    def mask_pair(self, pair: Pair) -> Pair:
        """Slots on both sides, for the spans that the target has as they are."""
        return self._mask_pair(pair, self._spans(pair[0]))

    def training_pairs(self, pairs: list[Pair], seed: int) -> list[Pair]:
        """Masked pairs, with more slots than the corpus itself needs so that each is learnt."""
        unseen = _seen_once(pairs) if "offer" in self.kinds else set()
        words = [word for word in self.words if word not in unseen]
        return replace(self, words=words)._training_pairs(pairs, seed)

    def _training_pairs(self, pairs: list[Pair], seed: int) -> list[Pair]:
        generator, wanted = random.Random(seed), _SHARE_WITH_SLOTS * len(pairs)
        tokens = {token for source, _ in pairs for token in source.split()}
        # Most sentences have no span, and looking at each distinct token once shows which.
        plain = {t for t in tokens if not self._spans(t) and {*t}.isdisjoint("<{`")}
        with_shared = mean(bool(_shared_word(pair, generator)) for pair in sample(pairs))
        chance = _SHARE_WITH_SLOTS / max(with_shared, 2 * _SHARE_WITH_SLOTS)
        result, slotted = [], []
        for pair in pairs:
            spans = [] if plain.issuperset(pair[0].split()) else self._spans(pair[0])
            if not spans and generator.random() < chance:
                spans = _shared_word(pair, generator)
            first = generator.choice(_FIRST_SLOTS) if spans else 0
            result.append(self._mask_pair(pair, spans, first))
            if result[-1] != pair:
                slotted.append((result[-1][1], pair, spans))
        for slots in (NAME_SLOTS, NUMBER_SLOTS):
            own = [entry[1:] for entry in slotted if not {*slots}.isdisjoint(entry[0])]
            for first in range(min(len(slots), int(wanted / max(1, len(own)))) - 1):
                result += [self._mask_pair(pair, spans, first) for pair, spans in own]
        if "offer" in self.kinds:
            result += self._with_made_up_names(pairs, int(wanted), generator)
        return result

    def _with_made_up_names(
        self, pairs: list[Pair], count: int, generator: random.Random
    ) -> list[Pair]:
        """Pairs in which made-up names replace those that both sides have."""
        named = [(pair, words) for pair in sample(pairs, 50_000) if (words := _shared_words(pair))]
        names = sorted({pair[0][start:end] for pair, words in named for start, end, _ in words})
        result = []
        for _ in range(min(count, len(OFFER_SLOTS) * len(named))):
            pair, words = generator.choice(named)
            for name in dict.fromkeys([pair[0][start:end] for start, end, _ in words]):
                head, tail = generator.choices(names, k=2)
                made_up = head[: generator.randint(2, 5)] + tail[generator.randint(1, 2) :].lower()
                pair = _renamed(pair[0], name, made_up), _renamed(pair[1], name, made_up)
            first = generator.choice([0, generator.randrange(len(OFFER_SLOTS))])
            result.append(self._mask_pair(pair, self._spans(pair[0]), first))
        return result

    def _mask_pair(self, pair: Pair, spans: list[Span], first: int = 0) -> Pair:
        source, target = pair
        places: dict[Span, tuple[int, int]] = {}
        for span in spans:
            text, taken = source[span.start : span.end], list(places.values())
            rewritten = self._rewritten(text) if span.kind == "number" else text
            if place := find_whole(rewritten, target, taken) or find_whole(text, target, taken):
                places[span] = place
        spans = [span for span in spans if span in places or span.kind == "offer"]
        source, copies = with_slots(source, spans, 0, len(source), first)
        slots = {span: slot for span, (slot, _) in zip(spans, copies, strict=True)}
        for span, (start, end) in sorted(places.items(), key=lambda item: item[1], reverse=True):
            target = target[:start] + slots[span] + target[end:]
        return source, target

    @cached_property
    def _both_notations(self) -> list[Notation]:
        """One side's notation is of no use without the other's."""
        known = self.notations and all(notation.decimal for notation in self.notations)
        return self.notations if self.notations and known else [Notation(), Notation()]

    def _rewritten(self, number: str) -> str:
        ours, theirs = self._both_notations
        return ours.rewrite(number, theirs)

    def _doubts(self, sentence: str, copies: list[tuple[str, str]]) -> tuple[str, ...]:
        numbers = " ".join(copy for slot, copy in copies if slot in NUMBER_SLOTS)
        others = " ".join(copy for slot, copy in copies if slot in NAME_SLOTS)
        keyed = ("".join(parts).casefold() for parts in _ACCESS_KEY.findall(others))
        doubts = {
            _NOTATION: not self._both_notations[0].decimal and depends_on_notation(numbers),
            _UNTRANSLATED: _CHOICE.search(sentence) or not self._known[1].isdisjoint(keyed),
        }
        return tuple(note for note, applies in doubts.items() if applies)

    def _keeps(self, kind: str, pairs: list[Pair]) -> bool:
        """Whether the corpus's own translations pass the check for `kind`."""
        has = PLACEHOLDER.search if kind == "code" else regex.compile(r"\d").search
        some = [pair for pair in sample(pairs, 5000) if has(pair[0])]
        failed = sum(bool(checks.losses(s, t, [kind], self._both_notations)) for s, t in some)
        return failed <= len(some) / 10

    @cached_property
    def _known(self) -> tuple[frozenset[str], frozenset[str]]:
        return frozenset(self.alphabet), frozenset(self.words)

    @cached_property
    def _is_unspaced(self) -> bool:
        return 2 * len(UNSPACED_LETTER.findall(self.alphabet)) > len(self.alphabet)

    def _spans(self, sentence: str) -> list[Span]:
        spans: list[Span] = []
        for match in (SPANS if self.notations else SPANS_OF_FORMAT_2).finditer(sentence):
            if not (kind := self._kind(match[0], match.lastgroup)):
                continue
            if kind == "word" and "offer" in self.kinds:
                kind = kind if WORDS.search(sentence, 0, match.start()) else "offer"
            start, last = match.start(), spans[-1] if spans else None
            gap = sentence[last.end : start] if last else "-"
            if (
                last
                and last.kind == kind != "offer"
                and (gap in ("", " ") or (kind, gap) == ("foreign", ", "))
            ):
                start = spans.pop().start
            spans.append(Span(start, match.end(), kind))
        return spans

    def _kind(self, text: str, group: str) -> str | None:
        alphabet, words = self._known
        if group in ("code", "count") and "code" in self.kinds:
            return "number" if group == "count" else "name"
        if group == "number" and "number" in self.kinds:
            return "number"
        if group == "word" and text.casefold() in words:
            return None
        letters = _letters(text)
        unknown = sum(letter not in alphabet for letter in letters)
        if group == "ornament":
            # A corpus may be about its tags or symbols, as inflection data is.
            return "ornament" if unknown or "code" in self.kinds else None
        if self.notations and UNSPACED_LETTER.match(text) and self._is_unspaced:
            return None  # an unseen character of the corpus's own script is no foreign word
        if 2 * unknown >= len(letters) + (len(letters) == 2):
            return "foreign"
        if (
            group != "word"
            or text == text.lower()
            or words.issuperset(WORDS.findall(text.casefold()))
        ):
            return None
        return "word" if "name" in self.kinds else "offer" if "offer" in self.kinds else None


def _word_counts(tokens: Counter[str]) -> Counter[str]:
    counts = Counter[str]()
    for token, count in tokens.items():
        for word in WORDS.findall(token):
            counts[word] += count
    return counts


def _seen_once(pairs: list[Pair]) -> set[str]:
    """These words show what the corpus would do with unseen ones."""
    tokens = Counter(token for source, _ in pairs for token in source.casefold().split())
    return {word for word, count in _word_counts(tokens).items() if count == 1}


def _learn_words(pairs: list[Pair], tokens: Counter[str]) -> set[str]:
    """The words to translate: all but the rare capitalised ones that the targets repeat."""
    counts = _word_counts(tokens)
    rare = {word for word, count in counts.items() if count < _FAMILIAR and word != word.lower()}
    rare_tokens = {token for token in tokens if not rare.isdisjoint(WORDS.findall(token))}
    carried: Counter[str] = Counter()
    for source, target in pairs:
        for token in rare_tokens.intersection(source.split()):
            carried.update(w for w in WORDS.findall(token) if w in rare and w in target)
    return {word.casefold() for word, count in counts.items() if 2 * carried[word] <= count}


def _carries_names(pairs: list[Pair]) -> bool:
    """True unless the corpus translates most rare capitalised words inside its sentences."""
    once = _seen_once(pairs)
    kept = [
        word in target
        for source, target in sample(pairs, 20_000)
        for word in WORDS.findall(source)[1:]
        if word != word.lower() and word.casefold() in once
    ]
    return len(kept) < 20 or sum(kept) > len(kept) / 3


def _is_carried(kind: str, pairs: list[Pair]) -> bool:
    """True unless the corpus shows otherwise, as one that spells out its numbers does."""
    kept = [
        match[0] in target
        for source, target in sample(pairs, 5000)
        for match in SPANS.finditer(source)
        if match.lastgroup == kind
    ]
    return len(kept) < 20 or sum(kept) > len(kept) / 5


def _renamed(text: str, name: str, other: str) -> str:
    return WORDS.sub(lambda word: other if word[0] == name else word[0], text)


def _shared_word(pair: Pair, generator: random.Random) -> list[Span]:
    return [generator.choice(words)] if (words := _shared_words(pair)) else []


def _shared_words(pair: Pair) -> list[Span]:
    """Capitalised words that are the same on both sides, to stand in for unseen names."""
    theirs = set(WORDS.findall(pair[1]))
    return [
        Span(word.start(), word.end(), "name")
        for word in WORDS.finditer(pair[0])
        if word[0] in theirs and len(word[0]) > 2 and word[0][0].isupper()
    ]
