"""Names of structures and cases: when two are the same, and how one becomes a file name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from medcss.errors import ConfigError, DataError
from medcss.io.style import Style

MAX_FILE_NAME_BYTES = 120
MAX_LISTED = 40
NUMBERED = re.compile(r"(?P<name>.+)=\s*(?P<values>[1-9]\d{0,4}(\s*\+\s*[1-9]\d{0,4})*)")
SIDES = dict.fromkeys(("l", "lt", "lh", "left"), "left") | dict.fromkeys(("r", "rt", "rh", "right"), "right")

ValueTable = Mapping[str, tuple[int, ...]]
"""The values that make up each structure in a label map."""


def fold(name: str) -> str:
    """What is left of a name without case and separators: `Spinal Cord` and `spinal_cord` fold alike."""
    return re.sub(r"(?<!\d) | (?!\d)", "", _spaced(name))  # between digits it stays: PTV 5.4 is not PTV 54


def _spaced(name: str) -> str:
    return re.sub(r"[\s_.\-]+", " ", unicodedata.normalize("NFKC", name).casefold())


def words_of(name: str) -> list[str]:
    """A name's words and numbers in lower case, also from TG-263's camel case: `OpticNrv_L` is optic, nrv and l."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def side_and_words(name: str) -> tuple[frozenset[str], list[str]]:
    """The sides that a name gives, as "left" or "right", and its other words. The L of `L4` is no side."""
    words = words_of(re.sub(r"(?<![A-Za-z])[Ll](?=\d)", "lumbar", name))
    return frozenset(SIDES[word] for word in words if word in SIDES), [word for word in words if word not in SIDES]


def mirrored(first: str, second: str) -> bool:
    """Whether two names differ in their side alone, as `left_kidney` and `Kidney_R` do."""
    (sides, words), (other_sides, other_words) = side_and_words(first), side_and_words(second)
    return words == other_words and len(sides) == len(other_sides) == 1 and sides != other_sides


def listed(names: Iterable[object]) -> str:
    """Names for a message, cut short if there are very many."""
    names = list(names)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(map(str, names[:MAX_LISTED])) + more


def file_names(names: Iterable[str]) -> list[str]:
    """A distinct, harmless file name for each name, also where the file system ignores case."""
    taken: set[str] = set()
    result = []
    for name in names:
        stem = re.sub(r"[^\w.+-]+", "_", unicodedata.normalize("NFC", name)).lstrip(".-").rstrip(".")
        stem = stem.encode()[:MAX_FILE_NAME_BYTES].decode(errors="ignore") or "unnamed"
        unique, count = stem, 1
        while unique.casefold() in taken:
            count += 1
            unique = f"{stem}-{count}"
        taken.add(unique.casefold())
        result.append(unique)
    return result


class Spellings:
    """Gives all the spellings of a structure one name: the site's, else the config's, else the first met.

    A `*` in an alias stands for any text. Such an alias takes only names that neither the site nor the config has.
    """

    def __init__(self, styles: Mapping[str, Style], known: Sequence[str] = ()) -> None:
        self._owners = {fold(name): name for name in styles}
        for name, style in styles.items():
            for alias in style.aliases:
                if (owner := self._owners.setdefault(fold(alias), name)) != name:
                    raise ConfigError(f"the alias '{alias}' stands for both '{owner}' and '{name}'. Keep it for one.")
        self._names: dict[str, str] = {}
        self._patterns: dict[str, str] = {}
        for name in (*known, *styles):
            self(name)
        for name, style in styles.items():
            wildcards = (alias for alias in style.aliases if "*" in alias)
            self._patterns |= {_spaced(alias).replace("[", "[[]").replace("?", "[?]"): name for alias in wildcards}

    def __call__(self, name: str) -> str:
        key = fold(self._owners.get(fold(name), name))
        if key not in self._names and (owner := self._wildcard_owner(name)):
            key = fold(owner)
        return self._names.setdefault(key, unicodedata.normalize("NFC", name.strip()))

    def _wildcard_owner(self, name: str) -> str | None:
        owners = sorted({owner for pattern, owner in self._patterns.items() if fnmatchcase(_spaced(name), pattern)})
        if len(owners) > 1:
            raise ConfigError(f"'{name}' fits the aliases of both '{owners[0]}' and '{owners[1]}'. Narrow one of them.")
        return owners[0] if owners else None


@dataclass(frozen=True)
class Selection:
    """The structures that a user asked for, as in `liver,spleen` or `liver=1+2,tumour=2`."""

    names: tuple[str, ...]
    values: ValueTable

    @classmethod
    def parse(cls, typed: str | Sequence[str] | None) -> Self:
        items = typed.split(",") if isinstance(typed, str) else typed or ()
        names, values = [], {}
        for item in filter(str.strip, items):
            numbered = NUMBERED.fullmatch(item.strip())
            names.append(numbered["name"].strip() if numbered else item.strip())
            if numbered:
                values[names[-1]] = tuple(map(int, numbered["values"].split("+")))
        if typed is not None and not names:
            raise DataError("--structures: no structure is named. Write liver,spleen or leave the option out.")
        return cls(tuple(names), values)
