"""Open an input as a seekable, decompressed file, wherever it is stored, and detect its format from its content."""

import os
import re
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import IO, Literal

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.compression import ZIP_MAGIC, decompress_file, detect_compression, list_zip_members
from itp.files.export import JSONL_SUFFIXES, PARQUET_SUFFIXES
from itp.files.ipc import IPC_FILE_MAGIC, IPC_SUFFIXES
from itp.files.remote import download_url
from itp.locations import Location, Origin, get_file_name, get_suffix, is_url, split_suffixes, to_path

FileFormat = Literal["text", "jsonl", "xlsx", "xls", "xlsb", "ods", "parquet", "ipc", "stata", "spss"]
PARQUET_MAGIC = b"PAR1\x15"
_SIGNATURES: dict[FileFormat, bytes] = {
    "parquet": re.escape(PARQUET_MAGIC),
    "ipc": re.escape(IPC_FILE_MAGIC) + rb"|\xff{4}...\0",
    "xls": rb"\xd0\xcf\x11\xe0",
    "stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",  # before Stata 13: the version, the byte order and 1
    "spss": rb"\$FL[23]@\(#\)",
    "jsonl": rb'(?:\xef\xbb\xbf)?\s*\{\s*(?:"(?:[^"\\]|\\.)*"\s*:|\}\s*\n\s*\{)',
}
# A file that lacks the signature of such an extension is reported as damaged, rather than read as text.
_FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    **dict.fromkeys(PARQUET_SUFFIXES, "parquet"),
    **dict.fromkeys(IPC_SUFFIXES, "ipc"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys(JSONL_SUFFIXES, "jsonl"),
    **dict.fromkeys((".sav", ".zsav"), "spss"),
    ".dta": "stata",
}


@dataclass
class InputFile:
    """The content of an input, after any download and decompression."""

    location: Location
    content: IO[bytes]
    suffix: str  # of the content: ".csv" for orders.csv.gz
    disk_path: Path | None  # a local file that holds exactly `content`
    compression: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def origin(self) -> Origin:
        return replace(
            Origin.from_location(self.location),
            is_replaceable=self.compression != "zip",  # a new archive would lack the other members
            misleading_suffix="" if self.compression else split_suffixes(get_file_name(self.location))[2],
        )

    def read_bytes(self) -> bytes:
        if self.disk_path:
            return self.disk_path.read_bytes()
        self.content.seek(0)
        return self.content.read()

    def detect_format(self) -> FileFormat:
        self.content.seek(0)
        first_bytes = self.content.read(4096)
        if first_bytes[257:262] == b"ustar" and first_bytes[99] == 0:
            raise InputError("it is a tar archive. Extract the table from it.", code=ErrorCode.UNREADABLE_FILE)
        if first_bytes.startswith(ZIP_MAGIC):
            members = list_zip_members(self.content)
            return "xlsb" if "xl/workbook.bin" in members else "ods" if "mimetype" in members else "xlsx"
        for file_format, signature in _SIGNATURES.items():
            if re.match(signature, first_bytes, re.DOTALL):
                return file_format
        return _FORMATS_BY_SUFFIX.get(self.suffix, "text")


def fetch_local_path(location: Location, stack: ExitStack) -> Path | None:
    """Return the local path of `location`, or None for "-". A URL is downloaded to a path that `stack` removes."""
    if not is_url(location):
        return to_path(location)
    path = Path(stack.enter_context(TemporaryDirectory(prefix="itp-")), "download")
    download_url(location, path)
    return path


def open_input(location: Location, path: Path | None, stack: ExitStack, *, in_memory: bool) -> InputFile:
    """Open `location`, whose `fetch_local_path` is `path`. `stack` closes it.

    With `in_memory`, the caller reads all content at once, so its decompressed size has an absolute limit.
    """

    def create_copy() -> IO[bytes]:
        return BytesIO() if in_memory else stack.enter_context(SpooledTemporaryFile(limits.IN_MEMORY_BYTES))

    file: IO[bytes] = stack.enter_context(_open_path(path)) if path else sys.stdin.buffer
    if not (path and path.is_file()):  # a pipe can be read only once
        pipe, file, path = file, create_copy(), None
        shutil.copyfileobj(pipe, file)
    suffix = ".csv" if os.fspath(location) == "-" else get_suffix(location)
    if not (compression := detect_compression(file, get_file_name(location))):
        return InputFile(location, file, suffix, path)
    content = create_copy()
    with file:
        member = decompress_file(file, compression, content, limits.MAX_UNPACKED_BYTES if in_memory else None)
    if detect_compression(content, ""):
        raise InputError("it is compressed twice. Decompress it once first.", code=ErrorCode.UNREADABLE_FILE)
    note = f"Compression: {compression}" + (f", member {member!r}" if member else "")
    return InputFile(location, content, get_suffix(member) if member else suffix, None, compression, [note])


def read_content(location: Location) -> bytes:
    """Return the decompressed content of `location`."""
    with ExitStack() as stack:
        return open_input(location, fetch_local_path(location, stack), stack, in_memory=True).read_bytes()


def _open_path(path: Path) -> IO[bytes]:
    if path.is_dir():
        raise InputError("it is a directory. Pass a file in it.", code=ErrorCode.UNREADABLE_FILE)
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise InputError("there is no such file.", code=ErrorCode.FILE_NOT_FOUND) from error
    except OSError as error:
        raise InputError(f"{error.strerror}.", code=ErrorCode.UNREADABLE_FILE) from error
