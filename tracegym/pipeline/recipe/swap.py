"""A recipe on `steps:`: trains on what is new in the store, calibrates, and keeps the better checkpoint."""

import json
import math
import random
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tracegym.core.benchmark import Benchmark
from tracegym.core.checkpoint import Calibration, Checkpoint
from tracegym.core.errors import InputError
from tracegym.core.hashing import value_hash
from tracegym.core.noun import Noun
from tracegym.core.stored import RecordedCalls
from tracegym.core.system.files import write_whole
from tracegym.core.system.progress import note
from tracegym.pipeline import evaluate, sft
from tracegym.pipeline.calibrate import calibration_of, free_text_results, scored, store_calibration
from tracegym.pipeline.episodes import Episodes
from tracegym.pipeline.models import trainable_name
from tracegym.pipeline.recipe.folder import RunFolder
from tracegym.pipeline.recipe.forecast import forecast
from tracegym.pipeline.recipe.report import Swap
from tracegym.pipeline.recipe.settings import Recipe
from tracegym.pipeline.recipe.stages import Stages
from tracegym.pipeline.resuming import FREE

_FILE = "learnt.json"
#: A later round takes smaller batches where that brings it nearer to this many updates. With a few dozen, a
#: new rule spills over onto the old cases that resemble it.
_LEAST_UPDATES = 128


class _Learnt(Noun):
    """The ids of the store's training runs."""

    #: Those that the checkpoint has been trained on.
    runs: list[str] = []
    #: The new ones that the candidate is being trained on, and those of the last that was rejected.
    under_way: list[str] = []
    rejected: list[str] = []
    #: A hash of how that one was trained. With other settings, its runs are worth another try.
    rejected_with: str = ""
    #: What a round has decided, as the fields of its `Swap`, until it has measured the checkpoint too.
    outcome: dict[str, Any] | None = None


class _Validated(NamedTuple):
    #: Whether each judged call agrees. Those that repeat what the model was trained on are left out.
    agrees: dict[str, bool]
    calibration: Calibration


