"""Check output paths, and write files and directories atomically."""

import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import SpooledTemporaryFile, mkdtemp
from typing import BinaryIO, cast

from itp.errors import ErrorCode, InputError, StorageError
from itp.files.compression import compress_output
from itp.files.remote import get_url_info, upload_path
from itp.locations import (
    Location,
    Origin,
    format_location,
    get_file_name,
    is_database_url,
    is_url,
    split_suffixes,
    to_path,
)

_PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs", "ssh": "sftp"}


def check_writable(path: str | os.PathLike[str], display_name: object = None) -> None:
    """Raise `InputError` if a file cannot be written at `path`. Nothing is created or modified."""
    if is_database_url(path):
        raise InputError(
            f"Cannot write {format_location(path)}: a table is written only to the database that is read. "
            "Name a file, or a new table in that database.",
            code=ErrorCode.UNWRITABLE_OUTPUT,
        )
    if is_url(path):
        if (get_url_info(path) or {}).get("type") == "directory" or os.fspath(path).endswith("/"):
            message = f"Cannot write {format_location(path)}: it is a directory. Name a file."
            raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT)
        return
    expanded_path = to_path(path) or Path(path)
    target = _resolve_path(expanded_path)
    if os.path.isdir(expanded_path) or os.fspath(path).endswith(("/", os.sep)):  # noqa: PTH112 (never raises)
        raise InputError(
            f"Cannot write {display_name or path}: it is a directory. Name a file.", code=ErrorCode.UNWRITABLE_OUTPUT
        )
    if os.access(expanded_path, os.F_OK):
        if not os.access(expanded_path, os.W_OK):
            raise InputError(f"Cannot write {display_name or path}: it is read-only.", code=ErrorCode.UNWRITABLE_OUTPUT)
        if not expanded_path.is_file():
            return
        if is_sqlite_file(expanded_path):
            raise InputError(
                f"Cannot write {display_name or path}: it is a SQLite database, whose tables would be lost.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
    if not os.path.isdir(target.parent):  # noqa: PTH112
        raise InputError(
            f"Cannot write {display_name or path}: its directory does not exist.", code=ErrorCode.UNWRITABLE_OUTPUT
        )
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write {display_name or path}: its directory is read-only.", code=ErrorCode.UNWRITABLE_OUTPUT
        )


def is_sqlite_file(path: Path) -> bool:
    with suppress(OSError):  # reading or writing the file reports the error
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return False


def check_replaceable(directory: Path) -> None:
    """Raise `InputError` if `atomic_directory` could not replace `directory`."""
    target = _resolve_path(directory)
    if target.exists() and not target.is_dir():
        raise InputError(
            f"Cannot write the directory {directory}: a file has that name.", code=ErrorCode.UNWRITABLE_OUTPUT
        )
    # A shell's working directory would be deleted, and would appear empty.
    if os.path.ismount(target) or target == _resolve_path(".") or is_inside(".", target):
        cause = "it is a mount point" if os.path.ismount(target) else "it contains the working directory"
        raise InputError(
            f"Cannot replace the directory {directory}, as {cause}. Name a new directory.",
            code=ErrorCode.UNWRITABLE_OUTPUT,
        )
    check_writable(_make_temporary_path(target), display_name=directory)
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {directory}: it is read-only.", code=ErrorCode.UNWRITABLE_OUTPUT)


def is_same_file(path: str | os.PathLike[str], other_path: str | os.PathLike[str]) -> bool:
    if "-" in (path, other_path):
        return path == other_path
    if is_url(path) or is_url(other_path):
        return _normalize_url(path) == _normalize_url(other_path)
    first, second = _resolve_path(path), _resolve_path(other_path)
    if first.is_char_device():  # such as /dev/null
        return False
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _normalize_url(location: Location) -> str:
    scheme, separator, path = format_location(location).partition("://")
    protocol = scheme.lower().rpartition("::")[2]  # without a cache, as in simplecache::s3
    return os.path.normpath(_PROTOCOL_ALIASES.get(protocol, protocol) + separator + path)


