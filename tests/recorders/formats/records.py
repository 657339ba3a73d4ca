"""Small records, and short ways to import and export them."""

import io
import json
import tempfile
from pathlib import Path

import tracegym

FILES = Path(__file__).parent / "files"
LOOKUP = {"name": "lookup", "parameters": {"type": "object", "properties": {"host": {"type": "string"}}}}
TOOL = {"type": "function", "function": LOOKUP}


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(id="a", arguments='{"host": "db"}', name="lookup"):
    return said(
        None, tool_calls=[{"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}]
    )


def result(text="up", id="a"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def chat(question="Is db up? é🔍", **more):
    return {"messages": [user(question), calling(), result(), said("yes")], "tools": [TOOL], **more}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def saved(content, name="in.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def stored(path="traces.db"):
    with tracegym.Store(path, create=False) as store:
        return list(store.trajectories())


def imported_text(content, **options):
    """The report and the runs, in a store of their own."""
    with tempfile.TemporaryDirectory() as folder:
        done = tracegym.import_traces(saved(content, f"{folder}/in"), store=f"{folder}/s.db", **options)
        return done, stored(f"{folder}/s.db")


def imported(*records, **options):
    return imported_text(lines(*records), **options)[1]


def exported_text(format, *runs, **options):
    with tempfile.TemporaryDirectory() as folder:
        with tracegym.Store(f"{folder}/s.db") as store:
            for run in runs:
                store.add(run)
        done = tracegym.export_traces(f"{folder}/s.db", format=format, out=(out := io.StringIO()), **options)
        return done, out.getvalue()


def exported(format, *runs, **options):
    return [json.loads(line) for line in exported_text(format, *runs, **options)[1].splitlines()]


def shape(message):
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    return (message.role, message.content, *calls)


def outline(run):
    """The last step's conversation."""
    return [shape(message) for message in (*run.steps[-1].messages, run.steps[-1].output)]


ASKED = [
    ("user", "Is db up?"),
    ("assistant", None, ("lookup", {"host": "db"})),
    ("tool", "up"),
    ("assistant", "yes"),
]
