"""Real programs in Linux namespaces: no network, no host files but the system's, and a clean environment."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from tracegym.core.errors import InfraError
from tracegym.plugins.sandboxes.channel import Process
from tracegym.plugins.sandboxes.seccomp import MACHINES, seccomp_filter
from tracegym.plugins.sandboxes.supervised import ENVIRONMENT, SupervisedSandbox

_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
#: Seen read-only. Not all of /usr, since programs and their data are often kept in /usr/src.
SYSTEM = (
    *(f"{root}/{part}" for root in ("/usr", "/usr/local") for part in _PARTS),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/magic", "/etc/protocols", "/etc/services"),
)
_MADE_UP = {
    "/etc/passwd": b"sandbox:x:1000:1000::/tmp:/bin/bash\n",
    "/etc/group": b"sandbox:x:1000:\n",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
}
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
_SHELL = "/run/supervisor"
_NOBODY = 65534
_INSTALL = "`sudo apt install bubblewrap` or `sudo dnf install bubblewrap`"


class BubblewrapSandbox(SupervisedSandbox):
    @staticmethod
    def missing() -> str | None:
        if sys.platform != "linux":
            return "The bubblewrap sandbox needs Linux. Use WSL 2 or a Linux machine, or `--sandbox docker`."
        if (program := shutil.which("bwrap")) is None:
            return f"The bubblewrap sandbox is not installed. Install it with {_INSTALL}."
        return _probe(program)

    def _ulimits(self) -> str:
        return f"{super()._ulimits()} -u {self.limits.processes}"

    def _spawn(self, program: list[str], folders: Mapping[str, int]) -> Process:
        line = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user", "--disable-userns"]
        line += ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
        line += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
        line += ["--proc", "/proc", "--dev", "/dev"]
        for path in map(Path, SYSTEM):
            if path.is_symlink() and path.is_dir() and str(path.resolve()) in SYSTEM:
                line += ["--symlink", str(path.resolve()), str(path)]
            elif path.exists():
                line += ["--ro-bind", str(path), str(path)]
        for folder, size in {**folders, "/dev/shm": 16 << 20}.items():
            line += ["--size", str(size), "--tmpfs", folder]
        for name, value in {**ENVIRONMENT, "PATH": _PATH, "USER": "sandbox"}.items():
            line += ["--setenv", name, value]
        with ExitStack() as stack:
            given = {name: _pipe(content, stack) for name, content in _MADE_UP.items()}
            for name, descriptor in given.items():
                line += ["--perms", "0644", "--file", str(descriptor), name]
            rules = _pipe(seccomp_filter(platform.machine()), stack)
            # A copy that cannot be read, so that commands cannot trace the supervisor or open its pipes.
            shell = stack.enter_context(Path(shutil.which(program[0], path=_PATH) or "/bin/bash").open("rb"))
            line += ["--seccomp", str(rules), "--perms", "0111", "--file", str(shell.fileno()), _SHELL]
            # Both are file systems in memory, with no size limit.
            line += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", _SHELL, *program[1:]]
            # The process limit does not bind root.
            user: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            process = subprocess.Popen(
                line,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env={},
                cwd="/",
                pass_fds=[*given.values(), rules, shell.fileno()],
                start_new_session=True,
                **(user if os.geteuid() == 0 else {}),
            )
        if os.geteuid() == 0:  # or a command could not open /dev/stdout and /dev/stderr
            for pipe in filter(None, (process.stdout, process.stderr)):
                os.fchown(pipe.fileno(), _NOBODY, _NOBODY)
        return process


class _Unchecked(BubblewrapSandbox):
    @staticmethod
    def missing() -> None:
        return None


def _pipe(content: bytes, stack: ExitStack) -> int:
    """A descriptor from which bwrap reads the content, so that no file is made on the host."""
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.write(writing, content)
    os.close(writing)
    return reading


@cache
def _probe(program: str) -> str | None:
    """Start a sandbox as an episode would."""
    if platform.machine() not in MACHINES:
        return (
            f"The bubblewrap sandbox needs x86-64 or ARM64, not {platform.machine()}. Use `--sandbox docker`."
        )
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 14):
        return (
            "The bubblewrap sandbox needs Linux 5.14 or later to limit its processes, and this is "
            f"{platform.release()}. Update the kernel, or use `--sandbox docker`."
        )
    try:
        _Unchecked({}).close()
    except InfraError as error:
        cause = str(error).partition(": ")[2].rstrip(".")
        return f"The bubblewrap sandbox cannot start {program} ({cause}). {_remedy(cause)}"
    return None


def _remedy(cause: str) -> str:
    if "Unknown option" in cause:
        return "It needs bubblewrap 0.8 or later, as in Debian 12 and Ubuntu 24.04."
    if _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor forbids user namespaces. Allow them for bwrap with the profile bwrap-userns-restrict "
            "from the package apparmor-profiles, or for all programs with "
            "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    for name, value in (("kernel/unprivileged_userns_clone", 1), ("user/max_user_namespaces", 15000)):
        if _setting(name) == "0":
            return f"User namespaces are off. Allow them with `sudo sysctl {name.replace('/', '.')}={value}`."
    return (
        "It needs user namespaces for unprivileged users, which most containers forbid, and root runs it as "
        "the user nobody. Run tracegym outside the container, or use `--sandbox docker`."
    )


def _setting(name: str) -> str | None:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return None
