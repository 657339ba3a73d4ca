"""The replies that a forced `tool_choice` or a `response_format` allows, as a Lark grammar for llguidance.

Keys come in the schema's order.
"""

import json
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from tracegym.core.chat import template as probes
from tracegym.core.chat.arguments import types_of
from tracegym.core.chat.dialect import Dialect
from tracegym.core.chat.normalising import closed, normal_tool
from tracegym.core.chat.vocabulary import any_of, well_formed
from tracegym.core.errors import InputError
from tracegym.core.message import ToolSchema
from tracegym.core.trajectory import Request, Step

#: Without a bound, a small model can write spaces until it runs out of tokens.
_JSON = {"whitespace_pattern": r"[ \n]{1,24}", "coerce_one_of": True}
_ANY_TEXT = "/(?s:.*)/"


def reply_grammar(
    asked: Request | Step, prompt_end: str, dialect: Dialect, controls: Mapping[str, int]
) -> str | None:
    """None when any reply will do. With a `response_format` the model may still call a tool instead."""
    schema, (tools, forced) = _answer_schema(asked.response_format), _callable_tools(asked)
    if schema is None and not forced:
        return None
    rules = _Rules(controls)
    replies = [] if forced else [rules.json(schema)]
    if tools:
        several = dialect.parallel and not isinstance(asked.tool_choice, dict)
        replies.append(rules.calls(tools, dialect, several))
    reasoning = ""
    if (thinking := dialect.thinking(prompt_end)) != "no":
        reasoning = f"{rules.until('</think>')} /\\n{{0,2}}/"
        if thinking == "may begin":
            reasoning = f"({rules.literal('<think>')} {reasoning})?"
    # Some tokenizers begin every reply with a space, and GLM's template with a new line.
    start = f"start: /[ \\n]/? {reasoning} ({' | '.join(replies)})"
    return well_formed("\n".join([start, *rules.lines]))


def _answer_schema(wanted: dict[str, Any] | None) -> Any:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(
        f"Cannot honour the response_format {wanted!r:.200}. Give the type text, json_object, "
        'or json_schema with {"json_schema": {"schema": ...}}.'
    )


def _callable_tools(asked: Request | Step) -> tuple[Sequence[ToolSchema], bool]:
    """The tools that the reply may call, and whether it must."""
    names = [normal_tool(tool)["function"]["name"] for tool in asked.tools]
    match asked.tool_choice:
        case None | "auto":
            return asked.tools, False
        case "none":
            return [], False
        case "required" if names:
            return asked.tools, True
        case {"function": {"name": name}} if name in names:
            return [asked.tools[names.index(name)]], True
    raise InputError(
        f"Cannot honour the tool_choice {asked.tool_choice!r:.200} with the tools {names}. "
        "Give auto, none, required, or one of the request's functions."
    )


class _Rules:
    """Each method gives an expression, and adds the rules that it refers to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._controls, self._control = controls, any_of(controls)

    def _add(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        tokens = [f"<[{self._controls[each]}]>" for each in self._control.findall(text)]
        pieces = zip(self._control.split(text), [*tokens, ""], strict=True)
        return " ".join(f"{_quoted(piece) if piece else ''} {token}" for piece, token in pieces).strip()

    def until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Free text, through the first `end`."""
        if self._control.match(end):
            return f"{text} {self.literal(end)}"
        return self._add(text, f"[suffix={_quoted(end)}]")

    def json(self, schema: Any) -> str:
        return self._add(f"%json {json.dumps({**closed(schema), 'x-guidance': _JSON})}")

    def calls(self, tools: Sequence[ToolSchema], dialect: Dialect, several: bool) -> str:
        """Spelt as the template spells a known call."""
        known = dialect.known_calls(1).strip()
        head, _, rest = known.partition(probes.NAME)
        before, is_json, after = rest.partition(json.dumps(probes.ARGUMENTS))
        each_tool = []
        for tool in tools:
            function = normal_tool(tool)["function"]
            if is_json:
                schema = {"type": "object", **(tool.get("function", tool).get("parameters") or {})}
                arguments = self.json(schema) if schema.keys() - {"type"} else '"{}"'
                each_tool.append(
                    f"{self.literal(head + function['name'] + before)} {arguments} {self.literal(after)}"
                )
            else:
                each_tool.append(self._tagged_call(head + function["name"], rest, function["parameters"]))
        call = self._add(" | ".join(each_tool))
        if not several:
            return call
        between = dialect.known_calls(2).strip().removeprefix(known).removesuffix(known)
        return f"{call} ({self.literal(between)} {call})*"

    def _tagged_call(self, head: str, known: str, schema: dict[str, Any]) -> str:
        """Each argument in tags of its own. `known` is what follows the name in the known call."""
        (first, number), (second, text) = probes.ARGUMENTS.items()
        to_first, _, known = known.partition(first)
        to_value, _, known = known.partition(str(number))
        to_second, _, known = known.partition(second)
        to_key = commonprefix([to_first[::-1], to_second[::-1]])[::-1]  # noqa: RUF071 - text, not paths
        value_end = to_second.removesuffix(to_key)
        parts = [self.literal(head + to_first.removesuffix(to_key))]
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for key, inner in schema["properties"].items():
            value = self._bare_value(key, (inner if isinstance(inner, dict) else {}) | definitions, value_end)
            optional = "" if key in schema.get("required", ()) else "?"
            parts.append(f"({self.literal(to_key + key + to_value)} {value}){optional}")
        return " ".join([*parts, self.literal(known.partition(str(text))[2].removeprefix(value_end))])

    def _bare_value(self, key: str, schema: dict[str, Any], end: str) -> str:
        """Strings stand between tags without quotes; anything else is JSON."""
        if "type" not in schema and isinstance(choices := schema.get("anyOf", schema.get("oneOf")), list):
            rest = {name: each for name, each in schema.items() if name not in ("anyOf", "oneOf")}
            each_choice = (rest | (each if isinstance(each, dict) else {}) for each in choices)
            return f"({' | '.join(f'({self._bare_value(key, each, end)})' for each in each_choice)})"
        types, listed = types_of(schema), [schema["const"]] if "const" in schema else schema.get("enum")
        if listed:
            spelt = [each if isinstance(each, str) else json.dumps(each) for each in listed]
            return f"({' | '.join(self.literal(each + end) for each in spelt)})"
        if types and "string" not in types:
            # Qwen3.5's template writes these as Python does.
            python = ' | "True" | "False"' * ("boolean" in types) + ' | "None"' * ("null" in types)
            return f"({self.json(schema)}{python}) {self.literal(end)}"
        if unheld := sorted({"pattern", "format", "allOf", "$ref"} & schema.keys()):
            raise InputError(
                f"Cannot honour the {unheld[0]} of the argument {key} in this model's way of writing calls. "
                "Leave it out, or use response_format."
            )
        lengths = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
        return self.until(end, f"/(?s:.{lengths})/")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
