"""Scaling, one-hot encoding and imputation, which turn table rows into the features in [0, 1] that encoders draw."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig, make_rng
from itp.engine.binning import Binning, NumericBinning, fit_binning
from itp.engine.distribution import NumericDistribution
from itp.engine.masking import MaskSampler, fit_mask_sampler
from itp.engine.monitor import monitor_training
from itp.engine.predictor import Engine
from itp.engine.rules import RuleSet, find_rules
from itp.engine.training import fit_engine
from itp.engine.training_config import make_training_config
from itp.stored import stored
from itp.tasks.blanks import BlankClassifier, BlankStatus, fit_blank_classifier
from itp.tasks.predict import map_row_chunks
from itp.tasks.redaction import Redactor

MAX_LEVELS = 24  # one-hot features per category; rarer levels share the last
MAX_FEATURES = 4096  # wide tables get fewer levels per category to stay within this
FALLBACK_TRAINING_CELLS = 8000  # sample size for the imputation model when the training table has no gaps
QUANTIZATION_STEPS = 1024  # imputed features are rounded to hide batch-dependent floating-point error
VALUE_FEATURE, OTHER_FEATURE, EMPTY_FEATURE = -1, -2, -3  # feature codes; a code >= 0 is a level


@stored("vision.preprocessor")
@dataclass
class Preprocessor:
    """Min-max scales numbers, dates and ordinals, one-hot encodes categories and imputes gaps. It stores no rows.

    A column with empty cells (blanks that are not gaps) gets an additional indicator feature.
    """

    schema: Schema
    engine: Engine
    blank_classifier: BlankClassifier
    column_indices: np.ndarray  # (n_features,) indices into `schema.modelled`
    feature_codes: np.ndarray  # (n_features,) a level, or one of the *_FEATURE codes

    @classmethod
    def fit(cls, schema: Schema, rows: InputFrame, settings: ModelConfig | None = None) -> Self:
        """Fit on the training `rows`, which must not include the label."""
        settings = settings or ModelConfig()
        aligned = schema.align_rows(rows)
        table, columns, rng = aligned.cells[~rows.totals], schema.modelled, make_rng(settings.random_state)
        rules = find_rules(table, columns, rng) if table.empty.any() else RuleSet.make_empty(len(columns))
        blank_classifier = fit_blank_classifier(table, columns, rules, ["auto"] * len(columns), rng)
        table = _mask_gaps(blank_classifier, table)
        engine = _fit_imputation_engine(table, columns, rules, settings, rng)
        redactor = Redactor(schema, aligned)
        engine, blank_classifier = redactor.redact_engine(engine), redactor.redact_blank_classifier(blank_classifier)
        return cls(schema, engine, blank_classifier, *_select_features(columns, table.empty.sum(0) > 0))

    def __len__(self) -> int:
        return len(self.column_indices)

    @cached_property
    def columns(self) -> list[Any]:
        """The name of each feature's source column."""
        return [self.schema.modelled[j].name for j in self.column_indices]

    @cached_property
    def names(self) -> list[str]:
        suffixes = {VALUE_FEATURE: "", OTHER_FEATURE: "=(other)", EMPTY_FEATURE: "=(empty)"}
        return [
            f"{name}{suffixes[code]}" if code < 0 else f"{name}={self.schema.modelled[j].format_value(code)}"
            for name, j, code in zip(
                self.columns, self.column_indices.tolist(), self.feature_codes.tolist(), strict=True
            )
        ]

    @cached_property
    def ranges(self) -> np.ndarray:
        """The values that map to 0 and 1, (n_modelled_columns, 2). They are robust to a single outlier."""
        return np.array(
            [_get_value_range(*pair) for pair in zip(self.schema.modelled, self.engine.binnings, strict=True)], float
        )

    def transform(self, rows: InputFrame) -> np.ndarray:
        """Return float32 (n_rows, n_features), clipped to [0, 1].

        An unseen level sets the column's `OTHER_FEATURE` if it has one, and is otherwise imputed like a gap.
        """
        aligned = self.schema.align_rows(rows)
        table = _mask_gaps(self.blank_classifier, aligned.cells)
        unseen = aligned.unparsed_mask & np.isin(
            np.arange(len(self._column_slices)), self.column_indices[self.feature_codes == OTHER_FEATURE]
        )
        target_mask = table.masked & ~unseen
        features = np.empty((len(table), len(self)), np.float32)
        for j, feature_slice in enumerate(self._column_slices):
            values = table.values[:, j]
            for feature_index, code in enumerate(self.feature_codes[feature_slice].tolist(), feature_slice.start):
                if code == VALUE_FEATURE:
                    features[:, feature_index] = self._scale_values(values, j)
                elif code == OTHER_FEATURE:
                    features[:, feature_index] = (values > self.feature_codes[feature_slice].max()) | unseen[:, j]
                else:
                    features[:, feature_index] = table.empty[:, j] if code == EMPTY_FEATURE else values == code

        def impute_chunk(chunk: np.ndarray) -> None:
            for j, distribution in self.engine.predict(table[chunk], target_mask[chunk]).items():
                imputed = (
                    np.rint(self._compute_expected_features(distribution, j) * QUANTIZATION_STEPS) / QUANTIZATION_STEPS
                )
                features[chunk[target_mask[chunk, j]], self._column_slices[j]] = imputed

        map_row_chunks(impute_chunk, np.flatnonzero(target_mask.any(1)), self.engine.binnings)
        return features

    def by_column(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over each column's features: (..., n_features) to (..., n_modelled_columns)."""
        return np.add.reduceat(values, [feature_slice.start for feature_slice in self._column_slices], axis=-1)

    @cached_property
    def _column_slices(self) -> list[slice]:
        edges = self.column_indices.searchsorted(np.arange(len(self.schema.modelled) + 1)).tolist()
        return [slice(start, end) for start, end in pairwise(edges)]

    def _scale_values(self, values: np.ndarray, j: int) -> np.ndarray:
        low, high = self.ranges[j]
        return np.fmax(np.minimum(values, high) - low, 0) / (high - low or 1)

    def _compute_expected_features(self, distribution: Any, j: int) -> np.ndarray:
        """Return the expected features of column `j`, (n_cells, n_column_features), given non-empty cells."""
        codes = self.feature_codes[self._column_slices[j]]
        if isinstance(distribution, NumericDistribution):
            return self._scale_values(distribution.estimate_mean(), j)[:, None] * (codes == VALUE_FEATURE)
        expected = distribution.probs[:, np.maximum(codes, 0)] * (codes >= 0)
        expected[:, codes == OTHER_FEATURE] = distribution.probs[:, codes.max() + 1 :].sum(1, keepdims=True)
        return expected


def _mask_gaps(blank_classifier: BlankClassifier, table: EncodedTable) -> EncodedTable:
    if not table.empty.any():
        return table
    return table.apply_mask(blank_classifier.classify_blanks(table, ["auto"] * table.empty.shape[1]) == BlankStatus.GAP)


def _fit_imputation_engine(
    table: EncodedTable, columns: list[Column], rules: RuleSet, settings: ModelConfig, rng: np.random.Generator
) -> Engine:
    """Fit the engine that imputes gaps, without the neighbours expert (which stores rows) or the trees.

    If `table` has no gaps, only the mixtures are fitted, on a small sample.
    """
    binnings = [fit_binning(column, table.values[:, j], table.empty[:, j]) for j, column in enumerate(columns)]
    if table.masked.any():
        masking = replace(fit_mask_sampler(table.masked), targets=None)
        config = make_training_config(replace(settings, without=("neighbours", "trees")), table.values.shape, masking)
    else:
        table = table[rng.permutation(len(table))[: max(FALLBACK_TRAINING_CELLS // len(columns), 200)]]
        quick_settings = replace(settings, effort="quick", without=("network", "neighbours", "trees"))
        config = replace(
            make_training_config(quick_settings, table.values.shape, MaskSampler()), fold_count=1, validation_size=300
        )
    with monitor_training(settings) as monitor:
        return fit_engine(table, columns, config, monitor, rng, binnings=binnings, rules=rules).engine


def _select_features(columns: list[Column], may_be_empty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the source column index and the code of each feature."""
    sizes = np.array([column.level_count if column.kind == "category" else 1 for column in columns])
    feature_budget = MAX_FEATURES - may_be_empty.sum()
    max_levels = next(
        (
            max_levels
            for max_levels in range(MAX_LEVELS, 1, -1)
            if np.minimum(sizes, max_levels).sum() <= feature_budget
        ),
        1,
    )
    features = []
    for j, column in enumerate(columns):
        if column.kind != "category":
            codes = [VALUE_FEATURE]
        elif column.level_count <= 2 or max_levels == 1:  # one indicator encodes two levels
            codes = [int(column.level_count == 2)]
        else:
            codes = (
                list(range(column.level_count))
                if column.level_count <= max_levels
                else [*range(max_levels - 1), OTHER_FEATURE]
            )
        features += [(j, feature_codes) for feature_codes in codes + [EMPTY_FEATURE] * int(may_be_empty[j])]
    column_indices, feature_codes = np.array(features, np.int64).T.copy()
    return column_indices, feature_codes


def _get_value_range(column: Column, binning: Binning) -> tuple[float, float]:
    if column.kind == "ordinal" or not isinstance(binning, NumericBinning):
        return 0, column.level_count - 1
    return binning.low, binning.high
