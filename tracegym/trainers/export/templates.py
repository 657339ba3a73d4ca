"""Adapts the fallback template to servers, which pass on a tool's schema just as a framework wrote it.

tracegym drops what frameworks add to a schema before it renders one. Elsewhere the template must do that.
"""

from tracegym.core.chat.template import HEADER

#: Where vLLM is told to find the adapted template.
SERVING_FILE = "serving_template.jinja"

_NOISE = "(key in ['title', '$schema'] or (key == 'additionalProperties' and schema[key] in [true, false])"
_EDITS = {
    "for key in schema if key not in ['type', 'description', 'default']": (
        f"for key in schema if key not in ['type', 'description', 'default'] and not {_NOISE})"
    ),
    "for key in schema if key != 'description'": (
        f"for key in schema if key != 'description' and not {_NOISE})"
    ),
    "for key in schema if key not in ['type', 'properties', 'required']": (
        f"for key in schema if key not in ['type', 'properties', 'required'] and not {_NOISE})"
    ),
    "is mapping and properties[name]['description']": (
        "is mapping and properties[name]['description'] and properties[name]['description'] "
        "not in [name, 'Parameter ' + name, 'Property ' + name]"
    ),
    "{%- if function['description'] -%}": (
        "{%- if function['description'] and function['description'] != function['name'] -%}"
    ),
}


def for_servers(template: str) -> str:
    """A model's own template is returned as it is."""
    if template.startswith(HEADER):
        for old, new in _EDITS.items():
            template = template.replace(old, new)
    return template


def vllm_parser(template: str) -> str | None:
    """The name of vLLM's parser for the tool calls that this template writes."""
    marks = {
        "<function=": "qwen3_coder",
        "<arg_key>": "glm45",
        "<tool_call>": "hermes",
        "ipython": "llama3_json",
    }
    return next((parser for mark, parser in marks.items() if mark in template), None)
