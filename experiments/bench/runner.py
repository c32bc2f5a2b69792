"""Run a task's trials on a directory of CSV tables. Finished trials are skipped, so an interrupted run resumes."""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from zlib import crc32

import pandas as pd

import synth
from experiments.bench import calibration, impute
from experiments.bench.base import ABLATION_METHODS, TrialFunction
from experiments.bench.baselines import get_thread_count
from experiments.cli import add_max_rows_option, add_seed_option, parse_fraction
from experiments.datasets import find_tables, read_sample, select_supported_columns
from experiments.results import Record, ResultStore, run_capturing_failure

TASKS = {"impute": impute.TASK, "calibration": calibration.TASK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="file names without .csv (default: all)")
    parser.add_argument("--methods", nargs="+", metavar="NAME", help="such as missforest, itp-quick, itp-best-no-trees")
    parser.add_argument("--ablation", action="store_true", help="itp-normal, then without each expert in turn")
    parser.add_argument("--mechanisms", nargs="+", type=str.upper, choices=impute.TASK.default_mechanisms)
    parser.add_argument(
        "--rate", type=parse_fraction, default=0.2, help="the fraction of each column to mask (default: 0.2)"
    )
    add_max_rows_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    task = TASKS[options.task]
    names = [*(options.methods or []), *(ABLATION_METHODS if options.ablation else [])] or task.default_methods()
    trials = {name: task.prepare_trial(name) for name in names}
    paths = find_tables(options.directory, options.tables)
    results = ResultStore(options.out / options.task)
    results.register_settings(
        {"max_rows": options.max_rows, "rate": options.rate, "seed": options.seed, "threads": get_thread_count()}
    )
    failure_count = 0
    load_table, warm_up = cache(partial(_load_table, options)), cache(_warm_up)
    for path, mechanism, name in product(paths, options.mechanisms or task.default_mechanisms, trials):
        key = path.stem, mechanism, name
        if results.has_succeeded(key):
            continue
        warm_up(trials[name])
        # All methods get the same gaps; each table and mechanism gets different ones.
        seed = crc32(f"{options.seed} {path.stem} {mechanism}".encode()) >> 1
        record = _run_trial(trials[name], partial(load_table, path), mechanism, options.rate, seed)
        results.save(key, {"table": path.stem, "mechanism": mechanism, "method": name, **record})
        failure_count += "failure" in record
        metrics_text = ", ".join(
            f"{metric} {value:.3f}" for metric, value in record.items() if isinstance(value, float)
        )
        print(f"{' '.join(key)}: {record.get('failure', metrics_text)}", file=sys.stderr)
    return int(failure_count > 0)


def _load_table(options: argparse.Namespace, path: Path) -> pd.DataFrame:
    return select_supported_columns(read_sample(path, options.max_rows, options.seed))


def _warm_up(trial: TrialFunction) -> None:
    """Run `trial` once on a small table, to keep imports and first-call costs out of the timings."""
    with suppress(Exception):  # a broken method fails again in its trial, which records the error
        trial(select_supported_columns(synth.orders(60)[["shipping", "weight_kg"]]), "MCAR", 0.2, 0)


def _run_trial(
    trial: TrialFunction, load_table: Callable[[], pd.DataFrame], mechanism: str, rate: float, seed: int
) -> Record:
    return run_capturing_failure(lambda: trial(load_table(), mechanism, rate, seed))
