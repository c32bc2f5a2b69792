"""Export rows as a directory of PNG files, with an index and a legend in CSV and SVG."""

import re
from collections.abc import Iterable
from functools import partial
from html import escape
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from itp.engine.runtime import run_parallel
from itp.errors import needs_extra
from itp.files import write_frame
from itp.images import BarDrawing, Drawing
from itp.images.augment import augment
from itp.vision.preprocessor import VALUE_FEATURE, Preprocessor

with needs_extra("vision"):
    import cv2

BOX_COLUMNS = ["top", "left", "bottom", "right"]
MAP_SIZE, MARGIN, LINE_HEIGHT, KEY_WIDTH = 512, 16, 20, 640  # SVG user units
DEFAULT_COLOUR = "#8c96a3"
MAX_LABEL_DIRECTORIES = 200
BATCH_BYTES = 2**23
UNLABELLED_DIRECTORY = "unlabelled"
_RESERVED_NAMES = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)  # Windows device names


def make_legend_table(features: Preprocessor, drawing: Drawing) -> pd.DataFrame:
    """Return one row per feature, with its value range and bounding box.

    `low` and `high` are the values drawn as 0 and 1. `bottom` and `right` are exclusive.
    """
    columns = features.schema.modelled
    bounds = [
        [columns[j].format_value(bound) for bound in features.ranges[j]] if code == VALUE_FEATURE else ["no", "yes"]
        for j, code in zip(features.column_indices, features.feature_codes, strict=True)
    ]
    table = pd.DataFrame(
        {"number": np.arange(len(features)) + 1, "feature": features.names, "column": features.columns}
    )
    table[["low", "high"]], table[BOX_COLUMNS] = bounds, drawing.get_bounding_boxes()
    if isinstance(drawing, BarDrawing):
        table["colour"] = [f"#{colour.tobytes().hex()}" for colour in drawing.colours]
    return table


def render_legend_svg(table: pd.DataFrame, drawing: Drawing) -> str:
    """Return an SVG of the image layout with numbered bounding boxes, next to the list of features."""
    scale, key_left = MAP_SIZE / max(drawing.height, drawing.width), MAP_SIZE + 2 * MARGIN
    table = table if "colour" in table else table.assign(colour=DEFAULT_COLOUR)
    elements = [_render_rect(MARGIN, MARGIN, drawing.width * scale, drawing.height * scale, "white", "black")]
    number_labels = []
    for _, group in table.groupby(BOX_COLUMNS):
        top, left, bottom, right = group[BOX_COLUMNS].to_numpy()[0] * scale + MARGIN
        elements.append(_render_rect(left, top, right - left, bottom - top, group["colour"].iloc[0], "white"))
        font_size = float(np.clip(0.55 * min(right - left, bottom - top), 4, 13))
        style = (
            f'text-anchor="middle" font-size="{font_size:g}" stroke="white" stroke-width="0.25em" paint-order="stroke"'
        )
        number_labels.append(
            _render_text(
                (left + right) / 2, (top + bottom) / 2 + font_size / 3, ",".join(map(str, group["number"])), style
            )
        )
    for index, row in enumerate(table.to_dict("records")):
        range_text = "" if (row["low"], row["high"]) == ("no", "yes") else f": {row['low']} to {row['high']}"
        elements.append(_render_rect(key_left, MARGIN + index * LINE_HEIGHT, 14, 14, row["colour"], "none"))
        elements.append(
            _render_text(
                key_left + LINE_HEIGHT,
                MARGIN + index * LINE_HEIGHT + 12,
                f"{row['number']}. {row['feature']}{range_text}",
            )
        )
    width, height = key_left + KEY_WIDTH, round(max(drawing.height * scale, len(table) * LINE_HEIGHT)) + 2 * MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
            'font-size="13">',
            _render_rect(0, 0, width, height, "white", "none"),
            *elements,
            *number_labels,
            "</svg>\n",
        ]
    )


def _render_rect(x: float, y: float, width: float, height: float, fill: str, stroke: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}" stroke="{stroke}"/>'


def _render_text(x: float, y: float, text: str, style: str = "") -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)  # XML forbids control codes
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(printable)}</text>'


def export_images(
    output_directory: Path,
    features: Preprocessor,
    drawing: Drawing,
    matrix: np.ndarray,
    index: pd.DataFrame,
    copy_count: int,
    seed: int,
) -> int:
    """Write the images, legend and index to `output_directory`; return the number of label directories.

    `index` has one row per image, with a `row` column and an optional `label` column.
    """
    labels = index["label"].tolist() if "label" in index else []
    label_directories = make_directory_names(labels) if len(set(labels)) <= MAX_LABEL_DIRECTORIES else {}
    for subdirectory in ("", *label_directories.values()):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    stems = index["row"].astype(str).str.zfill(len(str(index["row"].max())))
    stems = index["label"].map(label_directories) + "/" + stems if label_directories else stems
    file_names = [
        (stems + (f"-a{copy_index}.png" if copy_index else ".png")).tolist() for copy_index in range(copy_count + 1)
    ]

    def write_batch(batch: slice) -> None:
        originals, rng = drawing.render_images(matrix[batch]), np.random.default_rng([seed, batch.start])
        for copy_index, names in enumerate(file_names):
            for name, image in zip(names[batch], augment(originals, rng) if copy_index else originals, strict=True):
                with (output_directory / name).open("xb") as file:
                    file.write(cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data)

    batch_size = max(BATCH_BYTES // (drawing.height * drawing.width * 3), 1)
    run_parallel(
        [partial(write_batch, slice(start, start + batch_size)) for start in range(0, len(matrix), batch_size)]
    )
    table = make_legend_table(features, drawing)
    write_frame(table, output_directory / "legend.csv")
    (output_directory / "legend.svg").write_text(render_legend_svg(table, drawing), "utf-8")
    # Written last, so that the presence of index.csv marks a complete export.
    file_index = pd.concat(
        index.assign(file=names, copy=copy_index) for copy_index, names in enumerate(file_names)
    ).sort_index(kind="stable")
    write_frame(file_index[["file", *index.columns, "copy"]], output_directory / "index.csv")
    return len(label_directories)


def make_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to a portable directory name that is unique on case-insensitive file systems."""
    names: dict[str, str] = {}
    used_names = set()
    for label in sorted(set(labels)):
        escaped = (
            label.replace("<", " lt ")
            .replace(">", " gt ")
            .replace("=", " eq ")
            .replace("-", " minus ", label[:1] == "-")
        )
        stem = re.sub(r"[^\w-]+", "_", escaped)[:50].strip("_-") or ("label" if label else UNLABELLED_DIRECTORY)
        stem += "_" * bool(_RESERVED_NAMES.fullmatch(stem))
        candidates = (f"{stem}_{suffix}" if suffix > 1 else stem for suffix in count(1))
        names[label] = next(name for name in candidates if name.casefold() not in used_names)
        used_names.add(names[label].casefold())
    return names
