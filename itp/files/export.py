"""Write a whole frame as a new file, escaping text that a spreadsheet would evaluate as a formula."""

import csv
import datetime as dt
import json
import math
import os
import re
from io import BytesIO, TextIOWrapper
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from itp.errors import ErrorCode, InputError
from itp.files.cells import CellFormatter, is_blank, to_python_values
from itp.files.ipc import IPC_STREAM_SUFFIX, IPC_SUFFIXES, IpcStorage
from itp.files.limits import HIGHLIGHT_COLOUR, MAX_SHEET_COLUMNS, MAX_SHEET_ROWS, escape_sheet_text
from itp.files.output import open_output
from itp.locations import format_location, get_suffix

_STARTS_FORMULA = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER_OR_DASHES = re.compile(r"[-+][-+\d\s.,%$€£]*(?:[eE][-+]?\d+)?|-inf")
_CALLS_OR_LINKS = re.compile(r"\w\(|[|!\[]")
_DATABASE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb")
_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsb", ".xlsm", ".ods", ".dta", ".sav", ".zsav", ".json", ".html", ".pdf", ".tar"),
    *_DATABASE_SUFFIXES,
)
JSONL_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_CHUNK_SUFFIX = ".xlsx-chunk"  # rows of a workbook, buffered as Parquet; unlike in Parquet output, "?" is kept
ARROW_SUFFIXES = (*PARQUET_SUFFIXES, *IPC_SUFFIXES)
KNOWN_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", *JSONL_SUFFIXES, *ARROW_SUFFIXES, *_UNSUPPORTED_SUFFIXES)


def escape_formula(text: str, *, is_existing_level: bool = False) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet could evaluate it.

    A level that the column already has is unchanged, unless it calls a function or links to other data.
    """
    if not _STARTS_FORMULA.match(text) or _SIGNED_NUMBER_OR_DASHES.fullmatch(text):
        return text
    return text if is_existing_level and not _CALLS_OR_LINKS.search(text) else "'" + text


def find_formula_like_cells(cells: pa.Array) -> set[str]:
    """Return the distinct `cells` that start like a formula. The cells must be stripped."""
    first = pc.utf8_slice_codeunits(cells, 0, 1)
    return set(cells.filter(pc.is_in(first, pa.array(list("=+-@"), first.type))).unique().to_pylist())


def check_format(path: str | os.PathLike[str]) -> None:
    if (suffix := get_suffix(path)) in _UNSUPPORTED_SUFFIXES:
        cause = "itp never creates or replaces a database file, so " * (suffix in _DATABASE_SUFFIXES)
        raise InputError(
            f"Cannot write {format_location(path)}: {cause}use .csv, .tsv, .xlsx, .parquet, .jsonl or .arrow.",
            code=ErrorCode.UNWRITABLE_OUTPUT,
        )


def write_frame(frame: pd.DataFrame, path: str | os.PathLike[str], *, highlight: pd.DataFrame | None = None) -> None:
    """Write `frame`, without its index, in the format of the path's extension. The default, and "-", is CSV.

    Text is escaped so that a spreadsheet cannot evaluate it as a formula.

    Parameters
    ----------
    frame : DataFrame
        The table to write.
    path : str or path-like
        The path or URL of a .csv, .tsv, .xlsx, .parquet, .jsonl or .arrow file, or "-" for standard output. A further
        extension such as .gz compresses it. A local file is replaced atomically.
    highlight : DataFrame of bool, optional
        The cells to colour in a workbook, in the shape of `frame`.

    Raises
    ------
    InputError
        If the format is unsupported, `path` is not writable, or `frame` exceeds the size of a sheet.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_frame(pd.DataFrame({"note": ["=A1"], "price": [2.5]}), Path(directory, "out.csv"))
    ...     Path(directory, "out.csv").read_text().split()
    ['note,price', "'=A1,2.5"]
    """
    check_format(path)
    with open_output(path, ".csv") as file:
        file.write(serialize_frame(frame, get_suffix(path), highlight=highlight))


def serialize_frame(
    frame: pd.DataFrame, suffix: str, *, highlight: pd.DataFrame | None = None, header: bool = True
) -> bytes:
    """Return `frame` as bytes in the format of `suffix`. `header=False` omits the header row of a CSV."""
    file = BytesIO()
    if suffix == ".xlsx":
        _write_workbook(frame, file, highlight)
    elif suffix in (*PARQUET_SUFFIXES, WORKBOOK_CHUNK_SUFFIX):
        _to_uniform_columns(frame).to_parquet(file, index=False)
    elif suffix in IPC_SUFFIXES:
        arrow = pa.Table.from_pandas(_to_uniform_columns(frame), preserve_index=False)
        with IpcStorage(suffix == IPC_STREAM_SUFFIX).open_writer(file, arrow.schema) as arrow_writer:
            arrow_writer.write_table(arrow)
    elif suffix in JSONL_SUFFIXES:
        keys = [format_json_value(str(name)) + ":" for name in frame.columns]
        rows = zip(*(map(format_json_value, to_python_values(column)) for _, column in frame.items()), strict=True)
        file.writelines(f"{{{','.join(map(str.__add__, keys, row))}}}\n".encode() for row in rows)
    else:
        with TextIOWrapper(file, encoding="utf-8", newline="", write_through=True) as stream:
            writer = csv.writer(stream, delimiter="\t" if suffix in (".tsv", ".tab") else ",", lineterminator="\n")
            writer.writerows([[_format_csv_field(str(name)) for name in frame.columns]] * header)
            writer.writerows(zip(*(_format_csv_column(column) for _, column in frame.items()), strict=True))
            return file.getvalue()
    return file.getvalue()


def check_sheet_size(row_count: int, column_count: int) -> None:
    if row_count >= MAX_SHEET_ROWS or column_count > MAX_SHEET_COLUMNS:
        raise InputError(
            f"A sheet cannot hold {row_count:,} rows x {column_count:,} columns. Use .csv or .parquet.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


def _format_csv_column(column: pd.Series) -> list[str]:
    if column.dtype.kind in "iubM":
        return column.astype(str).mask(column.isna(), "").tolist()
    if column.dtype.kind == "f":
        return column.astype(str).str.removesuffix(".0").mask(column.isna(), "").tolist()
    texts = CellFormatter().format_series(column)
    fields = {text: _format_csv_field(text) for text in set(texts)}
    return [fields[text] for text in texts]


def _format_csv_field(text: str) -> str:
    # The csv module leaves a lone CR unquoted, and a spreadsheet would start a new row there.
    return escape_formula(text.replace("\r\n", "\n").replace("\r", "\n"))


def format_json_value(value: Any) -> str:
    """Return the JSON text of a cell. A value that JSON has no type for, such as a date, becomes a string."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if is_blank(value):
        return "null"
    if isinstance(value, float) and math.isfinite(value):
        return repr(value).removesuffix(".0")
    return json.dumps(value if isinstance(value, int) else CellFormatter().format_value(value), ensure_ascii=False)


