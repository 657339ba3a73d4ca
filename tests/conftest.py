import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.scripted import openai_server
from tracegym import TracegymWarning

# Strands looks for AWS credentials, and litellm for a price list, unless told not to.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
if not os.environ.get("TRACEGYM_TEST_DOCKER"):
    os.environ["DOCKER_HOST"] = f"unix://{Path(__file__).parent}/no-engine"
    os.environ.pop("DOCKER_CONTEXT", None)
# Or the first redaction would make a key file in the home folder.
os.environ["TRACEGYM_REDACTION_KEY"] = "a key that only the tests use"


@pytest.fixture(autouse=True, scope="module")
def libraries_frozen():
    """Or each collection would walk the millions of objects that torch and the frameworks have made."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_warning(recwarn):
    """An "error" filter would not do: tracegym logs a warning that would raise."""
    yield
    assert [str(each.message) for each in recwarn if each.category is TracegymWarning] == []


@pytest.fixture
def serve(monkeypatch):
    """Starts a scripted server, which litellm's `openai/` models then reach."""
    monkeypatch.setattr("tracegym.plugins.models.litellm.RETRY_DELAYS", (0, 0))
    with ExitStack() as stack:

        def start(script, kind=openai_server):
            server = stack.enter_context(kind(script))
            monkeypatch.setenv("OPENAI_API_KEY", "test")
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_BASE", server.url)
            return server

        yield start


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """So that `-m gpu` finds every test that needs one."""
    for item in items:
        if any("CUDA" in each.kwargs.get("reason", "") for each in item.iter_markers("skipif")):
            item.add_marker("gpu")
