"""`doctor`: what works on this machine, and the remedy for what does not."""

import os
import platform
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version
from pydantic import computed_field

from tracegym.core.errors import InputError, TracegymWarning, describe
from tracegym.core.noun import Noun
from tracegym.core.registry import KINDS, Entry, Registry

_INSTALL = 'In tracegym\'s checkout, run: pip install "{}"'
#: These only gather other extras.
_BUNDLES = ("all", "dev", "demo")
_USES = {
    "autogen": "AutoGen agents",
    "evolve": "prompt evolution",
    "gguf": "exports for llama.cpp and Ollama",
    "langchain": "LangChain agents",
    "litellm": "hosted models",
    "otel": "OpenTelemetry spans",
    "parquet": "Parquet files",
    "qlora": "training in 4 bits on a small GPU",
    "ray": "episodes on several machines",
    "serve": "the gateway and the viewer",
    "strands": "Strands agents",
    "tensorboard": "metrics in TensorBoard",
    "train": "training or running a model here",
    "vllm": "sampling with vLLM",
    "wandb": "metrics in Weights & Biases",
}
#: What each program is for, and how to get it.
_PROGRAMS = {
    "vllm": (
        "`vllm: start`",
        f"{_INSTALL.format('.[vllm]')}, or name another environment's in vllm_command.",
    ),
    "convert_hf_to_gguf.py": (
        "GGUF of an architecture that tracegym cannot write itself",
        "Clone github.com/ggml-org/llama.cpp, and give that folder as --llama-cpp.",
    ),
    "llama-quantize": (
        "`export --quantize` below 8 bits",
        "Run: brew install llama.cpp, or conda install -c conda-forge llama.cpp",
    ),
}


class Finding(Noun):
    area: Literal["device", "version", "extra", "sandbox", "plugin", "program"]
    name: str
    #: absent is for an optional part that is not there, and problem for a part that is there and wrong.
    status: Literal["ok", "absent", "problem"]
    detail: str
    #: Given unless the status is ok.
    remedy: str | None = None


class Diagnosis(Noun):
    findings: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.findings if each.status == "problem"]


_device = partial(Finding, area="device")
_plugin = partial(Finding, area="plugin")
_sandbox = partial(Finding, area="sandbox")


def doctor() -> Diagnosis:
    """Check devices, versions, extras, plugins, sandboxes and programs. It raises for none of them."""
    return Diagnosis(findings=[*_devices(), *_packages(), *_plugins(), *_programs()])


def _install(extra: str) -> str:
    return _INSTALL.format(f".[{extra}]" if extra else ".")


# Devices


def _devices() -> Iterator[Finding]:
    if find_spec("torch") is None:
        detail = "It is not installed, so nothing can be trained. Recording works without it."
        yield _device(name="torch", status="absent", detail=detail, remedy=_install("train"))
        return
    try:
        import torch
    except Exception as error:  # noqa: BLE001 - torch's own code, and its shared libraries
        remedy = "Install it again: pip install --force-reinstall torch"
        yield _device(name="torch", status="problem", detail=describe(error), remedy=remedy)
        return
    from tracegym.engine.linear import cpu_has_bf16

    yield _device(name="cpu", status="ok", detail=f"{os.cpu_count()} cores, {_precision(cpu_has_bf16())}")
    if torch.cuda.is_available():
        yield from (_gpu(torch, index) for index in range(torch.cuda.device_count()))
    elif torch.backends.mps.is_available():
        yield _device(name="mps", status="ok", detail=f"Apple's GPU, {_precision(False)}")
    else:
        yield _no_gpu(torch)
    if fault := _broken_transformers():
        yield fault
    elif name := os.environ.get("TRACEGYM_DEVICE"):
        yield from _chosen_device(name)


def _broken_transformers() -> Finding | None:
    """Versions can all be right while the import fails, as with a torchvision built for another torch."""
    try:
        if find_spec("transformers"):
            from transformers import PreTrainedModel  # noqa: F401
    except Exception as error:  # noqa: BLE001 - its own code, and that of whatever it imports
        detail = f"It cannot be imported. {describe(error.__cause__ or error)}"
        remedy = f"Make a new virtual environment. {_install('train')}"
        return _device(name="transformers", status="problem", detail=detail, remedy=remedy)
    return None


