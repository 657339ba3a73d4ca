import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import tracegym
from tests import tiny
from tests.games import Corridor
from tests.recorders.formats.records import exported_text
from tests.scripted import ScriptedModel, call, say
from tracegym import (
    Environment,
    InputError,
    Message,
    Request,
    Step,
    TracegymError,
    TracegymWarning,
    Trajectory,
)
from tracegym.app.cli import main
from tracegym.app.transcript import passages
from tracegym.core.settings import SFTSettings
from tracegym.core.trajectory import Reply
from tracegym.trainers.cross_entropy import pack_batch
from tracegym.trainers.dagger import _through_mistakes
from tracegym.trainers.examples import tokenise
from tracegym.trainers.policy import Policy

QUICK = {"lora_rank": 0, "learning_rate": 0.01, "tasks_per_step": 4, "max_tokens": 8, "max_turns": 4}
QUICK |= {"precision": "fp32", "batch_size": 2}
#: Each of the scripted teacher's replies then costs $3, and one of the most tokens would cost $8.
PRICES = {"input_price": 0, "output_price": 1e6}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("base"))


def weights(folder):
    return torch.cat([each.flatten() for each in load_file(folder / "model.safetensors").values()])


@pytest.mark.heavy
@pytest.mark.parametrize("agent", ["plain", "langchain", "autogen", "strands"])
def test_a_student_that_solves_nothing_learns_from_corrections_alone(agent, base, tmp_path):
    store, out = tmp_path / "traces.db", tmp_path / "out"
    checkpoint = tracegym.train_dagger(base, Corridor, out=out, store=store, agent=agent, steps=25, **QUICK)
    [stage] = checkpoint.recipe
    assert (stage.name, stage.data["teacher"]) == ("dagger", "expert")
    assert stage.history[0]["solve_rate"] == stage.history[0]["agreement"] == 0
    assert tracegym.evaluate(Corridor, out, max_tokens=8).rate == 1
    steps = [step for run in tracegym.Store(store).trajectories() for step in run.steps]
    assert {(step.second.model, step.second.output.content) for step in steps} == {("expert", "right")}
    assert len({step.output.content for step in steps}) > 5


def test_the_teacher_gets_the_students_requests_and_its_calls_are_never_run(base, tmp_path):
    ran, teacher = [], ScriptedModel(lambda _: call("toss"))

    class Watched(tiny.Coin):
        def open(self, task):
            def toss() -> str:
                """Toss."""
                return ran.append(task)

            return Environment(tools=[toss])

    store = tmp_path / "traces.jsonl"
    tracegym.train_dagger(base, Watched, teacher=teacher, out=tmp_path / "out", store=store, steps=1, **QUICK)
    steps = [step for run in tracegym.open_traces(store).trajectories() for step in run.steps]
    assert [(each.messages, each.tools) for each in teacher.requests] == [
        (s.messages, s.tools) for s in steps
    ]
    assert [step.second.output.tool_calls[0].name for step in steps] == ["toss"] * 4
    assert ran == []


def corrected_run(*pairs):
    messages, steps = [Message(role="user", content="Leave the hall by its far door.")], []
    for own, taught in pairs:
        second = taught and Reply(output=say(taught))
        steps.append(Step.answering(Request(messages=messages), say(own), second=second))
        messages = [*messages, say(own), Message(role="user", content="You are still in the hall.")]
    return Trajectory(id="run", steps=steps, status="truncated", tags={"stage": "dagger"})


def test_only_the_teachers_replies_carry_loss_each_as_a_leaf_on_the_students_path():
    policy = Policy(tiny.model(), SFTSettings(lora_rank=0))
    run = corrected_run(("up", "left"), ("down", None), ("up", "right"))
    [examples] = tokenise([run], policy.model.chat, 1000).groups
    [tree] = pack_batch(policy, [examples])
    decode = policy.model.tokenizer.decode
    assert decode(tree.targets, skip_special_tokens=True) in ("leftright", "rightleft")
    assert all(word in decode(examples[-1].prompt) for word in ("up", "down"))
    assert len(tree.trie) == len(examples[-1].inputs) + len(examples[0].completion) - 1
    alone = torch.cat(
        [tiny.one_by_one(tiny.network()[0], each.prompt, each.completion) for each in tree.examples]
    )
    assert torch.allclose(policy.logprobs(tree), alone, atol=1e-4)


