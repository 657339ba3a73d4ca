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
