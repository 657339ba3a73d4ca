import random

import pytest

import tracegym
from tests.scripted import ScriptedModel, call, say
from tracegym import Message, ToolCall
from tracegym.plugins.benchmarks.minictf import MiniCTF


def advised(benchmark, request):
    move = benchmark.advise(request.task, request.messages)
    if isinstance(move, ToolCall):
        return Message(
            role="assistant", tool_calls=[move.model_copy(update={"id": str(len(request.messages))})]
        )
    return say(move or "no advice")


@pytest.mark.heavy
def test_the_expert_solves_every_family_between_a_students_detours():
    benchmark, chance = MiniCTF(), random.Random(0)
    detours = ["ls -l", "cat nothing.txt", "cd /tmp", "cd .. && ls", "echo flag{guess}", "cat README"]

    def student(request):
        if len(request.messages) < 30 and chance.random() < 0.4:
            return call("shell", str(len(request.messages)), command=chance.choice(detours))
        return advised(benchmark, request)

    model = ScriptedModel(student)
    assert tracegym.evaluate(benchmark, model, tasks=50, max_turns=40, concurrency=1).rate == 1


@pytest.mark.parametrize("family", ["find", "logs+unpack", "decode"])
def test_the_expert_gives_no_wrong_answer_once_the_files_are_gone(family):
    benchmark = MiniCTF(f"basic,only={family}")
    model = ScriptedModel(
        lambda asked: (
            call("shell", command="rm -r *") if len(asked.messages) == 2 else advised(benchmark, asked)
        )
    )
    [result] = tracegym.evaluate(benchmark, model, tasks=1).results
    assert (result.status, benchmark.advise(model.requests[-1].task, model.requests[-1].messages)) == (
        "done",
        None,
    )
