"""Write a table chunk by chunk. Chunks are spooled to an unnamed temporary file, and joined atomically."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile, TemporaryDirectory, gettempdir
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Self

import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files.chunked.base import ChunkedReader, FilePath, InMemoryReader, TableReader
from itp.files.chunked.parts import (
    JoinTask,
    PartSchema,
    SharedPart,
    iter_cast_parts,
    read_arrow_part,
    unify_part_schemas,
    write_arrow_parts,
)
from itp.files.chunked.text import ChunkedTextReader
from itp.files.database import get_snapshot, is_table_name
from itp.files.export import PARQUET_SUFFIXES, WORKBOOK_CHUNK_SUFFIX, check_format, check_sheet_size, serialize_frame
from itp.files.ipc import IPC_STREAM_SUFFIX, IPC_SUFFIXES, IpcStorage
from itp.files.output import (
    annotate_disk_errors,
    atomic_directory,
    atomic_write,
    check_replaceable,
    check_writable,
    is_same_file,
    make_changed_error,
    open_output,
)
from itp.files.remote import get_url_info
from itp.files.table import get_source
from itp.locations import format_location, get_suffix, to_path

if TYPE_CHECKING:
    from itp.files.chunked.parquet import ChunkedParquetReader, ParquetFragment
    from itp.files.database.snapshot import Snapshot

TaskMapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # like `map`
_SPOOL_MEMORY_BYTES = 2**20
_METADATA_FILE_PATTERN = re.compile(r"_SUCCESS|_(common_)?metadata|\.DS_Store|\..+\.crc")


class SpoolPart(NamedTuple):
    sort_key: int  # ties keep their insertion order
    file_name: str
    size: int
    offset: int
    shared: SharedPart | None = None  # if the part is not in the spool's file


class Spool:
    """Temporary storage for the parts of one output. Each part is text, or a small Parquet or Arrow IPC file."""

    shared_directory: Path | None = None  # where a cluster's workers can put parts with `share_part`

    part_suffix: str | None  # the format in which `add_part` takes its data

    def __init__(self, path: FilePath) -> None:
        self.path, self.parts = path, list[SpoolPart]()
        # Spool next to the output, where there must be space. The default temporary directory may be in memory.
        target = to_path(path)
        is_on_disk = target and (not target.exists() or target.is_file() or target.is_dir())
        directory = str(target.resolve().parent) if target and is_on_disk else None
        self._file = SpooledTemporaryFile(_SPOOL_MEMORY_BYTES, dir=directory)  # noqa: SIM115
        self._stack = ExitStack()
        self._stack.callback(self._close_file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def commit_output(self) -> None:
        raise NotImplementedError

    def _close_file(self) -> None:
        with annotate_disk_errors(self.path):
            self._file.close()

    def add_part(self, data: bytes | SharedPart, file_name: str = "", sort_key: int = 0) -> None:
        if isinstance(data, SharedPart):
            self.parts.append(SpoolPart(sort_key, file_name, 0, 0, data))
            return
        with annotate_disk_errors(self.path):
            self.parts.append(SpoolPart(sort_key, file_name, len(data), self._file.tell()))
            self._file.write(data)
            self._file.flush()

    def read_part(self, part: SpoolPart) -> bytes:
        if part.shared:
            return part.shared.path.read_bytes()
        self._file.seek(part.offset)
        return self._file.read(part.size)

    def join_parts(self, suffix: str, file: BinaryIO) -> None:
        """Write the parts to `file` in the format of `suffix`. They must be in `get_part_suffix(suffix)`."""
        self.parts.sort(key=lambda part: part.sort_key)
        parts = map(self.read_part, self.parts)
        if suffix in PARQUET_SUFFIXES:
            from itp.files.parquet import ParquetStorage

            write_arrow_parts(parts, pa.schema(self.unify_fields()), file, ParquetStorage())
        elif suffix in IPC_SUFFIXES:
            write_arrow_parts(parts, pa.schema(self.unify_fields()), file, IpcStorage(suffix == IPC_STREAM_SUFFIX))
        elif suffix == ".xlsx":
            tables = iter_cast_parts(parts, self.unify_fields())
            file.write(serialize_frame(pa.concat_tables(tables).to_pandas(), suffix))
        else:
            file.writelines(parts)

    def unify_fields(self, parts: list[SpoolPart] | None = None) -> list[pa.Field]:
        """Return fields that can hold `parts`, by default all parts."""
        return unify_part_schemas(
            part.shared.schema if part.shared else PartSchema.from_bytes(self.read_part(part))
            for part in (self.parts if parts is None else parts)
        )


class TableWriter(Spool):
    """Writes a new table. Each part is the output of `serialize_frame` for `part_suffix`."""

    part_suffix: str

    def __init__(self, path: FilePath) -> None:
        check_format(path)
        if os.fspath(path) != "-":
            check_writable(path)
        super().__init__(path)
        self._output_suffix = get_suffix(path) or ".csv"
        self.part_suffix, self._row_count = get_part_suffix(self._output_suffix), 0

    def add_part(self, data: bytes | SharedPart, file_name: str = "", sort_key: int = 0) -> None:
        super().add_part(data, file_name, sort_key)
        if self._output_suffix == ".xlsx":  # fail now rather than at the end of a long job
            table = read_arrow_part(self.read_part(self.parts[-1]))
            self._row_count += len(table)
            check_sheet_size(self._row_count, table.num_columns)

    def commit_output(self) -> None:
        with open_output(self.path, ".csv") as file:
            self.join_parts(self._output_suffix, file)


def get_part_suffix(suffix: str) -> str:
    """Return the format of the spooled parts: Parquet for xlsx, which cannot be concatenated."""
    return WORKBOOK_CHUNK_SUFFIX if suffix == ".xlsx" else suffix


def open_copy_writer(
    file: TableReader, path: FilePath, highlight: bool, cluster: TaskMapper | None
) -> "TableCopyWriter | DatabaseCopyWriter":
    """Return the writer of an edited copy of `file`. `path` is a file or, for a database, may name a table."""
    if is_table_name(path) and (snapshot := get_snapshot(file)):
        return DatabaseCopyWriter(snapshot, str(path))
    return TableCopyWriter(file, path, highlight, cluster)


class DatabaseCopyWriter(Spool):
    """Writes the edited chunks of a snapshot to the table `name`. Its transaction is committed on leaving the block.

    Nested writers of one snapshot share that transaction, so that all their tables are written or none is.
    """

    part_suffix = None

    def __init__(self, snapshot: "Snapshot", name: str) -> None:
        from itp.files.database.writer import open_writer

        self._writer = open_writer(snapshot, name)
        super().__init__(Path(gettempdir(), "itp-edits"))

    def commit_output(self) -> None:
        fields = self.unify_fields()
        connection = self._stack.enter_context(self._writer.database.begin_write())
        self._writer.write_rows(
            connection, pa.schema(fields), lambda: iter_cast_parts(map(self.read_part, self.parts), fields)
        )


class TableCopyWriter(Spool):
    """Writes an edited copy of `file`. Each part is the output of `Table.serialize_edits` for `part_suffix`.

    With `cluster`, the workers write the files of a directory if they share its storage.
    """

    def __init__(
        self, file: TableReader, path: FilePath, highlight: bool = False, cluster: TaskMapper | None = None
    ) -> None:
        self.path, self._source, self._suffix = path, file, file.get_target_suffix(path)
        self._is_directory = self._suffix is None and file.is_directory
        if self._is_directory:
            self._check_directory()
        elif os.fspath(path) != "-":
            check_writable(path)
        if highlight and not isinstance(file, InMemoryReader):
            raise InputError(
                "highlight is not supported for a file that is processed in chunks. List the changes instead.",
                code=ErrorCode.INVALID_OPTION,
                option="highlight",
            )
        self.part_suffix = self._suffix and (
            self._suffix if isinstance(file, InMemoryReader) else get_part_suffix(self._suffix)
        )
        super().__init__(path)
        self._map_tasks: TaskMapper = cluster or map
        if cluster and self._is_directory and (target := to_path(path)):
            target = target.resolve()
            directory = TemporaryDirectory(".tmp", f".{target.name[:50]}.", target.parent, ignore_cleanup_errors=True)
            self.shared_directory = Path(self._stack.enter_context(directory))

    def commit_output(self) -> None:
        file = self._source
        if isinstance(file, InMemoryReader):
            file.loaded_table.save_bytes(self.read_part(self.parts[0]), self.path)
            return
        assert isinstance(file, ChunkedReader)
        # Writing is slow, so check again afterwards, just before anything is replaced.
        if self._is_directory:
            with atomic_directory(self.path) as directory:
                self._write_directory(directory)
                self._check_directory()
                file.check_unchanged()
            return
        with open_output(self.path, get_source(file.head).suffixes[0] or ".csv", file.origin) as output:
            if self._suffix or isinstance(file, ChunkedTextReader):
                self.join_parts(self._suffix or ".csv", output)
            else:
                self._write_fragment(self._get_fragments()[0], self.parts, self.unify_fields(), output)
            file.check_unchanged()
            replaces_url = file.url_info and is_same_file(self.path, str(file.origin.location))
            if replaces_url and get_url_info(self.path) != file.url_info:
                raise make_changed_error(self.path)

    def _write_directory(self, directory: Path) -> None:
        fragments, fields = self._get_fragments(), self.unify_fields()
        parts: dict[str, list[SpoolPart]] = {fragment.name: [] for fragment in fragments}
        for part in self.parts:
            parts[part.file_name].append(part)
        tasks = {}
        for fragment in fragments:
            paths = [part.shared.path for part in parts[fragment.name] if part.shared]
            if paths and len(paths) == len(parts[fragment.name]):
                schema = self._get_fragment_schema(fragment, parts[fragment.name], fields)
                tasks[fragment.name] = JoinTask(paths, schema, fragment.storage)
        joined_paths = dict(zip(tasks, self._map_tasks(JoinTask.join_parts, tasks.values()), strict=True))
        for fragment in fragments:
            (directory / fragment.name).parent.mkdir(parents=True, exist_ok=True)
            if joined_path := joined_paths.get(fragment.name):
                joined_path.rename(directory / fragment.name)
                continue
            with atomic_write(directory / fragment.name) as file:
                self._write_fragment(fragment, parts[fragment.name], fields, file)
        if self._get_parquet_source().has_success_marker:
            (directory / "_SUCCESS").touch()

    def _write_fragment(
        self, fragment: "ParquetFragment", parts: list[SpoolPart], fields: list[pa.Field], file: BinaryIO
    ) -> None:
        schema = self._get_fragment_schema(fragment, parts, fields)
        write_arrow_parts(map(self.read_part, parts), schema, file, fragment.storage)

    def _get_fragment_schema(
        self, fragment: "ParquetFragment", parts: list[SpoolPart], fields: list[pa.Field]
    ) -> pa.Schema:
        if mixed_columns := self._get_parquet_source().mixed_columns:
            # Where the files store a column in different layouts, each file keeps its own.
            fragment_fields = {field.name: field for field in (self.unify_fields(parts) if parts else fragment.schema)}
            fields = [fragment_fields[field.name] if field.name in mixed_columns else field for field in fields]
        return pa.schema(fields, fragment.schema.metadata)

    def _get_fragments(self) -> list["ParquetFragment"]:
        return self._get_parquet_source().fragments

    def _get_parquet_source(self) -> "ChunkedParquetReader":
        from itp.files.chunked.parquet import ChunkedParquetReader

        assert isinstance(self._source, ChunkedParquetReader)
        return self._source

    def _check_directory(self) -> None:
        """Check that the output directory, which is replaced whole, has no file that would be lost."""
        from itp.files.chunked.parquet import list_files

        if not (directory := to_path(self.path)):
            if get_url_info(self.path):
                message = f"Cannot replace {format_location(self.path)} atomically. Name a new directory."
                raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT)
            return
        check_replaceable(directory)
        names = {fragment.name for fragment in self._get_fragments()}
        for name in list_files(directory) if directory.exists() else ():
            if name not in names and not _METADATA_FILE_PATTERN.fullmatch(PurePath(name).name):
                raise InputError(
                    f"Cannot replace the directory {directory}, as {name} in it would be lost. Name another.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                )
            check_writable(directory / name)
