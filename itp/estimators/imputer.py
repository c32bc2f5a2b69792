"""`Imputer`: fills gaps as a step of a scikit-learn pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from itp.columns.encoding import MODELLED_KINDS, Column, to_object_array
from itp.columns.frames import InputFrame
from itp.columns.series import assign_cells, to_level, to_nullable_dtype
from itp.config import make_rng
from itp.draws.sampler import fit_sampler
from itp.errors import ErrorCode, InputError, check_choice
from itp.estimators.base import TableEstimator
from itp.tasks.fill import ESTIMATES, fill_cells
from itp.tasks.fitting import fit_for_fill, redact_state
from itp.tasks.request import BlankPolicy, make_fill_request

INDICATOR_PREFIX = "missingindicator_"  # the same as scikit-learn's
TEXT_PLACEHOLDER = "missing"
PARAMETER_DRAW_COUNT = 20  # with `sample_posterior`, each `transform` uses one of them


@dataclass(kw_only=True, repr=False, eq=False)
class Imputer(OneToOneFeatureMixin, TransformerMixin, TableEstimator):
    """A scikit-learn transformer that fills each gap from the rest of its row.

    Ids, free text and columns that were entirely blank in `fit` are not predicted: their gaps get a constant,
    such as 0 or "missing".

    Parameters
    ----------
    effort : {"quick", "normal", "best"}, default="normal"
        The trade-off between fit time and accuracy.
    kinds : dict, optional
        Column kinds by column name, such as `{"zip": "category"}`. The other columns' kinds are inferred.
    missing : dict, optional
        The codes that mean "unknown" by column name, such as `{"age": [-1]}`.
    device : str, default="auto"
        The PyTorch device, such as "cpu" or "cuda".
    random_state : int, RandomState or None, default=0
        The seed. One seed gives one result on one machine.
    blanks : {"fill", "auto", "keep"} or dict, default="fill"
        "fill" treats every blank as a gap. The other policies are as in `itp.fill`, and can leave NaN.
    estimate : {"mean", "likely"}, default="mean"
        "mean" minimises each cell's squared error; "likely" gives a jointly plausible row.
    add_indicator : bool, default=False
        Whether to append a missing indicator, of 0.0 and 1.0, for each column that had gaps in `fit`.
    sample_posterior : bool, default=False
        Whether to fill with random draws, from the model of `impute_multiple`. Each `transform` gives new draws.
    missing_values : scalar, default=NaN
        A value that marks a gap in any column, such as -1. Blanks are gaps too.
    order : None, "auto", "rows", column name or list of column names, default=None
        As in `TableModel`. With None, each row is filled independently; otherwise the other rows of `X` inform it.
    entity : "auto", None or column name, default="auto"
        As in `TableModel`. It requires `order`.

    Attributes
    ----------
    schema_ : Schema
        The columns and their kinds.
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Oslo", "Lima"] * 20, "country": ["Norway", "Peru"] * 20})
    >>> imputer = itp.Imputer(effort="quick").fit(rows)
    >>> imputer.transform(pd.DataFrame({"city": ["Lima"], "country": [None]}))
       city country
    0  Lima    Peru
    """

    blanks: BlankPolicy = "fill"
    estimate: str = "mean"
    add_indicator: bool = False
    sample_posterior: bool = False
    missing_values: Any = np.nan
    order: Any = None
    entity: Any = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a model that can fill any column, including those without gaps in `X`.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : None
            Ignored, because fills that depend on the label would leak it to the next step of a pipeline.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        check_choice("estimate", self.estimate, ESTIMATES)
        # The nearest-neighbour expert stores training rows, which a pickle would then contain.
        settings = replace(self._make_settings(), without=("neighbours",), order=self.order, entity=self.entity)
        rows = self._validate_input(X, reset=True)
        schema = self.schema_ = self._detect_schema(rows)
        self.indicated_ = np.flatnonzero(self._find_gaps(rows).any(0)) if self.add_indicator else np.zeros(0, int)
        self.learned_, self.sampler_, self.rng_ = None, None, make_rng(settings.random_state)
        if not schema.modelled:
            return self
        aligned = schema.align_rows(rows)
        if self.sample_posterior:
            arguments = (rows, schema, aligned, settings, PARAMETER_DRAW_COUNT, self.blanks)
            self.sampler_ = fit_sampler(*arguments, extra_targets=True, keeps_skips=self.blanks != "fill").sampler
            self.sampler_.state = redact_state(self.sampler_.state, aligned)
        else:
            state = fit_for_fill(schema, aligned, settings, self.blanks, extra_targets=True)
            self.learned_ = redact_state(state, aligned)
        return self

    def transform(self, X: Any) -> Any:
        """Return a copy of `X` with its gaps filled.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        DataFrame or ndarray
            A frame of the same library, with its index, names and dtypes, if `X` is a frame; otherwise an array.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        rows = self._validate_input(X, reset=False)
        frame, gaps = self._fill_modelled_columns(rows), self._find_gaps(rows)
        for column_index, column in enumerate(self.schema_.columns):
            if column.kind not in MODELLED_KINDS and gaps[:, column_index].any() and self._must_fill(column):
                row_indices = gaps[:, column_index].nonzero()[0]
                series: Any = assign_cells(
                    frame.iloc[:, column_index],
                    row_indices,
                    to_object_array([_get_placeholder(column)] * len(row_indices)),
                )
                frame.isetitem(column_index, series)
        if len(self.indicated_):
            frame = _append_indicators(frame, gaps[:, self.indicated_], self.indicated_, rows.source)
        has_string_names = isinstance(X, pd.DataFrame) and X.columns.inferred_type == "string"
        if has_string_names and not hasattr(self, "feature_names_in_"):
            frame = frame.set_axis(self.get_feature_names_out().tolist(), axis=1)
        return rows.to_source_type(frame)

    def inverse_transform(self, X: Any) -> Any:
        """Put `missing_values` back in the cells that the indicators mark, and drop the indicators.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns + n_indicators)
            The result of `transform`.

        Returns
        -------
        DataFrame or ndarray
            The rows with their gaps. A column that had no gaps in `fit` has no indicator, so it stays filled.

        Raises
        ------
        InputError
            If `add_indicator` is False, or `X` has another number of columns.
        """
        check_is_fitted(self)
        rows, count = InputFrame.from_data(X), len(self.schema_.columns)
        if not self.add_indicator or rows.frame.shape[1] != count + len(self.indicated_):
            message = "inverse_transform needs add_indicator=True, and all the columns that transform returned."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="add_indicator")
        frame = rows.frame.iloc[:, :count].copy()
        for position, column_index in enumerate(self.indicated_.tolist(), count):
            row_indices = np.flatnonzero(rows.frame.iloc[:, position].to_numpy(float))
            cells = to_object_array([None if pd.isna(self.missing_values) else self.missing_values] * len(row_indices))
            series: Any = assign_cells(frame.iloc[:, column_index], row_indices, cells)
            frame.isetitem(column_index, series)
        return rows.to_source_type(frame)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` returns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The input column names. By default, those given to `fit`.

        Returns
        -------
        ndarray of str
            The input names, followed by "missingindicator_NAME" for each indicator.
        """
        names = super().get_feature_names_out(input_features)
        return to_object_array([*names, *(INDICATOR_PREFIX + name for name in names[self.indicated_])])

    def _validate_input(self, X: Any, *, reset: bool) -> InputFrame:
        rows = super()._validate_input(X, reset=reset)
        if not pd.api.types.is_scalar(self.missing_values):
            message = f"missing_values must be one value, not {self.missing_values!r}. For several, use missing."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="missing_values")
        if pd.isna(self.missing_values):
            return rows
        matches = np.column_stack([raw.match_codes([to_level(self.missing_values)]) for raw in rows.raw_columns])
        return replace(rows, unknown=rows.unknown | matches)

    def _fill_modelled_columns(self, rows: InputFrame) -> pd.DataFrame:
        if not self.schema_.modelled:
            return rows.frame.copy()
        schema, aligned = self.schema_, self.schema_.align_rows(rows)
        if self.learned_ is None:
            assert self.sampler_
            request = self.sampler_.make_request(aligned, self.blanks, None)
            values = np.full(request.target_mask.shape, np.nan)
            values[request.target_mask] = self.sampler_.select_draw(self.rng_).sample_request(request)[0]
            return aligned.write_cells(values, request.target_mask)
        request = make_fill_request(
            schema, self.learned_.blank_classifier, aligned, self.blanks, self.blanks != "fill", None
        ).add_features(self.learned_.engine.generators)
        return aligned.write_cells(
            fill_cells(self.learned_.engine, schema.modelled, request, self.estimate).values, request.target_mask
        )

    def _find_gaps(self, rows: InputFrame) -> np.ndarray:
        """Return a boolean (n_rows, n_columns) mask of blanks, "?" marks and missing codes."""
        gaps = rows.marked.copy()
        for column_index, (column, raw) in enumerate(zip(self.schema_.columns, rows.raw_columns, strict=True)):
            blank = column.encode(raw)[1] if column.kind in MODELLED_KINDS else raw.blank
            gaps[:, column_index] |= blank | raw.match_codes(column.missing)
        return gaps

    def _must_fill(self, column: Column) -> bool:
        if not isinstance(self.blanks, Mapping):
            return self.blanks == "fill"
        return any(policy == "fill" and self.schema_.get_column(name) is column for name, policy in self.blanks.items())


def _get_placeholder(column: Column) -> Any:
    """Return a constant of the column's dtype that cannot be mistaken for a prediction."""
    dtype = to_nullable_dtype(column.dtype)
    if dtype.kind == "M":
        return pd.Timestamp(0, tz=getattr(dtype, "tz", None))
    if dtype.kind in "mb":
        return pd.Timedelta(0) if dtype.kind == "m" else False
    return 0 if dtype.kind in "iuf" or (column.kind == "empty" and column.dtype == "object") else TEXT_PLACEHOLDER


def _append_indicators(frame: pd.DataFrame, gaps: np.ndarray, column_indices: np.ndarray, source: Any) -> pd.DataFrame:
    names: Any = [f"{INDICATOR_PREFIX}{name}" for name in frame.columns[column_indices]]
    if frame.columns.dtype.kind in "iu":  # scikit-learn rejects mixed integer and string names
        names = frame.columns.to_numpy().max() + 1 + np.arange(len(column_indices))
    dtype = source.dtype if isinstance(source, np.ndarray) and source.dtype.kind in "iuf" else float
    return pd.concat([frame, pd.DataFrame(gaps.astype(dtype), frame.index, names)], axis=1)
