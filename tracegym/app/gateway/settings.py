"""The options of `serve`."""

from pydantic import Field

from tracegym.adapters.http import BODY_MEGABYTES
from tracegym.evaluation.pairs import AUDIT
from tracegym.pipeline.destinations import RedactionSettings


class ServeSettings(RedactionSettings):
    host: str = Field(default="127.0.0.1", description="Any address but loopback needs a key.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes any free port.")
    max_body_mb: float = Field(default=BODY_MEGABYTES, gt=0, le=1024, description="The largest request.")
    idle: float = Field(
        default=3600, gt=0, description="Seconds after which an episode stops waiting for a tool's result."
    )
    audit: float = Field(
        default=AUDIT,
        ge=0,
        le=1,
        description="The share of kept calls that go to --fallback too, to show drift.",
    )
