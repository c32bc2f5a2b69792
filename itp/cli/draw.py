"""The `itp draw` command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from itp.cli.options import DataArgument, ReadOptions, TrainingOptions, make_option
from itp.cli.outputs import check_writable_directory, make_sibling_path
from itp.errors import ErrorCode, InputError, needs_extra
from itp.reporting.formatting import format_count
from itp.reporting.terminal import Reporter

if TYPE_CHECKING:
    from itp.columns.frames import InputFrame
    from itp.files import Table


def draw(
    data: DataArgument,
    read_options: ReadOptions,
    training_options: TrainingOptions,
    output: Annotated[
        str | None, make_option("-o --output", "DIR", "A new or empty folder. Default: beside DATA, as data.images.")
    ] = None,
    encoder: Annotated[
        Literal["bars", "bie", "distance", "deepinsight", "fotomics", "igtd", "tinto"],
        make_option("--encoder", "NAME", "bars, bie, distance, deepinsight, fotomics, igtd or tinto."),
    ] = "bars",
    size: Annotated[
        str | None,
        make_option("--size", "PIXELS", "A side, or WIDTHxHEIGHT. Default: 224 for bars, 64 for the others."),
    ] = None,
    bar_rows: Annotated[
        int | None, make_option("--bar-rows", "N", "Rows of bars. Default: one, or as few as the table needs.", min=1)
    ] = None,
    augment: Annotated[int, make_option("--augment", "K", "Distorted copies of each image.", min=0, max=9)] = 0,
    label: Annotated[
        str | None, make_option("--label", "COLUMN", "Leave it out of the images, and sort them into folders by it.")
    ] = None,
    limit: Annotated[
        int | None, make_option("--limit", "N", "Draw the first N rows only. All rows still set the scale.", min=1)
    ] = None,
) -> None:
    """Draw each row as an image, with a legend and an index."""
    if data == "-" and output is None:
        raise InputError("Name the folder with -o.", code=ErrorCode.INVALID_OPTION)
    if bar_rows and encoder != "bars":
        raise InputError(
            f"--bar-rows does not go with --encoder {encoder}. Leave out one of them.", code=ErrorCode.INVALID_OPTION
        )
    output = output or make_sibling_path(data, "images", suffix="")
    output_directory = _check_empty_directory(output)
    options = {name: value for name, value in {"size": size and _parse_size(size), "rows": bar_rows}.items() if value}
    table = read_options.read_table(data, training_options)
    import numpy as np

    with needs_extra("vision"):
        from itp.images.layouts import fit_drawing
        from itp.vision.export import MAX_LABEL_DIRECTORIES, export_images
    from itp.columns.schema import Schema
    from itp.config import ModelConfig
    from itp.vision.preprocessor import Preprocessor

    settings = ModelConfig(**training_options.to_kwargs(), progress=True)
    rows, label, column_options = _drop_label_column(
        table, label, {"kinds": training_options.parse_kinds(), "missing": training_options.parse_missing_codes()}
    )
    features = Preprocessor.fit(Schema.infer_predictable(rows, **column_options), rows, settings)
    matrix, observed = features.transform(rows), np.flatnonzero(~table.totals)
    drawing = fit_drawing(encoder, matrix[observed], seed=training_options.seed or 0, **options)
    row_indices = observed[:limit]
    index = _build_image_index(table, row_indices.tolist(), label, training_options)
    try:
        class_directory_count = export_images(
            output_directory, features, drawing, matrix[row_indices], index, augment, training_options.seed or 0
        )
    except OSError as error:
        raise InputError(f"Cannot write in {output}: {error.strerror}.", code=ErrorCode.UNWRITABLE_OUTPUT) from error

    reporter, schema = Reporter(), features.schema
    feature_summary = f"{format_count(len(features), 'feature')} from {format_count(len(schema.modelled), 'column')}"
    reporter.print_text(
        f"Drew {format_count(len(row_indices), 'row')} at {drawing.width} x {drawing.height}: {feature_summary}.",
        "bold",
    )
    if unused := [f"{column.name} ({column.kind})" for column in schema.columns if column not in schema.modelled]:
        reporter.print_list([f"Not drawn: {unused[0]}", *unused[1:]], indent=2)
    if label is not None:
        sorting = (
            f"Sorted into {format_count(class_directory_count, 'folder')}"
            if class_directory_count
            else f"With over {MAX_LABEL_DIRECTORIES} values, not sorted"
        )
        reporter.print_text(f"{sorting} by {label}.", indent=2)
    image_count = len(row_indices) * (1 + augment)
    reporter.print_heading(
        f"Wrote {format_count(image_count, 'image')}, index.csv, legend.svg and legend.csv in {output}"
    )


def _check_empty_directory(path: str) -> Path:
    """Return `path` if it is a new or empty directory. Images from an earlier run would mix with new ones."""
    if path == "-":
        raise InputError("Images cannot go to standard output. Name a folder with -o.", code=ErrorCode.INVALID_OPTION)
    check_writable_directory(path)
    output_directory = Path(path).expanduser()
    if output_directory.exists() and any(not item.name.startswith(".") for item in output_directory.iterdir()):
        raise InputError(
            f"The folder {path} is not empty. Name a new or empty one with -o.", code=ErrorCode.UNWRITABLE_OUTPUT
        )
    return output_directory


def _parse_size(size: str) -> tuple[int, int]:
    """Parse "64" or "640x480" to (height, width)."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX]\s*(\d{1,9})\s*)?", size)):
        raise InputError(
            f"--size takes a side or WIDTHxHEIGHT, such as 64 or 640x480, not {size!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="size",
        )
    return int(match[2] or match[1]), int(match[1])


def _drop_label_column(
    table: "Table", label: str | None, column_options: dict[str, Any]
) -> tuple["InputFrame", Any, dict[str, Any]]:
    """Return the other columns, the label's exact name, and `column_options` without the label's entries."""
    from itp.columns.frames import ColumnLookup, InputFrame

    rows, names = InputFrame.from_data(table), ColumnLookup(list(table.frame.columns))
    if label is None:
        return rows, None, column_options
    label_index = names.get_index(label, "--label")
    kept_indices = [column_index for column_index in range(rows.frame.shape[1]) if column_index != label_index]
    if not kept_indices:
        raise InputError(
            "The table has no column besides its label, so there is nothing to draw.", code=ErrorCode.EMPTY_TABLE
        )
    masks = {name: getattr(rows, name)[:, kept_indices] for name in ("unknown", "locked", "void")}
    column_options = {
        key: {name: setting for name, setting in by_column.items() if names.find_index(name) != label_index}
        for key, by_column in column_options.items()
    }
    return (
        replace(rows, frame=rows.frame.iloc[:, kept_indices], **masks),
        table.frame.columns[label_index],
        column_options,
    )


def _build_image_index(table: "Table", row_indices: list[int], label: Any, training_options: TrainingOptions) -> Any:
    """Return a frame with each drawn row's number from 1, its address in the file, and its label."""
    import pandas as pd

    from itp.columns.frames import ColumnLookup
    from itp.estimators.model_selection import extract_label_levels

    index = pd.DataFrame(
        {"row": [row + 1 for row in row_indices], "where": [table.address(row) for row in row_indices]}
    )
    if label is None:
        return index
    names = ColumnLookup([label])
    codes: list[Any] = [
        code
        for name, column_codes in training_options.parse_missing_codes().items()
        if names.find_index(name) is not None
        for code in column_codes
    ]
    levels = extract_label_levels(table, label, codes).iloc[row_indices]
    return index.assign(label=["" if level is None else str(level) for level in levels])
