"""Ctrl-C for the command line.

A `KeyboardInterrupt` inside an import can abort the process (in a C++ extension), be replaced by another exception, or
be caught by the imported module. It is therefore deferred until the import returns to itp's code.
"""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

INTERRUPTED = 130  # the exit status


def exit_on_interrupt(status: int) -> None:
    """Make SIGINT exit at once with `status`, for the phases in which there is nothing to clean up."""
    _set_handler(lambda *_: os._exit(status))


def install_interrupt_handler() -> None:
    """Make SIGINT raise `KeyboardInterrupt` where it cannot be lost."""
    _set_handler(handle_interrupt)
    default_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        # Python discards an exception that is raised in a finalizer or a weak reference callback.
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            default_hook(unraisable)
        elif target := _find_resume_frame(sys._getframe(1))[0]:
            _raise_on_resume(target)

    sys.unraisablehook = handle_unraisable


def handle_interrupt(_signal_number: int, frame: FrameType | None) -> None:
    """Raise `KeyboardInterrupt` now or, if `frame` is inside an import, after it."""
    target, is_importing = _find_resume_frame(frame)
    if not (is_importing and target):
        raise KeyboardInterrupt
    _raise_on_resume(target)


def _set_handler(handler: Callable[[int, FrameType | None], None]) -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a shell ignores it for background jobs
        signal.signal(signal.SIGINT, handler)


def _find_resume_frame(frame: FrameType | None) -> tuple[FrameType | None, bool]:
    """The innermost frame of itp that is outside every import, and whether `frame` is inside an import."""
    target, is_importing = None, False
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            target, is_importing = None, True
        elif target is None and frame.f_globals.get("__name__", "").startswith("itp."):
            target = frame
        frame = frame.f_back
    return target, is_importing


def _raise_on_resume(frame: FrameType) -> None:
    """Raise `KeyboardInterrupt` in `frame` before its next instruction."""

    def raise_interrupt(*_: Any) -> None:
        raise KeyboardInterrupt  # this also turns tracing off

    frame.f_trace, frame.f_trace_opcodes = raise_interrupt, True
    sys.settrace(lambda *_: None)  # `f_trace` is only called while a global trace function is set
