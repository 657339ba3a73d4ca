"""TRL's `SFTTrainer`, with one row for each trajectory and the loss on the assistant's tokens."""

import json
import math
import tempfile
from typing import Any

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from perf.jobs import Outcome, SFTJob, Work
from perf.machine import Machine, clock
from perf.peer.network import Watch, load, shared_options
from tracegym import TracegymError, Trajectory
from tracegym.core.chat.normalising import normal_tool
from tracegym.core.chat.template import HEADER
from tracegym.core.wire import write_message

#: Marks each reply, through its end token, for `assistant_only_loss`. The rendered text does not change.
_MARKS = {
    "{{- assistant_open + text(message['content']) -}}": (
        "{{- assistant_open -}}{%- generation -%}{{- text(message['content']) -}}"
    ),
    "{{- assistant_close -}}": (
        "{{- assistant_close.rstrip() -}}{%- endgeneration -%}"
        "{{- assistant_close[assistant_close.rstrip() | length :] -}}"
    ),
}


def run_sft(job: SFTJob, machine: Machine, batching: str, together: int) -> Outcome:
    """An update is made of passes of `together` traces, or of one with the batching "accumulation"."""
    settings = job.settings
    network, tokenizer = load(job.model, settings, machine, job.fixed_weights)
    tokenizer.chat_template = _with_marks(tokenizer.chat_template)
    rows = [_conversation(trace) for trace in job.traces]
    together = 1 if batching == "accumulation" else together
    options = {
        "per_device_train_batch_size": together,
        "gradient_accumulation_steps": settings.batch_size // together,
        "max_length": None,
        "padding_free": batching == "padding_free",
        # The traces come sorted by length, which pads even less than TRL's own grouping.
        "train_sampling_strategy": "sequential" if batching == "length_grouping" else "random",
    }
    if batching == "packing":
        length = _row_length(rows, tokenizer, together)
        options |= {"packing": True, "max_length": length, "per_device_train_batch_size": 1}
    with tempfile.TemporaryDirectory() as scratch:
        started = clock()
        config = SFTConfig(
            assistant_only_loss=True,
            num_train_epochs=settings.epochs,
            learning_rate=settings.peak_rate,
            **options,
            **shared_options(machine, scratch, settings),
        )
        trainer = SFTTrainer(
            network, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        watch = Watch(trainer)
        trainer.train()
        work, first = Work(clock() - started, watch.tokens), watch.logs[0]
    return Outcome(work, loss=first["loss"], grad_norm=first["grad_norm"], update_seconds=watch.seconds)


def _with_marks(template: str) -> str:
    if not template.startswith(HEADER):
        return template  # TRL has marked copies of the well-known ones
    for plain, marked in _MARKS.items():
        if template.count(plain) != 1:
            raise TracegymError(f"The fallback template no longer has {plain} once. Update {__file__}.")
        template = template.replace(plain, marked)
    return template


def _conversation(trace: Trajectory) -> dict[str, Any]:
    last = trace.steps[-1]
    return {
        "messages": [write_message(message) for message in (*last.messages, last.output)],
        "tools": json.dumps([normal_tool(tool) for tool in last.tools]),
    }


def _row_length(rows: list[dict[str, Any]], tokenizer: Any, together: int) -> int:
    """Room for `together` traces on average, so that an update is as large as without packing."""
    lengths = [
        len(tokenizer.apply_chat_template(row["messages"], json.loads(row["tools"]), return_dict=False))
        for row in rows
    ]
    return max(*lengths, math.ceil(together * sum(lengths) / len(lengths)))
