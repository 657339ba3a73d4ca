"""Scripted rollouts, so that both sides' whole GRPO steps can be run on one fixed batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from perf.jobs import Ids, Script
from tracegym import Message, Request, Step, TracegymError, Trajectory
from tracegym.core.chat import ChatFormat
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Tokens

if TYPE_CHECKING:
    from tracegym.trainers.policy import Policy

#: For each task, the teacher's rollout and one that gives up.
ROLLOUTS = 2


def script_of(traces: Sequence[Trajectory], chat: ChatFormat) -> Script:
    """The failing rollout gives up at its second turn, so the two differ in length and the loss is not 0."""
    script: Script = {}
    for trace in traces:
        failing = [trace.steps[0].output, Message(role="assistant", content="I cannot find it.")]
        for replies in ([step.output for step in trace.steps], failing):
            for step, reply in zip(trace.steps, replies, strict=False):
                prompt, completion = chat.example(step.messages, step.tools, reply)
                script.setdefault(tuple(prompt), []).append(tuple(completion))
    return script


class Prompter:
    """Gives each of a script's replies once."""

    def __init__(self, script: Script, side: str) -> None:
        self._left, self._side = {prompt: list(replies) for prompt, replies in script.items()}, side

    def reply(self, prompt: Sequence[int]) -> Ids:
        if not (replies := self._left.get(tuple(prompt))):
            raise TracegymError(
                f"{self._side} built a prompt that is not in the fixed batch, so the two sides' templates or "
                "tools differ. The benchmark needs a ChatML model with tracegym's fallback template."
            )
        return replies.pop()


class Replay(Model):
    """A model that answers from a script, with the log-probabilities that the policy gives those answers."""

    name = "replay"

    def __init__(self, policy: "Policy", script: Script, temperature: float) -> None:
        from tracegym.trainers.trees import Example

        self._chat, self._prompter = policy.model.chat, Prompter(script, "tracegym")
        self._logprobs: dict[tuple[Ids, Ids], list[float]] = {}
        for prompt, replies in script.items():
            for reply in set(replies):
                [tree] = policy.pack([Example(list(prompt), list(reply))])
                with torch.no_grad():
                    self._logprobs[prompt, reply] = policy.logprobs(tree, temperature).tolist()

    async def complete(self, request: Request) -> Step:
        prompt = self._chat.prompt(request.messages, request.tools)
        reply = self._prompter.reply(prompt)
        tokens = Tokens(
            prompt=prompt,
            completion=list(reply),
            logprobs=self._logprobs[tuple(prompt), reply],
            vocabulary=self._chat.fingerprint,
        )
        return Step.answering(request, self._chat.parse(prompt, reply, request.tools), tokens=tokens)
