"""The serialized chunks of an Arrow output: unify their types, and store and join them on a cluster's workers."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, BinaryIO, NamedTuple
from uuid import uuid4

import pyarrow as pa

from itp.files.cells import CellFormatter
from itp.files.ipc import IpcStorage
from itp.files.output import annotate_disk_errors

if TYPE_CHECKING:
    from itp.files.parquet import ParquetStorage


class PartSchema(NamedTuple):
    declared: pa.Schema
    is_blank: list[bool]  # by column

    @classmethod
    def from_bytes(cls, data: bytes) -> "PartSchema":
        table = read_arrow_part(data)
        return cls(table.schema, [column.null_count == len(column) for column in table.columns])


def read_arrow_part(data: bytes) -> pa.Table:
    import pyarrow.parquet as pq

    if data.startswith(b"PAR1"):
        return pq.ParquetFile(pa.BufferReader(data)).read()
    return pa.concat_tables(IpcStorage.from_bytes(data).iter_tables(pa.BufferReader(data)))


def unify_part_schemas(schemas: Iterable[PartSchema]) -> list[pa.Field]:
    """Return fields that can hold all parts, in which a column may be all null, integer, float or text."""
    declared: list[pa.Field] = []
    unified: list[pa.Field] = []
    for schema in schemas:
        fields = [field.with_type(pa.null()) if is_blank else field for field, is_blank in zip(*schema, strict=True)]
        declared = declared or list(schema.declared)
        unified = [_promote_field(*pair) for pair in zip(unified or fields, fields, strict=True)]
    return [first if field.type == pa.null() else field for first, field in zip(declared, unified, strict=True)]


def iter_cast_parts(parts: Iterable[bytes], fields: list[pa.Field]) -> Iterator[pa.Table]:
    for table in map(read_arrow_part, parts):
        columns = [_cast_column(column, field.type) for column, field in zip(table.columns, fields, strict=True)]
        yield pa.Table.from_arrays(columns, schema=pa.schema(fields))


def write_arrow_parts(
    parts: Iterable[bytes], schema: pa.Schema, file: BinaryIO, storage: "ParquetStorage | IpcStorage"
) -> None:
    with storage.open_writer(file, schema) as writer:
        for table in iter_cast_parts(parts, list(schema)):
            writer.write_table(table)


def _promote_field(left: pa.Field, right: pa.Field) -> pa.Field:
    if left == right:
        return left
    try:
        return pa.unify_schemas([pa.schema([left]), pa.schema([right])], promote_options="permissive")[0]
    except pa.ArrowException:
        return pa.field(left.name, pa.large_string())


def _cast_column(column: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == arrow_type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), arrow_type)
    if arrow_type == pa.large_string():
        return pa.array(
            [None if cell is None else CellFormatter().format_value(cell) for cell in column.to_pylist()], arrow_type
        )
    return column.cast(arrow_type)


class SharedPart(NamedTuple):
    """A part that a worker has written to a directory that it shares with the client."""

    path: Path
    schema: PartSchema


def share_part(data: bytes, directory: Path | None) -> bytes | SharedPart:
    """Write `data` to a new file in `directory`. Return `data` itself if this process does not share that directory."""
    if directory is None or not _is_shared(directory):
        return data
    with annotate_disk_errors(directory.parent):
        (path := directory / uuid4().hex).write_bytes(data)
    return SharedPart(path, PartSchema.from_bytes(data))


class JoinTask(NamedTuple):
    """Joins the shared parts of one output file."""

    paths: list[Path]
    schema: pa.Schema
    storage: "ParquetStorage"

    def join_parts(self) -> Path | None:
        """Return the joined file, or None if this process does not share the directory of the parts.

        Each attempt writes a new file, so that a worker that dies leaves nothing in the output.
        """
        if not _is_shared(directory := self.paths[0].parent):
            return None
        with annotate_disk_errors(directory.parent), (path := directory / uuid4().hex).open("xb") as file:
            write_arrow_parts(map(Path.read_bytes, self.paths), self.schema, file, self.storage)
            file.flush()
            os.fsync(file.fileno())
        return path


def _is_shared(directory: Path) -> bool:
    """Return whether this process can create files in `directory` that belong to the directory's owner."""
    try:
        with TemporaryFile(dir=directory) as file:
            return os.fstat(file.fileno()).st_uid == directory.stat().st_uid
    except OSError:
        return False
