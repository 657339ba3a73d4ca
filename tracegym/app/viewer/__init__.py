"""`view`: a local web page that shows what a store holds, and what training made of it."""

import os
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from pydantic import Field

from tracegym.core.noun import Settings

if TYPE_CHECKING:
    from tracegym.app.viewer.server import Viewer


class ViewSettings(Settings):
    host: str = Field(default="127.0.0.1", description="Any address but loopback needs TRACEGYM_API_KEY.")
    port: int = Field(default=8001, ge=0, le=65535, description="0 takes any free port.")
    model: str | None = Field(
        default=None, description="The id or folder whose tokenizer shows what the trainer saw."
    )
    evaluation: list[str] = Field(
        default=[], description="A result of `eval` that is not beside the store. May be repeated."
    )
    price: list[str] = Field(
        default=[],
        description="MODEL=IN,OUT: dollars for a million input and output tokens. May be repeated.",
    )


def view(store: str | os.PathLike[str] = "traces.db", **options: Any) -> "Viewer":
    """Start the viewer in a thread, and return it once it answers. `options` are those of `tracegym view`.

    Use the result in a `with` block, or call its `wait()` to serve until Ctrl-C. Its `url` is the page.
    """
    from tracegym.adapters.http import key_from, needing_extra
    from tracegym.app.viewer.evaluations import Evaluations
    from tracegym.app.viewer.source import Source
    from tracegym.app.viewer.tokenizers import Tokenizers
    from tracegym.evaluation.prices import Prices

    settings, key = ViewSettings(**options), key_from(None)
    prices = Prices.parse(settings.price)
    with needing_extra("The viewer"):
        from tracegym.adapters.http.server import listen
        from tracegym.app.viewer.server import Viewer, site
    with ExitStack() as stack:
        source = stack.enter_context(closing(Source(store)))
        app = site(
            source, Evaluations(source, settings.evaluation), Tokenizers(source, settings.model), prices
        )
        listener = listen(settings.host, settings.port, keyed=key is not None, what="the viewer")
        return Viewer(app, stack.enter_context(listener), key, stack.pop_all())
