import subprocess
import sys

import pytest

from tests.scripted import openai_server, say
from tracegym import InputError
from tracegym.plugins.sandboxes.virtual import VirtualSandbox


def test_files_and_the_folder_last_through_an_episode_and_no_longer():
    files = {"a/b.bin": bytes([0, 200, 255])}
    first = VirtualSandbox(files)
    first.run("cd a; echo kept > new.txt")
    assert first.run("cat new.txt; base64 b.bin").stdout == "kept\nAMj/\n"
    assert VirtualSandbox(files).run("ls a").stdout == "b.bin\n"


def test_the_hosts_files_variables_and_servers_are_out_of_reach(tmp_path, monkeypatch):
    (tmp_path / "outside.txt").write_text("private")
    monkeypatch.setenv("OUTSIDE", "private")
    sandbox = VirtualSandbox({})
    assert "private" not in sandbox.run(f"cat {tmp_path}/outside.txt; env; echo $OUTSIDE").stdout
    sandbox.run(f"mkdir -p {tmp_path}; echo changed > {tmp_path}/outside.txt")
    assert (tmp_path / "outside.txt").read_text() == "private"
    with openai_server(lambda _: say("private")) as server:
        assert sandbox.run(f"""curl -d '{{"messages": []}}' {server.url}""").exit_code != 0
    assert server.bodies == []


@pytest.mark.parametrize("command", ["sleep 1000", "sleep 1000 &", "while :; do :; done"])
def test_a_hang_ends_at_a_limit_and_the_next_command_works(command):
    sandbox = VirtualSandbox({"a.txt": b"still here"}, seconds=0.5)
    assert "limit" in sandbox.run(command).stderr
    assert sandbox.run("cat a.txt").stdout == "still here"


@pytest.mark.parametrize("command", ["echo \ud800", "echo a\0b", "echo 'open", "", "exit 3"])
def test_odd_commands_do_not_raise(command):
    sandbox = VirtualSandbox({})
    sandbox.run(command)
    assert sandbox.run("echo fine").stdout == "fine\n"


def test_file_times_and_random_numbers_are_pinned():
    first, second = (VirtualSandbox({"a": b""}).run("ls -l; echo $RANDOM").stdout for _ in range(2))
    assert first == second
    assert "2024-01-01" in first


def test_files_past_the_limit_are_refused():
    with pytest.raises(InputError, match="1,000,000 bytes"):
        VirtualSandbox({"big": bytes(1_000_001)})


def test_a_command_past_the_memory_limit_is_ended_and_changes_nothing():
    sandbox, beside = (VirtualSandbox({"log": b"Failed password\n" * 60_000}, seconds=60) for _ in range(2))
    for each in (sandbox, beside):
        each.run("x=1; echo new > note")
    result = sandbox.run("rm note; x=2; cat $(yes log | head -5000) | wc -l")
    assert (result.exit_code, "memory limit" in result.stderr) == (137, True)
    for each in (sandbox, beside):
        assert each.run("echo $x; cat note; wc -l < log").stdout == "1\nnew\n60000\n"


