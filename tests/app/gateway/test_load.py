"""Many clients at once, and a gateway that is killed."""

import asyncio
import http.client
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from urllib.parse import urlsplit

import pytest

import tracegym
from tests.app.gateway.clients import LOOK, echo, gateway_process, result, until, user
from tests.scripted import ScriptedModel

pytestmark = pytest.mark.heavy


def converse(url, client, numbers, answered):
    """Conversations of two calls that all open alike. Notes (episode, step's index, reply) for each call."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=200)) as line:

        def ask(*messages):
            body = json.dumps({"messages": messages, "tools": [LOOK]})
            line.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            reply = json.load(line.getresponse())
            answered.append((reply["episode_id"], len(messages) // 2, reply["choices"][0]["message"]))
            return reply["choices"][0]["message"], reply["episode_id"]

        for number in numbers:
            asking, episode = ask(user("Hi"))
            answer, same = ask(user("Hi"), asking, result(asking, f"{client}/{number}"))
            assert (answer["content"], same) == (f"re: {client}/{number}", episode)


def stored(path, answered):
    with tracegym.Store(path) as store:
        runs = {run.id: run for run in store.trajectories()}
    for episode, index, reply in answered:
        output = runs[episode].steps[index].output
        assert output.content == reply["content"]
        assert [each.id for each in output.tool_calls] == [each["id"] for each in reply.get("tool_calls", [])]
    return list(runs.values())


def test_64_clients_make_2048_calls_with_none_lost_or_mixed(start):
    class Uneven(ScriptedModel):
        delays = random.Random(0)

        async def complete(self, request):
            await asyncio.sleep(self.delays.random() / 50)
            return await super().complete(request)

    served, answered = start(Uneven(echo)), []
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda client: converse(served.gateway.url, client, range(16), answered), range(64)))
    runs = stored(served.store, answered)
    assert (len(answered), {(run.status, len(run.steps)) for run in runs}) == (2048, {("done", 2)})
    told = [f"{client}/{number}" for client in range(64) for number in range(16)]
    assert sorted(result.content for run in runs for result in run.tool_results) == sorted(told)
    assert all(run.answer == f"re: {run.tool_results[0].content}" for run in runs)


def test_every_answered_call_is_in_the_store_after_kill_9(tmp_path):
    answered, killed = [], threading.Event()

    def client(number):
        with suppress(OSError, http.client.HTTPException):
            converse(url, number, count(), answered)
        assert killed.is_set()

    with ThreadPoolExecutor(16) as pool, gateway_process(tmp_path / "traces.db") as (process, url):
        clients = pool.map(client, range(16))
        until(lambda: len(answered) > 64)
        killed.set()
        process.kill()
        list(clients)
    runs = {run.id: run for run in stored(tmp_path / "traces.db", answered)}
    assert {runs[episode].status for episode, index, _ in answered if index} == {"done"}
    assert {run.status for run in runs.values()} <= {"done", "interrupted"}
