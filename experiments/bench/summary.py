"""Print a benchmark's results as Markdown tables."""

import argparse
from pathlib import Path

import pandas as pd

from experiments.bench.runner import TASKS
from experiments.results import ResultStore
from itp import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")


def run_command(options: argparse.Namespace) -> int:
    blocks = [block for task in TASKS for block in _summarise_task(task, ResultStore(options.directory / task))]
    if not blocks:
        raise InputError(f"There are no benchmark results in {options.directory}.")
    print("\n\n".join(blocks))
    return 0


def _summarise_task(task: str, results: ResultStore) -> list[str]:
    records = results.read_records()
    if not records:
        return []
    blocks = [f"## {task}", ", ".join(f"{name} = {value}" for name, value in results.read_settings().items())]
    if finished := [record for record in records if "failure" not in record]:
        for mechanism, trials in pd.DataFrame(finished).groupby("mechanism"):
            blocks += [f"### {mechanism!s}", *TASKS[task].summarise_trials(trials)]
    if failed := [record for record in records if "failure" in record]:
        blocks += [
            "### Failed",
            "\n".join("- {table} {mechanism} {method}: {failure}".format(**failure) for failure in failed),
        ]
    return blocks
