"""Options that several commands share. A parameter annotated with a dataclass expands to one option per field."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, is_dataclass, replace
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from itp.cli.outputs import check_writable_directory, make_numbered_paths, make_sibling_path
from itp.errors import ErrorCode, InputError

if TYPE_CHECKING:
    from itp.columns.frames import InputFrame
    from itp.columns.schema import Schema
    from itp.config import ModelConfig
    from itp.files import Table
    from itp.files.chunked import TableReader
    from itp.model import TableModel
    from itp.streaming.executor import ChunkMapper

KEY_OPTIONS = ("order", "entity")
StreamingDataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A table's path or URL, a database, a directory of Parquet files, or - for standard input."
    ),
]


class SectionedCommand(TyperCommand):
    """A command whose help has one section per option group. Typer's rich panels are slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def expand_option_groups(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Wrap `command` so that typer sees one parameter for each field of its dataclass parameters."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation for parameter in parameters if is_dataclass(parameter.annotation)
    }
    flat_parameters = [parameter for parameter in parameters if parameter.name not in groups]
    flat_parameters += [field for group in groups.values() for field in signature(group).parameters.values()]

    @wraps(command)
    def run_command(**options: Any) -> int | None:
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in signature(group).parameters})
        from itp.columns.schema import MAX_COLUMNS
        from itp.files.limits import limit_columns

        # A saved model ignores extra columns. A label and a group are not among the columns that are learned.
        max_columns = MAX_COLUMNS + bool(options.get("label")) + bool(options.get("group"))
        with limit_columns(None if options.get("model") else max_columns):
            return command(**options)

    run_command.__signature__ = Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command


def make_option(names: str, metavar: str | None, help_text: str, panel: str | None = None, **kwargs: Any) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=help_text, rich_help_panel=panel, **kwargs)


def _make_read_option(names: str, metavar: str | None, help_text: str, **kwargs: Any) -> Any:
    return make_option(names, metavar, help_text, "Reading (by default, found from the file)", **kwargs)


def _make_database_option(names: str, metavar: str, help_text: str) -> Any:
    return make_option(names, metavar, help_text, "Databases (a SQLite file, or a URL such as postgresql://host/db)")


def _make_column_option(names: str, metavar: str, help_text: str) -> Any:
    return make_option(names, metavar, help_text, "Columns (repeat the option for each)")


def _make_training_option(names: str, metavar: str | None, help_text: str, **kwargs: Any) -> Any:
    return make_option(names, metavar, help_text, "Learning", **kwargs)


DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="A table's path or URL, a database, or - for standard input.")
]
ModelPathOption = Annotated[
    str | None, make_option("--model", "M", "Use a model saved by itp fit, instead of learning.")
]
HighlightOption = Annotated[bool, make_option("--highlight", None, "Colour the changed cells of a workbook.")]
UpdateOption = Annotated[
    bool, make_option("--update", None, "Change the database table itself, by key, instead of writing a copy.")
]
ReferenceTableOption = Annotated[
    str | None, make_option("--reference-table", "NAME", "As --table, for OLD, which then defaults to DATA.")
]
JsonOption = Annotated[bool, make_option("--json", None, "Print JSON.")]
LostOption = Annotated[
    list[str] | None, make_option("--lost", "A,B", "Columns that DATA really lacks, where that looks like a rename.")
]
EstimateOption = Annotated[
    Literal["likely", "mean"],
    make_option("--estimate", "WHICH", "likely: a row that could really occur. mean: each cell's least squared error."),
]


@dataclass(kw_only=True)
class ColumnOptions:
    """The user's overrides of column kinds and missing-value codes."""

    kind: Annotated[
        list[str] | None,
        _make_column_option(
            "--kind", "COLUMN=KIND", "number, category, ordinal, date, text or id; or an order, 'size=S<M<L'."
        ),
    ] = None
    missing: Annotated[
        list[str] | None,
        _make_column_option("--missing", "COLUMN=CODE", "A code that means unknown, such as insulin=0."),
    ] = None

    def parse_kinds(self) -> dict[str, str | list[str]]:
        return {
            column: [level.strip() for level in kind.split("<")] if "<" in kind else kind.lower()
            for column, kind in parse_key_value_pairs(self.kind, "--kind", "COLUMN=KIND, such as zip=category")
        }

    def list_text_columns(self) -> list[str]:
        """Return the columns that the reader must not parse as numbers or dates."""
        return [column for column, kind in self.parse_kinds().items() if kind in ("text", "id")]

    def parse_missing_codes(self) -> dict[str, list[str]]:
        codes: dict[str, list[str]] = {}
        for column, code in parse_key_value_pairs(self.missing, "--missing", "COLUMN=CODE, such as insulin=0"):
            codes.setdefault(column, []).append(code)
        return codes

    def infer_schema(self, table: "Table | InputFrame") -> "Schema":
        """Infer the schema of `table`, even if it has no predictable column."""
        from itp.columns.frames import InputFrame
        from itp.columns.schema import Schema

        return Schema.infer_columns(
            InputFrame.from_data(table), kinds=self.parse_kinds(), missing=self.parse_missing_codes()
        )


