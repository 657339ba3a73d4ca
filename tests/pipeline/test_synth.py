"""`synth`, and the manual's pages on worlds and rewards."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests.scripted import call, say
from tracegym import InputError
from tracegym.app.cli import main
from tracegym.plugins.benchmarks.world import World, shipped_worlds

TEACHER = "litellm:openai/teacher"
MANIFEST = """
prompt: Task {{n}}
values: {n: 1..999999}
files: [{path: f, content: "{{flag}}"}]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(MANIFEST)


def run(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def stored(store="traces.db"):
    return list(tracegym.Store(store).trajectories())


def reads(request):
    last = request.messages[-1]
    return say(last.content) if last.role == "tool" else call("shell", command="cat f")


def test_only_solves_that_really_ran_are_kept(serve):
    throttled = set()

    def teacher(request):
        number = int(request.messages[1].content.split()[-1])
        if number not in throttled:
            throttled.add(number)
            return 429
        return reads(request) if number % 2 else say("Correct! I ran cat and saw flag{made_up}.")

    serve(teacher)
    result = json.loads(run(f"synth mine.yaml --model {TEACHER} --tasks 10 --json").stdout)
    odd = sum(number % 2 for number in throttled)
    assert 0 < odd < 10 and (result["tasks"], result["stored"], len(stored())) == (10, odd, odd)
    world = World("mine.yaml")
    for each in stored():
        assert (each.origin, each.status, each.solved, each.task.split) == (
            "synthetic",
            "done",
            True,
            "train",
        )
        assert each.answer == each.tool_results[0].content == world.label(each.task)


def test_it_stops_at_the_cap_and_goes_on_without_paying_twice(serve):
    server = serve(reads)
    options = {"store": "traces.db", "tasks": 6, "concurrency": 1, "input_price": 0, "output_price": 1e6 / 3}
    options["max_tokens"] = 3  # as many as the server counts, so each call costs $1, and no more at worst
    capped = tracegym.synth("mine.yaml", TEACHER, max_cost=4, **options)
    assert 0 < capped.stored == 6 - capped.unfinished < 6
    assert tracegym.synth("mine.yaml", TEACHER, max_cost=99, **options).stored == len(stored()) == 6
    assert len(server.bodies) <= 13


def test_an_edited_teacher_shares_no_episode():
    code = (
        "from tests.scripted import ScriptedModel, say\n"
        "class Teacher(ScriptedModel):\n"
        "    def __init__(self): super().__init__(lambda _: say('No.'))\n"
    )
    ids = []
    for edit in ("", "", "# edited"):
        Path("teacher.py").write_text(code + edit)
        result = tracegym.synth("mine.yaml", "teacher.py:Teacher", store="traces.db", tasks=1, resume=True)
        ids.append(result.results[0].trajectory)
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("store", ["traces.db", "traces.jsonl"])
def test_a_second_run_stores_no_duplicate(store):
    assert tracegym.synth("world:seed-vault", "expert", store=store, tasks=2).stored == 2
    again = tracegym.synth("seed-vault", "expert", store=store, tasks=3)
    assert (again.stored, again.duplicates) == (1, 2)


def test_the_data_report_of_sft_keeps_every_trace(tmp_path):
    from tests import tiny

    for name in shipped_worlds():
        tracegym.synth(name, "expert", store="traces.db", tasks=1)
    tiny.saved(tmp_path / "base", max_position_embeddings=8192)
    report = tracegym.data_report("base", store="traces.db")
    assert (report.kept.trajectories, report.kept.steps) == (3, 4 + 5 + 8)


def test_a_teacher_that_solves_nothing_is_a_failed_run(serve):
    serve(lambda _: say("I give up."))
    result = run(f"synth mine.yaml --model {TEACHER} --tasks 2")
    assert result.exit_code == 1 and "solved no task" in result.stderr and stored() == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.yaml --model expert", "gone.yaml cannot be read"),
        ("mine.yaml --model expert", "mine.yaml, line 2, solution: the expert needs one"),
        ("help-desk --model expert --tasks 0", "tasks is 0"),
        ("help-desk --model expert --split test", "No such option"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(line, message):
    result = run(f"synth {line}")
    assert result.exit_code == 2 and message in result.stderr and not Path("traces.db").exists()


def test_python_cannot_turn_the_verifier_off():
    with pytest.raises(InputError, match="synth has no option verifier"):
        tracegym.synth("help-desk", "expert", store="traces.db", verifier=lambda *_: True)
