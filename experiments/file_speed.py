"""Time `read_table` beside `pandas.read_csv`."""

import argparse
import csv
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from itp.files import read_table

COLUMN_COUNT, BLANK_FRACTION = 20, 0.02
_WORDS = np.array("amber birch cedar delta ember fjord grove heath inlet juniper knoll larch".split())  # noqa: SIM905


def make_table(kind: str, row_count: int) -> pd.DataFrame:
    """Return correlated columns with blanks. `kind` is "numeric", "mixed" (with words and dates) or "quoted"."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, COLUMN_COUNT))
    latent += 0.3 * rng.normal(size=latent.shape)
    frame = pd.DataFrame(latent.round(3), columns=[f"x{index}" for index in range(COLUMN_COUNT)])
    for index in range(5):
        frame[f"x{index}"] = pd.array((50 + 10 * latent[:, index]).round().astype(int), dtype="Int64")
    if kind != "numeric":
        for index in range(5, 10):
            frame[f"x{index}"] = _WORDS[np.clip(6 + latent[:, index], 0, len(_WORDS) - 1).astype(int)]
        # Dates that correlated with the other columns would make the table a time series.
        days = np.datetime64("2022-01-01") + rng.integers(1000, size=row_count)
        frame["x10"] = days.astype(str)
    if kind == "quoted":
        frame["x11"] = pd.Series(days + rng.integers(86_400, size=row_count).astype("timedelta64[s]")).astype(str)
        frame["x12"] = frame["x5"] + ", " + frame["x6"] + " " + frame["x0"].astype(str)
        frame["x13"] = (
            frame["x7"] + ' "' + frame["x8"] + '" ' + pd.Series(rng.integers(10**6, size=row_count)).astype(str)
        )
    return frame.mask(rng.random(frame.shape) < BLANK_FRACTION)


def write_table(kind: str, row_count: int, path: Path) -> None:
    quoting = csv.QUOTE_NONNUMERIC if kind == "quoted" else csv.QUOTE_MINIMAL
    make_table(kind, row_count).to_csv(path, index=False, quoting=quoting)  # type: ignore[call-overload]


def measure_seconds(action: Callable[[], object]) -> np.ndarray:
    """Return the wall-clock and CPU seconds of `action`, including those of its subprocesses."""

    def read_clocks() -> np.ndarray:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])

    start = read_clocks()
    action()
    return read_clocks() - start


def print_comparison(title: str, seconds: dict[str, np.ndarray]) -> None:
    first, second = seconds.values()
    times = "; ".join(f"{name} {wall:.2f} s ({cpu:.2f} s CPU)" for name, (wall, cpu) in seconds.items())
    print(f"{title}: {times}; ratio {first[0] / second[0]:.2f} ({first[1] / second[1]:.2f} in CPU time)", flush=True)


def compare_reading(megabytes: float, path: Path) -> None:
    for kind in ("numeric", "mixed", "quoted"):
        write_table(kind, 1000, path)
        write_table(kind, row_count := int(megabytes * 1e9 / path.stat().st_size), path)
        readers: dict[str, Callable[[], object]] = {
            "read_table": partial(read_table, path),
            "pandas.read_csv": partial(pd.read_csv, path),
        }
        seconds = {name: np.min([measure_seconds(read) for _ in range(3)], axis=0) for name, read in readers.items()}
        print_comparison(f"{kind}, {row_count:,} rows, best of 3", seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--megabytes", type=float, default=100)


def run_command(options: argparse.Namespace) -> int:
    with TemporaryDirectory() as directory:
        compare_reading(options.megabytes, Path(directory, "table.csv"))
    return 0
