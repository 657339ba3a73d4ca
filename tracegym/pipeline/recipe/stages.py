"""Takes a recipe through its stages. Each skips what an earlier sitting finished."""

import gc
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import InputError, TracegymError, warn
from tracegym.core.specs import open_benchmark
from tracegym.core.system.files import write_whole
from tracegym.core.system.progress import note
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.evolve import evolve
from tracegym.pipeline.grpo import train_dagger, train_grpo
from tracegym.pipeline.logs import open_logs
from tracegym.pipeline.recipe.folder import RunFolder
from tracegym.pipeline.recipe.material import Material
from tracegym.pipeline.recipe.processes import check_trainers
from tracegym.pipeline.recipe.report import Report, StageResult
from tracegym.pipeline.recipe.sampling import check_servers
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.running import collect, evaluate
from tracegym.pipeline.sft import train_sft
from tracegym.recorders.sqlite import metrics
from tracegym.recorders.sqlite.store import Store


class Stages:
    def __init__(self, recipe: Recipe, folder: RunFolder, material: Material) -> None:
        self._recipe, self._folder, self._material = recipe, folder, material
        self._store, self._final = folder.path / "traces.db", folder.path / "checkpoint"
        self._results: list[StageResult] = []

    def run(self, teacher: str) -> Report:
        recipe, path = self._recipe, self._folder.path
        check_trainers(recipe, self._folder.is_finished)
        check_servers(recipe, self._folder.is_finished)
        self._folder.compare(self._material.measured_with(), self._material.trained_on())
        for caution in (cautions := list(self._material.warnings())):
            warn(caution)
        with libraries_frozen(), open_logs(recipe.log, path) as self._log:
            model: str | Path = recipe.model
            self._measure("base", model)
            for name, section in recipe.trainings.items():
                out = self._final if name == [*recipe.trainings][-1] else path / name
                self._train(name, model, out, recipe.options(section))
                self._measure(name, model := out)
            if recipe.evolve:
                self._evolve(recipe.options(recipe.evolve))
                self._measure("evolve", self._final)
        checkpoint = Checkpoint.read(self._final)
        trained = checkpoint.recipe[-len(self._results) + 1 :]  # the starting model may bring its own stages
        symptoms = [each for stage in trained for each in stage.data.get("warnings", [])]
        report = Report(
            seconds=sum(self._folder.seconds.values()),
            seed=recipe.seed,
            folder=str(path),
            teacher=teacher,
            stages=self._results,
            warnings=[*cautions, *self._folder.warnings, *symptoms],
        )
        final = self._results[-1].model_dump(include={"tasks", "solved", "rate", "ci95", "settings"})
        if patterns := recipe.collect.redact_pattern:  # an export hides what they match
            final["redact_pattern"] = patterns
        checkpoint.model_copy(update={"evaluation": final}).write(self._final)
        write_whole(path / "report.json", json.dumps(report.model_dump(), indent=2) + "\n")
        return report

    def _train(self, name: str, model: str | Path, out: Path, options: dict[str, Any]) -> None:
        if not (out / "config.json").exists():
            store = (self._recipe.own_traces or self._collect()) if name == "sft" else self._store
            options |= {"out": out, "store": store, "resume": True, "on_step": self._step}
            if name == "grpo" and self._material.no_validation:
                options["validation_tasks"] = 0
            with self._working_on(name):
                if name == "sft":
                    train_sft(model, **options)
                else:
                    (train_grpo if name == "grpo" else train_dagger)(model, self._recipe.benchmark, **options)
        self._folder.finish(name)

    def _collect(self) -> Path:
        if not self._folder.is_finished("collect"):
            section, options = self._recipe.collect, self._recipe.options(self._recipe.collect)
            spec = options.pop("benchmark")
            source = open_benchmark(spec, options["sandbox"]) if spec else self._material.benchmark
            options |= {"tasks": section.count(source), "store": self._store, "resume": True}
            with self._working_on("collect"):
                result = collect(spec or self._recipe.benchmark, **options)
                if not result.solved:
                    causes = (f" The first cause: {each.error}" for each in result.results if each.error)
                    raise TracegymError(
                        "The teacher solved no task, so SFT has nothing to learn from. Change the recipe's "
                        f"`collect`, and run it again.{next(causes, '')}"
                    )
            if lost := result.unfinished + result.infra_errors:
                self._folder.warn(
                    f"{lost} of the teacher's episodes met its spending cap or an infra_error. "
                    f"SFT has the {result.solved:g} tasks that were solved."
                )
            self._folder.finish("collect")
        return self._store

    def _evolve(self, options: dict[str, Any]) -> None:
        there = (self._final / "config.json").exists()
        if not (there and Checkpoint.read(self._final).recipe[-1].name == "evolve"):
            with self._working_on("evolve"):
                model, out = (self._final, None) if there else (self._recipe.model, self._final)
                evolve(model, self._recipe.benchmark, out=out, store=self._store, **options)
        self._folder.finish("evolve")

    def _measure(self, name: str, model: str | Path) -> None:
        """On the same tasks each time, loaded as a user would load it. Nothing is chosen by the result."""
        path = self._folder.path / "evaluations" / f"{name}.json"
        if self._folder.is_finished(f"evaluating {name}") and path.exists():
            result = _read_back(path)
        else:
            note(f"Measuring the model: {name}.")
            options = self._recipe.options(self._recipe.eval) | {"resume": True}
            options["tasks"] = self._recipe.eval.count(self._material.benchmark)
            if name in self._recipe.trainings and Checkpoint.read(model).system_prompt is not None:
                options["evolved_prompt"] = False  # a later stage put it there
            with self._timed(f"evaluating {name}"):
                result = evaluate(self._recipe.benchmark, model, store=self._store, out=path, **options)
            if result.unfinished:
                raise TracegymError(
                    "The evaluation met its spending cap. Raise `max_cost`, and run it again."
                )
            if not result.tasks:
                raise TracegymError(f"No episode could be scored. The first cause: {result.results[0].error}")
            self._folder.begin("eval")
            self._folder.finish(f"evaluating {name}")
        before = self._results[-1] if self._results else None
        parts = [name, f"evaluating {name}", *["collect"] * (name == "sft")]
        seconds = sum(self._folder.seconds.get(part, 0.0) for part in parts)
        self._results.append(StageResult.following(before, name, result, seconds))

    def _step(self, trainer: str, step: int, values: Mapping[str, float]) -> None:
        if self._stage == "sft":  # the others write their own beside their rollouts
            metrics.write(self._metrics, trainer, step, values)
        self._log(trainer, step, values)
        self._folder.charge(self._stage)

    @contextmanager
    def _working_on(self, section: str) -> Iterator[None]:
        """The section is fixed from now on, unless it fails: the remedy may be to change it."""
        self._folder.begin(section)
        try:
            with self._timed(section):
                yield
        except TracegymError:
            if not (section == "collect" and self._has_traces()):
                self._folder.release(section)
            raise

    def _has_traces(self) -> bool:
        """Those would be mixed with another teacher's."""
        with Store(self._store) as store:
            runs = store.trajectories(status="done", scored=True)
            return any(run.solved and run.tags.get("stage") != "eval" for run in runs)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        self._stage = stage
        self._folder.charge(None)
        try:
            with Store(self._store) as self._metrics:
                yield
        finally:
            gc.collect()  # the stage has left a network behind
            self._folder.charge(stage)


def _read_back(path: Path) -> Evaluation:
    try:
        return Evaluation.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}. Remove it, and the run writes it again.") from error


@contextmanager
def libraries_frozen() -> Iterator[None]:
    """Keeps the collector from walking the million objects of torch and the framework, again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
