"""Turns a task's compose file into one whose services cannot reach the host or the internet."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tracegym.core.readers.documents import Document, Place, read_yaml, typed

NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_KEPT = {"cap_drop", "command", "depends_on", "entrypoint", "environment", "expose", "healthcheck", "image"}
_KEPT |= {"hostname", "init", "platform", "read_only", "stdin_open", "tmpfs", "tty", "user", "working_dir"}
#: tracegym decides these.
_REPLACED = {"container_name", "deploy", "logging", "mem_limit", "networks", "pids_limit", "ports", "restart"}
_LIMITS = {"mem_limit": "2g", "pids_limit": 512}
#: On a network that is only `internal`, containers still reach the host's own servers.
_NETWORK = {"internal": True, "driver_opts": {"com.docker.network.bridge.gateway_mode_ipv4": "isolated"}}


def confined(file: Path, root: Path) -> dict[str, Any]:
    """The file's services on one closed network. They may use no more of the host than `root`."""
    document = read_yaml(file)
    services = document.value.get("services") if isinstance(document.value, dict) else None
    if not services or not isinstance(services, dict):
        raise document.fault(("services",), "it names no service.")
    volumes: dict[str, Any] = {}
    made = {
        name: _service(document, ("services", name), given, root.resolve(), volumes)
        for name, given in typed(services).items()
    }
    return {"services": made, "networks": {"default": _NETWORK}, "volumes": volumes}


def _service(
    document: Document, at: Place, given: Any, root: Path, volumes: dict[str, Any]
) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise document.fault(at, "write lines of `key: value`.")
    for key in sorted(given.keys() - _KEPT - _REPLACED - {"build", "volumes"}):
        if given[key]:
            raise document.fault((*at, key), "a task's service is not given this, as it may reach the host.")
    aliases = [str(given["container_name"])] if given.get("container_name") else []
    for network in given["networks"].values() if isinstance(given.get("networks"), dict) else ():
        aliases += network.get("aliases") or [] if isinstance(network, dict) else []
    service = {key: value for key, value in given.items() if key in _KEPT} | _LIMITS
    service["networks"] = {"default": {"aliases": aliases}}
    if given.get("build"):
        service["build"] = _build(document, (*at, "build"), given["build"], root)
        # One name for all episodes, so that the image is built once.
        service["image"] = "tracegym-" + hashlib.sha256(ascii((document.name, at)).encode()).hexdigest()[:16]
    if mounts := given.get("volumes"):
        service["volumes"] = [
            _mount(document, (*at, "volumes", index), mount, root, volumes)
            for index, mount in enumerate(mounts if isinstance(mounts, list) else [None])
        ]
    return service


def _build(document: Document, at: Place, given: Any, root: Path) -> dict[str, Any]:
    build = given if isinstance(given, dict) else {"context": given}
    for key in sorted(build.keys() - {"context", "dockerfile", "args", "target"}):
        raise document.fault((*at, key), "a task's build is not given this, as it may reach the host.")
    context = str(build.get("context", "."))
    if "dockerfile" in build:
        _inside(document, (*at, "dockerfile"), str(Path(context, str(build["dockerfile"]))), root)
    return build | {"context": _inside(document, at, context, root)}


def _mount(document: Document, at: Place, given: Any, root: Path, volumes: dict[str, Any]) -> Any:
    if not isinstance(given, str) or "$" in given:
        raise document.fault(at, "write a volume as SOURCE:TARGET, with no variable.")
    source, colon, rest = given.partition(":")
    if not colon:
        return given
    if re.fullmatch(r"\w[\w.-]*", source):
        volumes[source] = {}
        return given
    path = _inside(document, at, source, root)
    return {"type": "bind", "source": path, "target": rest.partition(":")[0], "read_only": True}


def _inside(document: Document, at: Place, name: str, root: Path) -> str:
    path = (Path(document.name).parent / name).resolve()
    if name.startswith("~") or "$" in name or not path.is_relative_to(root) or not path.exists():
        raise document.fault(at, f"{name!r} is not in the task's folder.")
    return str(path).replace("$", "$$")
