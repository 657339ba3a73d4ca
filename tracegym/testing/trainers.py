"""The checks of a trainer, which train a tiny model for a few updates."""

import inspect
import json
import math
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tracegym.core.benchmark import Environment
from tracegym.core.checkpoint import Stage
from tracegym.core.errors import TracegymWarning
from tracegym.core.hooks import Lazy
from tracegym.core.registry import Entry
from tracegym.core.settings import DAggerSettings, GRPOSettings, SFTSettings, TrainSettings
from tracegym.core.specs import open_adapter
from tracegym.core.trajectory import Trajectory
from tracegym.rollouts.runner import Runner
from tracegym.rollouts.session import Limits
from tracegym.testing.report import Failed, Skipped, shown
from tracegym.testing.samples import Doors, Scripted, episode, say
from tracegym.testing.subject import Subject

_SHAPES = "(policy, trajectories, settings, why_not) or (policy, runner, weights, settings, difficulty)"
_TAUGHT, _HELD_OUT = "open open open", "SHUT-SHUT-SHUT"


def _heavy(target: str) -> Any:
    """Imported as a plugin is, so that a missing torch names the extra to install."""
    return Entry("trainer", "check", "tracegym", Lazy(target, extra="train")).load()


def _letters(trajectory: Trajectory, environment: Environment) -> float:
    """A reward that even a random model's replies differ in."""
    return float(sum(each.isascii() for step in trajectory.steps for each in step.output.content or ""))


@dataclass
class Training:
    """One call of the trainer."""

    policy: Any
    before: list[Any]
    stage: Any = None
    benchmark: Doors = field(default_factory=Doors)

    @property
    def weights(self) -> list[Any]:
        return [each.detach().clone() for each in self.policy.parameters()]


class Trainer:
    def __init__(self, subject: Subject) -> None:
        self._train = subject.load()
        parameters = inspect.signature(self._train).parameters
        places = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        #: Whether it learns from rewards, as GRPO does, and not from stored runs.
        self.online = places[1:2] == ["runner"] or (len(places) >= 5 and places[1] != "trajectories")
        self._corrected = places[2:3] == ["teacher"]
        try:
            inspect.signature(self._train).bind(*range(5 if self.online else 4))
        except TypeError:
            raise Failed(f"It takes ({', '.join(parameters)}).", f"Take {_SHAPES}.") from None
        self._policy = _heavy("tracegym.trainers.policy:Policy")
        self._model = _heavy("tracegym.testing.tiny:save_tiny_model")(subject.scratch / "model")

    def fresh(self, settings: TrainSettings) -> Training:
        training = Training(self._policy.load(self._model, settings), [])
        training.before = training.weights
        return training

    def train(self, held_out: bool = False) -> Training:
        usual: dict[str, Any] = {"precision": "fp32", "lora_rank": 0, "learning_rate": 1e-3}
        if self.online:
            usual |= {"steps": 2, "tasks_per_step": 2}
            rounds = DAggerSettings(**usual) if self._corrected else GRPOSettings(rollouts=4, **usual)
            signal = Scripted(lambda _: say(_TAUGHT)) if self._corrected else {"letters": 1.0}
            training = self.fresh(rounds)
            runner = Runner(
                training.benchmark,
                training.policy.model,
                open_adapter("plain"),
                limits=Limits(max_turns=1, max_tokens=8),
                rewards={"letters": _letters},
            )
            with warnings.catch_warnings():  # about a random model's replies, which are no fault
                warnings.simplefilter("ignore", TracegymWarning)
                training.stage = self._train(training.policy, runner, signal, rounds, [])
            return training
        runs = [episode(f"taught-{n}", [say(_TAUGHT)]) for n in range(4)]
        runs += [episode(f"held-{n}", [say(_HELD_OUT)]) for n in range(12 * held_out)]
        training = self.fresh(settings := SFTSettings(epochs=3, batch_size=4, **usual))
        training.stage = self._train(
            training.policy, runs, settings, lambda run: "held out" if run.id.startswith("held") else None
        )
        return training

    @cached_property
    def once(self) -> Training:
        return self.train()


def it_returns_a_stage(trainer: Trainer) -> None:
    remedy = "Return a tracegym.core.checkpoint.Stage, with values that JSON can hold."
    if not isinstance(stage := trainer.once.stage, Stage):
        raise Failed(f"It returned {shown(stage)}.", remedy)
    try:
        json.loads(stage.model_dump_json())
    except ValueError as error:
        raise Failed(f"Its stage cannot be saved: {error}", remedy) from None


def the_weights_change(trainer: Trainer) -> None:
    if not math.isfinite(moved := _distance(trainer.once.before, trainer.once.weights)):
        raise Failed(
            "The weights are no longer finite.", "Clip the gradient, and look for a division by zero."
        )
    if not moved:
        raise Failed(
            "The weights are as they were.", "Step policy.optimiser() inside policy.model.updating()."
        )


def it_moves_toward_what_it_is_given(trainer: Trainer) -> str:
    if trainer.online:
        raise Skipped("Two rounds on a random model are too few to show a reward rise.")
    untrained = trainer.fresh(TrainSettings(precision="fp32", lora_rank=0))
    before, after = _loss(untrained.policy), _loss(trainer.once.policy)
    if not after < before:
        raise Failed(
            f"The loss on a taught reply went from {before:.3f} to {after:.3f}.",
            "Minimise the negative log-probability of the replies.",
        )
    return f"The loss on a taught reply fell from {before:.2f} to {after:.2f}."


def held_out_data_is_not_used(trainer: Trainer) -> None:
    if trainer.online:
        if "test" in trainer.once.benchmark.splits_asked:
            raise Failed(
                "It drew tasks from the test split.", "Draw with tracegym.core.benchmark.training_tasks."
            )
        return
    usual, among = trainer.once, trainer.train(held_out=True)
    moved = _distance(usual.before, usual.weights)
    # Not equality: a trainer need not repeat to the last bit.
    if _distance(usual.weights, among.weights) > moved / 2:
        raise Failed(
            "Adding runs for which `why_not` gives a reason changed what it learnt.",
            "Skip each trajectory for which why_not(trajectory) is not None, and seed with settings.seed.",
        )


def _distance(first: list[Any], second: list[Any]) -> float:
    return math.sqrt(sum(float(((one - other) ** 2).sum()) for one, other in zip(first, second, strict=True)))


def _loss(policy: Any) -> float:
    [step] = episode("taught-0", [say(_TAUGHT)]).steps
    example = _heavy("tracegym.trainers.trees:Example")
    [tree] = policy.pack([example(*policy.model.chat.example(step.messages, step.tools, step.output))])
    return float(-policy.logprobs(tree).detach().mean())


prepare = Trainer
CHECKS = [it_returns_a_stage, the_weights_change, it_moves_toward_what_it_is_given, held_out_data_is_not_used]
