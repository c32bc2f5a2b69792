"""Decompress an input within the size limits, and compress an output according to its extension."""

import bz2
import gzip
import lzma
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO, cast
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.locations import Location, get_file_name, get_suffix, split_suffixes

ZIP_MAGIC = b"PK\x03\x04"
_BLOCK_BYTES = 2**20
_BZIP2_MAGICS = [b"BZh%d%s" % (level, block) for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")]
_MAGICS = {
    "gzip": (b"\x1f\x8b",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),  # pzstd starts with a skippable frame
    "bzip2": tuple(_BZIP2_MAGICS),
    "xz": (b"\xfd7zXZ\0",),
}
_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}


class _BorrowedFile:
    """A file that stays open when an Arrow stream closes it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.write, self.flush, self.closed = file.read, file.write, file.flush, False

    def close(self) -> None:
        self.closed = True


def _open_zstd(file: IO[bytes], mode: str) -> Any:
    stream_type = pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream
    return stream_type(pa.PythonFile(_BorrowedFile(file), mode[0]), "zstd")


_OPENERS: dict[str, Callable[[Any, Any], Any]] = {
    # The header would otherwise hold the time and the name of the temporary file.
    "gzip": lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0),
    "zstd": _open_zstd,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


def list_zip_members(file: IO[bytes]) -> list[str]:
    """Return the names in a zip archive, or [] if `file` is not a valid one."""
    with suppress(BadZipFile, NotImplementedError, ValueError, OSError), ZipFile(file) as archive:
        return archive.namelist()
    return []


def detect_compression(file: IO[bytes], name: str) -> str | None:
    """Return the compression of `file`, from its content. Workbooks are zip archives too, and give None."""
    file.seek(0)
    first_bytes = file.read(16)
    if not first_bytes.startswith(ZIP_MAGIC):
        return next((compression for compression, magics in _MAGICS.items() if first_bytes.startswith(magics)), None)
    members = [member.lower() for member in list_zip_members(file)]
    if not members:
        return "zip" if name.lower().endswith(".zip") else None
    is_document = {"[content_types].xml", "_rels/.rels", "mimetype"} & set(members)
    return None if is_document else "zip"


def decompress_file(file: IO[bytes], compression: str, output: IO[bytes], max_bytes: int | None) -> str | None:
    """Write the content of `file` to `output`. Returns the name of the member that was read from a zip archive."""
    member = None
    with ExitStack() as stack:
        file.seek(0)
        with _translate_errors(compression):
            if compression == "zip":
                archive = stack.enter_context(ZipFile(file))
                stream = stack.enter_context(archive.open(member := _select_member(archive)))
            else:
                stream = stack.enter_context(_OPENERS[compression](file, "rb"))
        start = file.tell()
        while True:
            with _translate_errors(compression):
                block = stream.read(_BLOCK_BYTES)
            if not block:
                return member
            limits.check_expansion(output.tell() + len(block), file.tell() - start, max_bytes)
            output.write(block)


@contextmanager
def _translate_errors(compression: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"its {compression} data is damaged or truncated. Copy or export the file again.",
            code=ErrorCode.UNREADABLE_FILE,
        ) from error
    except RuntimeError as error:  # zipfile's exception for both causes
        raise InputError(
            "the zip archive has a password or an unsupported compression method. Extract it first.",
            code=ErrorCode.UNREADABLE_FILE,
        ) from error


def _select_member(archive: ZipFile) -> str:
    """Return the name of the archive's one table, ignoring documentation and the files that macOS adds."""
    names = [name for name in archive.namelist() if not name.endswith("/") and PurePosixPath(name).name[:1] != "."]
    tables = [name for name in names if get_suffix(name) not in ("", ".txt", ".md", ".pdf", ".html", ".json")] or names
    if len(tables) != 1:
        listing = f": {', '.join(tables[:5])}{', ...' * (len(tables) > 5)}" if tables else ""
        raise InputError(
            f"the zip archive holds {len(tables):,} files{listing}. Extract the table to read.",
            code=ErrorCode.UNREADABLE_FILE,
        )
    if archive.getinfo(tables[0]).compress_type > ZIP_DEFLATED:
        raise NotImplementedError  # zipfile expands bzip2 and LZMA members without a bound on memory
    return tables[0]


@contextmanager
def compress_output(file: BinaryIO, location: Location, default_suffix: str) -> Iterator[BinaryIO]:
    """Yield a stream that writes to `file` with the compression, if any, that the extension of `location` names.

    The member of a zip archive has `default_suffix` unless `location` gives one, as orders.tsv.zip does.
    """
    stem, suffix, compression_suffix = split_suffixes(get_file_name(location))
    if compression_suffix.lower() == ".zip":
        member = ZipInfo(stem + (suffix or default_suffix), time.localtime()[:6])
        member.compress_type, member.external_attr = ZIP_DEFLATED, 0o644 << 16
        with ZipFile(file, "w") as archive, archive.open(member, "w", force_zip64=True) as stream:
            yield cast(BinaryIO, stream)
    elif compression_suffix:
        with _OPENERS[_COMPRESSION_BY_SUFFIX[compression_suffix.lower()]](file, "wb") as stream:
            yield stream
    else:
        yield file
