"""`serve`: a model behind OpenAI's, Azure's and Anthropic's APIs, with every call recorded."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from tracegym.adapters.http import key_from, needing_extra
from tracegym.app.gateway.settings import ServeSettings
from tracegym.core.episode import StoreSpec
from tracegym.core.errors import InputError
from tracegym.core.specs import ModelSpec
from tracegym.evaluation.pairs import AUDIT

if TYPE_CHECKING:
    from tracegym.app.gateway.server import Gateway


def serve(
    model: ModelSpec,
    *,
    store: StoreSpec = "traces.db",
    api_key: str | None = None,
    fallback: ModelSpec | None = None,
    shadow: ModelSpec | None = None,
    **options: Any,
) -> "Gateway":
    """Start a gateway in a thread, and return it once it answers. `options` are those of `tracegym serve`.

    Use the result in a `with` block, or call its `wait()` to serve until Ctrl-C.
    """
    settings, key = ServeSettings(**options), key_from(api_key)
    with needing_extra("The gateway"):
        from tracegym.adapters.http.routes import load_translators
        from tracegym.adapters.http.server import listen
        from tracegym.app.gateway.server import Gateway, Recording
    from tracegym.app.gateway.backend import Backend
    from tracegym.app.load import check_pair, open_deployed
    from tracegym.pipeline.destinations import check_store, recording_to

    if settings.audit != AUDIT and fallback is None:
        raise InputError("--audit is the share of a checkpoint's calls that go to --fallback too. Give one.")
    check_pair(model, fallback=fallback, shadow=shadow)
    if store is None:
        raise InputError("The gateway records every call, so it needs a store. Give one, or leave it out.")
    check_store(store)
    redactor = settings.redactor()
    with ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port, keyed=key is not None))
        deployed = open_deployed(model, fallback=fallback, shadow=shadow, audit=settings.audit)
        backend = stack.enter_context(closing(Backend(deployed, listener.getsockname()[1])))
        recorder = stack.enter_context(recording_to(store)).recorder
        assert recorder is not None
        host = stack.enter_context(closing(Recording(backend, recorder, redactor)))
        load_translators()  # now, so that no client waits for it
        return Gateway(host, listener, key, settings, stack.pop_all())
