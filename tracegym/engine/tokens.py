"""The way from a request to token ids and from sampled ids to a step, whoever does the sampling."""

import copy
import time
from typing import Any, Self

from tracegym.core.chat import ChatFormat
from tracegym.core.errors import LimitError
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Request, Sampling, Step, Tokens, Usage
from tracegym.engine.constraints import Constraints
from tracegym.engine.dimensions import context_of

_DEFAULT_MAX_TOKENS = 1024


class TokenModel(Model):
    """The base of backends that render prompts themselves, and so know the ids that were seen."""

    def __init__(self, name: str, tokenizer: Any, config: Any) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.chat = ChatFormat(tokenizer)
        self.context = context_of(config)
        self.constraints = Constraints(tokenizer, self.chat.stop_ids, config.get_text_config().vocab_size)

    @property
    def policy_version(self) -> int:
        """Grows with each change of the weights that it samples from."""
        return 0

    def within(self, context: int) -> Self:
        """The same model, with at most this many tokens in a call's prompt and reply."""
        shorter = copy.copy(self)
        shorter.context = min(self.context, context)
        return shorter

    def _prompt(self, request: Request) -> tuple[list[int], int]:
        """Its ids, and how many the reply may have."""
        prompt = self.chat.prompt(request.messages, request.tools)
        if len(prompt) >= self.context:
            raise LimitError(f"The prompt has {len(prompt)} tokens, and {self.name} holds {self.context}.")
        return prompt, min(request.sampling.max_tokens or _DEFAULT_MAX_TOKENS, self.context - len(prompt))

    def _before_stop(self, completion: list[int], stops: list[str]) -> str | None:
        """The text before the first stop string, if there is one."""
        text: str = self.tokenizer.decode(completion) if stops else ""
        found = [text.index(stop) for stop in stops if stop and stop in text]
        return text[: min(found)] if found else None

    def _step(
        self,
        request: Request,
        sampling: Sampling,
        prompt: list[int],
        completion: list[int],
        logprobs: list[float],
        *,
        cut_off: bool,
        version: int | None,
        started: float,
    ) -> Step:
        shown = completion
        if (text := self._before_stop(completion, sampling.stop)) is not None:
            shown = self.tokenizer.encode(text, add_special_tokens=False)
        output = self.chat.parse(prompt, shown, [] if request.tool_choice == "none" else request.tools)
        return Step.answering(
            request,
            output,
            model=self.name,
            sampling=sampling,
            usage=Usage(prompt_tokens=len(prompt), completion_tokens=len(completion)),
            tokens=Tokens(
                prompt=prompt, completion=completion, logprobs=logprobs, vocabulary=self.chat.fingerprint
            ),
            policy_version=version,
            started_at=started,
            seconds=time.time() - started,
            **({"finish_reason": "length"} if cut_off else {}),
        )


def resolve_sampling(request: Request, own: Any) -> Sampling:
    """The request's settings. One that gives no temperature takes those of `own`, a generation config."""
    sampling = request.sampling
    resolved: dict[str, Any] = {"seed": request.random_stream if sampling.seed is None else sampling.seed}
    if sampling.temperature is None:
        resolved["temperature"] = (own.temperature or 1.0) if own.do_sample else 0.0
        if own.do_sample:
            resolved |= {"top_k": sampling.top_k or own.top_k, "top_p": sampling.top_p or own.top_p}
    return sampling.model_copy(update=resolved)


def grammar_failure(matcher: Any) -> LimitError:
    """For a grammar that gave up in the middle of a reply."""
    cause = matcher.get_error().strip().partition("\n")[0]
    return LimitError(f"The reply could not be held to its schema: {cause}")
