"""Keys, web pages, limits, and what is refused before a model loads."""

import json
import socket
import subprocess
import sys

import httpx2
import pytest
from click.testing import CliRunner

import tracegym
from tests.app.gateway.clients import ECHO, LOOK, echo, gateway_process, refusal, result, user
from tracegym import InputError
from tracegym.app.cli import main

JSON = {"Content-Type": "application/json"}
KEY = "made-up-key-0123"
LOADED = []


def slow_model():
    LOADED.append(True)
    return ECHO


def test_a_key_is_needed_on_every_route(start, monkeypatch):
    monkeypatch.setenv("TRACEGYM_API_KEY", KEY)
    served = start()
    for given in (
        None,
        "Bearer",
        f"Bearer {KEY}x",
        f"Bearer {KEY[:-1]}",
        f"Basic {KEY}",
        KEY,
        b"Bearer \xe9",
    ):
        headers = {"Authorization": given} if given else {}
        for response in (
            served.send_chat(user("Hi"), headers=headers),
            served.get("models", headers=headers),
            served.post("episodes/a/score", json={"score": 1}, headers=headers),
        ):
            assert refusal(response) == (401, "invalid_api_key")
            assert KEY[:-1] not in response.text
    assert served.model.requests == []
    assert served.chat(user("Hi"), headers={"Authorization": f"bearer {KEY}", "Host": "gateway.test"})


@pytest.mark.heavy
def test_no_key_is_stored_or_printed_and_sigterm_is_a_clean_stop(tmp_path):
    with gateway_process(tmp_path / "traces.db", "--api-key", KEY, stderr=subprocess.PIPE) as (process, url):
        for key, status in ((KEY, 200), (f"{KEY}-wrong", 401)):
            headers, body = {"Authorization": f"Bearer {key}"}, {"messages": [user("Hi")]}
            response = httpx2.post(f"{url}/chat/completions", json=body, headers=headers, trust_env=False)
            assert response.status_code == status
        process.terminate()
        assert (process.communicate(), process.returncode) == (("", ""), 0)
    stored = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    assert b"re: Hi" in stored
    assert KEY.encode() not in stored


def test_a_key_that_a_provider_quotes_reaches_neither_client_nor_store(start, monkeypatch):
    monkeypatch.setenv("PROVIDER_API_KEY", KEY)

    def script(request):
        if len(request.messages) > 1:
            raise InputError(f"Incorrect key {KEY}.")
        return echo(request)

    served = start(script)
    asking, _ = served.chat(user("Hi"), tools=[LOOK])
    told = served.send_chat(user("Hi"), asking, result(asking, "x")).json()["error"]["message"]
    assert told == served.runs()[0].error == "Incorrect key [key]."


def test_stopping_during_a_half_sent_request_prints_nothing(start, caplog):
    served = start()
    head = "Host: localhost\r\nContent-Length: 99\r\nExpect: 100-continue"
    with socket.create_connection(("127.0.0.1", served.base_url.port)) as line:
        line.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert line.recv(12) == b"HTTP/1.1 100"
        served.gateway.close()
    assert caplog.text == ""


def test_a_web_page_cannot_use_a_keyless_gateway(start):
    served = start()
    for headers, expected in [
        ({"Origin": "https://page.test"}, (403, "origin_not_allowed")),
        ({"Origin": "null"}, (403, "origin_not_allowed")),
        ({"Origin": "http://localhost:3000"}, (403, "origin_not_allowed")),
        ({"Sec-Fetch-Site": "cross-site"}, (403, "origin_not_allowed")),
        ({"Host": "page.test:8000"}, (403, "host_not_allowed")),
        ({"Host": "127.0.0.1.page.test"}, (403, "host_not_allowed")),
        ({"Content-Type": "text/plain"}, (415, "unsupported_media_type")),
        ({"Content-Type": "text/plain; application/json"}, (415, "unsupported_media_type")),
    ]:
        assert refusal(served.send_chat(user("Hi"), headers=headers)) == expected
    assert served.model.requests == []
    for host in ("localhost:1", "LOCALHOST", "[::1]:1"):
        assert served.chat(
            user("Hi"), headers={"Host": host, "Content-Type": "application/json; charset=utf-8"}
        )


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_limit_is_exact(start, chunked):
    served = start(max_body_mb=0.25)

    def send(size):
        body = json.dumps({"messages": [user("Hi")]}).ljust(size).encode()
        parts = (body[at : at + 9999] for at in range(0, size, 9999))
        return served.post("chat/completions", content=parts if chunked else body, headers=JSON)

    assert refusal(send(2**18 + 1)) == refusal(send(2**22)) == (413, "request_too_large")
    assert send(2**18).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(start):
    with socket.create_connection(("127.0.0.1", start().base_url.port)) as line:
        line.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 16777217\r\n\r\n"
        )
        assert line.recv(12) == b"HTTP/1.1 413"


def test_nesting_is_limited_and_the_body_must_be_json(start):
    served = start()

    def send(text):
        return served.post("chat/completions", content=text, headers=JSON)

    def nested(depth):
        return send(f'{{"messages": [{json.dumps(user("Hi"))}], "metadata": {"[" * depth}{"]" * depth}}}')

    assert nested(63).status_code == 200
    assert refusal(nested(64)) == refusal(nested(1_000_000)) == (400, "too_deep")
    for text in (b"", b"{", b"[]", b"\xff\xff\xff", b'{"top_p": NaN}', b'{"top_p": 1e999}'):
        assert refusal(send(text)) == (400, "invalid_json")
    for encoding in ("utf-8-sig", "utf-16"):
        assert send(json.dumps({"messages": [user("é")]}, ensure_ascii=False).encode(encoding)).is_success


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "is in use"),
        (["--host", "192.0.2.1"], "needs a key"),
        (["--api-key", "two words"], "cannot go in a header"),
        (["--api-key", ""], "is empty"),
        (["--redact-pattern", "("], "("),
        (["--port", "70000"], "port is 70000"),
        (["--store", __file__], "test_gate.py"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        usual = ["--port", str(taken.getsockname()[1]), "--store", str(tmp_path / "traces.db")]
        done = CliRunner().invoke(main, ["serve", "--model", f"{__name__}:slow_model", *usual, *flags])
    assert (done.exit_code, LOADED, list(tmp_path.iterdir())) == (2, [], [])
    assert cause in done.stderr
    assert "two words" not in done.stderr


def test_the_port_is_free_again_after_a_stop_or_a_failed_start(tmp_path):
    with tracegym.serve(ECHO, store=tmp_path / "traces.db", port=0) as gateway:
        port = httpx2.URL(gateway.url).port
    with pytest.raises(InputError, match="needs a benchmark"):
        tracegym.serve("expert", store=tmp_path / "traces.db", port=port)
    with pytest.raises(InputError, match="needs a store"):
        tracegym.serve(ECHO, store=None, port=port)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.heavy
def test_a_missing_extra_is_named():
    code = """
import sys, tracegym
sys.modules["fastapi"] = None
for use in (tracegym.serve, lambda model: tracegym.evaluate("minictf:basic", model, agent="cmd:cat")):
    try:
        use("expert")
    except tracegym.InputError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.count('pip install ".[serve]"') == 2, done.stderr
