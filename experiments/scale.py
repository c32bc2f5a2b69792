"""Time, memory and error of `itp fill`, or time and memory of `itp verify`, on a synthetic table of any size."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import synth
from experiments.cli import add_effort_option, add_seed_option, parse_fraction, parse_positive_int, run_itp

SCORED_ROWS = 20_000


def write_table(path: Path, options: argparse.Namespace) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write the table with gaps; return its first `SCORED_ROWS` rows without and with the gaps."""
    complete = synth.factors(options.rows, options.columns, options.levels, options.seed)
    rng = np.random.default_rng(options.seed)
    incomplete = pa.table(
        {
            name: pa.array(cells.to_numpy(), mask=rng.random(len(cells)) < options.rate)
            for name, cells in complete.items()
        }
    )
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(incomplete, path)
    return complete[:SCORED_ROWS], incomplete[:SCORED_ROWS].to_pandas()


def read_first_rows(path: Path) -> pd.DataFrame:
    if path.suffix == ".csv":
        return pd.read_csv(path, nrows=SCORED_ROWS)
    return next(pyarrow.parquet.ParquetFile(path).iter_batches(SCORED_ROWS)).to_pandas()


def compute_relative_error(complete: pd.DataFrame, incomplete: pd.DataFrame, filled: pd.DataFrame) -> float:
    """Return the error of `filled` relative to that of the mean or mode, averaged over the columns."""
    ratios = []
    for name, truth in complete.items():
        gaps = incomplete[name].isna()
        if truth.dtype.kind in "if":
            ratios.append(float(np.sqrt(((filled[name] - truth)[gaps] ** 2).mean()) / truth[gaps].std()))
        else:
            ratios.append((filled[name] != truth)[gaps].mean() / (truth != truth.mode()[0])[gaps].mean())
    return float(np.mean(ratios))


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=parse_positive_int, default=1_000_000)
    parser.add_argument("--columns", type=parse_positive_int, default=20)
    parser.add_argument(
        "--levels",
        type=parse_positive_int,
        default=0,
        help="make the last column a category with this number of levels",
    )
    parser.add_argument("--rate", type=parse_fraction, default=0.1, help="the fraction of blank cells (default: 0.1)")
    add_effort_option(parser)
    add_seed_option(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table_arguments(parser)
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--job", choices=("fill", "verify"), default="fill")


def run_command(options: argparse.Namespace) -> int:
    with TemporaryDirectory() as temp_directory:
        data, output = (Path(temp_directory, f"{name}.{options.format}") for name in ("data", "output"))
        # A child inherits its parent's peak memory, so this process must never load the table.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            complete, incomplete = pool.submit(write_table, data, options).result()
        usage = run_itp(options.job, data, "-o", output, "--effort", options.effort)
        print(f"{options.rows:,} x {options.columns}, {data.stat().st_size / 1e6:,.0f} MB of {options.format}")
        print(f"itp {options.job}: {usage.seconds:.1f} s, {usage.peak_gigabytes:.2f} GB peak memory")
        if options.job == "fill":
            filled = read_first_rows(output)
            print(f"In the first {len(filled):,} rows: {filled.isna().sum().sum():,} cells left blank, ", end="")
            print(f"{compute_relative_error(complete, incomplete, filled):.3f} x the error of the mean or mode")
    return 0
