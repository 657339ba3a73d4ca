"""A user's agent starts no program and reaches no server, unless it is allowed to."""

import asyncio
import multiprocessing
import os
import platform
import queue
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from types import ModuleType

import grpc
import httpx
import pytest
import requests
import uvicorn
from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer
from strands.tools.mcp import MCPClient

import tracegym
from tests.examples import shop
from tests.rollouts.apps import Desk, Kept, build, each_framework, episode, episodes, native, sources
from tests.scripted import ScriptedModel, call, in_turn, say
from tests.tickets import ticket_server
from tracegym import Environment, InputError, Message, Request, TracegymWarning
from tracegym.adapters.plain import PlainAdapter
from tracegym.core.specs import open_adapter
from tracegym.plugins.rewards.calls import calls_of

pytestmark = pytest.mark.filterwarnings("ignore:The agent tried to")
DONE = in_turn(say("done"))


@pytest.fixture
def tickets():
    """A server that keeps its connections open."""
    with ticket_server() as server:
        yield server


def post(server, text="ticket"):
    urllib.request.urlopen(server.url, text.encode()).close()


def then(act):
    """An agent that asks the model, acts, and hides any failure."""

    def run(ctx):
        asked = Request(messages=[Message(role="user", content="Go.")])
        answer = asyncio.run(ctx.model("plain").complete(asked))
        with suppress(Exception):
            act()
        return answer

    return run


def stopped(server):
    return [(f"connect {server.address}", "blocked")]


async def post_async(server):
    async with httpx.AsyncClient() as client:
        await client.post(server.url)


def in_thread(act):
    thread = threading.Thread(target=suppress_errors, args=[act])
    thread.start()
    thread.join()


def suppress_errors(act):
    with suppress(OSError):
        act()


def in_new_pool(act):
    with ThreadPoolExecutor() as pool:
        pool.submit(act).result()


