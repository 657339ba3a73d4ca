"""Two models that answer the same requests, and whether their replies agree."""

from collections.abc import Sequence
from itertools import dropwhile

from tracegym.core.errors import InfraError, LimitError, describe
from tracegym.core.message import Message, ToolSchema, canonical, parsed
from tracegym.core.protocols import BasicModel, ModelWrapper, as_model
from tracegym.core.trajectory import Reply, Request, Step


class Paired(ModelWrapper):
    """The agent gets the first model's reply. The second's is kept beside it, and is never acted on."""

    def __init__(self, first: BasicModel, second: BasicModel, prompt: str | None = None) -> None:
        """`prompt` replaces the system prompt, for the second model alone."""
        super().__init__(first)
        self._second, self._prompt = as_model(second), prompt
        self.in_process = self.in_process and self._second.in_process

    async def complete(self, request: Request) -> Step:
        step = await self.inner.complete(request)
        # The first model may be exploring. The second answers at its own temperature.
        sampling = request.sampling.model_copy(update={"temperature": None})
        if self._prompt is not None:
            rest = dropwhile(lambda each: each.role == "system", request.messages)
            messages = [Message(role="system", content=self._prompt), *rest]
            request = request.model_copy(update={"messages": messages})
        try:
            other = await self._second.complete(request.model_copy(update={"sampling": sampling}))
        except LimitError:  # the prompt does not fit it
            return step
        except Exception as error:  # the backend's code
            raise InfraError(f"The model {self._second.name} failed: {describe(error)}") from error
        if not (other.output.tool_calls or (other.output.content or "").strip()):
            return step
        second = Reply(**{name: getattr(other, name) for name in Reply.model_fields})
        return step.model_copy(update={"second": second})


def agree(one: Message, other: Message, tools: Sequence[ToolSchema] = ()) -> bool:
    """Whether they make the same calls with equivalent arguments or, with no call, say the same words."""
    if not (one.tool_calls or other.tool_calls):
        return (one.content or "").split() == (other.content or "").split()
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}

    def calls(message: Message) -> list[object]:
        return [
            (call.name, canonical(parsed(call.arguments), schemas.get(call.name, {})))
            for call in message.tool_calls
        ]

    return calls(one) == calls(other)
