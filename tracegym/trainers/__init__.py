"""Registers the built-in trainers."""

from tracegym.core.hooks import Lazy, Offers, hookimpl


@hookimpl
def tracegym_trainers() -> Offers:
    return {
        "sft": Lazy("tracegym.trainers.sft.train:train", "Imitate stored trajectories.", "train"),
        "dagger": Lazy("tracegym.trainers.dagger:train", "Learn from a teacher's corrections.", "train"),
        "grpo": Lazy(
            "tracegym.trainers.grpo.train:train", "Learn from rewards, with the agent in the loop.", "train"
        ),
    }
