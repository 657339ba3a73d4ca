"""Compares a checkpoint with its GGUF export, run by llama-server or Ollama under a plain LangChain agent."""

import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any

import click
from langchain.agents import create_agent
from langchain_core.messages import convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from openai import InternalServerError
from transformers import AutoTokenizer

import tracegym
from perf.servers import llama_server, ollama, post
from tracegym.core.chat import ChatFormat
from tracegym.core.specs import open_benchmark
from tracegym.core.system.progress import progress
from tracegym.core.wire import read_request
from tracegym.pipeline.agents import first_tasks

MAX_TURNS, MAX_TOKENS = 7, 64


def solve(url: str, benchmark: tracegym.Benchmark, task: tracegym.Task) -> tuple[bool, list[Any]]:
    """Whether the task was solved, and the requests that were made. The agent has nothing of tracegym's."""
    model = ChatOpenAI(
        base_url=f"{url}/v1",
        api_key="none",
        model="agent",
        temperature=0,
        max_retries=0,
        timeout=3600,
        extra_body={"max_tokens": MAX_TOKENS},  # Ollama ignores the newer name that ChatOpenAI would send
    )
    environment = benchmark.open(task)
    agent = create_agent(model, environment.tools, system_prompt=benchmark.system_prompt)
    messages: list[Any] = []
    try:
        config = {"recursion_limit": 2 * MAX_TURNS}
        for state in agent.stream({"messages": [("user", task.prompt)]}, config, stream_mode="values"):
            messages = state["messages"]
        solved = bool(benchmark.verify(task, environment, messages[-1].text))
    except (GraphRecursionError, InternalServerError):  # out of turns, or a call that the server cannot parse
        solved = False
    finally:
        if environment.close:
            environment.close()
    chat = [{"role": "system", "content": benchmark.system_prompt}, *convert_to_openai_messages(messages)]
    tools = [convert_to_openai_tool(each) for each in environment.tools]
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    return solved, [{"messages": chat[:at], "tools": tools} for at in turns]


def same_prompts(url: str, checkpoint: str, bodies: Sequence[Any]) -> int:
    """How many requests llama-server turns into the very tokens that tracegym does."""
    chat, same = ChatFormat(AutoTokenizer.from_pretrained(checkpoint)), 0
    for body in bodies:
        request, prompt = read_request(body), post(f"{url}/apply-template", **body)["prompt"]
        theirs = post(f"{url}/tokenize", content=prompt, add_special=True)["tokens"]
        same += theirs == chat.prompt(request.messages, request.tools)
    return same


@click.command()
@click.argument("checkpoint")
@click.option("--benchmark", "name", default="minictf:basic")
@click.option("--tasks", "count", default=110)
@click.option("--seed", default=1)
@click.option("--quantize", default=["f16"], multiple=True)
@click.option(
    "--runtime", type=click.Choice(["llama-server", "ollama"]), default=["llama-server"], multiple=True
)
@click.option("--threads", default=2, help="For the runtime.")
@click.option("--at-once", default=8, help="Tasks in flight.")
@click.option("--report", type=click.File(), help="The demo's report.json, in place of a new evaluation.")
def main(
    checkpoint: str,
    name: str,
    count: int,
    seed: int,
    quantize: list[str],
    runtime: list[str],
    threads: int,
    at_once: int,
    report: IO[str] | None,
) -> None:
    """Print one JSON line for the checkpoint, and one for each export in each runtime."""
    if report:
        original = json.load(report)["stages"][-1]
    else:
        limits = {"max_turns": MAX_TURNS, "max_tokens": MAX_TOKENS, "timeout": 3600}
        original = tracegym.evaluate(
            name, checkpoint, agent="langchain", tasks=count, seed=seed, **limits
        ).model_dump()
    before = {each["task"]: each["solved"] for each in original["results"]}
    click.echo(json.dumps({"runtime": "tracegym", "tasks": original["tasks"], "solved": original["solved"]}))
    benchmark = open_benchmark(name)
    tasks = first_tasks(benchmark, count, "test", seed, ())
    for kind, program in ((kind, program) for program in runtime for kind in quantize):
        with tempfile.TemporaryDirectory() as folder:
            exported = tracegym.export_checkpoint(checkpoint, folder, "gguf", quantize=kind)
            modelfile = Path(exported.modelfile)
            modelfile.write_text(f"{modelfile.read_text()}PARAMETER num_thread {threads}\n")
            flags = f"-t {threads} -np {at_once} -c {at_once * 384} --kv-unified -fa on --cache-ram 0".split()
            server = ollama(agent=modelfile) if program == "ollama" else llama_server(exported.path, *flags)
            with server as url, ThreadPoolExecutor(at_once) as pool:
                runs = []
                with progress(f"{program}, {kind}", len(tasks)) as advance:
                    for run in pool.map(partial(solve, url, benchmark), tasks):
                        runs.append(run)
                        advance(f"{sum(solved for solved, _ in runs)} solved")
                bodies = [body for _, each in runs for body in each]
                same = same_prompts(url, checkpoint, bodies) if program == "llama-server" else None
        after = {task.id: solved for task, (solved, _) in zip(tasks, runs, strict=True)}
        row = {
            "runtime": program,
            "quantize": kind,
            "megabytes": round(exported.files["model.gguf"] / 1e6),
            "solved": sum(after.values()),
            "lost": sum(before[id] and not after[id] for id in after),
            "gained": sum(after[id] and not before[id] for id in after),
            "prompts": len(bodies),
            "same_prompts": same,
        }
        click.echo(json.dumps(row))


if __name__ == "__main__":
    main()
