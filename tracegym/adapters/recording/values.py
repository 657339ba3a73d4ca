"""Brings values that each provider spells in its own way to the form that a step stores."""

import base64
import dataclasses
import json
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from typing import Any

from pydantic import BaseModel

from tracegym.core.trajectory import Sampling
from tracegym.core.wire import read_sampling

_SETTINGS = {
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "stop_sequences": "stop",
}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def json_value(value: Any) -> Any:
    """A copy that any store can hold, and that the agent's later changes do not touch."""
    return json.loads(json_text(value))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return dict(value) if isinstance(value, Mapping) else str(value)


def sampling_of(settings: Mapping[str, Any]) -> Sampling:
    """Only sampling settings are taken: the rest of a client's settings may hold its key."""
    given = {**settings, **(settings.get("extra_body") or {})}
    return read_sampling(
        {_SETTINGS.get(name, name): each for name, each in given.items() if each is not None}
    )


def named_tool(name: str) -> dict[str, Any]:
    """The `tool_choice` that forces one tool."""
    return {"type": "function", "function": {"name": name}}


def choice_of(choice: Any) -> Any:
    """A `tool_choice` as OpenAI spells it, from that, Anthropic's or LangChain's spelling."""
    if isinstance(choice, Mapping):
        if choice.get("type") == "tool":
            return named_tool(choice["name"])
        if choice.get("type") not in ("auto", "any", "none"):
            return json_value(choice)
        choice = choice["type"]
    if choice is True or choice == "any":
        return "required"
    if not choice:
        return None
    return choice if choice in ("auto", "none", "required") else named_tool(str(choice))


def native_format_of(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `response_format` that Anthropic's `output_config` asks for."""
    wanted = (settings.get("output_config") or {}).get("format") or settings.get("output_format")
    if not (isinstance(wanted, Mapping) and "schema" in wanted):
        return None
    schema = json_value(wanted["schema"])
    named = {"name": schema.get("title", "output"), "schema": schema, "strict": True}
    return {"type": "json_schema", "json_schema": named}


def answer_of(output: Any) -> str:
    """Structured output as JSON."""
    return output.model_dump_json() if isinstance(output, BaseModel) else json_text(output)


def response_format_of(wanted: Any, *, by_openai: bool) -> dict[str, Any] | None:
    """OpenAI's client tightens the schema of a pydantic class before it sends it."""
    if not (isinstance(wanted, type) and issubclass(wanted, BaseModel)):
        return json_value(wanted) if isinstance(wanted, Mapping) else None
    schema: dict[str, Any] = {"name": wanted.__name__, "schema": wanted.model_json_schema()}
    if by_openai:
        from openai import pydantic_function_tool

        schema |= {"schema": pydantic_function_tool(wanted)["function"]["parameters"], "strict": True}
    return {"type": "json_schema", "json_schema": schema}


def descends_from(instance: object, module: str) -> bool:
    """`isinstance` for a class whose package may not be installed."""
    return any(ancestor.__module__ == module for ancestor in type(instance).__mro__)
