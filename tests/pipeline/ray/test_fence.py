"""An agent on a Ray worker is held to the same fence."""

import json
import os
import secrets
import subprocess
import sys

import pytest

from tests.tickets import ticket_server

pytestmark = pytest.mark.heavy

APP = """
import contextlib, urllib.request

def run(ctx):
    for url in {urls}:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(url, b"ticket")
    return "0"
"""


def test_a_worker_blocks_counts_and_allows_as_the_driver_does(tmp_path):
    variables = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    line = "-m tracegym eval --benchmark minictf:basic --model expert --agent app.py:run --tasks 2"
    with ticket_server() as allowed, ticket_server() as other:
        (tmp_path / "app.py").write_text(APP.format(urls=[allowed.url, other.url]))
        words = [sys.executable, *line.split(), "--allow-host", allowed.address, "--ray", "local", "--json"]
        done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (len(allowed.bodies), other.bodies) == (2, []), done.stderr
    assert json.loads(done.stdout)["blocked_by_tool"] == {f"connect {other.address}": 2}
    assert done.stderr.count("The agent tried to reach") == 1
