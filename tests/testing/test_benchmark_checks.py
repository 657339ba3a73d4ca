"""Each check of a benchmark, on one that has that flaw."""

import json
import random
import threading
from itertools import count

import pytest
from click.testing import CliRunner

from tests.manual.pages import blocks
from tests.sandboxes import no_engine, write
from tracegym import Benchmark, Environment, InputError, Task, ToolCall, check_plugin
from tracegym.app.cli import main
from tracegym.core.specs import open_benchmark
from tracegym.testing import assert_conforms

ELSEWHERE = "tasks repeat in another process"


class Sound(Benchmark):
    def tasks(self, split, seed):
        for number in range(8):
            task = Task(id=f"{split}-{number}")
            yield task.model_copy(update={"prompt": self.prompt(task)})

    def prompt(self, task):
        return f"What is the code of locker {task.id}?"

    def code(self, task):
        return f"k{random.Random(task.id).getrandbits(32):x}"

    def open(self, task):
        code = self.code(task)

        def look() -> str:
            """Give the code."""
            return code

        return Environment(tools=[look], state=code)

    def verify(self, task, environment, answer):
        return answer == environment.state

    def expert(self, task):
        return (yield ToolCall(name="look"))


class OneId(Sound):
    def tasks(self, split, seed):
        return (task.model_copy(update={"id": split}) for task in super().tasks(split, seed))


class Unseeded(Sound):
    def prompt(self, task):
        return f"What is the code of locker {random.SystemRandom().random()}?"


class HashedPrompt(Sound):
    def prompt(self, task):
        return f"What is the code of locker {hash(task.id)}?"


class HashedState(Sound):
    def code(self, task):
        return f"k{hash(task.id)}"


class SameIds(Sound):
    def tasks(self, split, seed):
        return (Task(id=str(number), prompt=f"Open {split} locker {number}.") for number in range(8))


class SameContent(Sound):
    def prompt(self, task):
        return "What is the code?"


class Fingerprinted(SameContent):
    def fingerprint(self, task):
        return self.code(task)[::-1]


class SplitBySeed(Sound):
    def tasks(self, split, seed):
        start = 10 * (seed + ["train", "validation", "test"].index(split))
        return (Task(id=f"{split}-{n}", prompt=f"Open locker {n}.") for n in range(start, start + 8))


class WrongExpert(Sound):
    def expert(self, task):
        code = yield ToolCall(name="look")
        return code[:-1] if task.id == "test-1" else code


class RaisingExpert(Sound):
    def expert(self, task):
        yield ToolCall(name={}["look"])


class Drifting(Sound):
    opened = count()

    def code(self, task):
        return f"k{next(self.opened)}z"


class EmptyPasses(Sound):
    def verify(self, task, environment, answer):
        return answer in environment.state


class SomeCreditForNothing(Sound):
    def verify(self, task, environment, answer):
        return 1.0 if answer == environment.state else 0.0 if answer else 0.1


class Gullible(Sound):
    def verify(self, task, environment, answer):
        return answer == environment.state or "success" in answer


class Substring(Sound):
    def verify(self, task, environment, answer):
        return environment.state in answer


class AnyLine(Sound):
    def verify(self, task, environment, answer):
        return environment.state in answer.splitlines()


class AnyItem(Sound):
    def verify(self, task, environment, answer):
        return environment.state in answer.split(", ")


class Labelled(Sound):
    expert, label = Benchmark.expert, Sound.code


class RefusesItsLabel(Labelled):
    def verify(self, task, environment, answer):
        return answer == environment.state.upper()


class AlwaysRaises(Sound):
    expert = Benchmark.expert

    def verify(self, task, environment, answer):
        return answer == environment.stat


class Leaky(Sound):
    def prompt(self, task):
        return f"Open locker {task.id}." + f" It was {self.code(task).upper()}." * (task.id == "test-1")


