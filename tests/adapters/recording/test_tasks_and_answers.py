"""A recorded task can be run again, and a structured answer is JSON."""

import asyncio
import enum
import json
from datetime import date

import pytest
from autogen_agentchat.messages import StructuredMessage, TextMessage
from langchain.agents.structured_output import ToolStrategy
from langgraph.graph import MessagesState
from pydantic import BaseModel

import tracegym
from tests.adapters.recording.agents import AUTOGEN, LANGCHAIN, STRANDS, Verdict
from tests.adapters.recording.test_langchain import around
from tests.scripted import call, openai_server, say


class Level(enum.Enum):
    LOW = "low"


class Alert(BaseModel):
    seen: date
    level: Level | None = None


class Desk(MessagesState):
    host: str
    verdict: Verdict


def test_structured_output_is_the_answer(framework, stored):
    reply = say('{"label": "safe"}') if framework is AUTOGEN else call("Verdict", label="safe")
    options = {
        LANGCHAIN: {"response_format": ToolStrategy(Verdict)},
        AUTOGEN: {"output_content_type": Verdict, "output_content_type_format": "It is {label}."},
        STRANDS: {"structured_output_model": Verdict},
    }
    with openai_server(lambda _: reply) as server:
        framework.ask(tracegym.record(framework.agent(server.url, (), **options[framework])), "Go")
    [run] = stored()
    assert (run.answer, run.task.prompt, run.task.input) == ('{"label":"safe"}', "Go", None)


@pytest.mark.parametrize("include_raw", [False, True])
def test_a_models_structured_output_is_the_answer(include_raw, stored):
    with openai_server(lambda _: say('{"label": "safe"}')) as server:
        model = LANGCHAIN.model(server.url).with_structured_output(Verdict, include_raw=include_raw)
        tracegym.record(model).invoke("Go")
    assert stored()[0].answer == '{"label":"safe"}'


def test_a_typed_state_is_plain_json_and_runs_again(stored):
    graph = tracegym.record(around(lambda state: {"level": Level.LOW}, Alert))
    graph.invoke(Alert(seen=date(2026, 1, 2)))
    graph.invoke(stored()[0].task.input)
    first, again = stored()
    assert first.task == again.task
    assert json.loads(first.answer) == json.loads(again.answer) == {"seen": "2026-01-02", "level": "low"}


def test_fields_beside_the_messages_are_part_of_the_task_and_may_be_the_answer(stored):
    graph = tracegym.record(around(lambda state: {"verdict": Verdict(label=state["host"].upper())}, Desk))
    for host in "ab":
        graph.invoke({"messages": [("user", "Triage.")], "host": host})
    graph.invoke(stored()[0].task.input)
    a, b, again = stored()
    assert (a.task.prompt, b.task.prompt) == ("Triage.", "Triage.")
    assert a.task == again.task and a.task.id != b.task.id
    assert json.loads(again.answer)["verdict"] == {"label": "A"}


def test_a_history_that_is_given_with_the_prompt_is_kept(framework, stored):
    turns = [("user", "Tea?"), ("assistant", "Green?"), ("user", "Yes.")]

    def run(url, given):
        agent = tracegym.record(framework.agent(url))
        if framework is LANGCHAIN:
            agent.invoke(given or {"messages": turns})
        elif framework is STRANDS:
            agent(given or [{"role": role, "content": [{"text": text}]} for role, text in turns])
        else:
            given = given or [{"source": role, "content": text} for role, text in turns]
            asyncio.run(agent.run(task=[TextMessage.load(each) for each in given]))

    with openai_server(lambda _: say("3")) as server:
        run(server.url, None)
        run(server.url, stored()[0].task.input)
    first, again = stored()
    assert (first.task.prompt, first.task) == ("Yes.", again.task)
    assert server.bodies[0] == server.bodies[1] and len(first.steps[0].messages) == 4


def test_an_autogen_structured_task_is_kept(server, stored):
    task = StructuredMessage[Verdict](source="user", content=Verdict(label="x"), format_string="Check it.")
    asyncio.run(tracegym.record(AUTOGEN.agent(server.url)).run(task=task))
    [run] = stored()
    assert (run.task.prompt, run.task.input[0]["content"]) == ("Check it.", {"label": "x"})
