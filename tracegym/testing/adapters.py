"""The checks of an adapter. Its stock agent is run against a scripted model."""

from tracegym.core.episode import EpisodeEnded, EventBuffer, Sink
from tracegym.core.errors import InputError
from tracegym.core.message import Message
from tracegym.core.protocols import Adapter, Tool
from tracegym.core.system.threads import wait
from tracegym.core.trajectory import Request, Task, Trajectory
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import DOOR_TOOL, ODD_TEXT, Doors, Scripted, ask_doors, say
from tracegym.testing.subject import Subject

_TASK = Task(id="1", prompt=f"What state is door 1 in? {ODD_TEXT}")
_LONG = 30


def prepare(subject: Subject) -> Adapter:
    adapter: Adapter = subject.instance()
    if missing := [
        name for name in ("record", "model", "tools", "agent", "run") if not hasattr(adapter, name)
    ]:
        raise Failed(
            f"It has no method {' or '.join(missing)}.",
            "Define all those of tracegym.core.protocols.Adapter.",
        )
    return adapter


def _play(adapter: Adapter, *replies: Message) -> tuple[Trajectory, list[Request]]:
    queue = iter(replies)
    model = Scripted(lambda request: next(queue, say("(asked once more)")))
    [run] = Runner(Doors(), model, adapter, limits=Limits(max_turns=2 * _LONG)).run_all([(_TASK, 0)])
    if run.status != "done":
        raise Failed(
            f"The run ended as {run.status}. {run.error}", "Go on until the model replies with text."
        )
    if not model.requests:
        raise Failed("The model was never called.", "Build `model` on the Model that it is given.")
    return run, model.requests


def _texts(request: Request, role: str) -> list[str]:
    return [message.content or "" for message in request.messages if message.role == role]


def the_model_is_given_the_prompts_and_tools(adapter: Adapter) -> None:
    first = _play(adapter, say("open"))[1][0]
    for role, text in (("system", Doors.system_prompt), ("user", _TASK.prompt)):
        if not any(text in each for each in _texts(first, role)):
            raise Failed(
                f"The {role} messages were {shown(_texts(first, role))}.", f"Pass the {role} prompt on."
            )
    tools = {tool["function"]["name"]: tool["function"] for tool in first.tools}
    if "number" not in tools.get("door", {}).get("parameters", {}).get("properties", {}):
        raise Failed(f"The tools were {shown(first.tools)}.", "Send each tool's name and parameters.")


def the_final_text_is_returned(adapter: Adapter) -> None:
    answer = _play(adapter, ask_doors(1), say(ODD_TEXT))[0].answer
    if not isinstance(answer, str) or answer.strip() != ODD_TEXT:
        raise Failed(f"`run` returned {shown(answer)}.", "Return the text of the model's last reply.")


def every_call_is_answered(adapter: Adapter) -> str:
    last = _play(adapter, ask_doors(1, 2, 0), say("open"))[1][-1]
    results = {each.tool_call_id: each.content or "" for each in last.messages if each.role == "tool"}
    for number, text in ((1, "door 1 is open"), (2, "door 2 is open"), (0, "no such door")):
        if text not in results.get(f"call_{number}", ""):
            raise Failed(
                f"After three calls at once, the model was given {shown(results)}.",
                "Await Tool.call for each call, and send its text in a tool message with the call's id.",
            )
    return "Three at once, of which one fails."


def the_agent_has_no_turn_limit_of_its_own(adapter: Adapter) -> str:
    run, requests = _play(adapter, *map(ask_doors, range(1, _LONG + 1)), say("open"))
    if len(requests) != _LONG + 1 or len(run.tool_results) != _LONG:
        raise Failed(
            f"A run of {_LONG} tool calls stopped after {len(run.tool_results)}.",
            "Lift the framework's limit in `agent`. tracegym enforces --max-turns.",
        )
    return f"{_LONG} tool calls."


def a_recorded_agent_reports_its_run(adapter: Adapter) -> None:
    async def door(arguments: object) -> str:
        return "door 1 is open"

    model = Scripted(lambda request: say("open") if _texts(request, "tool") else ask_doors(1))
    tool = Tool(**DOOR_TOOL["function"], call=door)
    agent = adapter.agent(adapter.model(model), adapter.tools([tool]), Doors.system_prompt)
    try:
        recorded = adapter.record(agent, Sink(held := EventBuffer()))
    except InputError as error:
        raise Skipped(f"It does not record its stock agent. {error}") from None
    answer = wait(adapter.run(recorded, _TASK.prompt))
    ended = {each.trajectory.id: each.trajectory for each in held.events if isinstance(each, EpisodeEnded)}
    found = [(run.status, len(run.steps), len(run.tool_results)) for run in ended.values()]
    if found != [("done", 2, 1)] or answer.strip() != "open":
        raise Failed(
            f"A run of 2 steps and 1 tool result answered {shown(answer)}, and was recorded as {found} "
            "(status, steps, results).",
            "Open one Episode on the sink for each run, add each step and tool result, and finish it.",
        )


CHECKS = [
    the_model_is_given_the_prompts_and_tools,
    the_final_text_is_returned,
    every_call_is_answered,
    the_agent_has_no_turn_limit_of_its_own,
    a_recorded_agent_reports_its_run,
]