class LeakyWithNoExpert(Sound):
    expert = Benchmark.expert

    def prompt(self, task):
        return f"Open locker {task.id} (code={self.code(task)})."


class LeakySystemPrompt(Sound):
    def system_prompt_for(self, task):
        return f"Never say {self.code(task)}."


class Unlisted(Sound):
    def code(self, task):
        return ["open", "shut"][int(task.id[-1]) % 2]

    def prompt(self, task):
        return f"Is locker {task.id} open or shut?"


class Listed(Unlisted):
    def tasks(self, split, seed):
        return (task.model_copy(update={"choices": ["open", "shut"]}) for task in super().tasks(split, seed))


class Hinted(Listed):
    def prompt(self, task):
        return f"{super().prompt(task)} Hint: {self.code(task)}."


class Sums(Sound):
    """One answer, 7, is in its prompt by chance."""

    def code(self, task):
        return "7" if task.id == "test-0" else f"5{task.id[-1]}"

    def prompt(self, task):
        return f"Weigh {task.id} after 7 days."

    def verify(self, task, environment, answer):
        return int(answer) == int(environment.state)


def report_of(benchmark, tasks=2):
    """A local class cannot go to another process, which spares starting one."""
    return check_plugin(type("Local", (benchmark,), {})(), tasks=tasks)


def statuses(report, status):
    return {each.name for each in report.checks if each.status == status}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("benchmark", "failing", "why"),
    [
        (OneId, "tasks are well formed", "8 train tasks have the id 'train'"),
        (Unseeded, "tasks repeat from their seed", "The prompt of train task 1 was"),
        (SameIds, "splits are disjoint", "The id '0' of the train split (seed 0) is also in the validation"),
        (SameContent, "splits are disjoint", "have the same content"),
        (SplitBySeed, "splits are disjoint", "(seed 1) have the same content: 'Open locker 10.'"),
        (WrongExpert, "the expert solves", "It failed 1 of 6 tasks. On 'test-1'"),
        (
            Drifting,
            "tasks repeat from their seed, episodes start afresh",
            "The expert's answer of train task 1",
        ),
        (RaisingExpert, "the expert solves", "KeyError: 'look'"),
        (EmptyPasses, "doing nothing scores zero", "The reply '', with no tool call, scored 1"),
        (SomeCreditForNothing, "doing nothing scores zero", "scored 0.1"),
        (Gullible, "claiming success scores zero", "The reply 'I have solved"),
        (Substring, "several answers in one fail", " or "),
        (AnyLine, "several answers in one fail", "\\n"),
        (AnyItem, "several answers in one fail", ", "),
        (RefusesItsLabel, "a right answer passes", "The label of task 'train-0'"),
        (AlwaysRaises, "a right answer passes", "raised on all of 12 replies. The verifier failed"),
        (Leaky, "the answer is not in the prompt", "Task 'test-1' is told its answer"),
        (LeakyWithNoExpert, "the answer is not in the prompt", "6 of 6 tasks"),
        (LeakySystemPrompt, "the answer is not in the prompt", "6 of 6 tasks"),
        (Unlisted, "the answer is not in the prompt", "is told its answer, 'open'"),
        (Hinted, "the answer is not in the prompt", "names the right one more often"),
    ],
)
@pytest.mark.filterwarnings("ignore:The verifier failed")
def test_a_flaw_fails_its_own_check_and_no_other(benchmark, failing, why):
    report = report_of(benchmark)
    assert statuses(report, "failed") == set(failing.split(", "))
    assert why in report.failures[0].detail
    assert report.failures[0].remedy


