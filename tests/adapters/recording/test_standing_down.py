"""A recorded app that is run under evaluation writes nothing to its own store."""

from pathlib import Path

import pytest

import tracegym
from tests.adapters.recording.agents import LANGCHAIN
from tests.scripted import ScriptedModel, openai_server, say
from tracegym.core.specs import open_adapter


class Quiz(tracegym.Benchmark):
    def tasks(self, split, seed):
        yield tracegym.Task(id="1", prompt="Tea?")

    def open(self, task):
        return tracegym.Environment(tools=[])

    def verify(self, task, environment, answer):
        return answer == "3"


def evaluate(app, **options):
    model = ScriptedModel(lambda _: say("3"))
    return tracegym.evaluate(Quiz(), model, agent=app, tasks=1, store="eval.db", **options)


@pytest.mark.parametrize("returns_the_agent", [False, True])
def test_an_app_that_records_makes_no_store(framework, returns_the_agent, stored):
    async def app(ctx):
        stock = open_adapter(framework.name).agent(ctx.model(framework.name), [], "")
        agent = tracegym.record(stock, "production.db")
        if returns_the_agent:
            return agent
        with tracegym.episode("production.jsonl", task="ticket-42") as episode:
            answer = await framework.run(agent, ctx.task.prompt)
            episode.score(0.5)
        return answer

    assert evaluate(app).solved == 1
    assert not list(Path().glob("production*"))
    [run] = stored("eval.db")
    assert (run.task.id, len(run.steps), run.score.outcome) == ("1", 1, 1)


def test_an_agent_that_was_recorded_before_goes_on_recording_afterwards(framework, stored):
    def app(ctx):
        ctx.model("langchain").invoke("Tea?")
        return framework.ask(agent, "Rollout")

    with openai_server(lambda _: say("3")) as server:
        agent = tracegym.record(framework.agent(server.url, ()))
        assert evaluate(app, allow_host=f"127.0.0.1:{server.server_port}").solved == 1
        framework.ask(agent, "Real")
    assert [run.task.prompt for run in stored()] == ["Real"]


def test_an_agent_that_was_recorded_under_evaluation_records_real_runs(stored):
    made = []

    def app(ctx):
        made.append(tracegym.record(LANGCHAIN.agent(server.url)))
        return ctx.model("langchain").invoke("Tea?").content

    with openai_server(lambda _: say("3")) as server:
        evaluate(app)
        LANGCHAIN.ask(made[0], "Real")
    assert [run.task.prompt for run in stored()] == ["Real"]
