"""`fill`, `recover` and `verify`: fit and predict in one call. A fit for one known task is faster and more accurate."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from itp.columns.frames import InputFrame, to_name_list
from itp.columns.schema import AlignedTable
from itp.config import ModelConfig, ModelSettings
from itp.engine.rules.lookup import build_key_lookups, find_key_pairs
from itp.engine.training_config import get_max_training_rows
from itp.errors import check_choice
from itp.model import TableModel, build_model
from itp.tasks import fitting
from itp.tasks.dask_frames import check_dask_options, collect_training_rows, is_dask_frame
from itp.tasks.fill import ESTIMATES, find_lost_columns
from itp.tasks.request import BlankPolicy, Completion, check_min_confidence
from itp.tasks.verify import ObservedTable, Report, fit_and_verify


def fill(
    rows: Any,
    mask: Any = None,
    blanks: BlankPolicy = "auto",
    estimate: str = "likely",
    allow_empty: bool = True,
    reference: Any = None,
    only: Iterable[Any] | None = None,
    min_confidence: float = 0.0,
    **settings: Unpack[ModelSettings],
) -> Any:
    """Fit a table, and return a copy with its masked cells and gaps filled.

    Parameters
    ----------
    rows : DataFrame, ndarray, list of dict or Table
        The table to fill. It is not modified. A Dask DataFrame is fitted at once, and filled lazily.
    mask : boolean DataFrame or list of column names, optional
        Cells to predict. A "?" and a `missing` code are masked too.
    blanks : {"auto", "keep", "fill"} or dict, default="auto"
        Whether a blank stays empty or is filled, for the table or by column. "auto" decides for each cell.
    estimate : {"likely", "mean"}, default="likely"
        "likely" gives a jointly plausible row; "mean" minimises each cell's squared error.
    allow_empty : bool, default=True
        If False, a masked cell gets a value even where empty is more probable.
    reference : DataFrame, ndarray, list of dict or Table, optional
        Rows to fit instead of `rows`.
    only : list of column names, optional
        The columns to fill. The default is all.
    min_confidence : float, default=0
        A cell stays blank if the probability of its answer is lower. For a number or a date, that is the
        probability of the exact written value.
    **settings
        The parameters of `TableModel`, such as `effort`, `kinds` and `missing`.

    Returns
    -------
    DataFrame, ndarray or list of dict
        The filled rows, of the same type as `rows`. A `Table` gives a pandas DataFrame.

    Raises
    ------
    InputError
        If an argument is invalid, or no column can be modelled.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Rome"] * 20, "country": ["France", "Italy"] * 20})
    >>> rows.loc[0, "country"] = "?"
    >>> itp.fill(rows, effort="quick").loc[0, "country"]
    'France'
    """
    check_choice("estimate", estimate, ESTIMATES)
    check_min_confidence(min_confidence)
    config, only = ModelConfig(**settings), None if only is None else to_name_list(only)
    if is_dask_frame(rows):
        check_dask_options(mask, reference)
        frame, config, is_sample = collect_training_rows(rows, config)
        # A sample may lack all gaps of a column, so every column is trained.
        model = (
            fit_general_model(frame, config, mask) if is_sample else fit_fill_model(frame, config, mask, blanks, only)
        )
    else:
        rows = InputFrame.from_data(rows)
        model = (
            fit_fill_model(rows, config, mask, blanks, only)
            if reference is None
            else fit_general_model(reference, config)
        )
    return model.fill(rows, mask, blanks, estimate, allow_empty, reference, only, min_confidence)


def recover(
    rows: Any, reference: Any, estimate: str = "likely", lost: Iterable[Any] = (), **settings: Unpack[ModelSettings]
) -> Completion:
    """Fit `reference`, and restore its columns that are absent or entirely blank in `rows`.

    Parameters
    ----------
    rows : DataFrame, ndarray, list of dict or Table
        The table that lacks columns. It is not modified.
    reference : DataFrame, ndarray, list of dict or Table
        Similar rows that have those columns, such as an older copy of the table.
    estimate : {"likely", "mean"}, default="likely"
        As in `fill`.
    lost : list of column names, optional
        Columns that are known to be absent, where their absence would otherwise be reported as a rename.
    **settings
        The parameters of `TableModel`, such as `effort`, `kinds` and `missing`.

    Returns
    -------
    Completion
        The rows in `frame`, and the result for each column in `outcomes`. An unpredictable column stays blank.

    Raises
    ------
    InputError
        If an argument is invalid, or a column appears to be renamed.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> reference = pd.DataFrame({"city": ["Lyon", "Rome"] * 20, "country": ["France", "Italy"] * 20})
    >>> itp.recover(reference[["city"]][:2], reference, effort="quick").frame["country"].tolist()
    ['France', 'Italy']
    """
    check_choice("estimate", estimate, ESTIMATES)
    config, rows, lost = ModelConfig(**settings), InputFrame.from_data(rows), to_name_list(lost)
    return fit_recovery_model(rows, reference, config, lost).recover(rows, estimate, lost=lost)


def verify(rows: Any, mask: Any = None, reference: Any = None, **settings: Unpack[ModelSettings]) -> Report:
    """Fit a table, and find its wrong cells and rows. Each cell is scored by an engine that did not train on its row.

    Parameters
    ----------
    rows : DataFrame, ndarray, list of dict or Table
        The table to verify. It is not modified.
    mask : boolean DataFrame or list of column names, optional
        Cells that are neither verified nor used as evidence.
    reference : DataFrame, ndarray, list of dict or Table, optional
        Correct rows to fit instead of `rows`. Whole columns are then checked against them too.
    **settings
        The parameters of `TableModel`, such as `effort`, `kinds` and `missing`.

    Returns
    -------
    Report
        Each cell's error probability, and the findings with their reasons and suggested repairs.

    Raises
    ------
    InputError
        If an argument is invalid, or no column can be modelled.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Rome"] * 50, "country": ["France", "Italy"] * 50})
    >>> rows.loc[0, "country"] = "Frnace"
    >>> itp.verify(rows, effort="quick").repaired(0.5).loc[0, "country"]
    'France'
    """
    config = ModelConfig(**settings)
    if reference is None:
        return verify_table(rows, mask, config)
    rows = InputFrame.from_data(rows)
    return fitting.fit_batch_verifier(reference, mask, config).verify_table(rows)


def verify_table(data: Any, mask: Any, config: ModelConfig) -> Report:
    rows = InputFrame.from_data(data)
    schema, aligned = fitting.encode_training_data(rows, mask, config)
    return fit_and_verify(ObservedTable.from_rows(schema, rows, aligned, mask), config)


def fit_general_model(rows: Any, config: ModelConfig, mask: Any = None) -> TableModel:
    """Fit as `TableModel.fit` does, but without a verifier or redaction. The model cannot be saved."""
    schema, aligned = fitting.encode_training_data(rows, mask, config)
    return build_model(fitting.fit_general(schema, aligned, config), config)


def fit_fill_model(
    rows: Any, config: ModelConfig, mask: Any = None, blanks: BlankPolicy = "auto", only: Iterable[Any] | None = None
) -> TableModel:
    """Fit a model for the gaps of `rows`. It holds rows, so it cannot be saved."""
    schema, aligned = fitting.encode_training_data(rows, mask, config)
    return build_model(add_key_lookups(fitting.fit_for_fill(schema, aligned, config, blanks, only), aligned))


def add_key_lookups(state: fitting.FittedState, aligned: AlignedTable) -> fitting.FittedState:
    """Return `state` with the look-ups by id of its training rows `aligned`. It then cannot be saved."""
    schema, config = state.schema, state.config
    is_sampled = len(aligned.cells) > get_max_training_rows(len(schema.modelled))
    pairs = [] if "rules" in config.without else find_key_pairs(schema, aligned, ids_only=not is_sampled)
    return replace(state, engine=state.engine.add_key_lookups(build_key_lookups(pairs, [aligned])))


def fit_recovery_model(rows: InputFrame, reference: Any, config: ModelConfig, lost: Iterable[Any] = ()) -> TableModel:
    """Fit a model of `reference` for the columns that `rows` lack. It holds rows, so it cannot be saved."""
    schema, aligned = fitting.encode_training_data(reference, None, config)
    names = find_lost_columns(schema, rows, list(lost))
    targets = np.array([column.name in names for column in schema.modelled])
    return build_model(fitting.fit_for_recovery(schema, aligned, config, targets))