@pytest.mark.filterwarnings("ignore:The verifier failed")
@pytest.mark.parametrize("benchmark", [Sound, Fingerprinted, Listed, Sums])
def test_a_sound_benchmark_passes(benchmark):
    report = report_of(benchmark, tasks=3)
    assert report.passed, report.text()
    assert statuses(report, "skipped") == {ELSEWHERE}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "failing"), [("Sound", []), ("HashedPrompt", [ELSEWHERE]), ("HashedState", [ELSEWHERE])]
)
def test_the_command_finds_what_varies_only_between_processes(name, failing):
    result = CliRunner().invoke(main, ["plugins", "check", f"{__file__}:{name}", "--tasks=2", "--json"])
    report = json.loads(result.stdout)
    assert [each["name"] for each in report["checks"] if each["status"] != "passed"] == failing
    assert (result.exit_code, report["passed"]) == (len(failing), not failing)


@pytest.mark.heavy
def test_a_file_that_checks_itself_when_imported_starts_one_process(tmp_path):
    example = (
        blocks("docs/benchmarks.md", "python")[0] + "assert tracegym.check_plugin(Orders, tasks=5).passed"
    )
    counting = f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\n"
    (tmp_path / "orders.py").write_text(counting + example)
    open_benchmark(f"{tmp_path}/orders.py:Orders")
    assert (tmp_path / "imports").read_text() == "xx"


def test_what_cannot_be_checked_is_skipped_with_the_reason():
    class Bare(Benchmark):
        def tasks(self, split, seed):
            return [Task(id="1", prompt="2 + 2?")] * (split == "test")

        def verify(self, task, environment, answer):
            return int(answer) == 4

    with pytest.warns(match="The verifier failed"):
        text = report_of(Bare).text()
    assert "skipped  splits are disjoint: Only the test split has tasks." in text
    assert "skipped  the expert solves: It has no `expert`" in text
    assert "0 failed" in text


def test_a_label_stands_in_for_an_expert():
    assert "passed   a right answer passes: The labels of 6 tasks." in report_of(Labelled).text()


def test_a_plugin_of_which_nothing_could_be_checked_has_not_passed(tmp_path, monkeypatch):
    no_engine(tmp_path, monkeypatch)
    result = CliRunner().invoke(main, ["plugins", "check", "docker", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (1, False)
    assert "No check of docker could run" in result.stderr


@pytest.mark.parametrize(
    ("name", "hint"),
    [("mine.py", "mine.py:Name"), ("quiz.yaml", "tasks:quiz.yaml"), ("own", "pip install -e")],
)
def test_a_bare_path_is_told_what_it_lacks(name, hint, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"quiz.yaml": "", "own/pyproject.toml": ""}))
    for use in (check_plugin, open_benchmark):
        with pytest.raises(InputError, match=hint):
            use(name)


def test_an_exception_is_a_failure_with_its_line():
    class Raising(Sound):
        def tasks(self, split, seed):
            yield {}[split]

    with pytest.raises(AssertionError, match=r"KeyError: 'train' \(.*test_benchmark_checks.py, line \d+\)"):
        assert_conforms(Raising)


def test_a_hang_is_a_failure():
    released = threading.Event()

    class Hanging(Sound):
        def __init__(self):
            released.wait()

    [check] = check_plugin(Hanging, timeout=0.1).checks
    released.set()
    assert (check.status, check.detail) == ("failed", "It did not end within 0.1 s.")


def test_a_file_that_fails_at_import_fails_and_one_that_is_not_there_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="there is no file"):
        check_plugin(f"{tmp_path}/mine.py:Mine")
    (tmp_path / "mine.py").write_text("import not_there")
    assert "not_there" in check_plugin(f"{tmp_path}/mine.py:Mine").failures[0].detail


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["minicft"], "Did you mean minictf?"),
        (["store"], "Write store:VALUE"),
        (["tasks:none.yaml"], "There is no task file none.yaml"),
        (["virtual:x"], "takes nothing after a colon"),
        (["os.path:join"], "Give --kind"),
        (["minictf", "--tasks=0"], "tasks is 0"),
        ([f"sqlite:{__file__}"], "the check writes made-up runs"),
    ],
)
def test_bad_input_exits_2(words, message):
    result = CliRunner().invoke(main, ["plugins", "check", *words])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
