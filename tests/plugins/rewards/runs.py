"""Plays scripted turns through the real runner, on a small benchmark with a real shell."""

import json

from tests.scripted import ScriptedModel, in_turn, say
from tracegym import Benchmark, Environment, Message, Task
from tracegym.core.message import ToolCall
from tracegym.core.rewards import open_rewards
from tracegym.core.specs import open_adapter
from tracegym.plugins.benchmarks.shell import shell_tool
from tracegym.plugins.sandboxes.virtual import VirtualSandbox
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits

FLAG = "flag{plum}"
SOLUTION = ["cat note", "cat .box/quince"]


class Box(Benchmark):
    def tasks(self, split, seed):
        yield Task(id="1", prompt="Find the flag.")

    def open(self, task):
        sandbox = VirtualSandbox({"note": b"look in .box/quince", ".box/quince": FLAG.encode()})
        return Environment([shell_tool(sandbox, 400)], close=sandbox.close, milestones=["quince", FLAG])

    def verify(self, task, environment, answer):
        return answer == FLAG


def turn(commands):
    """A command, a call, or a list of them in parallel. Every call has the same id."""
    calls = [
        ToolCall(id="1", name="shell", arguments=json.dumps({"command": each}))
        if isinstance(each, str)
        else each
        for each in (commands if isinstance(commands, list) else [commands])
    ]
    return Message(role="assistant", tool_calls=calls)


def play(turns, answer=FLAG, rewards=None, agent="plain", benchmark=None, **limits):
    model, benchmark = ScriptedModel(in_turn(*map(turn, turns), say(answer))), benchmark or Box()
    functions = open_rewards(rewards or {"composite": None})[1]
    limits = Limits(**{"max_turns": 99} | limits)
    runner = Runner(benchmark, model, open_adapter(agent), rewards=functions, limits=limits, concurrency=1)
    return runner.run_all([(next(iter(benchmark.tasks("train", 0))), 0)])[0]


def total(trajectory, weights):
    return sum(weight * trajectory.score.components[name] for name, weight in weights.items())
