"""minictf: seeded, made-up capture-the-flag puzzles, solved with a shell."""

import base64
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from tracegym.core.benchmark import Benchmark, Environment, ExpertScript
from tracegym.core.errors import InputError
from tracegym.core.message import Message, ToolCall
from tracegym.core.protocols import Sandbox
from tracegym.core.registry import registry
from tracegym.core.trajectory import SPLITS, Task
from tracegym.plugins.benchmarks.minictf.expert import next_move, solve
from tracegym.plugins.benchmarks.minictf.families import Choice, choose, tier
from tracegym.plugins.benchmarks.minictf.parts import Puzzle, tgz
from tracegym.plugins.benchmarks.minictf.puzzles import FAMILIES, generate
from tracegym.plugins.benchmarks.minictf.trails import Trail
from tracegym.plugins.benchmarks.shell import shell_tool

#: Tokens are the cost of training, and a stray `cat` of an archive would spend thousands.
MAX_OUTPUT = 400


class MiniCTF(Benchmark):
    """A family is a chain of skills, and a longer chain has a higher tier."""

    system_prompt = "Use the shell. Reply with the flag."
    sandbox: str = "virtual"
    # For a subclass that has an `__init__` of its own.
    _choice = Choice()

    def __init__(self, options: str = "") -> None:
        """`options` are `basic`, `hold_out=NAME` and `only=NAME`, with commas between."""
        self._choice = choose(options)

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        """A task's id, `split/seed/family/number`, fixes its prompt, files and flag under any options."""
        if split not in SPLITS:
            raise InputError(f"minictf has no split {split!r}. Choose from {', '.join(SPLITS)}.")
        families = self._choice.of(split)
        for number in count():
            for family in families:
                made = (generate if family in FAMILIES else Trail)(split, seed, family, number)
                yield Task(
                    id=f"{split}/{seed}/{family}/{number}",
                    prompt=made.prompt,
                    family=family,
                    difficulty=tier(family),
                    split=split,
                )

    def puzzle(self, task: Task) -> Puzzle:
        split, seed, family, number = task.id.split("/")
        key = split, int(seed), family, int(number)
        return generate(*key) if family in FAMILIES else Trail(*key).build()

    def open(self, task: Task) -> Environment:
        puzzle = self.puzzle(task)
        sandbox: Sandbox = registry().load("sandbox", self.sandbox)(puzzle.files)
        tools = [shell_tool(sandbox, MAX_OUTPUT)]
        if puzzle.replies:
            tools.append(_service_tool(puzzle, sandbox))
        return Environment(tools=tools, close=sandbox.close, milestones=puzzle.milestones)

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        """The answer must hold the flag, and nothing else that looks like a guess at it."""
        flag = self.puzzle(task).flag
        return flag in answer and "{" not in answer.replace(flag, "")

    def fingerprint(self, task: Task) -> str:
        return self.puzzle(task).fingerprint()

    def expert(self, task: Task) -> ExpertScript:
        return solve(task.prompt)

    def advise(self, task: Task, messages: Sequence[Message]) -> ToolCall | str | None:
        """None where the student has spoilt the files, so that the script would end on a wrong answer."""
        move = next_move(task.prompt, messages)
        return None if isinstance(move, str) and not self.verify(task, Environment(), move) else move


def _service_tool(puzzle: Puzzle, sandbox: Sandbox) -> Callable[[str], str]:
    """One wrong code shuts the service for the episode, so trying every lane's code does not work."""
    shut = threading.Event()

    def service(request: str) -> str:
        """Ask the service."""
        request = " ".join(request.lower().split())
        if re.fullmatch(r"open [a-z]+_[a-z]+", request) and request not in puzzle.replies:
            shut.set()
        if shut.is_set():
            return "Wrong code. The service has shut."
        if files := puzzle.locked.get(request):
            result = sandbox.run(f"echo {base64.b64encode(tgz(files)).decode()} | base64 -d | tar -xzf -")
            if result.exit_code:
                return f"The code is right, but the files could not be saved: {result.stderr[:200]}"
        return puzzle.replies.get(request, "Not found. Try list NAME, get ID or open CODE (one try).")

    return service
