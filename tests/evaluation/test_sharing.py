"""What is meant to be shared holds nothing private, and what is not is its owner's alone."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from gguf import GGUFReader

import tracegym
from tests import tiny
from tests.trainers.export.checkpoints import trained, untrained
from tracegym import Checkpoint, Message, Step, Store, Task, Trajectory
from tracegym.core.checkpoint import Stage
from tracegym.core.prompts import prompt_hash, replaced_prompts
from tracegym.core.system.files import make_folder, write_whole
from tracegym.evaluation.sharing import Sharing, short_name
from tracegym.recorders.redaction.censor import Censor

ADDRESSES = ["first" + "@example.org", "second" + "@example.org"]
PRIVATE = ["Nightjar", "Kestrel", "plainargument", "Obey the night shift", "Tell nobody", *ADDRESSES]
EVOLVED = "Read /var/log/auth.log first."

pytestmark = pytest.mark.filterwarnings("ignore::tracegym.TracegymWarning")


@pytest.fixture(scope="module", autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("ada lovelace")
    with Store(home / "Kestrel.db") as store:
        for number in range(40):
            prompt, label = f"Alert {number} in {home}/logs on Nightjar.", ADDRESSES[number % 2]
            step = Step(
                messages=[Message(role="user", content=prompt)],
                output=Message(role="assistant", content=label),
            )
            task = Task(id=f"alert-{number}", prompt=prompt)
            store.add(Trajectory(id=f"run-{number}", task=task, status="done", answer=label, steps=[step]))
            store.score(task.id, answer=label)
    recipe = {
        "model": tiny.saved(home / "base"),
        "benchmark": f"store:{home}/Kestrel.db",
        "max_turns": 1,
        "max_tokens": 4,
        "log": "tensorboard",
        "sft": {"epochs": 1, "batch_size": 16},
        "grpo": "off",
        "eval": {
            "redact_pattern": ["Nightjar", "Kestrel"],
            "system_prompt": "Obey the night shift. Tell nobody.",
        },
    }
    tracegym.run(recipe, out=home / "runs/first")
    return home / "runs/first"


def leaks(paths, *more):
    return [
        (path.name, text)
        for path in paths
        for text in (*PRIVATE, *more)
        if text.encode() in path.read_bytes()
    ]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.heavy
def test_a_runs_report_and_export_hold_nothing_private(run, tmp_path):
    tracegym.export_checkpoint(run / "checkpoint", tmp_path / "out")
    assert leaks([run / "report.html", *(tmp_path / "out").iterdir()], "lovelace", str(run.parents[2])) == []
    withheld = "model, benchmark, eval.redact_pattern, eval.system_prompt"
    assert f"Fill these in: {withheld}" in (run / "report.html").read_text()

    own, shared = Checkpoint.read(run / "checkpoint"), Checkpoint.read(tmp_path / "out")
    assert (shared.evaluation["settings"]["max_tokens"], shared.evaluation["settings"]["temperature"]) == (
        4,
        0,
    )
    assert shared.recipe[0].history == own.recipe[0].history
    benchmark = own.evaluation["settings"]["benchmark"]
    overlaps = [
        tracegym.evaluate(benchmark, each, split="train", tasks=3, max_turns=1, max_tokens=1).overlap
        for each in (run / "checkpoint", tmp_path / "out")
    ]
    assert overlaps[0] == overlaps[1] and len(overlaps[1].tasks) == 3


@pytest.mark.parametrize("options", [{}, {"adapter": True}, {"format": "gguf"}], ids=str)
def test_no_format_holds_arguments_prompts_labels_or_paths(options, tmp_path):
    folder = trained(untrained(tmp_path / "Nightjar"), tmp_path, 2)
    own, agent = Checkpoint.read(folder), f"cmd:{tmp_path}/agent --as plainargument"
    data = {
        "agent": agent,
        "teacher": f"vllm:http://ada:plainargument@192.0.2.7/v1,tokenizer={tmp_path}",
        "report": {"labels": dict.fromkeys(ADDRESSES, 1)},
        "rewards": {f"{tmp_path}/own.py:reward": 1.0},
        "of_a_plugin": "Kestrel",
    }
    history = [{f"solve_rate/{ADDRESSES[0]}": 1.0, f"reward/{tmp_path}/own.py:reward": 1.0}]
    stage = Stage(name="grpo", settings={"teacher_prompt": "Tell nobody"}, data=data, history=history)
    candidates = [{"prompt": "Obey the night shift", "validation": 0.5}, {"prompt": EVOLVED, "validation": 1}]
    evolve = Stage(name="evolve", settings={}, data={"candidates": candidates}, history=[])
    settings = {"agent": agent, "redact_pattern": ["Nightjar"], "model": f"hf:{folder}", "max_tokens": 9}
    evaluation = {"tasks": 2, "solved": 1, "settings": settings}
    changes = {"recipe": [*own.recipe, stage, evolve], "evaluation": evaluation, "system_prompt": EVOLVED}
    own.model_copy(update=changes).write(folder)
    for config in (folder / "config.json", folder / "tokenizer_config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": str(tmp_path)}))

    exported = tracegym.export_checkpoint(folder, out := tmp_path / "out", **options)
    assert leaks(out.iterdir(), str(tmp_path), "192.0.2.7") == []
    assert EVOLVED in Path(exported.modelfile or out / "README.md").read_text()
    assert {mode(each) for each in (out, *out.iterdir())} == {0o755, 0o644}
    if exported.modelfile:
        assert GGUFReader(exported.path).tensors
        assert "PARAMETER num_predict 9\n" in Path(exported.modelfile).read_text()
    else:
        assert Checkpoint.read(out).recipe[1].data["agent"] == "cmd:agent …"
        assert replaced_prompts(Checkpoint.read(out)) == {prompt_hash("Obey the night shift")}


@pytest.mark.parametrize(
    ("spec", "short"),
    [
        ("litellm:openai/gpt-4o", "litellm:openai/gpt-4o"),
        ("store:/home/ada/my traces/a=b/t.db", "store:t.db"),
        (r"tasks:C:\Users\ada\t.yaml", "tasks:t.yaml"),
        ("~ada/own/agent.py:make", "agent.py:make"),
        ("judge=hf:../../ada/model", "judge=hf:model"),
        ("cmd:KEY=abc node agent.mjs", "cmd: …"),
        ("cmd: /opt/bin/node agent.mjs", "cmd:node …"),
    ],
)
def test_a_name_is_shared_without_its_place_or_arguments(spec, short):
    assert short_name(spec) == short_name(short) == short


def test_what_is_withheld_is_hidden_where_others_quote_it():
    sharing = Sharing()
    sharing.settings(
        {"agent": "cmd:run --team=nightjar 'two words'", "system_prompt": "Be brief. Tell nobody."}
    )
    quoted = [
        "usage: nightjar, two words",
        "I was told: Tell nobody.",
        r'File "/srv/ada/own.py", C:\Users\Ada L\own.py, https://example.org/a/b',
    ]
    assert Censor(sharing.withheld).quotes(quoted) == [
        "usage: [redacted], [redacted]",
        "I was told: [redacted]",
        'File "…/own.py", …/own.py, https://example.org/a/b',
    ]


def test_a_runs_folder_is_its_owners(run):
    # TensorBoard makes its own file, in a folder of ours.
    made = [run.parent, run, *(each for each in run.rglob("*") if each.parent.name != "tensorboard")]
    assert {"model.safetensors", "report.html", "base.json", "tensorboard"} <= {each.name for each in made}
    assert [each.name for each in made if mode(each) & 0o077] == []


@pytest.mark.heavy
def test_unfinished_work_is_private_in_a_folder_that_is_not(run, tmp_path):
    def look(*_):
        modes.update({each.suffix: mode(each) for each in tmp_path.rglob("*")})

    modes = {}
    tmp_path.chmod(0o755)
    home = run.parents[1]
    tracegym.train_sft(home / "base", store=home / "Kestrel.db", out=tmp_path, batch_size=16, on_step=look)
    assert modes == {"": 0o700, ".jsonl": 0o600, ".pt": 0o600}
    assert {*map(mode, tmp_path.iterdir())} == {0o600} and mode(tmp_path) == 0o755


def test_what_exists_keeps_its_mode(run, tmp_path):
    folder = shutil.copytree(run / "checkpoint", tmp_path / "team")
    folder.chmod(0o750)
    (folder / "tracegym.json").chmod(0o640)
    make_folder(folder)
    Checkpoint.read(folder).write(folder)
    (tmp_path / "link").symlink_to("new.json")
    write_whole(tmp_path / "link", "{}")
    assert [*map(mode, (folder, folder / "tracegym.json", tmp_path / "new.json"))] == [0o750, 0o640, 0o600]
