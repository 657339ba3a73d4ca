"""Gives the weights under training to the vLLM servers that sample for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from tracegym.plugins.models.vllm.model import VLLMModel
from tracegym.trainers.policy import Policy
from tracegym.trainers.publishing.adapters import Adapters
from tracegym.trainers.publishing.full import FullWeights


def sleep_of(model: VLLMModel) -> Callable[[], AbstractContextManager[None]] | None:
    return next((server.asleep for server in model.pool.servers if server.sleeps), None)


@contextmanager
def publishing(policy: Policy, model: VLLMModel, folder: Path) -> Iterator[None]:
    """Sets `policy.publish`. Adapters are written under `folder`, which the servers must be able to read."""
    model.pool.weights = None
    publisher = FullWeights(policy, model) if policy.lora is None else Adapters(policy, model, folder)
    with closing(publisher):
        policy.publish, policy.server_sleeps = publisher.publish, sleep_of(model)
        try:
            yield
        finally:
            policy.publish = policy.server_sleeps = None
