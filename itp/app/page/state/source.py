"""A file that the page reads, with its display name and its read options."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from itp.columns.schema import MAX_COLUMNS
from itp.errors import InputError
from itp.estimators.loading import load_any_model
from itp.estimators.supervised import TableClassifier
from itp.files import WORKBOOK_FORMATS, Table, read_table
from itp.files.inputs import open_input
from itp.files.limits import limit_columns
from itp.files.xlsx.conversion import convert_workbook
from itp.files.xlsx.parts import XlsxArchive
from itp.locations import split_suffixes
from itp.model import TableModel, load

_OPTION_PARENTHESIS_PATTERN = re.compile(r" \((?:--|in Python)[^)]*\)")
_OPTION_SENTENCE_PATTERN = re.compile(r"(?<=\.) [A-Z][^.]* --[a-z].*$")


@dataclass(frozen=True)
class FileSource:
    path: Path | None  # None for standard input, and if no file is open
    name: str  # the display name
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of `read_table`

    @property
    def is_model(self) -> bool:
        return self.name.lower().endswith(".itp")

    def read_table(self) -> Table:
        with self._use_display_name() as path, limit_columns(MAX_COLUMNS):
            return read_table(path, **self.options)

    def load_model(self) -> TableModel:
        with self._use_display_name() as path:
            return load(path)

    def load_any_model(self) -> TableModel | TableClassifier:
        with self._use_display_name() as path:
            return load_any_model(path)

    def select_sheet(self, sheet_name: str) -> "FileSource":
        """Return the source of another worksheet, whose header row is detected anew."""
        options = {name: value for name, value in self.options.items() if name not in ("header", "text_columns")}
        return replace(self, options=options | {"sheet": sheet_name})

    def find_sheet(self, sheet_name: str | None) -> str | None:
        """Return the worksheet that has the name `sheet_name`, ignoring case and surrounding whitespace."""
        expected = (sheet_name or "").strip().casefold()
        return next((name for name in self.list_sheets() if name.strip().casefold() == expected), None)

    def list_sheets(self) -> list[str]:
        """Return the worksheet names, or [] if the file is not a valid workbook."""
        return [] if self.path is None else _list_sheets(self.path)

    def make_output_name(self, label: str, suffix: str | None = None) -> str:
        """Insert `label` before the file's suffix, as in orders.edited.csv. A download is never compressed."""
        stem, format_suffix, _ = split_suffixes(self.name)
        return ".".join(filter(None, (stem, label))) + (format_suffix if suffix is None else suffix)

    @contextmanager
    def _use_display_name(self) -> Iterator[Path]:
        """Yield the path, and replace it with `name` in errors, because an upload has a temporary path."""
        assert self.path is not None
        try:
            yield self.path
        except InputError as error:
            error.args = (str(error).replace(str(self.path), self.name),)
            raise


@lru_cache(maxsize=8)  # the page reads only private copies, which never change
def _list_sheets(path: Path) -> list[str]:
    with suppress(BadZipFile, InputError, KeyError, OSError, SyntaxError), ExitStack() as stack:
        file = open_input(path, path, stack, in_memory=True)
        if (file_format := file.detect_format()) in WORKBOOK_FORMATS:
            data = file.read_bytes() if file_format == "xlsx" else convert_workbook(file.read_bytes(), file_format)
            return [entry.name for entry in XlsxArchive(data).sheets]
    return []


def strip_cli_hints(message: object) -> str:
    """Remove hints about command-line options from `message`; the page has controls for them."""
    return _OPTION_SENTENCE_PATTERN.sub("", _OPTION_PARENTHESIS_PATTERN.sub("", str(message)))
