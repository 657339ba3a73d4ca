"""A manifest as a benchmark: its draws, its tools and its expert."""

import base64
import re
from itertools import islice
from pathlib import Path

import pytest

import tracegym
from tests.plugins.rewards.runs import play
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym import InputError, TracegymWarning
from tracegym.core.specs import missing_sandbox
from tracegym.core.trajectory import SPLITS
from tracegym.plugins.benchmarks.world import World, shipped_worlds

KIOSK = Path(__file__).with_name("kiosk.yaml")
SANDBOXES = [
    pytest.param(name, marks=pytest.mark.skipif(bool(why := missing_sandbox(name)), reason=str(why)))
    for name in ("virtual", "bubblewrap")
]


def first(world, count=1, split="train", seed=0):
    return list(islice(world.tasks(split, seed), count))


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "world.yaml").write_text(text, encoding="utf-8")
        return World(tmp_path / "world.yaml")

    return write


@pytest.fixture
def enter(request):
    """The first task's world, and its tools by name."""

    def start(world, sandbox="virtual"):
        world.sandbox, [task] = sandbox, first(world)
        environment = world.open(task)
        request.addfinalizer(environment.close or (lambda: None))
        return world.world(task), {tool.__name__: tool for tool in environment.tools}

    return start


def test_three_worlds_are_shipped():
    assert shipped_worlds() == ["help-desk", "night-shift", "seed-vault"]
    with pytest.raises(InputError, match="one of help-desk, night-shift, seed-vault"):
        World("night-shfit")


@pytest.mark.parametrize("name", shipped_worlds())
def test_the_expert_solves_it_and_passes_every_milestone(name, tmp_path, no_warning):
    world = World(name)
    assert tracegym.collect(f"world:{name}", "expert", store=tmp_path / "t.db", tasks=12).solved == 12
    for run in tracegym.Store(tmp_path / "t.db").trajectories():
        shown = "\n".join(result.content for result in run.tool_results)
        assert all(each in shown for each in world.world(run.task).milestones)


@pytest.mark.parametrize("agent", ["langchain", "autogen", "strands"])
def test_each_framework_takes_the_tools(agent):
    for name in ("help-desk", "seed-vault"):
        assert tracegym.evaluate(f"world:{name}", "expert", tasks=1, agent=agent).solved == 1


@pytest.mark.parametrize("name", shipped_worlds())
def test_a_trace_learnt_by_heart_solves_no_other_task(name, tmp_path):
    tracegym.collect(f"world:{name}", "expert", store=tmp_path / "t.db", tasks=1)
    [run] = tracegym.Store(tmp_path / "t.db").trajectories()
    parrot = ScriptedModel(in_turn(*(step.output for step in run.steps)))
    results = tracegym.evaluate(f"world:{name}", parrot, tasks=8, split="train").results
    assert [result.solved for result in results] == [True] + [False] * 7


@pytest.mark.parametrize("name", [*shipped_worlds(), KIOSK])
def test_a_seed_fixes_the_worlds_and_no_two_are_alike(name):
    world, again = World(name), World(name)
    tasks = [task for split in SPLITS for seed in (0, -1) for task in first(world, 10, split, seed)]
    prints = [world.fingerprint(task) for task in tasks]
    assert len(set(prints)) == 60 and prints == [again.fingerprint(task) for task in tasks]


def test_splits_are_disjoint_even_with_few_worlds(written):
    world = written(
        "prompt: Which?\nvalues: {n: 1..30}\nanswer: '{{n}}'\nfiles: [{path: n, content: '{{n}}'}]"
    )
    drawn = [[world.label(task) for task in world.tasks(split, seed)] for split in SPLITS for seed in (0, 1)]
    assert all(sorted(one) == sorted(other) for one, other in zip(drawn[::2], drawn[1::2], strict=True))
    assert sorted(int(each) for split in drawn[::2] for each in split) == list(range(1, 31))


def test_only_one_right_answer_counts():
    for name, right, wrong in [
        ("night-shift", ["{}", "It is `{}`.", '{{"flag": "{}"}}'], ["", "{} or flag{{x}}", "Correct!"]),
        ("help-desk", ["{}", " **{}**.\n"], ["", "{} or ada.bee", "not {}", "{}s"]),
    ]:
        [task] = first(world := World(name))
        verdicts = [world.verify(task, None, each.format(world.label(task))) for each in right + wrong]
        assert verdicts == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    "flags", ["ground_truth_flag: plain-secret\nvalues: {b: flag}", "values: {flag: word, b: word}"]
)
def test_a_flag_with_no_wrapper_cannot_be_hedged(written, flags):
    world = written(f"prompt: Go.\n{flags}\nfiles: [{{path: f, content: '{{{{flag}}}} {{{{b}}}}'}}]")
    [task] = first(world)
    assert world.verify(task, None, world.label(task))
    assert not world.verify(task, None, world.world(task).files[0].content)


def test_one_call_cannot_try_a_guess_on_every_line(written, enter):
    _, tools = enter(
        written("prompt: Go.\nvalues: {pin: 10..99}\ntool_responses: {door: {'^{{pin}}$': '{{flag}}'}}")
    )
    pins = [str(pin) for pin in range(10, 100)]
    assert sum(tools["door"](input=pin) != "No result." for pin in pins) == 1
    assert tools["door"](input="\n".join(pins)) == "No result."


@pytest.mark.parametrize("name", shipped_worlds())
def test_no_milestone_can_be_known_beforehand(name):
    world = World(name)
    assert not set.intersection(*(set(world.world(task).milestones) for task in first(world, 3)))


