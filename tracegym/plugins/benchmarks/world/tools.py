"""The tools of one episode in a drawn world."""

import inspect
import ipaddress
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tracegym.core.benchmark import Environment
from tracegym.core.errors import InfraError
from tracegym.core.protocols import CommandResult, Sandbox
from tracegym.core.registry import registry
from tracegym.plugins.benchmarks.shell import shell_tool
from tracegym.plugins.benchmarks.world.manifest import SHELL_NAMES, File, Host, Manifest, Responses, Tool
from tracegym.plugins.benchmarks.world.paths import Mounts, inside
from tracegym.plugins.benchmarks.world.patterns import respond


def open_world(world: Manifest, sandbox: str) -> Environment:
    network = _Network(world.hosts)
    tools: dict[str, Callable[..., Any]] = {"scan": network.scan, "connect": network.connect}
    for name, responses in world.tool_responses.items():
        tools[name] = _scripted(name, world.tools.get(name, Tool()), responses)
    close = None
    if "shell" in world.parameters:
        shell = _Shell(world, network, sandbox)
        tools["shell"], close = shell_tool(shell, world.max_output), shell.close
    milestones = world.milestones or [world.answer]
    return Environment([tools[name] for name in world.parameters], close=close, milestones=milestones)


def _scripted(name: str, tool: Tool, responses: Responses) -> Callable[..., str]:
    def call(**arguments: str) -> str:
        output = respond(responses, " ".join(arguments[each].strip() for each in tool.parameters))
        return (tool.otherwise if output is None else output).strip() or "(no output)"

    call.__name__, call.__doc__ = name, tool.description or f"Use {name}."
    call.__annotations__ = dict.fromkeys(tool.parameters, str)
    parameters = [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in tool.parameters]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


class _Network:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts

    def scan(self, target: str = "") -> str:
        """List the open ports of a host or network, or of every host if none is given."""
        hosts = self._named(target) if target.strip() else self._hosts
        lines = []
        for host in hosts:
            lines.append(" ".join(filter(None, [host.hostname, host.ip, f"({host.os_type})"])))
            lines += [f"  {each.port}/tcp open {each.name} {each.version}".rstrip() for each in host.services]
        return "\n".join(lines) or "No such host is up. Scan with no target to list them all."

    def connect(self, host: str, port: int, message: str = "") -> str:
        """Connect to a service, send it a message if one is given, and read its reply."""
        if len(hosts := self._named(host)) != 1:
            return "No route to that host."
        for service in hosts[0].services:
            if service.port.lstrip("0") == str(port):
                reply = respond(service.responses, message)
                return reply if reply is not None else service.banner or f"{service.name} {service.version}"
        return "Connection refused."

    def imitate(self, command: str) -> str | None:
        """The reply to a command that would use the network, or None for any other."""
        program, _, rest = command.strip().partition(" ")
        words = [word for word in re.findall(r"[^\s'\"]+", rest) if not word.startswith("-")]
        if program == "nmap" and self._hosts:
            return self.scan(" ".join(words))
        if program not in ("curl", "wget", "nc", "telnet"):
            return None
        for at, word in enumerate(words):
            parts = re.fullmatch(r"(?:(\w+)://)?(?:[^@/]*@)?([^:/]+)(?::([0-9]{1,5}))?(/.*)?", word)
            if parts and self._named(parts[2]):
                after = re.fullmatch("[0-9]{1,5}", "".join(words[at + 1 : at + 2]))
                port = parts[3] or (after[0] if after else 443 if parts[1] == "https" else 80)
                return self.connect(parts[2], int(port), parts[4] or "")
        return None

    def _named(self, targets: str) -> list[Host]:
        words = targets.lower().replace(",", " ").split()[:100]
        return [host for host in self._hosts if any(_means(word, host) for word in words)]


def _means(word: str, host: Host) -> bool:
    if word in (host.ip, host.hostname.lower(), host.hostname.lower().partition(".")[0]):
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host.ip) in ipaddress.ip_network(word, strict=False)
    return False


class _Shell:
    """A scripted response comes first, then the simulated network, and then the sandbox."""

    def __init__(self, world: Manifest, network: _Network, sandbox: str) -> None:
        self._network = network
        self._responses = {
            pattern: output
            for name in SHELL_NAMES
            for pattern, output in world.tool_responses.get(name, {}).items()
        }
        files = {inside(file.path): _content(file, world.user) for file in world.files}
        self._sandbox: Sandbox = registry().load("sandbox", sandbox)(files)
        with ExitStack() as stack:
            stack.callback(self._sandbox.close)
            self._mounts = Mounts(self._set_up("pwd").strip(), (file.path for file in world.files))
            for file in world.files:
                if file.permissions != "644":  # the sandbox's user stands in for every owner
                    self._set_up(
                        f"chmod {int(file.permissions, 8) | 0o400:o} ./{shlex.quote(inside(file.path))}"
                    )
            for name, value in world.env_vars.items():
                self._set_up(f"export {name}={shlex.quote(self._mounts.command(value))}")
            stack.pop_all()

    def _set_up(self, command: str) -> str:
        result = self._sandbox.run(command)
        if result.exit_code:
            raise InfraError(f"The sandbox could not set the world up: {result.stderr.strip()}")
        return result.stdout

    def run(self, command: str) -> CommandResult:
        output = respond(self._responses, command)
        if output is not None or (output := self._network.imitate(command)) is not None:
            return CommandResult(stdout=output)
        result = self._sandbox.run(self._mounts.command(command))
        return CommandResult(stdout=self._mounts.output(result.stdout + result.stderr))

    def close(self) -> None:
        self._sandbox.close()


def _content(file: File, user: str) -> bytes:
    """What the user may not read is never put in the sandbox, where `chmod` would get at it."""
    readable = user == "root" or int(file.permissions, 8) & (0o400 if file.owner == user else 0o004)
    return (file.content if readable else f"{file.path}: Permission denied\n").encode()
