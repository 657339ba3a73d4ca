"""The rows that have a limit and no peer: recording, start-up and the store."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tracegym
from perf import workloads
from perf.bench import Bench
from perf.results import Row, limited
from tracegym import Message, Step, Store, Task, Trajectory
from tracegym.core.episode import Episode, Sink


def record_step(bench: Bench) -> Row:
    """A LangChain agent with `record`, without, and with an idle callback. Its model and tool are instant."""
    from perf.instant_agent import TURNS, agent, overheard_agent

    with tempfile.TemporaryDirectory() as scratch, Store(Path(scratch) / "traces.db") as store:
        agents = agent(), tracegym.record(agent(), store=store), overheard_agent()

        def each_step(which: Any) -> float:
            return _milliseconds(lambda: which.invoke({"messages": [("user", "Find the flag.")]})) / TURNS

        rounds = [[*map(each_step, agents)] for _ in range(1 + bench.scaled(100, least=3))]
        if (steps := store.stats().model_turns) != len(rounds) * TURNS:
            raise tracegym.TracegymError(f"Only {steps} of {len(rounds) * TURNS} steps were recorded.")
    return limited([recorded - plain for plain, recorded, _ in rounds[1:]], 1, "ms a step") | {
        "unrecorded": statistics.median(plain for plain, _, _ in rounds[1:]),
        "idle_callback": statistics.median(overheard - plain for plain, _, overheard in rounds[1:]),
    }


def record_memory(bench: Bench) -> Row:
    """The peak of a recorded run of 500 steps, over that of 50. Linear growth gives about 10."""
    short = bench.scaled(50, least=3)
    peaks = {str(turns): _peak_bytes(turns) for turns in (2, short, 10 * short)}  # the first loads modules
    return limited([peaks[str(10 * short)] / peaks[str(short)]], 12, "times the memory") | {"bytes": peaks}


def _peak_bytes(turns: int) -> int:
    from perf.instant_agent import agent

    with tempfile.TemporaryDirectory() as scratch, Store(Path(scratch) / "traces.db") as store:
        recorded = tracegym.record(agent(turns), store=store)
        tracemalloc.start()
        try:
            recorded.invoke({"messages": [("user", "Find the flag.")]}, {"recursion_limit": 4 * turns})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def store_write(bench: Bench) -> Row:
    """The demo's traces, written event by event. A step bears its tool result, and its share of the rest."""
    traces = workloads.demo_traces(bench.recipe, 1 + bench.scaled(100, least=3))
    with tempfile.TemporaryDirectory() as scratch, Store(Path(scratch) / "traces.db") as store:
        sink = Sink(store)

        def write(trace: Trajectory) -> None:
            episode = Episode(sink, trace.task)
            for at, step in enumerate(trace.steps):
                episode.add_step(step)
                for result in trace.tool_results[at : at + 1]:
                    episode.add_tool_result(result)
            episode.finish()

        times = [_milliseconds(write, trace) / len(trace.steps) for trace in traces]
    return limited(times[1:], 1, "ms a step")


def import_time(bench: Bench) -> Row:
    return limited(_process_seconds(bench, "-c", "import tracegym"), 0.3, "s")


def help_time(bench: Bench) -> Row:
    return limited(_process_seconds(bench, "-m", "tracegym", "--help"), 0.5, "s")


def store_page(bench: Bench) -> Row:
    """The slowest kind of page of 50, each time from a store that is opened for it."""
    size, traces = bench.scaled(30_000, least=100), workloads.demo_traces(bench.recipe, 8)
    kinds: dict[str, dict[str, Any]] = {
        "newest": {"newest_first": True},
        "last": {"offset": size - 50},
        "of_a_task": {"task": str(size // 16)},
        "by_status": {"status": "done", "offset": size // 2},
        "unscored": {"scored": False},
    }
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "traces.db"
        with Store(path) as store:
            for at in range(size):
                own = {"id": f"{at:032x}", "task": Task(id=str(at // 8)), "started_at": 1e9 + at}
                store.add(traces[at % len(traces)].model_copy(update=own))

        def page(filters: dict[str, Any]) -> None:
            with Store(path, create=False) as store:
                store.summaries(limit=50, **filters)

        times = {name: [_milliseconds(page, each) for _ in range(5)] for name, each in kinds.items()}
    row = limited(max(times.values(), key=statistics.median), 100, "ms")
    return row | {
        "trajectories": size,
        "pages": {name: statistics.median(each) for name, each in times.items()},
    }


def store_growth(bench: Bench) -> Row:
    """Bytes beyond those of an empty store, at 200 turns a run over those at 20. Linear growth gives 10."""
    empty, short, long = (_stored_bytes(bench.scaled(20, least=4), turns) for turns in (0, 20, 200))
    row = limited([(long - empty) / (short - empty)], 12, "times the size")
    return row | {"bytes": {"0": empty, "20": short, "200": long}}


def _stored_bytes(runs: int, turns: int) -> int:
    source = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        with Store(Path(scratch) / "traces.db") as store:
            for _ in range(runs):
                episode, history = Episode(Sink(store)), [Message(role="system", content="Be brief.")]
                for _ in range(turns):
                    history.append(Message(role="user", content=source.randbytes(100).hex()))
                    reply = Message(role="assistant", content=source.randbytes(50).hex())
                    episode.add_step(Step(messages=history, output=reply))
                    history.append(reply)
                episode.finish()
        return sum(path.stat().st_size for path in Path(scratch).iterdir())


def _process_seconds(bench: Bench, *arguments: str) -> list[float]:
    """Whole processes, with the interpreter's own start. The first warms the disk's cache."""

    def run() -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    return [_milliseconds(run) / 1000 for _ in range(1 + bench.scaled(9))][1:]


def _milliseconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - started)
