"""Download and upload the files at URLs such as s3://bucket/orders.csv, through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from itp.errors import ErrorCode, InputError
from itp.locations import Location, format_location, get_url_scheme, is_web_url


@contextmanager
def _connect(url: Location, *, for_writing: bool = False) -> Iterator[tuple[Any, str]]:
    """Yield the file system of `url` and the path within it. Any failure in the block becomes an `InputError`."""
    import fsspec

    prefix = f"Cannot write {format_location(url)}: " * for_writing
    code = ErrorCode.UNWRITABLE_OUTPUT if for_writing else ErrorCode.UNREADABLE_FILE
    if for_writing and is_web_url(url):
        raise InputError(f"{prefix}a web address is read-only. Name a local file.", code=code)
    scheme = get_url_scheme(url) or ""
    if not set(scheme.split("::")) <= {*fsspec.available_protocols(), *fsspec.registry}:
        raise InputError(f"{prefix}{scheme}:// is not a known protocol for files.", code=code)
    try:
        yield fsspec.url_to_fs(url)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{prefix}its fsspec driver is missing. {error}", code=ErrorCode.MISSING_EXTRA) from None
    except FileNotFoundError:
        cause = "its bucket or directory does not exist" if for_writing else "there is no such file"
        raise InputError(f"{prefix}{cause}.", code=code if for_writing else ErrorCode.FILE_NOT_FOUND) from None
    except PermissionError:
        raise InputError(f"{prefix}access is denied. Check the credentials.", code=code) from None
    except Exception as error:  # each driver has its own exception types
        # A driver may quote any part of the URL, so its message is shown only if the URL holds no credentials.
        detail = f" ({str(error).rstrip('.')})" if format_location(url) == url and str(error) else ""
        raise InputError(f"{prefix}the request failed with {type(error).__name__}{detail}.", code=code) from None


def download_url(url: Location, destination: Path) -> None:
    """Copy the file or the directory at `url` to `destination`."""
    with _connect(url) as (filesystem, root):
        if is_web_url(url) or not filesystem.isdir(root):
            filesystem.get_file(root, str(destination))
            return
        destination.mkdir()
        for name in filesystem.find(root):
            relative_path = PurePosixPath("/", name).relative_to(PurePosixPath("/", root))
            # An object's key is any text, and one that ends in "/" marks a directory.
            if relative_path.parts and ".." not in relative_path.parts and not name.endswith("/"):
                (destination / relative_path).parent.mkdir(parents=True, exist_ok=True)
                filesystem.get_file(name, str(destination / relative_path))


def upload_path(source: Path, url: Location) -> None:
    """Copy the file or the directory `source` to `url`."""
    with _connect(url, for_writing=True) as (filesystem, root):
        if not source.is_dir():
            filesystem.put_file(str(source), root)
            return
        # Readers take _SUCCESS to mean that the other files are complete.
        for path in sorted(filter(Path.is_file, source.rglob("*")), key=lambda path: path.name == "_SUCCESS"):
            target = f"{root.rstrip('/')}/{path.relative_to(source).as_posix()}"
            if not _get_bucket(target):  # an object store has no directories, and would create a mistyped bucket
                filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
            filesystem.put_file(str(path), target)


def get_url_info(url: Location, *, for_writing: bool = True) -> dict[str, Any] | None:
    """Return the metadata, such as the type, size and modification time, of `url`. None if it is unused."""
    with _connect(url, for_writing=for_writing) as (filesystem, path):
        filesystem.invalidate_cache()
        if filesystem.exists(path):
            return filesystem.info(path)
        if bucket := _get_bucket(path):
            with suppress(PermissionError):  # the credentials may cover only a prefix
                filesystem.info(bucket)  # reports a missing bucket before the work starts
        return None


def _get_bucket(path: str) -> str:
    """Return the bucket of an object store's `path`, or "" for the absolute path of any other file system."""
    return path.partition("/")[0]
