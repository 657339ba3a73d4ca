"""Brings a tool's schema to one form, whichever framework wrote it."""

import inspect
import re
from typing import Any

from docstring_parser import DocstringStyle, ParseError, parse

from tracegym.core.message import ToolSchema

_FIRST = ("type", "description", "properties", "required")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_ARGS = re.compile(r"^(?:Args|Arguments|Parameters):[ \t]*\n(?:[ \t]+.*(?:\n|\Z)|\n)+", re.MULTILINE)


def normal_tool(tool: ToolSchema) -> ToolSchema:
    function = tool.get("function", tool)
    parameters = _schema({"type": "object", "properties": {}, **(function.get("parameters") or {})})
    description = inspect.cleandoc(function.get("description") or "").strip()
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "description": _move_args(description, parameters),
            "parameters": parameters,
        },
    }


def _move_args(description: str, parameters: dict[str, Any]) -> str:
    section = _ARGS.search(description)
    if not section:
        return description
    try:
        documented = parse("Summary.\n\n" + section[0], DocstringStyle.GOOGLE).params
    except ParseError:
        return description
    properties = parameters["properties"]
    for each in documented:
        if each.arg_name in properties and each.description:
            properties[each.arg_name] = _schema(
                {"description": each.description, **properties[each.arg_name]}
            )
    return (description[: section.start()] + description[section.end() :]).strip()


def _schema(schema: Any, name: str = "") -> Any:
    if isinstance(schema, list):
        return [_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    noise = {
        "additionalProperties": [False],
        "required": [[]],
        "description": ["", name, f"Parameter {name}"],
    }
    normal = {}
    for key in [*(key for key in _FIRST if key in schema), *sorted(schema.keys() - _FIRST)]:
        value = schema[key]
        if key == "title" or value in noise.get(key, []):
            continue
        if key in _NAMED_SCHEMAS:
            value = {each: _schema(value[each], each) for each in value}
        normal[key] = _schema(value) if key in _SCHEMAS else value
    return normal