@dataclass(kw_only=True)
class TrainingOptions(ColumnOptions):
    """Training options of all estimators. Omitted options are None, so the library's defaults apply."""

    effort: Annotated[
        Literal["quick", "normal", "best"] | None,
        _make_training_option("--effort", "LEVEL", "Time against accuracy: quick, normal (the default) or best."),
    ] = None
    seed: Annotated[
        int | None, _make_training_option("--seed", "N", "One seed gives one result; 0 by default.", min=0)
    ] = None
    device: Annotated[
        str | None, _make_training_option("--device", "NAME", "auto (the default), cpu, cuda or mps.")
    ] = None

    def to_kwargs(self) -> dict[str, Any]:
        """Return the specified options as keyword arguments for `TableModel` or an estimator."""
        kwargs: dict[str, Any] = {"effort": self.effort, "device": self.device, "random_state": self.seed}
        kwargs |= {"kinds": self.parse_kinds() or None, "missing": self.parse_missing_codes() or None}
        return {name: value for name, value in kwargs.items() if value is not None}


@dataclass(kw_only=True)
class ModelOptions(TrainingOptions):
    """Training options, plus those that only `TableModel` takes."""

    body: Annotated[
        Literal["mlp", "resnet", "transformer", "bars"] | None,
        _make_training_option(
            "--body", "NETWORK", "mlp, resnet (the default), transformer, or bars: a CNN on a drawing."
        ),
    ] = None
    order: Annotated[
        str | None,
        _make_training_option(
            "--order", "A,B", "The time columns; rows for the row order; none for independent rows. Default: auto."
        ),
    ] = None
    entity: Annotated[
        str | None,
        _make_training_option("--entity", "COLUMN", "The column that identifies each series, or none. Default: auto."),
    ] = None
    max_seconds: Annotated[
        float | None,
        _make_training_option("--max-seconds", "S", "A time limit for training. Results then vary between runs."),
    ] = None
    log_dir: Annotated[str | None, _make_training_option("--log-dir", "FOLDER", "Write TensorBoard logs there.")] = None

    def __post_init__(self) -> None:
        self.to_kwargs()
        if self.max_seconds is not None and not self.max_seconds > 0:
            raise InputError(
                f"--max-seconds must be above 0, not {self.max_seconds:g}.",
                code=ErrorCode.INVALID_OPTION,
                option="max_seconds",
            )
        if self.log_dir is not None:
            check_writable_directory(self.log_dir)

    def to_kwargs(self) -> dict[str, Any]:
        """Return the specified options as keyword arguments for `TableModel`."""
        kwargs = {name: getattr(self, name) for name in ("body", "max_seconds", "log_dir")} | {"progress": True}
        keys = {name: None if value == "none" else value for name in KEY_OPTIONS if (value := getattr(self, name))}
        return super().to_kwargs() | {name: value for name, value in kwargs.items() if value is not None} | keys

    def to_config(self) -> "ModelConfig":
        from itp.config import ModelConfig

        return ModelConfig(**self.to_kwargs())

    def load_model(self, path: str) -> "TableModel":
        """Load a saved model and apply these options."""
        from itp.model import load

        return self.configure_model(load(path))

    def configure_model(self, model: "TableModel") -> "TableModel":
        """Return `model` with these options, rejecting any that only apply at fit."""
        for name in ("kind", "body", *KEY_OPTIONS):
            if getattr(self, name):
                raise InputError(
                    f"--{name} cannot change a saved model. Give it to itp fit, or leave out --model.",
                    code=ErrorCode.INVALID_OPTION,
                )
        from itp.model import build_model

        state = model.state
        state.schema = state.schema.add_missing_codes(self.parse_missing_codes())
        return build_model(state, replace(replace(state.config, **self.to_kwargs()), missing=None))


