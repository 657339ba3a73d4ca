"""`doctor`, with a PATH that has only the programs that a test puts there."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracegym
from tests.sandboxes import need_bubblewrap, no_engine, write
from tracegym.app.cli import main

HOOK = "import tracegym\n@tracegym.hookimpl\ndef {}():\n    return {}\n"


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """Returns a function that puts a shell script on PATH."""
    (folder := tmp_path / "bin").mkdir()
    no_engine(tmp_path, monkeypatch)
    monkeypatch.setenv("PATH", str(folder))
    for name in ("CUDA_VISIBLE_DEVICES", "TRACEGYM_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    return lambda name, script="": (write(folder, {name: f"#!/bin/sh\n{script}\n"}) / name).chmod(0o755)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(name, version="1.0", code=None, more=""):
        info = f"{name}-{version}.dist-info"
        files = {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}"}
        if code:
            files |= {f"{name}.py": code, f"{info}/entry_points.txt": f"[tracegym]\nmain = {name}\n"}
        monkeypatch.syspath_prepend(write(tmp_path / "site", files))

    return package


def found(area):
    findings = tracegym.doctor().findings
    assert all(bool(each.remedy) == (each.status != "ok") for each in findings)
    return {each.name: each for each in findings if each.area == area}


def test_absent_parts_have_a_remedy_and_are_no_failure(programs):
    programs("llama-quantize")
    shown, given = (CliRunner().invoke(main, ["doctor", *more]) for more in ([], ["--json"]))
    answer = json.loads(given.stdout)
    status = {(each["area"], each["name"]): each["status"] for each in answer["findings"]}
    assert (shown.exit_code, given.exit_code, answer["ok"]) == (0, 0, True)
    there = [("device", "cpu"), ("extra", "train"), ("sandbox", "virtual"), ("program", "llama-quantize")]
    assert {status[each] for each in [*there, ("version", "requirements"), ("plugin", "tracegym")]} == {"ok"}
    assert {status[each] for each in [("sandbox", "docker"), ("program", "vllm")]} == {"absent"}
    assert "-> See https://docs.docker.com" in shown.stdout


def test_a_version_outside_the_requirements_is_a_problem(install):
    install("transformers", "4.57.0")
    install("click", "7.0")
    train = found("extra")["train"]
    assert (train.status, train.detail[:38]) == ("problem", "transformers is 4.57.0, and must be <6")
    assert train.remedy.endswith('pip install ".[train]"')
    result = CliRunner().invoke(main, ["doctor", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)
    assert "requirements" in result.stderr


def test_an_extra_that_lacks_a_package_is_absent_and_so_is_one_that_includes_it(install):
    needs = {"ray": "not-installed>=1", "two": "tracegym[ray]", "three": "pluggy"}
    lines = (
        f"Provides-Extra: {name}\nRequires-Dist: {each}; extra == '{name}'\n" for name, each in needs.items()
    )
    install("tracegym", more="".join(lines))
    extras = found("extra")
    assert [each.status for each in extras.values()] == ["absent", "absent", "ok"]
    assert extras["ray"].detail == "It is for episodes on several machines, and lacks not-installed."
    assert extras["two"].detail == "It lacks not-installed."


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("raises", "raise RuntimeError('no licence')", "RuntimeError: no licence"),
        ("exits", "raise SystemExit(3)", "SystemExit"),
        ("clashes", HOOK.format("tracegym_benchmarks", "{'minictf': dict}"), "Both tracegym and clashes"),
        ("misspelt", HOOK.format("tracegym_benchmark", "{}"), "unknown hook"),
        (
            "hollow",
            HOOK.format("tracegym_sandboxes", "{'box': tracegym.Lazy('gone:Box')}"),
            "No module named",
        ),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_go_on(name, code, cause, install):
    install(name, code=code)
    install("sound", code=HOOK.format("tracegym_rewards", "{'length': len}"))
    plugins = found("plugin")
    [broken] = [each for each in plugins.values() if each.status == "problem"]
    assert (cause in broken.detail, broken.remedy.endswith(f"pip uninstall {name}")) == (True, True)
    assert (plugins["sound"].detail, plugins["tracegym"].status) == ("1 plugin", "ok")


def test_a_plugin_without_its_extra_is_absent_and_a_sandbox_that_raises_is_a_problem(install):
    offers = "{'box': tracegym.Lazy('gone:Box', extra='box'), "
    offers += "'jail': type('Jail', (), {'missing': lambda: 1 / 0})}"
    install("boxes", code=HOOK.format("tracegym_sandboxes", offers))
    box, jail = found("plugin")["sandbox box (boxes)"], found("sandbox")["jail"]
    assert (box.status, box.remedy) == ("absent", 'Run: pip install "boxes[box]"')
    assert (jail.status, jail.detail) == ("problem", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("script", "name", "cause", "remedy"),
    [
        ("echo 'Refused. Is it up?' >&2; exit 1", "docker", "Is it up?", "Start it with"),
        ("echo 27.0.1", "docker services", "needs Docker Engine 28", "Update Docker."),
    ],
)
def test_dockers_cause_and_remedy_are_told_apart(script, name, cause, remedy, programs):
    programs("docker", script)
    finding = found("sandbox")[name]
    assert (cause in finding.detail, finding.remedy.startswith(remedy)) == (True, True)


def test_bubblewrap_is_tried(monkeypatch):
    assert found("sandbox")["bubblewrap"].status == "absent"
    with monkeypatch.context() as usual:
        usual.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
        need_bubblewrap()
        program = shutil.which("bwrap")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # under root it runs as nobody, who cannot enter pytest's folders
        Path(folder, "bwrap").symlink_to(program)
        monkeypatch.setenv("PATH", folder)
        assert found("sandbox")["bubblewrap"].status == "ok"


def test_a_driver_that_torch_cannot_use_and_a_wrong_device_are_problems(programs, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    assert found("device")["gpu"].status == "absent"
    programs("nvidia-smi")
    monkeypatch.setenv("TRACEGYM_DEVICE", "tpu")
    devices = found("device")
    assert [devices[name].status for name in ("gpu", "TRACEGYM_DEVICE")] == ["problem", "problem"]


def test_a_transformers_that_cannot_be_imported_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "site", {"transformers.py": "raise RuntimeError('no nms')"}))
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    finding = found("device")["transformers"]
    assert (finding.status, finding.detail.endswith("RuntimeError: no nms")) == ("problem", True)


def test_without_torch_doctor_works_and_plan_names_the_extra(tmp_path):
    write(tmp_path, {"recipe.yaml": "model: some/model\nbenchmark: minictf"})
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'numpy', 'psutil']))\n"
        "from tracegym.app.cli import main\n"
        "main(['doctor', '--json'], standalone_mode=False)\n"
        f"main(['plan', {str(tmp_path / 'recipe.yaml')!r}])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    torch = json.loads(done.stdout)["findings"][0]
    assert (torch["name"], torch["status"], done.returncode) == ("torch", "absent", 2)
    assert 'pip install ".[train]"' in done.stderr
