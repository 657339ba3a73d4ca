"""Packs what `scripts/gpu` needs on a host with no network: wheels, the tests and the benchmark."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
_MAX_MIB = 55
#: Brought in the versions that are installed here. docs/gpus.md lists what the host must have.
_BROUGHT = """
    transformers kernels tomlkit huggingface_hub httpx2 httpcore2 truststore click
    trl peft accelerate datasets dill multiprocess bitsandbytes llguidance
    pydantic pydantic_core annotated-types typing-inspection typing_extensions
    chardet docstring-parser openpyxl et-xmlfile zstandard
"""
_SOURCES = ("tests", "perf", "scripts/gpu", "pyproject.toml")


@click.command(context_settings={"show_default": True})
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default=ROOT / "dist/tracegym-gpu.tar"
)
@click.option("--python", default="3.12", help="The host's version of Python.")
@click.option("--cuda", default="13.0", help="The version of CUDA that the host's torch was built for.")
def main(out: Path, python: str, cuda: str) -> None:
    """Write one archive for a Linux x86-64 host."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tracegym-gpu")
        wheels = folder / "wheels"
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)]
        wanted = [f"{name}=={version(name)}" for name in _BROUGHT.split()]
        target = [f"--python-version={python}", "--platform=manylinux2014_x86_64", *platforms]
        _pip("download", "--only-binary=:all:", *target, f"--dest={wheels}", *wanted)
        # Its own wheel: without the metadata, no plugin is found.
        _pip("wheel", "--no-build-isolation", f"--wheel-dir={wheels}", str(ROOT))
        _keep_libraries(next(wheels.glob("bitsandbytes-*")), cuda)
        listed = subprocess.run(
            ["git", "ls-files", "-z", "-co", "--exclude-standard", *_SOURCES],
            cwd=ROOT,
            capture_output=True,
            check=True,
        )
        for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.decode().split("\0")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(out, "w") as archive:
            archive.add(folder, folder.name)
    if (size := out.stat().st_size / 2**20) > _MAX_MIB:
        raise click.ClickException(f"{out} has {size:.1f} MiB, and may have {_MAX_MIB}.")
    click.echo(f"{out}: {size:.1f} MiB. On the host, unpack it and run tracegym-gpu/scripts/gpu.")


def _pip(command: str, *arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", command, "-qq", "--no-deps", *arguments]).returncode:
        raise click.ClickException(f"pip {command} failed. Its message is above.")


def _keep_libraries(wheel: Path, cuda: str) -> None:
    """bitsandbytes has a library for every release of CUDA and ROCm, and they are most of its size."""
    needed = ["cpu", f"cuda{cuda.replace('.', '')}"]
    with zipfile.ZipFile(wheel) as source:
        kinds = {name: re.search(r"libbitsandbytes_(\w+)\.so$", name) for name in source.namelist()}
        kept = {name: source.read(name) for name, kind in kinds.items() if not kind or kind[1] in needed}
    if needed[1] not in (kind[1] for kind in kinds.values() if kind):
        raise click.ClickException(f"bitsandbytes has no library for CUDA {cuda}. Check --cuda.")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in kept.items():
            target.writestr(name, content)


if __name__ == "__main__":
    main()
