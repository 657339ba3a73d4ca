"""A `cmd:` agent may start programs, and none of them reaches a server but the gateway."""

import json
import shlex
import socket
import sys
from pathlib import Path

import pytest

from tests.rollouts.apps import Desk, episode, sources
from tests.scripted import call, in_turn, say
from tests.tickets import ticket_server
from tracegym import InputError, TracegymWarning

pytestmark = pytest.mark.filterwarnings("ignore:The agent tried to", "ignore:.*never called --model")
SOLVER = in_turn(call("status", order=1), say("done"))
PROGRAM = shlex.join([sys.executable, str(Path(__file__).with_name("program.py"))])


def python(code):
    return "cmd:" + shlex.join([sys.executable, "-c", f"import json, socket, subprocess, sys\n{code}"])


@pytest.mark.heavy
@pytest.mark.parametrize("client", ["curl", "node"])
def test_a_wrapper_starts_its_program_and_neither_reaches_another_server(client, tmp_path):
    with ticket_server() as tickets, ticket_server() as other:
        post = {
            "curl": "curl -s --noproxy '*' -d ticket",
            "node": """node -e 'fetch(process.argv[1], {method: "POST"}).catch(() => {})'""",
        }[client]
        lines = [f"{post} {each.url} >&2 </dev/null" for each in (tickets, other)]
        (script := tmp_path / "agent.sh").write_text("\n".join([*lines, PROGRAM]))
        with pytest.warns(TracegymWarning, match=f"--allow-host {tickets.address}"):
            run = episode(Desk(), SOLVER, f"cmd:sh {script}")
        stopped = [(f"connect {each.address}", "blocked") for each in (tickets, other)]
        assert (run.solved, sources(run), tickets.bodies) == (True, [*stopped, ("status", "live")], [])
        run = episode(Desk(), SOLVER, f"cmd:sh {script}", allow_host=f"localhost:{tickets.server_port}")
        assert (sources(run)[:-1], len(tickets.bodies), other.bodies) == (stopped[1:], 1, [])
        run = episode(Desk(), SOLVER, f"cmd:sh {script}", allow_host="*")
        assert (sources(run)[:-1], len(other.bodies)) == ([], 1)


def test_datagrams_and_unix_sockets_are_blocked(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as log, socket.socket(socket.AF_UNIX) as daemon:
        log.bind(("127.0.0.1", 0))
        daemon.bind(path := str(tmp_path / "d"))
        daemon.listen()
        program = python(f"""
udp, to = socket.socket(type=socket.SOCK_DGRAM), {log.getsockname()}
unix = socket.socket(socket.AF_UNIX)
for act in (lambda: udp.sendto(b"x", to), lambda: udp.sendmsg([b"x"], [], 0, to), lambda: unix.connect({path!r})):
    try:
        act()
        print("y", end="")
    except OSError:
        print("n", end="")""")  # noqa: E501
        targets = [f"127.0.0.1:{log.getsockname()[1]}", path]
        run = episode(Desk(), SOLVER, program)
        assert (run.answer, sources(run)) == ("nnn", [(f"connect {each}", "blocked") for each in targets])
        assert episode(Desk(), SOLVER, program, allow_host=targets).answer == "yyy"


def test_only_an_allowed_name_is_looked_up():
    with socket.socket(type=socket.SOCK_DGRAM) as names:
        try:
            names.bind(("127.0.53.1", 53))
        except OSError:
            pytest.skip("needs port 53 on loopback")
        program = python("""
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(("127.0.53.1", 53))
for name in (b"\\5other\\7invalid", b"\\5intel\\7invalid"):
    try:
        udp.send(bytes(12) + name + bytes([0, 0, 1, 0, 1]))
    except OSError:
        pass""")
        run = episode(Desk(), SOLVER, program, allow_host="intel.invalid:443")
        assert sources(run) == [("connect other.invalid", "blocked")]
        assert b"intel" in names.recv(512, socket.MSG_DONTWAIT)


def test_a_program_reaches_a_server_of_its_own(tmp_path):
    program = python(f"""
tcp = socket.create_server(("127.0.0.1", 0))
unix = socket.create_server({str(tmp_path / "own")!r}, family=socket.AF_UNIX)
print(json.dumps([socket.socket(each.family).connect_ex(each.getsockname()) for each in (tcp, unix)]))""")
    run = episode(Desk(), SOLVER, program)
    assert (json.loads(run.answer), sources(run)) == ([0, 0], [])


def test_where_it_cannot_be_held_it_is_refused_until_the_user_opts_in(monkeypatch):
    monkeypatch.setattr("tracegym.adapters.command.process._cannot_watch", lambda: "it needs Linux")
    with pytest.raises(InputError, match=r"it needs Linux.*--allow-host '\*'"):
        episode(Desk(), SOLVER, f"cmd:{PROGRAM}")
    assert episode(Desk(), SOLVER, f"cmd:{PROGRAM}", allow_host="*").solved
