"""The turns between an environment and an agent: an observation, a reply, and so on until it is done."""

from collections.abc import Awaitable, Callable

from tracegym.core.benchmark import Transition
from tracegym.core.errors import InputError
from tracegym.core.protocols import Adapter, ConversingAdapter, Say
from tracegym.core.trajectory import Task

#: Frameworks and providers drop or refuse an empty message.
_NOTHING = "nothing"


class Dialogue:
    """Without `step` there is one turn, whose reply is the answer."""

    def __init__(
        self,
        task: Task,
        observation: str | None = None,
        step: Callable[[str], Awaitable[Transition]] | None = None,
    ) -> None:
        self._task, self._step, self._observed = task, step, observation is not None
        opening = "\n".join(filter(None, [task.text, observation])) or (_NOTHING if step else "")
        #: The conversation so far, in OpenAI's form. It ends with the message to reply to.
        self.messages = [{"role": "user", "content": opening}]

    @property
    def is_stepwise(self) -> bool:
        return self._step is not None

    @property
    def task(self) -> Task:
        """A copy whose prompt is the message to reply to. The rollouts of a group share the original."""
        told = self._observed or len(self.messages) > 1
        return self._task.model_copy(
            update={"prompt": self.messages[-1]["content"]} if told else {}, deep=True
        )

    def after(self, system_prompt: str) -> list[dict[str, str]]:
        """A copy of the messages, behind the system prompt if there is one."""
        first = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return [*first, *map(dict, self.messages)]

    def speaker(self, adapter: Adapter, agent: object) -> Say:
        """How to put each turn to one of the adapter's agents."""
        if not self.is_stepwise:
            return lambda text: adapter.run(agent, text)
        if not isinstance(adapter, ConversingAdapter):
            raise InputError(
                f"{type(adapter).__name__} cannot play step by step. Give it a `converse` method, "
                "or use an agent function that replies to ctx.messages."
            )
        return adapter.converse(agent)

    async def play(self, say: Say) -> str:
        """Returns the last reply."""
        while True:
            reply = await say(self.messages[-1]["content"])
            if self._step is None or (result := await self._step(reply)).done:
                return reply
            self.messages.append({"role": "assistant", "content": reply})
            self.messages.append({"role": "user", "content": result.observation or _NOTHING})
