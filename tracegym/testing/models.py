"""The checks of a model backend. They send it about a dozen short requests."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from tracegym.core.benchmark import training_tasks
from tracegym.core.errors import InputError, LimitError
from tracegym.core.message import Message
from tracegym.core.protocols import BenchmarkModel, Model, as_model
from tracegym.core.registry import registry
from tracegym.core.specs import open_benchmark
from tracegym.core.system.threads import wait
from tracegym.core.trajectory import Request, Sampling, Step, Task
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import DOOR_TOOL, ODD_TEXT, Doors, ask_doors
from tracegym.testing.subject import Subject

_REFUSE = "Honour it, or raise tracegym.InputError. Never ignore it."
_SCHEMA = {
    "type": "object",
    "properties": {"state": {"type": "string", "enum": ["open", "shut"]}},
    "required": ["state"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Backend:
    model: Model
    #: Only a model that needs a benchmark is given one.
    task: Task | None = None

    def request(self, text: str = "What state is door 1 in?", *more: Message, **fields: Any) -> Request:
        fields = {"sampling": Sampling(temperature=0, max_tokens=96), "task": self.task} | fields
        return Request(messages=[Message(role="user", content=text), *more], **fields)

    def ask(self, request: Request) -> Step:
        return _checked(request, wait(self.model.complete(request)))

    def ask_unless_refused(self, request: Request) -> Step | None:
        if self.model.answers_alone:
            raise Skipped("Only the plain agent ever asks this model, and it never sends that.")
        try:
            step = self.ask(request)
        except InputError:
            return None
        except LimitError as error:
            raise Skipped(str(error)) from None
        if step.finish_reason == "length":
            raise Skipped("The reply was cut off before it could show.")
        return step


def prepare(subject: Subject) -> Backend:
    model, task = subject.plugin, None
    if isinstance(model, str):
        model = registry().create("model", model)
    elif isinstance(model, type) or (callable(model) and not hasattr(model, "complete")):
        model = model()
    if isinstance(model, BenchmarkModel):
        benchmark = open_benchmark(subject.settings.benchmark or Doors, subject.settings.sandbox)
        model, task = model.for_benchmark(benchmark), next(training_tasks(benchmark, subject.settings.seed))
    # Asked of the plugin's own object, since `as_model` would give it both.
    if not callable(getattr(model, "complete", None)) or not isinstance(getattr(model, "name", None), str):
        raise Failed("It lacks `name` or `complete`.", "Give it a name, and `async def complete(request)`.")
    return Backend(as_model(model), task)


def _checked(request: Request, step: object) -> Step:
    remedy = "Return Step.answering(request, Message(role='assistant', ...), model=self.name)."
    if not isinstance(step, Step) or step.output.role != "assistant":
        raise Failed(f"`complete` returned {shown(step)}.", remedy)
    for part in ("messages", "tools", "tool_choice", "response_format"):
        if getattr(step, part) != getattr(request, part):
            raise Failed(f"The step's {part} is {shown(getattr(step, part))}, not the request's.", remedy)
    if (tokens := step.tokens) and tokens.logprobs and len(tokens.logprobs) != len(tokens.completion):
        raise Failed(
            "Its tokens and log-probabilities differ in number.", "Give one for each token, or none."
        )
    return step


def a_request_gets_its_step(backend: Backend) -> None:
    backend.ask(backend.request(ODD_TEXT))


def tool_results_are_taken(backend: Backend) -> None:
    result = Message(role="tool", content="door 1 is open", tool_call_id="call_1")
    backend.ask(backend.request("What state is door 1 in?", ask_doors(1), result, tools=[DOOR_TOOL]))


def tool_choice_is_honoured_or_refused(backend: Backend) -> str:
    refused = []
    for choice, text in (("none", "Use the tool for door 1."), ("required", "Say hello, and call no tool.")):
        if step := backend.ask_unless_refused(backend.request(text, tools=[DOOR_TOOL], tool_choice=choice)):
            if bool(step.output.tool_calls) != (choice == "required"):
                raise Failed(
                    f"Under tool_choice={choice!r} it made {len(step.output.tool_calls)} calls.", _REFUSE
                )
        else:
            refused.append(choice)
    return f"Refused: {', '.join(refused)}." if refused else "Honoured."


def response_format_is_honoured_or_refused(backend: Backend) -> str:
    form = {"type": "json_schema", "json_schema": {"name": "door", "schema": _SCHEMA, "strict": True}}
    if (step := backend.ask_unless_refused(backend.request(response_format=form))) is None:
        return "Refused."
    try:
        fits = json.loads(step.output.content or "") in ({"state": "open"}, {"state": "shut"})
    except ValueError:
        fits = False
    if not fits:
        raise Failed(f"Under a JSON schema it replied {shown(step.output.content)}.", _REFUSE)
    return "Honoured."


def requests_run_at_once_on_any_loop(backend: Backend) -> str:
    requests = [backend.request(f"What state is door {number} in?") for number in range(3)]

    async def together() -> list[Step]:
        return await asyncio.gather(*map(backend.model.complete, requests))

    for _ in range(2):
        try:
            steps = wait(together())
        except RuntimeError as error:
            raise Failed(
                f"RuntimeError: {error}", "Keep no lock or client that is bound to one loop."
            ) from None
        for request, step in zip(requests, steps, strict=True):
            _checked(request, step)
    return "Three at once, on two event loops."


CHECKS = [
    a_request_gets_its_step,
    tool_results_are_taken,
    tool_choice_is_honoured_or_refused,
    response_format_is_honoured_or_refused,
    requests_run_at_once_on_any_loop,
]
