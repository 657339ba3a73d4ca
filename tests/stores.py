"""Made-up recordings of an alert-triage app."""

import json

import tracegym
from tests.scripted import call, say
from tracegym import Message, Score, Step, Task, ToolResult, Trajectory

LABELS = ("benign", "benign", "suspicious", "malicious")
LOOKUP = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "What is known of an alert.",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    },
}


def label_of(number):
    return LABELS[number % 4]


def recording(number, run=0, *, task=None, answer=None, agents=("", ""), system="Triage.", **fields):
    """Looks alert `number` up, and answers with what it found unless `answer` is given."""
    task, answer = task or Task(id=f"a{number}", prompt=f"Alert {number}"), answer or label_of(number)
    asked = [Message(role="system", content=system), Message(role="user", content=task.text)]
    found = Message(role="tool", content=label_of(number), tool_call_id="call_1")
    looking = call("lookup", n=number)
    usual = {
        "status": "done",
        "score": Score(outcome=answer == label_of(number), answer=label_of(number)),
        "started_at": 1e9 + 1000 * run + number,
        "steps": [
            Step(agent=agents[0], messages=asked, tools=[LOOKUP], output=looking),
            Step(agent=agents[1], messages=[*asked, looking, found], tools=[LOOKUP], output=say(answer)),
        ],
        "tool_results": [
            ToolResult(name="lookup", arguments=json.dumps({"n": number}), content=found.content)
        ],
    }
    return Trajectory(id=f"run-{number}-{run}", task=task, answer=answer, **usual | fields)


def in_split(split, number, *args, **fields):
    return recording(
        number, *args, task=Task(id=f"a{number}", prompt=f"Alert {number}", split=split), **fields
    )


def store_of(path, runs):
    with tracegym.Store(path) as store:
        for each in runs:
            store.add(each)
    return path
