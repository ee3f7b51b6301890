"""The JSON file of a Decathlon, MONAI or nnU-Net data set."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from medcss.errors import DataError
from medcss.io.guards import reading
from medcss.io.names import fold

MAX_JSON_BYTES = 32 << 20
MODALITIES = {
    "CT": r"(cb|ce|nc)?cta?",
    "MR": r"mr.*|t[12].*|flair|adc|dwi",
    "PT": r"pe?t|suv",
    "US": r"us|ultrasound",
}

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


class Lenient(BaseModel):
    """Other tools keep keys of their own in these files, so unknown keys pass."""

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True, defer_build=True)


class DatalistEntry(Lenient):
    image: OneOrMore[str] = Field(min_length=1, validation_alias=AliasChoices("image", "images"))
    label: str | None = None
    patient: str | None = None
    annotated: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, given: Any) -> Any:
        return {"image": given} if isinstance(given, str) else given

    @field_validator("label", mode="before")
    @classmethod
    def _from_list_of_one(cls, given: Any) -> Any:
        return given[0] if isinstance(given, list) and len(given) == 1 else given


class Datalist(Lenient):
    labels: dict[str, OneOrMore[StrictInt | str]] = {}
    modality: dict[str, str] | OneOrMore[str] = Field(
        default={}, validation_alias=AliasChoices("modality", "channel_names")
    )
    training: list[DatalistEntry] = Field(default=[], validation_alias=AliasChoices("training", "train"))
    validation: list[DatalistEntry] = Field(default=[], validation_alias=AliasChoices("validation", "val"))
    test: list[DatalistEntry] = Field(default=[], validation_alias=AliasChoices("test", "testing"))

    @model_validator(mode="before")
    @classmethod
    def _from_other_lists(cls, given: Any) -> Any:
        """The file may be nothing but a list of cases, or hold them by name under `dataset`, as nnU-Net allows."""
        named = given.get("dataset") if isinstance(given, dict) else None
        if isinstance(named, dict) and all(isinstance(case, dict) and "images" in case for case in named.values()):
            return {"training": list(named.values())} | given
        return {"training": given} if isinstance(given, list) else given

    @field_validator("labels", mode="before")
    @classmethod
    def _from_names_in_order(cls, given: Any) -> Any:
        """A list is clear only if it starts with the background."""
        if isinstance(given, list) and given and fold(str(given[0])) == "background":
            return {str(value): name for value, name in enumerate(given)}
        return given

    @property
    def channels(self) -> list[str]:
        """Their names, in the order of their numbers."""
        names = self.modality
        if isinstance(names, dict):
            names = [names[key] for key in (sorted(names, key=int) if all(map(str.isdecimal, names)) else names)]
        return list("RGB") if list(map(fold, names)) == ["rgb"] else names


def read_datalist(path: Path, *, wrap: str | None = None) -> Datalist:
    """Parse a datalist or, with `wrap`, a file that holds only that key's value."""
    content = read_json(path)
    try:
        return Datalist.model_validate({wrap: content} if wrap else content)
    except ValidationError as error:
        raise DataError(f"{path}: not a datalist ({_first_fault(error)}). Correct that entry.") from None


def read_json(path: Path) -> Any:
    """The content of a data set's JSON file, without spaces around its keys."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key.strip(), value) != value:
                raise DataError(f"{path}: the key '{key}' is there twice, with different values. Keep one.")
        return found

    with reading(path, "a datalist"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise DataError(f"{path}: larger than {MAX_JSON_BYTES >> 20} MiB, so it is no datalist. Check the path.")
        try:
            text = path.read_text(encoding="utf-8-sig")
            return json.loads(text, object_pairs_hook=without_repeats, parse_float=_number)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}: not valid JSON ({error}). Correct it, and save it as UTF-8.") from None


def _first_fault(error: ValidationError) -> str:
    """Where it is in the file, without the names of the types that pydantic tried there."""
    fault = error.errors()[0]
    keys = [str(key) for key in fault["loc"] if not re.fullmatch(r"int|constrained-str|.*\[.*", str(key))]
    reason = "should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
    return f"{'.'.join(keys)[:200] or 'its content'}: {reason}"


def _number(text: str) -> int | float:
    """A value that was written as 1.0 is 1."""
    return int(number) if (number := float(text)).is_integer() else number


def modality_of(channels: Iterable[str]) -> str | None:
    """The DICOM code that all of these channel names stand for, if there is one."""
    codes = {next((c for c, names in MODALITIES.items() if re.fullmatch(names, fold(n))), None) for n in channels}
    return codes.pop() if len(codes) == 1 else None
