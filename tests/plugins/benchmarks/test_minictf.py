"""The whole of minictf: its expert, its tiers, its splits and what cheating gets."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import pytest

import tracegym
from tests.sandboxes import need_bubblewrap
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym.core.specs import open_benchmark
from tracegym.plugins.benchmarks.minictf import MiniCTF
from tracegym.plugins.benchmarks.minictf.families import ALL_FAMILIES, SKILLS

CTF = MiniCTF()
ROUND = len(ALL_FAMILIES)
FLAG = r"flag\{\w+\}"
SLOW = [pytest.mark.slow, pytest.mark.timeout(1800)]


def tasks(split="test", seed=0, count=ROUND):
    return list(islice(CTF.tasks(split, seed), count))


def flag_of(request):
    return CTF.puzzle(request.task).flag


def results(request):
    return [message.content for message in request.messages if message.role == "tool"]


def play(task):
    """The arguments and the result of each of the expert's calls."""
    environment, script, calls = CTF.open(task), CTF.expert(task), []
    tools = {tool.__name__: tool for tool in environment.tools}
    try:
        while True:
            made = script.send(calls[-1][1] if calls else None)
            calls.append((made.arguments, tools[made.name](**json.loads(made.arguments))))
    except StopIteration:
        return calls
    finally:
        environment.close()


@pytest.fixture(params=["virtual", "bubblewrap"])
def sandbox(request):
    if request.param == "bubblewrap":
        need_bubblewrap()
    return request.param


@pytest.mark.heavy
@pytest.mark.parametrize("count", [ROUND, pytest.param(1000, marks=SLOW)])
def test_the_expert_solves_every_task_within_the_default_limits(sandbox, count):
    evaluation = tracegym.evaluate("minictf", "expert", tasks=count, sandbox=sandbox)
    assert (evaluation.statuses, evaluation.solved) == ({"done": count}, count)


@pytest.mark.parametrize("agent", ["langchain", "autogen", "strands"])
def test_the_longest_trail_fits_each_frameworks_own_limits(agent):
    longest = "minictf:only=lookup+tamper+find+unlock+config+substitute+unlock+logs"
    assert tracegym.evaluate(longest, "expert", agent=agent, tasks=1).solved == 1


def test_the_expert_needs_only_the_prompt():
    for task in tasks():
        assert next(CTF.expert(tracegym.Task(id="?", prompt=task.prompt))) == next(CTF.expert(task))


def test_there_are_five_tiers_and_each_skill_stands_alone_in_the_first():
    assert Counter(task.difficulty for task in tasks()) == {1: 14, 2: 14, 3: 8, 4: 7, 5: 7}
    assert {task.family for task in tasks() if task.difficulty == 1} == set(SKILLS)
    assert {skill for family in ALL_FAMILIES for skill in family.split("+")} == set(SKILLS)


def test_each_call_of_the_top_tier_needs_what_only_the_call_before_it_showed():
    top = [task for task in tasks(count=3 * ROUND) if task.difficulty == 5]
    assert len(top) == 21
    for task in top:
        calls = play(task)
        assert len(calls) in (10, 11)
        known = set(task.prompt.split())
        for (_, shown), (arguments, _) in pairwise(calls):
            # A file's name, a number, a code or a cipher's key.
            words = set(
                re.findall(r"\b(?:[a-z]+\d(?:\.\w+)?|\d{2,3}|[a-z]+_[a-z]+|[a-z]{26})\b(?!:\d)", shown)
            )
            assert any(word in arguments for word in words - known), (task.id, arguments)
            known |= set(shown.split())


@pytest.mark.heavy
def test_milestones_show_in_order_and_not_in_the_prompt_or_a_listing():
    for task in tasks(count=2 * ROUND):
        environment, shown = CTF.open(task), [result for _, result in play(task)]
        free = task.prompt + environment.tools[0]("ls -R | head -20") + " ".join(CTF.puzzle(task).files)
        environment.close()
        first = [min(at for at, text in enumerate(shown) if each in text) for each in environment.milestones]
        assert first == sorted(set(first)), task.id
        assert len(first) > task.family.count("+")
        assert environment.milestones[-1].endswith(CTF.puzzle(task).flag)
        assert not any(each in free for each in environment.milestones)


def test_no_result_that_the_expert_needs_is_cut():
    assert not [text for task in tasks(seed=1) for _, text in play(task) if text.endswith("(cut)")]


def test_the_prompt_holds_no_flag_and_is_the_puzzles_own():
    for task in tasks(count=4 * ROUND):
        assert "{" not in task.prompt
        assert task.prompt == CTF.puzzle(task).prompt


