"""llama-server and Ollama, each on a free loopback port for the length of a block."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, **body: Any) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with _DIRECT.open(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        error.msg += f": {error.read(300)!r}"
        raise


@contextmanager
def llama_server(model: Path | str, *flags: str) -> Iterator[str]:
    port = _free_port()
    command = ["llama-server", "--jinja", "-m", str(model), "--host", "127.0.0.1", "--port", port, *flags]
    with _running(command, f"http://127.0.0.1:{port}/health", {}):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(**modelfiles: Path | str) -> Iterator[str]:
    """It has a home of its own, with a model of each name."""
    host = f"127.0.0.1:{_free_port()}"
    with tempfile.TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        with _running(["ollama", "serve"], f"http://{host}/api/version", own):
            for name, path in modelfiles.items():
                command = ["ollama", "create", name, "-f", str(path)]
                done = subprocess.run(
                    command, env=os.environ | own, capture_output=True, text=True, check=False
                )
                if done.returncode:
                    raise RuntimeError(f"Ollama refused {path}: {done.stderr[-500:]}")
            yield f"http://{host}"


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextmanager
def _running(command: Sequence[str], health: str, environment: dict[str, str]) -> Iterator[None]:
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as server,
    ):
        try:
            while server.poll() is None:
                try:
                    _DIRECT.open(health, timeout=30).close()
                    break
                except OSError:
                    time.sleep(0.05)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} stopped: {log.read()[-2000:]}")
            yield
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()
