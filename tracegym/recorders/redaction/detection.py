"""Finds the secrets in one text, by their shape or by the place that they are in."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tracegym.core.errors import InputError
from tracegym.recorders.redaction.placeholders import Placeholders
from tracegym.recorders.redaction.rules import ABOUT, EMAIL, HINTS, NAMES, NEAR, RULES, SCHEME, Rule

_STANDS_IN = re.compile(
    r"(?i)\$\{.*|\$\(.*|(?-i:\$[A-Z_]+|TEXT)|\$\d|\{\{.*|\{\w*\}?|<.*>|%s|%\w+%|[*x.•#?_|>-]+|\[?redacted\]?"
    r"|!!(?:str|binary|int)"
    r"|null|none|nil|true|false|undefined|n/a|yes|no|string|required|optional|include|omit|same-origin"
)
_CODE = re.compile(
    r"[A-Za-z_][\w.:]*(?:\(|\[)(?:.*[()\[\]])?|(?:self|this|args|os|config|settings|request|process|var|env)\..*"
    r"|[{\[(].?|&(?:str|'static)|\[\]byte\(?"
)
_PATH = re.compile(r"(?:~|\.\.?)?/[a-z_.]+(?:/[\w.-]*)*|[A-Z]:\\[\w\\.-]*")
_PROSE = re.compile(
    r"(?i)a|an|the|is|not|and|or|for|to|in|if|it|str|int|bool|bytes|any|await|new|ok|on|off|see|use|your|this"
    r"|in(?:correct|valid)|wrong|missing|expired|unknown|empty|failed|denied|permission|command|cannot|error"
    r"|enabled|disabled|authentication|please|sorry|at|must|bearer|basic|files|compat|(?:optional|secretstr)\b.*"
    r"|chauthtok|\d{4}-\d\d-\d\d(?:T[\d:.+Z-]*)?"
)
_PIECE = r"(?:\d++[A-Za-z]++|[A-Za-z]*+\d*+[A-Za-z]?)"
#: Words and numbers in a row, as in names of hosts and files; an address; a setting; a class; an algorithm.
_ORDINARY = re.compile(
    rf"{_PIECE}(?:[-_./:\\ ]++{_PIECE})++|.*(?:://|\s).*|[\w.+-]+@[\w-]+[.:].*|[\w.-]+=[^=].*"
    r"|(?:arn|urn|pass):.*|[\w.]+(?:Key|Auth|Token|Types)|utf8mb4|latin1"
    r"|(?i:(?:sha|md|aes|rsa|utf|base|argon|pbkdf|oauth|ntlmv|u?int|win|[hre]s|ed|ssh)"
    r"-?(?:[1258]|16|32|64|128|256|384|512|25519)(?:[a-z_-]*|:.*))"
)
_HEX = re.compile(r"(?i)[0-9a-f]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_LONGEST = 200
_NAMED = re.compile("|".join(f"(?P<{kind}>(?:{name})$)" for kind, name in NAMES.items()))
_HINT = "|".join(f"(?P<{kind}>{words})" for kind, words in HINTS.items())
_HINTED = re.compile(rf"(?<![a-z])(?:{_HINT})(?P<rest>(?:_(?!(?:{ABOUT})(?![a-z0-9]))[a-z0-9]+){{0,3}})$")
#: Where the words of a name meet, other than at an underscore.
_JOINT = re.compile(r"-|[. ](?=(?i:key))|(?<=[a-z])(?=Key|Token)|(?:(?<=[kK]ey)|(?<=[tT]oken))(?=[A-Z0-9])")
#: Follows the kind of a name that only hints at it.
_MAYBE = "?"
_SCHEME = re.compile(SCHEME, re.IGNORECASE)
_TRIGGERS = sorted({word for rule in (*RULES, NEAR, EMAIL) for word in rule.triggers})
_ANY_TRIGGER = re.compile("|".join(map(re.escape, _TRIGGERS)))
#: What follows "pass" in the output of tests.
_PASSED = re.compile(r"\d{1,3}|fail(?:ed)?|(?:.*[/:.])?(?:tests?[_/][a-z]|Test[A-Z]).*")
#: The rows of a table are lines, or the brackets of SQL's INSERT.
_ROW_END = re.compile(r"\r?\n|\\n|\)[ ]?(?i:values|,)\s?\(")
_CELL_END = re.compile(r"[,;|\t]|(?<=[^\s,;|])[ ]{2,}+(?![,;|])")
_HEADING = re.compile(r"""(?:pass\w{0,9}|pwd?|secret|key|token)["'`]?(?:[ ]?[,;|\t\r\n)]|[ ][ ]|\\n)""")


