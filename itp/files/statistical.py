"""The `Source` of a Stata or SPSS file. Cells show value labels, and declared missing codes are blank.

These formats cannot be edited in place. A copy is written anew, with the stored codes and the variables' metadata.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat

from itp.columns.notation import is_mostly_parsed, strip_texts
from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.cells import CellFormatter, ParseOptions
from itp.files.layout import Layout, deduplicate_names
from itp.files.parsing import parse_grid, resolve_column_names
from itp.files.source import ColumnEdit, Grid, NewColumn, NewRows, Source
from itp.files.statistical_times import TimeScale, select_time_scale
from itp.files.table import Table

_MAX_NAME_LENGTH = 32
_READSTAT_ERRORS = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError, LookupError)


@dataclass
class _Variable:
    """One column's stored values, and the conversions between them and cell texts."""

    name: str
    stored: pd.Series  # with declared missing codes. Stata's .a to .z are the strings "a" to "z".
    is_string: bool
    is_declared_missing: np.ndarray
    labels: dict[Any, str]  # by code; empty unless the cells show them
    time_scale: TimeScale | None

    @classmethod
    def from_metadata(cls, name: str, stored: pd.Series, metadata: Any) -> "_Variable":
        storage_type = metadata.readstat_variable_types[name]
        is_missing = stored.isin(metadata.missing_user_values.get(name, ()))
        for bounds in metadata.missing_ranges.get(name, ()):
            is_missing |= stored.between(bounds["lo"], bounds["hi"])
        if storage_type == "float":
            stored = stored.mask(~is_missing, _widen_via_text(stored.mask(is_missing)))
        display_format = metadata.original_variable_types[name] or ""
        time_scale = select_time_scale(display_format, stored[~is_missing].dropna())
        labels = _select_labels(metadata.variable_value_labels.get(name, {}), stored[~is_missing])
        return cls(name, stored, storage_type == "string", is_missing.to_numpy(), labels, time_scale)

    def format_cells(self) -> pa.Array:
        values = self.stored.mask(self.is_declared_missing)
        if self.labels:
            texts = {code: self.labels.get(code) or CellFormatter().format_value(code) for code in values.unique()}
            return strip_texts(values.map(texts))
        if self.is_string:
            return strip_texts(values)
        numbers = values.to_numpy(float, na_value=np.nan)
        if self.time_scale:
            return strip_texts(self.time_scale.format_numbers(np.nan_to_num(numbers)).mask(np.isnan(numbers)))
        present = numbers[~np.isnan(numbers)]
        cells = pa.array(numbers, from_pandas=True)
        if (np.abs(present) <= 2**53).all() and not (present % 1).any():
            return strip_texts(cells.cast(pa.int64()))
        return strip_texts(cells)

    @cached_property
    def _codes(self) -> dict[str, Any]:
        return {label: code for code, label in self.labels.items()}

    def to_stored_value(self, value: Any, text: str) -> Any:
        if value is None:
            return "" if self.is_string else np.nan
        if text in self._codes or self.is_string:
            return self._codes.get(text, text)
        if self.time_scale and (number := self.time_scale.to_number(value)) is not None:
            return number
        try:
            return float(value)
        except (TypeError, ValueError) as error:
            expected = (
                "a date or time like its other cells" if self.time_scale else "a number or one of its value labels"
            )
            raise InputError(
                f"Column {self.name!r} cannot store {text!r}, which is not {expected}.",
                code=ErrorCode.INVALID_VALUE,
                column=self.name,
            ) from error


def _widen_via_text(values: pd.Series) -> pd.Series:
    """Return 39.1 for the float32 39.0999985. A copy stores doubles, in which the longer number would show."""
    numbers = values.astype(float)
    return numbers.where(numbers % 1 == 0, numbers.astype(np.float32).astype(str).astype(float))


def _select_labels(labels: dict[Any, str], values: pd.Series) -> dict[Any, str]:
    """Return a distinct label for each code, or {} if `values` are numbers of which only a few have a label."""
    values = values[values.notna() & (values != "")] if labels else values[:0]
    is_labelled = values.isin(list(labels))
    if not is_mostly_parsed(int(is_labelled.sum()), len(values)) or values[~is_labelled].nunique() > len(labels):
        return {}
    texts = {code: label.strip() for code, label in labels.items()}
    counts = Counter([*texts.values(), "", "?"])
    return {
        code: text if counts[text] == 1 else f"{text} ({CellFormatter().format_value(code)})".strip()
        for code, text in texts.items()
    }


