"""The base of everything that is validated on its way in from a file."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from medcss.errors import ConfigError

MAX_TOML_BYTES = 1 << 20


class Record(BaseModel):
    """An immutable model that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                remedy = f"Did you mean '{near[0]}'?" if near else f"The keys are: {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key '{key}'. {remedy}")
        return given

    @classmethod
    def from_settings(cls, settings: dict[str, Any], where: object) -> Self:
        """Validate what a user wrote in `where`."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError(f"{where}: {explain(error)}") from None


def explain(error: ValidationError) -> str:
    """One clause for each fault, led by the dotted key that it concerns."""
    faults = ((".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors())
    return "; ".join(f"{key}: {message}" if key else message for key, message in faults)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise ConfigError(f"{path}: larger than 1 MiB, so it is no settings file. Check the path.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML ({error}). Correct it, and save it as UTF-8.") from None
