"""A model made of two that answer the same requests. The caller gets one reply, and the other is `second`.

`Paired` waits for a teacher's correction. `Shadow` has a small model answer unseen. `Fallback` lets the small
model answer where it is sure.
"""

import asyncio
import random
from itertools import accumulate, dropwhile

from tracegym.core.checkpoint import Calibration
from tracegym.core.episode import Closable, PendingStep, settled
from tracegym.core.errors import Declined, InfraError, InputError, LimitError, describe
from tracegym.core.message import Message
from tracegym.core.protocols import BasicModel, Model, ModelWrapper, as_model
from tracegym.core.trajectory import Reply, Request, Route, Sampling, Step
from tracegym.core.wire import unhonoured
from tracegym.evaluation.aside import Aside
from tracegym.evaluation.calibration import route_of

#: The share of kept calls that also go to the big model, so that drift shows.
AUDIT = 0.03
#: A small model that takes longer over a call has failed.
_PATIENCE_SECONDS = 60.0


class Pair(ModelWrapper):
    """`inner` answers whatever `other` does not."""

    def __init__(self, inner: BasicModel, other: BasicModel | None, aside: Aside | None = None) -> None:
        """Pairs that share `aside` share its room."""
        super().__init__(inner)
        self.models = [as_model(each) for each in (inner, other) if each is not None]
        self.in_process = all(each.in_process for each in self.models)
        self.aside = aside or Aside()

    @property
    def other(self) -> Model:
        return self.models[1]

    def close(self) -> None:
        """Wait a short while for the second replies that are under way."""
        self.aside.finish()


def audited_share(usual: float, doubted: bool) -> float:
    """After a doubt, a conversation may be new to the model, whose sure mistakes there need correcting."""
    return 1 if usual and doubted else usual


def _beside(step: Step, second: Reply | None, route: Route | None) -> Step:
    return settled(step)[0].model_copy(update={"second": second, "route": route})


def _said(message: Message) -> tuple[str, ...]:
    """What stays the same when a framework sends the message again."""
    return message.role, message.content or "", *(call.name for call in message.tool_calls)


class Paired(Pair):
    """The agent gets the first model's reply. The second's is kept beside it, and is never acted on."""

    def __init__(self, first: BasicModel, second: BasicModel, prompt: str | None = None) -> None:
        """`prompt` replaces the system prompt, for the second model alone."""
        super().__init__(first, second)
        self._prompt = prompt

    async def complete(self, request: Request) -> Step:
        step = await self.inner.complete(request)
        # The first model may be exploring. The second answers at its own temperature, with room to reason.
        most = request.sampling.max_tokens
        own = {"temperature": None, "max_tokens": most and max(most, self.other.reasoning_room)}
        changes = {"sampling": request.sampling.model_copy(update=own), "on_delta": None}
        if self._prompt is not None:
            rest = dropwhile(lambda each: each.role == "system", request.messages)
            messages = [Message(role="system", content=self._prompt), *rest]
            request = request.model_copy(update={"messages": messages})
        try:
            other = await self.other.complete(request.model_copy(update=changes))
        except (LimitError, Declined):  # the prompt does not fit it, or its filter stopped this one
            return step
        except Exception as error:  # the backend's code
            raise InfraError(f"The model {self.other.name} failed: {describe(error)}") from error
        if not (other.output.tool_calls or (other.output.content or "").strip()):
            return step
        return _beside(step, other.reply, None)


class Shadow(Pair):
    """The present model answers. The small one gets the same request, and nothing waits for it."""

    async def complete(self, request: Request) -> Step:
        later = self.aside.ask(self.other, request)
        if later is None:
            message = f"The shadow {self.other.name} cannot keep up, so some calls are marked `skipped`."
            self.aside.warn_once("skipped", message)
        step = await self.inner.complete(request)
        return PendingStep.of(_beside(step, None, "skipped" if later is None else "shadowed"), later)

    def close(self) -> None:
        super().close()
        if isinstance(self.other, Closable):
            self.other.close()


class Fallback(Pair):
    """The small model answers when its calibration allows, and the big one otherwise.

    A failure of the big model is the call's failure: a reply that was rejected is never used after all.
    """

    def __init__(
        self,
        small: BasicModel | None,
        big: BasicModel,
        calibration: Calibration | None,
        audit: float = AUDIT,
        aside: Aside | None = None,
    ) -> None:
        """Without a threshold no reply could be kept, so the small model is not asked, and may be None."""
        super().__init__(big, small, aside)
        self.name = self.other.name if small else self.name
        self._calibration, self._audit = calibration, audit
        # Not the module's, which the app may have seeded. Forked workers would all repeat a seeded one.
        self._random = random.SystemRandom()

    async def complete(self, request: Request) -> Step:
        small, route = await self._try(request)
        *earlier, whole = accumulate(request.messages, lambda key, each: hash((key, *_said(each))), initial=0)
        doubted = self.aside.doubted
        if small and route == "kept":
            share = audited_share(self._audit, not set(earlier).isdisjoint(doubted.copy()))
            audit = self.aside.ask(self.models[0], request) if self._random.random() < share else None
            return PendingStep.of(_beside(small, None, route), audit)
        if route == "unsure":
            doubted.append(whole)
        return _beside(await self.inner.complete(request), small.reply if small else None, route)

    async def _try(self, request: Request) -> tuple[Step | None, Route]:
        if self._calibration is None or self._calibration.threshold is None:
            return None, "unsure"
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                step = await self.other.complete(request.model_copy(update={"on_delta": None}))
            return step, route_of(step, self._calibration)
        except LimitError:
            return None, "too_long"
        except Exception as error:  # noqa: BLE001 - the backend's code
            message = f"{self.other.name} failed, so {self.inner.name} answers such calls. {describe(error)}"
            self.aside.warn_once(f"{self.other.name} {type(error)}", message)
            return None, "failed"


class Greedy(ModelWrapper):
    """A small model as it was calibrated, whatever settings the app has chosen for the big one."""

    def __init__(self, inner: BasicModel, evaluated: Sampling | None = None) -> None:
        """`evaluated` has the reply limit, and any settings of the template, of its evaluation."""
        super().__init__(inner)
        self._evaluated = evaluated or Sampling()

    async def complete(self, request: Request) -> Step:
        if not self.relays and (faults := unhonoured(request)):
            raise InputError(f"It cannot honour {faults[0]}.")
        given, own = request.sampling, self._evaluated
        variables = (given.chat_template_kwargs or {}) | (own.chat_template_kwargs or {})
        # Stop strings stay, as they do under `steps:`: they change what a right reply is.
        changes = {
            **dict.fromkeys(("top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")),
            "temperature": 0.0,
            "max_tokens": min(filter(None, [given.max_tokens, own.max_tokens]), default=None),
            "reasoning_effort": own.reasoning_effort or given.reasoning_effort,
            "chat_template_kwargs": variables or None,
        }
        sampling = given.model_copy(update=changes)
        return await self.inner.complete(request.model_copy(update={"sampling": sampling}))
