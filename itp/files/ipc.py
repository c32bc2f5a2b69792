"""Read and write Arrow IPC files and streams. Feather is the file variant."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

IPC_FILE_MAGIC = b"ARROW1\0\0"
IPC_SUFFIXES, IPC_STREAM_SUFFIX = (".arrow", ".feather", ".ipc", ".arrows"), ".arrows"
HEAD_BYTES = 2**20  # from which the storage is detected
_FRAME_MAGICS = {"zstd": b"\x28\xb5\x2f\xfd", "lz4": b"\x04\x22\x4d\x18"}


@dataclass(frozen=True)
class IpcStorage:
    """The variant and the compression of Arrow IPC data."""

    is_stream: bool = False
    compression: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes) -> "IpcStorage":
        first_bytes = data[:HEAD_BYTES]
        # Arrow's readers do not report the codec, but each compressed buffer starts with its magic number.
        compression = next((codec for codec, magic in _FRAME_MAGICS.items() if magic in first_bytes), None)
        return cls(not first_bytes.startswith(IPC_FILE_MAGIC), compression)

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (IPC_STREAM_SUFFIX, ".arrow", ".ipc") if self.is_stream else IPC_SUFFIXES[:-1]

    def iter_tables(self, file: Path | IO[bytes] | pa.NativeFile) -> Iterator[pa.Table]:
        """Yield an empty table with the schema, and then each record batch."""
        with ExitStack() as stack:
            source = stack.enter_context(pa.OSFile(str(file))) if isinstance(file, Path) else file
            source.seek(0)
            reader = pa.ipc.open_stream(source) if self.is_stream else pa.ipc.open_file(source)
            batches = reader if self.is_stream else map(reader.get_batch, range(reader.num_record_batches))
            offset = source.tell()
            yield pa.Table.from_batches([], reader.schema)
            source.seek(offset)
            for batch in batches:
                batch.validate(full=True)  # the reader trusts offsets, and a damaged one would crash the process
                offset = source.tell()
                yield pa.Table.from_batches([batch])
                source.seek(offset)  # another iterator may have moved a shared file

    @contextmanager
    def open_writer(self, file: IO[bytes], schema: pa.Schema) -> Iterator["_IpcWriter"]:
        create_writer = pa.ipc.new_stream if self.is_stream else pa.ipc.new_file
        options = pa.ipc.IpcWriteOptions(compression=self.compression, emit_dictionary_deltas=True)
        with create_writer(file, schema, options=options) as writer:
            yield _IpcWriter(writer)


class _IpcWriter:
    """Writes tables whose dictionaries differ. The file variant can extend a dictionary, but not replace it."""

    def __init__(self, writer: Any) -> None:
        self._writer, self._dictionaries = writer, dict[int, pa.Array]()

    def write_table(self, table: pa.Table) -> None:
        for index, field in enumerate(table.schema):
            if pa.types.is_dictionary(field.type) and len(table):
                cells = table[index].combine_chunks()
                earlier = self._dictionaries.get(index, cells.dictionary[:0])
                levels = self._dictionaries[index] = pa.concat_arrays([earlier, cells.dictionary]).unique()
                indices = pc.index_in(cells.dictionary, levels).take(cells.indices).cast(field.type.index_type)
                table = table.set_column(
                    index, field, pa.DictionaryArray.from_arrays(indices, levels, ordered=field.type.ordered)
                )
        self._writer.write_table(table, max_chunksize=2**16)
