"""What a run works on: whether it has changed since the last sitting, and what of it weakens the result."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tracegym.core.benchmark import Benchmark, draw_tasks
from tracegym.core.checkpoint import Checkpoint, Stage
from tracegym.core.errors import InputError
from tracegym.core.hashing import value_hash
from tracegym.core.overlap import marks_of, overlap_of
from tracegym.pipeline.agents import AgentSettings, Setup
from tracegym.pipeline.inputs import hash_of_code, hash_of_model, hash_of_tasks
from tracegym.pipeline.recipe.checking import tasks_of, why_no_validation
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.training import trainable_name
from tracegym.recorders.sources import open_source

#: Tasks that are looked at in an endless split.
_SAMPLE = 200


class Material:
    def __init__(self, recipe: Recipe, benchmark: Benchmark) -> None:
        self._recipe, self.benchmark = recipe, benchmark
        measured = tasks_of(recipe, recipe.eval, benchmark, recipe.eval.split)
        self._measured = list(islice(measured, recipe.eval.count(benchmark)))
        self.no_validation = why_no_validation(recipe, recipe.grpo, benchmark) if recipe.grpo else None
        rounds = [recipe.dagger, None if self.no_validation else recipe.grpo]
        validates = recipe.evolve or any(each and each.validation_tasks for each in rounds)
        self._used = {}
        for split in ("train", "validation") if validates else ("train",):
            with suppress(InputError):  # SFT on other traces needs no train split
                tasks = draw_tasks(benchmark, split, recipe.seed, on_unavailable=lambda *_: None)
                self._used[split] = list(islice(tasks, None if benchmark.ends(split) else _SAMPLE))

    def measured_with(self) -> dict[str, str]:
        """A hash of each thing on which an evaluation depends, by its name in a warning."""
        episodes = self._recipe.narrowed(self._recipe.eval, AgentSettings)
        return {
            f"The {self._recipe.eval.split} split": hash_of_tasks(self.benchmark, self._measured),
            "The starting model": hash_of_model(trainable_name(self._recipe.model)),
            "The benchmark's, agent's or verifier's code": hash_of_code(
                Setup(self.benchmark, episodes), episodes
            ),
        }

    def trained_on(self) -> dict[str, str]:
        hashes = {"The train split": hash_of_tasks(self.benchmark, self._used.get("train", []))}
        if self._recipe.sft and (store := self._recipe.sft.store):
            with suppress(InputError), open_source(store) as traces:  # it may be gone once SFT is done
                hashes["SFT's store"] = value_hash([(run.id, run.outcome) for run in traces.summaries()])
        return hashes

    def warnings(self) -> Iterator[str]:
        if self.no_validation:
            yield f"GRPO has nothing to choose by, so it keeps its last weights. {self.no_validation}"
        stages = [
            Stage(name=split, settings={}, data=marks_of(tasks, self.benchmark), history=[])
            for split, tasks in self._used.items()
        ]
        seen = Checkpoint(base_model="", recipe=stages)
        if (shared := overlap_of(seen, self._measured, self.benchmark, self._recipe.seed)) and shared.tasks:
            yield (
                f"{len(shared.tasks)} of the {len(self._measured)} tasks that measure the model are also in "
                f"the {' and '.join(shared.stages)} split, such as {shared.tasks[0]!r}, so the rates may be "
                "too high. Give each split its own tasks, or a `fingerprint` to tasks that share a prompt."
            )