@dataclass(kw_only=True)
class ReadOptions:
    """Options for `read_table`. Omitted options are None, and are inferred from the file."""

    sheet: Annotated[
        str | None, _make_read_option("--sheet", "NAME", "A workbook's sheet: its name, or its index from 1.")
    ] = None
    header: Annotated[
        int | None, _make_read_option("--header", "ROW", "The header's row from 1; 0 for none.", min=0)
    ] = None
    encoding: Annotated[str | None, _make_read_option("--encoding", "NAME", "Such as cp1251 or shift_jis.")] = None
    delimiter: Annotated[str | None, _make_read_option("--delimiter", "CHAR", "The field delimiter, or tab.")] = None
    decimal: Annotated[Literal[".", ","] | None, _make_read_option("--decimal", "MARK", "The decimal mark: . or ,")] = (
        None
    )
    day_first: Annotated[
        bool | None, _make_read_option("--day-first/--month-first", None, "How to read 01/02/2024.", show_default=False)
    ] = None
    table: Annotated[
        str | None, _make_database_option("--table", "NAME", "A table or view. Default: the only table.")
    ] = None
    query: Annotated[str | None, _make_database_option("--query", "SQL", "A SELECT statement, instead.")] = None
    key: Annotated[
        list[str] | None,
        _make_database_option("--key", "COLUMN", "Identifies a row; repeat for several. Default: the primary key."),
    ] = None

    def replace_table(self, table: str | None) -> "ReadOptions":
        """Return the options for a command's second input, which shares no table, query or key with the first."""
        return replace(self, table=table, query=None, key=None)

    def make_output_names(self, source: str, label: str, numbers: Sequence[int] = ()) -> list[str]:
        """Return unused default outputs for edited copies of `source`: files next to it, or tables in its database."""
        from itp.files import annotate_read_errors
        from itp.files.database import is_database

        if not is_database(source):
            name = make_sibling_path(source, label, numbers=numbers)
            return make_numbered_paths(name, numbers) or [name]
        from itp.files.database.snapshot import make_table_names, open_database

        with annotate_read_errors(source):
            return make_table_names(open_database(source), self.table, self.query, label, numbers)

    def read_table(self, source: str, column_options: ColumnOptions | None = None) -> "Table":
        from itp.files import read_table

        text_columns = column_options.list_text_columns() if column_options else []
        return read_table(source, **vars(self), text_columns=text_columns)


def parse_column_names(items: list[str] | None, known_names: Sequence[Any]) -> list[Any]:
    """Resolve a repeatable, comma-separated option. An item that is itself a column name is not split."""
    from itp.columns.frames import ColumnLookup

    names = ColumnLookup(known_names)
    parts = [part for item in items or [] for part in (item.split(",") if names.find_index(item) is None else [item])]
    return [known_names[names.get_index(part)] for part in parts]


def resolve_lost_columns(items: list[str] | None, table: "Table", known_names: Sequence[Any]) -> list[Any]:
    """Resolve `--lost`. Raises `InputError` if one of its columns has values, which would be overwritten."""
    from itp.columns.frames import ColumnLookup

    lost, present = parse_column_names(items, known_names), ColumnLookup(list(table.frame.columns))
    for name in lost:
        if (column_index := present.find_index(name)) is not None and table.frame.iloc[:, column_index].notna().any():
            raise InputError(
                f"--lost names {name!r}, but the table has that column, with values.",
                code=ErrorCode.INVALID_OPTION,
                column=name,
                option="lost",
            )
    return lost


def parse_key_value_pairs(items: list[str] | None, option_name: str, expected_format: str) -> list[tuple[str, str]]:
    """Split each COLUMN=VALUE at its last equals sign, because a column name may contain one."""
    split = [item.rpartition("=") for item in items or []]
    for column, separator, value in split:
        if not column.strip() or not value.strip():
            raise InputError(
                f"{option_name} takes {expected_format}, not {column + separator + value!r}.",
                code=ErrorCode.INVALID_OPTION,
            )
    return [(column.strip(), value.strip()) for column, _, value in split]


SchedulerOption = Annotated[
    str | None, make_option("--scheduler", "ADDRESS", "Spread a long table over this Dask cluster.")
]


def open_input(
    source: str, read_options: ReadOptions, column_options: ColumnOptions
) -> AbstractContextManager["TableReader"]:
    from itp.files.chunked import open_table

    return open_table(source, **vars(read_options), text_columns=column_options.list_text_columns())


def resolve_lost_columns_in_file(file: "TableReader", items: list[str] | None, names: list[Any]) -> list[Any] | None:
    """Return the columns named by `--lost`, after checking that no chunk has a value in them."""
    lost = None
    for chunk in file.iter_chunks() if items else ():
        lost = resolve_lost_columns(items, chunk.to_table(), names)
    return lost


def connect_scheduler(scheduler: str | None) -> AbstractContextManager["ChunkMapper"]:
    """Connect to the Dask scheduler, if any. Call it before reading, so that a wrong address fails early."""
    from itp.streaming.executor import open_executor

    return open_executor(scheduler)
