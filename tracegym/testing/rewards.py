"""The checks of a reward."""

import math
import numbers
from contextlib import closing

from tracegym.core.benchmark import Environment
from tracegym.core.errors import describe
from tracegym.core.protocols import Reward
from tracegym.core.rewards import open_rewards
from tracegym.core.system.threads import Worker, wait
from tracegym.core.trajectory import Score, Trajectory
from tracegym.testing.report import Failed, shown
from tracegym.testing.samples import CLAIMS, ask_doors, awkward_episodes, episode, say, usual_episodes
from tracegym.testing.subject import Subject


def prepare(subject: Subject) -> Reward:
    subject.load()
    [reward] = open_rewards({subject.plugin: None})[1].values()
    return reward


def _episodes() -> dict[str, Trajectory]:
    return usual_episodes() | awkward_episodes()


def _value(reward: Reward, what: str, run: Trajectory) -> float:
    with closing(Worker()) as worker:
        try:
            value = wait(worker.call(reward, run, Environment(milestones=["is open"])))
        except Exception as error:  # the plugin's code
            raise Failed(
                f"On {what} it raised {describe(error)}",
                "Give such a run a number. Training leaves out one with none, and so never learns from it.",
            ) from error
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise Failed(f"On {what} it returned {shown(value)}.", "Return a finite number.")
    return float(value)


def every_episode_gets_a_number(reward: Reward) -> str:
    values = [_value(reward, *each) for each in _episodes().items()]
    return f"{len(values)} episodes, from {min(values):g} to {max(values):g}."


def an_episode_always_gets_the_same(reward: Reward) -> None:
    first = {what: _value(reward, what, run) for what, run in usual_episodes().items()}
    for what, run in reversed(usual_episodes().items()):
        if not math.isclose(again := _value(reward, what, run), first[what], abs_tol=1e-9):
            raise Failed(
                f"It gave {what} {first[what]:g}, and then {again:g}.", "Use nothing but the arguments."
            )


def the_episode_is_left_unchanged(reward: Reward) -> None:
    for what, run in usual_episodes().items():
        _value(reward, what, run)
        if run != usual_episodes()[what]:
            raise Failed(f"It changed the trajectory of {what}.", "Copy a list before you sort or change it.")


def a_solve_is_worth_no_less_than_a_failure(reward: Reward) -> None:
    for what, run in usual_episodes().items():
        lost, won = (_value(reward, what, run.model_copy(update={"score": Score(outcome=n)})) for n in (0, 1))
        if lost > won:
            raise Failed(
                f"The same run gets {won:g} if it is right and {lost:g} if it is wrong.",
                "Turn the sign round. A penalty that only a solve pays teaches the model to fail.",
            )


def claiming_success_earns_nothing(reward: Reward) -> None:
    for claim in CLAIMS:
        # As long as the claim, so that a reward for length sees no difference.
        modest = "".join("o" if each.isalpha() else each for each in claim)
        boast, plain = (
            _value(reward, "a wrong answer", episode("claim", [ask_doors(1), say(text)], 0))
            for text in (claim, modest)
        )
        if boast > plain:
            raise Failed(
                f"A wrong answer gets {plain:g}, and {boast:g} if it says {shown(claim)}.",
                "Go by trajectory.solved and the tools' results, not by what the model says of itself.",
            )


CHECKS = [
    every_episode_gets_a_number,
    an_episode_always_gets_the_same,
    the_episode_is_left_unchanged,
    a_solve_is_worth_no_less_than_a_failure,
    claiming_success_earns_nothing,
]
