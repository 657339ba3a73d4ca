"""Episodes on Ray. Models and the store stay in the driver, the process that asked for the episodes.

Others import `check_ray`, which needs no Ray, and `driver.RayEpisodes`, which a runner takes as its executor.
"""

import importlib.util
import re

from tracegym.core.errors import InputError

_HOST_AND_PORT = re.compile(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})")


def check_ray(address: str) -> None:
    """All that can be told without importing Ray or reaching the cluster."""
    if address not in ("local", "auto"):
        host_and_port(address)
    if importlib.util.find_spec("ray") is None:
        raise InputError(
            "--ray needs the 'ray' extra. Install tracegym again with it: "
            'in its checkout, pip install ".[ray]"'
        )


def host_and_port(address: str) -> tuple[str, int]:
    if (found := _HOST_AND_PORT.fullmatch(address)) and 0 < int(found[3]) < 1 << 16:
        return found[1] or found[2], int(found[3])
    url = " Ray Client and dashboard URLs will not do: run tracegym on a machine of the cluster."
    raise InputError(
        f"--ray is {address!r}. Give local, auto, or the HOST:PORT that `ray start --head` printed."
        + url * ("://" in address)
    )
