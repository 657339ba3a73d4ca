"""What a plan's reader should know that is not a matter of fitting."""

from collections.abc import Iterator

from tracegym.app.planning.report import Need
from tracegym.app.planning.stages import Estimate
from tracegym.app.recipes.settings import Recipe
from tracegym.core.specs import full_model_spec

#: Dense models, by billions of parameters.
_DENSE = {4: "Qwen/Qwen3-4B", 8: "Qwen/Qwen3-8B", 14: "Qwen/Qwen3-14B", 27: "Qwen/Qwen3.5-27B"}


def cautions(estimate: Estimate, needs: list[Need]) -> Iterator[str]:
    options, shape, device = estimate.episodes, estimate.shape, estimate.device
    kind = shape.config.model_type
    if shape.experts:
        dense = _DENSE[max((size for size in _DENSE if size * 1e9 <= shape.parameters), default=min(_DENSE))]
        yield (
            f"This model is a mixture of {shape.experts} experts, and uses only some for each token. "
            "RL (the grpo stage) on one is unstable, since sampling and training may pick different experts, "
            f"and it is untested here. Use a dense model, which has no experts, such as {dense}."
        )
    if "recurrent" in shape.kinds and not shape.recurrence:
        yield f"The recurrent layers of {kind} are not modelled, so the figures are too low."
    if getattr(shape.config, "kv_lora_rank", None):
        yield f"The latent attention of {kind} is not modelled, so its KV cache is a guess."
    if getattr(shape.config, "quantization_config", None):
        yield "The model's files are quantised, and it is planned as if they were not. Name the original."
    if any((each["context"] or 0) > shape.context for each in options):
        yield f"The model holds only {shape.context:,} tokens, so that is the context which is planned."
    if any(each["vllm"] and (each["vllm"] != "start" or device.kind != "cuda") for each in options):
        yield "vLLM's memory is not counted: it is planned only where tracegym starts it on a GPU."
    if others := _other_models(estimate.recipe):
        yield f"Only the model that is trained is counted, and {' and '.join(others)} will be loaded too."
    if device.kind != "cuda" and estimate.gpus > 1:
        yield f"The recipe is for {estimate.gpus} GPUs, and this machine has none. Name a card with --gpu."
    updates = (need for need in needs if need.fits and need.gradients)
    if tight := [need.stage for need in updates if need.total - need.optional > 0.8 * (need.available or 0)]:
        yield f"Under a fifth of the memory is left in {' and '.join(tight)}, and estimates can be low."


def _other_models(recipe: Recipe) -> list[str]:
    """The teacher and the reviewers, if they run on this machine."""
    specs = (recipe.collect.model, recipe.evolve and recipe.evolve.reviewer, recipe.eval.reviewer)
    return sorted(
        {each for each in specs if isinstance(each, str) and full_model_spec(each).startswith("hf:")}
    )
