"""`python -m itp` is the `itp` command."""

import sys

from itp.interrupts import INTERRUPTED, exit_on_interrupt


def run_program() -> int:
    """Import and run the command line. Nothing is open during the import, so Ctrl-C can exit at once."""
    exit_on_interrupt(INTERRUPTED)
    from itp.cli import run_console

    return run_console()


if __name__ == "__main__":
    sys.exit(run_program())
