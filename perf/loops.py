"""tracegym's work in the rows that compare it with itself."""

import asyncio
import functools
import random
import time
from dataclasses import replace
from itertools import islice
from typing import Any

from perf.jobs import GRPOJob
from perf.machine import clock
from tracegym import Environment, Message, Request, Sampling, Task
from tracegym.core.benchmark import draw_tasks
from tracegym.core.registry import registry
from tracegym.core.specs import open_adapter, open_benchmark
from tracegym.plugins.benchmarks.minictf.words import FLAG_WORDS
from tracegym.plugins.models.hf import load
from tracegym.rollouts.runner import Runner
from tracegym.trainers.grpo import train
from tracegym.trainers.policy import Policy


def play(name: str, turns: int, sets: int) -> dict[str, float]:
    """Eight episodes at a time. A turn adds about 36 tokens, of which 3 are sampled, as in BabyAI."""
    model, source = load(name), random.Random(turns)

    async def episode() -> int:
        messages = list[Message]()
        for _ in range(turns):
            messages.append(Message(role="user", content=" ".join(source.choices(FLAG_WORDS, k=22))))
            step = await model.complete(Request(messages=messages, sampling=Sampling(max_tokens=3)))
            messages.append(step.output)
        assert step.tokens is not None
        return len(step.tokens.prompt) + len(step.tokens.completion)

    async def together() -> list[int]:
        return await asyncio.gather(*(episode() for _ in range(8)))

    started = clock()
    tokens = sum(sum(asyncio.run(together())) for _ in range(sets))
    return {"seconds": clock() - started, "new_tokens": tokens, "computed": model.tokens_computed}


def learn(job: GRPOJob, tool_seconds: float, validation_tasks: int, before_too: bool) -> dict[str, Any]:
    """Only GRPO is timed. Learning shows in the greedy solves of validation tasks."""
    policy, benchmark = Policy.load(job.model, job.settings), open_benchmark("minictf:basic")
    rewards = {"binary": registry().load("reward", "binary")}
    runner = Runner(benchmark, policy.model, open_adapter(job.agent), limits=job.limits, concurrency=64)
    tasks = list(islice(draw_tasks(benchmark, "validation", 0, [2, 3]), validation_tasks))

    def solved() -> int:
        return sum(run.solved for run in runner.run_all((task, 0) for task in tasks))

    found = {"tasks": len(tasks)} | ({"solved_before": solved()} if before_too else {})
    slow = open_benchmark("minictf:basic")
    slow.open = functools.partial(_slowed, slow.open, tool_seconds)
    started, before = clock(), policy.model.busy_seconds
    stage = train.train(
        policy, replace(runner, benchmark=slow, rewards=rewards), {"binary": 1.0}, job.settings, [2, 3]
    )
    seconds, keys = clock() - started, ("solve_rate", "seconds", "rollout_seconds", "token_passes", "too_old")
    history = {key: [each.get(key) for each in stage.history] for key in keys}
    sampling = policy.model.busy_seconds - before
    return found | {"seconds": seconds, "sampling_seconds": sampling, "solved": solved(), "history": history}


def _slowed(open_task: Any, seconds: float, task: Task) -> Environment:
    def slow(tool: Any) -> Any:
        @functools.wraps(tool)
        def wait_then_call(*args: Any, **kwargs: Any) -> Any:
            time.sleep(seconds)
            return tool(*args, **kwargs)

        return wait_then_call

    environment: Environment = open_task(task)
    environment.tools = [*map(slow, environment.tools)]
    return environment
