"""tracegym's side of the large rows."""

import asyncio
import tempfile

import torch

import tracegym
from perf.jobs import Group, LargeJob, Outcome, Rollout, Work
from perf.machine import clock, fix_weights, flops
from perf.published import random_model
from tracegym import Message, Request, Sampling, Step, Trajectory
from tracegym.core.trajectory import Tokens
from tracegym.engine.networks import best_device
from tracegym.engine.sampler.model import HFModel
from tracegym.trainers.grpo import advantages, train
from tracegym.trainers.network.loading import types_for
from tracegym.trainers.policy import Policy
from tracegym.trainers.trees import Example, Tree


def policy_for(job: LargeJob) -> Policy:
    types = types_for(job.settings, device := best_device())
    model = HFModel(*random_model(job.config, device.type, types.kept), "hf:random")
    policy = Policy(model, job.settings, types.compute)
    with model.updating():
        fix_weights(policy.parameters())
    return policy


def update(job: LargeJob) -> list[Outcome]:
    """From scored rollouts to new weights, as GRPO does it."""
    policy, outcomes = policy_for(job), []
    optimiser, on_gpu = policy.optimiser(), policy.network.device.type == "cuda"
    optimiser.param_groups[0]["lr"] = job.settings.peak_rate
    for group in job.groups:
        scored, before = _as_sampled(policy, group), policy.tokens_computed
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = clock()
        metrics = train.update(policy, optimiser, [scored], job.settings, 0)
        seconds, tokens = clock() - started, policy.tokens_computed - before
        products = flops(policy.network, tokens, sum(map(len, group.replies)), training=True)
        work = Work(seconds, tokens, products, _attention_flops(job, group))
        peak = torch.cuda.max_memory_allocated() if on_gpu else 0
        outcomes.append(Outcome(work, loss=metrics["loss"], grad_norm=metrics["grad_norm"], peak=peak))
    return outcomes


def _as_sampled(policy: Policy, group: Group) -> advantages.Group:
    """With the probabilities that the policy gives them now. Other lengths, so that nothing is warmed up."""
    scored = []
    for at, (reply, reward) in enumerate(zip(group.replies, group.rewards, strict=True)):
        kernel, policy.kernel = policy.kernel, "flash" if policy.kernel == "cudnn" else policy.kernel
        with torch.no_grad():
            logprobs = policy.logprobs(Tree([Example(group.prompt, reply)])).tolist()
        policy.kernel, tokens = kernel, Tokens(prompt=group.prompt, completion=reply, logprobs=logprobs)
        step = Step(messages=[], output=Message(role="assistant"), tokens=tokens)
        scored.append((Trajectory(id=str(at), steps=[step]), reward))
    return scored


def _attention_flops(job: LargeJob, group: Group) -> float:
    """For each query, ancestor and number of a head: 4 forward and 8 back."""
    config, depths = job.config, Tree([Example(group.prompt, each) for each in group.replies]).trie.depths
    width = config.num_attention_heads * config.head_dim * config.layer_types.count("full_attention")
    return 12.0 * (sum(depths) + len(depths)) * width


def planned_peak(job: LargeJob) -> int:
    """Without the allowance for CUDA itself, which the allocator does not count."""
    context = max(len(group.prompt) + len(reply) for group in job.groups for reply in group.replies)
    with tempfile.TemporaryDirectory() as folder:
        job.config.save_pretrained(folder)
        grpo = job.settings.model_dump(include={"rollouts", "tasks_per_step", "precision"})
        recipe = {"model": folder, "benchmark": "minictf", "context": context, "sft": None, "grpo": grpo}
        [need] = (each for each in tracegym.plan(recipe).stages if each.stage == "grpo")
    return need.total - need.overhead


def sample(job: LargeJob) -> list[Outcome]:
    model, outcomes = (policy := policy_for(job)).model, []

    async def together(prompts: list[str], length: int) -> list[Step]:
        sampling = Sampling(temperature=1.0, max_tokens=length)
        requests = (
            Request(messages=[Message(role="user", content=text)], sampling=sampling, random_stream=at)
            for at, text in enumerate(prompts)
        )
        return await asyncio.gather(*map(model.complete, requests))

    for prompts, length in job.rounds:
        model.forget()
        before, started = model.tokens_computed, clock()
        steps = asyncio.run(together(list(prompts), length))
        seconds, tokens = clock() - started, model.tokens_computed - before
        replies = [tuple(step.tokens.completion) for step in steps if step.tokens]
        work = Work(seconds, tokens, flops(policy.network, tokens, sum(map(len, replies)), training=False))
        outcomes.append(
            Outcome(work, rollouts=[Rollout(*each, False) for each in zip(prompts, replies, strict=True)])
        )
    model.forget()
    return outcomes
