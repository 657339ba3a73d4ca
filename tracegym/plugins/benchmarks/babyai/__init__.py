"""babyai: the five BabyAI-Text tasks of BALROG, in which an agent is told what it sees of a grid."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import cycle

from tracegym.core.benchmark import Benchmark, Environment, Transition
from tracegym.core.message import Message
from tracegym.core.trajectory import Task
from tracegym.plugins.benchmarks.babyai.expert import next_reply
from tracegym.plugins.benchmarks.babyai.level import Level
from tracegym.plugins.benchmarks.babyai.logs import TIERS, read_logs
from tracegym.plugins.benchmarks.seed_ranges import seeds_of

#: In the order of minigrid's numbers for them.
ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")


class BabyAI(Benchmark):
    """A task's id is its kind and its seed, as in `goto/17`."""

    system_prompt = ""
    #: The longest of the level's own limits.
    max_turns = 128

    def __init__(self, logs: str = "") -> None:
        """`logs` are folders of BALROG's results, with commas between. Their episodes are the test split."""
        folders = filter(None, map(str.strip, logs.split(",")))
        self._logged = dict.fromkeys((log.kind, log.seed) for each in folders for log in read_logs(each))

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        drawn = zip(cycle(TIERS), seeds_of(split, seed))
        episodes = (each for each in drawn if each not in self._logged)
        for kind, number in self._logged if self.ends(split) else episodes:
            yield Task(id=f"{kind}/{number}", family=kind, difficulty=TIERS[kind], split=split)

    def ends(self, split: str) -> bool:
        return split == "test" and bool(self._logged)

    def open(self, task: Task) -> Environment:
        level, rewards = _level(task.id), list[float]()

        def step(reply: str) -> Transition:
            _, reward, ended, out_of_steps, _ = level.step(ACTIONS.index(action_in(reply)))
            rewards.append(reward)
            return Transition(level.observation(), reward, done=ended or out_of_steps)

        return Environment(observation=f"{level.mission}\n{level.observation()}", step=step, state=rewards)

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        return any(reward > 0 for reward in environment.state)

    def fingerprint(self, task: Task) -> str:
        return _level(task.id).layout()

    def advise(self, task: Task, messages: Sequence[Message]) -> str:
        observations = [each.content or "" for each in messages if each.role == "user"]
        actions = [action_in(each.content or "") for each in messages if each.role == "assistant"]
        return next_reply(_mission(task.id), observations, actions)


def action_in(reply: str) -> str:
    """Its last line. As under BALROG, anything but an action goes forward."""
    line = reply.strip().rpartition("\n")[2].strip()
    return line if line in ACTIONS else "go forward"


def _level(id: str) -> Level:
    kind, _, seed = id.partition("/")
    return Level(kind, int(seed))


@lru_cache(4096)
def _mission(id: str) -> str:
    return str(_level(id).mission)
