import pytest

import tracegym
from tests.adapters.recording.agents import FRAMEWORKS, conversation
from tests.adapters.recording.pausing import script
from tests.scripted import openai_server
from tracegym.recorders.traces import open_traces


@pytest.fixture(params=FRAMEWORKS, ids=lambda framework: framework.name)
def framework(request):
    return request.param


@pytest.fixture
def server():
    with openai_server(conversation) as server:
        yield server


@pytest.fixture(scope="module")
def url():
    """Of a server for the apps that pause."""
    with openai_server(script) as server:
        yield server.url


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_unexpected_warning(recwarn):
    """Recording turns its own faults into warnings, which would otherwise hide them from these tests."""
    yield
    assert not [str(each.message) for each in recwarn if each.category is tracegym.TracegymWarning]


@pytest.fixture
def stored():
    def read(path="traces.db"):
        with open_traces(path) if str(path).endswith(".jsonl") else tracegym.Store(path) as store:
            return list(store.trajectories())

    return read
