"""A script that runs a program, and leaves no process behind: `keeper.py SOCKET JUDGE PROGRAM...`.

It ends them when the program exits or the socket closes, which happens even if tracegym is killed. Then it
writes `exit CODE` to the socket, or `errno NUMBER` if the program could not be started.
Unless JUDGE is `-`, it is a second socket, on which it asks whether the program may reach each server.
"""

import importlib
import os
import signal
import sys
import threading
from contextlib import suppress

CONNECTIONS = os.path.join(os.path.dirname(__file__), "connections.py")  # noqa: PTH118, PTH120 - starts sooner
_SET_CHILD_SUBREAPER = 36


def command_line(line: int, words: list[str], judge: int | None = None) -> list[str]:
    """What starts this script. `line` and `judge` are descriptors that it inherits."""
    return [sys.executable, "-I", "-S", __file__, str(line), "-" if judge is None else str(judge), *words]


def main(line: int, judge: str, words: list[str]) -> None:
    os.set_inheritable(line, False)
    if sys.platform == "linux":
        import ctypes

        # Orphans become this process's children, so that one which left the group is still found.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if judge != "-":
        _watch_connections(int(judge))
    try:
        program = os.posix_spawn(
            words[0], words, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ]
        )
    except OSError as error:
        report = f"errno {error.errno}"
    else:
        threading.Thread(target=_kill_at_hang_up, args=(line, program), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: _kill(program, -program))
        while (ended := os.wait())[0] != program:
            pass
        _kill(-program)
        _kill_orphans()
        report = f"exit {os.waitstatus_to_exitcode(ended[1])}"
    with suppress(OSError):  # nobody is left to tell
        os.write(line, report.encode())


def _watch_connections(judge: int) -> None:
    def ask(host: str, port: int) -> bool:
        os.write(judge, os.fsencode(f"{port} {host}"))
        return os.read(judge, 1) == b"y"

    os.set_inheritable(judge, False)
    sys.path.append(os.path.dirname(__file__))  # noqa: PTH120 - starts sooner
    importlib.import_module("connections").watch(ask)


def _kill_at_hang_up(line: int, program: int) -> None:
    with suppress(OSError):
        os.read(line, 1)
    _kill(program, -program)


def _kill(*targets: int) -> bool:
    """Whether the signal reached any of them."""
    reached = False
    for target in targets:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
            reached = True
    return reached


def _kill_orphans() -> None:
    with suppress(ChildProcessError, FileNotFoundError):  # none is left, or there is no /proc
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                if not _kill(*filter(_is_child, map(int, filter(str.isdigit, os.listdir("/proc"))))):  # noqa: PTH208
                    return
                os.wait()


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