def test_where_the_system_limits_no_memory_it_is_measured():
    program = """
import threading, time
from tracegym.plugins.sandboxes.interpreter.__main__ import _watch_memory
threading.Thread(target=_watch_memory, daemon=True).start()
held = [time.sleep(0.02) or b"x" * (4 << 20) for _ in range(200)]"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 3


@pytest.mark.parametrize("command", ['a=(x); while :; do a=("${a[@]}" "${a[@]}"); done', "echo '9^9^9' | bc"])
def test_a_command_that_ignores_the_time_limit_is_ended_and_the_files_stay(command):
    sandbox = VirtualSandbox({"given": b"old\n"}, seconds=0.3)
    sandbox.run("mkdir d; cd d; echo new > made; ln -s ../given link; chmod 600 made; touch -d @5 made")
    result = sandbox.run(command)
    assert result.exit_code and "limit" in result.stderr
    seen = sandbox.run("cat made link; stat -c '%a %Y' made ../given").stdout
    assert seen == "new\nold\n600 5\n644 1704067200\n"


def test_files_that_the_interpreter_refuses_are_named():
    with pytest.raises(InputError, match=r"cannot hold the files.*U\+0001"):
        VirtualSandbox({"a\x01": b""}).run("ls")


@pytest.mark.parametrize(
    ("command", "right"),
    [
        ("echo '2^64; 9007199254740993 + 0' | bc", f"{2**64} 9007199254740993"),
        ("echo '7/2*2; -2^2; 2^3^2; -7%3; x=5; x+=1; x>5' | bc", "6 4 512 -1 1"),
        ("echo 'scale=2; 2/3; 1.25*1.25; sqrt(2); 2^-2' | bc", ".66 1.56 1.41 .25"),
        ("echo 'obase=16; 255; ibase=2; 1010; obase=A; ibase=A; 12' | bc", "FF A 12"),
        (
            "echo 'a(1); l(8); e(1)' > f; bc -l f",
            ".78539816339744830961 2.07944154167983592825 2.71828182845904523536",
        ),
        ("expr 1 + 2 \\* 3; expr 9223372036854775807 + 1; expr 007 = 7; expr length abc", f"7 {2**63} 1 3"),
        (
            "seq -s, 3; seq 0.5 0.5 1; echo 1024 | numfmt --to=iec; echo 2 | xargs seq",
            "1,2,3 0.5 1.0 1.0K 1 2",
        ),
        ("seq -s '' 20; echo 'x{1..20000}'", "".join(map(str, range(1, 21))) + " x{1..20000}"),
        ("seq 3 > a; diff a <(seq 2); seq 3 | diff a -", "3d2 < 3"),
        ("echo {a..z}{a..z}{a..z} {1..10000} {1..90000..9000} | wc -w", f"{26**3 + 10010}"),
        ("echo '[" + ",".join(['{"a":1,"b":2}'] * 30) + "]' | jq length", "30"),
        ("head -c 8192 /dev/urandom | wc -c; printf 'a\\000' | wc -c", "8192 2"),
    ],
)
def test_a_command_is_right(command, right):
    result = VirtualSandbox({}).run(command)
    assert (result.stdout.split(), result.stderr, result.exit_code) == (right.split(), "", 0)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("echo {a..z}{a..z}{a..z}{a..z} | wc -w", "expands past"),
        ("echo " + "{{a..z},{0..9}}" * 3, "expands past"),
        ("echo " + "{a,b}" * 14, "expands past"),
        ("for i in {1..20000}; do :; done", "expands past"),
        ("n=20000; eval echo {1..$n}", "expands past"),
        ("bash many", "expands past"),
        ("./many", "expands past"),
        ("echo 'for (i=0; i<3; i++) i' | bc | cat", "syntax error at 'for'"),
        ("echo '1/0' | bc", "division by zero"),
        ("echo 'FF' | bc", "Set ibase"),
        ("echo '2^64' | /usr/bin/bc", "by its name"),
        ("expr length abc + 1", "one operation"),
        ("seq 9007199254740992 9007199254740995", "15 digits"),
        ("echo 9007199254740993 | numfmt", "15 digits"),
        ("seq 200000 2>/dev/null | wc -l", "100,000 lines"),
        ("diff <(seq 4000) <(seq 2 4000) | wc -l", "3,000 lines"),
        ("head -c 20K /dev/urandom | wc -c", "ends early"),
        ("tr -dc a-z < /dev/urandom | head -c 5000", "ends early"),
        ("head -c 3000000 /dev/zero | wc -c", "ends early"),
        ("printf 'a\\x00b' | wc -c", "drops"),
        ("seq 90000", "cut at its limit"),
    ],
)
def test_a_command_that_cannot_be_right_fails_and_says_why(command, cause):
    result = VirtualSandbox({"many": b"#!/bin/bash\necho {1..20000}\n"}).run(command)
    assert result.exit_code and cause in result.stderr


def test_a_script_that_would_be_refused_can_be_read():
    assert VirtualSandbox({"a.sh": b"echo {1..20000}"}).run("cat ./a.sh").stdout == "echo {1..20000}"
