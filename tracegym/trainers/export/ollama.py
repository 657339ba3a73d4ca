"""An Ollama Modelfile. Ollama renders with Go templates, so the chat template is written again as one."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from tracegym.core.chat.template import ASK, CHAT, HEADER, SYSTEM, TOOLS, Template, calling_chat
from tracegym.core.errors import warn

# Ollama reserves memory for all of it, and drops the oldest messages past it.
_CONTEXT = 8192
_QWEN_CALL = '<|im_start|>assistant\n<tool_call>\n{"name": '
_QWEN_TOOLS = re.compile(
    rf"<\|im_start\|>system\n{SYSTEM}\n\n(.*?<tools>)\n[^\n]*(\n</tools>.*)"
    rf"<\|im_end\|>\n<\|im_start\|>user\n{ASK}<\|im_end\|>\n(.*)",
    re.DOTALL,
)


def modelfile(
    name: str,
    template: Template,
    *,
    stops: Sequence[str],
    added_start: str,
    context: int | None,
    system: str | None,
    evaluated: Mapping[str, Any],
) -> str:
    """`added_start` is the token that the runtime puts before every prompt. `evaluated` is eval's options."""
    lines = [f'FROM "./{name}"']
    if go := _fallback(template.source, added_start) or _qwen(template):
        lines.append(f'TEMPLATE """{go}"""')
    else:
        warn(
            "The Modelfile has no TEMPLATE: tracegym cannot write this model's for Ollama. An Ollama that "
            "does not read the one in the GGUF file will refuse tools. llama-server reads it."
        )
    if system and ('"""' in system or system.startswith('"')):
        warn("A Modelfile cannot hold the quotes in the evolved prompt. Send it as the system message.")
    elif system:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [
        f"PARAMETER num_ctx {min(context or _CONTEXT, _CONTEXT)}",
        "# As in tracegym eval. A penalty would keep the model from copying what a tool said.",
        f"PARAMETER temperature {evaluated.get('temperature') or 0}",
        "PARAMETER repeat_penalty 1",
    ]
    if limit := evaluated.get("max_tokens"):
        lines.append(f"PARAMETER num_predict {limit}")
    return "\n".join(lines) + "\n"


def _fallback(source: str, added_start: str) -> str | None:
    if not source.startswith(HEADER):
        return None
    found = re.findall(r'^\{%- set (\w+) = (".*") -%\}$', source, re.MULTILINE)
    markers = {name: json.loads(text) for name, text in found}
    starts = {name: markers[name].removeprefix(added_start) for name in ("start", "start_without_system")}
    return _go("fallback", markers | starts)


def _qwen(template: Template) -> str | None:
    """The template of Qwen2.5 and Qwen3, with the words that this model's has."""
    found = _QWEN_TOOLS.fullmatch(template.probe([{"role": "system", "content": SYSTEM}, CHAT[0]], TOOLS))
    if not found or _QWEN_CALL not in template.probe(calling_chat(), TOOLS):
        return None
    usual = re.match(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", template.probe(CHAT[:1]), re.DOTALL)
    texts = {"usual": usual[1] if usual else "", "before": found[1], "after": found[2], "prompt": found[3]}
    go = _go("qwen", texts)
    # Ollama takes a model for one that thinks if its template mentions thinking.
    return (
        go if "reasoning_content" in template.source else re.sub(r".*\.Thinking.*\n.*\n</think>.*\n", "", go)
    )


def _go(name: str, texts: dict[str, str]) -> str:
    variables = [
        f"{{{{- ${key} := {json.dumps(text, ensure_ascii=False)} }}}}\n" for key, text in texts.items()
    ]
    bodies = [files(__package__).joinpath(f"{each}.gotmpl").read_text("utf-8") for each in ("json", name)]
    return "".join([*variables, *bodies]).strip()
