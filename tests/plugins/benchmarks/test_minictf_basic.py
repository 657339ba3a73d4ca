"""`minictf:basic` is what the demo and the speed benchmark were measured on, so it must never change."""

import gzip
import hashlib
import json
import re
from collections import Counter
from itertools import islice

import pytest

import tracegym
from tracegym.core.benchmark import training_tasks
from tracegym.core.hashing import derive_seed
from tracegym.core.specs import open_benchmark
from tracegym.core.trajectory import SPLITS
from tracegym.rollouts.tools import FunctionTool

RELEASED = "b29bfd33d94c23af7eb6a016c295f35a0a3f3c528ea9671eb3940385185b0e4d"


def digest(benchmark):
    seen = [benchmark.system_prompt]
    for split in SPLITS:
        for seed in (0, 7):
            for task in islice(benchmark.tasks(split, seed), 44):
                puzzle, environment = benchmark.puzzle(task), benchmark.open(task)
                seen += [task.id, task.prompt, task.family, task.difficulty, task.split, puzzle.flag]
                for name, content in puzzle.files.items():
                    # Builds of zlib compress differently.
                    seen += [name, content[:10] + gzip.decompress(content) if ".tgz" in name else content]
                [shell] = environment.tools
                tool = FunctionTool(shell, None)
                seen += [tool.name, tool.description, tool.parameters]
                script, output = benchmark.expert(task), None
                try:
                    while True:
                        call = script.send(output)
                        output = shell(**json.loads(call.arguments))
                        seen += [call.name, call.arguments, output]
                except StopIteration as end:
                    seen.append(end.value)
                environment.close()
    return hashlib.sha256(ascii(seen).encode()).hexdigest()


@pytest.mark.heavy
def test_basic_gives_the_tasks_files_tools_and_expert_calls_that_were_released():
    assert digest(open_benchmark("minictf:basic")) == RELEASED


def test_each_name_that_the_expert_uses_was_shown_to_it(tmp_path):
    store = tmp_path / "traces.db"
    assert tracegym.collect("minictf:basic", "expert", store=store, tasks=44).solved == 44
    for trajectory in tracegym.Store(store).trajectories():
        results = trajectory.tool_results
        assert (trajectory.origin, len(results)) == ("expert", trajectory.task.difficulty + 2)
        for at, result in enumerate(results[1:], 1):
            name = re.search(r'(\S+)"}$', result.arguments)[1]
            assert name not in trajectory.task.prompt
            assert any(name in earlier.content for earlier in results[:at])


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_flag_is_in_two_splits_whatever_the_seed(count):
    basic = open_benchmark("minictf:basic")
    train, validation, test = (
        {basic.puzzle(task).flag for seed in range(3) for task in islice(basic.tasks(split, seed), count)}
        for split in SPLITS
    )
    assert len(train | validation | test) == len(train) + len(validation) + len(test) > 8.9 * count
    # Few flags seldom meet by chance, so the rule that keeps them apart is checked too.
    assert [{derive_seed(flag) % 3 for flag in flags} for flags in (train, validation, test)] == [
        {0},
        {1},
        {2},
    ]


def test_each_training_step_is_balanced_across_families():
    stream = training_tasks(open_benchmark("minictf:basic"), 0, [2, 3])
    for _ in range(20):
        assert set(Counter(task.family for task in islice(stream, 7)).values()) == {1}
