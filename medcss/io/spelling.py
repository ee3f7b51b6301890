"""Names that look like spellings of one structure. They are pointed out, and never joined unasked."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import tomli_w

from medcss.io.guards import notice
from medcss.io.names import listed, side_and_words
from medcss.io.style import Style

ABBREVIATIONS = {
    # TG-263's short forms. Those that stand for nothing say only what kind of organ it is.
    **dict.fromkeys(("glnd", "gland", "bone", "musc", "muscle"), ""),
    **{"a": "artery", "v": "vein", "nrv": "nerve", "opt": "optic", "submand": "submandibular"},
    **{"constrict": "constrictor", "fem": "femur", "femoral": "femur", "ves": "vesicle", "sem": "seminal"},
    **{"sup": "superior", "inf": "inferior", "ant": "anterior", "post": "posterior"},
}
SYNONYMS = {"cord": "cordspinal", "chiasm": "chiasmoptic", "external": "body"}
"""Between whole names, with their words in alphabetical order."""
MIN_TYPO_LETTERS = 6
"""Shorter words that differ by a letter are often other things: ileum and ilium, GTV and CTV."""


@dataclass(frozen=True)
class Spelling:
    name: str
    aliases: tuple[str, ...]
    """The names that look like it."""


def find_spellings(cases: Sequence[Collection[str]], configured: Collection[str] = ()) -> list[Spelling]:
    """Group the names in `cases` by likeness, each under the `configured` name, or else the most frequent.

    Names that one case has together are different structures, and so are those with other sides or numbers.
    """
    places: dict[str, set[int]] = {name: set() for name in configured}
    for number, names in enumerate(cases):
        for name in names:
            places.setdefault(name, set()).add(number)
    keys = {name: _Key.of(name) for name in places}
    groups: dict[str, list[str]] = {}
    for name in sorted(places, key=lambda name: (name not in configured, -len(places[name]))):
        alike = (own for first, own in groups.items() if name not in configured and keys[name].is_like(keys[first]))
        group = next((own for own in alike if all(places[name].isdisjoint(places[other]) for other in own)), None)
        if group is None:
            groups[name] = [name]
        else:
            group.append(name)
    return [Spelling(name, tuple(others)) for name, *others in groups.values() if others]


def mention_spellings(
    cases: Sequence[Collection[str]], wanted: Sequence[str], known: Sequence[str], styles: Mapping[str, Style]
) -> tuple[Spelling, ...]:
    """Tell of those that concern the `wanted` structures, or all, with the config's lines that would join them."""
    found = find_spellings(cases, dict.fromkeys([*known, *styles, *wanted]))
    spellings = tuple(own for own in found if not wanted or {own.name, *own.aliases}.intersection(wanted))
    if spellings:
        groups = "; ".join(listed(f"'{name}'" for name in (own.name, *own.aliases)) for own in spellings)
        tables = {own.name: {"aliases": [*styles.get(own.name, Style()).aliases, *own.aliases]} for own in spellings}
        lines = tomli_w.dumps({"structures": tables}).rstrip()
        notice(f"these look like spellings of one structure: {groups}. To join them, put in the config:\n{lines}")
    return spellings


@dataclass(frozen=True)
class _Key:
    sides: frozenset[str]
    numbers: tuple[str, ...]
    words: tuple[str, ...]
    """Written out, in their order."""

    @classmethod
    def of(cls, name: str) -> "_Key":
        sides, words = side_and_words(name)
        letters = (ABBREVIATIONS.get(word, word) for word in words if not word.isdecimal())
        return cls(sides, tuple(filter(str.isdecimal, words)), tuple(filter(None, letters)))

    def is_like(self, other: "_Key") -> bool:
        if (self.sides, self.numbers) != (other.sides, other.numbers) or not self.words:
            return False
        pairs = itertools.zip_longest(sorted(self.words), sorted(other.words), fillvalue="")
        return bool(self._forms() & other._forms()) or all(itertools.starmap(_is_typo, pairs))

    def _forms(self) -> set[str]:
        in_order = "".join(sorted(self.words))
        return {"".join(self.words), SYNONYMS.get(in_order, in_order)}


def _is_typo(first: str, second: str) -> bool:
    """Whether two words are the same, or long and the same but for one letter. A plural means both sides."""
    if first == second:
        return True
    shorter, longer = sorted((first, second), key=len)
    if len(shorter) < MIN_TYPO_LETTERS or len(longer) > len(shorter) + 1 or longer == f"{shorter}s":
        return False
    return sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks()) >= len(longer) - 1