def is_inside(path: str | os.PathLike[str], directory: str | os.PathLike[str]) -> bool:
    if is_url(path) or is_url(directory):
        return _normalize_url(path).startswith(_normalize_url(directory) + os.sep)
    return "-" not in (path, directory) and _resolve_path(directory) in _resolve_path(path).parents


def check_outside(path: str | os.PathLike[str], table_path: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `path` is inside the directory `table_path`, where it would alter that table."""
    if is_inside(path, table_path):
        raise InputError(
            f"{format_location(path)} is inside the directory {format_location(table_path)}, which holds a table. "
            "Name a path outside it.",
            code=ErrorCode.UNWRITABLE_OUTPUT,
        )


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(to_path(path) or path))


@contextmanager
def annotate_disk_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert an out-of-space `OSError`, which has no file name, to a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        name = "standard output" if os.fspath(path) == "-" else format_location(path)
        raise StorageError(error.errno, os.strerror(error.errno), name) from error


class _StagedOutput:
    """A temporary file or directory that replaces `target` on commit."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.target = path, _resolve_path(path)
        self.temporary_path = _make_temporary_path(self.target)
        self.backup = self.target.with_name(f"{self.target.name[:50]}.earlier-{secrets.token_hex(4)}")
        self.overwrites = False  # copy into `target`, because a rename would change its owner or group
        self._is_overwriting = self._is_renaming = False

    def commit_output(self, is_last: bool) -> None:
        """Replace `target`. A kill midway leaves its previous content in `backup`."""
        if self.overwrites:
            shutil.copy(self.target, self.backup)
            self._is_overwriting = True
            shutil.copyfile(self.temporary_path, self.target)
            return
        self._is_renaming = not is_last or self.temporary_path.is_dir()  # no portable call swaps two directories
        if self._is_renaming and self.target.exists():
            self.target.rename(self.backup)
        self.temporary_path.replace(self.target)

    def roll_back(self) -> None:
        """Undo a complete or partial `commit_output`."""
        if self._is_overwriting:
            self.temporary_path.unlink()  # frees space for the copy
            shutil.copyfile(self.backup, self.target)
        elif self._is_renaming:
            if not self.temporary_path.exists():
                self.target.rename(self.temporary_path)
            if self.backup.exists():
                self.backup.rename(self.target)
        _remove_path(self.backup)

    def remove_temporary_files(self) -> None:
        _remove_path(self.temporary_path)


class _StagedUpload(_StagedOutput):
    """A temporary file or directory that is uploaded on commit. An upload cannot be rolled back."""

    def __init__(self, url: Location) -> None:
        super().__init__(Path(mkdtemp(prefix="itp-"), "upload"))
        self.path = url

    def commit_output(self, is_last: bool) -> None:
        upload_path(self.temporary_path, self.path)

    def remove_temporary_files(self) -> None:
        _remove_path(self.target.parent)


_staged_outputs: ContextVar[list[_StagedOutput] | None] = ContextVar("staged_outputs", default=None)


@contextmanager
def stage_outputs() -> Iterator[None]:
    """Defer the block's `atomic_write` and `atomic_directory` calls, so that all targets are replaced or none is."""
    outputs: list[_StagedOutput] = []
    token = _staged_outputs.set(outputs)
    try:
        yield
        _commit_outputs(outputs)
    finally:
        _staged_outputs.reset(token)
        for output in outputs:
            output.remove_temporary_files()


def _commit_outputs(outputs: list[_StagedOutput]) -> None:
    try:
        for output in outputs:
            try:
                with annotate_disk_errors(output.path):
                    output.commit_output(is_last=output is outputs[-1])
            except PermissionError as error:
                raise InputError(
                    f"Cannot replace {output.path}. Close it in any program that has it open.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                ) from error
    except BaseException:
        for output in reversed(outputs):
            output.roll_back()
        raise
    for output in outputs:
        _remove_path(output.backup)


@contextmanager
def _stage_output(path: str | os.PathLike[str]) -> Iterator[_StagedOutput]:
    """Commit one output after the block, or after the enclosing `stage_outputs` block if there is one."""
    output, enclosing = _StagedUpload(path) if is_url(path) else _StagedOutput(path), _staged_outputs.get()
    token = _staged_outputs.set(None)  # files inside a temporary directory are committed at once
    try:
        with annotate_disk_errors(path):
            yield output
        if enclosing is None:
            _commit_outputs([output])
        else:
            enclosing.append(output)
    finally:
        _staged_outputs.reset(token)
        if output not in (enclosing or ()):
            output.remove_temporary_files()


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block succeeds.

    Parameters
    ----------
    path : str or path-like
        The path or URL to write. "-" is standard output. An existing file keeps its permissions.

    Yields
    ------
    BinaryIO
        A temporary file, open for writing.

    Raises
    ------
    InputError
        If `path` is not writable.
    OSError
        If the disk is full. An existing file is unchanged.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with atomic_write(Path(directory, "notes.txt")) as file:
    ...         _ = file.write(b"saved")
    ...     Path(directory, "notes.txt").read_text()
    'saved'
    """
    if os.fspath(path) == "-":
        with annotate_disk_errors(path), SpooledTemporaryFile(2**25) as buffer:
            yield cast(BinaryIO, buffer)
            sys.stdout.flush()
            buffer.seek(0)
            shutil.copyfileobj(buffer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        return
    check_writable(path)
    target = to_path(path)
    if target and target.exists() and not target.is_file():
        # A device or a pipe, such as /dev/null, must not be replaced by a file.
        with annotate_disk_errors(path), target.open("wb") as stream:
            yield stream
        return
    with _stage_output(path) as output:
        try:
            file = output.temporary_path.open("xb")
        except OSError as error:
            message = f"Cannot write {format_location(path)}: {error.strerror}."
            raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT) from error
        with file:
            if target and target.exists():
                output.overwrites = not _copy_permissions(target, output.temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_output(path: Location, default_suffix: str, origin: Origin | None = None) -> Iterator[BinaryIO]:
    """Combine `atomic_write` with `compress_output`. A copy of the table from `origin` follows its naming."""
    is_plain = origin is not None and origin.misleading_suffix == split_suffixes(get_file_name(path))[2]
    with (
        atomic_write(path) as file,
        nullcontext(file) if is_plain else compress_output(file, path, default_suffix) as stream,
    ):
        yield stream


def make_changed_error(path: Location) -> InputError:
    message = f"{format_location(path)} has changed since it was read. Write to another file, or read it again."
    return InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT)


@contextmanager
def atomic_directory(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty directory that replaces `path` only if the block succeeds."""
    with _stage_output(path) as output:
        target, temporary_path = output.target, output.temporary_path
        temporary_path.mkdir()
        if target.exists():
            _copy_permissions(target, temporary_path)
        yield temporary_path
        for new in list(temporary_path.rglob("*")):
            if (old := target / new.relative_to(temporary_path)).exists():
                _copy_permissions(old, new)


def _copy_permissions(source: Path, destination: Path) -> bool:
    """Copy the mode, access control list, group and owner. Return False if the last two may not be assigned."""
    shutil.copystat(source, destination)
    os.utime(destination)

    def get_ownership(path: Path) -> tuple[int, int]:
        return path.stat().st_uid, path.stat().st_gid

    owner, group = ownership = get_ownership(source)
    if get_ownership(destination) != ownership:
        with suppress(OSError):  # only root may assign another owner
            os.chown(destination, -1, group)
            os.chown(destination, owner, -1)
    return get_ownership(destination) == ownership


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
