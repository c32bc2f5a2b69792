"""The append-only journal from which the work on a file is restored after the server has stopped.

Each journal is a directory that only its owner can read. It holds a copy of the file, one JSON line per record, the
half-typed rows and any fitted models. A file lock marks it as belonging to a running server.
"""

import datetime as dt
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from itp.errors import ErrorCode, InputError, needs_extra

with needs_extra("app"):
    from filelock import FileLock, Timeout

Record = dict[str, Any]
JOURNAL_VERSION = 1
DIRECTORY_PREFIX, RECORDS_NAME, DRAFTS_NAME, LOCK_NAME = "journal-", "records.jsonl", "drafts.json", "lock"
# Records that describe what is open. They are no work, so they do not create a journal.
DEFERRED_TYPES = ("open", "switch", "add_columns", "download")


class Journal:
    """The journal of one file. Its directory is created under `root` by the first record that holds work.

    `header` identifies the file, and `source_path` is its content.
    """

    def __init__(self, root: Path, header: Record, source_path: Path | None) -> None:
        self.root, self.header, self.source_path = root, header, source_path
        self.directory: Path | None = None
        self._deferred_lines = [_encode_line(header | {"version": JOURNAL_VERSION})]
        self._size = 0  # in bytes, of the complete records
        self._file_lock: FileLock | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Open an existing journal. Raises `InputError` if another server has it."""
        file_lock = _lock_directory(directory)
        if file_lock is None or (header := _read_header(directory)) is None:
            raise InputError("Another itp app has restored or discarded that work.", code=ErrorCode.FILE_NOT_FOUND)
        journal = cls(directory.parent, header, next(directory.glob("source*"), None))
        journal.directory, journal._file_lock, journal._deferred_lines = directory, file_lock, []
        return journal

    def read_records(self) -> list[Record]:
        """Return the records after the header. An incomplete last line was never acknowledged, and is dropped."""
        assert self.directory is not None
        *lines, _ = (self.directory / RECORDS_NAME).read_bytes().split(b"\n")
        records = []
        for line in lines:
            try:
                records.append(json.loads(line, object_hook=_decode_value))
            except ValueError:
                if len(records) < len(lines) - 1:
                    raise InputError(f"Line {len(records) + 1} of {RECORDS_NAME} is damaged.") from None
        self._size = sum(len(line) + 1 for line in lines[: len(records)])
        return records[1:]

    def append_record(self, record: Record) -> None:
        """Write `record` through to the disk, or raise `InputError` and leave the journal as it was."""
        with self._lock:
            if self.directory is None and record["type"] in DEFERRED_TYPES:
                self._deferred_lines.append(_encode_line(record))
                return
            with self.use_directory() as directory:
                self._write_lines(directory, [_encode_line(record)])

    def write_drafts(self, drafts: list[Record]) -> None:
        """Replace the half-typed rows. This runs on each keystroke, so it does not wait for the disk."""
        if drafts or self.directory:
            with self.use_directory() as directory, (directory / DRAFTS_NAME).open("r+b") as file:
                # One write, padded to the old length: after a rename or a truncation, ext4 waits for the disk.
                file.write(_encode_line(drafts).ljust(os.fstat(file.fileno()).st_size))

    def read_drafts(self) -> list[Record]:
        assert self.directory is not None
        with suppress(FileNotFoundError, ValueError):  # it starts empty, and a power failure may leave it incomplete
            return json.loads((self.directory / DRAFTS_NAME).read_bytes())
        return []

    @contextmanager
    def use_directory(self) -> Iterator[Path]:
        """Yield the directory, creating it if necessary, and convert an `OSError` to an `InputError`."""
        with self._lock:
            if self._is_closed:
                raise InputError("That file is no longer open.", code=ErrorCode.INVALID_INPUT)
            try:
                yield self.directory or self._create_directory()
            except OSError as error:
                message = f"That change was not made, because the journal in {self.root} cannot be written: "
                raise InputError(f"{message}{error.strerror}.", code=ErrorCode.UNWRITABLE_OUTPUT) from error

    def close(self, *, remove: bool) -> None:
        with self._lock:
            self._is_closed = True
            if self.directory and remove:
                (self.directory / RECORDS_NAME).unlink(missing_ok=True)  # first, so that no other server restores it
            if self._file_lock:
                self._file_lock.release()
            if self.directory and remove:
                shutil.rmtree(self.directory, ignore_errors=True)

    def _create_directory(self) -> Path:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX, dir=self.root))  # with mode 0o700
        try:
            self._file_lock = _lock_directory(directory)
            if self.source_path:
                with (directory / f"source{''.join(self.source_path.suffixes)}").open("wb") as file:
                    file.write(self.source_path.read_bytes())
                    _sync_file(file)
            for name in (RECORDS_NAME, DRAFTS_NAME):
                (directory / name).touch()
            self._size = 0
            self._write_lines(directory, self._deferred_lines)
            for path in (directory, self.root):
                sync_directory(path)
        except OSError:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        self.directory = directory
        return directory

    def _write_lines(self, directory: Path, lines: list[bytes]) -> None:
        with (directory / RECORDS_NAME).open("r+b") as file:
            file.truncate(file.seek(self._size))  # removes the remainder of a failed write
            file.write(b"".join(lines))
            _sync_file(file)
            self._size = file.tell()


def find_journals(root: Path) -> dict[Path, Record]:
    """Return the header of each journal that no running server has, by directory and newest first.

    Each header also gets the time of its last change as "modified". Remnants of interrupted removals are deleted.
    """
    headers = {}
    for directory in root.glob(f"{DIRECTORY_PREFIX}*"):
        if file_lock := _lock_directory(directory):
            header = _read_header(directory)
            if header and header["version"] == JOURNAL_VERSION:
                modified = max(path.stat().st_mtime for path in directory.glob("*.json*"))
                headers[directory] = header | {"modified": modified}
            file_lock.release()
            if not (records_path := directory / RECORDS_NAME).exists() or not records_path.stat().st_size:
                shutil.rmtree(directory, ignore_errors=True)
    return dict(sorted(headers.items(), key=lambda item: -item[1]["modified"]))


def sync_directory(directory: Path) -> None:
    """Write the entries of `directory` through to the disk. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_file(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def _lock_directory(directory: Path) -> FileLock | None:
    """Return the acquired lock, or None if another process holds it or the directory is not accessible."""
    file_lock = FileLock(directory / LOCK_NAME, timeout=0, thread_local=False)
    with suppress(Timeout, OSError):
        file_lock.acquire()
        return file_lock
    return None


def _read_header(directory: Path) -> Record | None:
    with suppress(FileNotFoundError, ValueError), (directory / RECORDS_NAME).open("rb") as file:
        return json.loads(file.readline())
    return None


def _encode_line(record: Any) -> bytes:
    return json.dumps(record, default=_encode_value, separators=(",", ":")).encode() + b"\n"


def _encode_value(value: Any) -> Any:
    """Convert a cell value that JSON lacks to a list under a key that names its type."""
    if isinstance(value, dt.date | np.datetime64):
        timestamp = pd.Timestamp(value)
        zone_name = getattr(timestamp.tz, "key", None) or getattr(timestamp.tz, "zone", None)  # zoneinfo or pytz
        return {"$timestamp": [timestamp.isoformat(), timestamp.unit, zone_name]}
    if isinstance(value, dt.timedelta | np.timedelta64):
        return {"$timedelta": [pd.Timedelta(value).value]}
    return value.item() if isinstance(value, np.generic) else str(value)


def _decode_value(item: Record) -> Any:
    match item:
        case {"$timestamp": [str(text), unit, zone_name]}:
            timestamp = pd.Timestamp(text).as_unit(unit)
            return timestamp.tz_convert(zone_name) if zone_name else timestamp
        case {"$timedelta": [int(nanoseconds)]}:
            return pd.Timedelta(nanoseconds)
    return item
