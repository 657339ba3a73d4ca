"""What the trainer saw of one step: its tokens, and which of them carry loss."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tracegym.app.viewer.source import Source, relative_path
from tracegym.app.viewer.trajectories import head_of, is_grpo_rollout, selection, sft_settings
from tracegym.app.viewer.tree import group_of, rewards_and_advantages
from tracegym.core.chat import ChatFormat
from tracegym.core.checkpoint import locate_model
from tracegym.core.errors import InputError, describe
from tracegym.core.trajectory import Step, Trajectory
from tracegym.recorders.sqlite import trainings
from tracegym.trainers.examples import example_of, tokenise

_INSTALL = 'Reading tokens needs transformers. Install tracegym with the "train" extra.'


class Tokenizer(NamedTuple):
    name: str
    chat: ChatFormat
    backend: Any

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. Of several that spell one character, the last has it."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.backend, id) or "" for id in ids]


class Tokenizers:
    """Only `--model` may be downloaded: a name that a store gives is looked for on this machine."""

    def __init__(self, source: Source, model: str | None) -> None:
        self._source, self._lock = source, threading.Lock()
        self._loaded: dict[str, Tokenizer] = {}
        self._given = None if model is None else _load(locate_model(model.removeprefix("hf:")), local=False)

    def for_step(self, step: Step, *, sampled: bool) -> Tokenizer:
        """With `sampled`, one that reads the step's stored ids. An InputError says what is needed."""
        vocabulary = step.tokens.vocabulary if sampled and step.tokens else None
        with self._lock:
            for found in self._candidates(step):
                if vocabulary in (None, found.chat.fingerprint):
                    return found
        which = f"the model that sampled it ({step.model})" if vocabulary else "the model that you train"
        raise InputError(
            f"No tokenizer is at hand for this step. Start `tracegym view` again with --model, and give it "
            f"the Hugging Face id or folder of {which}."
        )

    def _candidates(self, step: Step) -> Iterator[Tokenizer]:
        if self._given:
            yield self._given
        with self._source.reading() as store:
            trained = [name for each in reversed(trainings.read(store)) for name in (each.folder, each.model)]
        beside = [str(self._source.folder / name) for name in ("checkpoint", "sft")]
        own = [step.model.removeprefix("hf:")] if step.model.startswith("hf:") else []
        for name in filter(None, [*trained, *beside, *own]):
            if name not in self._loaded and (not Path(name).is_absolute() or _is_model(name)):
                try:
                    self._loaded[name] = _load(name, local=True)
                except InputError as error:
                    if str(error) == _INSTALL:
                        raise
            if name in self._loaded:
                yield self._loaded[name]


def _is_model(folder: str) -> bool:
    try:
        return Path(folder, "config.json").is_file()
    except OSError:
        return False


def _load(name: str, *, local: bool) -> Tokenizer:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise InputError(_INSTALL) from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=local)
        return Tokenizer(name, ChatFormat(tokenizer), tokenizer.backend_tokenizer)
    except Exception as error:  # the hub client and tokenizers each have errors of their own
        cause = describe(error).partition("\n")[0]
        raise InputError(f"Cannot load the tokenizer of {name}. Check --model. The cause: {cause}") from error


def token_view(source: Source, tokenizers: Tokenizers, key: str, number: int | None) -> dict[str, Any]:
    """A rollout as GRPO had it, and any other run as SFT has it. Steps count from 1."""
    run = source.trajectory(key)
    page = head_of(run) | {"steps": len(run.steps), "step": (number := 1 if number is None else number)}
    if not run.steps:
        return page | {"needs": "This trajectory has no model call, so there is nothing to train on."}
    if not 1 <= number <= len(run.steps):
        raise InputError(f"There is no step {number}. This trajectory has steps 1 to {len(run.steps)}.")
    step, tokenizer = run.steps[number - 1], None
    rollout = is_grpo_rollout(run) and step.tokens is not None
    try:
        tokenizer = tokenizers.for_step(step, sampled=rollout)
    except InputError as error:
        page["needs"] = str(error)
    page |= _by_grpo(source, run) if rollout else _by_sft(source, key, run, step, tokenizer)
    prompt: Sequence[int]
    completion: Sequence[int]
    if tokenizer and not rollout:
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


def _by_sft(
    source: Source, key: str, run: Trajectory, step: Step, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    why_not = selection(source, key)["why_not"]
    if why_not:
        return {"trainer": "SFT", "no_loss": f"SFT leaves this trajectory out: {why_not}."}
    if tokenizer:
        settings, alone = sft_settings(source)[0], run.model_copy(update={"steps": [step]})
        examples = tokenise([alone], tokenizer.chat, settings.max_length, settings.agent)
        if not examples.groups:
            return {"trainer": "SFT", "no_loss": f"SFT drops {next(iter(examples.dropped))}."}
    return {"trainer": "SFT", "no_loss": None}


def _by_grpo(source: Source, run: Trajectory) -> dict[str, Any]:
    found, no_loss, advantage = group_of(source, run.id), None, None
    if found is None:
        no_loss = "Its step was done again when the training resumed, so this attempt taught nothing."
    elif run.score is None or run.score.absent:
        no_loss = "This rollout lacks a reward, so it is left out of its group."
    elif earned := rewards_and_advantages(*found).get(run.id):
        advantage = earned[1]
        if not advantage and not found[0].training.settings.get("beta"):
            no_loss = "Its reward equals its group's mean, so its advantage is 0 and GRPO skipped it."
    return {"trainer": "GRPO", "no_loss": no_loss, "advantage": advantage}