def _gpu(torch: Any, index: int) -> Finding:
    name = f"cuda:{index}"
    try:
        # A build of torch with no kernels for the card fails only when it computes.
        torch.ones(2, device=name).sum().item()
        card, (free, total) = torch.cuda.get_device_properties(index), torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        remedy = "See what holds it with nvidia-smi, or install a torch that is built for it (pytorch.org)."
        return _device(name=name, status="problem", detail=describe(error).partition("\n")[0], remedy=remedy)
    memory = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    return _device(name=name, status="ok", detail=f"{card.name}, {memory}, {_precision(card.major >= 8)}")


def _no_gpu(torch: Any) -> Finding:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        detail, remedy = f"CUDA_VISIBLE_DEVICES={visible} hides all GPUs.", "Unset it to use one."
        return _device(name="gpu", status="absent", detail=detail, remedy=remedy)
    if not shutil.which("nvidia-smi"):
        remedy = (
            "Small models train on the CPU. `tracegym plan RECIPE --gpu NAME` sizes a card for larger ones."
        )
        return _device(name="gpu", status="absent", detail="None was found.", remedy=remedy)
    if torch.version.cuda is None:
        detail = f"NVIDIA's driver is installed, but torch {torch.__version__} is built without CUDA."
        remedy = "Install a CUDA build of torch, as https://pytorch.org/get-started/locally/ says."
    else:
        detail = f"NVIDIA's driver is installed, but torch finds no GPU with CUDA {torch.version.cuda}."
        remedy = (
            "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES names it. Or update the driver."
        )
    return _device(name="gpu", status="problem", detail=detail, remedy=remedy)


def _chosen_device(name: str) -> Iterator[Finding]:
    try:
        from tracegym.engine.networks import best_device

        yield _device(name="TRACEGYM_DEVICE", status="ok", detail=str(best_device()))
    except InputError as error:
        remedy = "Unset it, or name a device that is here."
        yield _device(name="TRACEGYM_DEVICE", status="problem", detail=str(error), remedy=remedy)
    except ImportError:
        detail = f"{name} cannot be tried without the train extra."
        yield _device(name="TRACEGYM_DEVICE", status="absent", detail=detail, remedy=_install("train"))


def _precision(bf16: bool) -> str:
    return f"trains in {'bf16' if bf16 else 'fp32'}"


# Packages


def _packages() -> Iterator[Finding]:
    try:
        own = metadata.distribution("tracegym")
    except metadata.PackageNotFoundError:
        detail = "It is not installed, so it finds none of its plugins."
        yield Finding(area="version", name="tracegym", status="problem", detail=detail, remedy=_install(""))
        return
    python = f"{own.version}, on Python {platform.python_version()} and {platform.system()}"
    yield Finding(area="version", name="tracegym", status="ok", detail=python)
    required = [Requirement(each) for each in own.requires or ()]
    base = [each for each in required if _applies(each, "")]
    yield _requirements("", base)
    for extra in own.metadata.get_all("Provides-Extra") or ():
        if extra not in _BUNDLES:
            yield _requirements(extra, [each for each in _of_extra(required, extra) if each not in base])


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _of_extra(required: list[Requirement], extra: str) -> Iterator[Requirement]:
    for each in required:
        if _applies(each, extra) and each.name != "tracegym":
            yield each
        elif _applies(each, extra):  # one extra may include another
            yield from (inner for name in sorted(each.extras) for inner in _of_extra(required, name))