def test_sft_learns_the_stored_corrections_of_failed_runs(base, tmp_path):
    with tracegym.Store(tmp_path / "traces.db") as store:
        store.add(corrected_run(("up", "left"), ("down", None)))
    assert tracegym.data_report(base, store=tmp_path / "traces.db").kept.steps == 1


@pytest.mark.parametrize("format", ["openai", "sharegpt", "trl", "trl-steps"])
def test_an_export_for_another_trainer_has_the_corrections_as_its_targets(format, tmp_path):
    with tracegym.Store(tmp_path / "traces.db") as store:
        store.add(corrected_run(("onward", "backward")))
    tracegym.export_traces(store=tmp_path / "traces.db", out=tmp_path / "out.jsonl", format=format)
    written = (tmp_path / "out.jsonl").read_text()
    assert ("backward" in written, "onward" in written) == (True, False)


def test_trl_gets_no_conversation_with_a_mistake_of_the_student_since_it_would_learn_that():
    done, written = exported_text("trl", corrected_run(("onward", "backward"), ("down", "left")))
    assert (done.records, "backward" in written, "onward" in written) == (1, True, False)


def test_a_transcript_shows_where_the_teacher_differed_and_what_was_paid():
    run = corrected_run(("up", "left"), ("down", "down")).model_copy(update={"step_rewards": [0, 0.5]})
    replies = [[each[:2] for each in passage] for passage in passages(run)[1::2]]
    assert replies == [[("assistant", "up"), ("teacher", "left")], [("assistant", "down"), ("reward", "0.5")]]


def test_only_the_teacher_gets_its_prompt(base, tmp_path):
    teacher, store = ScriptedModel(lambda _: say("right")), tmp_path / "traces.db"
    options = {"teacher": teacher, "teacher_prompt": "Go right.", "store": store, "steps": 1}
    tracegym.train_dagger(base, Corridor, out=tmp_path / "out", **QUICK | options)
    assert {each.messages[0].content for each in teacher.requests} == {"Go right."}
    assert {each.messages[1].role for each in teacher.requests} == {"user"}
    assert {run.steps[0].messages[0].content for run in tracegym.Store(store).trajectories()} == {"Walk."}


def test_the_cap_stops_the_teacher_and_a_higher_one_goes_on(base, tmp_path):
    teacher, out = ScriptedModel(lambda _: say("right")), tmp_path / "out"

    def train(**options):
        return tracegym.train_dagger(
            base, Corridor, teacher=teacher, out=out, **QUICK | PRICES | options
        ).recipe

    with pytest.warns(TracegymWarning, match="cap was reached in round 2 of 4"):
        [capped] = train(steps=4, max_cost=25)
    assert 3 * len(teacher.requests) == capped.data["cost"] == 18
    assert train(steps=4, max_cost=25) == [capped]
    with pytest.raises(InputError, match="would be replaced"):
        train(steps=5, max_cost=100)
    assert len(teacher.requests) == 6
    [whole] = train(steps=4, max_cost=100)
    assert (whole.history[:2], len(whole.history)) == (capped.history, 4)
    assert 3 * len(teacher.requests) == whole.data["cost"] < 60
    assert whole.data["warnings"] == []
    assert not [*out.glob(".*")]
    with pytest.raises(InputError, match="would be replaced"):
        train(steps=4, max_cost=200)


