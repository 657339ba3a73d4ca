"""What a store's own runs answered, presented as a model: the baseline for a replacement."""

from dataclasses import dataclass

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InfraError, InputError, LimitError, warn
from tracegym.core.message import Message
from tracegym.core.protocols import Model
from tracegym.core.stored import RECORDED_MODEL, Recording, Recordings
from tracegym.core.trajectory import Request, Step, Task

_ALL = "all"


class Recorded:
    """The `recorded` plugin. `recorded:NAME` is one of the store's models, and `recorded:all` any of them."""

    def __init__(self, model: str = "") -> None:
        self._model = model.strip()

    def for_benchmark(self, benchmark: Benchmark) -> Model:
        if not isinstance(benchmark, Recordings):
            raise InputError("The model `recorded` repeats a store's answers. Use --benchmark store:PATH.")
        if len(benchmark.models) > 1 and not self._model:
            found = ", ".join(f"{name} ({count} tasks)" for name, count in benchmark.models.most_common(10))
            raise InputError(
                f"Several models gave the store's answers: {found}. Choose the baseline, as in --model "
                f"recorded:{max(benchmark.models, key=benchmark.models.__getitem__)}. If your app chooses "
                f"among them by itself, write recorded:{_ALL}."
            )
        if count := benchmark.unlabelled_failures:
            warn(
                f"The recorded model failed {count} tasks that have no right answer and are left out, "
                "so its rate is too high. Label those with their answers."
            )
        return Answers(benchmark, "" if self._model == _ALL else self._model)


@dataclass
class Answers(Model):
    benchmark: Recordings
    model: str
    #: It gives the final answer at once, and needs none of the user's agent. Otherwise it gives each reply.
    answers_alone: bool = True
    origin = "synthetic"

    def __post_init__(self) -> None:
        self.name = f"{RECORDED_MODEL}:{self.model}" if self.model else RECORDED_MODEL

    def recording(self, task: Task) -> Recording | None:
        return next(
            (each for each in self.benchmark.recordings(task) if self.model in ("", each.model)), None
        )

    async def complete(self, request: Request) -> Step:
        if request.task is None:
            raise InputError("The model `recorded` answers only inside an episode of its benchmark.")
        if (found := self.recording(request.task)) is None:
            models = ", ".join(each.model for each in self.benchmark.recordings(request.task))
            raise InfraError(f"The task was not run by {self.model}, but by {models}.")
        if (run := found.run).status != "done":
            ending = LimitError if run.status in ("truncated", "agent_error") else InfraError
            raise ending(f"The recorded run's status is {run.status}. {run.error or ''}".strip())
        reply: Message | None = Message(role="assistant", content=run.answer or "")
        if not self.answers_alone:
            if found.replies is None:
                raise InfraError("Only a task that the gateway recorded can be played through the agent.")
            reply = found.replies.to(request.messages)
        if reply is None:
            raise InfraError("The agent made a model call that the gateway's recording of the task lacks.")
        return Step.answering(request, reply, model=RECORDED_MODEL)