def _to_uniform_columns(frame: pd.DataFrame) -> pd.DataFrame:
    frame, formatter = frame.rename(columns=str).infer_objects(), CellFormatter()
    for name, column in frame.items():
        # An Arrow column has one type, so a mix of numbers and text is written as text.
        if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer"):
            frame[name] = [None if is_blank(value) else formatter.format_value(value) for value in column]
    return frame


def _write_workbook(frame: pd.DataFrame, file: BinaryIO, highlight: pd.DataFrame | None) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import PatternFill

    check_sheet_size(*frame.shape)
    rows = [[escape_sheet_text(str(name)) for name in frame.columns]]
    rows += [[_to_sheet_value(value) for value in row] for row in frame.itertuples(index=False, name=None)]
    highlight_mask = np.zeros((len(rows), frame.shape[1]), bool)
    if highlight is not None:
        highlight_mask[1:] = highlight.to_numpy(dtype=bool)
    workbook = Workbook(write_only=True)
    sheet, fill = workbook.create_sheet("Sheet1"), PatternFill("solid", fgColor=HIGHLIGHT_COLOUR)
    for row, row_mask in zip(rows, highlight_mask, strict=True):
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell, value, is_highlighted in zip(cells, row, row_mask, strict=True):
            if isinstance(value, str):
                cell.data_type = "s"  # openpyxl treats text that starts with "=" as a formula
            if is_highlighted:
                cell.fill = fill
        sheet.append(cells)
    workbook.save(file)


def _to_sheet_value(value: Any) -> Any:
    """Return `value` if a workbook can store it exactly, and otherwise its text."""
    if is_blank(value):
        return None
    if isinstance(value, dt.datetime) and value.tzinfo is None and value.year >= 1900:
        return value.date() if value.time() == dt.time() else value
    value = value.item() if isinstance(value, np.generic) else value
    if (isinstance(value, float) and math.isfinite(value)) or (isinstance(value, int) and abs(value) < 10**15):
        return value
    return escape_sheet_text(CellFormatter().format_value(value))
