"""A user's benchmark, agents and rewards. Workers import this file, so it imports no torch."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import tracegym
from tracegym import Environment, Task
from tracegym.plugins.sandboxes.bubblewrap import BubblewrapSandbox
from tracegym.plugins.sandboxes.docker import DockerSandbox

#: It cannot be pickled, as the clients at the top of real apps cannot.
LOCK = threading.Lock()


class Doubling(tracegym.Benchmark):
    """It learns each answer only as the task is drawn."""

    finite = True

    def __init__(self):
        self.answers = {}

    def tasks(self, split, seed):
        for number in range(4):
            self.answers[task := f"{split}{seed}-{number}"] = str(2 * number)
            yield Task(id=task, prompt=str(number), split=split)

    def open(self, task):
        def double(n: int) -> int:
            """Double a number."""
            self.during(task)
            with LOCK:
                return 2 * n

        return Environment(tools=[double], state=os.getpid())

    def during(self, task):
        """Called in the middle of each episode."""

    def verify(self, task, environment, answer):
        return answer == self.answers[task.id]


class Stalling(Doubling):
    """The first call for task 2 writes its process id to `report`, and never returns."""

    def __init__(self, report):
        super().__init__()
        self.report = Path(report)

    def during(self, task):
        if task.prompt == "2" and not self.report.exists():
            self.report.with_suffix(".draft").write_text(str(os.getpid()))
            self.report.with_suffix(".draft").rename(self.report)
            self.stall()

    def stall(self):
        time.sleep(600)


class Sandboxed(Stalling):
    """It stalls in a sandbox, in a process that has the report's path on its command line."""

    kind = BubblewrapSandbox

    def stall(self):
        self.kind({}, seconds=600).run(f"exec -a {self.report}'-'sleeper sleep 600")


class Contained(Sandboxed):
    """`path` leads to the stand-in for the `docker` command."""

    kind = DockerSandbox

    def __init__(self, report, path):
        super().__init__(report)
        self.path = path

    def stall(self):
        os.environ["PATH"] = self.path
        super().stall()


class Fatal(Doubling):
    def during(self, task):
        if task.prompt == "2":
            os.kill(os.getpid(), signal.SIGKILL)


class Reporting(Doubling):
    def open(self, task):
        def double(n: int) -> dict:
            """Say where this runs."""
            variables = {name: os.environ.get(name) for name in ("RANK", "MASTER_ADDR", "HOME")}
            return {"pid": os.getpid(), "torch": "torch" in sys.modules, **variables}

        return Environment(tools=[double])


def reviewed(ctx):
    """Two roles and two tools of its own. A thread of its own calls the model."""
    from concurrent.futures import ThreadPoolExecutor

    from langchain.agents import create_agent
    from langchain_core.tools import tool

    @tool
    def look() -> str:
        """Look."""
        return "a wall"

    @tool
    def wipe() -> str:
        """Wipe a disk."""
        raise AssertionError("it ran")

    agent = create_agent(ctx.model("langchain"), [*ctx.tools("langchain", own=[look]), wipe])
    draft = agent.invoke({"messages": [("user", ctx.task.prompt)]})["messages"][-1].content
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ctx.model("langchain", role="editor").invoke, draft).result()


class Reviewer:
    name = "reviewer"

    async def complete(self, request):
        return tracegym.Step.answering(request, tracegym.Message(role="assistant", content="```\nGo.\n```"))


def lenient(task, answer, label):
    if task.prompt == "0":
        raise ValueError("no verdict")
    return True


def process(trajectory, environment):
    return environment.state


def noise(trajectory):
    return sum(trajectory.steps[0].tokens.completion) % 5
