"""What all built-in sandboxes do alike."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.sandboxes import need_bubblewrap, need_docker, stand_in_docker
from tests.scripted import openai_server, say
from tracegym.core.errors import InputError, TracegymError
from tracegym.core.registry import registry


@pytest.fixture(params=["virtual", "bubblewrap", "docker stand-in", "docker"])
def make(request, tmp_path, monkeypatch):
    {
        "virtual": lambda: None,
        "bubblewrap": need_bubblewrap,
        "docker stand-in": lambda: stand_in_docker(tmp_path, monkeypatch),
        "docker": need_docker,
    }[request.param]()
    kind = registry().load("sandbox", request.param.split()[0])
    with ExitStack() as stack:
        yield lambda files, **limits: stack.enter_context(closing(kind(files, **limits)))


def test_a_command_gives_its_two_streams_and_its_status(make):
    result = make({}).run("pwd; printf out; echo err >/dev/stderr; cat; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("/task\nout", "err\n", 3)


def test_files_arrive_whole_with_fixed_times_and_scripts_can_be_run(make):
    files = {
        "./a/b c/é.bin": bytes([0, 200, 255]),
        "-x": b"",
        "go": b"#!/bin/sh\necho ran\n",
        "n" * 200: b"long",
    }
    sandbox = make(files)
    assert sandbox.run("base64 'a/b c/é.bin'; ./go; cat ./-x nnn*").stdout == "AMj/\nran\nlong"
    assert (
        sandbox.run("stat -c '%Y %a' go ./-x a").stdout == "1704067200 755\n1704067200 644\n1704067200 755\n"
    )


def test_files_the_folder_variables_and_functions_last_through_an_episode_and_no_longer(make):
    files = {"a/old": b""}
    first = make(files)
    first.run("cd a; echo kept > new; echo too > /tmp/t; X='1 2'; export Y=3; f() { echo four; }; exit 1")
    assert first.run('pwd; cat new /tmp/t; echo "$X" $Y; f').stdout == "/task/a\nkept\ntoo\n1 2 3\nfour\n"
    assert make(files).run('ls a; cat /tmp/t; f; echo "[$X$Y]"').stdout == "old\n[]\n"


@pytest.mark.parametrize(
    "files",
    [
        *({name: b""} for name in ("../x", "a/../../x", "/etc/x", "", ".", "a\0b", "\ud800", "n" * 256)),
        {"a": b"", "a/b": b""},
        {"a": b"", "./a": b""},
        {"a": "text"},
    ],
    ids=lambda files: ascii(files)[:30],
)
@pytest.mark.parametrize("name", ["virtual", "bubblewrap", "docker"])
def test_bad_files_are_refused(name, files):
    with pytest.raises(InputError, match="file"):
        registry().load("sandbox", name)(files)


def test_odd_commands_leave_the_sandbox_working(make):
    sandbox = make({})
    assert sandbox.run("echo é\ud800 a\0b").stdout == "é? ab\n"
    assert sandbox.run("cat <<'E'\n$a \\n %s\nE").stdout == "$a \\n %s\n"
    assert "100,000 bytes" in sandbox.run("echo " + "x" * 100_000).stderr
    for command in ("", "echo 'open", "cat <<E", "exit", "set -e; false", "kill -9 $$", "trap '' EXIT", "\\"):
        sandbox.run(command)
        assert sandbox.run("false; echo fine").stdout == "fine\n", command


def test_the_hosts_files_variables_and_servers_are_out_of_reach(make, tmp_path, monkeypatch):
    (tmp_path / "outside.txt").write_text("private")
    monkeypatch.setenv("OUTSIDE", "private")
    sandbox = make({})
    seen = sandbox.run(f"cat {tmp_path}/outside.txt /proc/*/environ; env; echo $OUTSIDE end").stdout
    assert "private" not in seen
    assert seen.endswith("end\n")
    sandbox.run(f"mkdir -p {tmp_path}; echo changed > {tmp_path}/outside.txt")
    assert (tmp_path / "outside.txt").read_text() == "private"
    with openai_server(lambda _: say("private")) as server:
        port = re.search(r":(\d+)", server.url)[1]
        assert sandbox.run(f"""curl -d '{{"messages": []}}' {server.url}""").exit_code != 0
        assert sandbox.run(f"read line < /dev/tcp/127.0.0.1/{port}").exit_code == 1
    assert server.bodies == []


@pytest.mark.heavy
@pytest.mark.parametrize("command", ["sleep 1000", "yes", "x=a; while :; do x=$x$x; done"])
def test_a_hang_a_flood_and_a_hog_end_and_the_episode_goes_on(make, command, request):
    limits = {"seconds": 2} if "sleep" in command else {}
    sandbox = make({}, **limits, **({} if "virtual" in request.node.name else {"memory": 64 << 20}))
    sandbox.run("echo kept > a")
    result = sandbox.run(command)
    assert result.exit_code != 0
    assert re.search("limit|cannot allocate", result.stderr)
    assert len(result.stdout) <= 1 << 20
    assert sandbox.run("cat a").stdout == "kept\n"
    assert make({}).run("echo next").stdout == "next\n"


def test_it_outlives_the_thread_that_made_it_and_takes_commands_from_many(make):
    with ThreadPoolExecutor(1) as pool:
        sandbox = pool.submit(make, {}).result()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(sandbox.run, (f"echo {number}" for number in range(16))))
    assert [(each.stdout, each.stderr) for each in results] == [(f"{number}\n", "") for number in range(16)]


def test_it_closes_twice_and_then_runs_nothing(make):
    sandbox = make({})
    sandbox.close()
    sandbox.close()
    with pytest.raises(TracegymError, match="closed"):
        sandbox.run("echo late")


@pytest.mark.heavy
def test_the_manuals_example_runs(capsys):
    need_bubblewrap()
    page = (Path(__file__).parents[3] / "docs/sandboxes.md").read_text()
    [block] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(block, {})
    assert capsys.readouterr().out == "2\nStopped at the time limit of 2 s.\n"
