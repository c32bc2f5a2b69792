"""The errors that itp raises, and the checks that raise them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class ErrorCode(StrEnum):
    """The values of `InputError.code`. Each member compares equal to its string value.

    Examples
    --------
    >>> import itp
    >>> itp.ErrorCode.UNKNOWN_COLUMN == "unknown_column"
    True
    >>> [code.value for code in itp.ErrorCode]
    ['invalid_input', 'invalid_option', 'invalid_value', 'unknown_column', 'renamed_column', 'unpredictable_column',
     'empty_table', 'limit_exceeded', 'file_not_found', 'unreadable_file', 'ambiguous_notation',
     'unwritable_output', 'invalid_model_file', 'not_fitted', 'missing_extra', 'invalid_request', 'access_denied']
    """

    INVALID_INPUT = "invalid_input"  # no more specific code applies
    INVALID_OPTION = "invalid_option"
    INVALID_VALUE = "invalid_value"
    UNKNOWN_COLUMN = "unknown_column"
    RENAMED_COLUMN = "renamed_column"
    UNPREDICTABLE_COLUMN = "unpredictable_column"
    EMPTY_TABLE = "empty_table"
    LIMIT_EXCEEDED = "limit_exceeded"
    FILE_NOT_FOUND = "file_not_found"
    UNREADABLE_FILE = "unreadable_file"
    AMBIGUOUS_NOTATION = "ambiguous_notation"
    UNWRITABLE_OUTPUT = "unwritable_output"
    INVALID_MODEL_FILE = "invalid_model_file"
    NOT_FITTED = "not_fitted"
    MISSING_EXTRA = "missing_extra"
    INVALID_REQUEST = "invalid_request"  # the service only: malformed HTTP or JSON
    ACCESS_DENIED = "access_denied"  # the service only


class InputError(ValueError):
    """A table, file or option cannot be used.

    Parameters
    ----------
    message : str
        One line that names the cause and the remedy. It is for people; programs read the other fields.
    code : ErrorCode, default="invalid_input"
        The kind of error. It compares equal to its string value.
    column : str or int, optional
        The name of the column concerned.
    position : int, optional
        The row concerned, counted from 0 among the data rows.
    option : str, optional
        The parameter that is invalid, or that would resolve the error, by its Python name.

    Attributes
    ----------
    code, column, position, option
        As given. A field that does not apply is None.

    Examples
    --------
    >>> import itp
    >>> try:
    ...     itp.TableModel(effort="extreme")
    ... except itp.InputError as error:
    ...     print(error.code, error.option)
    invalid_option effort
    """

    def __init__(
        self,
        message: str,
        *,
        code: ErrorCode = ErrorCode.INVALID_INPUT,
        column: Hashable | None = None,
        position: int | None = None,
        option: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.column, self.position, self.option = code, column, position, option


class StorageError(OSError):
    """A write failed for lack of space. The message names the output."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. Free some space, or write to another disk."


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise `InputError` unless `value`, given for the parameter `option`, is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        message = f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option=option)


class MissingExtra(InputError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block into a `MissingExtra` that names the optional `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs the extra {extra!r}, as {error.name} is not installed. "
            f'In a clone of itp, run: pip install ".[{extra}]"',
            code=ErrorCode.MISSING_EXTRA,
        ) from error