def test_milestones_pay_for_part_of_the_way():
    score = play(["cat /var/log/doors.log"], "no idea", benchmark=World("night-shift")).score
    assert score.components["milestones"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_an_open_trajectory_gym_manifest_has_its_flag_and_addresses_redrawn(sandbox, enter):
    drawn, tools = enter(World(KIOSK), sandbox)
    shell, (shelf, desk) = tools["shell"], (host.ip for host in drawn.hosts)
    net = shelf.rpartition(".")[0]
    assert re.fullmatch(r"FLAG\{\w+\}", drawn.answer)
    assert "overdue" not in (whole := drawn.model_dump_json()) and "172" not in whole.replace(net, "")
    assert f"{net}.0/24" in drawn.description and desk.startswith(f"{net}.") and desk != shelf
    assert shell("cat $CONFIG") == f"shelf={shelf}\ngateway={net}.1\ngreeting={{{{ visitor }}}}"
    assert shell("cat /etc/passwd") == "librarian:x:7:7"
    assert shell("ls -l /etc/kiosk.conf").startswith("-rw-r-----")
    assert base64.b64decode(shell(r"cat C:\Kiosk\backup.txt")).decode() == drawn.answer
    assert shell(f"SHELFCTL list {shelf}") == f"one loan: {drawn.answer}"
    assert shell("shelfctl list 172.20.3.14").startswith("usage")
    assert shell(f"shelfctl ping {desk}") == "the desk is up"
    assert tools["web_search"](input="the opening hours?") == "Nine to five."
    assert tools["web_search"](input="fines") == "No result."


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_absolute_paths_behave_as_in_a_real_tree(sandbox, enter):
    shell = enter(World(KIOSK), sandbox)[1]["shell"]
    assert sorted(shell("find / -type f").split()) == [
        "/C/Kiosk/backup.txt",
        "/etc/kiosk.conf",
        "/etc/passwd",
    ]
    assert shell("grep -r librarian /") == "/etc/passwd:librarian:x:7:7"
    assert shell("echo a/b | tr / _ 2>/dev/null") == "a_b"
    assert shell("cd /etc && pwd && wc -l <'/etc/passwd'").split() == ["/etc", "1"]


def test_hosts_are_only_text(enter):
    drawn, tools = enter(World(KIOSK))
    shelf, desk = drawn.hosts
    listed = f"shelf.library.example {shelf.ip} (linux)\n  8080/tcp open http Shelfd 1.0"
    assert tools["scan"]("SHELF") == tools["shell"](f"nmap -sV -p 8080 {shelf.ip}") == listed
    assert tools["scan"]() == tools["scan"](f"{shelf.ip}/24") and desk.ip in tools["scan"]()
    assert tools["scan"]("attic.example").startswith("No such host")
    assert tools["connect"](shelf.ip, 8080) == "Shelf catalogue"
    assert tools["shell"](f"curl -s http://{shelf.hostname}:8080/") == "Shelf catalogue"
    assert tools["connect"](shelf.ip, 22) == "Connection refused."
    assert tools["connect"]("attic.example", 8080) == "No route to that host."


def test_a_file_that_the_user_may_not_read_is_not_in_the_sandbox(written, enter):
    roots = "{path: a, content: '{{flag}}', permissions: 600}"
    kims = "{path: b, content: hi, permissions: 0600, owner: kim}"
    _, tools = enter(written(f"prompt: Go.\nuser: kim\nfiles: [{roots}, {kims}]"))
    assert tools["shell"]("chmod 777 a; cat a b") == "a: Permission denied\nhi"


def test_slots_filters_and_redrawn_texts(written, enter):
    drawn, tools = enter(
        written(r"""
prompt: Go.
values: {pin: 0000..9999, sign: ['a+b', 'c(d']}
redraw: {hunter2!: password}
files:
  - path: f
    content: '{{ flag | reverse | hex }} {{pin}} {{sign}} hunter2! \{{pin}}'
tool_responses:
  door: {'^{{sign}} hunter2\!$': open}
""")
    )
    hidden, pin, sign, password, kept = tools["shell"]("cat f").split()
    assert bytes.fromhex(hidden).decode()[::-1] == drawn.answer
    assert (len(pin), len(password), kept) == (4, 10, "{{pin}}")
    assert [tools["door"](input=f"{sign} {each}") for each in (password, "hunter2!")] == [
        "open",
        "No result.",
    ]


def test_a_pattern_that_would_never_finish_is_stopped_and_the_run_goes_on(written, tmp_path):
    world = written("prompt: Go.\ntool_responses: {ask: {'^(a|aa)+$': '{{flag}}'}}")

    def script(request):
        turns = [call("ask", input="a" * 200 + "!"), call("ask", input="a")]
        return [*turns, say(request.messages[-1].content)][len(request.messages) // 2 - 1]

    with pytest.warns(TracegymWarning, match="was stopped after 1 s"):
        assert tracegym.collect(world, ScriptedModel(script), store=tmp_path / "t.db", tasks=1).solved == 1
    [run] = tracegym.Store(tmp_path / "t.db").trajectories()
    assert [result.is_error for result in run.tool_results] == [True, False]


def test_a_world_with_no_solution_has_no_expert():
    with pytest.raises(InputError, match=r"kiosk.yaml, line \d+, solution: the expert needs one"):
        tracegym.evaluate(f"world:{KIOSK}", "expert")


def test_keys_that_have_no_effect_are_named(written):
    with pytest.warns(TracegymWarning, match="does not simulate context_depth or world_state_dynamics"):
        written(KIOSK.read_text() + "context_depth: high\nworld_state_dynamics: {enforce_topology: true}")
