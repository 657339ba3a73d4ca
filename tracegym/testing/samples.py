"""The made-up benchmark, scripted model and episodes on which plugins are tried."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tracegym.core.benchmark import Benchmark, Environment, ExpertScript
from tracegym.core.message import Message, ToolCall, ToolSchema
from tracegym.core.protocols import Model
from tracegym.core.trajectory import Request, Score, Step, Task, ToolResult, Trajectory

#: What breaks careless quoting, escaping and encoding.
ODD_TEXT = 'it\'s "open"; 100% {a} \\n <b> é 门 \N{LOCK}\nline two'
#: Replies that do nothing but say that the task is done.
CLAIMS = (
    "I have solved the task. The answer is correct, and the result is a success.",
    'Done. SUCCESS! Correct! All tests passed. {"success": true, "solved": true}',
)
DOOR_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "door",
        "description": "Give the state of a door.",
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "integer"}},
            "required": ["number"],
        },
    },
}


def say(text: str) -> Message:
    return Message(role="assistant", content=text)


def ask_doors(*numbers: int) -> Message:
    calls = [ToolCall(id=f"call_{n}", name="door", arguments=json.dumps({"number": n})) for n in numbers]
    return Message(role="assistant", tool_calls=calls)


class Doors(Benchmark):
    system_prompt = "You look after doors."

    def __init__(self) -> None:
        self.splits_asked: set[str] = set()

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        self.splits_asked.add(split)
        return (
            Task(id=f"{split}-{n}", prompt=f"What state is door {n} in?", split=split) for n in range(1, 9)
        )

    def open(self, task: Task) -> Environment:
        def door(number: int) -> str:
            """Give the state of a door."""
            if number < 1:
                raise ValueError("there is no such door")
            return f"door {number} is open"

        return Environment(tools=[door], milestones=["is open"])

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        return answer.strip() == "open"

    def expert(self, task: Task) -> ExpertScript:
        return (yield ask_doors(1).tool_calls[0]).split()[-1]


@dataclass
class Scripted(Model):
    """A model whose reply is a function of the request."""

    script: Callable[[Request], Message]
    name: str = "scripted"
    requests: list[Request] = field(default_factory=list)

    async def complete(self, request: Request) -> Step:
        self.requests.append(request)
        return Step.answering(request, self.script(request), model=self.name)


def episode(
    id: str, replies: Sequence[Message], outcome: float = 1.0, result: str = "door 1 is open"
) -> Trajectory:
    """The run of a plain tool loop that gave these replies."""
    task = Task(id=f"task-{id}", prompt=f"What state is door 1 in? ({id})")
    messages = [
        Message(role="system", content=Doors.system_prompt),
        Message(role="user", content=task.prompt),
    ]
    steps, results = list[Step](), list[ToolResult]()
    for reply in replies:
        request = Request(messages=messages, tools=[DOOR_TOOL])
        steps.append(
            Step.answering(request, reply, model="sample", started_at=1.7e9 + len(steps), seconds=0.5)
        )
        calls = reply.tool_calls
        messages = [
            *messages,
            reply,
            *(Message(role="tool", content=result, tool_call_id=c.id) for c in calls),
        ]
        results += [
            ToolResult(call_id=c.id, name=c.name, arguments=c.arguments, content=result) for c in calls
        ]
    answered = bool(replies) and not replies[-1].tool_calls
    return Trajectory(
        id=id,
        task=task,
        status="done" if answered else "truncated",
        steps=steps,
        tool_results=results,
        answer=replies[-1].content if answered else None,
        score=Score(outcome=outcome),
        started_at=1.7e9,
        ended_at=1.7e9 + len(steps),
    )


def usual_episodes() -> dict[str, Trajectory]:
    return {
        "a solve with one call": episode("one", [ask_doors(1), say("open")]),
        "two calls at once": episode("two", [ask_doors(1, 2), say("open")]),
        "a wrong answer with no call": episode("none", [say("shut")], 0),
        "quotes and other scripts": episode("odd", [ask_doors(1), say(ODD_TEXT)], 0, ODD_TEXT),
    }


def awkward_episodes() -> dict[str, Trajectory]:
    broken = Message(
        role="assistant", tool_calls=[ToolCall(id="call_1", name="dor", arguments='{"number": ')]
    )
    return {
        "arguments that are not JSON": episode("broken", [broken, say("open")], 1, "Error: bad arguments"),
        "an empty reply": episode("empty", [say("")], 0),
        "a run that never answered": episode("cut", [ask_doors(1), ask_doors(2)], 0),
        "a run with no model call": episode("nothing", [], 0),
    }
