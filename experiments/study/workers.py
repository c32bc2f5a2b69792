"""Runs trials in parallel with joblib, on this machine or on a Dask cluster."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from joblib import Parallel, delayed, parallel_config

from experiments.results import Record, run_capturing_failure
from experiments.study.base import BaseTrial
from itp import InputError
from itp.engine.runtime import run_parallel

CONNECT_TIMEOUT_SECONDS = 10

Task = Callable[[], tuple[BaseTrial, Record]]
Outcomes = Iterator[tuple[BaseTrial, Record]]
Runner = Callable[[Mapping[BaseTrial, Task]], Outcomes]


def execute_trial(trial: BaseTrial, job: Callable[[], Record]) -> tuple[BaseTrial, Record]:
    """Run `job` on one thread, so that its result does not depend on the worker's core count."""
    return trial, run_parallel([partial(run_capturing_failure, job)])[0]


@contextmanager
def open_workers(jobs: int | None, scheduler: str | None) -> Iterator[Runner]:
    """Yield a function that runs tasks and yields their outcomes in completion order."""
    if scheduler is None:
        yield partial(_run_tasks, {"n_jobs": jobs or -1}, BrokenExecutor)
        return
    from distributed import Client, KilledWorker

    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler responds at {scheduler}. Start one with `dask scheduler`.") from error
    with client, parallel_config("dask"):
        # Submit all tasks at once, so that workers that join later get some.
        yield partial(_run_tasks, {"n_jobs": -1, "pre_dispatch": "all"}, KilledWorker)


def _run_tasks(options: dict[str, Any], crash_error: type[Exception], tasks: Mapping[BaseTrial, Task]) -> Outcomes:
    remaining = dict(tasks)
    parallel = Parallel(return_as="generator_unordered", batch_size=1, **options)
    try:
        # Tasks take no arguments: joblib would scatter large ones, which would be lost if their worker died.
        for trial, record in parallel(delayed(task)() for task in tasks.values()):
            del remaining[trial]
            yield trial, record
    except crash_error:
        if len(tasks) == 1:
            yield next(iter(tasks)), {"failure": "The worker process crashed, possibly out of memory."}
            return
        # Any running trial may have caused the crash. Bisection isolates it and lets the others finish.
        remaining_items = list(remaining.items())
        for half in filter(
            None, (remaining_items[: len(remaining_items) // 2], remaining_items[len(remaining_items) // 2 :])
        ):
            yield from _run_tasks(options, crash_error, dict(half))
