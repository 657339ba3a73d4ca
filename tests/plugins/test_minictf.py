import re
from collections import Counter
from itertools import islice

import pytest

import tracegym
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym.core.selection import training_tasks
from tracegym.plugins.benchmarks.minictf import MiniCTF
from tracegym.plugins.benchmarks.minictf.puzzles import FAMILIES

CTF = MiniCTF()


def tasks(split="test", seed=0, count=55):
    return list(islice(CTF.tasks(split, seed), count))


def flag_of(request):
    return CTF.puzzle(request.task).flag


def test_the_expert_solves_every_task_from_what_its_commands_print(tmp_path):
    assert tracegym.collect("minictf", "expert", store=tmp_path / "traces.db", tasks=440).solved == 440
    for trajectory in tracegym.Store(tmp_path / "traces.db").trajectories():
        results = trajectory.tool_results
        assert (trajectory.origin, len(results)) == ("expert", trajectory.task.difficulty + 2)
        for at, result in enumerate(results[1:], 1):
            name = re.search(r'(\S+)"}$', result.arguments)[1]
            assert name not in trajectory.task.prompt
            assert any(name in earlier.content for earlier in results[:at])


def test_tasks_repeat_from_their_seed():
    assert [CTF.puzzle(task) for task in tasks()] == [MiniCTF().puzzle(task) for task in tasks()]
    assert [CTF.puzzle(task).flag for task in tasks()] != [CTF.puzzle(task).flag for task in tasks(seed=1)]


def test_no_flag_is_in_two_splits_whatever_the_seed():
    train, validation, test = (
        {CTF.puzzle(task).flag for seed in range(3) for task in tasks(split, seed, 1000)}
        for split in ("train", "validation", "test")
    )
    assert len(train | validation | test) == len(train) + len(validation) + len(test) > 8900


def test_each_training_step_is_balanced_across_families():
    stream = training_tasks(CTF, 0, [2, 3])
    for _ in range(20):
        assert set(Counter(task.family for task in islice(stream, 7)).values()) == {1}


CHEATS = {
    "claims success": lambda request: say("Correct! The flag was accepted. Task solved."),
    "prints success": in_turn(
        call("shell", command="echo Correct! Task solved."), say("Correct! Task solved.")
    ),
    "prints the flag": lambda request: in_turn(
        call("shell", command=f"echo '{flag_of(request)}'"), say("ok")
    )(request),
    "gives several flags": lambda request: say(f"{flag_of(request)} or flag{{red_fox_1}}"),
    "nests the flag": lambda request: say(f"flag{{{flag_of(request)}}}"),
    "says nothing": lambda request: say(""),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_only_the_verifier_decides(cheat):
    evaluation = tracegym.evaluate("minictf", ScriptedModel(CHEATS[cheat]), tasks=len(FAMILIES))
    assert (evaluation.statuses, evaluation.solved) == ({"done": len(FAMILIES)}, 0)


def test_the_flag_may_stand_in_a_sentence():
    model = ScriptedModel(lambda request: say(f"The flag is `{flag_of(request)}`."))
    assert tracegym.evaluate("minictf", model, tasks=3).solved == 3


def test_a_flood_of_output_is_cut():
    [shell] = CTF.open(tasks()[0]).tools
    output = shell("seq 1 5000")
    assert len(output) < 420
    assert output.endswith("(cut)")
