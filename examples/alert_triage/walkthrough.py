"""Takes app.py from a hosted model to a small local one: record, label, train, compare and swap."""

import argparse
import csv
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import teacher
from company import ALERTS, text_of, true_verdict

import tracegym

APP = Path(__file__).resolve().with_name("app.py")
#: The same for every model, and twice what the teacher needs.
EPISODES = f"--agent {shlex.quote(f'{APP}:run')} --max-turns 6 --max-tokens 96"
STORE = "--benchmark store:traces.db"


def execute(program, words, variables):
    """Runs `tracegym` or the app, in the current folder."""
    start = ["-m", "tracegym"] if program == "tracegym" else [APP]
    if code := subprocess.run([sys.executable, *start, *words], env=os.environ | variables).returncode:
        sys.exit(code)


def command(line):
    print(f"\n$ tracegym {line}", flush=True)
    execute("tracegym", shlex.split(line), {})


def write_sheet(name, header, rows):
    with Path(name).open("w", newline="") as sheet:
        csv.writer(sheet).writerows([header, *rows])


def run_app(name, alerts, **variables):
    """How many of the alerts the app gets right."""
    write_sheet(f"{name}.csv", ["id", "text"], [(id, text_of(user, ip)) for id, user, ip in alerts])
    words = [f"{name}.csv", f"{name}-verdicts.csv"]
    print("\n$", *(f"{key}={value}" for key, value in variables.items()), "python app.py", *words, flush=True)
    execute("app", words, variables)
    with Path(words[1]).open(newline="") as sheet:
        said = dict(csv.reader(sheet))
    return sum(said[id] == true_verdict(user, ip) for id, user, ip in alerts)


def locks():
    """How often the writing tool has really run."""
    return len(Path("locked.txt").read_text().splitlines()) if Path("locked.txt").exists() else 0


def locks_asked_for():
    with tracegym.Store("rollouts.db") as store:
        steps = [step for run in store.trajectories() for step in run.steps]
    return sum(call.name == "lock" for step in steps for call in step.output.tool_calls)


def walk(options):
    started, model = time.monotonic(), shlex.quote(options.model)
    past, fresh = ALERTS[: options.alerts], ALERTS[options.alerts :][: options.fresh]

    with teacher.serving() as url:
        run_app("past", past, TRIAGE_MODEL="large", TRIAGE_URL=url, no_proxy="127.0.0.1")
    while_recording = locks()

    write_sheet("labels.csv", ["task", "answer"], [(id, true_verdict(user, ip)) for id, user, ip in past])
    command("traces label labels.csv --store traces.db")

    sft = f"train sft --model {model} --store traces.db --out sft {options.sft}"
    command(f"{sft} --dry-run")
    command(sft)
    command(f"train grpo --model sft {STORE} {EPISODES} --store rollouts.db --out trained {options.grpo}")

    command(f"eval {STORE} --model recorded --out recorded.json")
    for name, spec in (("base", model), ("trained", "trained")):
        command(f"eval {STORE} --model {spec} {EPISODES} --store rollouts.db --out {name}.json")
    command("compare base.json trained.json")
    command(f"compare recorded.json trained.json --margin {options.margin}")
    while_training = locks() - while_recording

    right = run_app("fresh", fresh, TRIAGE_MODEL="trained")
    return {
        "locks": {
            "recording": while_recording,
            "asked_for_in_training_and_evaluation": locks_asked_for(),
            "training_and_evaluation": while_training,
            "after_the_swap": locks() - while_recording - while_training,
        },
        "swapped": {"alerts": len(fresh), "right": right},
        "seconds": time.monotonic() - started,
    }


def print_summary(summary, margin):
    trained = json.loads(Path("trained.json").read_text())
    print(f"\nOf {trained['tasks']} held-out alerts, the trained model got {trained['solved']} right.")
    base = tracegym.compare("base.json", "trained.json")
    recorded = tracegym.compare("recorded.json", "trained.json", margin=margin)
    for name, paired in (
        ("the base model", base.model_dump()),
        ("the commonest answer", trained["commonest"]),
        ("the teacher", recorded.model_dump()),
    ):
        right = trained["solved"] - paired["gained"] + paired["lost"]
        print(f"  Against {name}, with {right}: {paired['difference']:+.1%}, p = {paired['p_value']:.2g}")
    print(f"  No worse than the teacher, within {margin:g}? {recorded.verdict.capitalize()}.")
    print("After the swap, the app got {right} of {alerts} new alerts right.".format(**summary["swapped"]))
    print(
        "The writing tool ran {training_and_evaluation} times in training and evaluation, where the models "
        "called it {asked_for_in_training_and_evaluation} times.\nIn the app itself it ran {recording} times "
        "before the swap and {after_the_swap} times after.".format(**summary["locks"])
    )
    print(f"All of it took {summary['seconds']:.0f} s. The files are in {Path.cwd()}.")


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/alert_triage"), help="A new or empty folder.")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hugging Face id or folder.")
    add("--alerts", type=int, default=400, help="Alerts to record, held-out ones included.")
    add("--fresh", type=int, default=12, help="New alerts for the app after the swap.")
    add("--sft", default="--epochs 1 --learning-rate 1e-3", help="Flags for `train sft`.")
    add("--grpo", default="--steps 3 --tasks-per-step 4", help="Flags for `train grpo`.")
    add("--margin", type=float, default=0.05, help="How far below the teacher still counts as no worse.")
    options = parser.parse_args(words)
    if options.alerts < 20 or options.fresh < 1 or options.alerts + options.fresh > len(ALERTS):
        parser.error(f"give --alerts 20 or more and --fresh 1 or more, and at most {len(ALERTS)} in all")
    if options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"{options.out} is in use. Remove it, or choose another --out")
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    options.out.mkdir(parents=True, exist_ok=True)
    os.chdir(options.out)
    summary = walk(options)
    Path("summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print_summary(summary, options.margin)
    if summary["locks"]["training_and_evaluation"]:
        sys.exit("The writing tool must not run in training or evaluation.")


if __name__ == "__main__":
    main()
