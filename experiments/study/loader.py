"""Expands a study file into its trials. All errors in the file are reported before any trial starts."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from experiments.study.base import Study, parse_axes
from experiments.study.classification.config import ClassifierStudy
from experiments.study.masked_cells import MaskedCellStudy
from experiments.study.series import SeriesStudy
from itp import InputError
from synth.validation import match_choice

STUDY_TYPES: dict[str, Callable[[Path], Study]] = {
    "cells": MaskedCellStudy,
    "classify": ClassifierStudy,
    "series": SeriesStudy,
}


def read_study(path: Path, data_directory: Path | None = None) -> Study:
    """Read the study at `path`. Its tables are in `data_directory`, by default the directory of `path`."""
    with _prefix_errors(str(path)):
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        study = STUDY_TYPES[match_choice(document.pop("kind", "cells"), STUDY_TYPES, "kind")](
            data_directory or path.parent
        )
        grids = document.pop("grid", [{}])
        if not grids or not isinstance(grids, list) or not all(isinstance(grid, dict) for grid in grids):
            raise InputError("Begin each grid with [[grid]], in double brackets.")
        shared = parse_axes(document, study.parsers)
    for grid_number, grid in enumerate(grids, 1):
        with _prefix_errors(f"{path}, grid {grid_number}" if grid else str(path)):
            axes = shared | parse_axes(grid, study.parsers)
            study.trials += [
                study.make_trial(dict(zip(axes, values, strict=True))) for values in product(*axes.values())
            ]
    study.trials = list(dict.fromkeys(study.trials))
    return study


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"{location}: {error}") from error
