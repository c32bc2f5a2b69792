"""Classify the location of an input or output: a local path, "-" for a standard stream, or a URL.

A URL may hold credentials, so messages and reports show it only through `format_location`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

Location = str | os.PathLike[str]

# A scheme has at least two characters, unlike a Windows drive. "postgresql+psycopg" and "simplecache::s3" are schemes.
_URL_PATTERN = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]+)://")
# The URL of a file on any file system but the web's, without credentials before its bucket or host.
_OBJECT_URL_PATTERN = re.compile(r"(?i)[\w+.:-]+(?<!http)(?<!https)://[\w.-]*/")
# An unescaped password may contain "/" or "@", so it extends to the last "@".
_USER_INFO_PATTERN = re.compile(r"://(?:[^/:]*:.*|[^/]*)@", re.DOTALL)
# Connection strings that are not URLs: "host=db password=secret", and mistyped ones such as "postgresql:/me:secret@db".
_PASSWORD_KEYWORD_PATTERN = re.compile(r"(?i)\b(password|pwd)\s*=\s*(?!\.\.\.)(?:'.*'|\".*\"|\{.*\}|\S+)")
_BARE_USER_INFO_PATTERN = re.compile(r"(?is)(?<=\w\w)(?<!file):.*@")
_DATABASE_DIALECTS = ("sqlite", "postgresql", "postgres", "mysql", "mariadb", "mssql", "oracle")
_COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip")


def get_url_scheme(location: Location) -> str | None:
    """Return the lower-case scheme of a URL, such as "s3". Return None for a local path, a file:// URL or "-"."""
    match = _URL_PATTERN.match(os.fspath(location))
    return match["scheme"].lower() if match and match["scheme"].lower() != "file" else None


def is_url(location: Location) -> bool:
    return get_url_scheme(location) is not None


def is_web_url(location: Location) -> bool:
    return get_url_scheme(location) in ("http", "https")


def is_database_url(location: Location) -> bool:
    return (get_url_scheme(location) or "").partition("+")[0] in _DATABASE_DIALECTS


def to_path(location: Location) -> Path | None:
    """Return the expanded local path, or None for "-" and for a URL other than file://."""
    text = os.fspath(location)
    if text == "-" or is_url(text):
        return None
    return Path(re.sub(r"(?i)^file://(localhost(?=/))?", "", text)).expanduser()


def split_query(url: str) -> tuple[str, str]:
    """Split `url` into its address and its query string. In an object's key, a "?" without a parameter is literal."""
    if _OBJECT_URL_PATTERN.match(url) and not is_database_url(url):
        address, *query = re.split(r"\?(?=[^/?]*=)", url, maxsplit=1)
        return address, "".join(query)
    return url.partition("?")[::2]


def format_location(location: Location) -> str:
    """Return `location` for display. A URL loses its credentials and query string, and other text its password."""
    text = os.fspath(location)
    if not is_url(text):
        return _BARE_USER_INFO_PATTERN.sub(":...@", _redact_password_keywords(text))
    address, query = split_query(text)
    address = _USER_INFO_PATTERN.sub("://", address)
    is_inside_password = "@" in query and not re.search(r"://[\w.-]*(:\d+)?/", address)
    return f"{get_url_scheme(text)}://..." if is_inside_password else address


def redact_urls(message: str) -> str:
    """Remove the credentials from each URL or connection string in a message from another library."""
    message = re.sub(rf"{_URL_PATTERN.pattern}[^\s'\"]+", lambda match: format_location(match[0]), message)
    return _redact_password_keywords(message)


def _redact_password_keywords(text: str) -> str:
    return _PASSWORD_KEYWORD_PATTERN.sub(r"\1=...", text)


def get_file_name(location: Location) -> str:
    """Return the last component of a path, or of a URL's path."""
    return PurePosixPath(format_location(location)).name if is_url(location) else Path(location).name


def split_suffixes(name: str) -> tuple[str, str, str]:
    """Split a file name into its stem and the extensions of its format and compression: "a", ".csv", ".gz"."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (keeps a path as it was typed)
    if suffix.lower() in _COMPRESSION_SUFFIXES:
        return *os.path.splitext(stem), suffix  # noqa: PTH122
    return stem, suffix, ""


def get_suffix(location: Location) -> str:
    """Return the lower-case extension of the format: ".csv" for both orders.csv and orders.CSV.gz."""
    return split_suffixes(get_file_name(location))[1].lower()


@dataclass(frozen=True)
class Origin:
    """Where a table was read from. It holds no credentials."""

    location: Path | str | None = None  # a resolved path, a URL, or None for standard input
    is_replaceable: bool = True  # whether a copy holds everything that is stored there
    misleading_suffix: str = ""  # names a compression that the file lacks, as in a.parquet.gz with gzip columns

    @classmethod
    def from_location(cls, location: Location) -> "Origin":
        path = to_path(location)
        return cls(format_location(location) if is_url(location) else path and path.resolve())

    @property
    def path(self) -> Path | None:
        return self.location if isinstance(self.location, Path) else None
