"""The base classes of data and of settings."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from tracegym.core.errors import InputError

S = TypeVar("S", bound="Settings")


class Noun(BaseModel):
    """Frozen, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Settings(Noun):
    """Values that a user chooses. A wrong one is an InputError that names it."""

    model_config = ConfigDict(allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("; ".join(map(_fault, error.errors())) + ".") from None

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any, info: ValidationInfo) -> Any:
        """A path may stand for its text, a single item for a list, and None for an empty one."""
        if get_origin(cls.model_fields[str(info.field_name)].annotation) is not list:
            return _text_of_path(given)
        items = [] if given is None else [given] if isinstance(given, str | int | os.PathLike) else given
        return [*map(_text_of_path, items)] if isinstance(items, list | tuple) else items

    def part(self, kind: type[S]) -> S:
        """Those of these settings that `kind` has."""
        return kind(**{name: value for name, value in self if name in kind.model_fields})


def _text_of_path(given: Any) -> Any:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def _fault(error: Mapping[str, Any]) -> str:
    where, said = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ").rstrip(".")
    if error["type"] == "extra_forbidden":
        return f"There is no option {error['loc'][-1]}"
    if isinstance(error.get("ctx", {}).get("error"), InputError) and isinstance(error["input"], Mapping):
        return f"{where}: {said}" if where else said  # settings within these have named their own fault
    return f"{where} is {error['input']!r}: {said}" if where else said
