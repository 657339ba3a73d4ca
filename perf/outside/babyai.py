"""The BabyAI recipe on each seed, measured on the episodes that frontier models played."""

import csv
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import tracegym
from perf.study.arms import note_machine
from tracegym.evaluation.results import Evaluation
from tracegym.pipeline.recipe.settings import read_recipe
from tracegym.plugins.benchmarks.babyai import BabyAI
from tracegym.plugins.benchmarks.babyai.logs import read_logs

#: Their folders in balrog-ai/experiments.
FRONTIER = {
    "Gemini 2.5 Pro": "20250425_naive_Gemini-2.5-Pro-Exp-03-25",
    "Grok 4": "20250713_naive_grok-4",
    "Reka Flash 3": "20250313_robust_cot_Reka-Flash-3",
    "DeepSeek-R1": "20240410_robust_cot_DeepSeek-R1",
    "Claude 3.5 Sonnet": "20241103_Claude-3.5-Sonnet",
}
#: A recipe measures each stage. Here that is kept small, since the test comes afterwards.
_GLANCE = {"split": "validation", "tasks": 5, "max_turns": 24}


def logs_in(data: Path) -> dict[str, Path]:
    return {name: data / "experiments/submissions/LLM" / folder for name, folder in FRONTIER.items()}


def write_sheets(data: Path, out: Path) -> dict[str, Path]:
    """Each model's published outcomes, as a side for `tracegym compare`."""
    out.mkdir(parents=True, exist_ok=True)
    sheets = {name: out / f"{name}.csv" for name in FRONTIER}
    for name, folder in logs_in(data).items():
        rows = [(f"{log.kind}/{log.seed}", int(log.solved)) for log in read_logs(folder)]
        with sheets[name].open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("task", "solved"), *rows])
    return sheets


class Seed:
    def __init__(self, recipe: Path, data: Path, out: Path, seed: int) -> None:
        self.seed, self.name, self.folder = seed, f"seed-{seed}", out / f"seed-{seed}"
        self._file, self._data = recipe, data
        self._test, self._checked = self.folder / "test.json", self.folder / "checked.json"

    @property
    def is_finished(self) -> bool:
        return self._checked.exists()

    def run(self) -> None:
        recipe, _ = read_recipe(self._file)
        if not (self.folder / "report.json").exists():
            note_machine(self.folder, running=True)
            tracegym.run(recipe.model_dump(exclude_unset=True) | {"eval": _GLANCE}, self.folder, self.seed)
        tracegym.evaluate(
            f"babyai:{','.join(map(str, logs_in(self._data).values()))}",
            self.folder / "checkpoint",
            store=self.folder / "test.db",
            out=self._test,
            resume=True,
            **dict(recipe.options(recipe.eval)) | {"tasks": None},
        )
        self._checked.write_text(json.dumps({"replayed": self._replay(), "seen": self._seen()}))

    @property
    def evaluation(self) -> Evaluation:
        return Evaluation.model_validate_json(self._test.read_bytes())

    @property
    def checks(self) -> dict[str, int]:
        return json.loads(self._checked.read_bytes())

    @property
    def minutes(self) -> float:
        """Of collecting and training."""
        seconds = json.loads((self.folder / "run.json").read_bytes())["seconds"]
        return sum(each for stage, each in seconds.items() if not stage.startswith("evaluating")) / 60

    def _replay(self) -> int:
        """The model's replies depend on the conversation alone, so it would play the same in BALROG's."""
        scored = {each.trajectory for each in self.evaluation.results}
        episodes: list[dict[str, Any]] = [
            {
                "id": run.task.id,
                "turns": [[step.messages[-1].content, step.output.content or ""] for step in run.steps],
                "solved": run.solved,
            }
            for run in self._runs("test.db")
            if run.id in scored and run.status == "done"  # any other counts as unsolved
        ]
        paths = os.pathsep.join(str(self._data.absolute() / each) for each in ("Minigrid", "BALROG"))
        subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("balrog.py")],
            input=json.dumps(episodes).encode(),
            env=os.environ | {"PYTHONPATH": paths},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return len(episodes)

    def _seen(self) -> int:
        """How many test episodes have the layout and mission of one that was trained on."""
        layout = BabyAI().fingerprint
        trained = {layout(run.task) for run in self._runs("traces.db") if run.task.split == "train"}
        return sum(each.fingerprint in trained for each in self.evaluation.results)

    def _runs(self, store: str) -> list[Any]:
        with closing(tracegym.open_traces(self.folder / store)) as traces:
            return list(traces.trajectories())
