"""The base classes of data and of settings."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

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
            faults = (
                f"There is no option {each['loc'][-1]}"
                if each["type"] == "extra_forbidden"
                else each["msg"].removeprefix("Value error, ")
                if not each["loc"]
                else f"{'.'.join(map(str, each['loc']))} is {each['input']!r}: {each['msg']}"
                for each in error.errors()
            )
            raise InputError("; ".join(faults) + ".") from None

    def part(self, kind: type[S]) -> S:
        """Those of these settings that `kind` has."""
        return kind(**{name: value for name, value in self if name in kind.model_fields})
