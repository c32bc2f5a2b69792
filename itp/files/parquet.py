"""Read and edit Parquet and Arrow IPC files, preserving their column types and storage options."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property
from io import BytesIO
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from itp.columns.notation import strip_texts
from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.cells import MASK_TEXT, CellFormatter, match_text, to_text_series
from itp.files.export import PARQUET_SUFFIXES
from itp.files.ipc import IpcStorage
from itp.files.layout import Layout, deduplicate_names
from itp.files.parsing import resolve_column_names
from itp.files.source import ColumnEdit, NewColumn, NewRows, Source
from itp.files.table import Table

# Any other codec, such as Hadoop's LZ4 framing, is replaced by Snappy, which every reader of such a file supports.
_WRITABLE_CODECS = ("NONE", "SNAPPY", "GZIP", "BROTLI", "ZSTD", "LZ4", "LZ4_RAW")
IPC_FILE_NAME = "the Arrow IPC file"  # in error messages
_SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_RECORD_SCHEMA_KEYS = (_SPARK_KEY, b"parquet.avro.schema", b"avro.schema", b"iceberg.schema")
_SPARK_TYPES = {
    "bool": "boolean",
    "int64": "long",
    "double": "double",
    "string": "string",
    "large_string": "string",
    "date32": "date",
    "timestamp": "timestamp",
}
_PANDAS_INDEX_PATTERN = re.compile(r"__index_level_\d+__")  # pandas stores an unnamed index under such a name
_MAX_DECIMAL_PRECISION = 76  # of decimal256
# View types lack `take`.
_VIEW_TYPE_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


@dataclass(frozen=True)
class ParquetStorage:
    """A Parquet file's compression and timestamp representation."""

    compression: str = "SNAPPY"
    int96: bool = False  # the timestamp type of Spark and Hive
    int96_unit: str = "ns"  # the unit in which INT96 timestamps are read
    suffixes = PARQUET_SUFFIXES

    @classmethod
    def from_file(cls, file: Any) -> "ParquetStorage":
        with cls().open_reader(file) as parquet:
            metadata, leaves = parquet.metadata, list(parquet.schema)
        codec = metadata.row_group(0).column(0).compression if metadata.num_rows and leaves else "SNAPPY"
        has_int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
        has_timestamp = any(leaf.logical_type.type == "TIMESTAMP" for leaf in leaves)
        # Arrow reads INT96 as nanoseconds, in which 9999-12-31 silently overflows to 1816.
        overflows = (
            has_int96 and not _can_cast_timestamps(file, "ns", "us") and not _can_cast_timestamps(file, "us", "ns")
        )
        return cls(codec.replace("UNCOMPRESSED", "NONE"), has_int96 and not has_timestamp, "us" if overflows else "ns")

    def open_reader(self, file: Any) -> pq.ParquetFile:
        # Without `buffer_size`, a whole column of a row group would be read at once.
        return pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit=self.int96_unit)

    def open_writer(self, file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
        codec = self.compression if self.compression in _WRITABLE_CODECS else "SNAPPY"
        schema = _update_schema_metadata(schema)
        return pq.ParquetWriter(file, schema, compression=codec, use_deprecated_int96_timestamps=self.int96)


def _update_schema_metadata(schema: pa.Schema) -> pa.Schema:
    """Update the copies of the schema in the key-value metadata, which their readers trust over the file's columns.

    A copy that lacks a column and cannot be extended is removed, so that its reader uses the Parquet schema.
    """
    metadata = dict(schema.metadata or {})
    for key in metadata.keys() & {*_RECORD_SCHEMA_KEYS, b"pandas"}:
        try:
            document = json.loads(metadata[key])
            if key == b"pandas":
                described = {column.get("field_name", column["name"]): column for column in document["columns"]}
            else:
                described = {field["name"]: field for field in document["fields"]}
        except (ValueError, LookupError, TypeError):
            continue
        added = [field for field in schema if field.name not in described]
        if not added:
            continue
        spark_types = {field.name: _SPARK_TYPES.get(str(field.type).partition("[")[0]) for field in added}
        if key == b"pandas":
            # pandas infers the added columns, but would fail to parse their names as integer or tuple labels.
            document["column_indexes"] = []
        elif key == _SPARK_KEY and all(spark_types.values()):
            document["fields"] = [
                described.get(name) or {"name": name, "type": spark_types[name], "nullable": True, "metadata": {}}
                for name in schema.names
            ]
        else:
            del metadata[key]
            continue
        metadata[key] = json.dumps(document).encode()
    return schema.with_metadata(metadata) if schema.metadata else schema


def _can_cast_timestamps(file: Any, unit: str, target_unit: str) -> bool:
    """Return whether the INT96 timestamps, read in `unit`, cast to `target_unit` without loss."""
    with (
        ParquetStorage(int96_unit=unit).open_reader(file) as parquet,
        ParquetStorage(int96_unit=target_unit).open_reader(file) as target_file,
    ):
        timestamp_fields = [
            new for old, new in zip(parquet.schema_arrow, target_file.schema_arrow, strict=True) if old != new
        ]
        for batch in parquet.iter_batches(columns=[field.name for field in timestamp_fields]):
            try:
                batch.cast(pa.schema(timestamp_fields))
            except pa.ArrowInvalid:
                return False
    return True


@contextmanager
def translate_parquet_errors(name: str = "") -> Iterator[None]:
    """Convert Arrow and OS errors to an `InputError` that names the file and the cause."""
    name = name or "the Parquet file"
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        cause = "has no read permission" if isinstance(error, PermissionError) else "is gone, or is a link to nothing"
        raise InputError(f"{name} {cause}.", code=ErrorCode.UNREADABLE_FILE) from error
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is damaged or truncated. Export it again.", code=ErrorCode.UNREADABLE_FILE) from error


@dataclass
class ParquetSource(Source):
    """A whole Parquet or Arrow IPC file, or one chunk of it."""

    arrow: pa.Table
    storage: ParquetStorage | IpcStorage
    row_offset: int = 0
    name: str = ""  # the file's name, if the table has several
    locked_columns: tuple[str, ...] = ()  # such as those that directory names give
    path_only_columns: tuple[str, ...] = ()  # partition columns that the file does not store
    number_columns: tuple[str, ...] = ()  # string columns that hold only numbers, blanks and "?"
    is_strictly_typed = True
    table_type = Table

    def __post_init__(self) -> None:
        self.suffixes = self.storage.suffixes
        self._view_types = {
            column_index: arrow_type
            for column_index, arrow_type in enumerate(self.arrow.schema.types)
            if arrow_type in list(_VIEW_TYPE_REPLACEMENTS)
        }
        self.arrow = _cast_columns(
            self.arrow,
            {
                column_index: _VIEW_TYPE_REPLACEMENTS[arrow_type]
                for column_index, arrow_type in self._view_types.items()
            },
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "ParquetSource":
        with translate_parquet_errors():
            storage = ParquetStorage.from_file(pa.BufferReader(data))
            file = storage.open_reader(pa.BufferReader(data))
            limits.check_shape(file.metadata.num_rows, len(file.schema_arrow))
            limits.check_used_columns(len(file.schema_arrow))
            return cls(file.read(), storage)._attach_bytes(data)

    @classmethod
    def from_ipc_bytes(cls, data: bytes) -> "ParquetSource":
        storage, tables, row_count = IpcStorage.from_bytes(data), [], 0
        with translate_parquet_errors(IPC_FILE_NAME):
            for table in storage.iter_tables(pa.BufferReader(data)):
                tables.append(table)
                limits.check_shape(row_count := row_count + len(table), table.num_columns)
                limits.check_used_columns(table.num_columns)
        return cls(pa.concat_tables(tables), storage)._attach_bytes(data)

    def _attach_bytes(self, data: bytes) -> "ParquetSource":
        if not self.arrow.num_rows:
            raise InputError("it has a header but no rows.", code=ErrorCode.EMPTY_TABLE)
        self.data = data
        return self

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return self.apply_edits([], [], None, highlight=False)

    def to_table(self, text_columns: Collection[str]) -> Table:
        labels, rows = self.arrow.column_names, np.arange(self.arrow.num_rows)
        self.notes = []
        names, columns = select_data_columns(labels, self.notes)
        forced_text_columns = resolve_column_names(names, text_columns)
        series, mask, locked = {}, {}, {}
        for name, column in zip(names, columns, strict=True):
            cells = _decode_dictionary(self.arrow.column(column))
            is_editable = is_string_type(cells.type) or _is_scalar_value_type(cells.type)
            locked[name] = np.full(len(rows), not is_editable or labels[column] in self.locked_columns)
            if _is_scalar_value_type(cells.type) and name not in forced_text_columns:
                series[name], mask[name] = _to_value_series(cells), np.zeros(len(rows), bool)
                continue
            texts = strip_texts(
                cells
                if is_string_type(cells.type)
                else [CellFormatter().format_value(cell) for cell in cells.to_pylist()]
            )
            self.check_cell_sizes(texts)
            series[name], mask[name] = to_text_series(texts), match_text(texts, MASK_TEXT)
            if labels[column] in self.number_columns and name not in forced_text_columns:
                series[name] = series[name].astype(float)
        return self.table_type(
            frame=pd.DataFrame(series),
            mask=pd.DataFrame(mask),
            locked=pd.DataFrame(locked),
            totals=np.zeros(len(rows), bool),
            notes=self.notes,
            source=self,
            layout=Layout(names, columns, rows, [], []),
            formatters=dict.fromkeys(names, CellFormatter()),
            default_formatter=CellFormatter(),
        )

    def format_row_address(self, row: int) -> str:
        return f"{self.name}{' ' * bool(self.name)}row {self.row_offset + row + 1}"

    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        cells = self.arrow.column(column).take(rows)
        return list(
            map(
                CellFormatter().format_value,
                (_widen_via_text(cells) if cells.type == pa.float32() else cells).to_pylist(),
            )
        )

    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        arrow = self.arrow
        if rows:
            edits, new_columns = rows.merge_into(edits, new_columns, len(arrow))
            arrow = _append_null_rows(arrow, rows.row_count)
        for edit in edits:
            field = arrow.field(edit.column)
            try:
                cells = _apply_edit(arrow.column(edit.column), edit)
            except (pa.ArrowException, ArithmeticError, TypeError) as error:
                raise InputError(
                    f"Column {field.name!r} holds {field.type}, and a new value does not: {error}",
                    code=ErrorCode.INVALID_VALUE,
                    column=field.name,
                ) from error
            arrow = arrow.set_column(edit.column, field.with_type(cells.type), cells)
        for column_index, (field, cells) in enumerate(zip(arrow.schema, arrow.columns, strict=True)):
            arrow = arrow.set_column(column_index, field.with_nullable(field.nullable or cells.null_count > 0), cells)
        arrow = _cast_columns(arrow, self._view_types)
        for new in reversed(new_columns):
            has_text = any(isinstance(value, str) for value in new.values)
            arrow = arrow.add_column(
                new.column, new.name, pa.array(_get_nullable_texts(new) if has_text else new.values)
            )
        buffer, arrow = BytesIO(), arrow.drop_columns(list(self.path_only_columns))
        with self.storage.open_writer(buffer, arrow.schema) as writer:
            writer.write_table(arrow)
        return buffer.getvalue()


def select_data_columns(labels: list[str], notes: list[str]) -> tuple[list[str], list[int]]:
    """Return the unique names and the indices of all columns except stored pandas indexes."""
    columns = [column for column, label in enumerate(labels) if not _PANDAS_INDEX_PATTERN.fullmatch(label)]
    return deduplicate_names([labels[column].strip() for column in columns], notes), columns


def exceeds_numeric_range(max_magnitude: int, has_blanks: bool) -> bool:
    """Return whether integers up to `max_magnitude` overflow int64, or lose digits as float64 if `has_blanks`."""
    return max_magnitude > (2**53 if has_blanks else 2**63 - 1)


def is_integer_decimal(data_type: pa.DataType) -> bool:
    """Return whether the type is a decimal type of scale 0, which databases export their integers as."""
    return pa.types.is_decimal(data_type) and data_type.scale == 0


def is_read_as_float(integers: pa.Array) -> bool:
    return integers.null_count > 0 or pa.types.is_decimal(integers.type)


def get_max_magnitude(cells: pa.Array) -> int:
    return max(abs(int(value or 0)) for value in pc.min_max(cells).as_py().values())


def _append_null_rows(arrow: pa.Table, row_count: int) -> pa.Table:
    """Append `row_count` null rows. A stored integer index continues from its maximum."""
    appended = [
        pa.array(pc.max(cells).as_py() + 1 + np.arange(row_count), field.type)
        if _PANDAS_INDEX_PATTERN.fullmatch(field.name) and pa.types.is_integer(field.type)
        else pa.nulls(row_count, field.type)
        for field, cells in zip(arrow.schema, arrow.columns, strict=True)
    ]
    return pa.concat_tables([arrow, pa.Table.from_arrays(appended, schema=arrow.schema)])


def _cast_columns(arrow: pa.Table, types: dict[int, pa.DataType]) -> pa.Table:
    for column_index, arrow_type in types.items():
        arrow = arrow.set_column(
            column_index, arrow.field(column_index).with_type(arrow_type), arrow[column_index].cast(arrow_type)
        )
    return arrow


def _decode_dictionary(column: pa.ChunkedArray) -> pa.Array:
    return (column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column).combine_chunks()


def is_string_type(arrow_type: pa.DataType) -> bool:
    arrow_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_scalar_value_type(arrow_type: pa.DataType) -> bool:
    """Return whether the type is numeric, boolean, a timestamp, a date or null."""
    type_names = ("integer", "floating", "decimal", "boolean", "timestamp", "date", "null")
    return any(getattr(pa.types, f"is_{type_name}")(arrow_type) for type_name in type_names)


def _to_value_series(cells: pa.Array) -> pd.Series:
    arrow_type = cells.type
    if pa.types.is_date(arrow_type):
        cells = cells.cast(pa.timestamp("us"))
    elif (pa.types.is_integer(arrow_type) or is_integer_decimal(arrow_type)) and exceeds_numeric_range(
        get_max_magnitude(cells), is_read_as_float(cells)
    ):
        return to_text_series(strip_texts(cells.cast(pa.string())))
    elif pa.types.is_integer(arrow_type):
        cells = cells.cast(pa.int64())
    elif pa.types.is_decimal(arrow_type) or arrow_type == pa.float32():
        cells = _widen_via_text(cells)
    elif pa.types.is_floating(arrow_type) or pa.types.is_null(arrow_type):
        cells = cells.cast(pa.float64())
    return cells.to_pandas()


def _widen_via_text(cells: pa.Array) -> pa.Array:
    """Cast to float64 through text, which gives 0.1 rather than 0.10000000149."""
    return cells.cast(pa.string()).cast(pa.float64())


def _get_nullable_texts(edit: ColumnEdit) -> list[Any]:
    return [None if value is None else text for value, text in zip(edit.values, edit.texts, strict=True)]


def _convert_to_decimals(values: list[Any], column: pa.Array) -> pa.Array:
    """Convert by each value's shortest digits. Arrow's cast would expand the float 119.94 to 119.939999999999997726.

    An unrounded float, such as a mean, is rounded to the decimals that `column` uses, which its scale may exceed.
    """
    context, scale = Context(prec=_MAX_DECIMAL_PRECISION), column.type.scale
    decimals = [None if value is None else Decimal(str(value)) for value in values]
    unrounded = {value for value in decimals if value and _is_unrounded(value)}
    used_scale = scale
    if unrounded and column.null_count < len(column):
        used_scale = next((n for n in range(scale) if pc.round(column, n, "towards_zero").equals(column)), scale)
    quanta = {True: Decimal(1).scaleb(-used_scale), False: Decimal(1).scaleb(-scale)}
    rounded = [None if value is None else context.quantize(value, quanta[value in unrounded]) for value in decimals]
    return pa.array(rounded, column.type)


def _is_unrounded(value: Decimal) -> bool:
    """Return whether the value has nearly the full precision of a float, and more decimals than an amount."""
    _, digits, exponent = value.as_tuple()
    return len(digits) > 12 and isinstance(exponent, int) and exponent < -6


def _apply_edit(column: pa.ChunkedArray, edit: ColumnEdit) -> pa.Array:
    cells = _decode_dictionary(column)
    if pa.types.is_decimal(cells.type):
        new = _convert_to_decimals(edit.values, cells)
    else:
        new = pa.array(_get_nullable_texts(edit), pa.string()) if is_string_type(cells.type) else pa.array(edit.values)
    if pa.types.is_null(cells.type):
        cells = cells.cast(new.type)
    if pa.types.is_floating(new.type) and pa.types.is_integer(cells.type):
        new = pc.round(new)
    order = np.arange(len(cells))
    order[edit.rows] = len(cells) + np.arange(len(new))
    cells = pa.concat_arrays([cells, new.cast(cells.type, safe=not pa.types.is_timestamp(new.type))]).take(order)
    if not pa.types.is_dictionary(column.type):
        return cells
    # Keep the dictionary's order, on which an ordered categorical depends.
    levels = pa.concat_arrays([*(chunk.dictionary for chunk in column.chunks), cells.drop_null()]).unique()
    indices = pc.index_in(cells, levels)
    if len(levels) <= 2 ** (column.type.index_type.bit_width - 1):
        indices = indices.cast(column.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, levels, ordered=column.type.ordered)
