import asyncio
import socket
from functools import partial
from typing import Literal

import pytest
from pydantic import BaseModel

from tracegym import InputError
from tracegym.core.system.threads import Worker
from tracegym.rollouts.tools import BadArguments, FunctionTool


def tool_of(function):
    return FunctionTool(function, Worker())


def search(state, title: str, schema: Literal["a", "b"] = "a", limit: int = 3) -> list:
    """Search the notes.

    Args:
        title: Words in the title.
    """
    return [state, title, schema, limit]


def test_the_schema_comes_from_the_signature_and_docstring():
    tool = tool_of(partial(search, "é"))
    assert (tool.name, tool.description) == ("search", "Search the notes.")
    assert tool.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["title"],
        "properties": {
            "title": {"type": "string", "description": "Words in the title."},
            "schema": {"type": "string", "enum": ["a", "b"], "default": "a"},
            "limit": {"type": "integer", "default": 3},
        },
    }
    assert asyncio.run(tool({"title": "x", "limit": "5"})) == '["é", "x", "a", 5]'


def test_an_async_tool_gets_its_models_built():
    class Point(BaseModel):
        x: int

    async def double(point: Point) -> int:
        return point.x * 2

    assert asyncio.run(tool_of(double)({"point": {"x": 2}})) == "4"


def test_an_argument_that_the_benchmark_fixed_cannot_be_replaced_by_the_model():
    def read(name: str, root: str) -> str:
        return root + name

    with pytest.raises(BadArguments, match="root: Extra inputs"):
        asyncio.run(tool_of(partial(read, root="safe/"))({"name": "a", "root": "other/"}))


def test_a_parameter_that_json_cannot_hold_is_refused():
    def send(connection: socket.socket) -> None: ...

    with pytest.raises(InputError, match="The tool send needs parameters that JSON can hold"):
        tool_of(send)
