"""A benchmark's own solver, presented as a model."""

import time
from collections.abc import Generator

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolCall
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Request, Step, Task


class Expert:
    """The `expert` plugin. One that `corrects` answers in episodes that another model drives."""

    def __init__(self, *, corrects: bool = False) -> None:
        self._corrects = corrects

    def for_benchmark(self, benchmark: Benchmark) -> Model:
        name, advises = type(benchmark).__name__, has_advice(benchmark)
        scripted = type(benchmark).expert is not Benchmark.expert
        if not (scripted or advises):
            raise InputError(
                f"The benchmark {name} has no expert. Give it an `expert` method, or use another model."
            )
        if self._corrects and not advises:
            raise InputError(
                f"The expert of {name} follows a script, and cannot go on from another model's steps. "
                "Give the benchmark an `advise` method, or name a model as the teacher."
            )
        return _Solver(benchmark, scripted and not self._corrects)


def has_advice(benchmark: Benchmark) -> bool:
    return type(benchmark).advise is not Benchmark.advise


class _Solver(Model):
    """Keeps no state: each reply is worked out from the request's messages. With no advice it is empty."""

    name = "expert"
    origin = "expert"

    def __init__(self, benchmark: Benchmark, scripted: bool) -> None:
        self._benchmark, self._scripted = benchmark, scripted

    async def complete(self, request: Request) -> Step:
        if request.task is None:
            raise InputError("The expert answers only inside an episode of its benchmark.")
        if request.tool_choice not in (None, "auto") or request.response_format:
            raise InputError("The expert follows a script, and cannot honour tool_choice or response_format.")
        started = time.time()
        outputs = [message.content or "" for message in request.messages if message.role == "tool"]
        if self._scripted:
            move: ToolCall | str | None = self._replay(request.task, outputs)
        else:
            move = self._benchmark.advise(request.task, request.messages)
        if isinstance(move, ToolCall):
            calls = [move.model_copy(update={"id": f"call_{len(outputs)}"})]
            reply = Message(role="assistant", tool_calls=calls)
        else:
            reply = Message(role="assistant", content=None if move is None else str(move))
        return Step.answering(
            request, reply, model=self.name, started_at=started, seconds=time.time() - started
        )

    def _replay(self, task: Task, outputs: list[str]) -> ToolCall | str:
        script = self._benchmark.expert(task)
        if not isinstance(script, Generator):  # an expert that needs no tool has no `yield`
            return str(script)
        try:
            call = next(script)
            for output in outputs:
                call = script.send(output)
        except StopIteration as end:
            return str(end.value)
        return call
