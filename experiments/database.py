"""Time and memory of `itp fill` from PostgreSQL to a new table, beside the same rows in Parquet."""

import argparse
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.csv
import pyarrow.parquet

from experiments.cli import run_itp
from experiments.postgresql import find_postgresql_programs, start_postgresql
from experiments.scale import add_table_arguments, write_table
from itp import InputError

SQL_TYPES = {"int64": "bigint", "double": "double precision", "bool": "boolean"}


def write_inputs(directory: Path, options: argparse.Namespace) -> str:
    """Write the table as data.parquet and data.csv, and return the SQL definitions of its columns."""
    write_table(directory / "data.parquet", options)
    rows = pyarrow.parquet.read_table(directory / "data.parquet")
    pyarrow.csv.write_csv(rows, directory / "data.csv")
    return ", ".join(f'"{field.name}" {SQL_TYPES.get(str(field.type), "text")}' for field in rows.schema)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table_arguments(parser)


def run_command(options: argparse.Namespace) -> int:
    if not (programs := find_postgresql_programs()):
        raise InputError("PostgreSQL is not installed: initdb was not found.")
    with TemporaryDirectory() as temp_directory, start_postgresql(programs, fsync=True) as url:
        directory, effort = Path(temp_directory), ("--effort", options.effort)
        # A child inherits its parent's peak memory, so this process must never load the table.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            definitions = pool.submit(write_inputs, directory, options).result()
        commands = ("-c", f"CREATE TABLE data ({definitions})", "-c", r"\copy data FROM data.csv CSV HEADER")
        subprocess.run([str(programs / "psql"), "-q", url, *commands], cwd=directory, check=True)
        usages = {
            "Parquet": run_itp("fill", directory / "data.parquet", *effort),
            "PostgreSQL": run_itp("fill", url, *effort),
        }
    print(f"{options.rows:,} x {options.columns}")
    for name, usage in usages.items():
        ratio = usage.seconds / usages["Parquet"].seconds
        print(f"{name}: {usage.seconds:.1f} s ({ratio:.2f} x), {usage.peak_gigabytes:.2f} GB peak memory")
    return 0
