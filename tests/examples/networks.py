"""A tiny network whose tokenizer knows an app's words, so that its runs are short and quick to learn."""

from pathlib import Path

from tests import tiny
from tests.core.chat.families import new_tokenizer

_CHAT = 'system\nTools:\nuser\nassistant\n<tool_call>{"name": "a", "arguments": {"b": "c"}}</tool_call>'


def saved(folder, *sources):
    """`sources` are the files that hold the app's prompts and tools."""
    corpus = [_CHAT, *(Path(source).read_text() for source in sources)]
    tokenizer = new_tokenizer("smollm2").train_new_from_iterator(corpus, 1500, show_progress=False)
    network, _ = tiny.network(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    for part in (network, tokenizer):
        part.save_pretrained(folder)
    return folder
