"""The Ray of `--ray local`, in a process of its own that ends it when the driver ends, however it ends."""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tracegym.core.errors import InfraError

_OPTIONS = {
    # Despite its name it holds on Linux too. Ray then listens on loopback, and asks no DNS server for its IP.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would copy the working folder and build a new environment in it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "false",
    # Spare processes would never be used, since workers have a runtime environment.
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
}
_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
_OBJECT_STORE_BYTES = 1 << 30


class Head:
    def __init__(self) -> None:
        unwanted = {*launcher_variables(os.environ), "RAY_ADDRESS"}
        variables = {name: value for name, value in os.environ.items() if name not in unwanted}
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],  # a user's secrets.py must not hide Python's
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=variables | _OPTIONS | {"PYTHONUSERBASE": site.getuserbase()},
                start_new_session=True,  # Ctrl-C is for the driver, which then stops its episodes
            )
            assert self._process.stdout is not None
            try:
                with self._process.stdout as said:
                    self.address = said.readline().decode().strip()
                if not self.address:
                    errors.seek(0)
                    cause = errors.read().decode(errors="replace").strip()[-600:]
                    raise InfraError(f"Ray did not start. Mend that, or leave --ray out. It said: {cause}")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)


def launcher_variables(variables: Mapping[str, str]) -> list[str]:
    """Those that would make a process take itself for one of the trainer's ranks."""
    prefixes = "MASTER_", "TORCHELASTIC_", "ACCELERATE_", "FSDP_"
    return [name for name in variables if name in _RANKS or name.startswith(prefixes)]


def _token_file() -> Path:
    """Ray's ports ask for a token. This is where the driver looks for it, and where Ray would make one."""
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), end="", file=draft, flush=True)
            os.link(draft.name, path)  # of two runs that start at once, the first one's stands
    return path


def _serve() -> None:
    """Print the address, and keep Ray up until stdin closes."""
    driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory(prefix="tracegym-ray-") as home:
        # Without this file in its home, Ray asks the clouds' metadata services where it runs,
        # even with usage statistics and the dashboard off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(_token_file())
        os.environ["HOME"] = home
        import ray

        started = ray.init(
            "local",
            num_cpus=len(os.sched_getaffinity(0)) if sys.platform == "linux" else None,
            num_gpus=0,
            resources={"TPU": 0},  # looking at a TPU asks a metadata service too
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
        )
        try:
            print(started.address_info["gcs_address"], file=driver, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    _serve()