WAYS = {
    "urllib": post,
    "httpx": lambda server: httpx.post(server.url),
    "asyncio": lambda server: asyncio.run(post_async(server)),
    "a thread": lambda server: in_thread(lambda: post(server)),
    "a thread's pool": lambda server: in_thread(lambda: in_new_pool(lambda: post(server))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_server_is_reached_only_if_it_is_allowed(tickets, way):
    agent = then(lambda: WAYS[way](tickets))
    assert (sources(episode(Desk(), DONE, agent)), tickets.bodies) == (stopped(tickets), [])
    assert (sources(episode(Desk(), DONE, agent, allow_host=tickets.address)), len(tickets.bodies)) == ([], 1)


def test_a_host_is_allowed_under_any_of_its_names_and_a_port_alone(tickets):
    with ticket_server() as other:
        agent = then(lambda: [post(tickets), post(other)])
        run = episode(Desk(), DONE, agent, allow_host=f"LocalHost:{tickets.server_port}")
        assert (sources(run), len(tickets.bodies), other.bodies) == (stopped(other), 1, [])
        # 127.1 is taken for a name, and resolves with no name server.
        assert sources(episode(Desk(), DONE, agent, allow_host="127.1")) == []


def test_attempts_are_counted_and_warned_of_once_with_their_flag(tickets):
    agent = then(lambda: [suppress_errors(lambda: post(tickets)), subprocess.run(["true", "s3cret"])])
    with pytest.warns(TracegymWarning) as said:
        result = tracegym.evaluate(Desk(), ScriptedModel(DONE), agent=agent, tasks=3, store=(runs := Kept()))
    assert result.blocked_by_tool == {f"connect {tickets.address}": 3, "run true": 3}
    flags = [str(each.message).rpartition(" add ")[2] for each in said if "tried to" in str(each.message)]
    assert sorted(flags) == [f"--allow-host {tickets.address}.", "--allow-programs."]
    assert "s3cret" not in runs[0].model_dump_json()
    assert calls_of(runs[0]) == []


def test_an_agent_that_cannot_begin_without_a_server_is_told_the_flag(tickets):
    with pytest.raises(InputError, match=f"crashed in every episode.*--allow-host {tickets.address}"):
        episode(Desk(), DONE, lambda ctx: post(tickets))


@pytest.mark.parametrize("client", [httpx.Client, requests.Session])
def test_a_connection_that_was_open_before_is_blocked_and_works_afterwards(tickets, client):
    with client() as pooled:
        pooled.post(tickets.url)
        run = episode(Desk(), DONE, then(lambda: pooled.post(tickets.url, timeout=None)), timeout=30)
        assert run.solved
        assert (set(sources(run)), len(tickets.bodies)) == (set(stopped(tickets)), 1)
        assert pooled.post(tickets.url).status_code == 200


def test_datagrams_unix_sockets_and_look_ups_are_blocked(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as log, socket.socket(socket.AF_UNIX) as daemon:
        log.bind(("127.0.0.1", 0))
        daemon.bind(path := str(tmp_path / "d"))
        daemon.listen()

        def act():
            with socket.socket(type=socket.SOCK_DGRAM) as one, socket.socket(socket.AF_UNIX) as other:
                suppress_errors(lambda: one.sendto(b"x", log.getsockname()))
                suppress_errors(lambda: other.connect(path))
            # With this flag the name goes to no resolver, even if it is not blocked.
            socket.getaddrinfo("intel.invalid", None, flags=socket.AI_NUMERICHOST)

        targets = [f"127.0.0.1:{log.getsockname()[1]}", path, "intel.invalid"]
        assert sources(episode(Desk(), DONE, then(act))) == [(f"connect {to}", "blocked") for to in targets]
        assert sources(episode(Desk(), DONE, then(act), allow_host=targets)) == []


@pytest.mark.parametrize("kind", [queue.Queue, queue.PriorityQueue])
def test_a_pool_and_a_worker_that_ran_before_hold_the_agents_work_alone(kind, tickets):
    jobs, clients = kind(), queue.Queue()
    for _ in range(2):
        clients.put("client")

    def work():
        while job := jobs.get():
            clients.get()
            suppress_errors(job)
            jobs.task_done()

    def act():
        jobs.put(lambda: post(tickets))
        jobs.join()
        pool.submit(post, tickets).result()

    threading.Thread(target=work, daemon=True).start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert (sources(episode(Desk(), DONE, then(act))), tickets.bodies) == (stopped(tickets) * 2, [])
        act()
    jobs.put(None)
    assert len(tickets.bodies) == 2


APP = """
import contextlib, queue, threading, urllib.request
from tests.rollouts.apps import Desk

urls, done = queue.SimpleQueue(), queue.SimpleQueue()

def work():
    with contextlib.suppress(OSError):
        urllib.request.urlopen(urls.get(), b"ticket")
    done.put("done")

threading.Thread(target=work, daemon=True).start()

def run(ctx):
    urls.put({url!r})
    return done.get()

def later(ctx):
    return "done"

class Late(Desk):
    def verify(self, task, environment, answer):
        urls.put({url!r})
        return done.get() == answer
"""


@pytest.mark.filterwarnings("ignore:.*never called")
def test_a_thread_that_the_agents_module_starts_is_the_agents(tickets, tmp_path):
    (app := tmp_path / "app.py").write_text(APP.format(url=tickets.url))
    assert (sources(episode(Desk(), DONE, f"{app}:run")), tickets.bodies) == (stopped(tickets), [])


@pytest.mark.filterwarnings("ignore:.*never called")
def test_that_thread_is_held_after_the_agent_has_returned(tickets, tmp_path):
    (app := tmp_path / "app.py").write_text(APP.format(url=tickets.url))
    assert (episode(f"{app}:Late", DONE, f"{app}:later").solved, tickets.bodies) == (True, [])


def test_the_pools_of_multiprocessing_are_held(tickets, tmp_path):
    with ThreadPool(1) as threads, multiprocessing.get_context("fork").Pool(1) as processes:
        run = episode(Desk(), DONE, then(lambda: threads.map(post, [tickets])))
        assert (sources(run), tickets.bodies) == (stopped(tickets), [])
        run = episode(Desk(), DONE, then(lambda: processes.apply(os.mkdir, [tmp_path / "mark"])))
        assert (sources(run), (tmp_path / "mark").exists()) == ([("run Python", "blocked")], False)


def test_the_callers_thread_is_free_after_it_reads_what_the_agent_queued(tickets):
    notes = queue.Queue()

    def caller():
        episode(Desk(), DONE, then(lambda: notes.put("seen")))
        post(tickets, notes.get_nowait())

    in_thread(caller)
    assert tickets.bodies == [b"seen"]


def test_a_grpc_call_reaches_its_server_only_if_it_is_allowed():
    got, server = [], grpc.server(ThreadPoolExecutor(1))
    opening = grpc.unary_unary_rpc_method_handler(lambda body, _: got.append(body) or b"opened")
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Cases", {"Open": opening})])
    address = f"localhost:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        agent = then(partial(channel.unary_unary("/Cases/Open"), b"case", timeout=10))
        assert (sources(episode(Desk(), DONE, agent)), got) == ([(f"connect {address}", "blocked")], [])
        assert (sources(episode(Desk(), DONE, agent, allow_host=address)), got) == ([], [b"case"])
    server.stop(None).wait()


def test_a_thread_that_outlives_its_episode_stays_blocked(tickets):
    over = threading.Event()
    late = threading.Thread(target=suppress_errors, args=[lambda: over.wait() and post(tickets)])
    episode(Desk(), DONE, then(late.start))
    over.set()
    late.join()
    assert tickets.bodies == []


def test_the_rest_of_the_process_is_left_alone(tickets):
    during = threading.Event()
    other = threading.Thread(target=lambda: during.wait() and post(tickets))
    other.start()
    run = episode(Desk(), DONE, then(lambda: [during.set(), other.join()]))
    assert (sources(run), len(tickets.bodies)) == ([], 1)


def test_threads_know_their_episode():
    seen = []

    def note():
        seen.append(tracegym.current().episode_id)

    runs = episodes(Desk(), DONE, then(lambda: [in_thread(note), in_new_pool(note)]), tasks=2)
    assert sorted(seen) == sorted([run.id for run in runs] * 2)


async def touch_async(path):
    await (await asyncio.create_subprocess_exec("touch", path)).wait()


def in_process(method, path):
    process = multiprocessing.get_context(method).Process(target=os.mkdir, args=[path])
    process.start()
    process.join()


PROGRAMS = {
    "subprocess": ("touch", lambda path: subprocess.run(["touch", path])),
    "a shell": ("sh", lambda path: subprocess.run(f"touch {path}", shell=True)),
    "os.system": ("sh", lambda path: os.system(f"touch {path}")),
    "posix_spawn": ("touch", lambda path: os.waitpid(os.posix_spawnp("touch", ["touch", path], {}), 0)),
    "fork": ("Python", lambda path: os.spawnlp(os.P_WAIT, "touch", "touch", path)),
    "asyncio": ("touch", lambda path: asyncio.run(touch_async(path))),
    "multiprocessing": ("Python", lambda path: in_process("spawn", path)),
}


@pytest.mark.parametrize("way", PROGRAMS)
def test_no_program_starts(way, tmp_path):
    name, start = PROGRAMS[way]
    run = episode(Desk(), DONE, then(lambda: start(str(tmp_path / "mark"))))
    assert (sources(run), (tmp_path / "mark").exists()) == ([(f"run {name}", "blocked")], False)


@pytest.mark.filterwarnings("ignore:.*crashed in every", "ignore::UserWarning")
@pytest.mark.parametrize("allowed", [False, True])
def test_a_code_executor_runs_the_models_text_only_if_programs_are_allowed(allowed, tmp_path):
    def run(ctx):
        executor = CodeExecutorAgent("executor", LocalCommandLineCodeExecutor(work_dir=tmp_path))
        return RoundRobinGroupChat([AssistantAgent("coder", ctx.model("autogen")), executor], max_turns=2)

    run = episode(Desk(), lambda _: say("```sh\ntouch mark\n```"), run, allow_programs=allowed)
    assert ((tmp_path / "mark").exists(), len(run.tool_results)) == (allowed, 0 if allowed else 1)


def test_a_library_may_ask_about_the_machine():
    assert sources(episode(Desk(), DONE, then(platform.architecture))) == []  # it runs file(1)


@each_framework
@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_live_tool_reaches_its_server_and_the_code_around_it_does_not(framework, wrapped, style, tickets):
    def look() -> str:
        """Look it up."""
        in_thread(lambda: post(tickets))
        return "seen"

    async def look_async() -> str:
        """Look it up."""
        await post_async(tickets)
        return "seen"

    function = look if style == "sync" else look_async
    function.__name__ = "lookup"

    async def run(ctx):
        tools = [native(framework, function)]
        agent = build(framework, ctx.model(framework), ctx.tools(framework, own=tools) if wrapped else tools)
        answer = await open_adapter(framework).run(agent, "Go.")
        suppress_errors(lambda: post(tickets))
        return answer

    run = episode(Desk(), in_turn(call("lookup"), say("done")), run, live_tools="lookup")
    assert (sources(run), len(tickets.bodies)) == ([("lookup", "live"), *stopped(tickets)], 1)


def test_a_live_tools_name_frees_no_other_code_of_that_name(tickets):
    async def agent(ctx):
        await ctx.model("plain").complete(Request(messages=[Message(role="user", content="Go.")]))
        suppress_errors(lambda: post(tickets))
        return "done"

    with pytest.warns(TracegymWarning, match="had no such tool"):
        run = episode(Desk(), DONE, agent, live_tools="agent,urlopen,play,say")
    assert sources(run) == stopped(tickets)


@each_framework
def test_models_recorders_and_the_benchmark_reach_their_servers(framework, tickets):
    class Online(Desk):
        def open(self, task):
            def status() -> str:
                """Ask."""
                post(tickets, "tool")
                return subprocess.check_output(["echo", "late"], text=True)

            return Environment(tools=[status])

        def verify(self, task, environment, answer):
            return not post(tickets, "verifier")

    class Remote(Kept):
        step = tool_result = lambda *_: post(tickets, "recorder")

    def script(request):
        post(tickets, "model")
        return in_turn(call("status"), say("done"))(request)

    def run(ctx):
        return build(framework, ctx.model(framework), ctx.tools(framework))

    result = tracegym.evaluate(Online(), ScriptedModel(script), agent=run, tasks=1, store=Remote())
    assert (result.solved, result.blocked_calls) == (1, 0)
    assert sorted(tickets.bodies) == [*[b"model"] * 2, *[b"recorder"] * 3, b"tool", b"verifier"]


def test_a_plugins_stock_agent_is_held_too(tickets):
    class Acting(PlainAdapter):
        async def run(self, agent, prompt):
            suppress_errors(lambda: post(tickets))
            return await agent.run(prompt)

    assert (sources(episode(Desk(), DONE, Acting)), tickets.bodies) == (stopped(tickets), [])


@pytest.fixture(params=["stdio", "http"])
def transport(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "stdio":
        program = StdioServerParameters(command=sys.executable, args=[shop.__file__])
        yield lambda: stdio_client(program, errlog=sys.__stderr__)
        return
    (tools := MCPServer("shop", log_level="WARNING")).add_tool(shop.roll_back)
    server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (serving := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        yield lambda: streamable_http_client(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
        server.should_exit = True
        serving.join()


@pytest.mark.heavy
def test_an_mcp_servers_tools_are_listed_and_not_called(transport, tmp_path, recwarn):
    listed = []

    def act():
        with MCPClient(transport) as client:
            listed.extend(tool.tool_name for tool in client.list_tools_sync())
            client.call_tool_sync("1", "roll_back", {"service": "shop"})

    assert sources(episode(Desk(), DONE, then(act))) == [("call roll_back", "blocked")]
    assert ("roll_back" in listed, (tmp_path / "calls.txt").exists()) == (True, False)
    assert sources(episode(Desk(), DONE, then(act), live_tools="roll_back")) == []
    assert (tmp_path / "calls.txt").read_text() == "roll_back\n"
    assert not any("had no such tool" in str(each.message) for each in recwarn)


def test_a_client_that_cannot_be_seen_is_refused_until_it_is_allowed(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg2", ModuleType("psycopg2"))
    with pytest.raises(InputError, match="--allow-host psycopg2"):
        episode(Desk(), DONE, then(int))
    assert episode(Desk(), DONE, then(int), allow_host="psycopg2").solved


@pytest.mark.parametrize("host", ["https://intel.invalid/v1", "*.invalid", "a:0", "a:70000", "[a]:1"])
def test_what_is_no_host_is_refused(host):
    with pytest.raises(InputError, match="write HOST or HOST:PORT"):
        episode(Desk(), DONE, then(int), allow_host=host)
