import shlex
import sys
from pathlib import Path

import pytest

from tests.engine.vllm.games import terse
from tests.engine.vllm.standin import TRAINING, UPDATING, Loopback, StandIn
from tracegym.engine.vllm import client, publishing


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    for module in (client, publishing):
        monkeypatch.setattr(module, "PAUSES", (0.01, 0.01))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return terse(tmp_path_factory.mktemp("base"))


@pytest.fixture
def serve(base):
    """Makes a stand-in, by default one that is set up for training."""
    made = []

    def make(flags=TRAINING, variables=UPDATING, model=base):
        made.append(StandIn([model, *flags.split()], variables))
        return made[-1]

    yield make
    for server in made:
        server.close()


class Program(Loopback):
    """`command` is a `vllm_command`, and `servers` are the stand-ins that it has started."""

    def __init__(self):
        super().__init__()
        self.servers, self.pids = [], []
        relay = Path(__file__).with_name("relay.py")
        self.command = shlex.join([sys.executable, "-IS", str(relay), self.url, "serve", "--dtype=float32"])

    def answer(self, path, body, headers):
        self.pids += body["pids"]
        self.servers.append(StandIn(body["words"], body["variables"]))
        return self.servers[-1].server_port


@pytest.fixture
def program(tmp_path, monkeypatch):
    (logs := tmp_path / "logs").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(logs))
    made = Program()
    made.logs = logs
    yield made
    for server in (made, *made.servers):
        server.close()
