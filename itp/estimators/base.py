"""The estimators' base class, with scikit-learn's input validation, and a numeric encoder for mixed tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from itp.columns.encoding import MODELLED_KINDS, EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.identifiers import is_id_name
from itp.columns.redaction import InferredKind, redact_schema
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.engine.binning import Binning, fit_binning
from itp.engine.experts.base import FeatureBatch
from itp.engine.experts.label_experts import build_dense_features
from itp.files import Table
from itp.stored import stored


# The dataclass generates an `__init__` with explicit parameters, which scikit-learn's `get_params` requires.
@dataclass(kw_only=True, repr=False, eq=False)
class TableEstimator(BaseEstimator):
    effort: str = "normal"
    kinds: Mapping[Any, Any] | None = None
    missing: Mapping[Any, Any] | None = None
    device: str = "auto"
    random_state: int | np.random.RandomState | None = 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _make_settings(self) -> ModelConfig:
        seed = self.random_state
        seed = int(seed.randint(2**31 - 1)) if isinstance(seed, np.random.RandomState) else seed
        return ModelConfig(effort=self.effort, kinds=self.kinds, device=self.device, random_state=seed, order=None)

    def _validate_input(self, X: Any, *, reset: bool) -> InputFrame:
        """Validate `X`; `reset` is true in `fit`. Columns match by position, and names must equal the fitted ones."""
        if not reset:
            check_is_fitted(self)
        is_frame = isinstance(X, Table) or isinstance(nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame)
        rows = InputFrame.from_data(X if is_frame or isinstance(X, InputFrame) else self._validate_array(X, reset))
        validate_data(self, rows.frame, reset=reset, skip_check_array=True)
        return replace(rows, has_column_names=False)

    def _validate_array(self, X: Any, reset: bool) -> np.ndarray:
        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
            X = np.array(X, dtype=object)  # otherwise NumPy converts the numbers to strings
        options = {"ensure_all_finite": False, "ensure_min_samples": int(reset)}
        return check_array(X, dtype=None, estimator=self, input_name="X", **options)

    def _get_schema_options(self, rows: InputFrame) -> dict[str, Any]:
        """Return `kinds` and `missing` for the schema. A numeric id column is a feature unless named like an id."""
        schema, kinds = Schema.infer_columns(rows, kinds=self.kinds, missing=self.missing), dict(self.kinds or {})
        explicit_names = {schema.get_column(name).name for name in kinds}
        for column, raw in zip(schema.columns, rows.raw_columns, strict=True):
            is_counter = column.kind == "id" and not (is_id_name(column.name) or any(raw.texts))
            if is_counter and column.name not in explicit_names:
                kinds[column.name] = InferredKind("number")
        return {"kinds": kinds, "missing": self.missing}

    def _detect_schema(self, rows: InputFrame, y: np.ndarray | None = None) -> Schema:
        """The schema of `rows` without personal data. Rows with different labels `y` are not copies."""
        schema = Schema.infer_columns(rows, **self._get_schema_options(rows))
        values = schema.align_rows(rows).cells.values
        if y is not None:
            values = np.column_stack([values, pd.factorize(pd.Series(y).astype(str))[0]])
        return redact_schema(schema, values, self.kinds)


def select_rows(rows: InputFrame, keep_mask: np.ndarray) -> InputFrame:
    """Return the rows where `keep_mask`, boolean (n_rows,), is true."""
    masks = {name: getattr(rows, name) for name in ("unknown", "locked", "totals", "void")}
    masks = {name: mask[keep_mask] for name, mask in masks.items() if mask is not None}
    return replace(rows, frame=rows.frame[keep_mask], **masks)


@stored("estimators.numeric_encoder")
@dataclass
class NumericEncoder:
    """Encodes a mixed table for estimators that accept only numbers.

    Numbers and dates are standardised and categories are one-hot encoded. A gap becomes 0, with an indicator
    if the column had gaps in `fit`.
    """

    schema: Schema
    binnings: list[Binning]

    @classmethod
    def fit(cls, schema: Schema, rows: InputFrame) -> "NumericEncoder":
        table = schema.align_rows(rows).cells
        columns = enumerate(schema.modelled)
        return cls(schema, [fit_binning(column, table.values[:, j], table.empty[:, j]) for j, column in columns])

    def __call__(self, rows: InputFrame) -> np.ndarray:
        """Return a finite (n_rows, n_features) matrix."""
        return build_dense_features(
            FeatureBatch(self.schema.align_rows(rows).cells, self.binnings), list(range(len(self.binnings)))
        )

    def sum_by_column(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, one per encoded feature, for each column of the schema."""
        empty_batch = FeatureBatch(
            EncodedTable(np.zeros((0, len(self.binnings))), np.zeros((0, len(self.binnings)), bool)), self.binnings
        )
        column_indices = [index for index, column in enumerate(self.schema.columns) if column.kind in MODELLED_KINDS]
        widths = [build_dense_features(empty_batch, [j]).shape[1] for j in range(len(column_indices))]
        return np.bincount(np.repeat(column_indices, widths), values, len(self.schema.columns))
