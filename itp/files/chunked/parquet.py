"""Read a Parquet or Arrow IPC file, or a directory of Parquet files with optional Hive partitions, in chunks."""

import copy
import os
import re
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.chunked.base import ChunkedReader, FilePath, Partition, RawChunk
from itp.files.export import KNOWN_SUFFIXES, PARQUET_SUFFIXES, check_format
from itp.files.inputs import PARQUET_MAGIC
from itp.files.ipc import HEAD_BYTES, IpcStorage
from itp.files.parquet import (
    IPC_FILE_NAME,
    ParquetSource,
    ParquetStorage,
    exceeds_numeric_range,
    get_max_magnitude,
    is_integer_decimal,
    is_read_as_float,
    is_string_type,
    select_data_columns,
    translate_parquet_errors,
)
from itp.files.parsing import resolve_column_names
from itp.files.table import Table
from itp.locations import Origin, get_suffix, to_path

_MAX_PARTITIONS_PER_FILE = 32  # each one also decodes the rows before its own
_MAX_CHUNKS_PER_PARTITION = 16  # whose results are held in memory together
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# These formats have a transaction log that determines which files are current.
_TABLE_FORMAT_MARKERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


@dataclass
class ParquetFragment:
    """The metadata of one Parquet file of the table."""

    file: Path | IO[bytes]
    name: str
    schema: pa.Schema
    row_count: int
    uncompressed_bytes: int
    storage: ParquetStorage
    partitions: dict[str, pa.Scalar] = field(default_factory=dict)
    small_integer_columns: Collection[str] = ()  # whose statistics show that every value is exact as a float

    @classmethod
    def from_file(
        cls, file: Path | IO[bytes], name: str = "", storage: ParquetStorage | None = None
    ) -> "ParquetFragment":
        with (
            translate_parquet_errors(name),
            (storage := storage or ParquetStorage.from_file(file)).open_reader(file) as parquet,
        ):
            metadata = parquet.metadata
            size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            return cls(
                file,
                name,
                parquet.schema_arrow,
                metadata.num_rows,
                size,
                storage,
                {},
                _find_small_integer_columns(metadata),
            )

    def with_timestamp_unit(self, unit: str) -> "ParquetFragment":
        return ParquetFragment.from_file(self.file, self.name, replace(self.storage, int96_unit=unit))

    @property
    def chunk_storage(self) -> ParquetStorage | IpcStorage:
        """The storage of a serialized chunk. It has no INT96, so that it is read back in the same unit."""
        return ParquetStorage(self.storage.compression)

    @cached_property
    def rows_per_chunk(self) -> int:
        rows_by_size = 4 * limits.CHUNK_BYTES * self.row_count // max(self.uncompressed_bytes, 1)
        return limits.get_chunk_scale(len(self.schema)) * max(
            1, min(limits.CHUNK_CELLS // len(self.schema), rows_by_size)
        )

    def iter_batches(self) -> Iterator[pa.Table]:
        with translate_parquet_errors(self.name), self.storage.open_reader(self.file) as parquet:
            for batch in parquet.iter_batches(self.rows_per_chunk):
                if len(batch):
                    yield pa.Table.from_batches([batch])


def _find_small_integer_columns(metadata: Any) -> set[str]:
    def is_small(statistics: Any) -> bool:
        is_integer = statistics is not None and statistics.has_min_max and isinstance(statistics.min, int)
        return is_integer and not exceeds_numeric_range(max(-statistics.min, statistics.max), has_blanks=True)

    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return {
        leaf.path
        for index, leaf in enumerate(metadata.schema)
        if leaf.physical_type == "INT64"
        and leaf.logical_type.type in ("NONE", "INT")
        and all(is_small(group.column(index).statistics) for group in groups)
    }


@dataclass
class IpcFragment(ParquetFragment):
    """The metadata of an Arrow IPC file, which is the table's only one."""

    storage: IpcStorage  # type: ignore[assignment]

    @classmethod
    def from_file(cls, file: Path | IO[bytes], name: str = "", storage: Any = None) -> "IpcFragment":
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as content:
            content.seek(0)
            storage = IpcStorage.from_bytes(content.read(HEAD_BYTES))
        with translate_parquet_errors(IPC_FILE_NAME):
            tables = storage.iter_tables(file)
            fragment = cls(file, name, next(tables).schema, 0, 0, storage)
            for table in tables:
                fragment.row_count += len(table)
                fragment.uncompressed_bytes += table.nbytes
        return fragment

    @property
    def chunk_storage(self) -> IpcStorage:
        return self.storage

    def iter_batches(self) -> Iterator[pa.Table]:
        """Split and join the file's record batches, which may have any size."""
        tables, row_count, size = [], 0, self.rows_per_chunk
        with translate_parquet_errors(IPC_FILE_NAME):
            for table in self.storage.iter_tables(self.file):
                tables.append(table)
                row_count += len(table)
                while row_count >= size:
                    joined = pa.concat_tables(tables)
                    yield self._copy_rows(joined[:size])
                    tables, row_count = [joined[size:]], row_count - size
        if row_count:
            yield self._copy_rows(pa.concat_tables(tables))

    def _copy_rows(self, rows: pa.Table) -> pa.Table:
        """Copy a slice, which would otherwise be pickled with its whole record batch."""
        return pa.Table.from_arrays([pa.concat_arrays(column.chunks) for column in rows.columns], schema=self.schema)


class ParquetChunk(RawChunk):
    def __init__(
        self,
        source: ParquetSource,
        row_offset: int,
        forced_text_columns: Collection[str],
        mixed_columns: Collection[str] = (),
    ) -> None:
        self._source, self._text_columns, self._mixed_columns = source, forced_text_columns, mixed_columns
        self.row_offset, self.row_count, self.file_name = row_offset, len(source.arrow), source.name
        self.totals = np.zeros(self.row_count, bool)

    def to_arrow(self) -> pa.Table:
        cells = self._source.arrow
        for index, name in enumerate(cells.column_names):
            if name in self._mixed_columns:  # so that chunks of different files can be concatenated
                cells = cells.set_column(index, name, cells[index].cast(normalize_type(cells[index].type)))
        return cells

    def to_table(self) -> Table:
        return self._set_row_offset(self._source.to_table(self._text_columns))


class ChunkedParquetReader(ChunkedReader):
    has_success_marker = False

    def __init__(self, origin: Origin, fragments: list[ParquetFragment], text_columns: Collection[str]) -> None:
        super().__init__(origin, [fragment.file for fragment in fragments if isinstance(fragment.file, Path)])
        self.fragments, self.row_count = fragments, sum(fragment.row_count for fragment in fragments)
        self.uncompressed_bytes = sum(fragment.uncompressed_bytes for fragment in fragments)
        if not self.row_count:
            raise InputError("it has a header but no rows.", code=ErrorCode.EMPTY_TABLE)
        # A column that is entirely null in one file may have the null type there.
        types_by_column = zip(*(fragment.schema.types for fragment in fragments), strict=True)
        self._types = [
            next((arrow_type for arrow_type in arrow_types if arrow_type != pa.null()), pa.null())
            for arrow_types in types_by_column
        ]
        # The columns whose Arrow layout differs between the files, such as string and large_string.
        self.mixed_columns = {
            fragment_field.name
            for fragment in fragments
            for fragment_field, first_type in zip(fragment.schema, self._types, strict=True)
            if fragment_field.type not in (first_type, pa.null())
        }
        limits.check_shape(1, len(self._types))
        limits.check_used_columns(len(self._types))
        self._path_only_columns = tuple(
            name for name in fragments[0].partitions if name not in fragments[0].schema.names
        )
        types = self._types + [fragments[0].partitions[name].type for name in self._path_only_columns]
        names, columns = select_data_columns([*fragments[0].schema.names, *self._path_only_columns], [])
        self._column_indices = dict(zip(names, columns, strict=True))
        self._text_columns = resolve_column_names(names, text_columns) | self._find_oversized_integer_columns()
        self.non_numeric_columns = {
            name
            for name, column_index in self._column_indices.items()
            if is_string_type(types[column_index]) or types[column_index] == pa.bool_()
        }

    def _find_oversized_integer_columns(self) -> set[str]:
        """Return the 64-bit integer columns that must be read as text to keep all their digits."""
        int64_columns = {
            n: c
            for n, c in self._column_indices.items()
            if any(map(_is_wide_integer, self._types[c:][:1]))
            and not all(fragment.schema.names[c] in fragment.small_integer_columns for fragment in self.fragments)
        }
        max_magnitudes, columns_with_nulls = dict.fromkeys(int64_columns, 0), set()
        for cells in (chunk.to_arrow() for chunk in self._iter_chunks(())) if int64_columns else ():
            for name, column in int64_columns.items():
                max_magnitudes[name] = max(max_magnitudes[name], get_max_magnitude(cells[column]))
                columns_with_nulls |= {name} if is_read_as_float(cells[column]) else set()
        return {
            name for name in int64_columns if exceeds_numeric_range(max_magnitudes[name], name in columns_with_nulls)
        }

    def iter_chunks(self) -> Iterator[RawChunk]:
        return self._iter_chunks(self._text_columns)

    def _iter_chunks(self, forced_text_columns: Collection[str]) -> Iterator[RawChunk]:
        table_offset = 0
        for fragment in self.fragments:
            file_offset = 0
            for cells in fragment.iter_batches():
                if isinstance(fragment.file, Path):
                    self.check_unchanged(fragment.file)
                for column_index, (arrow_field, arrow_type) in enumerate(
                    zip(fragment.schema, self._types, strict=True)
                ):
                    if arrow_field.type != arrow_type and arrow_field.type == pa.null():
                        cells = cells.set_column(
                            column_index, arrow_field.with_type(arrow_type), pa.nulls(len(cells), arrow_type)
                        )
                for name in self._path_only_columns:
                    cells = cells.append_column(name, pa.repeat(fragment.partitions[name], len(cells)))
                source = ParquetSource(
                    cells,
                    fragment.chunk_storage,
                    file_offset,
                    fragment.name,
                    tuple(fragment.partitions),
                    self._path_only_columns,
                )
                yield ParquetChunk(source, table_offset, forced_text_columns, self.mixed_columns)
                table_offset, file_offset = table_offset + len(cells), file_offset + len(cells)

    def split_partitions(self, row_count: int) -> list[Partition]:
        partitions, file_offset = [], 0
        for fragment in self.fragments:
            chunk_count = -(-fragment.row_count // fragment.rows_per_chunk)
            min_chunk_count = -(-chunk_count // _MAX_PARTITIONS_PER_FILE)
            reader = self._select_fragments([fragment])
            if reader is None or min_chunk_count > _MAX_CHUNKS_PER_PARTITION:
                return []
            size = fragment.rows_per_chunk * min(
                max(row_count // fragment.rows_per_chunk, min_chunk_count, 1), _MAX_CHUNKS_PER_PARTITION
            )
            starts = range(0, fragment.row_count, size)
            partitions += [Partition(reader, file_offset, range(start, start + size)) for start in starts]
            file_offset += fragment.row_count
        return partitions

    def copy_for_worker(self) -> "ChunkedParquetReader | None":
        return self._select_fragments(self.fragments)

    def _select_fragments(self, fragments: list[ParquetFragment]) -> "ChunkedParquetReader | None":
        """Return a `copy_for_worker` that reads only `fragments`, or None unless they are files on disk."""
        reader = copy.copy(self)
        reader.fragments, reader._signatures, reader.read_all, reader.scan_runner = [], {}, None, None
        for fragment in map(copy.copy, fragments):
            if not isinstance(path := fragment.file, Path):
                return None
            fragment.file, reader._signatures[path.absolute()] = path.absolute(), self._signatures[path]
            reader.fragments.append(fragment)
        vars(reader).pop("head", None)
        return reader

    def get_named_columns(self, cells: pa.Table) -> dict[str, pa.ChunkedArray]:
        return {name: cells[column] for name, column in self._column_indices.items()}

    def parse_cells(self, cells: pa.Table) -> Table:
        return ParquetChunk(ParquetSource(cells, ParquetStorage()), 0, self._text_columns).to_table()


def normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Return one Arrow type for all layouts of the same values: dictionary-encoded, view, and 32- or 64-bit offsets."""
    if pa.types.is_dictionary(data_type):
        return normalize_type(data_type.value_type)
    if is_string_type(data_type):
        return pa.large_string()
    if data_type in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.large_list(normalize_type(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct([(child.name, normalize_type(child.type)) for child in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(normalize_type(data_type.key_type), normalize_type(data_type.item_type))
    return data_type


def _is_wide_integer(data_type: pa.DataType) -> bool:
    return data_type in (pa.int64(), pa.uint64()) or is_integer_decimal(data_type)


class ParquetDirectoryReader(ChunkedParquetReader):
    is_directory = True

    def __init__(self, path: Path, origin: Origin, text_columns: Collection[str]) -> None:
        for pattern, table_format in _TABLE_FORMAT_MARKERS.items():
            if any(path.glob(pattern)):
                raise InputError(
                    f"it is a {table_format} table, whose directory may hold deleted rows. Export it as Parquet.",
                    code=ErrorCode.UNREADABLE_FILE,
                )
        names = sorted(
            (name for name in list_files(path) if not is_hidden_path(name) and _is_parquet(path / name)),
            key=_make_natural_sort_key,
        )
        if not names:
            raise InputError(
                "it is a directory without Parquet files. Pass a file in it.", code=ErrorCode.UNREADABLE_FILE
            )
        _check_no_duplicate_files(path, names)
        fragments = [ParquetFragment.from_file(path / name, name) for name in names]
        if any(fragment.storage.int96_unit == "us" for fragment in fragments):
            fragments = [fragment.with_timestamp_unit("us") for fragment in fragments]
        _check_schemas(fragments)
        _add_partitions(fragments)
        super().__init__(origin, fragments, text_columns)
        self.has_success_marker = (path / "_SUCCESS").exists()

    def get_target_suffix(self, path: FilePath) -> str | None:
        """Return None if `path` is to be a directory, even one named data.parquet, else its extension."""
        suffix = ".csv" if os.fspath(path) == "-" else get_suffix(path)
        if suffix in PARQUET_SUFFIXES or suffix not in KNOWN_SUFFIXES or ((local := to_path(path)) and local.is_dir()):
            return None
        check_format(path)
        return suffix


def list_files(directory: Path) -> Iterator[str]:
    """Yield the relative path of every file under `directory`, following symbolic links."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}.", code=ErrorCode.UNREADABLE_FILE)

    for parent, subdirectories, names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        for name in subdirectories:
            if Path(parent).resolve().is_relative_to(Path(parent, name).resolve()):
                raise InputError(
                    f"{Path(parent, name)} is a link to a folder that it lies in. Remove the link.",
                    code=ErrorCode.UNREADABLE_FILE,
                )
        yield from (Path(parent, name).relative_to(directory).as_posix() for name in names)


def is_hidden_path(name: str) -> bool:
    """Return whether Hadoop conventions hide the path, as for markers and checksums. `_day=1` is a partition."""
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in PurePath(name).parts)


def _is_parquet(file: Path) -> bool:
    if file.suffix.lower() in PARQUET_SUFFIXES:
        return True
    if file.is_fifo() or file.is_socket():
        return False
    with translate_parquet_errors(str(file)), file.open("rb") as content:  # Hive and Athena omit the extension
        return content.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def _check_no_duplicate_files(directory: Path, names: list[str]) -> None:
    """Reject a symbolic link, such as `latest`, through which a file would be read twice."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(os.path.realpath(directory / name), name)) != name:
            raise InputError(
                f"{first} and {name} are one file, whose rows would count twice. Remove the link.",
                code=ErrorCode.UNREADABLE_FILE,
            )


def _make_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key by which part.2 precedes part.10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _check_schemas(fragments: list[ParquetFragment]) -> None:
    first, remedy = fragments[0], "Give the files one schema, or read them separately."
    first_typed_fragment: dict[int, ParquetFragment] = {}
    for fragment in fragments:
        if fragment.schema.names != first.schema.names:
            differing_names = sorted(set(fragment.schema.names) ^ set(first.schema.names))
            cause = (
                f"only one has the column {differing_names[0]!r}"
                if differing_names
                else "their columns are in another order"
            )
            raise InputError(
                f"{first.name} and {fragment.name} differ: {cause}. {remedy}", code=ErrorCode.UNREADABLE_FILE
            )
        for column_index, column in enumerate(fragment.schema):
            if column.type == pa.null():
                continue
            other = first_typed_fragment.setdefault(column_index, fragment)
            if normalize_type(column.type) != normalize_type(other.schema[column_index].type):
                raise InputError(
                    f"the column {column.name!r} holds {other.schema[column_index].type} in {other.name}, "
                    f"but {column.type} in {fragment.name}. {remedy}",
                    code=ErrorCode.UNREADABLE_FILE,
                    column=column.name,
                )


def _add_partitions(fragments: list[ParquetFragment]) -> None:
    """Add partition columns from directories such as year=2024, as integers if all values are."""
    subdirectories = ((part.partition("=") for part in PurePath(fragment.name).parts[:-1]) for fragment in fragments)
    partitions_by_file = [
        {unquote(name): unquote(value) for name, separator, value in file_partitions if separator}
        for file_partitions in subdirectories
    ]
    for fragment, file_partitions in zip(fragments, partitions_by_file, strict=True):
        if list(file_partitions) != list(partitions_by_file[0]):
            raise InputError(
                f"{fragments[0].name} and {fragment.name} are partitioned by different columns.",
                code=ErrorCode.UNREADABLE_FILE,
            )
    for name in partitions_by_file[0]:
        values = pa.array(
            [
                None if file_partitions[name] == _NULL_PARTITION else file_partitions[name]
                for file_partitions in partitions_by_file
            ],
            pa.string(),
        )
        if all(re.fullmatch(r"-?\d{1,15}", value) for value in values.drop_null().to_pylist()):
            padded = any(re.match(r"0\d\d", value) for value in values.drop_null().to_pylist())
            values = values if padded else values.cast(pa.int64())  # month=03 is a number, and zip=00501 is not
        for fragment, value in zip(fragments, values, strict=True):
            fragment.partitions[name] = value