def may_be_secret(value: str, kind: str, *, quoted: bool) -> bool:
    """For a place that is sure to hold a secret: anything but a stand-in, a path, code or prose."""
    if len(value.strip()) < (8 if kind in ("key", "token") else 1):
        return False
    if len(value) > _LONGEST:
        return True
    if _STANDS_IN.fullmatch(value) or _PATH.fullmatch(value):
        return False
    return quoted or not (_CODE.fullmatch(value) or _PROSE.fullmatch(value))


def looks_secret(value: str, kind: str, *, strictly: bool = False) -> bool:
    """For a place that may hold other things: letters with digits, and `strictly`, as if drawn by lot."""
    value = value[:_LONGEST]
    if len(value) < 6 or not value.isprintable() or not may_be_secret(value, kind, quoted=False):
        return False
    if _HEX.fullmatch(value):
        return not value.isdigit()
    if _ORDINARY.fullmatch(value) or not re.search("[A-Za-z]", value):
        return False
    numbers = len(re.findall(r"\d+", value))
    if len(value) >= 10 and (numbers > 2 or len(value) < 3 * len(_SYLLABLE.findall(value))):
        return bool(numbers) or len(value) >= 16
    if not strictly:
        return bool(numbers)
    chosen = kind == "password" and value not in (value.lower(), value.upper())
    return bool(numbers) and (chosen or (numbers > 1 and len(value) >= 16))


class Span(NamedTuple):
    start: int
    end: int
    kind: str


def compiled(patterns: Sequence[str]) -> list[re.Pattern[str]]:
    """A user's patterns. Raises InputError for one that cannot work."""
    if isinstance(patterns, str) or not all(isinstance(each, str) for each in patterns):
        raise InputError(f"The patterns {patterns!r} are not a list of text. Write them as ['ACME-[0-9]+'].")
    found = []
    for source in patterns:
        try:
            found.append(re.compile(source))
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"The pattern to redact, {source!r}, is not a regular expression: {error}. "
                "Put a backslash before any of .*+?()[]{}|^$ that stands for itself."
            ) from error
        if found[-1].fullmatch(""):
            raise InputError(f"The pattern to redact, {source!r}, matches empty text. Write + in place of *.")
    return found


@lru_cache(maxsize=4096)
def kind_named(name: str) -> str | None:
    """The kind of secret that a field, variable or flag of this name holds, for `spans_in`.

    It ends in a question mark where the name only hints at it, as `STRIPE_KEY` does.
    """
    if found := _NAMED.search(re.sub("(password|key|credential)s$", r"\1", name[-40:].lower())):
        return found.lastgroup
    found = _HINTED.search(_JOINT.sub("_", name[-40:]).lower())
    return next(kind for kind in HINTS if found[kind]) + _MAYBE if found else None


def is_a_name(word: str) -> bool:
    """Whether all of it names a secret, as "password" does and "supersecret" does not."""
    return word.isalpha() and any(map(_NAMED.fullmatch, (word.lower(), word.lower().removesuffix("s"))))


def spans_in(text: str, kind: str | None = None, own: Sequence[re.Pattern[str]] = ()) -> list[Span]:
    """They may overlap. `kind` is what the name of the text's field says that it holds.

    Those known by their shape come first, so that a secret has one kind wherever it is.
    """
    spans = list(_in_field(text, kind)) if kind else []
    if _ANY_TRIGGER.search(lower := text.lower()):
        for rule in (*RULES, NEAR):
            if any(word in lower for word in rule.triggers):
                spans += _matches(rule, text)
        if _HEADING.search(lower):
            spans += _columns(text)
        if any(word in lower for word in EMAIL.triggers):
            ends = {span.end for span in spans}  # in user:password@host.com, there is no address
            spans += (each for each in _matches(EMAIL, text) if text.find("@", *each[:2]) not in ends)
    if not spans and not own:
        return spans
    taken = Placeholders(text)
    spans = [each for each in spans if not taken.within(each.start, each.end)]
    for pattern in own:
        for found in pattern.finditer(text):
            start, end = found.span("secret" if "secret" in pattern.groupindex else 0)
            for before, after in (*taken.within(start, end), (end, end)):
                spans += [Span(start, before, "custom")] if text[start:before].strip() else []
                start = after
    return spans


