"""The traces and tasks of each row."""

import random
from collections.abc import Callable, Sequence
from itertools import count, islice

from perf.demo import Recipe
from tracegym import Message, Step, Task, Trajectory
from tracegym.core.benchmark import draw_tasks, training_tasks
from tracegym.core.message import ToolSchema
from tracegym.core.specs import open_adapter, open_benchmark, open_model
from tracegym.plugins.benchmarks.minictf.words import FLAG_WORDS
from tracegym.rollouts.runner import Runner


def demo_traces(recipe: Recipe, number: int) -> list[Trajectory]:
    """The scripted teacher's runs on tier 1, through the demo's agent."""
    benchmark = open_benchmark("minictf:basic")
    teacher = open_model("expert", benchmark)
    runner = Runner(benchmark, teacher, open_adapter(recipe.agent), limits=recipe.limits)
    return runner.run_all((task, 0) for task in islice(draw_tasks(benchmark, "train", 0, [1]), number))


def demo_tasks(start: int, number: int) -> list[Task]:
    """A stretch of the tasks that the demo's GRPO trains on."""
    return list(islice(training_tasks(open_benchmark("minictf:basic"), 0, [2, 3]), start, start + number))


def behind_long_prompt(
    traces: Sequence[Trajectory], tokens: int, length: Callable[[list[Message], list[ToolSchema]], int]
) -> list[Trajectory]:
    """The traces with made-up rules and tools added, until the two take about `tokens` tokens."""
    source, first = random.Random(0), traces[0].steps[0]
    system, tools = first.messages[0], list(first.tools)
    for number in count():
        if (missing := tokens - length([system], tools)) <= 0:
            break
        if number % 4 or missing < 100:
            rule = f"{system.content}\nRule {number}: {_words(source, 6, 12)}."
            system = Message(role="system", content=rule)
        else:
            tools.append(_tool(source, number))

    def moved(step: Step) -> Step:
        return step.model_copy(update={"messages": [system, *step.messages[1:]], "tools": tools})

    return [trace.model_copy(update={"steps": [moved(step) for step in trace.steps]}) for trace in traces]


def unrelated_traces(number: int) -> list[Trajectory]:
    """One exchange each, in random words. Even the system prompts differ; about half is the reply."""
    source, traces = random.Random(0), []
    for at in range(number):
        messages = [
            Message(role="system", content=_words(source, 10, 30)),
            Message(role="user", content=_words(source, 30, 70)),
        ]
        reply = Message(role="assistant", content=_words(source, 50, 110))
        traces.append(Trajectory(id=str(at), status="done", steps=[Step(messages=messages, output=reply)]))
    return traces


def _words(source: random.Random, least: int, most: int) -> str:
    return " ".join(source.choices(FLAG_WORDS, k=source.randint(least, most)))


def _tool(source: random.Random, number: int) -> ToolSchema:
    properties = {
        name: {"type": "string", "description": _words(source, 4, 8)} for name in source.sample(FLAG_WORDS, 3)
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": f"lookup_{number}", "description": _words(source, 8, 16), "parameters": parameters}
    return {"type": "function", "function": function}
