"""A benchmark's scripted solver, presented as a model."""

import time
from collections.abc import Generator

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.message import Message
from tracegym.core.protocols import Model
from tracegym.core.step import Request, Step


class Expert:
    """The `expert` plugin."""

    def for_benchmark(self, benchmark: Benchmark) -> Model:
        if type(benchmark).expert is Benchmark.expert:
            raise InputError(
                f"The benchmark {type(benchmark).__name__} has no expert. "
                "Give it an `expert` method, or use another model."
            )
        return _Script(benchmark)


class _Script:
    """Keeps no state: each request replays the script on the tool results that it holds."""

    name = "expert"
    origin = "expert"

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark = benchmark

    async def complete(self, request: Request) -> Step:
        if request.task is None:
            raise InputError("The expert answers only inside an episode of its benchmark.")
        if request.tool_choice not in (None, "auto") or request.response_format:
            raise InputError("The expert follows a script, and cannot honour tool_choice or response_format.")
        started = time.time()
        outputs = [message.content or "" for message in request.messages if message.role == "tool"]
        script = self._benchmark.expert(request.task)
        if not isinstance(script, Generator):  # an expert that needs no tool has no `yield`
            return Step.answering(request, Message(role="assistant", content=str(script)), model=self.name)
        try:
            call = next(script)
            for output in outputs:
                call = script.send(output)
            reply = Message(
                role="assistant", tool_calls=[call.model_copy(update={"id": f"call_{len(outputs)}"})]
            )
        except StopIteration as end:
            reply = Message(role="assistant", content=str(end.value))
        return Step.answering(
            request, reply, model=self.name, started_at=started, seconds=time.time() - started
        )
