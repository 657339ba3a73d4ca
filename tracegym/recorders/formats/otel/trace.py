"""Makes a trajectory of the spans of one trace."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tracegym.core.formats import Lose, Record
from tracegym.core.trajectory import Score, Step, ToolResult, Trajectory, finish_of
from tracegym.recorders.formats.conversion.json_values import (
    as_name,
    as_outcome,
    as_text,
    mapping,
    parsed,
    pick,
)
from tracegym.recorders.formats.conversion.messages import Histories, Turn, joined, read_turn
from tracegym.recorders.formats.conversion.to_trajectory import (
    linked,
    prompt_of,
    results_among,
    run_of,
    settings_of,
    step_of,
    task_of,
    usage_of,
)
from tracegym.recorders.formats.otel.content import (
    attributes_of,
    messages_in,
    messages_out,
    tool_output,
    tools_of,
)

_KINDS = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "completion", "llm"), "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("invoke_agent", "agent"), "agent"),
}
_NAMING = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind")
_OF_A_TASK = ("split", "side", "group")
_MOST_ANCESTORS = 200


def _kind(span: Record) -> str | None:
    if said := pick(span["attributes"], *_NAMING):
        return _KINDS.get(str(said).lower())
    return "model" if "gen_ai.request.model" in span["attributes"] else None


def _under(found: Record, prefix: str) -> Record:
    return {key.removeprefix(prefix): value for key, value in found.items() if key.startswith(prefix)}


def _seconds(span: Record) -> float | None:
    return span["end"] - span["start"] if span["start"] and span["end"] else None


class Trace:
    def __init__(self, pieces: list[Record], lose: Lose) -> None:
        self._id, self._lose, self._histories = pieces[0]["trace"], lose, Histories(lose)
        spans = sorted(
            (each for each in pieces if "id" in each), key=lambda each: (each["start"] or 0, each["id"])
        )
        self._spans = {span["id"]: span for span in spans}
        for log in sorted(
            (each for each in pieces if "of" in each), key=lambda each: each["events"][0]["time"] or 0
        ):
            if log["of"] in self._spans:
                self._spans[log["of"]]["events"] += log["events"]
            else:
                lose("GenAI events whose span is not in the files")

    def runs(self) -> Iterator[Trajectory]:
        """One, unless tracegym's recorder put several runs into an app's trace."""
        owned = defaultdict[str, list[Record]](list)
        for span in self._spans.values():
            ids = (each["attributes"].get("tracegym.trajectory.id") for each in self._lineage(span))
            owned[as_name(next(filter(None, ids), self._id))].append(span)
        made = [run for id, spans in owned.items() if (run := self._run(id, spans))]
        if not made:
            self._lose("traces with no model call that has its messages")
        return iter(made)

    def _run(self, id: str, spans: list[Record]) -> Trajectory | None:
        if not (calls := self._calls(spans)):
            return None
        steps, ids = [step for _, step in calls], {span["id"] for span in spans}
        known = [result for span in spans if _kind(span) == "tool" and (result := self._result(span))]
        root = next((span for span in spans if span["parent"] not in ids), spans[0])
        found = {key: value for span in spans for key, value in attributes_of(span).items()}
        said = pick(found, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
        outcome = None if said is None else as_outcome(said, "its gen_ai.evaluation.score")
        task = {name: as_name(found.get(f"tracegym.task.{name}")) or None for name in _OF_A_TASK}
        tags = {"session": pick(found, "gen_ai.conversation.id", "session.id")} | _under(
            found, "tracegym.tag."
        )
        # The recorder's own span has the run's answer, which need not be the last reply.
        ours = [span for span in spans if "tracegym.status" in span["attributes"]]
        answers = self._histories.turns(messages_out(ours[-1]) if ours else [], "the output messages")
        return run_of(
            steps,
            results_among(calls, known),
            id=id,
            task=task_of(prompt_of(steps), as_name(found.get("tracegym.task.id")), **task),
            status=found.get("tracegym.status") or ("agent_error" if root["error"] else None),
            error=root["error"],
            answer=answers[0].message.content if answers else None,
            score=None
            if outcome is None
            else Score(outcome=outcome, components=_under(found, "tracegym.reward.")),
            tags={name: as_name(value) for name, value in tags.items() if value is not None},
            started_at=spans[0]["start"],
            ended_at=max(span["end"] or 0 for span in spans) or None,
        )

    def _lineage(self, span: Record) -> Iterator[Record]:
        """The span, then its ancestors. A damaged file may have a circle of parents."""
        for _ in range(_MOST_ANCESTORS):
            yield span
            if span["parent"] not in self._spans:
                return
            span = self._spans[span["parent"]]

    def _agent(self, span: Record) -> str:
        for each in self._lineage(span):
            name = pick(each["attributes"], "gen_ai.agent.name", "agent.name")
            if name is not None or _kind(each) == "agent":
                named = each["attributes"].get("graph.node.id") or each["name"].removeprefix("invoke_agent")
                return as_name(named if name is None else name).strip()
        return ""

    def _calls(self, spans: list[Record]) -> list[tuple[list[Turn], Step]]:
        """A framework and its client may each have a span for one call. The inner one is what was sent."""
        models = {span["id"]: span for span in spans if _kind(span) == "model"}
        calls = {id: call for id, span in models.items() if (call := self._call(span))}
        above = {id: {each["id"] for each in self._lineage(span)} - {id} for id, span in models.items()}
        outer = {each for id in calls for each in above[id]}
        for id, span in models.items():
            if id not in calls and id not in outer and not above[id] & calls.keys():
                quiet = "model spans without messages (turn on the instrumentation's content capture)"
                self._lose("calls that got no reply" if span["error"] else quiet)
        return [call for id, call in calls.items() if id not in outer]

    def _call(self, span: Record) -> tuple[list[Turn], Step] | None:
        found, given, replies = attributes_of(span), messages_in(span), messages_out(span)
        if not given or not replies:
            return None
        if "openinference.span.kind" not in found:
            for _ in replies[1:]:
                self._lose("choices after the first")
            replies = replies[:1]
        parts = [turn.message for turn in self._histories.turns(replies, "the output messages")]
        turns = self._histories.turns(given, "the input messages")
        if not any(turn.message.content or turn.message.attachments for turn in turns):
            return None  # the old conventions name the roles even when content is not captured
        *turns, reply = linked([*turns, Turn(joined(parts))])
        if "openinference.span.kind" in found:
            turns = _one_reply_a_turn(turns)
        request = mapping(found.get("llm.invocation_parameters"))
        request |= {key: parsed(each) for key, each in _under(found, "gen_ai.request.").items()}
        reasons = parsed(pick(found, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        finish = replies[0].get("finish_reason") or (
            reasons[0] if isinstance(reasons, list) and reasons else reasons
        )
        return turns, step_of(
            [turn.message for turn in turns],
            reply.message,
            **settings_of(request | {"tools": self._tools(span)}),
            agent=self._agent(span),
            model=pick(found, "gen_ai.response.model", "llm.model_name", "gen_ai.request.model"),
            finish_reason=finish_of(finish or None),
            usage=usage_of(
                pick(
                    found, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"
                ),
                pick(
                    found,
                    "gen_ai.usage.output_tokens",
                    "gen_ai.usage.completion_tokens",
                    "llm.token_count.completion",
                ),
            ),
            started_at=span["start"],
            seconds=_seconds(span),
        )

    def _tools(self, span: Record) -> list[Any]:
        """Strands lists them only on the agent's span."""
        agent = next((each for each in self._lineage(span) if _kind(each) == "agent"), span)
        return tools_of(attributes_of(span)) or tools_of(attributes_of(agent))

    def _result(self, span: Record) -> ToolResult | None:
        found = attributes_of(span)
        if (output := tool_output(span)) is None and not span["error"]:
            return None  # the next call's input may have it
        turn = read_turn(
            {"role": "tool", "content": span["error"] if output is None else output}, self._lose
        )[-1]
        arguments = pick(found, "gen_ai.tool.call.arguments", "input.value", "tool_arguments")
        return ToolResult(
            call_id=as_name(pick(found, "gen_ai.tool.call.id", "tool_call.id", "tool.id")),
            name=as_name(
                pick(found, "gen_ai.tool.name", "tool.name", "traceloop.entity.name") or span["name"]
            ),
            arguments=as_text(arguments or {}),
            content=turn.message.content or "",
            is_error=bool(span["error"]) or found.get("gen_ai.tool.status") == "error",
            agent=self._agent(span),
            seconds=_seconds(span),
        )


def _one_reply_a_turn(turns: list[Turn]) -> list[Turn]:
    """For the Responses API, OpenInference lists each call of an earlier reply as a message."""
    done: list[Turn] = []
    for turn in turns:
        only_calls = turn.message.tool_calls and not turn.message.content
        if only_calls and done and done[-1].message.role == "assistant":
            done[-1] = Turn(joined([done[-1].message, turn.message]))
        else:
            done.append(turn)
    return done
