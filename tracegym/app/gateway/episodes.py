"""Puts each of the gateway's calls into its episode, and writes it down before it is answered."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tracegym.adapters.http.host import Call
from tracegym.app.gateway.conversations import Conversations
from tracegym.core.episode import Event, EventRecorder, FanOut, Listeners, SecondAdded, settled, with_second
from tracegym.core.errors import InfraError, InputError, LimitError, TracegymError, describe, warn
from tracegym.core.protocols import Recorder
from tracegym.core.stored import GATEWAY_TAGS
from tracegym.core.trajectory import (
    Reply,
    Status,
    Step,
    Task,
    ToolResult,
    Trajectory,
    given_score,
    status_after,
    task_of,
)
from tracegym.recorders.redaction import RedactingRecorder, Redactor
from tracegym.recorders.redaction.placeholders import PLACEHOLDER
from tracegym.recorders.sqlite.labels import agrees
from tracegym.recorders.sqlite.store import Store
from tracegym.rollouts.session import PendingCalls

#: The tag that holds the name which a client gave.
_NAME = "episode"
#: About what Python needs for a message, and for a token's id, besides any text.
_MESSAGE_BYTES, _TOKEN_BYTES = 1000, 40
#: Past either, the episodes that were used longest ago are forgotten.
MOST_EPISODES = 4096
MOST_BYTES = 256 << 20
#: An episode that has this many calls, or a quarter of the bytes, goes on as a new one.
MOST_STEPS = 1000
#: How many of the store's newest episodes are read at the start, so that their clients can go on.
RECALLED = 256


class _Served:
    """One client's episode. Unlike an `Episode`, it ends at each answer and opens again at the next call."""

    def __init__(self, recorder: Recorder, run: Trajectory) -> None:
        self.id, self.run, self.name = run.id, run, run.tags.get(_NAME)
        self.used = time.monotonic()
        #: Roughly the bytes of memory that its steps take.
        self.size = sum(
            _size(step, sum(len(each.content or "") for each in step.messages)) for step in run.steps
        )
        self._recorder, self._open, self._calls = recorder, False, PendingCalls()
        if run.steps:
            self._calls.add(run.steps[-1].output.tool_calls, run.steps[-1].agent)

    @classmethod
    def new(cls, recorder: Recorder, id: str, name: str | None, first: Step) -> "_Served":
        """Its task is the first call's last user message, under the client's name if it gave one."""
        prompt = next((each.content or "" for each in reversed(first.messages) if each.role == "user"), "")
        task, tags = (Task(id=name, prompt=prompt), {_NAME: name}) if name else (task_of(prompt), {})
        started = first.started_at or time.time()
        return cls(recorder, Trajectory(id=id, task=task, tags=GATEWAY_TAGS | tags, started_at=started))

    @property
    def is_full(self) -> bool:
        return len(self.run.steps) >= MOST_STEPS or self.size > MOST_BYTES // 4

    def add(self, step: Step, request_bytes: int) -> None:
        """Write the tool results that the step's request brought, the step, and the end if it is one."""
        if not self._open:
            self._set(status="running", answer=None, error=None, ended_at=None)
            self._recorder.episode_start(self._with(steps=[], tool_results=[]))
            self._open = True
        names = {call.name for message in step.messages for call in message.tool_calls}
        for asked, content in self._calls.answered_in(step.messages, names):
            call, results = asked.call, self.run.tool_results
            result = ToolResult(
                call_id=call.id, name=call.name, arguments=call.arguments, content=content, agent=asked.role
            )
            self._recorder.tool_result(self.id, len(results), result)
            self._set(tool_results=[*results, result])
        self._recorder.step(self.id, len(self.run.steps), step)
        self._set(steps=[*self.run.steps, step])
        self._calls.add(step.output.tool_calls, step.agent)
        self.size, self.used = self.size + _size(step, request_bytes), time.monotonic()
        status, cause = status_after(step)
        if cause:
            self.end(status, cause)
        # A call that the client demanded is structured output, for which no result need come.
        elif not step.output.tool_calls or step.tool_choice not in (None, "none"):
            self._set(answer=_answer(step))
            self.end("done")

    def add_second(self, index: int, reply: Reply) -> None:
        self.run = with_second(self.run, index, reply)
        SecondAdded(self.run, index).send_to(self._recorder)

    def end(self, status: Status, error: str | None = None) -> None:
        """Does nothing to an episode that has ended."""
        if self._open:
            self._open = False
            self._set(status=status, error=error, ended_at=time.time())
            self._recorder.episode_end(self.run)

    def score(self, outcome: float | None, answer: str | None) -> None:
        """A score says that the client has finished, so a last tool call was its answer."""
        run = self.run
        if (
            run.status in ("running", "interrupted")
            and run.steps
            and run.tags.items() >= GATEWAY_TAGS.items()
        ):
            self._set(status="done", error=None, answer=_answer(run.steps[-1]), ended_at=time.time())
        if outcome is None:
            outcome = float(agrees(self.run, answer or ""))
        if answer is None and run.score:
            answer = run.score.answer
        self._set(score=given_score(outcome, answer or None))
        self._open = False
        self._recorder.episode_end(self.run)

    def _with(self, **fields: Any) -> Trajectory:
        return self.run.model_copy(update=fields)

    def _set(self, **fields: Any) -> None:
        self.run = self._with(**fields)


