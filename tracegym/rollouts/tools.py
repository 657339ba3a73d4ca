"""Describes a plain typed function as a tool, and checks a model's arguments to it."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tracegym.core.benchmark import Transition
from tracegym.core.errors import InputError
from tracegym.core.system.threads import Worker


class BadArguments(ValueError):
    """The model's arguments do not fit the tool. The message is written for the model."""


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    """The name, description and schema come from the function's signature and docstring."""

    def __init__(self, function: Callable[..., Any], worker: Worker) -> None:
        self._function, self._worker = function, worker
        inner, fixed = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        doc = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.description = (doc.description or "").strip()
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        try:
            annotated = inner if inspect.isroutine(inner) else type(inner).__call__
            hints = get_type_hints(annotated, include_extras=True)
            fields: dict[str, Any] = {}
            for name, parameter in inspect.signature(function).parameters.items():
                if name in fixed or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    continue
                given: dict[str, Any] = {"description": notes[name]} if notes.get(name) else {}
                if parameter.default is not parameter.empty:
                    given["default"] = parameter.default
                # By alias, since a parameter may be called `schema`, `copy` or `_id`.
                fields[f"field_{name}"] = hints.get(name, Any), Field(alias=name, **given)
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (NameError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"The tool {self.name} needs parameters that JSON can hold: {cause}") from error
        del self.parameters["title"]

    async def __call__(self, arguments: Mapping[str, Any]) -> str | Transition:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadArguments("; ".join(faults)) from error
        result = await self._worker.call(
            self._function, **{name.removeprefix("field_"): value for name, value in checked}
        )
        if isinstance(result, str | Transition):
            return result
        return json.dumps(to_jsonable_python(result, fallback=str, bytes_mode="base64"), ensure_ascii=False)
