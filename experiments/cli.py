"""Helpers that the commands share: argparse options, Markdown output and running itp in a subprocess."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, NamedTuple

import pandas as pd

from itp import InputError

EFFORTS = ("quick", "normal", "best")


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, not {text}")
    return float(text)


def add_effort_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--effort", choices=EFFORTS, default="normal")


def add_seed_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0)


def add_max_rows_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-rows",
        type=parse_positive_int,
        default=5000,
        help="the maximum number of rows to sample from a table (default: 5000)",
    )


def format_markdown(frame: pd.DataFrame, decimals: int = 3) -> str:
    """Format `frame` as a Markdown table, with its index as the first column."""

    def format_cell(value: Any) -> str:
        if pd.isna(value):
            return ""
        return f"{value:.{decimals}f}" if isinstance(value, float) else str(value).replace("|", r"\|")

    rows: list[Any] = [[frame.index.name, *frame.columns], ["---"] * (frame.shape[1] + 1), *frame.itertuples()]
    return "\n".join(f"| {' | '.join(map(format_cell, row))} |" for row in rows)


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float  # resident memory


def run_itp(*arguments: str | Path) -> ResourceUsage:
    """Run the itp command line in a new process; return its wall time, including start-up, and peak memory."""
    with TemporaryFile("w+") as errors:
        start = perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "itp", *arguments], stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 1):  # 1 means that cells were flagged
            errors.seek(0)
            raise InputError(f"itp {arguments[0]} ended with status {process.returncode}: {errors.read().strip()}")
    return ResourceUsage(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6))
