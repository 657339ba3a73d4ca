"""One conversation gives one prompt, whichever framework sent it."""

import asyncio
import copy
import enum
import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.core.chat.families import EVERY, SHELL, TASK, calling, load, result, tool
from tests.scripted import in_turn, openai_server, say
from tracegym.core.wire import read_request


class Place(BaseModel):
    """A place."""

    title: str
    floor: int | None = None


class Size(enum.StrEnum):
    small = "small"
    large = "large"


def book(
    title: str,
    price: float,
    place: Place | None = None,
    size: Size | None = None,
    stops: list[Place] | None = None,
    mode: Literal["a", "b"] = "a",
    gift_note: str | None = None,
) -> str:
    """Book a thing.

    It cannot be undone.

    Args:
        title (str): The title,
            on two lines.
        place: Where.

    Returns:
        A receipt.
    """
    return f"Booked {title}."


def run_langchain(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url, api_key="none")
    create_agent(model, [book], system_prompt="Be brief.", name="clerk").invoke(
        {"messages": [("user", "Go.")]}
    )


def run_autogen(url):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    async def run():
        model = OpenAIChatCompletionClient(model="gpt-4o", base_url=url, api_key="none")
        agent = AssistantAgent(
            "clerk", model, tools=[book], system_message="Be brief.", max_tool_iterations=3
        )
        await agent.run(task="Go.")
        await model.close()

    asyncio.run(run())


def run_strands(url):
    import strands
    from strands.models.openai import OpenAIModel

    model = OpenAIModel(client_args={"base_url": url, "api_key": "none"}, model_id="m")
    strands.Agent(model, tools=[strands.tool(book)], system_prompt="Be brief.", callback_handler=None)("Go.")


@pytest.fixture(scope="module")
def requests():
    """The second request of each real framework."""
    calls = calling('{"title":"caf\\u00e9",  "price": 1.50}', '{"price":2.0,"title":"東京"}', name="book")
    with openai_server(in_turn(calls, say("Done."))) as server:
        for run in (run_langchain, run_autogen, run_strands):
            run(server.url)
    return [read_request(body) for body in server.bodies[1::2]]


@pytest.mark.filterwarnings("ignore:Resolved model mismatch")
@pytest.mark.parametrize("family", EVERY)
def test_three_frameworks_give_one_prompt(family, requests):
    tokenizer, chat = load(family)
    assert len({json.dumps(request.tools) for request in requests}) == 3
    langchain, autogen, strands = (
        tokenizer.decode(chat.prompt(each.messages, each.tools)) for each in requests
    )
    assert langchain == autogen == strands
    for fact in (
        "cannot be undone",
        "A receipt",
        "on two lines",
        "Where. A place.",
        "floor",
        "large",
        "Booked café",
    ):
        assert fact in langchain


def shown(schema):
    """The function as a model sees it, on a template that prints schemas whole."""
    tokenizer, chat = load("qwen2_5")
    before = copy.deepcopy(schema)
    text = tokenizer.decode(chat.prompt(TASK, [schema]))
    assert schema == before
    return json.loads(re.search(r"<tools>\n(.*)\n</tools>", text)[1])["function"]


def test_names_and_data_that_look_like_schema_extras_are_kept():
    data = {"title": "Dr", "additionalProperties": False, "description": ""}
    schema = tool(
        "save",
        "Save.\n\nParameters:\n  These depend on the form.",
        ["title"],
        title={"type": "string", "description": "A heading."},
        description={"type": "object", "default": data, "additionalProperties": {"type": "integer"}},
        required={"enum": [data]},
    )
    assert shown(schema) == schema["function"]


def test_a_title_that_someone_wrote_is_kept():
    schema = tool("heat", "Heat.", t={"title": "Degrees Celsius"}, max_time={"title": "Max Time"})
    assert shown(schema)["parameters"]["properties"] == {
        "t": {"description": "Degrees Celsius"},
        "max_time": {},
    }


def test_a_recursive_schema_keeps_its_definitions():
    node = {"$ref": "#/$defs/Node"}
    schema = tool("walk", "Walk.", root=node)
    schema["function"]["parameters"]["$defs"] = {"Node": {"type": "array", "items": node}}
    assert shown(schema) == schema["function"]


def test_a_sphinx_docstring_describes_its_parameters_once():
    text = "Add.\n\n:param a: The first."
    described = tool("add", text, a={"type": "integer", "description": "The first."})
    assert shown(tool("add", text, a={"type": "integer"})) == shown(described) == described["function"]


def test_broken_arguments_in_a_history_are_shown_as_strands_sends_them():
    chat = load("qwen3_5_think")[1]
    prompts = [
        chat.prompt([*TASK, calling(text), result("Error")], SHELL) for text in ("{}", "{oops", "[1]", "")
    ]
    assert prompts[1:] == prompts[:1] * 3


def test_results_are_shown_in_the_order_of_their_calls():
    tokenizer, chat = load("smollm2")
    results = [result("stray", "other"), result("second", "call_2"), result("first")]
    text = tokenizer.decode(chat.prompt([*TASK, calling({}, {}), *results], SHELL))
    assert re.findall(r"tool\n(\w+)", text) == ["first", "second", "stray"]
