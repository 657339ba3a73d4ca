"""A network with random weights knows nothing of JSON, so any valid reply is the mask's doing."""

import asyncio
import json
from functools import cache
from typing import Annotated, Literal

import pytest
import torch
from pydantic import BaseModel, Field

import tracegym
from tests import tiny
from tests.core.chat.families import EVERY, SHELL, TASK, calling, new_tokenizer, tool
from tracegym import InputError, Message, Request, Sampling, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.engine.constraints import tempered
from tracegym.engine.sampler.model import HFModel
from tracegym.trainers.grpo.advantages import group_examples
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy


class Verdict(BaseModel):
    """A verdict."""

    verdict: Literal["benign", "malicious"]
    level: int = Field(ge=1, le=5)
    sure: bool
    note: str = Field(max_length=6)


SCHEMA = Verdict.model_json_schema()
FORMAT = {"type": "json_schema", "json_schema": {"name": "Verdict", "schema": SCHEMA}}
REPORT = {"type": "function", "function": {"name": "report", "description": "Report.", "parameters": SCHEMA}}
PING = tool("ping", "Ping.")
NAMED = {"type": "function", "function": {"name": "report"}}
GOOD = {"verdict": "benign", "level": 3, "sure": True, "note": "a <b"}


@cache
def model_of(family):
    tokenizer = new_tokenizer(family)
    network, _ = tiny.network(vocab_size=len(tokenizer) + 5)
    return HFModel(network, tokenizer, name="hf:tiny")


def sample(model, count=4, temperature=1.0, **fields):
    async def together():
        sampling = Sampling(temperature=temperature, max_tokens=400)
        requests = (
            Request(messages=TASK, sampling=sampling, random_stream=at, **fields) for at in range(count)
        )
        return await asyncio.gather(*map(model.complete, requests))

    return asyncio.run(together())


def allows(model, reply, **fields):
    request = Request(messages=TASK, **fields)
    prompt, completion = model.chat.example(TASK, request.tools, reply)
    grammar, logits = model.chat.grammar(request, prompt), torch.zeros(len(model.tokenizer))
    masks = model.constraints.masks(grammar, completion)
    return bool(
        tempered(logits.expand(len(masks), -1), 1, masks)[range(len(masks)), completion].isfinite().all()
    )


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "qwen3_5_nothink", "llama3_1", "phi3", "none"])
def test_replies_fit_the_schema_and_the_named_tool(family):
    for step in sample(model_of(family), response_format=FORMAT):
        assert json.loads(step.output.content).keys() == GOOD.keys()
        Verdict.model_validate_json(step.output.content, strict=True)
    for step in sample(model_of(family), tools=[PING, REPORT], tool_choice=NAMED):
        [call] = step.output.tool_calls
        assert (call.name, step.output.content) == ("report", None)
        Verdict.model_validate_json(call.arguments, strict=True)