class StatisticalSource(Source):
    is_patchable, is_strictly_typed = False, True

    def __init__(self, data: bytes, file_format: Literal["stata", "spss"], encoding: str | None) -> None:
        self._is_stata, self._is_zsav = file_format == "stata", data.startswith(b"$FL3")
        self._format_name = "Stata" if self._is_stata else "SPSS"
        self.data, self.suffixes = data, (".dta",) if self._is_stata else (".sav", ".zsav")
        frame, self._metadata = self._read_frame(encoding)
        if frame.empty:
            raise InputError("it has a header but no rows.", code=ErrorCode.EMPTY_TABLE)
        self._variables = [_Variable.from_metadata(name, frame[name], self._metadata) for name in frame.columns]
        self._grid, self.notes = Grid([variable.format_cells() for variable in self._variables]), []
        for cells in self._grid.columns:
            self.check_cell_sizes(cells)

    def to_table(self, parse_options: ParseOptions, text_columns: Collection[str]) -> Table:
        names = deduplicate_names([variable.name for variable in self._variables], self.notes)
        variables = dict(zip(names, self._variables, strict=True))
        if labelled_columns := [name for name, variable in variables.items() if variable.labels]:
            self.notes.append(f"Value labels stand for the codes in: {', '.join(labelled_columns)}")
        missing_counts = {name: variable.is_declared_missing.sum() for name, variable in variables.items()}
        if listing := ", ".join(f"{name} ({count:,})" for name, count in missing_counts.items() if count):
            self.notes.append(f"Declared missing codes are blank in: {listing}")
        return parse_grid(
            self,
            self._grid,
            Layout(names, list(range(len(names))), np.arange(len(self._grid)), [], []),
            parse_options,
            delimiter=None,
            # The labels "10" and "20" are not numbers: no code stands for 15.
            text_columns=[*labelled_columns, *resolve_column_names(names, text_columns)],
            numeric_columns=[name for name, variable in variables.items() if not variable.is_string],
        )

    def _read_frame(self, encoding: str | None) -> tuple[pd.DataFrame, Any]:
        read_file: Any = pyreadstat.read_dta if self._is_stata else pyreadstat.read_sav
        try:
            metadata = read_file(BytesIO(self.data), metadataonly=True, encoding=encoding)[1]
            limits.check_shape(metadata.number_rows or 0, metadata.number_columns)
            limits.check_used_columns(metadata.number_columns)
            return read_file(BytesIO(self.data), user_missing=True, disable_datetime_conversion=True, encoding=encoding)
        except InputError:
            raise
        except _READSTAT_ERRORS as error:
            raise InputError(
                f"the {self._format_name} file is damaged, or needs --encoding ({error}).",
                code=ErrorCode.UNREADABLE_FILE,
            ) from error

    def format_row_address(self, row: int) -> str:
        return f"row {row + 1}"

    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        variable, texts = self._variables[column], self._grid.columns[column].take(rows).to_pylist()
        for index in np.flatnonzero(variable.is_declared_missing[rows]):
            texts[index] = "." * self._is_stata + CellFormatter().format_value(variable.stored.iloc[rows[index]])
        return texts

    def describe_losses(self, target_suffix: str | None) -> list[str]:
        if target_suffix:
            return [
                f"A {target_suffix} copy of this {self._format_name} file has value labels in place of their codes, "
                "blanks in place of declared missing codes, and no variable labels."
            ]
        lost = "storage types, notes and the names of label sets" if self._is_stata else "weights, sets and attributes"
        return [
            f"A copy of this {self._format_name} file keeps its codes, labels, missing codes and display formats. "
            f"Its {lost} stay only in the original."
        ]

    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        row_count = len(self._grid)
        if rows:
            edits, new_columns = rows.merge_into(edits, new_columns, row_count)
            row_count += rows.row_count
        frame = pd.DataFrame({variable.name: variable.stored for variable in self._variables}).reindex(range(row_count))
        for edit in edits:
            variable = self._variables[edit.column]
            values = frame[variable.name].to_numpy(object, copy=True)
            values[edit.rows] = list(map(variable.to_stored_value, edit.values, edit.texts))
            frame[variable.name] = pd.Series(values).infer_objects()
        column_labels = dict(self._metadata.column_names_to_labels)
        for new in reversed(new_columns):
            name = _make_variable_name(new.name, frame.columns)
            is_numeric = all(value is None or isinstance(value, Real) for value in new.values)
            frame.insert(new.column, name, pd.Series(new.values, dtype=float) if is_numeric else new.texts)
            column_labels[name] = None if name == new.name else new.name
        with TemporaryDirectory(prefix="itp-") as directory:  # pyreadstat writes only to a path
            try:
                self._write_frame(frame, column_labels, path := Path(directory, "table"))
            except _READSTAT_ERRORS as error:
                raise InputError(
                    f"The table cannot be stored as a {self._format_name} file ({error}). Write a .csv file instead.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                ) from error
            return path.read_bytes()

    def _write_frame(self, frame: pd.DataFrame, column_labels: dict[str, str | None], path: Path) -> None:
        metadata = self._metadata
        options: dict[str, Any] = {
            "file_label": metadata.file_label or "",
            "column_labels": column_labels,
            "variable_value_labels": metadata.variable_value_labels,
            # The format of a string states its width, which a new value may exceed.
            "variable_format": {
                variable.name: display_format
                for variable in self._variables
                if not variable.is_string and (display_format := metadata.original_variable_types[variable.name])
            },
        }
        if self._is_stata:
            pyreadstat.write_dta(frame, path, version=14, missing_user_values=metadata.missing_user_values, **options)
            return
        pyreadstat.write_sav(
            frame,
            path,
            compress=self._is_zsav,
            row_compress=not self._is_zsav,
            note=metadata.notes or None,
            missing_ranges={
                name: [bounds["lo"] if bounds["lo"] == bounds["hi"] else bounds for bounds in ranges]
                for name, ranges in metadata.missing_ranges.items()
            },
            variable_display_width=metadata.variable_display_width,
            variable_measure={
                name: level for name, level in metadata.variable_measure.items() if level != "undetermined"
            },
            **options,
        )


def _make_variable_name(label: str, used_names: pd.Index) -> str:
    """Return an unused name that both formats accept: a letter, then ASCII letters, digits and underscores."""
    stem = re.sub(r"^(?![A-Za-z])", "v", re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_"))
    candidates = (stem[: _MAX_NAME_LENGTH - len(tail)] + tail for tail in ("", *map("_{}".format, range(2, 10_000))))
    return next(name for name in candidates if name.lower() not in used_names.str.lower())
