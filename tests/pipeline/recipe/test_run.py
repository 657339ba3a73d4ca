"""`tracegym run`, on a tiny model and a benchmark of one coin."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import tracegym
from tests import tiny
from tracegym import InputError
from tracegym.app.cli import main
from tracegym.core.trajectory import CORRECTED
from tracegym.pipeline.recipe.folder import open_folder
from tracegym.pipeline.recipe.settings import read_recipe
from tracegym.recorders.sqlite import trainings

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")]
ROOT = Path(__file__).parents[3]

BENCHMARK = '''
import os, signal
import tracegym
from tests.tiny import Coin

def die_at(moment, seen={}):
    """KILL_AT is a moment and which time it comes."""
    seen[moment] = seen.get(moment, 0) + 1
    if os.environ.get("KILL_AT") == f"{moment} {seen[moment]}":
        os.kill(os.getpid(), signal.SIGKILL)

class Tiers(Coin):
    def tasks(self, split, seed):
        first = {"train": 0, "validation": 100, "test": 200}[split]
        for n in range(first, first + 16):
            yield tracegym.Task(id=str(n), prompt="Toss.", difficulty=1 + n // 2 % 2, family="ab"[n // 4 % 2])

    def fingerprint(self, task):
        return task.id

    def open(self, task):
        die_at(task.split)
        return super().open(task)

class Reviewer:
    name = "reviewer"

    async def complete(self, request):
        die_at("review")
        reply = f"```\\nGo {request.random_stream % 1000}.\\n```"
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content=reply))
'''
RECIPE = """\
model: base
benchmark: coin.py:Tiers
max_tokens: 60
max_turns: 3
deterministic: yes
collect: {tasks: 4}
sft: {lora_rank: 0, min_score: 0, epochs: 120, learning_rate: 0.02, precision: fp32}
grpo:
  steps: 5
  tasks_per_step: 2
  rollouts: 4
  learning_rate: 3e-3
  rewards: composite
  mastery: 0.2
  validation_tasks: 1
  validate_every: 2
  precision: fp32
eval: {tasks: 3}
"""
#: Dies in the nth update or as a checkpoint's last file is put in place, and saves after every update.
PROGRAM = """
import pathlib, sys
import tracegym
from tracegym.core.system.references import load_reference
from tracegym.trainers import journal
die_at = load_reference(sys.argv[1].replace("recipe.yaml", "coin.py:die_at"))
journal._WORK_PER_SAVE = 0
report, replace = journal.Journal.report, pathlib.Path.replace
journal.Journal.report = lambda self, name, *rest: (report(self, name, *rest), die_at(name))
pathlib.Path.replace = lambda self, to: (die_at(pathlib.Path(to).name), replace(self, to))[1]
tracegym.run(*sys.argv[1:])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    tiny.saved(folder / "base")
    (folder / "coin.py").write_text(BENCHMARK)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


