"""Rollouts that run beside updates. Episodes wait for events, and never for a time."""

import threading
import time
from dataclasses import replace

import pytest
import torch

import tracegym
from tests import tiny
from tests.engine.vllm.games import QUICK, Even, terse
from tracegym import InputError, Message, Step, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.pipeline.agents import AgentSettings, Setup
from tracegym.trainers.grpo import rollouts
from tracegym.trainers.grpo.advantages import group_examples, without_calls_before
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return terse(tmp_path_factory.mktemp("base"))


def varied(trajectory, environment):
    return sum(trajectory.steps[0].tokens.completion) % 101 / 101


def train(base, benchmark, folder, **options):
    options = QUICK | {"overlap": "on", "rewards": {varied: 1}, "store": folder / "traces.db"} | options
    [stage] = tracegym.train_grpo(base, benchmark, out=folder / "out", **options).recipe
    return stage.history


def test_a_slow_episode_holds_up_no_step_and_its_old_calls_are_not_learnt(base, tmp_path):
    go, first = threading.Event(), threading.Lock()

    def slow(trajectory, environment):
        if first.acquire(blocking=False):
            assert go.wait(60)
        return varied(trajectory, environment)

    def on_step(name, step, metrics):
        if step == 3:
            go.set()

    history = train(base, Even, tmp_path, steps=5, rewards={slow: 1}, on_step=on_step)
    assert [each["too_old"] for each in history[:2]] == [0, 0]
    assert max(each["too_old"] for each in history[3:]) >= 0.5
    assert not any(each["left_out"] for each in history)
    runs = list(tracegym.Store(tmp_path / "traces.db").trajectories())
    assert len(runs) == 5 * 2 * 4
    assert all(run.score for run in runs)


def test_only_calls_that_are_more_than_one_update_old_lose_their_loss():
    def run(*versions):
        said, tokens = Message(role="assistant"), Tokens(prompt=[1], completion=[2], logprobs=[-1.0])
        steps = [Step(messages=[], output=said, tokens=tokens, policy_version=each) for each in versions]
        return Trajectory(id="run", steps=steps)

    recent, share = without_calls_before(4, [[(run(3, 4, 5), 1.0), (run(2), 0.0)]])
    examples = group_examples(recent, GRPOSettings(), 10)
    assert ([each.sampled_in.policy_version for each in examples], share) == ([4, 5], 0.5)
    assert all(each.advantage > 0.5 for each in examples)  # the old rollout is still the baseline


def test_a_token_of_the_last_weights_is_weighed_by_its_importance_ratio():
    settings = GRPOSettings(lora_rank=0, importance_cap=1.1)
    policy, (plain, _) = Policy(tiny.model("qwen3"), settings), tiny.network("qwen3")
    steps = tiny.ask(policy.model, [[Message(role="user", content="Hi")]] * 2, temperature=1.0, max_tokens=12)
    for network in (policy.network, plain):
        tiny.nudge(network, 0.005)
    examples = group_examples(
        [[(Trajectory(id="run", steps=[step]), float(at)) for at, step in enumerate(steps)]], settings, 12
    )
    metrics = backward(policy, policy.pack(examples), settings, stale=True)
    for each in examples:
        now = tiny.one_by_one(plain, each.prompt, each.completion)
        ratio = (now.detach() - torch.tensor(each.old_logprobs)).exp().clamp(max=1.1)
        (-each.weight * each.advantage * ratio * now).sum().backward()
    assert 0 < metrics["capped"] < 1
    assert tiny.relative_error(tiny.gradient(policy.network), tiny.gradient(plain)) < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "begins"),
    [
        ({}, True),
        ({"deterministic": True}, False),
        ({"overlap": False}, False),
        ({"token_budget": 10**9}, False),
    ],
)
def test_left_to_itself_it_begins_once_the_trainer_has_idled_twice(
    options, begins, base, tmp_path, monkeypatch
):
    consider = rollouts.Rollouts.consider

    def having_idled(self, step_seconds):
        self.idle_seconds = 20.0
        consider(self, 30.0)

    monkeypatch.setattr(rollouts.Rollouts, "consider", having_idled)
    history = train(base, Even, tmp_path, **{"steps": 4, "overlap": "auto"} | options)
    assert ["too_old" in each for each in history] == [False, False, begins, begins]
    assert len(list(tracegym.Store(tmp_path / "traces.db").trajectories())) == 4 * 2 * 4


def test_an_interrupted_run_leaves_no_episode_running_and_resumes(base, tmp_path):
    def interrupt(name, step, metrics):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(base, Even, tmp_path, steps=4, on_step=interrupt)
    assert "running" not in {run.status for run in tracegym.Store(tmp_path / "traces.db").trajectories()}
    assert len(train(base, Even, tmp_path, steps=4, resume=True)) == 4


@pytest.mark.heavy
def test_the_time_for_which_training_holds_the_model_is_not_the_episodes():
    model = tiny.model()
    runner = Setup(Even, AgentSettings(timeout=1, max_tokens=1)).runner(model)
    complete = model.complete

    async def after_a_hold(request):
        holding = threading.Event()

        def hold():
            with model.updating():
                holding.set()
                time.sleep(1.5)

        threading.Thread(target=hold).start()
        holding.wait()
        return await complete(request)

    model.complete, job = after_a_hold, [(next(Even().tasks("train", 0)), 0)]
    [charged], [spared] = (
        replace(runner, held_seconds=clock).run_all(job) for clock in (float, model.held_seconds)
    )
    assert ("time limit" in charged.error, len(spared.steps)) == (True, 1)


def test_it_cannot_be_deterministic():
    with pytest.raises(InputError, match="leave out deterministic"):
        GRPOSettings(overlap=True, deterministic=True)
