"""gym:ID, a benchmark of any Gymnasium environment whose observations and actions are text."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import yaml

from tracegym.core.benchmark import Benchmark, Environment, Transition
from tracegym.core.errors import InputError, describe, warn
from tracegym.core.trajectory import Task
from tracegym.plugins.benchmarks.seed_ranges import seeds_of

#: Where environments say, in `info`, whether an episode was a success.
_VERDICTS = ("is_success", "success", "won")
#: How environments refuse an action. Their spaces say little of which texts they know.
_REFUSALS = (ValueError, KeyError, AssertionError, gymnasium.error.InvalidAction)
_USUAL_TURNS = 100
_NUMERIC = (
    gymnasium.spaces.Box,
    gymnasium.spaces.Discrete,
    gymnasium.spaces.MultiBinary,
    gymnasium.spaces.MultiDiscrete,
    gymnasium.spaces.Dict,
    gymnasium.spaces.Tuple,
)


class Gym(Benchmark):
    """A task is a seed. The whole reply is the action."""

    system_prompt = "Reply with your next action, and nothing else."

    def __init__(self, spec: str = "") -> None:
        """`spec` is `ID` or `module:ID`, then any `name=value` for `gymnasium.make`, with commas between."""
        self._id, *options = (each.strip() for each in spec.split(","))
        if not self._id or not all("=" in each for each in options):
            raise InputError(
                "Write gym:ID or gym:module:ID, then any options, as in gym:maze:Maze-v0,size=5."
            )
        try:
            self._options = {
                name: yaml.safe_load(text) for name, text in (each.split("=", 1) for each in options)
            }
            with redirect_stdout(sys.stderr):  # many greet their user on import
                env = self._make()
            with closing(env):
                first, _ = env.reset(seed=0)
        except Exception as error:  # the environment's code
            known = isinstance(error, gymnasium.error.UnregisteredEnv)
            remedy = f" If a package registers it, write gym:PACKAGE:{self._id}." if known else ""
            raise InputError(f"Cannot start the environment {self._id}: {describe(error)}{remedy}") from error
        actions = getattr(env, "action_space", None)
        if not isinstance(first, str) or isinstance(actions, _NUMERIC):
            raise InputError(
                f"{self._id} is not played in text: it observes a {type(first).__name__}, and acts in "
                f"{actions}. Register it with a wrapper that gives and takes strings."
            )
        self.max_turns = (env.spec and env.spec.max_episode_steps) or _USUAL_TURNS

    def tasks(self, split: str, seed: int) -> Iterator[Task]:
        return (Task(id=f"{self._id}/{each}", split=split) for each in seeds_of(split, seed))

    def open(self, task: Task) -> Environment:
        game = _Game(env := self._make())
        try:
            game.observation = env.reset(seed=int(task.id.rpartition("/")[2]))[0]
        except BaseException:
            env.close()
            raise
        return Environment(observation=game.observation, step=game.step, state=game, close=env.close)

    def verify(self, task: Task, environment: Environment, answer: str) -> bool:
        game: _Game = environment.state
        return game.solved

    def _make(self) -> Any:
        # The checker warns of each text outside its space's letters, which by default lack even the blank.
        return gymnasium.make(self._id, disable_env_checker=True, **self._options)


@dataclass
class _Game:
    env: Any
    observation: str = ""
    solved: bool = False
    rewards: list[float] = field(default_factory=list)

    def step(self, reply: str) -> Transition:
        action = reply.strip()
        try:
            result = self.env.step(action)
        except _REFUSALS as error:
            warn(f"The environment raised {type(error).__name__}, which is taken for an unknown action.")
            return Transition(f"That is not an action ({describe(error):.200}).\n{self.observation}")
        # Some Gymnasium environments still give Gym's four values, with no `truncated`.
        self.observation, reward, ended, *truncated, info = result
        self.rewards.append(float(reward))
        self.solved = self._verdict(bool(ended), info or {})
        return Transition(self.observation, float(reward), done=bool(ended or any(truncated)))

    def _verdict(self, ended: bool, info: Mapping[str, Any]) -> bool:
        if (key := next((each for each in _VERDICTS if each in info), None)) is not None:
            return bool(info[key])
        if self.env.spec and self.env.spec.reward_threshold is not None:
            return bool(sum(self.rewards) >= self.env.spec.reward_threshold)
        return ended and self.rewards[-1] > 0
