"""The `vllm:` plugin: a model on vLLM servers that are running already."""

from pathlib import Path

from tracegym.core.errors import InputError
from tracegym.core.hashing import value_hash, weights_hash
from tracegym.engine.vllm.client import Server
from tracegym.engine.vllm.model import UnreadableModel, VLLMModel
from tracegym.engine.vllm.probes import card_of
from tracegym.engine.vllm.settings import read_urls


def load(spec: str) -> VLLMModel:
    """`spec` is URL[,URL...][,tokenizer=ID_OR_FOLDER]."""
    urls, _, source = spec.partition(",tokenizer=")
    servers = [Server(url) for url in read_urls(urls)]
    served = [card_of(server).source for server in servers]
    if len(set(served)) > 1:
        raise InputError(
            f"The servers have different models: {', '.join(served)}. Start each on the same one."
        )
    try:
        model = VLLMModel(servers, source or served[0], f"vllm:{urls}")
    except UnreadableModel as error:
        raise InputError(f"{error} Name a copy of it, as in vllm:{urls},tokenizer=ID_OR_FOLDER.") from error
    folder = Path(served[0])
    # It tells a resumed run whether the servers still have the same model.
    model.fingerprint = value_hash(
        served[0], folder.is_dir() and weights_hash(folder), model.chat.fingerprint
    )
    return model
