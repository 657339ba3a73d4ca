"""Tasks, model calls and trajectories: the nouns that everything else passes around."""

import hashlib
import json
import math
import re
from collections.abc import Callable
from typing import Any, Literal, Self, get_args

from pydantic import Field, FiniteFloat

from tracegym.core.errors import warn
from tracegym.core.message import CallId, Message, ToolSchema
from tracegym.core.noun import Noun

SPLITS = ("train", "validation", "test")
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_EFFORTS = get_args(ReasoningEffort)
#: The errors in which the model wrote what its provider could not read.
MALFORMED = (
    "malformed_function_call",
    "malformed_tool_use",
    "malformed_model_output",
    "unexpected_tool_call",
    "schema_enforcement_failed",
)
_SPELLINGS = {
    "stop": "end_turn stop_sequence complete eos eos_token",
    "tool_calls": "tool_call tool_use function_call function_calls",
    "length": "max_tokens max_output_tokens max_completion_tokens max_length model_length token_limit "
    "model_context_window_exceeded context_length_exceeded error_limit incomplete truncated "
    "pause_turn max_messages steered reasoning_deadline_exceeded",
    "content_filter": "content_filtered refusal safety image_safety recitation blocklist prohibited_content "
    "spii language model_armor guardrail_intervened error_toxic sensitive image_prohibited_content "
    "image_recitation content_policy_violation jailbreak escalation",
    "error": "abort aborted cancelled canceled user_cancel timeout time_limit failed network_error other "
    f"insufficient_system_resource {' '.join(MALFORMED)} "
    "too_many_tool_calls missing_thought_signature malformed_response image_other "
    "no_image load unload",
    # The agent's own code threw the reply away.
    "rejected": "",
}
_FINISHES = {
    word.replace("_", ""): finish for finish, words in _SPELLINGS.items() for word in (finish, *words.split())
}
_SPOILT = {
    "length": "was cut off",
    "content_filter": "was filtered",
    "error": "ended in an error",
    "rejected": "was rejected",
}
Status = Literal["running", "done", "paused", "truncated", "agent_error", "infra_error", "interrupted"]
Origin = Literal["recorded", "imported", "expert", "synthetic"]
#: A small model's part in a call of a deployed app. It answered (`kept`), it was asked too and never seen
#: (`shadowed`), or it could not keep up with that (`skipped`). The rest say why the call fell back.
Route = Literal[
    "kept", "shadowed", "skipped", "unsure", "free_text", "cut_off", "malformed", "too_long", "failed"
]
FALLBACKS: tuple[Route, ...] = ("unsure", "free_text", "cut_off", "malformed", "too_long", "failed")
#: The finish reason of a reply whose content is the model's refusal, which OpenAI sends in a field apart.
REFUSAL = "refusal"
#: The `stage` tag of an episode in which a teacher answered each of the student's requests too.
CORRECTED = "dagger"


class Task(Noun):
    id: str
    prompt: str = ""
    input: Any = None
    #: The plain data in the `context=` that a LangGraph run was given.
    context: dict[str, Any] | None = None
    choices: list[str] | None = None
    difficulty: int | None = None
    family: str | None = None
    split: str | None = None
    #: For a task with no `split`: the one that it was in before it was redacted or exported.
    side: str | None = None
    #: Tasks of one group, such as the subtasks of a challenge, are not independent, and count as one in
    #: intervals.
    group: str | None = None
    #: For a task of `store:`, the trajectory that it was taken from. It marks a new run as no recording.
    recorded_in: str | None = None

    @property
    def text(self) -> str:
        """What a stock agent is told: the prompt, or else the structured input as JSON."""
        if self.prompt or self.input is None:
            return self.prompt
        return json.dumps(self.input, ensure_ascii=False, default=str)


class Sampling(Noun):
    """Sampling settings. None leaves the choice to the backend."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    stop: list[str] = []
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning_effort: str | None = None
    #: Variables for a local model's chat template, such as `enable_thinking`.
    chat_template_kwargs: dict[str, Any] | None = None


class Usage(Noun):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Tokens(Noun):
    """The ids that a backend really saw and sampled, and the samples' log-probabilities."""

    prompt: list[int]
    completion: list[int]
    logprobs: list[float] = []
    #: A fingerprint of the vocabulary and chat template, so that ids never train another model.
    vocabulary: str = ""


class _Input(Noun):
    agent: str = ""
    messages: list[Message]
    tools: list[ToolSchema] = []
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    sampling: Sampling = Sampling()


class Request(_Input):
    """What a model is asked. The fields below are not kept in its step."""

    #: Inside a benchmark's episode, for scripted models.
    task: Task | None = None
    #: The seed for a backend that samples by itself. Unlike `sampling.seed`, others may ignore it.
    random_stream: int | None = None
    #: Asks for `Step.logprobs`, with this many alternatives for each token.
    top_logprobs: int | None = None
    #: A model that can stream calls it, from any thread, with each new piece of `content` or `reasoning`.
    #: The pieces add up to the beginning of the reply's. Whoever listens takes the rest from the step.
    #: A piece's `attachments` are blocks of signed reasoning, each once it is whole.
    on_delta: Callable[[Message], None] | None = Field(default=None, exclude=True)
    #: The client's other fields, for a model that `relays`.
    extra: dict[str, Any] = Field(default={}, exclude=True)
    #: Each message or tool that was sent with more than it holds, such as `cache_control` or the order of
    #: its parts, and its body. One that a wrapper has replaced is no longer among them.
    as_sent: list[tuple[Message | ToolSchema, dict[str, Any]]] = Field(default=[], exclude=True)


