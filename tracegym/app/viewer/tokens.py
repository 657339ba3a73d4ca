"""What the trainer saw of one step: its tokens, and which of them carry loss."""

from collections.abc import Sequence
from typing import Any

from tracegym.app.viewer.groups import Placed, find_group
from tracegym.app.viewer.selection import SFT
from tracegym.app.viewer.source import Source, relative_path
from tracegym.app.viewer.tokenizers import Tokenizer, Tokenizers
from tracegym.app.viewer.trajectories import head_of, is_grpo_rollout
from tracegym.core.errors import InputError
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.examples import example_of


def token_view(source: Source, tokenizers: Tokenizers, key: str, number: int | None) -> dict[str, Any]:
    """A rollout as GRPO had it, and any other run as SFT has it. Steps count from 1."""
    run = source.trajectory(key)
    page = head_of(run) | {"steps": len(run.steps), "step": (number := 1 if number is None else number)}
    if not run.steps:
        return page | {"needs": "This trajectory has no model call, so there is nothing to train on."}
    if not 1 <= number <= len(run.steps):
        raise InputError(f"There is no step {number}. This trajectory has steps 1 to {len(run.steps)}.")
    step, tokenizer = run.steps[number - 1], None
    placed = find_group(source, run.id) if is_grpo_rollout(run) else None
    sampled = step.tokens is not None
    rollout = (placed is not None and not placed.group.pieced) or (is_grpo_rollout(run) and sampled)
    sft = SFT.of(source)
    settings = placed.run.training.settings if placed and rollout else sft.settings.model_dump()
    try:
        tokenizer = tokenizers.for_step(
            step, settings.get("chat_template_kwargs"), sampled=rollout and sampled
        )
    except InputError as error:
        page["needs"] = str(error)
    if rollout:
        page |= _by_grpo(placed, run, number - 1)
    else:
        page |= {"trainer": "SFT", "no_loss": _why_not_in_sft(sft, run, number - 1, tokenizer)}
        step = sft.marked(run).steps[number - 1]
        step = step.as_corrected() or step
    prompt: Sequence[int]
    completion: Sequence[int]
    if tokenizer and not (rollout and sampled):
        example, _ = example_of(step, tokenizer.chat)
        prompt, completion = example.prompt, example.completion
    elif step.tokens:
        prompt, completion = step.tokens.prompt, step.tokens.completion
    else:
        return page
    stored = step.tokens is not None and (
        not tokenizer or step.tokens.vocabulary == tokenizer.chat.fingerprint
    )
    return page | {
        "tokenizer": tokenizer and relative_path(tokenizer.name),
        "stored": stored,
        "ids": (ids := [*prompt, *completion]),
        "pieces": tokenizer and tokenizer.pieces(ids),
        "reply_from": len(prompt),
        "logprobs": step.tokens.logprobs if stored and step.tokens else [],
    }


def _why_not_in_sft(sft: SFT, run: Trajectory, index: int, tokenizer: Tokenizer | None) -> str | None:
    if why_not := sft.why_not(run):
        return f"SFT leaves this trajectory out: {why_not}."
    fault = sft.faults(run, tokenizer)[index]
    return fault and f"SFT drops {fault}."


def _by_grpo(placed: Placed | None, run: Trajectory, index: int) -> dict[str, Any]:
    no_loss, advantage = None, None
    if placed is None:
        no_loss = "Its step was done again when the training resumed, so this attempt taught nothing."
    elif not placed.why_no_advantages:
        [member] = [each for each in placed.group.members if each.id == run.id]
        if member.reward is None:
            no_loss = "This rollout lacks a reward, so it is left out of its group."
        elif (advantage := member.steps[index]) is None:
            cause = "Earlier weights sampled" if run.steps[index].tokens else "The model did not sample"
            no_loss = f"{cause} this reply, so GRPO did not learn from it."
        elif not advantage and not placed.settings.beta:
            cause = "Its reward equals its group's mean"
            if isinstance(advantage, list):
                cause = "It parts from no rollouts here that did better or worse"
            no_loss = f"{cause}, so its advantage is 0 and GRPO skipped it."
    doubt = placed and placed.why_no_advantages
    found = {"trainer": "GRPO", "no_loss": no_loss, "advantage": advantage, "why_no_advantage": doubt}
    if placed and isinstance(advantage, list):
        # The places are among the sampled ids, which redaction drops.
        forks = advantage if run.steps[index].tokens else []
        found |= {"advantage": None, "forks": forks, "forks_only": not placed.settings.beta}
        if advantage and not forks:
            found["why_no_advantage"] = (
                "GRPO learnt from single tokens of this reply, whose ids were not kept."
            )
    return found
