"""What an agent function is given: its task, and the episode's models and tools."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tracegym.core.errors import InputError
from tracegym.core.protocols import Adapter, Model, Tool
from tracegym.core.specs import open_adapter
from tracegym.core.trajectory import Task

if TYPE_CHECKING:
    from tracegym.rollouts.guard import Guard
#: The role of a model for which the agent names none.
MAIN = "main"
running: ContextVar["Context | None"] = ContextVar("tracegym_context", default=None)


class Context:
    """One episode of `collect`, `eval` or GRPO, as the agent's own code sees it."""

    def __init__(
        self, guard: "Guard", tools: Sequence[Tool], system_prompt: str, kept: Mapping[str, Model]
    ) -> None:
        dialogue = guard.session.dialogue
        #: In a step-by-step environment, its prompt is the latest observation.
        self.task: Task = dialogue.task
        #: The system prompt, the task, and any replies and observations since, in OpenAI's form.
        self.messages: list[dict[str, str]] = dialogue.after(system_prompt)
        self.episode_id: str = guard.session.episode.id
        self.system_prompt = system_prompt
        self._guard, self._tools, self._kept = guard, tools, kept

    def model(self, framework: str, role: str = MAIN) -> Any:
        """The framework's own model object: `--model`, or the model that `--keep` gives this role."""
        with self._fatal():
            adapter = _adapter(framework)
            if not isinstance(role, str) or not role.strip() or "=" in role:
                raise InputError(f"{role!r} is not a role. Give a name, such as role='reviewer'.")
            self._guard.usage.roles.add(role)
            return self._guard.native_model(adapter, role, self._kept.get(role))

    def tools(self, framework: str, own: Iterable[Any] = (), agents: Iterable[Any] = ()) -> list[Any]:
        """The benchmark's tools, then `own`, then `agents`, as the framework's own tool objects.

        `own` answer from recorded results, unless `--live-tools` names them. `agents` really run: they
        are tools that you declare to do nothing but hand work to an agent on `ctx.model`.
        """
        with self._fatal():
            listed = _listed("own", own), _listed("agents", agents)
            return self._guard.native_tools(_adapter(framework), self._tools, *listed)

    @contextmanager
    def _fatal(self) -> Iterator[None]:
        """A wrong argument ends the whole run, even if the caller or its framework catches the error."""
        try:
            yield
        except InputError as error:
            self._guard.session.stop(error)
            raise


def current() -> Context | None:
    """The context of the episode that the calling code runs in. None outside one."""
    return running.get()


def _adapter(framework: str) -> Adapter:
    if not isinstance(framework, str):
        raise InputError(f"{framework!r} is not a framework. Give 'langchain', 'autogen' or 'strands'.")
    return open_adapter(framework)


def _listed(name: str, given: Any) -> list[Any]:
    if not isinstance(given, list | tuple | set | Iterator | type({}.values())):
        raise InputError(f"ctx.tools takes a list as `{name}`, not a {type(given).__name__}: {name}=[...].")
    return list(given)
