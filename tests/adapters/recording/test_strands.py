"""Recording Strands agents, graphs and swarms."""

import base64

import pytest
from strands import Agent, tool
from strands.hooks import AfterToolCallEvent
from strands.middleware import InvokeModelStage
from strands.models import Model
from strands.multiagent import GraphBuilder, Swarm

import tracegym
from tests.adapters.recording.agents import STRANDS, Verdict, assert_steps_are_what_was_sent, price
from tests.scripted import call, in_turn, openai_server, say


class Local(Model):
    """A model that is not OpenAI's. It gives its replies in turn, two characters at a time."""

    def __init__(self, *replies):
        self.replies = list(replies)

    def get_config(self):
        return {"model_id": "local", "temperature": 0.2, "stop_sequences": ["END"]}

    def update_config(self, **_):
        raise NotImplementedError

    def structured_output(self, *_, **__):
        raise NotImplementedError

    async def stream(self, history, specs=None, system=None, **_):
        reply = self.replies.pop(0)
        yield {"messageStart": {"role": "assistant"}}
        for each in reply.tool_calls:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": each.id, "name": each.name}}}}
            for at in range(0, len(each.arguments), 2):
                yield {"contentBlockDelta": {"delta": {"toolUse": {"input": each.arguments[at : at + 2]}}}}
            yield {"contentBlockStop": {}}
        if reply.content:
            yield {"contentBlockDelta": {"delta": {"text": reply.content}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if reply.tool_calls else "end_turn"}}


def speaker(name, *replies, **options):
    return Agent(Local(*replies), name=name, callback_handler=None, **options)


def chain(*nodes):
    builder = GraphBuilder()
    for number, node in enumerate(nodes):
        builder.add_node(node, f"n{number}")
        if number:
            builder.add_edge(f"n{number - 1}", f"n{number}")
    return builder.build()


def test_a_run_of_25_tool_calls_keeps_every_step_and_the_task(stored):
    calls = [call("price", id=f"call_{number}", item=str(number)) for number in range(25)]
    agent = tracegym.record(speaker("clerk", *calls, say("Done."), tools=[tool(price)]))
    agent("Price everything.")
    [run] = stored()
    assert len(agent.messages) <= 40
    assert [step.output for step in run.steps] == [*calls, say("Done.")]
    assert [result.content for result in run.tool_results] == [f"{number} costs 3" for number in range(25)]
    assert run.steps[0].messages[0].content == run.task.prompt == "Price everything."


def test_a_custom_model_is_recorded(stored):
    tracegym.record(speaker("clerk", say("Yes."), tools=[tool(price)], system_prompt="Hi."))("Tea?")
    [step] = stored()[0].steps
    assert (step.model, step.sampling.temperature, step.sampling.stop) == ("local", 0.2, ["END"])
    assert [(each.role, each.content) for each in step.messages] == [("system", "Hi."), ("user", "Tea?")]
    assert (step.tools[0]["function"]["name"], step.usage) == ("price", None)


def test_a_graph_with_a_nested_graph_is_one_trajectory(stored):
    inner = chain(speaker("bob", say("B")), tracegym.record(speaker("cat", say("C"))))
    tracegym.record(chain(speaker("ann", say("A")), inner))("Go")
    [run] = stored()
    assert [step.agent for step in run.steps] == ["ann", "bob", "cat"]
    assert (run.task.prompt, run.status, run.answer) == ("Go", "done", "C")


def test_a_swarm_is_one_trajectory(stored):
    ann = speaker("ann", call("handoff_to_agent", agent_name="bob", message="Yours."), say("Handed over."))
    tracegym.record(Swarm([ann, speaker("bob", say("B"))]))("Go")
    [run] = stored()
    assert (run.steps[0].agent, run.steps[-1].agent, run.answer) == ("ann", "bob", "B")
    assert [result.name for result in run.tool_results] == ["handoff_to_agent"]


def test_a_swarm_that_fails_without_raising_is_an_agent_error(stored):
    assert tracegym.record(Swarm([speaker("ann")]))("Go").status.value == "failed"
    [run] = stored()
    assert run.status == "agent_error" and "pop from empty list" in run.error


@pytest.mark.parametrize("way", ["as_tool", "closure"])
def test_an_agent_inside_a_tool_is_part_of_the_run(way, stored):
    helper = speaker("helper", say("H"), say("Alone"))

    @tool
    def consult(input: str) -> str:
        """Ask the helper."""
        return str(helper(input))

    tools = [consult if way == "closure" else helper.as_tool(name="consult")]
    tracegym.record(speaker("boss", call("consult", input="Help"), say("Done."), tools=tools))("Go")
    assert str(helper("Not recorded")) == "Alone\n"
    [run] = stored()
    assert ([step.agent for step in run.steps], run.answer) == (["boss", "helper", "boss"], "Done.")


def test_changes_by_middleware_and_hooks_are_seen(stored):
    def redact(event: AfterToolCallEvent):
        event.result = {**event.result, "content": [{"json": {"price": "hidden"}}]}

    async def shorten(context, next_fn):
        async for event in next_fn(context.replace(system_prompt="Be brief.")):
            yield event

    with openai_server(in_turn(call("price", item="tea"), say("3"))) as server:
        agent = tracegym.record(STRANDS.agent(server.url, hooks=[redact]))
        agent.add_middleware(InvokeModelStage, shorten)
        agent("Tea?")
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert (run.steps[0].messages[0].content, run.tool_results[0].content) == (
        "Be brief.",
        '{"price": "hidden"}',
    )


def test_a_model_swapped_in_later_is_recorded(stored):
    agent = tracegym.record(speaker("clerk"))
    agent.model = Local(say("New."))
    agent("Go")
    assert stored()[0].steps[0].output.content == "New."


def test_cancel_interrupts_and_a_limit_truncates(stored):
    @tool
    def stop() -> str:
        """Cancel the run."""
        agent.cancel()
        return "ok"

    agent = tracegym.record(
        speaker("clerk", call("stop"), call("price", item="tea"), tools=[stop, tool(price)])
    )
    agent("Go")
    agent("Again", limits={"turns": 1})
    assert [(run.status, len(run.steps)) for run in stored()] == [("interrupted", 1), ("truncated", 1)]


def test_forced_structured_output_records_its_tool_choice(stored):
    with openai_server(in_turn(say("It is safe."), call("Verdict", label="safe"))) as server:
        tracegym.record(STRANDS.agent(server.url))("Safe?", structured_output_model=Verdict)
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert run.steps[1].tool_choice is not None


def test_the_structured_output_method_is_a_run(stored):
    with openai_server(lambda _: say('{"label": "safe"}')) as server:
        agent = tracegym.record(STRANDS.agent(server.url, tools=()))
        assert agent.structured_output(Verdict, "Safe?") == Verdict(label="safe")
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert (run.task.prompt, run.answer) == ("Safe?", '{"label":"safe"}')


def test_an_image_is_stored_as_an_attachment(stored):
    image = b"\x89PNG\xff\xfe"
    tracegym.record(speaker("clerk", say("A cat.")))(
        [{"text": "What is it?"}, {"image": {"format": "png", "source": {"bytes": image}}}]
    )
    [run] = stored()
    [attachment] = run.steps[0].messages[0].attachments
    assert attachment["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(image).decode()}"
    assert run.task.prompt == "What is it?"
