"""Roles that are trained, and roles that keep their own model."""

import pytest

import tracegym
from tests import tiny
from tests.rollouts.apps import Desk, build, episode
from tests.scripted import ScriptedModel, call, say
from tracegym import InputError, LimitError, Sampling, Step, TracegymWarning


def two_roles(ctx):
    writer, judge = ctx.model("langchain"), ctx.model("langchain", role="judge")
    writer.temperature = judge.temperature = 0.3
    writer.max_tokens = judge.max_tokens = 5
    return judge.invoke(writer.invoke(ctx.task.prompt).content)


def test_only_a_kept_role_keeps_its_own_sampling():
    class Brief(ScriptedModel):
        name = "brief"

        async def complete(self, request):
            return Step.answering(request, say("done"), model=self.name, finish_reason="length")

    run = episode(Desk(), lambda _: say("draft"), two_roles, keep={"judge": Brief(None)}, temperature=0.9)
    assert [(step.agent, step.model, step.sampling) for step in run.steps] == [
        ("main", "scripted", Sampling(temperature=0.9, max_tokens=512)),
        ("judge", "brief", Sampling(temperature=0.3, max_tokens=5)),
    ]
    assert run.solved


@pytest.mark.parametrize("error", [LimitError("too long"), InputError("wrong key"), OSError("lost")])
def test_a_kept_roles_failure_is_not_the_policys(error):
    def fail(_):
        raise error

    run = episode(Desk(), lambda _: say("draft"), two_roles, keep={"judge": ScriptedModel(fail)})
    assert (run.status, run.score) == ("infra_error", None)
    assert "kept for the role judge" in run.error


def test_a_role_that_was_never_asked_for_is_reported():
    with pytest.warns(TracegymWarning, match="role critic.*It asked for: judge, main"):
        episode(Desk(), lambda _: say("done"), two_roles, keep={"critic": ScriptedModel(None)})


@pytest.mark.parametrize(("count", "status"), [(6, "done"), (7, "truncated")])
def test_concurrent_calls_of_all_roles_share_the_turn_limit(count, status):
    model = ScriptedModel(lambda _: say("done"))

    def run(ctx):
        ctx.model("langchain", role="other").batch(["Go."] * 3)
        return ctx.model("langchain").batch(["Go."] * (count - 3))[0]

    assert episode(Desk(), model, run, max_turns=6).status == status
    assert len({request.random_stream for request in model.requests}) == len(model.requests) <= 6


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The model called")
def test_grpo_trains_the_main_role_alone_and_no_tool_fires(tmp_path):
    tracegym.collect(tiny.Coin, "expert", store=tmp_path / "traces.db", tasks=2)
    sft, options = tmp_path / "sft", {"lora_rank": 0, "min_score": 0, "epochs": 150, "learning_rate": 0.02}
    tracegym.train_sft(tiny.saved(tmp_path / "base"), store=tmp_path / "traces.db", out=sft, **options)
    desk = Desk()
    eager = ScriptedModel(lambda request: say("ok") if request.messages[2:] else call("refund", order=1))

    def run(ctx):
        build("langchain", ctx.model("langchain", role="clerk"), [desk.refund]).invoke({"messages": "Go."})
        notes = ctx.model("langchain", role="notes")
        notes.max_tokens = 2
        notes.invoke("Toss.")
        return build("langchain", ctx.model("langchain"), ctx.tools("langchain"), prompt=ctx.system_prompt)

    shared = {"agent": run, "keep": {"clerk": eager, "notes": sft}, "max_tokens": 60, "max_turns": 6}
    store, out = tmp_path / "rollouts.db", tmp_path / "out"
    grpo = {"steps": 2, "tasks_per_step": 2, "learning_rate": 3e-3, "precision": "fp32"}
    checkpoint = tracegym.train_grpo(sft, tiny.Coin, out=out, store=store, **grpo, **shared)
    history = checkpoint.recipe[-1].history
    assert all(each["grad_norm"] > 0 and each["ratio_error"] < 1e-3 for each in history)
    assert (desk.fired, len(eager.requests)) == ({}, 2 * 2 * 8 * 2)
    steps = [step for rollout in tracegym.Store(store).trajectories() for step in rollout.steps]
    assert {(step.agent, bool(step.tokens)) for step in steps} == {
        ("main", True),
        ("clerk", False),
        ("notes", False),
    }
    assert checkpoint.recipe[-1].data["keep"] == ["clerk=scripted", f"notes={sft}"]

    with pytest.raises(InputError, match="nothing to train"):
        tracegym.train_grpo(sft, tiny.Coin, out=tmp_path / "idle", agent=lambda _: "yes", **grpo)
