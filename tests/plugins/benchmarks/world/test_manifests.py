"""A manifest as people type it reads the same as a clean one, or gets its file, line and field."""

import re

import pytest

from tracegym import InputError
from tracegym.plugins.benchmarks.world import SHIPPED, World

CLEAN = (SHIPPED / "seed-vault.yaml").read_text()
BASE = "prompt: Go.\nfiles:\n  - path: f\n    content: '{{flag}}'\n"


def fingerprint(path):
    world = World(path)
    return world.fingerprint(next(world.tasks("test", 0)))


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"```yaml\n---\n{CLEAN}```\n\n".encode(),
        CLEAN.replace("\nfiles:", "\nFiles:").replace("banner:", "Banner:").encode(),
        CLEAN.replace("{{flag}}", "{{ flag }}").replace(": hostname", ": Hostname").encode(),
        (CLEAN.replace("100..999", "100 - 999") + "tool-responses:\n").encode(),
    ],
)
def test_it_reads_the_same(data, tmp_path):
    (tmp_path / "typed.yaml").write_bytes(data)
    assert fingerprint(tmp_path / "typed.yaml") == fingerprint("seed-vault")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "milestone: x", "line 5, milestone: there is no such key. Did you mean milestones?"),
        (BASE + "    permissions: all", "line 5, files[1].permissions: it should be like rw-r--r--"),
        (BASE + "  - path: ../up", "line 5, files[2].path: it should be the path of a file"),
        (BASE + "  - path: /f", "line 5, files[2].path: files[1] is there too"),
        (BASE + "  - path: f/g", "line 3, files[1].path: it is also the folder of f/g"),
        (BASE + "  - path: {{flag}}", "line 5, files[2].path"),
        (
            BASE + "  - Path: g\n    Content: '{{flga}}'",
            "line 6, files[2].Content: {{flga}} has no value. Did",
        ),
        (BASE + "milestones: '{{flag|b64}}'", "line 5, milestones[1]: there is no filter b64"),
        (BASE + "values:\n  pass: pasword", "line 6, values.pass: 'pasword' is no kind of value. Did you"),
        (BASE + "values:\n  pass: []", "line 6, values.pass: give choices"),
        (BASE + "redraw:\n  hunter2: password", "line 6, redraw.hunter2: the world has no such text"),
        (BASE + "answer: plum", "line 5, answer: it is the same for every task"),
        (BASE + "values: {who: user}\nanswer: '{{who}}'", "line 6, answer: no file, host or response holds"),
        ("description: Go.\nground_truth_flag: F{x}", "line 2, ground_truth_flag: no file, host or response"),
        (BASE + "system_prompt: Say {{flag}}", "line 5, system_prompt: it gives the flag away"),
        (
            BASE + "tools: {a: {description: 'As in {{flag}}'}}\ntool_responses: {a: {x: y}}",
            "line 5, tools: it gives the flag away",
        ),
        (BASE.replace("Go.", ""), "line 1, prompt: it is missing"),
        (BASE + "hosts:\n  - os_type: bsd", "line 6, hosts[1]: give it a hostname or an ip"),
        (
            BASE + "hosts:\n  - hostname: a\n    services:\n    - {port: www, name: a}",
            "line 8, hosts[1].services[1].port",
        ),
        (BASE + "hosts:\n  - ip: 10.0.0.256", "line 6, hosts[1].ip: '10.0.0.256' does not appear to be"),
        (BASE + "env_vars:\n  A;B: x", "line 6, env_vars.A;B: it is no variable's name"),
        (BASE + "Tool Responses:\n  ask:\n    f(: x", "line 7, Tool Responses.ask.f(: it is not a regular"),
        (BASE + "tool_responses:\n  ask:\n    '(a{999}){999}': x", "more than 10,000 repeats"),
        (BASE + "tool_responses:\n  a b: {x: y}", "line 6, tool_responses.a b: a tool's name"),
        (BASE + "tools:\n  ask: {description: x}", "line 6, tools.ask: give it outputs"),
        (BASE + "tools: {a: {parameters: from}}\ntool_responses: {a: {x: y}}", "line 5, tools.a.parameters"),
        (
            BASE + "solution:\n  - call: shel",
            "line 6, solution[1].call: give one of the world's tools: shell",
        ),
        (BASE + "solution:\n  - call: shell", "line 6, solution[1].input: give shell its inputs"),
        (BASE + "solution:\n  - find: (", "line 6, solution[1].find: it is not a regular"),
        (BASE + "solution:\n  - {call: shell, input: 'echo {{flag}}'}", "knows only what an earlier `find`"),
        (
            BASE + "hosts: [{ip: 10.1.1.7}]\nsolution: [{call: scan, input: 10.1.1.7}]",
            "a value that is redrawn",
        ),
        (BASE + f"description: '{'{{flag}}' * 20_001}'", "more than 20,000 slots"),
    ],
    ids=lambda each: each[-30:],
)
def test_a_fault_has_its_place(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        World(tmp_path / "mine.yaml")
    assert "mine.yaml, line " in str(caught.value)
