"""import-linter checks the layers. This checks what each package says that others may import."""

from importlib import import_module

import grimp
import pytest

PACKAGES = [
    "core",
    "engine",
    "evaluation",
    "rollouts",
    "trainers",
    "plugins",
    "recorders",
    "adapters",
    "pipeline",
]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("tracegym", cache_dir=None)


@pytest.mark.parametrize("package", PACKAGES)
def test_others_import_just_the_modules_that_a_package_lists(package, graph):
    home = f"tracegym.{package}"
    imported = {
        module.split(".")[2]
        for module in graph.find_descendants(home)
        if any(
            not f"{each}.".startswith(f"{home}.") for each in graph.find_modules_that_directly_import(module)
        )
    }
    assert imported == set(import_module(home).__all__)
