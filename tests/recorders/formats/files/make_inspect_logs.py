"""Makes inspect.eval and inspect.json with Inspect itself, which the tests do not install.

pip install inspect-ai; python tests/recorders/formats/files/make_inspect_logs.py
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ContentReasoning, ContentText, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes, model_graded_fact
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import ToolError, tool

HERE = Path(__file__).resolve().parent


@tool
def read_log():
    async def execute(name: str) -> str:
        """Read a log.

        Args:
            name: The log's name.
        """
        if name != "auth":
            raise ToolError(f"There is no log {name}.")
        return "login failed for mallory\n" * 8

    return execute


def counted(output):
    output.usage = ModelUsage(input_tokens=7, output_tokens=3, total_tokens=10)
    return output


def analyst(messages, *_):
    if messages[1].text == "Crash.":
        raise RuntimeError("the server is down")
    if len(messages) < 6 or messages[1].text == "Loop.":
        name = "mail" if len(messages) == 2 else "auth"
        id = f"c{len(messages)}"
        return counted(
            ModelOutput.for_tool_call("m", "read_log", {"name": name}, tool_call_id=id, content="")
        )
    reply = [ContentReasoning(reasoning="Eight failures."), ContentText(text="mallory")]
    return counted(ModelOutput.from_content("m", reply))


def grader(*_):
    return counted(ModelOutput.from_content("g", "GRADE: P"))


task = Task(
    name="logins",
    dataset=[
        Sample(id="who", input="Who failed to log in?", target="mallory", metadata={"level": 2}),
        Sample(id="loop", input="Loop.", target="nobody"),
        Sample(id="crash", input="Crash.", target="nobody"),
    ],
    solver=[system_message("You read logs, and name the user. " * 4), use_tools(read_log()), generate()],
    scorer=[
        includes(),
        model_graded_fact(partial_credit=True, model=get_model("mockllm/g", custom_outputs=grader)),
    ],
    message_limit=8,
    fail_on_error=False,
)
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    [log] = eval(task, model=get_model("mockllm/m", custom_outputs=analyst), display="none")
    whole = read_eval_log(log.location)
    for sample in whole.samples:  # a traceback names paths of the machine
        for each in [
            sample.error,
            *(getattr(event, "error", None) for event in sample.events),
            *sample.events,
        ]:
            if getattr(each, "traceback", None):
                each.traceback = each.traceback_ansi = ""
    for name in ("inspect.eval", "inspect.json"):
        write_eval_log(whole, name)
    shutil.copy("inspect.eval", HERE)
    (HERE / "inspect.json").write_text(json.dumps(json.loads(Path("inspect.json").read_text())) + "\n")
