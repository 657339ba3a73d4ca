"""The adapters under the episode runner, which ends an episode by raising and by cancelling."""

import asyncio
import gc

import pytest

from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import Benchmark, Environment, Task
from tracegym.core.specs import open_adapter
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits


class Doubling(Benchmark):
    def tasks(self, split, seed):
        yield Task(id="1", prompt="Double 21.")

    def open(self, task):
        def double(n: int) -> int:
            """Double a number."""
            return 2 * n

        return Environment(tools=[double])

    def verify(self, task, environment, answer):
        return answer == "42"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("framework", ["langchain", "autogen", "strands"])
@pytest.mark.parametrize(
    ("last", "status"), [(say("42"), "done"), (call("double", id="c3", n=1), "truncated")]
)
def test_an_episode_matches_the_plain_loop_and_ends_quietly(framework, last, status, caplog):
    async def episode(name):
        model = ScriptedModel(in_turn(call("double", n="x"), call("double", id="c2", n=21), last))
        runner = Runner(Doubling(), model, open_adapter(name), limits=Limits(max_turns=3))
        trajectory = await runner.run(Task(id="1", prompt="Double 21."))
        return trajectory.status, trajectory.solved, model.requests

    native = asyncio.run(episode(framework))
    assert native == asyncio.run(episode("plain"))
    assert native[:2] == (status, status == "done")
    gc.collect()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []
