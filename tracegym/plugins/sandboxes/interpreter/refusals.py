"""Finds the commands that bashkit would get wrong in silence, so that they are not run."""

import re
from collections.abc import Iterator, Mapping

from tracegym.plugins.sandboxes.interpreter.builtins import REPLACED
from tracegym.plugins.sandboxes.interpreter.messages import Entry

#: bashkit leaves a longer range unexpanded. It stops at these words and bytes, counted once for each brace.
_RANGE, _WORDS, _BYTES = 10_000, 100_000, 10 << 20
_NUMBERS = re.compile(r"([-+]?\d{1,30})\.\.([-+]?\d{1,30})(?:\.\.[-+]?(\d{1,30}))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.[-+]?(\d{1,30}))?")
_COMMAND = r"(?:^|[;&|(`\n])\s*"
_SCRIPT = re.compile(
    rf"""(?:(?:\b(?:bash|sh|source)|{_COMMAND}\.) +(?:-\w+ +)*|{_COMMAND}(?=\S*/))["']?([\w./-]+)"""
)
_SIZE = re.compile(
    r"\b(?:head|od|xxd|hexdump)\b[^|;&\n]*? (?:-[cNln]|--[a-z-]*bytes)[ =]*(\d{1,30})([kKMG]?)"
)
_QUOTED = re.compile(r"""\\.|'[^']*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
#: After these, quoted text may be run, or a quote may be none.
_RUNS_QUOTED = re.compile(r"\b(?:eval|sh|bash|source|trap)\b|\$\(|[`#]|<<")
_UNITS = {"": 1, "k": 1 << 10, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def refusal(command: str, files: Mapping[str, Entry]) -> str | None:
    """The cause and the remedy. The scripts that the command runs count too."""
    names = tuple({f"/{path.rpartition('/')[2]}" for path in _SCRIPT.findall(command)})
    scripts = [each.content.decode(errors="replace") for path, each in files.items() if path.endswith(names)]
    return next((cause for text in (command, *scripts) for cause in _causes(text)), None)


def _causes(text: str) -> Iterator[str]:
    values = dict(re.findall(r"\b(\w{1,64})=(\d+)\b", text))
    text = re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda found: values.get(found[1] or found[2], found[0]), text)
    for word in (text if _RUNS_QUOTED.search(text) else _QUOTED.sub("x", text)).split():
        if "{" in word and _expands_too_far(word):
            yield f"{word[:60]} expands past this shell's limit. Use seq or a loop, or expand less at once."
    if device := re.search(r"/dev/(u?random|zero)\b", text):
        # `tr -dc` keeps as little as one byte in 25.
        most = 1 << 20 if device[1] == "zero" else 256 if re.search(r"\btr +-\w*d", text) else 8192
        if any(int(count) * _UNITS[unit] > most for count, unit in _SIZE.findall(text)):
            yield f"{device[0]} ends early in this shell. Take at most {most:,} bytes at once, or use dd."
    if re.search(r"\bprintf\b[^|;&\n]{0,9999}\\x0(?:0|(?![0-9a-fA-F]))", text):
        yield r"this shell's printf drops \x00. Write it as \000."
    if program := re.search(rf"{_COMMAND}(?:/usr)?/bin/({'|'.join(REPLACED)})\b", text):
        yield f"call {program[1]} by its name, with no folder."


def _expands_too_far(word: str) -> bool:
    #: For the word and each open brace: where it began, the words of its ended parts, and those of its last.
    levels, braces = [[0, 0, 1]], 0
    for at, letter in enumerate(word):
        if letter == "{":
            levels.append([at + 1, 0, 1])
        elif letter == "," and len(levels) > 1:
            levels[-1][1:] = sum(levels[-1][1:]), 1
        elif letter == "}" and len(levels) > 1:
            start, ended, last = levels.pop()
            if (length := _range_length(word[start:at])) > _RANGE:
                return True
            count = 1 if '":' in word[start:at] else length or ended + last  # JSON is always in quotes
            levels[-1][2] *= count
            braces += count > 1
    counted = levels[0][2] * braces
    return counted > _WORDS or counted * len(word) > _BYTES


def _range_length(text: str) -> int:
    if found := _NUMBERS.fullmatch(text):
        span = int(found[1]) - int(found[2])
    elif found := _LETTERS.fullmatch(text):
        span = ord(found[1]) - ord(found[2])
    else:
        return 0
    return abs(span) // (int(found[3] or 1) or 1) + 1
