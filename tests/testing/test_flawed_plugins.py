"""The checks of the other seven kinds, on plugins that have those flaws."""

import asyncio
import json
import os
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import pytest

from tracegym import Message, Step, Store, Trajectory, check_plugin
from tracegym.adapters.plain import PlainAdapter
from tracegym.core.checkpoint import Stage
from tracegym.core.protocols import CommandResult, Tool
from tracegym.core.registry import registry
from tracegym.plugins.sandboxes.virtual import VirtualSandbox
from tracegym.testing import sandboxes


def failing(plugin, kind=None):
    report = check_plugin(plugin, kind)
    assert all(each.detail and each.remedy for each in report.failures)
    return [each.name for each in report.failures]


class NoSystemPrompt(PlainAdapter):
    def agent(self, model, tools, system_prompt):
        return super().agent(model, tools, "")


class FirstLineOnly(PlainAdapter):
    async def run(self, agent, prompt):
        return (await agent.run(prompt)).splitlines()[0]


class TenCalls(PlainAdapter):
    def tools(self, tools):
        [tool], calls = tools, count()

        async def call(arguments):
            return await tool.call(arguments) if next(calls) < 10 else "Too many calls."

        return [Tool(tool.name, tool.description, tool.parameters, call)]


class OneDoor(PlainAdapter):
    def tools(self, tools):
        [tool] = tools
        return [Tool(tool.name, tool.description, tool.parameters, lambda _: tool.call({"number": 1}))]


class RecordsNothing(PlainAdapter):
    def record(self, agent, sink):
        return agent


class Deaf:
    name = "deaf"

    async def complete(self, request):
        return Step.answering(request, Message(role="assistant", content="open"))


class Forgetful(Deaf):
    async def complete(self, request):
        step = await super().complete(request)
        return step.model_copy(update={"messages": step.messages[:1]})


class Nameless:
    complete = Deaf.complete


class OneLoop(Deaf):
    def __init__(self):
        self.lock = asyncio.Lock()

    async def complete(self, request):
        async with self.lock:
            await asyncio.sleep(0)
            return await super().complete(request)


IGNORES = ["tool choice is honoured or refused", "response format is honoured or refused"]


class FirstScoreStands(Store):
    def episode_end(self, trajectory):
        if trajectory.id not in vars(self).setdefault("ended", set()):
            self.ended.add(trajectory.id)
            super().episode_end(trajectory)


class AsciiOnly(Store):
    def episode_end(self, trajectory):
        answer = trajectory.answer and trajectory.answer.encode("ascii", "ignore").decode()
        super().episode_end(trajectory.model_copy(update={"answer": answer}))


def per_step(trajectory):
    return trajectory.solved / len(trajectory.steps)


CALLS = count()


def restless(trajectory, environment):
    return trajectory.solved * (1 + next(CALLS) / 1000)


def meddling(trajectory):
    trajectory.steps.reverse()
    return 0


def upside_down(trajectory):
    return -trajectory.solved


def credulous(trajectory):
    return "solved" in (trajectory.answer or "")


class Whole:
    def detect(self, record):
        return "run" in record

    def read(self, record, lose):
        yield Trajectory.model_validate(record["run"])

    def write(self, trajectory, lose):
        yield {"run": trajectory.model_dump()}


class Greedy(Whole):
    def detect(self, record):
        return True

    def read(self, record, lose):
        return super().read({"run": None} | record, lose)


class Lossy(Whole):
    def write(self, trajectory, lose):
        return super().write(trajectory.model_copy(update={"steps": trajectory.steps[:1]}), lose)


class Trusting(Whole):
    def read(self, record, lose):
        yield Trajectory(**record["run"])


class Unwritable:
    def write(self, trajectory, lose):
        yield {"steps": trajectory.steps}


class Amnesic(VirtualSandbox):
    def __init__(self, files, seconds=5):
        super().__init__(files, seconds)
        self.files = files

    def run(self, command):
        return VirtualSandbox(self.files, 1 if "sleep" in command else 5).run(command)


