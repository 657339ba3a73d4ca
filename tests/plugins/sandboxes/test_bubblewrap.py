import gc
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import tracegym
from tests.sandboxes import eventually, need_bubblewrap, processes_with, write
from tests.scripted import ScriptedModel, call, in_turn, say
from tracegym.core.errors import InputError, TracegymError
from tracegym.plugins.benchmarks.shell import shell_tool
from tracegym.plugins.sandboxes import bubblewrap
from tracegym.plugins.sandboxes.bubblewrap import BubblewrapSandbox
from tracegym.plugins.sandboxes.channel import Reply

MIB = 1 << 20
#: `tail` keeps a line until it ends.
HOLD = "(head -c 20000000 /dev/zero; sleep 1000) | tail"
#: Starts up to 40 processes, and says how many it could.
FORKS = """perl -e 'while ($n < 40) { $p = fork() // last; $p or sleep 99, exit; $n++ } print $n'"""


@pytest.fixture
def make():
    need_bubblewrap()
    with ExitStack() as stack:
        yield lambda files=(), **limits: stack.enter_context(
            closing(BubblewrapSandbox(dict(files), **limits))
        )


@pytest.fixture
def nap():
    """A length for `sleep` that no other process has among its arguments."""
    return f"1000.{secrets.randbelow(10**12)}"


def sleeping(nap):
    return processes_with(f"sleep\0{nap}")


def test_a_file_that_anyone_may_read_is_not_there(make):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).chmod(0o644)
        assert "No such file" in make().run(f"cat {file.name}").stderr


def test_only_three_folders_can_be_written_and_each_is_limited(make):
    sandbox = make({"given": bytes(2 * MIB)}, disk=MIB)
    for folder in ("/", "/usr/bin", "/etc", "/dev", "/run"):
        assert "Read-only" in sandbox.run(f"touch {folder}/new").stderr
    for folder, most in (("/task", MIB + 65536), ("/tmp", MIB), ("/dev/shm", 16 * MIB)):
        result = sandbox.run(f"head -c 20000000 /dev/zero > {folder}/big; wc -c < {folder}/big")
        assert "No space left" in result.stderr
        assert MIB <= int(result.stdout) <= most
    assert sandbox.run("rm big; echo room > a; cat a").stdout == "room\n"


@pytest.mark.heavy
def test_a_hang_that_ignores_signals_keeps_its_output_and_leaves_no_process(make, nap):
    result = make(seconds=2).run(f"trap '' TERM INT; echo began; setsid sleep {nap} & sleep {nap}")
    assert (result.stdout, result.exit_code) == ("began\n", 124)
    assert result.stderr == "Stopped at the time limit of 2 s.\n"
    assert sleeping(nap) == []


def test_a_function_that_cannot_be_read_back_does_not_lose_the_folder(make):
    sandbox = make()
    sandbox.run("shopt -s extglob\nf() { ls @(a|b); }; cd /tmp")
    assert sandbox.run("pwd").stdout == "/tmp\n"


def test_background_jobs_end_with_their_command(make, nap):
    assert make().run(f"nohup setsid sleep {nap} & sleep 0.1").exit_code == 0
    assert sleeping(nap) == []


def test_output_is_cut_exactly_at_its_limit(make):
    sandbox = make(output=1000)
    whole, over = (sandbox.run(f"head -c {size} /dev/zero") for size in (1000, 1001))
    assert (len(whole.stdout), whole.exit_code, len(over.stdout), over.exit_code) == (1000, 0, 1000, 137)
    assert sandbox.run("yes >&2").stderr == "y\n" * 500 + "Stopped at the output limit of 1,000 bytes.\n"


@pytest.mark.parametrize("size", [1, 7, 33, 1000])
def test_a_reply_reads_the_same_however_it_is_split(size):
    reply, sent = Reply("m" * 32, 100), b"x" * 100 + b"m" * 32 + b" 7\n"
    for at in range(0, len(sent), size):
        reply.out.add(sent[at : at + size])
        assert not reply.flooded
    assert (reply.out.kept, reply.out.status) == (b"x" * 100, "7")


def test_memory_is_limited_for_all_processes_together(make):
    sandbox = make(memory=64 * MIB, seconds=120)
    assert sandbox.run("head -c 20000000 /dev/zero | tail | wc -c").stdout == "20000000\n"
    result = sandbox.run(f"for n in 1 2 3 4; do {HOLD} & done; wait")
    assert (result.stderr, result.exit_code) == ("Stopped at the memory limit of 64 MiB.\n", 137)


def test_memory_that_no_process_holds_is_refused(make):
    assert make().run("perl -e 'shmget(0, 4096, 0600) // print $!'").stdout == "Function not implemented"


