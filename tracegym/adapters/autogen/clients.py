"""Turns the calls of an AutoGen model client into steps.

Its result has one field for both the thinking and the text beside tool calls, and leaves out cached tokens.
So the call that it makes of Anthropic's SDK is watched as well.

AutoGen 0.7.5 always passes `temperature`, which anthropic 2.25 refuses, so that pair fails with or without
tracegym.
"""

from collections.abc import AsyncIterator
from typing import Any

from autogen_core.models import CreateResult

from tracegym.adapters.autogen.conversion import model_name, output_of, request_of
from tracegym.adapters.recording.runs import AgentRun, fail_safe
from tracegym.adapters.recording.values import descends_from, sampling_of
from tracegym.adapters.recording.watching import ModelCall, Watcher, calling_run, current_call, watch
from tracegym.core.message import Message
from tracegym.core.trajectory import Usage, finish_of

_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def watch_client(client: Any) -> None:
    watch(client, "create", _begin_call, stream=False)
    watch(client, "create_stream", _begin_call, stream=True)
    if descends_from(client, "autogen_ext.models.anthropic._anthropic_client"):
        with fail_safe("the replies of Anthropic's SDK"):
            watch(client._client.messages, "create", _begin_exchange, stream=False)


def _begin_call(client: Any, arguments: dict[str, Any]) -> "_CallWatcher | None":
    run = calling_run()
    return _CallWatcher(run, client, arguments) if run else None


def _begin_exchange(messages: Any, arguments: dict[str, Any]) -> "_Exchange | None":
    if not isinstance(call := current_call(), _CallWatcher):
        return None
    call.exchange = _Exchange(arguments)
    return call.exchange


class _CallWatcher(ModelCall):
    """A call that fails has no output, and so is no step."""

    def __init__(self, run: AgentRun, client: Any, arguments: dict[str, Any]) -> None:
        super().__init__(run)
        self._client, self._arguments = client, arguments
        self._messages = list(arguments["0"] if "0" in arguments else arguments["messages"])
        self.exchange: _Exchange | None = None

    def see(self, item: Any) -> None:
        if isinstance(item, CreateResult):
            request, output = request_of(self._client, self._messages, self._arguments), output_of(item)
            fields = {"finish_reason": finish_of(item.finish_reason), "usage": _usage_of(item)}
            if exact := self.exchange:
                request = request.model_copy(update={"sampling": exact.sampling})
                output, fields = exact.output(output), exact.fields
            self.add_step(request, output, model=model_name(self._client, self._arguments), **fields)


class _Exchange(Watcher):
    """One call of the Messages API. The step is written when AutoGen's own call returns."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.sampling = sampling_of(arguments)
        self._texts: dict[str, list[str]] = {"text": [], "thinking": []}
        self._counts: dict[str, int] = {}
        self._stop_reason: str | None = None

    def output(self, reported: Message) -> Message:
        text, thinking = ("".join(pieces) for pieces in self._texts.values())
        content = text or (None if reported.tool_calls else "")
        return reported.model_copy(update={"content": content, "reasoning": thinking or None})

    @property
    def fields(self) -> dict[str, Any]:
        prompt = sum(self._counts.get(name, 0) for name in _PROMPT)
        usage = Usage(prompt_tokens=prompt, completion_tokens=self._counts.get("output_tokens", 0))
        return {
            "finish_reason": finish_of(self._stop_reason),
            "usage": usage if self._counts else None,
        }

    def see(self, item: Any) -> None:
        if hasattr(item, "content"):
            self._read(item, *item.content)
        else:  # a stream can be read once, so its events are seen on their way to AutoGen
            item._iterator = self._passing(item._iterator)

    def _read(self, *parts: Any) -> None:
        for part in parts:
            for name, pieces in self._texts.items():
                pieces.append(getattr(part, name, None) or "")
            self._stop_reason = getattr(part, "stop_reason", None) or self._stop_reason
            if usage := getattr(part, "usage", None):
                self._counts |= {name: count for name, count in usage if isinstance(count, int)}

    async def _passing(self, events: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async for event in events:
            with fail_safe("a model's reply"):
                self._read(
                    event, *(getattr(event, name, None) for name in ("message", "content_block", "delta"))
                )
            yield event


def _usage_of(result: CreateResult) -> Usage | None:
    """AutoGen reports zeros when the server reported nothing."""
    prompt, completion = result.usage.prompt_tokens, result.usage.completion_tokens
    return Usage(prompt_tokens=prompt, completion_tokens=completion) if prompt or completion else None
