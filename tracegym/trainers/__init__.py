"""Changes a model's weights or its prompt, and writes the result as a checkpoint.

A trainer of your own uses `policy`, `trees` and `examples`. The built-in ones are `sft`, `dagger` and
`grpo`, of which the last two share `loop`. `evolve` searches for a prompt, `parallel` spreads a policy
over GPUs, and `export` writes it out.
"""

from tracegym.core.hooks import Lazy, Offers, hookimpl

#: The modules that other packages may import.
__all__ = [
    "curriculum",
    "data_report",
    "evolve",
    "examples",
    "export",
    "grpo",
    "journal",
    "network",
    "parallel",
    "policy",
    "sft",
    "trees",
]


@hookimpl
def tracegym_trainers() -> Offers:
    return {
        "sft": Lazy("tracegym.trainers.sft.train:train", "Imitate stored trajectories.", "train"),
        "dagger": Lazy("tracegym.trainers.dagger:train", "Learn from a teacher's corrections.", "train"),
        "grpo": Lazy(
            "tracegym.trainers.grpo.train:train", "Learn from rewards, with the agent in the loop.", "train"
        ),
    }
