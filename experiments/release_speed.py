"""Time fit, verify and fill beside the checkout of another release, and verify beside fill on large tables."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from experiments.cli import parse_fraction, parse_positive_int
from experiments.file_speed import measure_seconds, print_comparison
from experiments.scale import write_table
from itp import InputError

ROOT = Path(__file__).parents[1]
BLANK_FRACTION, SEED = 0.1, 7
# The counts of rows, columns and key levels of each case's table.
TABLE_SHAPES = {
    "fit": (300, 20, 0),
    "verify": (20_000, 20, 0),
    "fill": (1_000_000, 20, 0),
    "wide": (5000, 500, 0),
    "key": (240_000, 11, 100_000),
}
STATEMENTS = {"fit": "itp.TableModel().fit(table)", "verify": "model.verify(table)"}
# It runs in both releases, so it uses only their public API. The first fit also does the imports.
TIMER_PROGRAM = """
import sys, time, itp
table = itp.read_table(sys.argv[1])
model = itp.TableModel().fit(table)
for _ in range({repeat_count}):
    wall, cpu = time.perf_counter(), time.process_time()
    {statement}
    print([time.perf_counter() - wall, time.process_time() - cpu])
"""


def run_python(root: Path, *arguments: str | Path) -> str:
    """Run Python with the itp of the checkout `root`, and return its standard output."""
    environment = os.environ | {"PYTHONPATH": str(root)}
    result = subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)
    # `itp verify` ends with status 1 if it flags cells.
    if result.returncode > ("verify" in arguments) or result.returncode < 0:
        raise InputError(f"Python ended with status {result.returncode} in {root}: {result.stderr.strip()}")
    return result.stdout


def time_statement(root: Path, statement: str, path: Path, repeat_count: int) -> np.ndarray:
    """Return the lowest wall-clock and CPU seconds of `statement`, in which `table` is the file `path`."""
    program = TIMER_PROGRAM.format(statement=statement, repeat_count=repeat_count)
    return np.min([json.loads(line) for line in run_python(root, "-c", program, path).splitlines()], axis=0)


def time_command(root: Path, command: str, path: Path) -> np.ndarray:
    return measure_seconds(lambda: run_python(root, "-m", "itp", command, path, "-o", path.with_stem("output")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", type=Path, help="the directory of the other release's checkout")
    parser.add_argument("--cases", nargs="+", choices=TABLE_SHAPES, default=list(TABLE_SHAPES))
    parser.add_argument("--repeats", type=parse_positive_int, default=3, help="of the Python calls (default: 3)")
    parser.add_argument("--row-fraction", type=parse_fraction, default=1, help="shorten every table, for a quick run")


def run_command(options: argparse.Namespace) -> int:
    if not (options.baseline / "itp").is_dir():
        raise InputError(f"baseline must be a checkout with the package itp, which {options.baseline} lacks.")
    roots = {"baseline": options.baseline.resolve(), "this tree": ROOT}
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for case in options.cases:
            rows, columns, levels = TABLE_SHAPES[case]
            rows, levels = round(rows * options.row_fraction), round(levels * options.row_fraction)
            write_table(
                path, argparse.Namespace(rows=rows, columns=columns, levels=levels, rate=BLANK_FRACTION, seed=SEED)
            )
            if statement := STATEMENTS.get(case):
                title = f"{statement}, best of {options.repeats}"
                seconds = {name: time_statement(root, statement, path, options.repeats) for name, root in roots.items()}
            elif case == "fill":
                title, seconds = "itp fill", {name: time_command(root, "fill", path) for name, root in roots.items()}
            else:
                title = f"this tree, a key of {levels:,} levels" if levels else "this tree"
                seconds = {f"itp {command}": time_command(ROOT, command, path) for command in ("verify", "fill")}
            print_comparison(f"{rows:,} x {columns}, {title}", seconds)
    return 0
