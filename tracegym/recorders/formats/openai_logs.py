"""Logs of OpenAI requests and their responses. A call that continues an earlier one joins its run."""

from collections.abc import Iterator, Sequence

from tracegym.core.formats import Lose, Piece, Record
from tracegym.core.trajectory import Sampling, Step, Trajectory, finish_of
from tracegym.recorders.formats.conversion.from_trajectory import gist
from tracegym.recorders.formats.conversion.json_values import (
    as_name,
    as_time,
    digest,
    mapping,
    objects,
    pick,
)
from tracegym.recorders.formats.conversion.messages import Histories, Turn, joined
from tracegym.recorders.formats.conversion.to_trajectory import (
    described,
    linked,
    prompt_of,
    results_among,
    run_of,
    settings_of,
    step_of,
    usage_of,
)

_REQUESTS = ("request", "request_body", "body", "input", "inputs", "kwargs")
_RESPONSES = ("response", "response_body", "output", "outputs", "completion")
_SESSIONS = ("session_id", "conversation_id", "thread_id")
_STARTS = ("startTime", "start_time", "started_at", "timestamp")
_READ = {*_REQUESTS, *_RESPONSES, *_STARTS, *Sampling.model_fields, "messages", "tools", "functions", "model"}
_READ |= {"choices", "usage", "id", "created", "model_parameters", "endTime", "end_time", "tool_choice"}


def is_call(record: Record) -> bool:
    if _is_batch(record):
        return True
    replied = any(mapping(record.get(key)) for key in _RESPONSES[:2]) or record.get("error")
    return bool(_request(record)) and bool(_response(record) or ("request" in record and replied))


def piece(record: Record) -> Piece:
    if _is_batch(record):
        return Piece(f"batch {as_name(record['custom_id'])}", record)
    turns, step = _call(record, Histories(lambda _: None), lambda _: None)  # `join` counts what is lost
    if step is None:
        return Piece("failed " + digest(record), record)
    session = pick(record, *_SESSIONS) or pick(mapping(record.get("metadata")), *_SESSIONS)
    if session:
        return Piece(f"session {as_name(session)}", record)
    replies = [at for at, turn in enumerate(turns) if turn.message.role == "assistant"]
    after = digest([gist(each) for each in step.messages[: replies[-1] + 1]]) if replies else ""
    return Piece(digest([gist(each) for each in (*step.messages, step.output)]), record, after)


def join(records: Sequence[Record], lose: Lose) -> Iterator[Trajectory]:
    if _is_batch(records[0]):
        if sorted("body" in record for record in records) != [False, True]:
            raise ValueError(
                f"the custom_id {records[0]['custom_id']!r} needs one request and one response. Import a "
                "batch's input and output files together, one batch at a time"
            )
        records = [records[0] | records[1]]
    histories, calls = Histories(lose), []
    for record in records:
        turns, step = _call(record, histories, lose)
        if step:
            calls.append((turns, step))
        else:
            lose("calls that got no reply")
    if not calls:
        return
    calls.sort(key=lambda call: call[1].started_at or 0)
    steps = [step for _, step in calls]
    earlier = [described(record, _READ, lambda _: None, "")["score"] for record in records[:-1]]
    about = described(records[-1], _READ, lose, prompt_of(steps))
    about["score"] = about["score"] or next(filter(None, reversed(earlier)), None)
    # With a call's own id or time, the run is known again when the log has grown.
    unique = _response(records[0]).get("id") or steps[0].started_at
    yield run_of(steps, results_among(calls, []), id=digest(records[0]) if unique else "", **about)


def _call(record: Record, histories: Histories, lose: Lose) -> tuple[list[Turn], Step | None]:
    request, response = _request(record), _response(record)
    given = pick(request, "messages", "input")
    if isinstance(given, str) and "messages" not in request:
        given = [{"role": "user", "content": given}]
    system = [
        {"role": "system", "content": text} for text in [pick(request, "system", "instructions")] if text
    ]
    turns = histories.turns([*system, *objects(given, "messages")], "messages")
    choices = objects(response.get("choices"), "choices") or [{}]
    said = (
        [choices[0]["message"]] if choices[0] else response.get("output") or [response] * ("role" in response)
    )
    if not (replies := histories.turns(said, "the reply")):
        return linked(turns), None
    for _ in choices[1:]:
        lose("choices after the first")
    if request.get("previous_response_id"):
        lose("histories that the server kept (previous_response_id)")
    *turns, reply = linked([*turns, Turn(joined([each.message for each in replies]))])
    usage, started = mapping(response.get("usage")), as_time(pick(record, *_STARTS))
    ended = as_time(pick(record, "endTime", "end_time"))
    cause = mapping(response.get("incomplete_details")).get("reason") or response.get("stop_reason")
    return turns, step_of(
        [turn.message for turn in turns],
        reply.message,
        **settings_of(request),
        model=response.get("model") or request.get("model"),
        finish_reason=finish_of(choices[0].get("finish_reason") or cause),
        usage=usage_of(
            pick(usage, "prompt_tokens", "input_tokens"), pick(usage, "completion_tokens", "output_tokens")
        ),
        started_at=started or as_time(pick(response, "created", "created_at")),
        seconds=ended - started if started and ended else None,
    )


def _request(record: Record) -> Record:
    for body in (*(mapping(record.get(key)) for key in _REQUESTS), record):
        for each in (body, mapping(body.get("body"))):
            if "messages" in each or ("input" in each and "model" in each and each is not record):
                # litellm and OpenHands keep the settings beside the messages.
                return mapping(pick(record, "model_parameters", "kwargs")) | each
    return {}


def _response(record: Record) -> Record:
    for body in (*(mapping(record.get(key)) for key in _RESPONSES), record):
        for each in (body, mapping(body.get("body"))):
            replied = each.get("role") == "assistant" or each.get("object") == "response"
            if replied or (
                isinstance(choices := each.get("choices"), list) and choices and mapping(choices[0])
            ):
                return each
    return {}


def _is_batch(record: Record) -> bool:
    """The Batch API has the requests in one file and the responses in another."""
    return "custom_id" in record and ("response" in record) != ("body" in record)