def test_processes_are_limited_in_each_sandbox_by_itself(make):
    sandboxes = [make(processes=16) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        counts = {int(each.stdout) for each in pool.map(lambda one: one.run(f"{FORKS}; sleep 1"), sandboxes)}
    assert len(counts) == 1
    assert 10 <= min(counts) < 16


def test_the_limits_hold_for_a_user_who_is_not_root(make):
    program = f"""
import os
from tracegym.plugins.sandboxes.bubblewrap import BubblewrapSandbox
BubblewrapSandbox({{}}).run("")  # while the installation can still be read
if os.geteuid() == 0:
    os.setgroups([]), os.setgid(54321), os.setuid(54321)
sandbox = BubblewrapSandbox({{}}, processes=16, memory=64 << 20, disk=1 << 20, seconds=120)
for command in ({FORKS!r}, "for n in 1 2 3 4; do {HOLD} & done; wait", "cat /dev/zero > a", "yes >&2"):
    result = sandbox.run(command)
    print((result.stdout + result.stderr).splitlines()[-1])
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    forks, memory, disk, output = said.splitlines()
    assert 10 <= int(forks) < 16
    assert ("memory limit" in memory, "No space" in disk, "output limit" in output) == (True, True, True)


def test_a_command_cannot_stop_its_supervisor_or_raise_its_limits(make):
    sandbox = make({"a": b"kept"})
    for command in (
        "kill -9 1",
        "kill -STOP 1",
        "pkill -9 bash; kill 0",
        "kill 1; kill -HUP 1",
        "kill -INT $$",
    ):
        assert "started again" not in sandbox.run(command).stderr
    for command in ("echo x > /proc/1/fd/1", "ulimit -u 9999", "ulimit -d unlimited", "unshare -U true"):
        assert sandbox.run(command).exit_code == 1
    assert sandbox.run("cat a").stdout == "kept"


def test_a_sandbox_that_dies_is_started_again_and_says_so(make):
    sandbox = make({"a": b"first"})
    result = sandbox.run("echo second > a; prlimit --pid 1 --nofile=1; sleep 1000")
    assert result.exit_code != 0
    assert "started again with the task's first files" in result.stderr
    assert sandbox.run("cat a").stdout == "first"


def test_closing_ends_a_running_command(make, nap):
    sandbox = make(seconds=1000)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.run, f"sleep {nap}")
        eventually(lambda: sleeping(nap))
        sandbox.close()
        with pytest.raises(TracegymError, match="closed"):
            running.result()
    eventually(lambda: not sleeping(nap))


def test_nothing_is_left_when_tracegym_is_killed(make, nap, tmp_path):
    program = f"from {bubblewrap.__name__} import BubblewrapSandbox as B; B({{}}, seconds=999).run(input())"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, cwd=tmp_path, env=environment) as owner:
        try:
            owner.stdin.write(f"touch a /tmp/b; sleep {nap}\n".encode())
            owner.stdin.flush()
            eventually(lambda: sleeping(nap))
        finally:
            owner.kill()
    eventually(lambda: not processes_with(nap))
    assert list(tmp_path.iterdir()) == []


def test_a_sandbox_that_is_dropped_ends(make):
    process = BubblewrapSandbox({})._channel.process
    gc.collect()
    assert process.poll() is not None


@pytest.mark.parametrize("count", [8, pytest.param(64, marks=pytest.mark.slow)])
def test_many_episodes_run_at_once_and_a_limit_is_the_policys_failure(make, count):
    together = threading.Barrier(count)

    class Numbers(tracegym.Benchmark):
        def tasks(self, split, seed):
            return [tracegym.Task(id=str(number), prompt=f"Read {number}.") for number in range(count)]

        def open(self, task):
            sandbox = make({"n": task.id.encode()}, output=100, seconds=200)
            together.wait(200)
            return tracegym.Environment(tools=[shell_tool(sandbox, 200)], close=sandbox.close)

        def verify(self, task, environment, answer):
            return answer == task.id

    def script(request):
        command = "yes" if request.task.id == "7" else "cat n"
        return in_turn(call("shell", command=command), say(request.messages[-1].content))(request)

    result = tracegym.evaluate(Numbers(), ScriptedModel(script), tasks=count, concurrency=count)
    assert (result.tasks, result.solved, result.infra_errors) == (count, count - 1, 0)


def test_it_leaves_no_descriptor_open(make):
    def pipes():
        found = set()
        for path in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                found.add(str(path.readlink()))
        return {name for name in found if name.startswith("pipe:") or name.endswith("bash")}

    before = pipes()
    make({"a": b""}).close()
    assert pipes() <= before


def test_a_wrong_limit_is_named():
    with pytest.raises(InputError, match="seconds is 0"):
        BubblewrapSandbox({}, seconds=0)


def test_without_the_program_it_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install bubblewrap"):
        BubblewrapSandbox({})
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux" in BubblewrapSandbox.missing()


@pytest.mark.parametrize(
    ("said", "settings", "remedy"),
    [
        ("Unknown option --disable-userns", {}, "bubblewrap 0.8"),
        ("uid map: Permission denied", {"kernel/apparmor_restrict_unprivileged_userns": "1"}, "AppArmor"),
        ("No space left on device", {"user/max_user_namespaces": "0"}, "sysctl user.max_user_namespaces="),
        ("No permissions to create new namespace", {}, "containers"),
    ],
)
def test_a_program_that_cannot_start_is_explained(make, monkeypatch, said, settings, remedy):
    with tempfile.TemporaryDirectory() as name:  # tmp_path is closed to the user nobody
        folder = write(Path(name), {"bwrap": f"#!/bin/sh\necho 'bwrap: {said}' >&2; exit 1"})
        for path in (folder, folder / "bwrap"):
            path.chmod(0o755)
        monkeypatch.setenv("PATH", name)
        monkeypatch.setattr(bubblewrap, "_setting", settings.get)
        assert re.search(f"{said}.*{remedy}", BubblewrapSandbox.missing())
