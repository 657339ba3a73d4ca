"""Registers the built-in benchmarks, models, rewards and sandboxes."""

from tracegym.core.hooks import Lazy, Offers, hookimpl


@hookimpl
def tracegym_benchmarks() -> Offers:
    return {
        "minictf": Lazy("tracegym.plugins.benchmarks.minictf:MiniCTF", "Generated capture-the-flag puzzles."),
        "store": Lazy("tracegym.plugins.benchmarks.store:StoreBenchmark", "A store's labelled tasks."),
    }


@hookimpl
def tracegym_models() -> Offers:
    return {
        "hf": Lazy("tracegym.plugins.models.hf.model:load", "A Hugging Face model, in process.", "train"),
        "litellm": Lazy("tracegym.plugins.models.litellm:LiteLLMModel", "A hosted model.", "litellm"),
        "expert": Lazy("tracegym.plugins.models.expert:Expert", "The benchmark's scripted solver."),
        "recorded": Lazy("tracegym.plugins.models.recorded:Recorded", "What a store's own runs answered."),
    }


@hookimpl
def tracegym_rewards() -> Offers:
    return {"binary": Lazy("tracegym.plugins.rewards.outcome:binary", "1 for a solve, otherwise 0.")}


@hookimpl
def tracegym_sandboxes() -> Offers:
    return {"virtual": Lazy("tracegym.plugins.sandboxes.virtual:VirtualSandbox", "A shell in memory.")}
