"""A recipe's stages, in its folder. Each skips what an earlier sitting finished."""

import gc
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracegym.core.checkpoint import Checkpoint
from tracegym.core.errors import InputError, TracegymError
from tracegym.core.system.files import write_whole
from tracegym.core.system.progress import note
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline import collect, evaluate
from tracegym.pipeline.dagger import train_dagger
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.evaluate import EvalOptions
from tracegym.pipeline.evolve import evolve
from tracegym.pipeline.grpo import train_grpo
from tracegym.pipeline.recipe.folder import RunFolder
from tracegym.pipeline.recipe.report import Report, StageResult, Swap
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.sft import train_sft
from tracegym.pipeline.tracking import open_trackers
from tracegym.recorders.sqlite import trainings
from tracegym.recorders.sqlite.store import Store


class Stages:
    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe, self._folder = recipe, folder
        self._store, self._final = folder.path / "traces.db", folder.path / "checkpoint"
        self._results: list[StageResult] = []

    def run(self, cautions: list[str]) -> Report:
        recipe, path = self._recipe, self._folder.path
        with _libraries_frozen(), open_trackers(recipe.log, path) as self._track:
            swap = self._work()
        checkpoint = Checkpoint.read(self._final)
        # The starting model may bring its own stages.
        trained = checkpoint.recipe[-(len(recipe.trainings) + bool(recipe.evolve)) :]
        symptoms = [each for stage in trained for each in stage.data.get("warnings", [])]
        report = Report(
            seconds=sum(self._folder.seconds.values()),
            seed=recipe.seed,
            folder=str(path),
            teacher=_teacher(recipe),
            stages=self._results,
            warnings=[*cautions, *self._folder.warnings, *symptoms],
            swap=swap,
        )
        final = self._results[-1].model_dump(include={"tasks", "solved", "rate", "ci95", "settings"})
        if patterns := recipe.redaction["redact_pattern"]:  # an export hides what they match
            final["redact_pattern"] = patterns
        checkpoint.model_copy(update={"evaluation": final}).write(self._final)
        write_whole(path / "report.json", json.dumps(report.model_dump(), indent=2) + "\n")
        return report

    def _work(self) -> Swap | None:
        self._measure("base", self._recipe.model)
        for name, model in self._trained(self._recipe.model, self._final):
            self._measure(name, model)
        if self._recipe.evolve:
            self._evolve(dict(self._recipe.options(self._recipe.evolve)))
            self._measure("evolve", self._final)
        return None

    def _trained(self, model: str | Path, last: Path, **for_sft: Any) -> Iterator[tuple[str, Path]]:
        """Each training's name and checkpoint, once it is done. `for_sft` overrides the recipe's section."""
        for name in self._recipe.trainings:
            out = last if name == [*self._recipe.trainings][-1] else self._folder.path / name
            self._train(name, model, out, for_sft)
            yield name, (model := out)

    def _train(self, name: str, model: str | Path, out: Path, for_sft: dict[str, Any]) -> None:
        recipe = self._recipe
        if not (out / "config.json").exists():
            store = (recipe.own_traces or self._collect()) if name == "sft" else self._store
            options = dict(recipe.options(recipe.trainings[name]))
            options |= {"out": out, "store": store, "resume": True, "on_step": self._step}
            with self._working_on(name):
                if name == "sft":
                    train_sft(model, **options | for_sft)
                else:
                    (train_grpo if name == "grpo" else train_dagger)(model, recipe.benchmark, **options)
        self._folder.finish(name)

    def _collect(self) -> Path:
        if not self._folder.is_finished("collect"):
            options = self._recipe.options(self._recipe.collect)
            with self._working_on("collect"):
                episodes = collect.check(options.benchmark or self._recipe.benchmark, options.model, options)
                result = episodes.run(self._store, None, resume=True)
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
            options = self._recipe.options(self._recipe.eval)
            if name in self._recipe.trainings and Checkpoint.read(model).system_prompt is not None:
                # A later stage put it there.
                options = options.model_copy(update={"evolved_prompt": False})
            with self._timed(f"evaluating {name}"):
                result = self._episodes(model, options).run(self._store, path, resume=True)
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

    def _episodes(self, model: str | Path, options: EvalOptions) -> Episodes:
        return evaluate.check(self._recipe.benchmark, model, options)

    def _step(self, trainer: str, step: int, values: Mapping[str, float]) -> None:
        if self._stage == "sft":  # the others write their own beside their rollouts
            trainings.write_metrics(self._metrics, trainer, step, values)
        self._track(trainer, step, values)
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


def _teacher(recipe: Recipe) -> str:
    said = []
    if store := recipe.own_traces:
        said.append(f"SFT learnt from the traces in {store}.")
    elif recipe.sft:
        said.append(f"The teacher is {_who(recipe.collect.model)}.")
        if tiers := recipe.options(recipe.collect).difficulty:
            said.append(f"It gave traces for tier {' and '.join(map(str, tiers))} only.")
    if recipe.dagger:
        said.append(f"The corrections came from {_who(str(recipe.options(recipe.dagger).teacher))}.")
    return " ".join(said) or "There was no teacher."


def _who(teacher: str) -> str:
    return "a script, not a model" if teacher == "expert" else teacher


def _read_back(path: Path) -> Evaluation:
    try:
        return Evaluation.model_validate(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}. Remove it, and the run writes it again.") from error


@contextmanager
def _libraries_frozen() -> Iterator[None]:
    """Keeps the collector from walking the million objects of torch and the framework, again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
