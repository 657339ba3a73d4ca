import json
import random
from itertools import islice

import pytest

import tracegym
from tests.scripted import ScriptedModel, say
from tracegym import InputError, Message, Task
from tracegym.core.specs import open_benchmark
from tracegym.plugins.benchmarks.babyai import ACTIONS, BabyAI

KINDS = ("goto", "pickup", "open", "putnext", "pick_up_seq_go_to")


def write_log(folder, kind, seed, progression=1.0, **changes):
    path = folder / "babyai/BabyAI-MixedTrainLocal-v0" / kind / f"{kind}_run_{seed}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    log = {"task": f"BabyAI-MixedTrainLocal-v0/{kind}", "seed": seed, "progression": progression}
    path.write_text(json.dumps(log | changes))
    return path


@pytest.mark.parametrize(
    ("id", "seen"),
    [
        (
            "goto/7",
            [
                [
                    "go to the green key",
                    "a wall 6 steps forward",
                    "a wall 3 steps right",
                    "a green key 2 steps left and 4 steps forward",
                ],
                ["a wall 4 steps forward", "a wall 1 step left"],
                ["a wall 1 step forward", "a wall 3 steps left"],
            ],
        ),
        (
            "pickup/4000000000",
            [
                [
                    "pick up the red ball",
                    "a wall 5 steps forward",
                    "a wall 3 steps left",
                    "a red ball 1 step right and 2 steps forward",
                ],
                ["a wall 3 steps forward", "a wall 2 steps left"],
                ["a wall 2 steps forward", "a wall 3 steps right"],
            ],
        ),
        (
            "open/3",
            [
                ["open the yellow door", "a wall 1 step right", "a locked yellow door 4 steps forward"],
                [
                    "a wall 6 steps forward",
                    "a wall 3 steps left",
                    "a yellow key 2 steps left and 3 steps forward",
                ],
                [
                    "a wall 3 steps forward",
                    "a wall 1 step left",
                    "a yellow key 3 steps right and 2 steps forward",
                ],
            ],
        ),
        (
            "putnext/11",
            [
                ["put the blue ball next to the grey ball", "a wall 1 step forward", "a wall 1 step left"],
                ["a wall 1 step forward", "a wall 1 step right", "a blue ball 2 steps left"],
                [
                    "a wall 1 step right",
                    "a grey ball 3 steps left and 4 steps forward",
                    "a blue ball 2 steps forward",
                ],
            ],
        ),
        (
            "pick_up_seq_go_to/2",
            [
                [
                    "go to the grey key after you pick up the grey box",
                    "a wall 2 steps forward",
                    "a wall 1 step right",
                    "a grey key 1 step left and 1 step forward",
                ],
                [
                    "a wall 6 steps forward",
                    "a wall 2 steps right",
                    "a grey box 3 steps left and 2 steps forward",
                    "a grey key 1 step right and 1 step forward",
                ],
                [
                    "a wall 5 steps forward",
                    "a wall 1 step left",
                    "a grey box 2 steps right and 3 steps forward",
                ],
            ],
        ),
    ],
)
def test_a_seed_gives_what_it_gives_under_balrog(id, seen):
    """The texts were compared with those of BALROG's environment."""
    environment = BabyAI().open(Task(id=id))
    texts = [environment.observation, *(environment.step("turn left").observation for _ in range(2))]
    assert [each.split("\n") for each in texts] == seen


@pytest.mark.heavy
def test_the_expert_solves_every_kind_with_no_option_and_no_prompt(tmp_path, capsys):
    result = tracegym.collect("babyai", "expert", store=tmp_path / "traces.db", tasks=100)
    assert result.rate == 1
    assert capsys.readouterr().out == ""
    runs = list(tracegym.Store(tmp_path / "traces.db").trajectories())
    assert {run.task.family for run in runs} == set(KINDS)
    assert max(len(run.steps) for run in runs) > 12
    assert {each.role for run in runs for each in run.steps[-1].messages} == {"user", "assistant"}
    assert all(0 < sum(run.step_rewards) < 1 and not run.steps[0].tools for run in runs)


@pytest.mark.heavy
def test_the_expert_goes_on_from_wherever_a_student_has_got_to():
    benchmark, chance = BabyAI(), random.Random(0)

    def lost_at_first(request):
        if len(request.messages) < 16:  # toggling a box destroys it
            return say(chance.choice([each for each in ACTIONS if each != "toggle"]))
        return say(benchmark.advise(request.task, request.messages))

    assert tracegym.evaluate(benchmark, ScriptedModel(lost_at_first), tasks=100, concurrency=1).rate == 1


@pytest.mark.parametrize(("kind", "limit"), [*zip(KINDS, (64, 64, 128, 128, 128), strict=True)])
def test_an_episode_ends_at_the_levels_own_limit(kind, limit):
    benchmark, task = BabyAI(), Task(id=f"{kind}/1")
    environment = benchmark.open(task)
    assert [environment.step("drop").done for _ in range(limit)] == [False] * (limit - 1) + [True]
    assert not benchmark.verify(task, environment, "")


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("I see no key.\r\n turn left \n\n", "turn left"),
        ("turn left\nperhaps", "go forward"),
        ("Turn left", "go forward"),
        ("", "go forward"),
    ],
)
def test_the_last_line_is_the_action_and_anything_else_goes_forward(reply, action):
    def after(text):
        return BabyAI().open(Task(id="goto/1")).step(text)

    assert after(reply) == after(action) != after("drop")


def test_the_expert_says_where_its_goal_is_and_then_acts():
    task = Task(id="goto/1")
    thing = " ".join(BabyAI().open(task).observation.splitlines()[0].split()[-2:])
    for way, action in [("2 steps left", "turn left"), ("2 steps left and 1 step forward", "go forward")]:
        reply = BabyAI().advise(task, [Message(role="user", content=f"a {thing} {way}")])
        assert reply == f"free; {thing} {way}\n{action}"


def test_logged_episodes_are_the_test_split_and_are_never_trained_on(tmp_path):
    first = next(BabyAI().tasks("train", 0))
    write_log(tmp_path / "one", "goto", int(first.id.split("/")[1]))
    for seed in range(120):
        write_log(tmp_path / "two", "pickup", 4_000_000_000 + seed)
    spec = f"babyai:{tmp_path / 'one'},{tmp_path / 'two'}"
    result = tracegym.evaluate(spec, "expert")
    assert (result.tasks, result.rate, result.results[0].task) == (121, 1, first.id)
    assert first.id not in {task.id for task in islice(open_benchmark(spec).tasks("train", 0), 50)}


@pytest.mark.parametrize("fault", [{"seed": None}, {"seed": -1}, {"task": "other"}, {"progression": "all"}])
def test_a_log_that_cannot_be_read_is_named(fault, tmp_path):
    path = write_log(tmp_path, "goto", 1)
    path.write_text(json.dumps(json.loads(path.read_text()) | fault))
    with pytest.raises(InputError, match=path.name):
        BabyAI(str(tmp_path))


def test_a_folder_with_no_log_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no BabyAI-Text episode"):
        BabyAI(str(tmp_path / "missing"))
