"""The command line. Its modules import numpy, pandas and torch only inside commands, to keep `--help` fast."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from itp.cli import classify, demo, draw, fill, fit, suggest, verify, web
from itp.cli.options import SectionedCommand, expand_option_groups
from itp.errors import InputError, StorageError
from itp.interrupts import INTERRUPTED, exit_on_interrupt, install_interrupt_handler
from itp.locations import redact_urls
from itp.reporting.terminal import MAX_LINE_WIDTH, escape_control_characters

EXIT_BAD_INPUT, EXIT_FAILED, EXIT_BROKEN_PIPE = 2, 3, 141
# Each returns its exit status, or None for 0.
COMMANDS: list[Callable[..., int | None]] = [
    demo.demo,
    fill.fill,
    fill.recover,
    verify.verify,
    fit.fit,
    suggest.suggest,
    classify.classify,
    draw.draw,
    fit.inspect,
    web.app,
    web.serve,
]


def run_console() -> int:
    """The console entry point: `main` with less garbage collection, which costs a second on torch's objects."""
    gc.set_threshold(50_000)
    install_interrupt_handler()
    status = main()
    exit_on_interrupt(status)
    gc.freeze()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        status = _run_command(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
        sys.stdout.flush()
        return status
    except InputError as error:
        return _report_error(str(error), EXIT_BAD_INPUT)
    except StorageError as error:
        return _report_error(str(error), EXIT_FAILED)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        cause = error.format_message().replace("Value error, ", "")
        punctuation = "" if cause.endswith((".", "?", "?)")) else "."
        return _report_error(
            f"{cause}{punctuation} See '{context.command_path if context else 'itp'} --help'.", EXIT_BAD_INPUT
        )
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would print another error.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Exception as error:
        if os.environ.get("ITP_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        return _report_error(f"{type(error).__name__}: {error} (ITP_DEBUG=1 shows where)", EXIT_FAILED)


def _run_command(arguments: list[str]) -> int:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": MAX_LINE_WIDTH},
    )
    app.callback()(_handle_global_options)
    for command in COMMANDS:
        app.command(cls=SectionedCommand)(expand_option_groups(command))
    group = typer.main.get_command(app)
    # Typer's main() exits with status 1 on a broken pipe, but status 1 means that cells were flagged.
    try:
        with group.make_context("itp", arguments) as context:
            return group.invoke(context) or 0
    except typer.Exit as exit_request:
        return exit_request.exit_code


def _report_error(message: str, status: int) -> int:
    """Print `message` on one line to standard error, and return `status`."""
    print("itp:", escape_control_characters(" ".join(redact_urls(message).splitlines())), file=sys.stderr)
    return status


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("itp", version("itp-tables"))
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Learn a table from its own rows, then fill its gaps, restore lost columns, suggest values and find wrong cells.

    Reads CSV, workbooks, Parquet, JSON Lines, Arrow, Stata and SPSS, also compressed or at a URL.
    Start with: itp demo
    """
