"""With no key, the gateway and the viewer answer their owner alone."""

import os
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx2
import pytest

import tracegym
from tests.app.gateway.clients import refusal, user
from tests.stores import recording, store_of
from tracegym.adapters.http import gate

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who is connecting")


@pytest.fixture
def viewer(tmp_path):
    return lambda: tracegym.view(store_of(tmp_path / "t.db", [recording(1)]), port=0)


@pytest.fixture
def unknown_users(monkeypatch):
    monkeypatch.setattr(gate, "_NETLINK_SOCK_DIAG", -1)


def status_for(uid, url, **headers):
    """A socket belongs to the user who owns its descriptor, which root may hand over."""
    parts = urlsplit(url)
    with socket.socket(socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET) as line:
        os.fchown(line.fileno(), uid, -1)
        line.connect((parts.hostname, parts.port))
        connection = HTTPConnection(parts.netloc)
        connection.sock = line
        connection.request("GET", parts.path, headers=headers)
        with connection.getresponse() as answer:
            return answer.status


@on_linux
@pytest.mark.skipif(sys.platform == "linux" and os.geteuid() != 0, reason="acting as another user needs root")
def test_another_user_is_refused_unless_there_is_a_key(start, viewer):
    with viewer() as page:
        assert urlsplit(page.url).path == ""
        for url in (f"{start().gateway.url}/models", f"{page.url}/api/trajectories", f"{page.url}/"):
            assert [status_for(uid, url) for uid in (0, 65534)] == [200, 403]
    assert status_for(65534, f"{start(api_key='k').gateway.url}/models", Authorization="Bearer k") == 200


@on_linux
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_connection_is_ours_only_while_we_hold_it(host):
    try:
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip("needs IPv6")
    with server, socket.create_connection(far := server.getsockname()[:2]) as client:
        near = client.getsockname()[:2]
        assert gate.is_ours(near, far)
        assert gate.url_key_for(server, None) is None
        assert not gate.is_ours(far, (host, 1))  # the listener is ours, but is no such connection
        client.close()
        assert not gate.is_ours(near, far)


def test_where_users_cannot_be_told_apart_the_gateways_url_has_a_key(start, unknown_users):
    served, other = start(), start()
    bare, key, _ = served.gateway.url.rsplit("/", 2)
    assert served.chat(user("Hi"))
    assert served.get(f"{bare}/{key}/episodes/a/v1/models").status_code == 200
    for path in ("/v1", other.base_url.path.rstrip("/"), f"/{key[:-1]}/v1"):
        assert refusal(served.get(f"{bare}{path}/models")) == (403, "user_not_allowed")


def test_where_users_cannot_be_told_apart_the_viewers_url_lets_a_browser_in(viewer, unknown_users):
    with viewer() as page, httpx2.Client(trust_env=False, follow_redirects=True) as browser:
        bare = page.url.rpartition("/")[0]
        assert browser.get(f"{page.url}/api/trajectories").status_code == 200
        assert refusal(browser.get(f"{bare}/api/trajectories")) == (403, "user_not_allowed")
        assert browser.get(page.url).url == f"{bare}/"
        assert browser.get(f"{page.url}/trajectories?q=a").url == f"{bare}/trajectories?q=a"
        assert browser.get(f"{bare}/api/trajectories").status_code == 200
