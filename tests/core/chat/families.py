"""Small local tokenizers with each family's control tokens and its real template, as TRL ships it."""

import json
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tracegym.core.chat import ChatFormat
from tracegym.core.message import Message, ToolCall

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"

CALL = "<tool_call> </tool_call>"
AGENT = f"{CALL} <tool_response> </tool_response> <think> </think>"
CHATML = "<|im_end|> <|im_start|> <|endoftext|>"
LLAMA = "<|eot_id|> <|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|>"
GLM = "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
GLM_TAGS = f"{AGENT} <arg_key> </arg_key> <arg_value> </arg_value>"
GEMMA = "<eos> <bos> <start_of_turn> <end_of_turn>"

#: A template's name: its special tokens (the first is eos), its other added tokens, and bos.
NATIVE = {
    "qwen2_5": (CHATML, CALL, None),
    "qwen3": (CHATML, AGENT, None),
    "qwen3_5_think": (CHATML, AGENT, None),
    "qwen3_5_nothink": (CHATML, AGENT, None),
    "llama3_1": (f"{LLAMA} <|python_tag|>", "", "<|begin_of_text|>"),
    "glm4moe": (GLM, GLM_TAGS, None),
    "glm4_7": (GLM, GLM_TAGS, None),
    "glm5": (GLM, GLM_TAGS, None),
}
FALLBACK = {
    "smollm2": (CHATML, "", "<|im_start|>"),
    "qwen2": (CHATML, CALL, None),
    "gemma": (GEMMA, "", "<bos>"),
    "gemma3": (GEMMA, "", "<bos>"),
    "phi3": ("<|endoftext|> <s> <|system|> <|user|> <|assistant|> <|end|>", "", "<s>"),
    "phi4": (f"{CHATML} <|im_sep|>", "", None),
    "llama3": (LLAMA, "", "<|begin_of_text|>"),
    "none": ("<|endoftext|>", "", "<|endoftext|>"),
}
UNPARSED = {
    "gptoss": ("<|return|> <|start|> <|end|> <|message|> <|channel|> <|call|>", "", None),
    "lfm2_2_5_v2": (f"{CHATML} <|tool_call_start|> <|tool_call_end|>", "", "<|endoftext|>"),
}
EVERY = [*NATIVE, *FALLBACK]


@cache
def _trained(sentencepiece):
    # Runs of newlines merge, as in the real vocabularies: that is what makes a prompt's end hard.
    corpus = [(TEMPLATES / "qwen3.jinja").read_text(), *["a\n\n", "b\n\n\n"] * 50]
    if sentencepiece:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        words = [word for text in corpus for word in text.split()]
        backend.train_from_iterator(words, trainers.BpeTrainer(vocab_size=300, show_progress=False))
        config = json.loads(backend.to_str())
        vocab = config["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        return json.dumps(config)
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    return backend.to_str()


def new_tokenizer(family):
    special, tags, bos = (NATIVE | FALLBACK | UNPARSED)[family]
    phi3 = family == "phi3"  # SentencePiece, with control tokens that swallow the space after them
    backend = Tokenizer.from_str(_trained(phi3))
    backend.add_special_tokens([AddedToken(each, normalized=False, rstrip=phi3) for each in special.split()])
    backend.add_tokens([AddedToken(each, normalized=False) for each in tags.split()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special.split()[0], bos_token=bos)
    if family != "none":
        tokenizer.chat_template = (TEMPLATES / f"{family}.jinja").read_text()
    return tokenizer


@cache
def load(family):
    """A shared tokenizer and its format. A supported family must load without a warning."""
    tokenizer = new_tokenizer(family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chat = ChatFormat(tokenizer)
    assert not caught, caught[0].message
    return tokenizer, chat


def tool(name, description, required=(), /, **properties):
    parameters = {"type": "object", "properties": properties} | (
        {"required": [*required]} if required else {}
    )
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def user(text):
    return Message(role="user", content=text)


def result(text, id="call_1"):
    return Message(role="tool", content=text, tool_call_id=id)


def calling(*arguments, name="shell", **fields):
    """An assistant's turn with a call for each dict, or raw string, of arguments."""
    texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in arguments]
    calls = [ToolCall(id=f"call_{n}", name=name, arguments=text) for n, text in enumerate(texts, 1)]
    return Message(role="assistant", tool_calls=calls, **fields)


SHELL = [tool("shell", "Run a command.", ["command"], command={"type": "string"})]
TASK = [Message(role="system", content="Be brief."), user("Find the flag.")]
