"""What recording promises whatever the framework."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tracegym
from tests.adapters.recording.agents import (
    AUTOGEN,
    CALLS,
    FRAMEWORKS,
    LANGCHAIN,
    STRANDS,
    SYSTEM,
    Verdict,
    assert_steps_are_what_was_sent,
    conversation,
)
from tests.scripted import call, in_turn, openai_server, say
from tracegym.core.trajectory import Usage


async def drain(stream):
    return [item async for item in stream]


def echo(request):
    """Calls a tool with the user's prompt, then answers with the tool's result."""
    last = request.messages[-1]
    return say(last.content) if last.role == "tool" else call("price", item=last.content)


@pytest.mark.parametrize("way", ["sync", "async", "stream"])
def test_a_run_is_recorded_as_the_server_saw_it(framework, way, server, stored):
    agent = tracegym.record(framework.agent(server.url, stream=way == "stream"))
    if way == "sync":
        assert framework.ask(agent, "Tea?") == "Tea costs 3."
    else:
        asyncio.run(
            framework.run(agent, "Tea?") if way == "async" else drain(framework.stream(agent, "Tea?"))
        )

    [run] = stored()
    assert (run.status, run.task.prompt, run.answer, run.error) == ("done", "Tea?", "Tea costs 3.", None)
    assert_steps_are_what_was_sent(run, server.bodies)
    assert [step.output for step in run.steps] == [CALLS, say("Tea costs 3.")]
    assert [step.finish_reason for step in run.steps] == ["tool_calls", "stop"]
    for step in run.steps:
        assert (step.agent, step.model) == ("clerk", "small")
        assert step.usage == Usage(prompt_tokens=7, completion_tokens=3)
        assert run.started_at <= step.started_at <= run.ended_at and step.seconds > 0
        assert [each["function"]["name"] for each in step.tools] == ["price", "stock"]
    told = {each.tool_call_id: each.content for each in run.steps[1].messages if each.role == "tool"}
    assert sorted(
        (r.call_id, r.name, r.arguments, r.content, r.is_error, r.agent) for r in run.tool_results
    ) == [
        ("a", "price", '{"item": "tea"}', "tea costs 3", False, "clerk"),
        ("b", "stock", '{"item": "tea"}', told["b"], True, "clerk"),
    ]
    assert "k3y" not in run.model_dump_json()


def test_one_conversation_gives_one_trajectory_in_all_three(server, stored):
    for framework in FRAMEWORKS:
        framework.ask(tracegym.record(framework.agent(server.url)), "Tea?")

    def normalised(run):
        """Leaves out what they really send differently: names, schema extras, the wording of an error."""

        def text(content):
            return "closed" if "the warehouse is closed" in (content or "") else content

        steps = [
            (
                [(m.role, text(m.content), m.tool_calls, m.tool_call_id) for m in step.messages],
                [(t["function"]["name"], t["function"]["parameters"]["required"]) for t in step.tools],
                (step.agent, step.model, step.sampling, step.output, step.finish_reason, step.usage),
            )
            for step in run.steps
        ]
        results = sorted(
            (r.call_id, r.name, r.arguments, text(r.content), r.is_error) for r in run.tool_results
        )
        return run.task, run.status, run.answer, steps, results

    first, second, third = map(normalised, stored())
    assert first == second == third
    assert first[3][0][0] == [("system", SYSTEM, [], None), ("user", "Tea?", [], None)]


def test_recording_changes_no_request_result_or_type(framework, server):
    plain, recorded = framework.agent(server.url), tracegym.record(framework.agent(server.url))
    assert type(recorded) is type(plain)
    assert framework.ask(plain, "Tea?") == framework.ask(recorded, "Tea?")
    assert server.bodies[:2] == server.bodies[2:]


def test_recording_changes_no_stream(framework, server):
    def kinds(agent):
        items = asyncio.run(drain(framework.stream(agent, "Tea?")))
        return sorted(str(sorted(item) if isinstance(item, dict) else type(item)) for item in items)

    plain = kinds(framework.agent(server.url, stream=True))
    assert plain == kinds(tracegym.record(framework.agent(server.url, stream=True)))


def test_a_failed_run_raises_as_before_and_keeps_its_steps(framework, stored):
    with openai_server(in_turn(CALLS, 400)) as server:
        with pytest.raises(Exception, match="scripted 400") as plain:
            framework.ask(framework.agent(server.url), "Tea?")
        with pytest.raises(plain.type) as recorded:
            framework.ask(tracegym.record(framework.agent(server.url)), "Tea?")
    assert (recorded.type, str(recorded.value)) == (plain.type, str(plain.value))
    [run] = stored()
    assert (run.status, run.answer, len(run.steps), len(run.tool_results)) == ("agent_error", None, 1, 2)
    assert "scripted 400" in run.error


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_an_abandoned_stream_is_interrupted_and_mixes_with_nothing(framework, closed, server, stored):
    async def main():
        stream = framework.stream(tracegym.record(framework.agent(server.url)), "First")
        while not any(run.steps for run in stored()):
            await anext(stream)
        await framework.run(tracegym.record(framework.agent(server.url)), "Second")
        if closed:
            await stream.aclose()

    asyncio.run(main())
    first, second = stored()
    assert (first.task.prompt, first.status, first.steps[0].output) == ("First", "interrupted", CALLS)
    assert (second.task.prompt, second.status, len(second.steps)) == ("Second", "done", 2)


def test_a_cancelled_run_is_interrupted(framework, stored):
    asked, release = threading.Event(), threading.Event()

    def hang(request):
        if len(request.messages) == 2:
            return CALLS
        asked.set()
        release.wait()

    async def main(url):
        work = asyncio.create_task(framework.run(tracegym.record(framework.agent(url)), "Tea?"))
        await asyncio.to_thread(asked.wait, 60)
        work.cancel()
        with pytest.raises(asyncio.CancelledError):
            await work

    with openai_server(hang) as server:
        try:
            asyncio.run(main(server.url))
        finally:
            release.set()
    [run] = stored()
    assert (run.status, len(run.steps), len(run.tool_results)) == ("interrupted", 1, 2)


@pytest.mark.parametrize("way", ["threads", "tasks"])
def test_runs_at_the_same_time_do_not_mix(framework, way, stored):
    prompts = [f"item{number}" for number in range(4)]
    together = threading.Barrier(len(prompts), timeout=60)

    def script(request):
        together.wait()
        return echo(request)

    async def gather(agents):
        await asyncio.gather(*map(framework.run, agents, prompts))

    with openai_server(script) as server:
        if framework is LANGCHAIN:  # the others keep their history in the agent
            agents = [tracegym.record(framework.agent(server.url))] * len(prompts)
        else:
            agents = [tracegym.record(framework.agent(server.url)) for _ in prompts]
        if way == "tasks":
            asyncio.run(gather(agents))
        else:
            with ThreadPoolExecutor(len(prompts)) as pool:
                list(pool.map(framework.ask, agents, prompts))

    runs = sorted(stored(), key=lambda run: run.task.prompt)
    assert [run.answer for run in runs] == [f"{prompt} costs 3" for prompt in prompts]
    for run, prompt in zip(runs, prompts, strict=True):
        assert [step.messages[1].content for step in run.steps] == [prompt, prompt]
        assert [result.content for result in run.tool_results] == [f"{prompt} costs 3"]


def test_recording_twice_doubles_nothing_and_fills_both_stores(framework, server, stored):
    agent = framework.agent(server.url, stream=True)
    for store in ("traces.db", "./traces.db", "other.db"):
        agent = tracegym.record(agent, store)
    framework.ask(agent, "Tea?")
    [run] = stored()
    assert [step.output for step in run.steps] == [CALLS, say("Tea costs 3.")]
    assert len(run.tool_results) == 2
    assert stored("other.db") == [run]


@pytest.mark.parametrize("framework", [LANGCHAIN, AUTOGEN, STRANDS], ids=lambda each: each.name)
def test_structured_output_is_a_step(framework, stored):
    option = {"langchain": "response_format", "autogen": "output_content_type"}.get(framework.name)

    def script(request):
        return say('{"label": "safe"}') if request.response_format else call("Verdict", label="safe")

    with openai_server(script) as server:
        agent = framework.agent(server.url, tools=(), **{option or "structured_output_model": Verdict})
        framework.ask(tracegym.record(agent), "Is it safe?")
    [run] = stored()
    assert_steps_are_what_was_sent(run, server.bodies)
    assert run.steps[0].response_format or run.steps[0].tools
    assert (run.status, run.answer) == ("done", '{"label":"safe"}')


def test_streamed_arguments_keep_their_raw_text(framework, stored):
    raw = CALLS.tool_calls[0].model_copy(update={"arguments": '{"item":"thé" }'})
    with openai_server(in_turn(CALLS.model_copy(update={"tool_calls": [raw]}), say("3"))) as server:
        framework.ask(tracegym.record(framework.agent(server.url, stream=True)), "Tea?")
    [run] = stored()
    assert run.steps[0].output.tool_calls == [raw]
    assert_steps_are_what_was_sent(run, server.bodies)


def test_arguments_that_are_not_json_are_kept(framework, stored):
    broken = CALLS.tool_calls[0].model_copy(update={"arguments": "item=tea"})
    with openai_server(in_turn(CALLS.model_copy(update={"tool_calls": [broken]}), say("Sorry."))) as server:
        framework.ask(tracegym.record(framework.agent(server.url)), "Tea?")
    [run] = stored()
    assert run.steps[0].output.tool_calls == [broken]
    assert_steps_are_what_was_sent(run, server.bodies)


def test_a_call_to_an_unknown_tool_has_an_error_result(framework, stored):
    with openai_server(in_turn(call("guess"), say("Sorry."))) as server:
        framework.ask(tracegym.record(framework.agent(server.url)), "Tea?")
    [run] = stored()
    [result] = run.tool_results
    assert (result.call_id, result.name, result.is_error) == ("call_1", "guess", True)
    assert result.content == run.steps[1].messages[-1].content


def test_reasoning_is_kept_where_the_framework_passes_it_on(framework, stored):
    with openai_server(lambda _: say("Yes.").model_copy(update={"reasoning": "Hmm."})) as server:
        agent = tracegym.record(framework.agent(server.url))
        framework.ask(agent, "Tea?")
        framework.ask(agent, "Sure?")
    first, second = stored()
    assert first.steps[0].output.reasoning == (None if framework is LANGCHAIN else "Hmm.")
    assert second.task.prompt == "Sure?"
    assert_steps_are_what_was_sent(second, server.bodies[1:])


@pytest.mark.parametrize("inner", FRAMEWORKS, ids=lambda each: each.name)
def test_a_recorded_agent_inside_a_tool_joins_its_caller(framework, inner, server, stored):
    async def consult() -> str:
        """Ask the clerk."""
        return await inner.run(tracegym.record(inner.agent(server.url)), "Tea?")

    with openai_server(in_turn(call("consult", id="a"), say("It is 3."))) as outer:
        agent = tracegym.record(framework.agent(outer.url, tools=[consult], name="boss"))
        asyncio.run(framework.run(agent, "Find out."))
    [run] = stored()
    assert [step.agent for step in run.steps] == ["boss", "clerk", "clerk", "boss"]
    assert sorted(result.name for result in run.tool_results) == ["consult", "price", "stock"]
    assert (run.task.prompt, run.answer) == ("Find out.", "It is 3.")


def test_a_store_that_cannot_be_opened_only_warns(framework, server):
    Path("notes.txt").write_text("not a database, and long enough for SQLite to say so")
    with pytest.warns(tracegym.TracegymWarning, match=r"cannot record to .*notes\.txt"):
        assert (
            framework.ask(tracegym.record(framework.agent(server.url), "notes.txt"), "Tea?") == "Tea costs 3."
        )
    assert Path("notes.txt").read_text().startswith("not a database")


def test_a_store_that_fails_during_a_run_only_warns(framework, server):
    class Full(tracegym.Store):
        def step(self, *_):
            raise OSError("No space left on device")

    with Full("traces.db") as store, pytest.warns(tracegym.TracegymWarning, match="No space left"):
        assert framework.ask(tracegym.record(framework.agent(server.url), store), "Tea?") == "Tea costs 3."


def test_a_fault_in_conversion_only_warns(framework, server, stored, monkeypatch):
    module = "recording" if framework is LANGCHAIN else "clients"
    monkeypatch.setattr(f"tracegym.adapters.{framework.name}.{module}.request_of", lambda *_: 1 / 0)
    with pytest.warns(tracegym.TracegymWarning, match="could not record .*ZeroDivisionError"):
        assert framework.ask(tracegym.record(framework.agent(server.url)), "Tea?") == "Tea costs 3."
    [run] = stored()
    assert (run.status, run.answer, run.steps) == ("done", "Tea costs 3.", [])


def test_the_store_stays_put_when_the_program_changes_folder(stored, tmp_path):
    with openai_server(conversation) as server:
        agent = tracegym.record(LANGCHAIN.agent(server.url))
        Path("elsewhere").mkdir()
        os.chdir("elsewhere")
        LANGCHAIN.ask(agent, "Tea?")
    assert len(stored(tmp_path / "traces.db")) == 1
    assert not Path("traces.db").exists()


@pytest.mark.parametrize("thing", [None, "agent", print, object(), dict])
def test_an_unknown_object_is_bad_input_and_makes_no_store(thing):
    with pytest.raises(tracegym.InputError, match="Cannot record"):
        tracegym.record(thing)
    assert not Path("traces.db").exists()


@pytest.mark.parametrize("framework", [AUTOGEN, STRANDS], ids=lambda each: each.name)
def test_a_model_in_place_of_an_agent_is_bad_input(framework, server):
    with pytest.raises(tracegym.InputError, match="Cannot record a OpenAI"):
        tracegym.record(framework.model(server.url))


@pytest.mark.parametrize("store", ["", 3, object()])
def test_a_thing_that_is_no_store_is_bad_input(store, server):
    with pytest.raises(tracegym.InputError, match="is not a store"):
        tracegym.record(LANGCHAIN.agent(server.url), store)