@pytest.mark.heavy
def test_an_interrupted_run_ends_with_the_same_weights(base, tmp_path):
    options = QUICK | PRICES | {"steps": 4, "deterministic": True}
    whole = tracegym.train_dagger(base, Corridor, out=tmp_path / "whole", **options)

    def interrupt(trainer, step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tracegym.train_dagger(base, Corridor, out=tmp_path / "cut", on_step=interrupt, **options)
    steps = []
    again = tracegym.train_dagger(
        base, Corridor, out=tmp_path / "cut", on_step=lambda _, step, __: steps.append(step), **options
    )
    assert steps == [3, 4]
    assert torch.equal(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert again.recipe[0].data["cost"] > whole.recipe[0].data["cost"]  # the lost round was paid for too


@pytest.mark.parametrize(("most", "learnt"), [(None, "abcd"), (1, "ab"), (2, "abcd"), (9, "abcd")])
def test_an_episode_is_learnt_through_its_last_mistake_or_the_nth(most, learnt):
    marked = [*zip("abcde", (True, False, True, False, True), strict=True)]
    assert _through_mistakes(marked, most) == [*learnt]
    assert _through_mistakes(marked[:1], most) == []


def test_a_token_budget_ends_training_and_its_progress_bar(base, tmp_path, capsys):
    [stage] = tracegym.train_dagger(base, Corridor, out=tmp_path, steps=50, token_budget=2000, **QUICK).recipe
    *earlier, last = (each["token_passes"] for each in stage.history)
    assert sum(earlier) < 2000 <= sum(earlier) + last
    assert f"DAgger: {len(stage.history)}/{len(stage.history)}, took" in capsys.readouterr().err
    assert "unfinished" not in stage.data


def test_a_teacher_that_fails_is_named_and_nothing_is_written(base, tmp_path):
    teacher = ScriptedModel(lambda _: 1 / 0)
    with pytest.raises(TracegymError, match="The model scripted failed: ZeroDivisionError"):
        tracegym.train_dagger(base, Corridor, teacher=teacher, out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("benchmark", "options", "cause"),
    [
        (tiny.Coin, {}, "cannot go on from another model's steps"),
        (Corridor, {"max_cost": 1}, "needs the price of expert"),
        (Corridor, {"input_price": 1}, "Give both"),
        (Corridor, {"rollouts": 4}, "no option rollouts"),
    ],
)
def test_what_cannot_work_is_refused(benchmark, options, cause, base, tmp_path):
    with pytest.raises(InputError, match=cause):
        tracegym.train_dagger(base, benchmark, out=tmp_path, **options)


def test_the_command_takes_a_hosted_teacher(base, serve, tmp_path):
    server = serve(lambda _: say("right"))
    flags = (
        f"--model {base} --teacher litellm:openai/gpt-4o --benchmark tests.games:Corridor --agent langchain"
    )
    flags += f" --out {tmp_path} --steps 2 --tasks-per-step 2 --max-tokens 8 --max-cost 5 --json"
    result = CliRunner().invoke(main, ["train", "dagger", *flags.split()])
    [stage] = json.loads(result.stdout)["recipe"]
    assert len(server.bodies) >= 4
    assert 0 < stage["data"]["cost"] < 0.01


@pytest.mark.heavy
def test_a_recipe_corrects_between_sft_and_grpo(base, tmp_path):
    recipe = {"model": base, "benchmark": "tests.games:Corridor", "max_tokens": 8, "sft": {"epochs": 1}}
    recipe |= {"dagger": QUICK | {"steps": 25}, "grpo": {"steps": 1, "rollouts": 2, "validation_tasks": 0}}
    recipe |= {"eval": {"tasks": 4}, "collect": {"tasks": 4}}
    report = tracegym.run(recipe, tmp_path)
    assert [(each.name, each.rate) for each in report.stages] == [
        ("base", 0),
        ("sft", 0),
        ("dagger", 1),
        ("grpo", 1),
    ]
    assert "After corrections" in (tmp_path / "report.html").read_text()
    assert tracegym.run(recipe, tmp_path).stages == report.stages