class SwapRound(Stages):
    """The benchmark is read once, so that all stages see the same calls of a store that is still growing."""

    def __init__(self, recipe: Recipe, folder: RunFolder, benchmark: Benchmark) -> None:
        super().__init__(recipe, folder)
        assert isinstance(benchmark, RecordedCalls)
        self._benchmark = benchmark.for_student(trainable_name(recipe.model))
        self._candidate, self._learnt = folder.path / "candidate", _read(folder.path / _FILE)

    def _work(self) -> Swap:
        if self._folder.is_finished("swap") or not (self._final.exists() or self._candidate.exists()):
            self._keep(outcome=None)
        self._folder.reopen()  # an earlier sitting may have measured other calls
        outcome, promise = self._learnt.outcome or self._decide(), self._recipe.calibrate.agreement
        self._carry_out(outcome["checkpoint"])
        calibration = Checkpoint.read(self._final).calibration
        if not calibration or calibration.agreement != promise:  # the recipe changed between two sittings
            calibration = store_calibration(self._final, self._validate(self._final).calibration)
        if calibration.shortfall:
            self._folder.warn(f"Every call will fall back. {calibration.shortfall}")
        self._measure([*self._recipe.trainings][-1], self._final)
        with self._timed("forecast"):
            test = self._episodes(self._final, self._recipe.options(self._recipe.eval))
            free = free_text_results(test, self._final, self._out("test-free-text"))
            results = [*self._results[-1].results, *free]
            figures = forecast(test, self._final, results, calibration, self._recipe.calibrate)
        self._folder.finish("swap")
        return Swap(calibration=calibration, **figures, **outcome)

    def _decide(self) -> dict[str, Any]:
        """Train a candidate, and write down which checkpoint is to stand. No folder is moved before that."""
        had_one = (self._final / "config.json").exists()
        known = set(self._learnt.runs if had_one else ())
        present = self._training_runs()
        new = [id for id in present if id not in known]
        new = [*filter(set(self._learnt.under_way).__contains__, new)] or new
        settings = value_hash([each.model_dump(exclude=FREE) for each in self._recipe.trainings.values()])
        if had_one and set(new) <= set(
            self._learnt.rejected if settings == self._learnt.rejected_with else ()
        ):
            note("The store has nothing new to train on.")
            store_calibration(self._final, self._validate(self._final).calibration)
            return {"checkpoint": "nothing_new", "new_runs": 0}
        self._keep(under_way=new)
        old = sorted(known.intersection(present))
        # The new runs are mostly those that fell back, so as many old ones are learnt again.
        runs = {*new, *random.Random(self._recipe.seed).sample(old, min(len(old), len(new)))}
        if had_one:
            list(self._trained(self._final, self._candidate, only=runs, **self._batches_for(len(runs))))
        else:
            list(self._trained(self._recipe.model, self._candidate, only=runs))
        outcome = self._choose(had_one) | {"new_runs": len(new)}
        if outcome["checkpoint"] == "rejected":
            self._keep(outcome=outcome, under_way=[], rejected=new, rejected_with=settings)
        else:
            self._keep(outcome=outcome, under_way=[], rejected=[], runs=[*known, *new])
        return outcome

    def _batches_for(self, runs: int) -> dict[str, float]:
        """The rate falls with the root of the batch's size, which keeps the noise of Adam's steps level."""
        if not (section := self._recipe.sft):
            return {}
        size = min(section.batch_size, max(runs * section.epochs // _LEAST_UPDATES, 1))
        return {"batch_size": size, "learning_rate": section.peak_rate * math.sqrt(size / section.batch_size)}

    def _choose(self, had_one: bool) -> dict[str, Any]:
        """On the validation split, the new one must agree as often, and keep a promise if the old can."""
        old, new = self._validate(self._final) if had_one else None, self._validate(self._candidate)
        store_calibration(self._candidate, new.calibration)
        if not old:
            return {"checkpoint": "first"}
        both = old.agrees.keys() & new.agrees.keys()
        before, after = (sum(side.agrees[id] for id in both) / (len(both) or 1) for side in (old, new))
        compared = {"validation": {"before": before, "after": after} if both else None}
        if after < before or (new.calibration.threshold is None and old.calibration.threshold is not None):
            store_calibration(self._final, old.calibration)
            return compared | {"checkpoint": "rejected"}
        return compared | {"checkpoint": "replaced"}

    def _carry_out(self, decision: str) -> None:
        """It may be stopped anywhere, and done again."""
        if decision in ("first", "replaced") and self._candidate.exists():
            if decision == "replaced" and self._final.exists():
                shutil.rmtree(previous := self._final.with_name("previous"), ignore_errors=True)
                self._final.rename(previous)
            self._candidate.rename(self._final)
        for name in (self._candidate.name, *[*self._recipe.trainings][:-1]):
            shutil.rmtree(self._folder.path / name, ignore_errors=True)

    def _validate(self, model: Path) -> _Validated:
        promise = self._recipe.calibrate.agreement
        options = self._recipe.options(self._recipe.eval).model_copy(update={"split": "validation"})
        note(f"Calibrating on the validation runs: {model.name}.")
        with self._timed("calibrating"):
            try:
                episodes = self._episodes(model, options)
            except InputError:  # the test split passed the same check, so this one has no call to judge
                return _Validated({}, calibration_of([], [], promise))
            judged = scored(episodes, self._out("validation"))
            free = free_text_results(episodes, model, self._out("validation-free-text"))
        return _Validated({each.task: each.solved for each in judged}, calibration_of(judged, free, promise))

    def _episodes(self, model: str | Path, options: evaluate.EvalOptions) -> Episodes:
        episodes = evaluate.check(self._benchmark, model, options)
        episodes.setup.name = self._recipe.benchmark
        return episodes

    def _training_runs(self) -> list[str]:
        """Those with a teacher's reply, as far as SFT would take them."""
        recipe = self._recipe
        assert isinstance(self._benchmark, RecordedCalls)
        taught = dict.fromkeys(str(task.recorded_in) for task in self._benchmark.calls("train"))
        if not (recipe.sft and recipe.own_traces):
            return [*taught]
        with sft.check(recipe.own_traces, recipe.options(recipe.sft), recipe.model, taught) as runs:
            return runs.ids()

    def _out(self, name: str) -> Path:
        return self._folder.path / "evaluations" / f"{name}.json"

    def _keep(self, **changes: Any) -> None:
        self._learnt = self._learnt.model_copy(update=changes)
        write_whole(self._folder.path / _FILE, json.dumps(self._learnt.model_dump()) + "\n")


def _read(path: Path) -> _Learnt:
    try:
        return _Learnt.model_validate(json.loads(path.read_bytes())) if path.exists() else _Learnt()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}. Remove it, and every run is learnt again.") from error
