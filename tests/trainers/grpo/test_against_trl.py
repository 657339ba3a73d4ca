"""TRL's GRPOTrainer is the oracle for advantages, the loss and its gradient."""

import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tracegym import Message, Step, Trajectory
from tracegym.core.settings import GRPOSettings
from tracegym.core.trajectory import Tokens
from tracegym.trainers.grpo.advantages import group_examples
from tracegym.trainers.grpo.loss import backward
from tracegym.trainers.policy import Policy

# The second group's rewards are all equal, so it has no advantage but still counts in the denominators.
REWARDS = [1.0, 0.0, 0.3, 1.0, 0.5, 0.5, 0.5, 0.5, 0.0, 0.0, 1.0, 0.0]
TEMPERATURE, BUDGET = 0.7, 64


def make_rollouts(network):
    """Two turns each, with shared openings. Old log-probabilities are off by enough to be clipped."""
    source, rollouts = random.Random(0), []
    for at in range(len(REWARDS)):
        prompt, steps = [3, 4, 5, 10 + at // 4], []
        for _ in range(2):
            reply = [7, 8, *(source.randrange(20, 23) for _ in range(source.randrange(1, 6))), 60]
            true = tiny.one_by_one(network, prompt, reply, TEMPERATURE).tolist()
            old = [each + source.uniform(-0.5, 0.5) for each in true]
            tokens = Tokens(prompt=prompt, completion=reply, logprobs=old)
            steps.append(Step(messages=[], output=Message(role="assistant"), tokens=tokens))
            prompt = [*prompt, *reply, 30, 31]
        rollouts.append(Trajectory(id=str(at), steps=steps))
    return rollouts


def as_rows(rollouts):
    """TRL's form: one row for each rollout, with the tool's tokens masked."""
    rows = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for rollout in rollouts:
        first, second = (step.tokens for step in rollout.steps)
        rows["prompt_ids"].append(first.prompt)
        rows["completion_ids"].append([*first.completion, 30, 31, *second.completion])
        rows["logprobs"].append([*first.logprobs, 0.0, 0.0, *second.logprobs])
        rows["env_mask"].append([1] * len(first.completion) + [0, 0] + [1] * len(second.completion))
    return rows


def trl_loss(folder, rollouts, settings, device):
    rows = as_rows(rollouts)
    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=len(REWARDS),
        num_generations=4,
        max_completion_length=BUDGET,
        temperature=TEMPERATURE,
        loss_type=settings.loss_type,
        beta=settings.beta,
        epsilon=settings.epsilon,
        epsilon_high=settings.epsilon_high,
        scale_rewards="group" if settings.scale_rewards else "none",
        disable_dropout=True,
        bf16=False,
        activation_checkpointing=False,
        use_cpu=device == "cpu",
        report_to="none",
        model_init_kwargs={"dtype": torch.float32},
    )
    prompts = [{"prompt": str(at // 4)} for at in range(len(REWARDS))]
    trainer = GRPOTrainer(
        model=folder,
        reward_funcs=lambda **_: REWARDS,
        args=config,
        train_dataset=Dataset.from_list(prompts),
        rollout_func=lambda *_: dict(rows),
    )
    tiny.nudge(trainer.model.train())
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(prompts)
    old = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows["logprobs"])), batch_first=True)
    loss = trainer.compute_loss(trainer.model, inputs | {"old_per_token_logps": old.to(device)})
    loss.backward()
    return loss.item(), tiny.gradient(trainer.model)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo"])
def test_the_loss_and_gradient_match_trl_with_clipping_active(loss_type, beta, device, tmp_path):
    folder = tiny.saved(tmp_path, "qwen3")
    settings = GRPOSettings(
        lora_rank=0,
        loss_type=loss_type,
        beta=beta,
        temperature=TEMPERATURE,
        epsilon_high=0.28,
        scale_rewards=loss_type != "dr_grpo",
    )
    policy = Policy(tiny.model("qwen3", device), settings)
    policy.fix_reference()
    policy.budget = replace(policy.budget, most=60)
    tiny.nudge(policy.network)
    sampler, _ = tiny.network("qwen3", device)
    tiny.nudge(sampler)
    rollouts = make_rollouts(sampler)
    pairs = list(zip(rollouts, REWARDS, strict=True))
    trees = policy.pack(group_examples([pairs[:4], pairs[4:8], pairs[8:]], settings, BUDGET))

    metrics = backward(policy, trees, settings)

    loss, gradient = trl_loss(folder, rollouts, settings, device)
    assert len(trees) > 1
    assert metrics["clipped"] > 0.1
    assert metrics.get("kl", 0) > 0.01 if beta else "kl" not in metrics
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert tiny.relative_error(tiny.gradient(policy.network), gradient) < 1e-4
