import itertools

import pytest

import tracegym
from tests import tiny
from tracegym import Environment, InfraError, Score, TracegymError, TracegymWarning, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.trainers.grpo.advantages import group_examples, rewarded
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import pack

QUICK = {"tasks_per_step": 2, "max_tokens": 60, "max_turns": 3, "precision": "fp32"}


@pytest.fixture(scope="module")
def undecided(tmp_path_factory):
    """A checkpoint that calls the tool, then gives the right answer about half of the time."""
    folder = tmp_path_factory.mktemp("coin")
    tracegym.collect(tiny.Coin, "expert", store=folder / "traces.db", tasks=2)
    options = {"lora_rank": 0, "min_score": 0, "epochs": 150, "learning_rate": 0.02}
    tracegym.train_sft(tiny.saved(folder / "base"), store=folder / "traces.db", out=folder / "sft", **options)
    return folder / "sft"


def sampled_rate(model):
    return tracegym.evaluate(tiny.Coin, model, tasks=16, temperature=1.0, max_tokens=60).rate


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("langchain", {"learning_rate": 3e-3}),
        ("autogen", {"learning_rate": 3e-3, "beta": 0.01, "updates_per_step": 2}),
        ("langchain", {"learning_rate": 3e-3, "overlap": "on"}),
        ("langchain", {"learning_rate": 3e-3, "advantages": "tree"}),
        ("strands", {"learning_rate": 2e-3, "lora_rank": 0, "loss_type": "grpo"}),
        pytest.param(
            "plain",
            {"learning_rate": 2e-3, "lora_rank": 0, "beta": 0.01, "precision": "bf16"},
            marks=pytest.mark.gpu,
        ),
        pytest.param("plain", {"learning_rate": 3e-3, "precision": "bf16"}, marks=tiny.NEEDS_CUDA),
    ],
)
def test_grpo_raises_the_solve_rate_through_a_real_agent(agent, options, undecided, tmp_path):
    store, out = tmp_path / "traces.db", tmp_path / "out"
    checkpoint = tracegym.train_grpo(
        undecided, tiny.Coin, out=out, store=store, agent=agent, steps=8, **QUICK | options
    )
    assert sampled_rate(undecided) < 0.75
    assert sampled_rate(out) > 0.9
    assert [stage.name for stage in checkpoint.recipe] == ["sft", "grpo"]
    rollouts = list(tracegym.Store(store).trajectories())
    assert len(rollouts) == 8 * 2 * 8
    assert {each.task.split for each in rollouts} == {"train"}
    assert all(each.tool_results[0].content == "ok" for each in rollouts if each.solved)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "sliding", "qwen3_5"])
def test_the_trainer_gives_the_samplers_probabilities_at_temperature_0_6(architecture, device):
    settings = GRPOSettings(temperature=0.6, lora_rank=4)
    policy = Policy(tiny.model(architecture, device), settings)
    with policy.model.updating():
        tiny.nudge(policy.network)
    conversations = [[tracegym.Message(role="user", content="Hi" * count)] for count in (1, 1, 2, 9)]
    steps = tiny.ask(policy.model, conversations, temperature=0.6, max_tokens=20)
    group = [(Trajectory(id=str(at), steps=[step]), float(at)) for at, step in enumerate(steps)]
    metrics = backward(policy, policy.pack(group_examples([group], settings, 20)), settings)
    assert metrics["tree_tokens"] > 40
    assert metrics["ratio_error"] < 1e-3


class Flaky(tiny.Coin):
    """One episode in every eight loses its connection."""

    def __init__(self):
        self.opened = itertools.count()

    def open(self, task):
        lost = next(self.opened) % 8 == 0

        def toss() -> str:
            """Toss."""
            if lost:
                raise InfraError("connection lost")
            return "ok"

        return Environment(tools=[toss])


@pytest.mark.heavy
def test_a_rollout_that_loses_its_connection_is_counted_and_is_not_a_zero(undecided, tmp_path):
    store = tmp_path / "traces.db"
    checkpoint = tracegym.train_grpo(undecided, Flaky(), out=tmp_path / "out", store=store, steps=1, **QUICK)
    [metrics] = checkpoint.recipe[-1].history
    rollouts = list(tracegym.Store(store).trajectories())
    assert [each.score for each in rollouts if each.status == "infra_error"] == [None, None]
    assert metrics["infra_errors"] == 2
    assert metrics["solve_rate"] == sum(each.solved for each in rollouts) / 14 > 0


def test_an_unscored_rollout_does_not_move_its_groups_mean():
    step = tiny.ask(tiny.model(), [[tracegym.Message(role="user", content="Hi")]], max_tokens=2)

    def rollout(**fields):
        return Trajectory(id="1", steps=step, **fields)

    scored = [rollout(score=Score(outcome=each, components={"binary": each})) for each in (1, 0)]
    unscored = [rollout(status="infra_error"), rollout(score=Score(outcome=1, absent={"binary": "why"}))]
    group = rewarded([*scored, *unscored], {"binary": 2})
    [tree] = pack(group_examples([group], GRPOSettings(scale_rewards=False), 10), 100)
    assert [(each.advantage, each.weight) for each in tree.examples] == [(1, 1 / 4), (-1, 1 / 4)]


@pytest.mark.heavy
def test_the_weights_that_did_best_on_validation_are_kept(undecided, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def says_no(trajectory, environment):\n    return trajectory.answer == 'no'\n"
    )
    options = QUICK | {"learning_rate": 3e-3}
    tracegym.train_grpo(undecided, tiny.Coin, out=tmp_path / "leaning", steps=2, **options)
    options |= {"steps": 10, "validate_every": 10, "rewards": {f"{tmp_path}/rewards.py:says_no": 1}}
    kept = tracegym.train_grpo(
        tmp_path / "leaning", tiny.Coin, out=tmp_path / "out", validation_tasks=2, **options
    )
    assert kept.recipe[-1].data["validation_rates"] == {"0": 1.0, "10": 0.0}
    assert tracegym.evaluate(tiny.Coin, tmp_path / "out", tasks=2).solved == 2


def test_a_model_that_never_solves_gets_a_warning(tmp_path):
    with pytest.warns(TracegymWarning, match="nothing to learn from"):
        tracegym.train_grpo(
            tiny.saved(tmp_path / "base"), tiny.Coin, out=tmp_path / "out", steps=1, max_tokens=4
        )


def test_a_step_with_no_scored_rollout_fails_with_the_cause(undecided, tmp_path):
    class Down(tiny.Coin):
        def open(self, task):
            raise ConnectionError("the lab is down")

    with pytest.raises(TracegymError, match="the lab is down"):
        tracegym.train_grpo(undecided, Down, out=tmp_path / "out", steps=1, **QUICK)
