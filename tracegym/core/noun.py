"""The base class of every piece of data."""

from pydantic import BaseModel, ConfigDict


class Noun(BaseModel):
    """Frozen, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")
