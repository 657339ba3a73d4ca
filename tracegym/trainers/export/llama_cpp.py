"""Finds and runs llama.cpp's own converter and quantizer."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tracegym.core.errors import InputError, TracegymError

CONVERTER = "convert_hf_to_gguf.py"


def find_converter(checkout: Path | None) -> Path | None:
    if checkout and (checkout / CONVERTER).is_file():
        return (checkout / CONVERTER).absolute()
    return Path(found) if (found := shutil.which(CONVERTER)) else None


def find_quantizer(checkout: Path | None) -> Path:
    folders = [str(checkout / each) for each in ("build/bin", "bin", ".")] if checkout else []
    found = shutil.which("llama-quantize", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise InputError(
            "This --quantize needs llama-quantize, which is not on PATH. Install llama.cpp (brew install "
            "llama.cpp, or conda install -c conda-forge llama.cpp), give its folder as --llama-cpp, "
            "or choose q8_0, which needs neither."
        )
    return Path(found).absolute()


def convert(converter: Path, folder: Path, out: Path, precision: str) -> None:
    remedy = f"Install what it needs from {converter.parent / 'requirements'}, or update the checkout."
    command = [
        sys.executable,
        converter,
        folder.absolute(),
        "--outfile",
        out.absolute(),
        "--outtype",
        precision,
    ]
    _run(CONVERTER, command, out, remedy)


def quantize(quantizer: Path, source: Path, out: Path, kind: str) -> None:
    command = [quantizer, source.absolute(), out.absolute(), kind.upper()]
    _run("llama-quantize", command, out, "Update llama.cpp, or choose q8_0.")


def _run(name: str, command: Sequence[object], out: Path, remedy: str) -> None:
    done = subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if done.returncode or not out.is_file():
        said = "\n".join(done.stdout.decode(errors="replace").strip().splitlines()[-5:])
        raise TracegymError(f"{name} wrote no model (exit code {done.returncode}). {remedy} It said:\n{said}")