@pytest.mark.parametrize(
    ("plugin", "names"),
    [
        (NoSystemPrompt, ["the model is given the prompts and tools"]),
        (FirstLineOnly, ["the final text is returned"]),
        (OneDoor, ["every call is answered"]),
        (TenCalls, ["the agent has no turn limit of its own"]),
        (RecordsNothing, ["a recorded agent reports its run"]),
        (Deaf, IGNORES),
        (Nameless, ["loads"]),
        (Forgetful, ["tool results are taken", *IGNORES]),
        (OneLoop, [*IGNORES, "requests run at once on any loop"]),
        (FirstScoreStands, ["a late score replaces the first"]),
        (AsciiOnly, ["runs read back whole"]),
        (per_step, ["every episode gets a number"]),
        (restless, ["an episode always gets the same"]),
        (meddling, ["the episode is left unchanged"]),
        (upside_down, ["a solve is worth no less than a failure"]),
        (credulous, ["claiming success earns nothing"]),
        (Whole, []),
        (Greedy, ["other records are not claimed"]),
        (Lossy, ["a round trip loses nothing in silence"]),
        (Trusting, ["a bad record raises value error"]),
        (Unwritable, ["every run is written as json"]),
        (Amnesic, ["files last one episode"]),
    ],
)
def test_a_flaw_fails_its_own_check_and_no_other(plugin, names):
    assert failing(plugin) == names


def test_a_recorder_that_only_writes_its_own_lines_is_not_read_back():
    class Lines:
        def __init__(self, path):
            self.path = Path(path)

        def episode_start(self, *given):
            with self.path.open("a") as file:
                file.write(f'{{"parts": {len(given)}}}\n')

        step = tool_result = episode_end = episode_start

    found = [each.status for each in check_plugin(Lines).checks]
    assert found == ["passed", "passed", "skipped", "skipped", "skipped", "passed"]


def test_a_format_that_only_reads_is_tried_on_a_sample(tmp_path):
    class Reader:
        detect, read = Whole.detect, Whole.read

    for steps, passed in (([{"messages": [], "output": {"role": "assistant"}}], True), ([], False)):
        (tmp_path / "s.jsonl").write_text(
            2 * f"{json.dumps({'run': {'id': '1', 'steps': steps}})}\n", "utf-16"
        )
        assert check_plugin(Reader, sample=str(tmp_path / "s.jsonl")).passed is passed


class OnTheHost:
    """No sandbox at all. It is given only the suite's own fixed commands."""

    def __init__(self, files):
        self.folder = tempfile.TemporaryDirectory()
        for name, content in files.items():
            Path(self.folder.name, name).parent.mkdir(exist_ok=True)
            Path(self.folder.name, name).write_bytes(content)

    def run(self, command):
        done = subprocess.run(["bash", "-c", command], cwd=self.folder.name, capture_output=True)
        out, err = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        return CommandResult(stdout=out, stderr=err, exit_code=done.returncode)

    def close(self):
        self.folder.cleanup()


def test_a_sandbox_that_is_the_host_fails_each_check_of_isolation_and_limits(monkeypatch):
    monkeypatch.setattr(sandboxes, "_SLEEP", 1)
    before = dict(os.environ)
    assert failing(OnTheHost) == [
        "the host is out of sight",
        "there is no network",
        "a hang ends",
        "a flood is cut",
        "odd commands are results too",
    ]
    assert dict(os.environ) == before


def test_a_sandbox_that_is_missing_is_skipped_with_how_to_get_it():
    class Absent(VirtualSandbox):
        missing = staticmethod(lambda: "Install it.")

    [check] = check_plugin(Absent).checks
    assert (check.status, check.detail) == ("skipped", "Install it.")


def idle(policy, trajectories, settings, why_not=None):
    return {}


def peeking(policy, trajectories, settings, why_not=None):
    return registry().load("trainer", "sft")(policy, trajectories, settings)


def on_the_test_split(policy, runner, weights, settings, difficulty):
    list(runner.benchmark.tasks("test", 0))
    policy.set_weights([each * float("nan") for each in policy.parameters()])
    return Stage(name="bad", settings={}, data={}, history=[])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("trainer", "names"),
    [
        (lambda policy: None, ["loads"]),
        (idle, ["it returns a stage", "the weights change", "it moves toward what it is given"]),
        (peeking, ["held out data is not used"]),
        (on_the_test_split, ["the weights change", "held out data is not used"]),
    ],
)
def test_a_flawed_trainer_fails(trainer, names):
    assert failing(trainer) == names
