"""Fill a Dask DataFrame lazily, partition by partition, and collect its training rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from itp.columns.encoding import CategoryColumn, Column
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.columns.series import RawColumn
from itp.config import AUTO, ModelConfig
from itp.engine.experts.series import SERIES_GENERATOR
from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.tasks.fitting import FittedState


def is_dask_frame(rows: Any) -> bool:
    return hasattr(type(rows), "map_partitions")  # without importing Dask


def check_dask_options(mask: Any, reference: Any) -> None:
    """Reject the options that cannot be applied to each partition separately."""
    if not (mask is None or isinstance(mask, str | int | list | tuple | set | pd.Index)):
        message = 'For a Dask DataFrame, mask must be a list of column names. Mark single cells with "?".'
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="mask")
    if reference is not None:
        message = "reference cannot be used with a Dask DataFrame. Fit a TableModel on it, and call its fill."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="reference")


def collect_training_rows(rows: Any, config: ModelConfig) -> tuple[pd.DataFrame, ModelConfig, bool]:
    """Compute all `rows` if they fit in memory, else a sample. Also return its settings, and whether it is a sample."""
    row_count, column_count = len(rows), len(rows.columns)
    if row_count * column_count <= limits.SERIES_CELLS:
        return rows.compute(), config, False
    if config.order not in (AUTO, None) or config.entity not in (AUTO, None):
        raise InputError(
            f"order and entity need the whole table in memory, which is limited to {limits.SERIES_CELLS:,} cells. "
            "Split the frame by entity, or pass order=None.",
            code=ErrorCode.LIMIT_EXCEEDED,
            option="order",
        )
    fraction = min(limits.SAMPLE_ROWS, limits.SAMPLE_CELLS // column_count, row_count) / row_count
    return rows.sample(frac=fraction, random_state=0).compute(), replace(config, order=None, entity=AUTO), True


def fill_partitions(state: FittedState, rows: Any, mask: Any, fill: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
    """Return the Dask DataFrame that applies `fill`, which uses the model `state`, to `rows`. Nothing is computed."""
    import dask

    meta = _build_output_meta(state.schema, rows._meta, mask)
    # As a task of its own, the model is sent to each worker once, and is not hashed.
    fill_task = dask.delayed(fill, name=f"itp-model-{uuid4().hex}", traverse=False)
    if SERIES_GENERATOR not in state.engine.generators:
        return rows.map_partitions(_fill_partition, fill_task, meta=meta, output_meta=meta)
    # In a series, any row can inform any other.
    filled = rows.repartition(npartitions=1).map_partitions(_fill_partition, fill_task, meta=meta, output_meta=meta)
    return filled.repartition(
        **{"divisions": rows.divisions} if rows.known_divisions else {"npartitions": rows.npartitions}
    )


def _build_output_meta(schema: Schema, input_meta: pd.DataFrame, mask: Any) -> pd.DataFrame:
    """Return an empty frame with the dtypes of the filled rows."""
    from dask.dataframe.utils import clear_known_categories

    aligned = schema.align_rows(InputFrame.from_data(input_meta), mask)
    # An absent column that is not predicted stays blank, so it keeps its nullable dtype.
    meta = aligned.frame.astype(
        {column.name: column.get_fitted_dtype() for column in schema.modelled if column.name in aligned.absent_columns}
    )
    open_names = [
        name
        for name, column in zip(meta.columns, schema.match_partial_row(list(meta.columns)), strict=True)
        if column
        and isinstance(meta[name].dtype, pd.CategoricalDtype)
        and _can_add_category(schema, column, meta[name])
    ]
    return clear_known_categories(meta, open_names, index=False)


def _can_add_category(schema: Schema, column: Column, cells: pd.Series) -> bool:
    """Return whether a fill of `column` can write a value that is no category of the categorical `cells`."""
    if any(rule.target == column.name for rule in (*schema.string_rules, *schema.sequence_rules)):
        return True
    if not isinstance(column, CategoryColumn):
        return column in schema.modelled
    return not set(column.render_cells(np.arange(column.level_count), RawColumn(cells))) <= set(cells.cat.categories)


def _fill_partition(
    partition: pd.DataFrame, fill: Callable[[pd.DataFrame], pd.DataFrame], output_meta: pd.DataFrame
) -> pd.DataFrame:
    if not len(partition):
        return output_meta
    # A text column without any value in this partition could otherwise come back as numbers, and a nullable column
    # without a blank in a NumPy dtype.
    dtypes = {
        name: dtype
        for name, dtype in output_meta.dtypes.items()
        if isinstance(dtype, pd.StringDtype) or (dtype.kind in "iub" and not isinstance(dtype, np.dtype))
    }
    return fill(partition).astype(dtypes)
