"""A model for an app: a checkpoint as it was evaluated, and as a framework's own model object."""

from itertools import takewhile
from pathlib import Path
from typing import Any

from tracegym.core.checkpoint import FILE, Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.message import Message
from tracegym.core.prompts import prompt_hash, replaced_prompts
from tracegym.core.protocols import Model, ModelWrapper
from tracegym.core.specs import ModelSpec, open_adapter, open_model
from tracegym.core.system.progress import note
from tracegym.core.trajectory import Request, Step
from tracegym.pipeline.evaluate import EvalOptions
from tracegym.pipeline.models import hf_name, local_folder

_EVALUATED = ("temperature", "max_tokens")


def load(model: ModelSpec, framework: str = "langchain") -> Any:
    """A checkpoint folder or any model spec, ready to pass to a "langchain", "autogen" or "strands" agent.

    A checkpoint has the temperature, reply limit and evolved prompt with which it was evaluated.

    A Strands agent wraps a failure after its first turn in `EventLoopException`, and an AutoGen team wraps
    every failure in `RuntimeError`.
    """
    return open_adapter(framework).model(open_deployed(model))


def open_deployed(spec: ModelSpec) -> Model:
    """A model that is no checkpoint is left as it is."""
    model, source = open_model(spec), hf_name(spec)
    if isinstance(spec, str) and spec.startswith("vllm:"):
        source = vars(model)["tokenizer"].name_or_path  # which is read from what the server serves
    folder = source and _checkpoint_folder(source)
    return _AsEvaluated(model, folder) if folder else model


def _checkpoint_folder(source: str) -> Path | None:
    if folder := local_folder(source):
        return folder if (folder / FILE).exists() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(source, FILE)).parent
    except EntryNotFoundError:
        return None


class _AsEvaluated(ModelWrapper):
    """Fills in what a request leaves open."""

    def __init__(self, model: Model, folder: Path) -> None:
        super().__init__(model)
        checkpoint = Checkpoint.read(folder)
        used = (checkpoint.evaluation or {}).get("settings") or {}
        try:
            settings = EvalOptions(**{name: used[name] for name in _EVALUATED if name in used})
        except InputError as error:
            raise InputError(f"In the evaluation in {folder / FILE}, {error} Mend or remove it.") from None
        self._defaults = settings.model_dump(include=set(_EVALUATED))
        self._prompt, self._told = checkpoint.system_prompt, False
        self._replaced = replaced_prompts(checkpoint) | {prompt_hash(self._prompt or "")}

    async def complete(self, request: Request) -> Step:
        given = request.sampling
        unset = {name: value for name, value in self._defaults.items() if getattr(given, name) is None}
        changes = {"sampling": given.model_copy(update=unset), "messages": self._prompted(request.messages)}
        return await self.inner.complete(request.model_copy(update=changes))

    def _prompted(self, messages: list[Message]) -> list[Message]:
        if self._prompt is None:
            return messages
        evolved = Message(role="system", content=self._prompt)
        if not any(each.role == "system" and (each.content or "").strip() for each in messages):
            return [evolved, *(each for each in messages if each.role != "system")]
        # A prompt may come in several messages, and an app's notes may follow it.
        opening = [each.content or "" for each in takewhile(lambda each: each.role == "system", messages)]
        for end in range(len(opening), 0, -1):
            if prompt_hash("".join(opening[:end])) in self._replaced:
                return [evolved, *messages[end:]]
        if not self._told:
            self._told = True
            note(f"{self.name} has an evolved prompt, but the app sent a different one, which is used.")
        return messages
