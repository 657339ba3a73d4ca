"""The demo's recipe, in the parts from which the benchmark makes its workloads."""

from tracegym.core.noun import Settings
from tracegym.core.settings import GRPOSettings, SFTSettings
from tracegym.pipeline.recipe.settings import DEMO, read_recipe
from tracegym.rollouts.session import Limits

_DEMO = read_recipe(DEMO)[0]
assert _DEMO.sft and _DEMO.grpo


class Recipe(Settings):
    model: str = _DEMO.model
    agent: str = str(_DEMO.agent)
    traces: int = _DEMO.collect.tasks
    limits: Limits = _DEMO.limits
    sft: SFTSettings = _DEMO.sft.part(SFTSettings)
    grpo: GRPOSettings = _DEMO.grpo.part(GRPOSettings)
