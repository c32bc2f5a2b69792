"""Loading, sampling and splitting the benchmark tables, and the setup of the typing benchmarks."""

import argparse
from collections.abc import Hashable
from pathlib import Path

import pandas as pd

import itp
from experiments.cli import add_effort_option, add_max_rows_option, add_seed_option, parse_positive_int
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema

TRAINING_FRACTION = 0.8


def find_tables(directory: Path, names: list[str] | None) -> list[Path]:
    paths = {path.stem: path for path in sorted(directory.glob("*.csv"))}
    if not paths:
        raise itp.InputError(f"There is no CSV file in {directory}.")
    if unknown := [name for name in names or [] if name not in paths]:
        raise itp.InputError(f"There is no table {unknown[0]!r} in {directory}. It has {', '.join(paths)}.")
    return [paths[name] for name in names or paths]


def read_sample(path: Path, max_rows: int, seed: int) -> pd.DataFrame:
    frame = itp.read_table(path).frame
    return frame.sample(min(max_rows, len(frame)), random_state=seed).sort_index().reset_index(drop=True)


def select_supported_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the non-constant columns that every method supports. Numbers become floats, so no method must round."""
    columns: dict[Hashable, pd.Series] = {}
    for column, (name, cells) in zip(
        Schema.infer_predictable(InputFrame.from_data(frame)).columns, frame.items(), strict=True
    ):
        if column.kind == "number":
            columns[name] = pd.to_numeric(cells, errors="coerce").astype(float)
        elif column.kind == "category":
            columns[name] = cells.map(str, na_action="ignore").astype("category")
        elif column.kind == "ordinal":
            columns[name] = cells.astype(float) if cells.dtype.kind in "iuf" else cells
    non_constant = {name: cells for name, cells in columns.items() if cells.nunique() > 1}
    if len(non_constant) < 2:
        raise itp.InputError("The table has fewer than two columns of numbers or categories.")
    return pd.DataFrame(non_constant)


def is_number(column: pd.Series) -> bool:
    """Return whether a column of `select_supported_columns` is numeric."""
    return column.dtype.kind == "f"


def split_train_test(frame: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows, and the held-out rows in random order."""
    shuffled = frame.sample(frac=1, random_state=seed)
    split_index = int(TRAINING_FRACTION * len(frame))
    return shuffled.iloc[:split_index].sort_index(), shuffled.iloc[split_index:]


def add_typing_options(parser: argparse.ArgumentParser, default_rows: int) -> None:
    parser.add_argument("table", type=Path)
    parser.add_argument(
        "--typed-rows",
        type=parse_positive_int,
        default=default_rows,
        help=f"the number of held-out rows to type (default: {default_rows})",
    )
    add_effort_option(parser)
    add_max_rows_option(parser)
    add_seed_option(parser)


def fit_for_typing(options: argparse.Namespace) -> tuple[itp.TableModel, pd.DataFrame, pd.DataFrame]:
    """Return the fitted model, its training rows, and the held-out rows to type."""
    training, held_out = split_train_test(read_sample(options.table, options.max_rows, options.seed), options.seed)
    model = itp.TableModel(effort=options.effort, random_state=options.seed).fit(training)
    return model, training, held_out.head(options.typed_rows)
