"""Trajectories to record, and ways to record them."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tracegym.core.message import Message, ToolCall
from tracegym.core.trajectory import Sampling, Score, Step, Task, Tokens, ToolResult, Trajectory, Usage

ROOT = Path(__file__).parents[2]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "parameters": {"properties": {"path": {"type": "string"}, "at": {}}}},
    },
    {"function": {"description": "Ends the job.", "name": "stop", "strict": None}, "type": "function"},
]


def user(text):
    return Message(role="user", content=text)


def reply(text):
    return Message(role="assistant", content=text)


def step(text="hello", **fields):
    return Step(**{"messages": [user(text)], "output": reply(f"re: {text}"), **fields})


def run(id, **fields):
    return Trajectory(**{"id": id, "status": "done", "steps": [step(id)], **fields})


def investigation(id="case-1", **fields):
    """Uses every field. The version 1 files hold it, so its values are frozen."""
    system = Message(
        role="system", content="You look into alerts, one at a time, and say what you found. " * 2
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = [system, Message(role="user", content="Is café.log bad? 🔍", name="ana", attachments=[image])]
    calls = [ToolCall(id="a", name="read", arguments='{"path": 1.50}'), ToolCall(id="b", name="stop")]
    first = Message(role="assistant", reasoning="Look first.", tool_calls=calls)
    echoed = [
        first.model_copy(update={"reasoning": None}),
        Message(role="tool", content="nul\0 half\ud83d", tool_call_id="a"),
        Message(role="tool", content="Error: too soon", tool_call_id="b"),
    ]
    common = {"agent": "triage", "model": "small", "tools": TOOLS}
    steps = [
        Step(
            **common,
            messages=asked,
            output=first,
            tool_choice="required",
            sampling=Sampling(temperature=0.6, stop=["</s>"], seed=7),
            finish_reason="tool_calls",
            usage=Usage(prompt_tokens=40, completion_tokens=2),
            started_at=1700000000.25,
            seconds=0.5,
            tokens=Tokens(
                prompt=[*range(40)], completion=[7, 8], logprobs=[-0.1, float("-inf")], vocabulary="v"
            ),
            policy_version=0,
        ),
        Step(
            **common,
            messages=asked + echoed,
            output=reply("benign"),
            response_format={"type": "json_object"},
            tokens=Tokens(prompt=[*range(40), 7, 8, 9], completion=[5]),
        ),
    ]
    whole = {
        "id": id,
        "task": Task(
            id="alert-7",
            prompt="Is it bad?",
            input={"z": [1, 1.0, True, None], "a": ""},
            choices=["benign", "bad"],
            difficulty=0,
            family="logs",
            split="train",
        ),
        "status": "done",
        "origin": "expert",
        "steps": steps,
        "tool_results": [
            ToolResult(call_id="a", name="read", arguments='{"path": 1.5}', content="nul\0 half\ud83d"),
            ToolResult(
                call_id="b", name="stop", content="too soon", is_error=True, agent="triage", seconds=0.0
            ),
        ],
        "answer": "benign",
        "score": Score(outcome=1, components={"brevity": 0.25}, absent={"judge": "no model"}),
        "tags": {"stage": "sft"},
        "started_at": 1700000000.0,
        "ended_at": 1700000002.0,
    }
    return Trajectory(**whole | fields)


def begin(recorder, trajectory):
    """Send every event but the end, as an episode would."""
    unknown_yet = {"answer": None, "score": None, "error": None, "ended_at": None}
    recorder.episode_start(
        trajectory.model_copy(update={"status": "running", "steps": [], "tool_results": [], **unknown_yet})
    )
    for index, each in enumerate(trajectory.steps):
        recorder.step(trajectory.id, index, each)
    for index, each in enumerate(trajectory.tool_results):
        recorder.tool_result(trajectory.id, index, each)


def play(recorder, *trajectories):
    for trajectory in trajectories:
        begin(recorder, trajectory)
        recorder.episode_end(trajectory)


def start_python(script, *arguments):
    """A process that has this module's names, and its arguments as `argv`."""
    imports = "from sys import argv; from tests.recorders.samples import *; from tracegym import Store\n"
    command = [sys.executable, "-c", imports + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_python(script, *arguments):
    with start_python(script, *arguments) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
    return output
