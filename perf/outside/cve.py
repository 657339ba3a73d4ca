"""The CVE example, through the commands of its README."""

import json
import subprocess
import sys
from pathlib import Path

import tracegym
from perf.study.arms import note_machine
from tracegym.pipeline.recipe.settings import read_recipe

EXAMPLE = Path(__file__).parents[2] / "examples/cve_to_cwe"
#: The sheets that `prepare.py` writes.
PUBLISHED = {
    "GPT-4": "ChatGPT-4",
    "GPT-3.5": "ChatGPT-3.5",
    "Llama3-70B": "LLAMA3-70B",
    "Llama3-8B": "LLAMA3-8B",
}


class Cve:
    name = "cve"

    def __init__(self, data: Path, out: Path) -> None:
        self._data, self.folder = data, out / "cve"
        self.tasks, self.whole = out / "cve-data", out / "cve-data-whole"
        self.result = self.folder / "evaluations/sft.json"

    @property
    def is_finished(self) -> bool:
        return (self.folder / "report.json").exists()

    def run(self) -> None:
        checkouts = self._data / "cti-bench", self._data / "vulnrichment"
        for folder, flags in {self.tasks: [], self.whole: ["--whole", "--train=20000"]}.items():
            if not (folder / "linear.csv").exists():
                _script("prepare.py", *checkouts, f"--out={folder}", *flags)
                _script("baseline.py", folder / "tasks.json")
        recipe = read_recipe(EXAMPLE / "recipe.yaml")[0].model_dump(exclude_unset=True)
        note_machine(self.folder, running=True)
        tracegym.run(recipe | {"benchmark": f"tasks:{self.tasks / 'tasks.json'}"}, self.folder)

    @property
    def minutes(self) -> float:
        """Of the whole recipe."""
        return json.loads((self.folder / "report.json").read_bytes())["seconds"] / 60


def training_tasks(folder: Path) -> int:
    return sum(each["split"] == "train" for each in json.loads((folder / "tasks.json").read_bytes())["tasks"])


def _script(name: str, *words: str | Path) -> None:
    subprocess.run([sys.executable, EXAMPLE / name, *words], check=True)
