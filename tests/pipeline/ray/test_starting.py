"""Starting Ray, ending it, and doing without it."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from click.testing import CliRunner

from tests.manual.pages import ROOT
from tests.sandboxes import eventually
from tests.scripted import openai_server
from tracegym.app.cli import main

pytestmark = pytest.mark.heavy

EVAL = ["eval", "--benchmark", "minictf:basic", "--model", "expert", "--tasks", "1"]
PROGRAM = (
    "import sys, tracegym; assert tracegym.evaluate('minictf:basic', 'expert', tasks=1, ray={!r}).rate == 1"
)


def refusal(address):
    result = CliRunner().invoke(main, [*EVAL, "--ray", address], catch_exceptions=False)
    assert result.exit_code == 2
    return result.stderr


def test_ray_is_not_imported_unless_it_is_asked_for():
    subprocess.run(
        [sys.executable, "-c", PROGRAM.format(None) + "; assert 'ray' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    "address", ["", "locl", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:99999", "ray://127.0.0.1:1"]
)
def test_an_address_of_the_wrong_form_is_refused(address):
    assert "Give local, auto, or the HOST:PORT" in refusal(address)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in refusal("local")


def test_an_address_at_which_nothing_listens_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "No Ray cluster answers at 127.0.0.1:" in refusal(f"127.0.0.1:{closed.getsockname()[1]}")


def test_an_address_of_another_kind_of_server_is_refused():
    with openai_server(None) as server:
        command = [sys.executable, "-m", "tracegym", *EVAL, "--ray", f"127.0.0.1:{server.server_port}"]
        variables = os.environ | {"RAY_AUTH_TOKEN": "of-this-test"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Cannot join the Ray cluster" in done.stderr and "Traceback" not in done.stderr


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != "zombie"


@pytest.mark.parametrize("killed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_local_ray_ends_with_its_driver(killed, tmp_path):
    command = [
        sys.executable,
        "-Pc",
        PROGRAM.format("local") + "; print('done', flush=True); sys.stdin.read()",
    ]
    variables = os.environ | {"HOME": str(tmp_path)}
    (tmp_path / "secrets.py").write_text("KEY = 'mine'")  # a user's file, which must not stand for Python's
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, **pipes) as driver:
        assert driver.stdout.readline() == b"done\n"
        started = psutil.Process(driver.pid).children(recursive=True)
        assert {"raylet", "gcs_server"} <= {each.name() for each in started}
        if killed:
            driver.kill()
    assert driver.returncode == (-9 if killed else 0)
    eventually(lambda: not any(map(running, started)))
    assert (tmp_path / ".ray/auth_token").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_local_ray_tries_no_address_but_loopback(tmp_path):
    """In a network namespace that has loopback alone, so that an attempt would reach nothing."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if (
        not all(map(shutil.which, ["unshare", "strace", "ip"]))
        or subprocess.run([*isolated, "true"]).returncode
    ):
        pytest.skip("needs strace, ip and user namespaces")
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", tmp_path / "calls"]
    command = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *traced]
    program = [sys.executable, "-c", "import ray; " + PROGRAM.format("local")]
    subprocess.run([*command, *program], cwd=ROOT, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    hosts = set(
        re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?(.+?)"', (tmp_path / "calls").read_text())
    )
    assert hosts and hosts <= {"127.0.0.1", "::1"}