def _in_field(text: str, kind: str) -> Iterator[Span]:
    start = found.end() if (found := _SCHEME.match(text)) else 0
    value, plain = text[start:], kind.removesuffix(_MAYBE)
    if (
        may_be_secret(value, kind, quoted=True)
        if kind == plain
        else looks_secret(value, plain, strictly=True)
    ):
        yield Span(start, len(text), plain)


def _matches(rule: Rule, text: str) -> Iterator[Span]:
    at = 0
    while found := rule.pattern.search(text, at):
        groups = found.groupdict()
        group: str | int = next((name for name in ("quoted", "value") if groups.get(name)), 0)
        value, start, at = found[group], found.start(group), found.end()
        if rule.by_place and group == "value":
            value = _without_punctuation(value)
        if kind := (_near(found, value) if rule is NEAR else _placed(rule, groups, value)):
            yield Span(start, start + len(value), kind)
        elif len(value) < 64:  # it may be the name of the next secret
            at = found.end("name") if rule is NEAR else max(start, found.start() + 1)


def _placed(rule: Rule, groups: dict[str, str | None], value: str) -> str | None:
    """The kind of the value that a rule has matched, if it is a secret."""
    kind, quoted = rule.kind or next(name for name in NAMES if groups.get(name)), bool(groups.get("quoted"))
    if not rule.by_place:
        return kind
    if rule.unsure:
        return kind if looks_secret(value, kind) else None
    if (groups.get("password") or "").lower() == "pass" and _PASSED.fullmatch(value[:200]):
        return None
    return kind if (quoted or not _is_variable(value)) and may_be_secret(value, kind, quoted=quoted) else None


def _is_variable(value: str) -> bool:
    """As in `password=db_password`. Words that run together, as in `mysecretpassword`, are no code."""
    spelt_as_code = is_a_name(value) or re.search("[$:_.]|[a-z][A-Z]", value)
    return bool(spelt_as_code and re.fullmatch(r"[$:]?[A-Za-z_.]+", value) and kind_named(value) in NAMES)


def _near(found: re.Match[str], value: str) -> str | None:
    """The less the name and what follows it say, the more the value must look like a secret."""
    text, end, gap = found.string, found.end("name"), found["gap"]
    name = text[max(end - 40, 0) : end]
    is_next_name = found["value"] and found["value"].endswith(":")
    is_next_row = "\n" in gap and re.search("[,;|]", value)
    if is_next_name or is_next_row or _PASSED.fullmatch(value[:200]) or not (named := kind_named(name)):
        return None
    kind = named.removesuffix(_MAYBE)
    alone = bool(re.search(r"(?<![\w.-])(?i:key|pat|community)$", name))
    if alone and kind == "key" and named != kind and not (gap.strip() or found["quoted"]):
        return None  # as in "signed with key 3B4FE6ACC0B21F32"
    assigned = found["quoted"] or re.fullmatch(r"[^,(\n]*[:=][^,(\n]*", gap)
    return kind if looks_secret(value, kind, strictly=not assigned or (alone and named != kind)) else None


def _columns(text: str) -> Iterator[Span]:
    """In a table, the cells below a heading that names a secret."""
    kinds: list[str | None] = []
    for at, row in _pieces(_ROW_END, text):
        cells = list(_pieces(_CELL_END, row))
        values = [cell.strip(" \"'`()") for _, cell in cells]
        named = [kind_named(each) if len(each) < 40 and each.count(" ") < 3 else None for each in values]
        if len(cells) > 1 and any(each in NAMES for each in named) and not re.search(r"[=:]|\d{3}", row):
            kinds = named
        elif len(cells) > 1 and len(cells) >= len(kinds):
            for (start, cell), value, kind in zip(cells, values, kinds, strict=False):
                if kind and kind in NAMES and looks_secret(value, kind):
                    yield Span(first := at + start + cell.index(value), first + len(value), kind)
        elif row.strip("-+=| "):
            kinds = []


def _pieces(ends: re.Pattern[str], text: str) -> Iterator[tuple[int, str]]:
    at = 0
    for end in ends.finditer(text):
        yield at, text[at : end.start()]
        at = end.end()
    yield at, text[at:]


def _without_punctuation(value: str) -> str:
    """Without what ends the sentence, the call or the cell that it is in."""
    return value.rstrip(".,;:|" + "".join(end for start, end in ("()", "[]", "{}") if start not in value))
