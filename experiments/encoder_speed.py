"""Measure rows per second of each image encoder and of TINTOlib's (pip install TINTOlib), at equal image sizes."""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import itp
from experiments.cli import add_max_rows_option, add_seed_option, format_markdown, parse_positive_int
from experiments.datasets import read_sample, select_supported_columns

REPEAT_COUNT = 3  # itp's runs are short, so their median is used


def get_encoder_pairs(feature_count: int, side: int) -> dict[str, tuple[dict[str, Any], str, dict[str, Any]]]:
    """Return, by encoder name: itp's options, the TINTOlib class and its options. Neither upsamples the image."""
    grid_column_count = math.ceil(feature_count**0.5)
    grid_row_count = math.ceil(feature_count / grid_column_count)
    return {
        "bars": ({"size": feature_count}, "barGraph.BarGraph", {}),  # TINTOlib's closest equivalent
        "bie": ({"size": (feature_count, 32)}, "bie.BIE", {}),
        "distance": ({"size": feature_count}, "distanceMatrix.DistanceMatrix", {}),
        "deepinsight": ({"size": side, "grid": side}, "deepInsight.DeepInsight", {"image_dim": side}),
        "fotomics": ({"size": side, "grid": side}, "fotomics.Fotomics", {"image_dim": side}),
        "igtd": (
            {"size": (grid_row_count, grid_column_count)},
            "igtd.IGTD",
            {"scale": [grid_row_count, grid_column_count]},
        ),
        "tinto": ({"size": side, "grid": side}, "tinto.TINTO", {"pixels": side, "blur": True}),
    }


def compare_encoder(name: str, frame: pd.DataFrame, options: argparse.Namespace) -> dict[str, Any]:
    import cv2

    from itp.vision.encoders import ENCODERS

    itp_options, baseline_path, baseline_options = get_encoder_pairs(frame.shape[1], options.side)[name]
    module, _, class_name = baseline_path.partition(".")
    baseline = getattr(import_module(f"TINTOlib.{module}"), class_name)(problem="classification", **baseline_options)
    encoder, labelled = ENCODERS[name](**itp_options), frame.assign(**{"the label": 0})
    clock = time.process_time if options.cpu else time.perf_counter

    def time_call(function: Callable[[], Any], repeat_count: int = 1) -> float:
        intervals = [(clock(), function(), clock())[::2] for _ in range(repeat_count)]
        return float(np.median(np.diff(intervals)))

    with tempfile.TemporaryDirectory() as baseline_directory, tempfile.TemporaryDirectory() as itp_directory:

        def write_files() -> None:
            for row, image in enumerate(encoder.transform(frame)):
                cv2.imwrite(f"{itp_directory}/{row}.png", image)

        fit_seconds, transform_seconds = (
            time_call(lambda: encoder.fit(frame), REPEAT_COUNT),
            time_call(lambda: encoder.transform(frame), REPEAT_COUNT),
        )
        write_seconds = time_call(write_files)
        baseline_fit_seconds, baseline_transform_seconds = (
            time_call(lambda: baseline.fit(labelled)),
            time_call(lambda: baseline.transform(labelled, baseline_directory)),
        )
        shapes = [
            np.asarray(cv2.imread(str(next(Path(directory).rglob("*.png"))))).shape
            for directory in (itp_directory, baseline_directory)
        ]
    if shapes[0] != shapes[1]:
        raise itp.InputError(f"The {name} images have shape {shapes[0]} in itp and {shapes[1]} in TINTOlib.")
    return {
        "image": f"{shapes[0][0]} x {shapes[0][1]}",
        "itp, rows/s": f"{len(frame) / transform_seconds:,.0f}",
        "TINTOlib, rows/s": f"{len(frame) / baseline_transform_seconds:,.0f}",
        "ratio": baseline_transform_seconds / transform_seconds,
        "with fitting": (baseline_fit_seconds + baseline_transform_seconds) / (fit_seconds + transform_seconds),
        "both to PNG files": baseline_transform_seconds / write_seconds,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="a CSV file; only its numeric columns and complete rows are used")
    parser.add_argument(
        "--side", type=parse_positive_int, default=20, help="the image size in pixels, if configurable (default: 20)"
    )
    parser.add_argument("--cpu", action="store_true", help="measure CPU time instead of wall time")
    add_max_rows_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    try:
        import_module("TINTOlib")
    except ModuleNotFoundError:
        raise itp.InputError("This comparison requires TINTOlib. Run: pip install TINTOlib") from None
    frame = select_supported_columns(read_sample(options.table, options.max_rows, options.seed))
    frame = frame.select_dtypes("number").dropna().reset_index(drop=True)
    if frame.shape[1] < 3 or frame.empty:
        raise itp.InputError("TINTOlib needs at least three columns of numbers, and rows without gaps.")
    metrics = {name: compare_encoder(name, frame, options) for name in get_encoder_pairs(1, 1)}
    print(f"{len(frame):,} rows x {frame.shape[1]} columns\n")
    print(format_markdown(pd.DataFrame(metrics).T.rename_axis("encoder"), decimals=1))
    return 0
