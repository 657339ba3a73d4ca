"""The settings from which the benchmark makes its workloads, on the demo's model and puzzles.

They do not follow the demo's own recipe, so a change to that moves no row.
"""

from tracegym.core.noun import Settings
from tracegym.core.settings import GRPOSettings, SFTSettings
from tracegym.rollouts.session import Limits


class Recipe(Settings):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    agent: str = "langchain"
    traces: int = 384
    limits: Limits = Limits(max_turns=7, max_tokens=64, timeout=3600)
    sft: SFTSettings = SFTSettings(epochs=1, learning_rate=1e-3)
    grpo: GRPOSettings = GRPOSettings(steps=10, tasks_per_step=7, learning_rate=2.5e-4)