def _requirements(extra: str, required: list[Requirement]) -> Finding:
    """An extra that lacks a package is absent, whatever the others' versions: they may be there by chance."""
    found = {each.name: _version(each.name) for each in required}
    wrong = [
        f"{each.name} is {version}, and must be {each.specifier}"
        for each in required
        if (version := found[each.name]) and not _meets(version, each)
    ]
    lacking = [name for name, version in found.items() if not version]
    use = f"is for {_USES[extra]}, and " if extra in _USES else ""
    faults = [f"It {use}lacks {', '.join(lacking)}"] * bool(lacking) + wrong
    return Finding(
        area="extra" if extra else "version",
        name=extra or "requirements",
        status="absent" if extra and lacking else "problem" if faults else "ok",
        detail="; ".join(faults) + "." if faults else ", ".join(f"{name} {at}" for name, at in found.items()),
        remedy=_install(extra) if faults else None,
    )


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _meets(version: str, requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


# Plugins, sandboxes and programs


def _plugins() -> Iterator[Finding]:
    """A clash or a wrong hook stops every other command. Here it is one finding, and the rest go on."""
    points, sound = list(metadata.entry_points(group="tracegym")), list[metadata.EntryPoint]()
    points.sort(key=lambda point: _package(point) != "tracegym")  # in a clash, the outsider is at fault
    for point in points:
        if cause := _registry_fault([*sound, point]):
            remedy = f"Update the package, or remove it: pip uninstall {_package(point)}"
            yield _plugin(
                name=f"{point.name} ({_package(point)})", status="problem", detail=cause, remedy=remedy
            )
        else:
            sound.append(point)
    registry = Registry(sound)
    entries = [entry for kind in KINDS for entry in registry.entries(kind).values()]
    # The built-ins' imports are heavy, and the extras answer for them.
    failed = {
        (entry.kind, entry.name): finding
        for entry in entries
        if entry.package != "tracegym" and (finding := _unloadable(entry))
    }
    yield from failed.values()
    entries = [entry for entry in entries if (entry.kind, entry.name) not in failed]
    for package, count in Counter(entry.package for entry in entries).items():
        yield _plugin(name=package, status="ok", detail=f"{count} plugin{'s' * (count != 1)}")
    for entry in entries:
        if entry.kind == "sandbox":
            yield from _sandboxes(entry)


def _package(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _registry_fault(points: list[metadata.EntryPoint]) -> str | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TracegymWarning)  # the finding says the same
        try:
            return next(iter(Registry(points).broken.values()), None)
        except InputError as error:
            return str(error)


def _unloadable(entry: Entry) -> Finding | None:
    try:
        entry.load()
    except InputError as error:
        name = f"{entry.kind} {entry.name} ({entry.package})"
        if isinstance(error.__cause__, ImportError) and (extra := entry.offer.extra):
            remedy = f'Run: pip install "{entry.package}[{extra}]"'
            return _plugin(name=name, status="absent", detail=describe(error.__cause__), remedy=remedy)
        remedy = f"Update the package, or remove it: pip uninstall {entry.package}"
        return _plugin(name=name, status="problem", detail=describe(error.__cause__ or error), remedy=remedy)
    return None


def _sandboxes(entry: Entry) -> Iterator[Finding]:
    """Each is asked as a run would ask it, and then of its services if it has any."""
    for method, name in (("missing", entry.name), ("missing_services", f"{entry.name} services")):
        try:
            if (ask := getattr(entry.load(), method, None)) is None and method != "missing":
                return
            reason = ask() if ask else None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the plugin's code
            remedy = f"Install {entry.package} again. `tracegym plugins check {entry.name}` says more."
            yield _sandbox(name=name, status="problem", detail=describe(error), remedy=remedy)
            return
        if reason:
            # A reason gives its cause, with a program's own words in brackets, and then its remedy.
            cause, *rest = re.split(r"(?<=\.) (?=[A-Z][^)]*$)", str(reason), maxsplit=1)
            remedy = "".join(rest) or "Choose another with --sandbox."
            yield _sandbox(name=name, status="absent", detail=cause, remedy=remedy)
            return
        yield _sandbox(name=name, status="ok", detail="It can run here.")


def _programs() -> Iterator[Finding]:
    for name, (use, remedy) in _PROGRAMS.items():
        if path := shutil.which(name):
            yield Finding(area="program", name=name, status="ok", detail=path)
        else:
            detail = f"It is not on PATH, and is needed only for {use}."
            yield Finding(area="program", name=name, status="absent", detail=detail, remedy=remedy)
