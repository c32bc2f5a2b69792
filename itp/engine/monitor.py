"""Time limit, progress reporting and TensorBoard logging for a fit."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from itp.config import ModelConfig
from itp.engine.runtime import limit_device_threads, raise_if_cancelled, select_device
from itp.errors import ErrorCode, InputError


class TrainingInterrupted(Exception):
    """Raised inside worker tasks to end them after the fit was interrupted."""


class TrainingMonitor:
    def __init__(self, max_seconds: float | None = None, callback: Callable[[float], None] | None = None) -> None:
        self.max_seconds, self.callback = max_seconds, callback
        self.writer: Any = None
        self.start_time = time.monotonic()
        self.total_work = self.completed_work = 0.0
        self.expert_counts: Counter[str] = Counter()
        self.is_stopped = False

    def get_elapsed_fraction(self) -> float:
        """Return the elapsed time as a fraction of `max_seconds`, or 0 without a limit."""
        return (time.monotonic() - self.start_time) / self.max_seconds if self.max_seconds else 0.0

    def add_work(self, work: float) -> None:
        """Add `work` to the progress total. Training one network counts as 1."""
        self.total_work += work

    def next_log_name(self, expert_name: str) -> str:
        """Return the name under which the next expert of this kind logs its losses."""
        self.expert_counts[expert_name] += 1
        return f"{expert_name} {self.expert_counts[expert_name]}"

    def advance_progress(self, work: float) -> None:
        """Record completed `work`. Tasks call this often, as it also delivers interrupts."""
        if self.is_stopped:
            raise TrainingInterrupted
        raise_if_cancelled()
        self.completed_work += work
        if self.callback:
            self.callback(min(self.completed_work / max(self.total_work, 1e-9), 1))

    def log_scalar(self, tag: str, value: float, step: int) -> None:
        if self.writer:
            self.writer.add_scalar(tag, value, step)


@contextmanager
def monitor_training(config: ModelConfig) -> Iterator[TrainingMonitor]:
    """Yield the monitor of one fit, with the time limit, progress display and log directory of `config`."""
    device = select_device(config.device)  # fails before any training if the device is unavailable
    progress, log_dir = config.progress, config.log_dir
    monitor = TrainingMonitor(config.max_seconds, progress if callable(progress) else None)
    with limit_device_threads(device), ExitStack() as stack:
        if progress is True:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
            task = bar.add_task("Learning the table", total=1)
            monitor.callback = lambda fraction: bar.update(task, completed=fraction)
        if log_dir is not None:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise InputError(
                    "log_dir needs TensorBoard: install itp with its extra 'studies'.",
                    code=ErrorCode.MISSING_EXTRA,
                    option="log_dir",
                ) from error
            monitor.writer = stack.enter_context(SummaryWriter(str(log_dir)))
        try:
            yield monitor
        finally:
            monitor.is_stopped = True


@contextmanager
def monitor_stage(parent: TrainingMonitor, start: float, end: float, logged: bool = True) -> Iterator[TrainingMonitor]:
    """Yield a monitor for the work between the fractions `start` and `end` of `parent`'s progress and time."""

    def report_progress(fraction: float) -> None:
        if parent.callback:
            parent.callback(start + fraction * (end - start))

    monitor = TrainingMonitor(parent.max_seconds and parent.max_seconds * (end - start), report_progress)
    monitor.writer = parent.writer if logged else None
    try:
        yield monitor
        report_progress(1.0)
    finally:
        monitor.is_stopped = True
