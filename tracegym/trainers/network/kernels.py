"""Imports bitsandbytes before PEFT does, so that it downloads nothing."""

import logging
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec


def import_bitsandbytes() -> bool:
    """False if it is not installed. On some processors it would fetch code from huggingface.co."""
    if not find_spec("bitsandbytes"):
        return False
    if "bitsandbytes" not in sys.modules:
        modules: dict[str, object] = sys.modules  # type: ignore[assignment]
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        with ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            if "kernels" in modules:
                undo.callback(modules.update, kernels=modules["kernels"])
            undo.callback(modules.pop, "kernels")
            logger.setLevel(logging.ERROR)
            modules["kernels"] = None  # it then does without
            import_module("bitsandbytes")
    return True
