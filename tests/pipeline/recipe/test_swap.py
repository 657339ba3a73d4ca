"""`tracegym run` on `steps:`, with a tiny network that learns which of a few words an alert has."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests import tiny
from tests.scripted import ScriptedModel, say
from tests.stores import store_of
from tracegym import Checkpoint, InputError, Message, Request, Step, Task, Trajectory
from tracegym.app.cli import main
from tracegym.core.hashing import weights_hash
from tracegym.core.trajectory import Usage
from tracegym.pipeline import evaluate
from tracegym.trainers.export.card import write_card

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")]
SPLITS = ("train", "train", "validation", "test")
ANSWERS = {"x": "ok", "y": "no", "z": "hm"}
SFT = {"lora_rank": 0, "epochs": 15, "batch_size": 8, "learning_rate": 0.01, "precision": "fp32"}


def alert(number, word, answer=None, split=None, **step):
    task = Task(id=f"a{number}", prompt=f"{number:03} {word * 3}", split=split or SPLITS[number % 4])
    usual = {"model": "big", "seconds": 2.0, "usage": Usage(prompt_tokens=100, completion_tokens=10)}
    asked = [Message(role="user", content=task.prompt)]
    steps = [Step(messages=asked, output=say(answer or ANSWERS[word]), **usual | step)]
    return Trajectory(id=f"run-{number}", task=task, status="done", steps=steps, started_at=1e9 + number)


def recipe(**more):
    calibrate = {"agreement": 0.8, "input_price": 1, "output_price": 10}
    usual = {"model": "base", "benchmark": "steps:traces.db", "max_tokens": 8}
    return usual | {"sft": SFT, "calibrate": calibrate} | more


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    tiny.saved(folder / "base")
    store_of(folder / "traces.db", [alert(number, "xy"[number // 4 % 2]) for number in range(80)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, tracegym.run(recipe(), "run")


@pytest.fixture
def report(first, tmp_path, monkeypatch):
    shutil.copytree(first[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return first[1]


def test_it_trains_calibrates_and_says_what_a_swap_would_change(report, tmp_path):
    swap, checkpoint = report.swap, Checkpoint.read("run/checkpoint")
    assert [stage.name for stage in checkpoint.recipe] == ["sft"]
    assert (swap.checkpoint, swap.new_runs, swap.recorded_model) == ("first", 40, "big")
    assert checkpoint.calibration == swap.calibration
    assert (swap.calibration.calls, swap.calibration.kept, swap.calibration.agreed) == (20, 20, 20)
    assert (swap.agreement.rate, swap.local.tasks) == (1, 20)
    assert swap.local.solved + sum(swap.fallbacks.values()) == 20
    paid = 1 - swap.local.rate * 0.97
    assert (swap.dollars.before, swap.dollars.after) == pytest.approx((2e-4, 2e-4 * paid))
    assert swap.seconds.before == 2
    assert swap.seconds.after > 2 * (1 - swap.local.rate)
    assert json.loads((tmp_path / "run/report.json").read_text())["swap"]["checkpoint"] == "first"


def test_the_report_eval_and_compare_speak_of_agreement(report, tmp_path):
    page = (tmp_path / "run/report.html").read_text()
    assert "agrees with big on 100% of those" in page and "input_price: 1" in page
    write_card(Checkpoint.read("run/checkpoint"), tmp_path, "")
    card = (tmp_path / "README.md").read_text()
    assert "It agreed with the recorded model in 20 of 20 calls" in card
    words = "eval --model run/checkpoint --benchmark steps:traces.db --max-tokens 8 --out a.json"
    for each in words, "compare a.json a.json --margin 0.2":
        said = " ".join(CliRunner().invoke(main, each.split()).stdout.split())
        assert "answer ok 10/10" in said and "agreement" in said and "solv" not in said
    assert "every call of a run 20/20 (100.0%) 20/20 (100.0%)" in said


def test_the_checkpoint_answers_what_it_knows_and_passes_on_the_rest(report):
    big = ScriptedModel(lambda request: say("from the big model"))
    model = tracegym.load("run/checkpoint", framework="plain", fallback=big, audit=0)

    def answer(text):
        step = asyncio.run(model.complete(Request(messages=[Message(role="user", content=text)])))
        return step.output.content

    assert {answer(f"{number:03} xxx") for number in range(4)} - {"from the big model"} == {"ok"}
    assert answer("something else entirely, at length") == "from the big model"


def test_a_second_run_learns_what_fell_back_and_not_the_small_models_own_replies(report, tmp_path):
    before = weights_hash(tmp_path / "run/checkpoint")
    fell_back = [alert(number, "z", route="unsure") for number in range(100, 164)]
    own = [alert(number, "z", "ok", route="kept", model="small") for number in range(200, 300)]
    store_of("traces.db", fell_back + own)
    swap = tracegym.run(recipe(), "run").swap
    assert (swap.checkpoint, swap.new_runs) == ("replaced", 32)
    assert (swap.validation.before, swap.validation.after) == (pytest.approx(20 / 36), 1)
    stages = Checkpoint.read("run/checkpoint").recipe
    assert [stage.data["trajectories"] for stage in stages] == [40, 32 + 32]
    assert [len(stage.history) for stage in stages] == [75, 150]  # batches of 8 would give the second 120
    assert stages[1].settings["learning_rate"] == pytest.approx(0.01 * (7 / 8) ** 0.5)
    assert weights_hash(tmp_path / "run/previous") == before
    assert not (tmp_path / "run/candidate").exists()


def test_a_round_that_is_stopped_after_its_training_ends_as_that_round(report, tmp_path, monkeypatch):
    before, rename = weights_hash(tmp_path / "run/checkpoint"), Path.rename
    store_of("traces.db", [alert(number, "z", route="unsure") for number in range(100, 164)])

    def stop(*_):
        raise KeyboardInterrupt

    places = {
        "pathlib.Path.rename": lambda path, to: stop() if path.name == "candidate" else rename(path, to),
        "tracegym.pipeline.recipe.swap.forecast": stop,
    }
    for at, place in enumerate(places.items()):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*place)
            tracegym.run(recipe(), "run")
        store_of("traces.db", [alert(number + 4 * at, "x") for number in range(200, 204)])
    swap = tracegym.run(recipe(), "run").swap
    assert (swap.checkpoint, swap.new_runs, swap.validation.after) == ("replaced", 32, 1)
    assert swap.local.tasks == 20 + 16 + 2
    assert weights_hash(tmp_path / "run/previous") == before
    assert len(json.loads((tmp_path / "run/learnt.json").read_text())["runs"]) == 40 + 32


def test_calibrate_keeps_the_template_settings_and_counts_no_learnt_task(report, monkeypatch):
    checkpoint, asked, check = Checkpoint.read("run/checkpoint"), [], evaluate.check
    checkpoint.evaluation["settings"]["chat_template_kwargs"] = {"enable_thinking": False}
    checkpoint.write(Path("run/checkpoint"))
    monkeypatch.setattr(evaluate, "check", lambda *given: asked.append(given[2]) or check(*given))
    store_of("learnt.db", [alert(n, "xy"[n // 4 % 2], split="validation") for n in range(0, 80, 4)])
    found = tracegym.calibrate("run/checkpoint", "steps:learnt.db", agreement=0.5)
    assert (found.calls, found.threshold) == (0, None)
    assert asked[0].chat_template_kwargs == {"enable_thinking": False}


def test_a_worse_checkpoint_is_rejected_and_its_runs_are_tried_again_only_with_other_settings(
    report, tmp_path
):
    before = weights_hash(tmp_path / "run/checkpoint")
    store_of("traces.db", [alert(number, "z", split="train") for number in range(100, 108)])
    reckless = recipe(sft=SFT | {"epochs": 2, "learning_rate": 1})
    swap = tracegym.run(reckless, "run").swap
    assert swap.checkpoint == "rejected"
    assert swap.validation.after < swap.validation.before == 1
    assert tracegym.run(reckless, "run").swap.checkpoint == "nothing_new"
    assert weights_hash(tmp_path / "run/checkpoint") == before
    assert Checkpoint.read("run/checkpoint").calibration.threshold
    assert tracegym.run(recipe(sft=SFT | {"epochs": 1}), "run").swap.new_runs == 8


def test_with_too_little_data_for_the_promise_everything_falls_back(report):
    again = tracegym.run(recipe(calibrate={}, eval={"redact": True}), "run")
    assert (again.swap.checkpoint, again.swap.local.solved, again.swap.dollars) == ("nothing_new", 0, None)
    assert again.swap.seconds.after == 2
    assert "at least 149 independent validation runs, and these are worth 20" in again.warnings[0]
    assert Checkpoint.read("run/checkpoint").calibration.threshold is None


def test_a_sure_reply_where_the_recording_has_free_text_counts_against_the_threshold(report):
    prose = "Alert {} is of a kind that I would rather describe to you in some detail."
    store_of("traces.db", [alert(n, "xy"[n % 2], prose.format(n), "validation") for n in range(100, 120)])
    words = ["calibrate", "run/checkpoint", "--benchmark", "steps:traces.db", "--agreement", "0.8"]
    done = CliRunner().invoke(main, words)
    assert "Every call will fall back" in done.output
    assert Checkpoint.read("run/checkpoint").calibration.calls == 40


def test_a_threshold_is_set_on_labelled_tasks_too(report, tmp_path):
    tasks = [{"id": f"t{n}", "prompt": f"{n}", "answer": "ok", "split": "validation"} for n in range(30)]
    (tmp_path / "tasks.json").write_text(json.dumps({"tasks": tasks}))
    assert tracegym.calibrate("run/checkpoint", "tasks:tasks.json", agreement=0.5).calls == 30
    with pytest.raises(InputError, match="Leave out context"):
        tracegym.calibrate("run/checkpoint", "tasks:tasks.json", context=50)
    with pytest.raises(InputError, match="not a checkpoint"):
        tracegym.calibrate("base", "tasks:tasks.json")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"sft": {"hold_out": False}}, "sft.hold_out: The threshold"),
        ({"eval": {"temperature": 1}}, "eval.temperature"),
        ({"collect": {"tasks": 3}}, "collect: A recipe on steps:"),
        (
            {"calibrate": {"input_price": 1}},
            r"^calibrate: Give both input_price and output_price, .* tokens\.$",
        ),
        ({"benchmark": "minictf"}, "calibrate: A recipe calibrates on"),
    ],
)
def test_a_key_that_would_spoil_the_promise_is_refused(more, said, tmp_path):
    with pytest.raises(InputError, match=said):
        tracegym.run(recipe(**more), tmp_path / "run")
