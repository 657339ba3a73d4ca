"""A returned agent is run as it was when it was recorded, and its answer is read in the same way."""

import asyncio
import json
import warnings

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import HandoffTermination
from autogen_agentchat.messages import StructuredMessage, TextMessage
from autogen_agentchat.teams import Swarm
from langchain_core.prompts import ChatPromptTemplate
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

import tracegym
from tests.rollouts.apps import Desk, Kept, build, each_framework, episode
from tests.scripted import ScriptedModel, call, say
from tracegym import TracegymWarning

TURNS = [("user", "Tea?"), ("assistant", "Green?"), ("user", "Yes.")]


def recorded(framework, make, ask):
    runs, model = Kept(), ScriptedModel(lambda _: say("done"))
    ask(tracegym.record(make(tracegym.load(model, framework)), runs))
    return runs[-1]


def again(first, framework, make):
    desk = Desk()
    desk.tasks = lambda *_: [first.task.model_copy(update={"recorded_in": first.id})]
    return episode(desk, lambda _: say("done"), lambda ctx: make(ctx.model(framework)))


def images(message):
    return [each["image_url"]["url"] for each in message.attachments]


def assert_runs_alike(framework, make, ask):
    first = recorded(framework, make, ask)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        second = again(first, framework, make)
    assert TracegymWarning not in [each.category for each in caught]
    said = [
        [(each.role, each.content, images(each)) for each in run.steps[0].messages] for run in (first, second)
    ]
    assert (said[1], second.answer) == (said[0], first.answer)
    return second


def with_history(framework, agent):
    if framework == "langchain":
        return agent.invoke({"messages": TURNS})
    if framework == "strands":
        return agent([{"role": role, "content": [{"text": text}]} for role, text in TURNS])
    return asyncio.run(agent.run(task=[TextMessage(source=role, content=text) for role, text in TURNS]))


@each_framework
def test_earlier_turns_are_given_again(framework):
    run = assert_runs_alike(
        framework, lambda model: build(framework, model), lambda agent: with_history(framework, agent)
    )
    assert [each.content for each in run.steps[0].messages] == ["Help.", "Tea?", "Green?", "Yes."]


@pytest.mark.parametrize(
    ("old", "new"), [("langchain", "strands"), ("strands", "langchain"), ("strands", "autogen")]
)
def test_an_input_that_cannot_be_given_is_not_dropped_in_silence(old, new):
    first = recorded(old, lambda model: build(old, model), lambda agent: with_history(old, agent))
    with pytest.warns(TracegymWarning, match="given the prompt alone"):
        assert again(first, new, lambda model: build(new, model)).solved


def test_a_strands_image_is_given_again():
    blocks = [{"text": "What is it?"}, {"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}]
    run = assert_runs_alike("strands", lambda model: build("strands", model), lambda agent: agent(blocks))
    assert run.steps[0].messages[-1].attachments


def test_an_autogen_structured_task_is_given_as_the_model_read_it():
    class Alert(BaseModel):
        host: str

    task = StructuredMessage[Alert](source="user", content=Alert(host="a"))
    assert_runs_alike(
        "autogen", lambda model: build("autogen", model), lambda agent: asyncio.run(agent.run(task=task))
    )


def test_a_chain_is_given_its_variables_and_a_model_its_messages():
    prompt, given = ChatPromptTemplate([("user", "{rule} on {host}")]), {"rule": "Scan", "host": "a"}
    assert_runs_alike("langchain", lambda model: prompt | model, lambda chain: chain.invoke(given))
    assert_runs_alike("langchain", lambda model: model, lambda model: model.invoke(TURNS))


class Triage(MessagesState):
    host: str
    verdict: str


def triage(model):
    def judge(state):
        return {"verdict": model.invoke([*state["messages"], ("user", state["host"])]).text}

    return StateGraph(Triage).add_node(judge).add_edge(START, "judge").compile()


@pytest.mark.parametrize("messages", [{}, {"messages": [("user", "Triage.")]}])
def test_a_graph_gets_no_new_message_and_answers_in_its_other_fields(messages):
    first = recorded("langchain", triage, lambda graph: graph.invoke({"host": "a", **messages}))
    second = again(first, "langchain", triage)
    assert second.steps[0].messages == first.steps[0].messages
    assert json.loads(second.answer) == json.loads(first.answer)
    assert json.loads(second.answer)["verdict"] == "done"


@pytest.mark.parametrize("runs_it", [False, True])
def test_a_handoff_to_a_person_of_any_name_is_a_pause(runs_it):
    async def run(ctx):
        member = AssistantAgent("desk", ctx.model("autogen"), handoffs=["analyst"])
        team = Swarm([member], termination_condition=HandoffTermination("analyst"))
        return await team.run(task="Go.") if runs_it else team

    with pytest.warns(TracegymWarning, match="wait for a person"):
        assert episode(Desk(), lambda _: call("transfer_to_analyst"), run).status == "paused"
