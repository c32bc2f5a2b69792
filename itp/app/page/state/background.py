"""A cancellable job on a thread, with its progress."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from itp.app.page.state.source import strip_cli_hints
from itp.engine.runtime import run_cancellable
from itp.errors import InputError

ProgressCallback = Callable[[float], None]


class BackgroundTask:
    """Runs `job` on a thread. Unless cancelled, passes its result to `on_result` or a message to `on_error`."""

    def __init__(
        self,
        label: str,
        job: Callable[[ProgressCallback], Any],
        on_result: Callable[[Any], None],
        on_error: Callable[[str], None],
    ) -> None:
        self.label = label
        self.fraction_done: float | None = None  # None until the first report
        self.is_running = True
        self._finish_lock, self._cancellation = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run_job, args=(job, on_result, on_error), daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        with self._finish_lock:
            self.is_running = False
            self._cancellation.set()

    def wait(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _report_progress(self, fraction: float) -> None:
        if not self.is_running:
            raise CancelledError
        self.fraction_done = max(fraction, self.fraction_done or 0)

    def _run_job(
        self, job: Callable[[ProgressCallback], Any], on_result: Callable[[Any], None], on_error: Callable[[str], None]
    ) -> None:
        try:
            result = run_cancellable(lambda: job(self._report_progress), self._cancellation)
            with self._finish_lock:
                if self.is_running:
                    on_result(result)
        except Exception as error:
            if self.is_running and isinstance(error, InputError):
                on_error(strip_cli_hints(error))
            elif self.is_running:
                logging.getLogger("itp").exception(self.label)
                on_error(f"{self.label} failed: {error!r}. Your changes are kept.")
        finally:
            self.is_running = False