def sitting(home, out, kill_at=""):
    command = [sys.executable, "-c", PROGRAM, home / "recipe.yaml", out]
    environment = os.environ | {"KILL_AT": kill_at, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def left_alone(home):
    sitting(home, home / "alone")
    return home / "alone"


def variant(home, name, text):
    (home / f"{name}.yaml").write_text(text)
    return home / f"{name}.yaml"


def test_a_run_writes_its_checkpoint_store_and_report(left_alone):
    report = json.loads((left_alone / "report.json").read_text())
    assert [(each["name"], each["tasks"]) for each in report["stages"]] == [
        ("base", 3),
        ("sft", 3),
        ("grpo", 3),
    ]
    assert all({"solved", "rate", "ci95", "seconds"} <= each.keys() for each in report["stages"])
    assert report["seconds"] == pytest.approx(sum(each["seconds"] for each in report["stages"]))
    checkpoint = tracegym.Checkpoint.read(left_alone / "checkpoint")
    assert checkpoint.evaluation["solved"] == report["stages"][-1]["solved"]
    stored = tracegym.Store(left_alone / "traces.db").metrics()
    assert {name: list(steps.values()) for name, steps in stored.items()} == {
        stage.name: stage.history for stage in checkpoint.recipe
    }
    assert {"reward/binary", "reward/temporal_decay", "entropy", "top_tier"} <= stored["grpo"][1].keys()
    assert not list(left_alone.glob("*/.unfinished*"))


#: Each kill, and the step that the next sitting must go on from.
IN_TRAINING = [("sft 50", 49), ("grpo 2", 1)]
# In turn: the first evaluation, collecting, SFT, saving it, GRPO twice, and the last evaluation.
EVERYWHERE = [
    *[("test 2", 0), ("train 3", 0), ("sft 50", 49), ("config.json 1", 120)],
    *[("grpo 2", 1), ("train 13", 2), ("test 2", 0)],
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "kills", [IN_TRAINING, pytest.param(EVERYWHERE, marks=pytest.mark.slow)], ids=["training", "all"]
)
def test_a_run_killed_in_each_stage_ends_with_the_weights_of_one_left_alone(
    kills, home, left_alone, tmp_path
):
    printed = [sitting(home, tmp_path, moment) for moment in [*(moment for moment, _ in kills), ""]]
    for (_, step), after in zip(kills, printed[1:], strict=True):
        assert re.findall(r"Resuming after step (\d+)", after) == [str(step)] * bool(step)
    for stage in "sft", "checkpoint":
        ours, theirs = (load_file(each / stage / "model.safetensors") for each in (tmp_path, left_alone))
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert not all(map(torch.equal, ours.values(), load_file(tmp_path / "sft/model.safetensors").values()))

    def course(folder):
        grpo = tracegym.Checkpoint.read(folder / "checkpoint").recipe[1]
        steps = [{k: v for k, v in each.items() if "seconds" not in k} for each in grpo.history]
        return steps, grpo.data

    assert course(tmp_path) == course(left_alone)
    assert {each["top_tier"] for each in course(tmp_path)[0]} == {1, 2}
    assert list(tracegym.Store(tmp_path / "traces.db").metrics()["sft"]) == list(range(1, 121))


def test_a_finished_run_does_nothing_again_and_a_changed_one_is_refused(home, left_alone):
    before = len(tracegym.Store(left_alone / "traces.db"))
    done = CliRunner().invoke(main, ["run", str(home / "recipe.yaml"), "--out", str(left_alone)])
    assert (done.exit_code, "Against sft, grpo gained" in done.stdout) == (0, True)
    assert len(tracegym.Store(left_alone / "traces.db")) == before
    with pytest.raises(InputError, match=r"begun with grpo\.steps = 5, and it is now 6"):
        tracegym.run(variant(home, "longer", RECIPE.replace("steps: 5", "steps: 6")), left_alone)
    with pytest.raises(InputError, match="seed = 0, and it is now 1"):
        tracegym.run(home / "recipe.yaml", left_alone, seed=1)
    with (
        open_folder(left_alone, read_recipe(home / "recipe.yaml")[0]),
        pytest.raises(InputError, match="Another process"),
    ):
        tracegym.run(home / "recipe.yaml", left_alone)


def test_a_folder_that_holds_other_work_is_refused(home, tmp_path):
    (tmp_path / "traces.db").write_text("mine")
    with pytest.raises(InputError, match="would be replaced"):
        tracegym.run(home / "recipe.yaml", tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["traces.db"]


def test_what_one_section_redacts_is_in_no_stages_episodes(home, tmp_path):
    text = RECIPE.partition("collect:")[0] + (
        "collect: {tasks: 4, redact_pattern: Toss}\nsft: {epochs: 1, min_score: 0}\neval: {tasks: 1}\n"
        "dagger: {steps: 1, tasks_per_step: 1, teacher: 'coin.py:Reviewer', teacher_prompt: Toss it.}\n"
        "grpo: {steps: 1, tasks_per_step: 1, rollouts: 2}\n"
        "evolve: {reviewer: 'coin.py:Reviewer', episodes: 2, tasks: 1, validation_tasks: 1}\n"
    )
    tracegym.run(variant(home, "redacting", text), tmp_path / "out")
    with tracegym.Store(tmp_path / "out/traces.db") as store:
        runs = [*store.trajectories()]
        assert [each.trainer for each in trainings.read(store)] == ["sft", "dagger", "grpo"]
    assert {run.tags.get("stage") for run in runs} == {None, "eval", CORRECTED, "rollout"}
    assert not [each for each in (tmp_path / "out").glob("traces.db*") if b"Toss" in each.read_bytes()]
    with pytest.raises(InputError, match="was begun with redact = False"):
        later = text.replace("eval: {", "eval: {redact: true, ")
        tracegym.run(variant(home, "redacting-later", later), tmp_path / "out")


def test_own_traces_evolution_and_both_logs(home, left_alone, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    text = RECIPE.partition("collect:")[0] + (
        "log: tensorboard, wandb\nsft: {store: alone/traces.db, epochs: 1}\ngrpo: off\neval: {tasks: 1}\n"
        "evolve: {reviewer: 'coin.py:Reviewer', episodes: 4, tasks: 1, validation_tasks: 1}\n"
    )
    report = tracegym.run(variant(home, "own", text), tmp_path / "out")
    assert [each.name for each in report.stages] == ["base", "sft", "evolve"]
    sft, evolved = tracegym.Checkpoint.read(tmp_path / "out/checkpoint").recipe
    assert evolved.data["proposals"] == 2
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    losses = [each["loss"] for each in sft.history]
    assert [each.value for each in events.Scalars("sft/loss")] == pytest.approx(losses)
    [offline] = (tmp_path / "out").glob("wandb/offline-run-*/*.wandb")
    assert offline.read_bytes().count(b"sft/loss") >= len(losses)
