"""A benchmark under check: its sample of tasks, and real episodes on them."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from tracegym.core.benchmark import Benchmark
from tracegym.core.errors import InputError
from tracegym.core.protocols import Model
from tracegym.core.specs import open_adapter, open_benchmark, open_model
from tracegym.core.trajectory import SPLITS, Task, Trajectory
from tracegym.plugins.models.expert import has_advice
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import Scripted, say
from tracegym.testing.subject import Subject

_MOST_TURNS = 200
#: For which one reply is repeated in a step-by-step environment.
_IDLE_TURNS = 5
_AT_ONCE = 4


@dataclass
class _Reply(Scripted):
    #: So that no recorded tools are asked for.
    answers_alone: bool = True


class Trial:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.settings = subject, subject.settings
        target = subject.load()
        if not issubclass(target if isinstance(target, type) else type(target), Benchmark):
            if isinstance(target, type) or not callable(target):
                raise Failed(f"{shown(target)} is not a benchmark.", "Subclass tracegym.Benchmark.")
        elif missing := getattr(target, "__abstractmethods__", None):
            raise Failed(f"It has no method {' or '.join(sorted(missing))}.", "Define `tasks` and `verify`.")
        self.benchmark = self.another()

    def another(self) -> Benchmark:
        """Made anew, unless the object itself was given."""
        return open_benchmark(self.subject.plugin, self.settings.sandbox)

    @cached_property
    def listed(self) -> dict[str, list[Task]]:
        """The start of each split that has tasks."""
        found = listing(self.benchmark, self.settings.seed, 10 * self.settings.tasks)
        if not found:
            list(islice(self.benchmark.tasks("test", self.settings.seed), 1))  # its own error says most
            raise Failed("No split has a task.", "Yield tracegym.Task objects from `tasks`.")
        return found

    @cached_property
    def sample(self) -> list[Task]:
        """The tasks to run: as many of each split, with its families taking turns."""
        chosen, reason = list[Task](), None
        for tasks in self.listed.values():
            turns: dict[object, list[Task]] = {}
            for task in tasks:
                if why := self.benchmark.unavailable(task):
                    reason = why
                else:
                    turns.setdefault((task.family, task.difficulty), []).append(task)
            ranked = sorted((pair for each in turns.values() for pair in enumerate(each)), key=lambda p: p[0])
            chosen += [task for _, task in ranked[: self.settings.tasks]]
        if not chosen:
            raise Skipped(f"No task can run here. {reason}")
        return chosen

    @cached_property
    def expert_runs(self) -> list[Trajectory]:
        """Of the tasks for which there is an expert."""
        return play_expert(self.benchmark, self.sample)

    @cached_property
    def idle_runs(self) -> list[Trajectory]:
        return self.reply(self.sample, lambda task: "")

    @cached_property
    def is_stepwise(self) -> bool:
        """Only there is an agent that calls no tool asked twice."""
        return any(len(run.steps) > 1 for run in self.idle_runs)

    @cached_property
    def observes(self) -> bool:
        """Whether its environments tell the agent more than the tasks do."""
        return all(
            run.task and run.steps and (run.steps[0].messages[-1].content or "") != run.task.text
            for run in self.idle_runs
        )

    @cached_property
    def answers(self) -> list[tuple[Task, list[str]]]:
        """Each task with what is known to be right: its label, and the answer of an expert that solved it."""
        solved = [(run.task, run.answer) for run in self.expert_runs if run.solved]
        solved = [] if self.is_stepwise else solved  # there the last reply is only an action
        found = []
        for task, run in zip(self.sample, self.idle_runs, strict=True):
            known = [run.score and run.score.answer, *(answer for each, answer in solved if each is task)]
            found.append((task, list(dict.fromkeys(each for each in known if each and each.strip()))))
        return found

    def reply(self, tasks: Sequence[Task], text: Callable[[Task], str]) -> list[Trajectory]:
        """The episodes of an agent that calls no tool."""
        runs = _play(
            self.benchmark, _Reply(lambda asked: say(text(asked.task or tasks[0]))), tasks, _IDLE_TURNS
        )
        for task, run in zip(tasks, runs, strict=True):
            if run.status == "infra_error":
                raise Failed(f"Task {task.id!r} did not run. {run.error}", "Correct what raises this.")
        return runs


def listing(benchmark: Benchmark, seed: int, count: int) -> dict[str, list[Task]]:
    found = {}
    for split in SPLITS:
        try:
            tasks = list(islice(benchmark.tasks(split, seed), count))
        except InputError:  # how a benchmark says that it has no such split
            continue
        for odd in (each for each in tasks if not isinstance(each, Task)):
            raise Failed(f"`tasks` gave {shown(odd)}.", "Yield tracegym.Task objects.")
        if tasks:
            found[split] = tasks
    return found


def play_expert(benchmark: Benchmark, tasks: Sequence[Task]) -> list[Trajectory]:
    """Leaves out the tasks that have no expert. One that raises gives an unsolved run."""
    tasks = [task for task in tasks if not benchmark.unavailable(task) and _has_expert(benchmark, task)]
    turns = max(_MOST_TURNS, benchmark.max_turns)
    return _play(benchmark, open_model("expert", benchmark), tasks, turns) if tasks else []


def _has_expert(benchmark: Benchmark, task: Task) -> bool:
    if has_advice(benchmark):
        return True
    try:
        if isinstance(script := benchmark.expert(task), Generator):
            next(script, None)
    except Exception as error:  # noqa: BLE001 - any other shows again in the run
        return not isinstance(error, NotImplementedError)
    return True


def _play(benchmark: Benchmark, model: Model, tasks: Sequence[Task], turns: int) -> list[Trajectory]:
    limits = Limits(max_turns=turns)
    runner = Runner(benchmark, model, open_adapter("plain"), limits=limits, concurrency=_AT_ONCE)
    return runner.run_all((task, 0) for task in tasks)