class Reply(Noun):
    """What another model answered to a step's request."""

    model: str = ""
    output: Message
    finish_reason: str | None = None
    usage: Usage | None = None
    seconds: float | None = None
    confidence: float | None = None


class Step(_Input):
    """A request and its reply."""

    model: str = ""
    output: Message
    finish_reason: str | None = None
    usage: Usage | None = None
    #: Seconds since the epoch.
    started_at: float | None = None
    seconds: float | None = None
    tokens: Tokens | None = None
    policy_version: int | None = None
    #: A second model's reply, such as a teacher's. The agent never saw it.
    second: Reply | None = None
    #: Unless it is `kept`, the small model's reply is the second.
    route: Route | None = None
    #: For a request with `top_logprobs`: OpenAI's entry for each token. It is not stored.
    logprobs: list[dict[str, Any]] | None = Field(default=None, exclude=True)
    #: The other fields of a hosted model's message, such as `thinking_blocks`. They are not stored.
    extra: dict[str, Any] | None = Field(default=None, exclude=True)

    @property
    def confidence(self) -> float | None:
        """The chance that the model gave to its whole reply, where it sampled the tokens itself."""
        return math.exp(sum(self.tokens.logprobs)) if self.tokens and self.tokens.logprobs else None

    @property
    def reply(self) -> Reply:
        return Reply(**{name: getattr(self, name) for name in Reply.model_fields})

    def as_corrected(self) -> Self | None:
        """The step as it would have been with a teacher's second reply, if there is one."""
        if self.second is None or self.route not in (None, "kept"):
            return None
        reply = {name: value for name, value in self.second if name in Step.model_fields}
        return self.model_copy(update={**reply, "tokens": None, "second": None, "route": None})

    @classmethod
    def answering(cls, request: Request, output: Message, **fields: Any) -> Self:
        """The step in which `output` answers `request`."""
        given = {name: getattr(request, name) for name in _Input.model_fields}
        usual = {"finish_reason": "tool_calls" if output.tool_calls else "stop"}
        return cls(output=output, **{**given, **usual, **fields})


def finish_of(said: object) -> str | None:
    """In OpenAI's words where it has them. Any other word is kept, in lower case."""
    word = str(said or "").lower()
    # An enum prints as FinishReason.MAX_TOKENS.
    key = re.sub("[^a-z]", "", word.rpartition(".")[2])
    return None if word in ("", "none", "unknown") else _FINISHES.get(key, word)


def spoilt_by(said: object) -> str | None:
    """What makes a reply that ended so unfit to imitate, such as "was cut off"."""
    return _SPOILT.get(finish_of(said) or "")


def status_after(last: Step) -> tuple[Status, str | None]:
    """For a run of which only the model's side is known: how it ended, and why if it has no answer."""
    finish = finish_of(last.finish_reason)
    if finish not in ("length", "content_filter", "error"):
        return "done", None
    by_the_model = finish == "length" or last.finish_reason in MALFORMED
    return "truncated" if by_the_model else "infra_error", f"The last reply {spoilt_by(finish)}."


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def task_of(prompt: str = "", structured: Any = None, context: dict[str, Any] | None = None) -> Task | None:
    """A task named after its content, so that runs of one prompt share an id."""
    if not prompt and structured is None:
        return None
    content = [prompt, structured, *filter(None, [context])]
    return Task(id=f"task-{digest(content)[:12]}", prompt=prompt, input=structured, context=context or None)


def name_of(task: Task | None) -> str | None:
    """The task's id, if someone chose it."""
    unnamed = task and task.id.startswith("task-") and task_of(task.prompt, task.input, task.context)
    return None if task is None or (unnamed and unnamed.id == task.id) else task.id


class ToolResult(Noun):
    """What one tool call gave back. `call_id` matches a `ToolCall.id` where the framework tells it."""

    call_id: CallId = ""
    name: str
    arguments: str = "{}"
    content: str
    is_error: bool = False
    agent: str = ""
    seconds: float | None = None
    #: Only a `live` call ran. One of the user's own tools is `recorded` when an earlier result answered it,
    #: `unrecorded` when there was none, and `blocked` when it was stopped before it reached the framework.
    source: Literal["live", "recorded", "unrecorded", "blocked"] = "live"


class Score(Noun):
    """The verifier's (or a person's) outcome, and each named reward component."""

    outcome: FiniteFloat
    #: The right answer, where a label gives one.
    answer: str | None = None
    components: dict[str, FiniteFloat] = {}
    #: Why each component that could not be computed is missing.
    absent: dict[str, str] = {}

    @property
    def solved(self) -> bool:
        return self.outcome >= 1


def given_score(outcome: float, answer: str | None) -> Score:
    """A score that a person gave."""
    score = Score(outcome=outcome, answer=answer)
    if not 0 <= score.outcome <= 1:
        warn(f"The score {score.outcome:g} is outside 0 to 1. It is kept, and 1 or more counts as solved.")
    return score


class Trajectory(Noun):
    id: str
    task: Task | None = None
    status: Status = "running"
    origin: Origin = "recorded"
    steps: list[Step] = []
    tool_results: list[ToolResult] = []
    #: What the environment paid after each step. Empty if it paid nothing, and short if only earlier.
    step_rewards: list[FiniteFloat] = []
    answer: str | None = None
    #: The cause, when the status is not `done`.
    error: str | None = None
    #: None means not scored, which is not a score of zero.
    score: Score | None = None
    tags: dict[str, str] = {}
    #: Seconds since the epoch.
    started_at: float | None = None
    ended_at: float | None = None
    #: While it is paused: the keys, such as a thread's id, by which its resumption finds it.
    resume_keys: list[str] = []

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.solved
