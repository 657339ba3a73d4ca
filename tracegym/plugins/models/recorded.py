"""What a store's own runs answered, presented as a model: the baseline for a replacement."""

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InfraError, InputError, LimitError, warn
from tracegym.core.message import Message
from tracegym.core.protocols import Model
from tracegym.core.step import Request, Step
from tracegym.core.stored import RECORDED_MODEL, Recordings


class Recorded:
    """The `recorded` plugin."""

    answers_alone = True

    def for_benchmark(self, benchmark: Benchmark) -> Model:
        if not isinstance(benchmark, Recordings):
            raise InputError("The model `recorded` repeats a store's answers. Use --benchmark store:PATH.")
        if count := benchmark.unlabelled_failures:
            warn(
                f"The recorded model failed {count} tasks that have no right answer and are left out, "
                "so its rate is too high. Label those with their answers."
            )
        return _Answers(benchmark)


class _Answers:
    name = RECORDED_MODEL
    origin = "synthetic"
    #: It gives the final answer at once, so it needs none of the user's agent.
    answers_alone = True

    def __init__(self, recordings: Recordings) -> None:
        self._recordings = recordings

    async def complete(self, request: Request) -> Step:
        if request.task is None:
            raise InputError("The model `recorded` answers only inside an episode of its benchmark.")
        run = self._recordings.recorded_run(request.task)
        if run.status != "done":
            ending = LimitError if run.status in ("truncated", "agent_error") else InfraError
            raise ending(f"The recorded run's status is {run.status}. {run.error or ''}".strip())
        return Step.answering(request, Message(role="assistant", content=run.answer or ""), model=self.name)