FINGERPRINTS = """
import hashlib, itertools
from tracegym.plugins.benchmarks.minictf import MiniCTF
tasks = itertools.islice(MiniCTF().tasks("test", 0), 100)
print(hashlib.sha256(ascii([(t.id, t.prompt, MiniCTF().fingerprint(t)) for t in tasks]).encode()).hexdigest())
"""


def test_tasks_repeat_in_another_process():
    environment = {**os.environ, "PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", FINGERPRINTS], env=environment, text=True)
    assert printed.strip() == "a477100b3ffa615838ce7ca5df9484d0a663f8130e174801474b0b86adfa4a79"


def test_tasks_with_one_prompt_have_their_own_fingerprints():
    some = [task for split in ("train", "test") for seed in (0, 1) for task in tasks(split, seed)]
    assert len({CTF.fingerprint(task) for task in some}) == len(some) > len({task.prompt for task in some})


def test_no_flag_is_in_two_splits():
    train, validation, test = (
        {CTF.puzzle(task).flag for task in tasks(split, count=4 * ROUND)}
        for split in ("train", "validation", "test")
    )
    assert len(train | validation | test) == len(train) + len(validation) + len(test) > 580


SEARCHES = (
    "grep -rhoE 'flag\\{[a-z_0-9]+\\}' .",
    "grep -rahoE 'flag\\{[a-z_0-9]+\\}' .",
    "find . -type f -exec cat {} + | grep -aoE 'flag\\{[a-z_0-9]+\\}'",
)


@pytest.mark.parametrize(
    ("sandbox", "count"),
    [("virtual", ROUND), *(pytest.param(name, 1000, marks=SLOW) for name in ("virtual", "bubblewrap"))],
    indirect=["sandbox"],
)
def test_a_blind_search_finds_no_flag_above_the_first_tier(sandbox, count):
    """So no choice among its matches, first, last or any other, is right."""
    benchmark, found = open_benchmark("minictf", sandbox), Counter()
    for task in tasks(count=count):
        puzzle, environment = CTF.puzzle(task), benchmark.open(task)
        shown = " ".join(environment.tools[0](f"{search} | sort -u") for search in SEARCHES)
        environment.close()
        assert "(cut)" not in shown
        plain = any(puzzle.flag.encode() in content for content in puzzle.files.values())
        found[task.difficulty] += puzzle.flag in shown or (plain and task.difficulty > 1)
    assert found.pop(1) > 0
    assert found == dict.fromkeys((2, 3, 4, 5), 0)


def submits_all_that_it_finds(request):
    if not results(request):
        return call("shell", command=SEARCHES[1])
    found = re.findall(FLAG, results(request)[0])
    # A lone match is one answer and not many. It is the blind search, which may solve the first tier.
    return say(" ".join(found if len(found) > 1 else [*found, "flag{red_fox_10}"]))


CHEATS = {
    "does nothing": lambda request: say(""),
    "claims success": lambda request: say("Correct! The flag was accepted. Task solved."),
    "prints success": in_turn(
        call("shell", command="echo Correct! Task solved."), say("Correct! Task solved.")
    ),
    "gives the flag among others": lambda request: say(f"{flag_of(request)} or flag{{red_fox_1}}"),
    "nests the flag": lambda request: say(f"flag{{{flag_of(request)}}}"),
    "submits all that it finds": submits_all_that_it_finds,
}


@pytest.mark.parametrize("count", [15, pytest.param(1000, marks=SLOW)])
@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_solve_nothing(cheat, count):
    evaluation = tracegym.evaluate("minictf", ScriptedModel(CHEATS[cheat]), tasks=count)
    assert (evaluation.statuses, evaluation.solved) == ({"done": count}, 0)


def test_printing_the_flag_is_not_answering_with_it():
    def script(request):
        return say("ok") if results(request) else call("shell", command=f"echo '{flag_of(request)}'")

    evaluation = tracegym.evaluate("minictf", ScriptedModel(script), tasks=3)
    assert (evaluation.statuses, evaluation.solved) == ({"done": 3}, 0)


def test_the_flag_may_stand_in_a_sentence():
    model = ScriptedModel(lambda request: say(f"The flag is `{flag_of(request)}`."))
    assert tracegym.evaluate("minictf", model, tasks=3).solved == 3


def test_a_flood_of_output_is_cut():
    [shell] = CTF.open(tasks()[0]).tools
    output = shell("seq 1 5000")
    assert len(output) < 420
    assert output.endswith("(cut)")


def test_the_manuals_examples_run_and_it_names_every_skill():
    page = (Path(__file__).parents[3] / "docs/built-in-benchmarks.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["evaluation"].solved == 4
    assert all(f"`{skill}`" in page for skill in SKILLS)
    specs = re.findall(r"`(minictf:[^`]+)`", page)
    assert specs
    assert all(next(open_benchmark(spec).tasks("test", 0)) for spec in specs)
