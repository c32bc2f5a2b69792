"""Run a study's trials, locally or on a Dask cluster. Finished trials are skipped, so a study can resume."""

import argparse
import shutil
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from experiments.cli import parse_positive_int
from experiments.results import Record, ResultStore
from experiments.study.base import BaseTrial
from experiments.study.loader import read_study
from experiments.study.workers import execute_trial, open_workers
from itp import InputError
from itp.engine.runtime import select_device


def write_tensorboard(log_directory: Path, trial: BaseTrial, record: Record) -> None:
    from torch.utils.tensorboard import SummaryWriter

    run_directory = log_directory / ".".join(trial.key)
    shutil.rmtree(run_directory, ignore_errors=True)  # left over if a run was killed before saving its record
    # TensorBoard takes the hyperparameter columns from one run, so every run must define all of them.
    settings = {key: "" if value is None else value for key, value in asdict(trial).items()}
    scores = {metric: value for metric, value in record.items() if isinstance(value, float)}
    with SummaryWriter(str(run_directory)) as writer:
        for tag, points in record.get("curves", {}).items():
            for step, value in points:
                writer.add_scalar(tag, value, step)
        writer.add_hparams(settings, scores, run_name=".")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, metavar="STUDY.toml")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="the tables' directory (default: that of the study file)"
    )
    worker_options = parser.add_mutually_exclusive_group()
    worker_options.add_argument(
        "--jobs", type=parse_positive_int, help="the number of parallel trials (default: one per core)"
    )
    worker_options.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://HOST:8786")
    parser.add_argument("--device", default="auto", help="the device for networks: auto, cpu, cuda, cuda:N or mps")
    parser.add_argument(
        "--check", action="store_true", help="validate the file and count its trials without running them"
    )


def run_command(options: argparse.Namespace) -> int:
    study, results = read_study(options.study, options.data), ResultStore(options.out)
    # Ordered by seed and then by hash, so that a partial run is a representative sample.
    ordered = sorted(study.trials, key=lambda trial: (trial.seed, trial.digest))
    pending = [trial for trial in ordered if not results.has_succeeded(trial.key)]
    if not options.scheduler:
        select_device(options.device)
    if not find_spec("tensorboard") or (options.scheduler and not find_spec("distributed")):
        raise InputError("Studies need TensorBoard, and Dask for a cluster: install itp with its extra 'studies'.")
    _print_progress(f"{len(ordered)} trials, of which {len(pending)} are still to run.")
    if options.check:
        return 0
    results.register_settings({name: source.digest for name, source in study.datasets.items()})
    tasks = {trial: partial(execute_trial, trial, study.make_job(trial, options.device)) for trial in pending}
    failure_count, started = 0, time.monotonic()
    with open_workers(options.jobs, options.scheduler) as run_tasks:
        for completed_count, (trial, record) in enumerate(run_tasks(tasks), 1):
            if "failure" in record:
                failure_count += 1
            else:
                write_tensorboard(options.out / "tensorboard", trial, record)
            results.save(trial.key, asdict(trial) | record)
            remaining_time = timedelta(
                seconds=round((time.monotonic() - started) / completed_count * (len(pending) - completed_count))
            )
            outcome = _format_outcome(record, study.printed_metrics)
            _print_progress(f"[{completed_count}/{len(pending)}, {remaining_time} left] {trial}: {outcome}")
    if failure_count:
        _print_progress(
            f"{failure_count} trials failed; their tracebacks are in {options.out / 'trials'}. Run again to retry them."
        )
    return int(failure_count > 0)


def _format_outcome(record: Record, metric_names: tuple[str, ...]) -> str:
    return record.get("failure") or ", ".join(f"{name} {record[name]:.4f}" for name in metric_names if name in record)


def _print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
