import sys

import pytest

import tracegym
from tests import tiny
from tests.adapters.recording.agents import LANGCHAIN
from tests.manual.reader import Reader
from tests.scripted import openai_server, say
from tests.trainers.export.checkpoints import untrained


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    untrained(folder / "base")
    (folder / "base/tracegym.json").unlink()
    tracegym.collect(tiny.Coin, "expert", store=folder / "traces.db", tasks=2)
    tracegym.train_sft(folder / "base", store=folder / "traces.db", out=folder / "trained", epochs=1)
    return folder


@pytest.fixture
def reader(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with openai_server(lambda request: say("benign")) as server:
        yield Reader(models, LANGCHAIN.model(server.url))
    sys.modules.pop("my_app", None)