@pytest.mark.parametrize("family", EVERY)
def test_the_mask_allows_what_sft_teaches_and_no_wrong_reply(family):
    model, forced = model_of(family), {"tools": [PING, REPORT, *SHELL], "tool_choice": "required"}
    text = Message(role="assistant", content=json.dumps(GOOD))
    assert allows(model, calling(GOOD, name="report"), **forced)
    assert allows(model, calling({}, name="ping"), **forced)
    assert allows(model, calling({"command": 'echo "é"\nls'}), **forced)
    assert allows(model, text, response_format=FORMAT)
    assert allows(model, text, response_format={"type": "json_object"})
    assert allows(model, calling({"command": "ls"}), tools=SHELL, response_format=FORMAT)
    if family != "llama3_1":  # one call a turn
        assert allows(model, calling({"command": "ls"}, {"command": "id"}), **forced)
        assert not allows(model, calling(GOOD, GOOD, name="report"), tools=[REPORT], tool_choice=NAMED)
    if not family.startswith(("qwen3_5_think", "glm4_7", "glm5")):  # there, any text may be reasoning
        assert not allows(model, Message(role="assistant", content="benign"), **forced)
    for wrong in ({"level": 6}, {"verdict": "unsure"}, {"note": "too long"}, {"extra": 1}):
        assert not allows(model, calling(GOOD | wrong, name="report"), **forced)
    assert not allows(model, calling({}, name="other"), **forced)
    assert not allows(
        model, calling({}, name="ping"), tools=[PING], tool_choice="none", response_format=FORMAT
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe"])
def test_a_thinking_model_may_reason_first(family):
    reply = calling(GOOD, name="report", reasoning="It looks {harmless}.")
    assert allows(model_of(family), reply, tools=[REPORT], tool_choice="required")


@pytest.mark.heavy
def test_a_required_call_is_made_to_one_of_the_tools():
    steps = sample(model_of("qwen2_5"), 12, tools=[PING, REPORT], tool_choice="required")
    assert {step.output.tool_calls[0].name for step in steps} == {"ping", "report"}


def test_spaces_cannot_go_on_for_ever():
    reply = Message(role="assistant", content="{" + " " * 60 + json.dumps(GOOD)[1:])
    assert not allows(model_of("smollm2"), reply, response_format=FORMAT)
    pretty = Message(role="assistant", content=json.dumps(GOOD, indent=2))
    assert allows(model_of("smollm2"), pretty, response_format=FORMAT)


@pytest.mark.heavy
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ["llama", "softcap"])
def test_the_trainer_sees_the_samplers_probabilities(architecture, lora_rank, device):
    settings = GRPOSettings(lora_rank=lora_rank, temperature=0.6, beta=0.1)
    policy = Policy(tiny.model(architecture, device), settings)
    policy.fix_reference()
    # The first two share their prompt, and so a node, under different masks.
    asked = [{"tool_choice": NAMED}, {"response_format": FORMAT, "tool_choice": "none"}, {}]
    steps = [step for each in asked for step in sample(policy.model, 2, 0.6, tools=[REPORT], **each)]
    group = [(Trajectory(id=str(at), steps=[step]), float(at % 2)) for at, step in enumerate(steps)]
    metrics = backward(policy, policy.pack(group_examples([group], settings, 400)), settings)
    assert metrics["ratio_error"] < 1e-3
    assert 0 < tiny.gradient(policy.network).norm() < torch.inf


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "with the tools"),
        ({"tools": SHELL, "tool_choice": NAMED}, "'shell'"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dog"}}}}, "dog"),
    ],
)
def test_what_cannot_be_enforced_is_refused(fields, cause):
    with pytest.raises(InputError, match=f"(?s)Cannot honour.*{cause}"):
        sample(model_of("smollm2"), 1, **fields)


def test_each_frameworks_structured_output_parses():
    from autogen_agentchat.agents import AssistantAgent
    from strands import Agent

    chat = tracegym.load(model_of("smollm2"), "langchain")
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Verdict, method=method).invoke("Judge."), Verdict)
    agent = AssistantAgent(
        "judge", tracegym.load(model_of("smollm2"), "autogen"), output_content_type=Verdict
    )
    assert isinstance(asyncio.run(agent.run(task="Judge.")).messages[-1].content, Verdict)
    strands = Agent(tracegym.load(model_of("smollm2"), "strands"), callback_handler=None)
    strands.model.update_config(params={"max_tokens": 400})

    async def last_event():
        messages = [{"role": "user", "content": [{"text": "Judge."}]}]
        return [event async for event in strands.model.structured_output(Verdict, messages)][-1]

    assert isinstance(asyncio.run(last_event())["output"], Verdict)


class Maybe(BaseModel):
    verdict: Literal["benign", "malicious"] | None
    note: Annotated[str, Field(max_length=3)] | int


@pytest.mark.parametrize("family", ["smollm2", "qwen3_5_nothink", "glm4moe"])
def test_each_choice_of_a_union_is_held(family):
    function = {"name": "report", "description": "Report.", "parameters": Maybe.model_json_schema()}
    forced = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    for verdict, note, fits in [
        ("benign", "abc", True),
        (None, 12345, True),
        ("unsure", "abc", False),
        ("benign", "abcd", False),
    ]:
        reply = calling({"verdict": verdict, "note": note}, name="report")
        assert allows(model_of(family), reply, **forced) == fits
