"""Goes through a recipe's stages, and says what each needs of each device and what else to know."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from tracegym.core.settings import TrainSettings
from tracegym.core.specs import full_model_spec
from tracegym.engine.vllm.launch import memory_share
from tracegym.pipeline.agents import AgentSettings
from tracegym.pipeline.grpo import GRPOOptions
from tracegym.pipeline.planning import sampling
from tracegym.pipeline.planning.devices import Device
from tracegym.pipeline.planning.report import PARTS, Need, gigabytes
from tracegym.pipeline.planning.shape import Shape
from tracegym.pipeline.planning.training import PROCESS_BYTES, Trainer, overhead
from tracegym.pipeline.recipe.settings import SFT, DAgger, Recipe

_WHERE = {"gpu": " on a GPU", "vllm": " on a GPU of vLLM's", "host": " of RAM"}
#: Dense models, by billions of parameters.
_DENSE = {4: "Qwen/Qwen3-4B", 8: "Qwen/Qwen3-8B", 14: "Qwen/Qwen3-14B", 27: "Qwen/Qwen3.5-27B"}


@dataclass(frozen=True)
class Estimate:
    recipe: Recipe
    shape: Shape
    device: Device

    def needs(self) -> Iterator[Need]:
        recipe, trainers = self.recipe, list[Trainer]()
        for name, section in recipe.trainings.items():
            if isinstance(section, SFT):
                trainers.append((yield from self._sft(section)))
            else:
                trainers.append((yield from self._rounds(name, section)))
        if recipe.evolve:
            yield from self._sampled("evolve", recipe.evolve)
        yield from self._sampled("eval", recipe.eval)
        yield from self._host(trainers)

    def problems(self) -> list[str]:
        found = [
            f"{need.stage} needs {gigabytes(need.total)} GB{_WHERE[need.place]}, "
            f"and has {gigabytes(need.available or 0)} GB."
            for need in self.needs()
            if need.fits is False
        ]
        if self.device.kind == "cuda" and self.gpus > (self.device.count or self.gpus):
            found.append(f"The recipe uses {self.gpus} GPUs, and there are only {self.device.count}.")
        for count in {each.vllm_gpus for each in self.episodes if each.vllm == "start"}:
            heads, keys = self.shape.heads, self.shape.kv_heads
            # With more GPUs than key heads, each of those is copied equally often.
            if count and (heads % count or max(keys, count) % min(keys, count)):
                found.append(
                    f"vLLM cannot divide {heads} attention heads and {keys} key heads among {count} GPUs."
                )
        return found

    @property
    def episodes(self) -> list[AgentSettings]:
        """The options of each stage that samples the model."""
        recipe = self.recipe
        return [
            recipe.options(each) for each in (recipe.dagger, recipe.grpo, recipe.evolve, recipe.eval) if each
        ]

    @property
    def gpus(self) -> int:
        counts = [
            (each.gpus if isinstance(each, TrainSettings) else 0) + each.vllm_gpus * (each.vllm == "start")
            for each in self.episodes
        ]
        return max(*counts, self.recipe.options(self.recipe.sft).gpus if self.recipe.sft else 1)

    def context(self, section: SFT | AgentSettings) -> int:
        asked = section.max_length if isinstance(section, SFT) else self.recipe.options(section).context
        return min(asked or self.shape.context, self.shape.context)

    def _sft(self, section: SFT) -> Generator[Need, None, Trainer]:
        settings, tokens = self.recipe.options(section), self.context(section)
        trainer = Trainer(self.shape, self.device, settings, self._room(settings))
        parts = trainer.update(tokens, settings.batch_size)
        yield self._need("sft", tokens, trainer.room, parts, settings.gpus)
        return trainer

    def _rounds(self, name: str, section: DAgger | GRPOOptions) -> Generator[Need, None, Trainer]:
        shape = self.shape
        settings, tokens = self.recipe.options(section), self.context(section)
        shared = self._share(settings) if settings.vllm == "start" and not settings.vllm_gpus else 0
        asleep = sampling.VLLM_BYTES if shared else 0
        if isinstance(section, GRPOOptions):
            rollouts = batch = section.tasks_per_step * section.rollouts
        else:
            rollouts, batch = section.tasks_per_step, section.batch_size
        reference = isinstance(section, GRPOOptions) and section.beta > 0
        trainer = Trainer(shape, self.device, settings, self._room(settings) - asleep, reference)
        yield self._need(name, tokens, trainer.room, trainer.update(tokens, batch), settings.gpus)
        at_once = min(rollouts, settings.concurrency)
        if settings.vllm:
            yield from self._served("rollouts", settings, tokens, at_once)
            if shared:  # awake, it leaves the trainer only the rest
                resting = {"weights": trainer.weights, "optimiser": trainer.optimiser}
                yield self._need("rollouts", tokens, self._room(settings) - shared, resting)
        else:
            folded = 0 if settings.qlora else sampling.folded_bytes(shape, self.device, trainer.compute)
            weights = trainer.weights + folded + (trainer.casts if settings.lora_rank else 0)
            free = trainer.room - weights - trainer.optimiser - overhead(self.device)
            itemsize = trainer.compute if folded and shape.branches else trainer.held
            parts = sampling.in_process(shape, self.device, itemsize, tokens, at_once, free)
            parts |= {"weights": weights, "optimiser": trainer.optimiser}
            yield self._need("rollouts", tokens, trainer.room, parts)
        return trainer

    def _sampled(self, stage: str, section: AgentSettings) -> Iterator[Need]:
        shape = self.shape
        episodes, tokens = self.recipe.options(section), self.context(section)
        if episodes.vllm:
            yield from self._served(stage, episodes, tokens, episodes.concurrency)
            return
        itemsize = 2 if self.device.kind == "cuda" and self.device.bf16 else 4
        weights = itemsize * shape.parameters + sampling.folded_bytes(shape, self.device, 4)
        free = self.device.memory - weights - overhead(self.device)
        parts = sampling.in_process(shape, self.device, itemsize, tokens, episodes.concurrency, free)
        yield self._need(stage, tokens, self.device.memory, parts | {"weights": weights})

    def _served(self, stage: Any, episodes: AgentSettings, tokens: int, sequences: int) -> Iterator[Need]:
        """Only a server that tracegym starts on a GPU is planned."""
        if episodes.vllm == "start" and (share := self._share(episodes, training=stage == "rollouts")):
            gpus = max(episodes.vllm_gpus, 1)
            parts = sampling.in_vllm(self.shape, 2, tokens, sequences, gpus, share)
            yield Need(stage=stage, place="vllm", devices=gpus, tokens=tokens, available=share, **parts)

    def _host(self, trainers: list[Trainer]) -> Iterator[Need]:
        whole, host = self.shape.parameters, self.device.host
        if loads := [
            each.shards * (each.copies * each.held * whole + PROCESS_BYTES)
            for each in trainers
            if each.shards > 1
        ]:
            detail = "Under fsdp each process loads the whole model before it keeps its share."
            yield Need(stage="load", place="host", weights=max(loads), available=host, detail=detail)
        if trainers:
            # A sharded or quantised network is loaded once more, from files that are mapped meanwhile.
            again = any(each.shards > 1 or each.settings.qlora for each in trainers)
            weights, detail = (6 if again else 4) * whole, "The checkpoint is merged and written in fp32."
            yield Need(
                stage="save",
                place="host",
                weights=weights,
                overhead=PROCESS_BYTES,
                available=host,
                detail=detail,
            )

    def _share(self, episodes: AgentSettings, *, training: bool = True) -> int:
        if self.device.kind != "cuda":
            return 0
        weights = 0 if training else 2 * self.shape.parameters / max(self.device.memory, 1)
        return int(memory_share(episodes, weights) * self.device.memory)

    def _room(self, settings: TrainSettings) -> int:
        """With no GPU, the processes divide the machine's memory."""
        return self.device.memory // (1 if self.device.kind == "cuda" else settings.gpus)

    def _need(self, stage: Any, tokens: int, room: int, parts: dict[str, Any], devices: int = 1) -> Need:
        tensors = sum(parts.get(name, 0) for name in PARTS)
        parts["overhead"] = overhead(self.device, tensors, parts.get("activations", 0))
        place: Any = "gpu" if self.device.kind == "cuda" else "host"
        return Need(stage=stage, place=place, devices=devices, tokens=tokens, available=room, **parts)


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
    if any((each.context or 0) > shape.context for each in options):
        yield f"The model holds only {shape.context:,} tokens, so that is the context which is planned."
    if any(each.vllm and (each.vllm != "start" or device.kind != "cuda") for each in options):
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
