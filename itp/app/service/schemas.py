"""The service's request, response and error bodies. The OpenAPI schema is generated from them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, RootModel, SkipValidation
from starlette.exceptions import HTTPException

from itp.columns.encoding import Kind
from itp.errors import ErrorCode, InputError

Value = bool | int | float | str | None
BlankPolicy = Literal["auto", "fill", "keep"]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10_000)]
ColumnNames = Annotated[list[str], Field(fail_fast=True)]
EmptyColumns = Annotated[ColumnNames, Field(description="Columns in which a blank is a real answer, and not unknown.")]
MaskedColumns = Annotated[ColumnNames, Field(description="Columns to take as unknown, whatever they hold.")]
MAX_MESSAGE_LENGTH = 400  # a message or a field path may quote the request
ERROR_CODES_BY_STATUS = {
    409: ErrorCode.INVALID_REQUEST,
    413: ErrorCode.LIMIT_EXCEEDED,
    429: ErrorCode.LIMIT_EXCEEDED,
}


class Row(RootModel[dict[str, Any]]):
    """Cells by column name. Text is parsed as form input. An absent key or "?" means unknown."""


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt option must not silently use its default


class SuggestBody(RequestBody):
    row: Row
    empty: EmptyColumns = []
    k: Count = Field(3, description="The maximum number of suggestions for a column.")
    prefix: dict[str, str | None] = Field({}, description="By column, what is typed so far in that field.")
    passed: dict[str, Annotated[list[Any], Field(max_length=100)]] = Field(
        {}, description="By column, the top suggestions that were shown and typed past. They then come last."
    )
    history: SkipValidation[list[Row] | None] = Field(
        None, description="The rows above this one, oldest first. A blank in them is empty."
    )


class RowsBody(RequestBody):
    """Give either `rows`, or one `row`."""

    # Rows are validated in the worker pool, after the length check.
    rows: SkipValidation[list[Row] | None] = None
    row: Row | None = None


class FillBody(RowsBody):
    mask: MaskedColumns = []
    blanks: BlankPolicy | dict[str, BlankPolicy] = Field(
        "auto", description="Whether a blank is a gap to fill, or is empty."
    )
    estimate: Literal["likely", "mean"] = "likely"
    allow_empty: bool = Field(True, description="Whether an unknown cell may be filled with null.")
    only: ColumnNames | None = Field(None, description="The columns to fill.")
    min_confidence: Probability = Field(0, description="A cell whose answer is less probable is not filled.")


class VerifyBody(RowsBody):
    mask: MaskedColumns = []


class ClassifyBody(RowsBody):
    label: str | None = Field(None, description="The column to predict. A saved classifier knows its own.")
    empty: EmptyColumns = []
    k: Count = Field(20, description="The maximum number of classes to list for a row.")


class ValueProbability(BaseModel):
    value: Value = Field(description="null stands for empty.")
    probability: Probability


class Suggestion(ValueProbability):
    low: Value = Field(description="With high, the 90% range of a number, a date or an ordinal.")
    high: Value


class SuggestResponse(RootModel[dict[str, list[Suggestion]]]):
    """The suggestions for each unknown column, most probable first."""


class Cell(BaseModel):
    row: int = Field(description="The index in `rows`, from 0.")
    column: str
    value: Value


class UnfilledCells(BaseModel):
    column: str
    cells: int
    reason: Literal[
        "explained",
        "mostly_blank",
        "unticked",
        "short_table",
        "ambiguous",
        "footer",
        "group_label",
        "kept",
        "skipped",
        "carried",
        "withheld",
    ]


class FillResponse(BaseModel):
    rows: list[Row] = Field(description="Every column of each row. A cell that was not filled is unchanged.")
    filled: list[Cell] = Field(description="The cells that were filled.")
    left: list[UnfilledCells] = Field(description="The blanks that were not filled, with the reason.")


class Finding(Cell):
    probability: Probability = Field(description="The probability that the cell is wrong.")
    kind: str
    reason: str
    suggestion: Value = Field(description='null means "should be blank", unless repair_probability is 0.')
    repair_probability: Probability


class RowFinding(BaseModel):
    row: int
    other_row: int | None = Field(description="The earlier row that it repeats.")
    kind: str
    probability: Probability
    reason: str


class ColumnFinding(BaseModel):
    column: str
    kind: str
    probability: Probability
    reason: str
    repair: str = Field(description="An instruction.")
    repair_probability: Probability = Field(description="0 if the repair cannot be applied automatically.")
    other_column: str | None = Field(description="The column with which it is swapped.")


class VerifyResponse(BaseModel):
    findings: list[Finding] = Field(description="Sorted by descending probability.")
    row_findings: list[RowFinding]
    column_findings: list[ColumnFinding]
    passed: bool = Field(description="Whether the rows are as clean as the model's training table.")


class Prediction(ValueProbability):
    classes: list[ValueProbability] = Field(description="Sorted by descending probability.")


class ClassifyResponse(BaseModel):
    label: str
    predictions: list[Prediction] = Field(description="One for each row.")


class ColumnInfo(BaseModel):
    name: str
    kind: Kind
    levels: list[Value] | None = Field(description="By descending frequency for a category; in order for an ordinal.")


class SchemaResponse(BaseModel):
    model: Literal["table", "classifier"]
    columns: list[ColumnInfo]
    label: str | None
    classes: list[Value] | None
    max_rows: int


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause and the remedy.")
    field: str = Field(description="Where in the request, such as rows[2].age.")
    code: ErrorCode = Field(description="The kind of error. Programs should test this, not `detail`.")


class RequestError(InputError):
    """A rejected request, with the path of the invalid `field` and the HTTP `status`.

    The default `code` follows from `status`, or else from whether `field` is a cell or an option.
    """

    def __init__(self, field: str, message: str, status: int = 422, code: ErrorCode | None = None) -> None:
        is_cell = field.startswith(("row.", "rows[", "history[", "prefix.", "passed."))
        default_code = ErrorCode.INVALID_VALUE if is_cell else ErrorCode.INVALID_OPTION
        super().__init__(message, code=code or ERROR_CODES_BY_STATUS.get(status, default_code))
        self.field, self.status = field, status


@contextmanager
def attribute_errors_to(field: str) -> Iterator[None]:
    """Convert an `InputError` raised in the block into a `RequestError` for `field`."""
    try:
        yield
    except RequestError:
        raise
    except InputError as error:
        raise RequestError(field, str(error), code=error.code) from error


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def handle_request_error(request: Request, error: RequestError) -> Response:
        return _make_error_response(error.status, error.field, str(error), code=error.code)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return _make_error_response(
                400, "body", f"This is not JSON: {first['ctx']['error']}, at character {first['loc'][1]}."
            )
        if isinstance(error.body, bytes):
            return _make_error_response(
                415, "Content-Type", "Send JSON, with the header Content-Type: application/json."
            )
        location = first["loc"][1:2] if first["loc"][1:2] == ("blanks",) else first["loc"][1:]  # drop the union's tag
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
        return _make_error_response(422, field.removeprefix(".") or "body", f"{first['msg']}.")

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        if error.status_code == 400:
            return _make_error_response(
                400, "body", "This is not JSON in UTF-8, or it nests too deeply, or a number is too long."
            )
        message = f"{error.detail}. POST /suggest, /fill, /verify or /classify; GET /schema, /health or /openapi.json."
        return _make_error_response(
            error.status_code, "method" if error.status_code == 405 else "path", message, error.headers
        )


def _make_error_response(
    status: int,
    field: str,
    message: str,
    headers: Mapping[str, str] | None = None,
    code: ErrorCode = ErrorCode.INVALID_REQUEST,
) -> Response:
    field, message = (_sanitize_text(text) for text in (field, message))
    body = ErrorResponse(detail=f"{field}: {message}", field=field, code=code)
    return Response(body.model_dump_json(), status, headers, "application/json")


def _sanitize_text(text: str) -> str:
    truncated = (
        text
        if len(text) <= MAX_MESSAGE_LENGTH
        else f"{text[: MAX_MESSAGE_LENGTH // 2]}...{text[-MAX_MESSAGE_LENGTH // 2 :]}"
    )
    return truncated.encode(errors="backslashreplace").decode()
