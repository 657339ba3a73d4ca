"""Turns the steps of trajectories into the tokens that SFT learns."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tracegym.core.chat import ChatFormat
from tracegym.core.errors import InputError
from tracegym.core.step import Step
from tracegym.core.trajectory import Trajectory
from tracegym.trainers.trees import Example


@dataclass
class Examples:
    """The examples of each kept trajectory, and a count of what was left out for each reason."""

    groups: list[list[Example]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for group in self.groups:
            for example in group:
                digest.update(f"{list(example.prompt)}{list(example.completion)}".encode())
        return digest.hexdigest()


def tokenise(trajectories: Iterable[Trajectory], chat: ChatFormat, max_length: int) -> Examples:
    examples = Examples()
    for trajectory in trajectories:
        kept = []
        for step in trajectory.steps:
            try:
                example = _example(step, chat)
            except InputError as error:
                examples.dropped[f"steps that cannot be rendered ({error})"] += 1
                continue
            if step.finish_reason == "length" or not example.completion or not example.prompt:
                examples.dropped["steps whose reply was cut off or empty"] += 1
            elif len(example.prompt) + len(example.completion) > max_length:
                examples.dropped[f"steps longer than {max_length} tokens (see --max-length)"] += 1
            else:
                kept.append(example)
        if kept:
            examples.groups.append(kept)
    return examples


def _example(step: Step, chat: ChatFormat) -> Example:
    """The ids that were really sampled, if they are this model's; otherwise the step rendered."""
    if step.tokens is not None and step.tokens.vocabulary == chat.fingerprint:
        prompt, completion = step.tokens.prompt, step.tokens.completion
    else:
        prompt, completion = chat.example(step.messages, step.tools, step.output)
    return Example(array("i", prompt), array("i", completion))