class Episodes:
    """The episodes that the gateway is serving. It is for one thread."""

    def __init__(
        self, store: Recorder, redactor: Redactor | None, soon: Callable[[Callable[[], None]], object]
    ) -> None:
        """`soon` takes work from any thread to that one."""
        self._soon = soon
        recorder: Recorder = FanOut([store, Listeners()])
        if redactor:
            recorder = RedactingRecorder(recorder, redactor, live=True)
        self._recorder, self._redactor = _StrictRecorder(recorder), redactor
        #: The same store, if it can be read.
        self._earlier = earlier = store if isinstance(store, Store) else None
        self._conversations = Conversations()
        #: By id, the one used longest ago first.
        self._held: dict[str, _Served] = {}
        self._named: dict[str, _Served] = {}
        self._bytes = 0
        #: A stream tells its episode before it is recorded. So each has the episode that it will continue,
        #: if any, and each new episode has its id ready, by its name or else by its call.
        self._claims: dict[Call, str | None] = {}
        self._reserved: dict[str | Call, str] = {}
        if earlier is not None:
            for summary in reversed(earlier.summaries(scored=False, limit=RECALLED, newest_first=True)):
                if _may_go_on(run := earlier.get(summary.id)):
                    self._hold(_Served(self._recorder, run), ())

    def expect(self, call: Call) -> str:
        """The episode that the call will join, unless that is scored, deleted or full by then."""
        episode = self._of(call)
        self._claims[call] = episode.id if episode else None
        if episode and not (episode.is_full or self._was_deleted(episode.run)):
            return episode.id
        return self._reserved.setdefault(call.episode or call, uuid.uuid4().hex)

    def release(self, call: Call) -> None:
        self._claims.pop(call, None)
        if call.episode is None or all(each.episode != call.episode for each in self._claims):
            self._reserved.pop(call.episode or call, None)

    def record(self, call: Call, choices: list[Step]) -> tuple[list[Step], str]:
        """The steps as they were written, and the episode of the first. InfraError if they could not be.

        Each further choice begins an episode of its own, since a client goes on with at most one of them.
        """
        episode, name = self._of(call), call.episode
        if episode and episode.is_full:
            name = episode.name
            self._close(episode, "It went on as a new episode, being too long.")
            episode = None
        elif episode and self._was_deleted(episode.run):  # writing its end would bring all of it back
            name = episode.name
            self._forget(episode)
            episode = None
        first, *others = (each.model_copy(update={"started_at": call.began}) for each in choices)
        if episode is None:
            id = self._reserved.pop(call.episode or call, None) or uuid.uuid4().hex
            episode = _Served.new(self._recorder, id, name, first)
        written = [self._add(episode, call, first)]
        self._claims.pop(call, None)
        written += [
            self._add(_Served.new(self._recorder, uuid.uuid4().hex, None, each), call, each)
            for each in others
        ]
        return written, episode.id

    def recall(self, id: str, began: float) -> Step | None:
        """None also for a step with placeholders, which a model must not be given for what was said."""
        held = self._held.get(id)
        if not (run := held.run if held else self._stored(id)):
            return None
        step = next((each for each in reversed(run.steps) if each.started_at == began), None)
        if step is None or PLACEHOLDER.search(repr([step.messages, step.output])):
            return None
        if not held and _may_go_on(run):
            self._hold(_Served(self._recorder, run), ())
        return step

    def fail(self, call: Call, error: TracegymError) -> None:
        """Ends the episode that waited for this call. A retry opens it again."""
        if episode := self._of(call):
            statuses: dict[type, Status] = {LimitError: "truncated", InputError: "agent_error"}
            episode.end(statuses.get(type(error), "infra_error"), str(error))

    def score(self, name: str, outcome: float | None, answer: str | None) -> Trajectory | None:
        """A scored episode is over. Returns None if there is no such episode."""
        if not (episode := self._held.get(name) or self._named.get(name)):
            run = self._stored(name)
            if self._redactor:  # the store has placeholders where the name or the answer holds a secret
                run, answer = run or self._stored(self._redactor.value(name)), self._redactor.value(answer)
            if run is None:
                return None
            if run.status == "running":
                raise InputError(f"Another process is still recording {name!r}. Score it there, or later.")
            episode = _Served(self._recorder, run)
        with self._changing(episode):
            episode.score(outcome, answer)
        if self._earlier is None or not (run := self._stored(episode.id)) or run.score is None:
            return episode.run
        if outcome == run.score.outcome:
            return run
        # As a label, an answer is judged by the store's verifier, and a score replaces that verdict.
        self._earlier.score(run.id, outcome, self._redactor.value(answer) if self._redactor else answer)
        return self._stored(run.id)

    def expire(self, idle: float) -> None:
        for episode in self._held.values():
            if time.monotonic() - episode.used > idle:
                _interrupt(episode, f"No tool result came within {idle:g} s.")

    def close(self) -> None:
        for episode in [*self._held.values()]:
            self._close(episode, "The gateway stopped before a tool result came.")

    def _add(self, episode: _Served, call: Call, step: Step) -> Step:
        step, later = settled(step)
        step = self._conversations.with_own_ids(step, named=call.episode is not None)
        with self._changing(episode):
            episode.add(step.model_copy(update={"logprobs": None, "extra": None}), call.size)
        self._hold(episode, call.sender)
        if later:
            add = partial(self._add_second, episode, len(episode.run.steps) - 1)
            later.add_done_callback(lambda done: self._soon(partial(add, done.result())))
        return step

    def _add_second(self, episode: _Served, index: int, reply: Reply | None) -> None:
        try:
            if reply:  # the episode may have been forgotten and read again
                self._held.get(episode.id, episode).add_second(index, reply)
        except InfraError as error:
            warn(describe(error))

    def _of(self, call: Call) -> _Served | None:
        if (name := call.episode) is None:
            claimed = {id for other, id in self._claims.items() if other.episode is None}

            def free(id: str) -> bool:
                if call in self._claims:
                    return id == self._claims[call]
                return id == call.follows if call.follows else id not in claimed

            found = self._conversations.continued_by(call.request.messages, call.sender, free)
            return self._held.get(found or "")
        if episode := self._held.get(name) or self._named.get(name):
            return episode
        run = self._stored(name)
        return _Served(self._recorder, run) if run and _may_go_on(run) and run.id not in self._held else None

    def _was_deleted(self, run: Trajectory) -> bool:
        if self._earlier is None or run.status == "running":
            return False
        task = run.task.id if run.task else None
        newest = self._earlier.summaries(task=task, limit=16, newest_first=True)
        return all(each.id != run.id for each in newest) and self._stored(run.id) is None

    def _stored(self, name: str) -> Trajectory | None:
        """The trajectory with this id, or the newest of this task."""
        if self._earlier is None:
            return None
        newest = self._earlier.summaries(task=name, limit=1, newest_first=True)
        with suppress(InputError):  # there is no such id
            run = self._earlier.get(newest[0].id if newest else name)
            return run if newest or run.id == name else None
        return None

    @contextmanager
    def _changing(self, episode: _Served) -> Iterator[None]:
        """Lets go of the episode. After a failed write, only the store knows how much of it there is."""
        self._forget(episode)
        try:
            yield
        except InfraError as error:
            with suppress(InfraError):
                episode.end("infra_error", str(error))
            raise

    def _hold(self, episode: _Served, sender: tuple[object, ...]) -> None:
        self._held[episode.id] = episode
        self._bytes += episode.size
        self._conversations.note(episode.id, episode.run.steps[-1], sender, named=episode.name is not None)
        if episode.name is not None:
            self._named[episode.name] = episode
        while len(self._held) > MOST_EPISODES or self._bytes > MOST_BYTES:
            self._close(next(iter(self._held.values())), "The gateway had no room to wait for a tool result.")

    def _close(self, episode: _Served, why: str) -> None:
        self._forget(episode)
        _interrupt(episode, why)

    def _forget(self, episode: _Served) -> None:
        if self._held.pop(episode.id, None):
            self._bytes -= episode.size
            self._conversations.forget(episode.id)
            if episode.name is not None and self._named.get(episode.name) is episode:
                del self._named[episode.name]


class _StrictRecorder(EventRecorder):
    """Raises InfraError where a sink would warn: a call that is not in the store is not answered."""

    def __init__(self, store: Recorder) -> None:
        self._store = store

    def receive(self, event: Event) -> None:
        try:
            event.send_to(self._store)
        except Exception as error:  # the recorder's code
            raise InfraError(f"The gateway cannot write to its store: {describe(error)}") from error


def _may_go_on(run: Trajectory) -> bool:
    ours = run.tags.items() >= GATEWAY_TAGS.items()
    return ours and run.status != "running" and run.score is None and bool(run.steps)


def _interrupt(episode: _Served, why: str) -> None:
    try:
        episode.end("interrupted", why)
    except InfraError as error:
        warn(describe(error))


def _answer(step: Step) -> str:
    calls = step.output.tool_calls
    return calls[-1].arguments if calls else step.output.content or ""


def _size(step: Step, text: int) -> int:
    tokens = len(step.tokens.prompt) + 2 * len(step.tokens.completion) if step.tokens else 0
    reply = len(step.output.content or "") + len(step.output.reasoning or "")
    return text + reply + _MESSAGE_BYTES * (len(step.messages) + len(step.tools) + 3) + _TOKEN_BYTES * tokens
