"""What the tests of Ray share."""

import json

import tracegym
from tests.scripted import ScriptedModel, call, say


def doubler(request):
    """Right on every task but 3."""
    last = request.messages[-1]
    if last.role != "tool":
        return call("double", n=int(last.content))
    return say("no idea" if last.content == "6" else last.content)


def collected(store, benchmark, model=None, **options):
    tracegym.collect(benchmark, model or ScriptedModel(doubler), store=store, **options)
    return stored(store)


def stored(store):
    with tracegym.Store(store) as traces:
        return sorted(traces.trajectories(), key=lambda run: run.task.id)


def essence(runs):
    """All but ids and times."""
    times = {"__all__": {"started_at", "seconds"}}
    apart = {"id": True, "started_at": True, "ended_at": True, "steps": times, "tool_results": times}
    return sorted((run.model_dump(exclude=apart) for run in runs), key=json.dumps)
