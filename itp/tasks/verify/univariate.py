"""Univariate checks. The cells that they suspect are masked for the engines, in training and in prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from itp.columns.encoding import MODELLED_KINDS, Column, EncodedTable
from itp.columns.frames import ColumnLookup, InputFrame, parse_mask
from itp.columns.schema import AlignedTable, Schema
from itp.columns.series import RawColumn
from itp.stored import stored
from itp.tasks.verify.error_kinds import PRIOR_RATES, ErrorKind, compute_rarity_odds
from itp.tasks.verify.numeric_errors import MarginalDensity, fit_marginal_density, get_placeholders, invert_corruptions
from itp.tasks.verify.text_errors import TextErrorModel, TextScores, fit_text_models

FILTER_RATE_FACTOR = 2.0  # on the prior error rates, as masking a correct cell costs little


@dataclass
class ObservedTable:
    """The rows to verify, both raw and encoded."""

    schema: Schema
    rows: InputFrame
    aligned: AlignedTable
    frame_indices: dict[str | int, int]  # by column name, for the columns that are present
    unmasked: dict[str | int, np.ndarray]  # by column name, (n_rows,) bool

    @classmethod
    def from_rows(cls, schema: Schema, rows: InputFrame, aligned: AlignedTable, mask: object) -> "ObservedTable":
        names = ColumnLookup([column.name for column in schema.columns])
        paired = (
            names.match_labels(list(rows.frame.columns)) if rows.has_column_names else list(range(rows.frame.shape[1]))
        )
        masks = parse_mask(mask, rows, names, list(paired))
        indices, unmasked = {}, {}
        for column_index, (column, index) in enumerate(zip(schema.columns, paired, strict=False)):
            if index is not None:
                input_mask = (
                    rows.marked[:, index]
                    | rows.raw_columns[index].match_codes(column.missing)
                    | masks.get(column_index, False)
                )
                indices[column.name], unmasked[column.name] = index, ~input_mask & ~rows.totals
        return cls(schema, rows, aligned.require_exact_levels(), indices, unmasked)

    def get_raw_column(self, column: Column) -> RawColumn:
        return self.rows.raw_columns[self.frame_indices[column.name]]

    @property
    def passthrough_columns(self) -> list[Column]:
        return [c for c in self.schema.columns if c.kind not in MODELLED_KINDS and c.name in self.frame_indices]


@dataclass
class FilteredTable:
    cells: EncodedTable  # with suspect cells and singleton levels masked
    texts: dict[str | int, TextScores]


@stored("tasks.univariate_filter")
@dataclass
class UnivariateFilter:
    marginals: dict[int, MarginalDensity]  # by modelled column index, for non-categorical columns
    level_counts: dict[int, np.ndarray]  # for categorical columns
    rarely_blank: np.ndarray  # (columns,) bool
    text_models: dict[str | int, TextErrorModel]  # by name, for categories, ids and free text

    def transform_cells(self, cells: EncodedTable) -> EncodedTable:
        """`cells` as the engines see them, with a log scale for columns that span many orders of magnitude."""
        log_columns = [j for j, marginal in self.marginals.items() if marginal.log_unit]
        transformed = cells.copy() if log_columns else cells
        for j in log_columns:
            transformed.values[:, j] = self.marginals[j].transform_values(cells.values[:, j])
        return transformed

    def transform_columns(self, columns: Sequence[Column]) -> list[Column]:
        """The codecs that describe the result of `transform_cells`."""
        return [
            Column(column.name, "number") if j in self.marginals and self.marginals[j].log_unit else column
            for j, column in enumerate(columns)
        ]

    def filter_table(self, observed: ObservedTable, suspect_mask: np.ndarray) -> FilteredTable:
        """`suspect_mask`, (n_rows, n_columns), selects cells to mask in addition to those that this filter suspects."""
        cells = observed.aligned.cells
        texts = {
            name: text_model.score_texts(
                observed.rows.raw_columns[observed.frame_indices[name]], observed.unmasked[name]
            )
            for name, text_model in self.text_models.items()
            if name in observed.frame_indices
        }
        input_mask = cells.empty & self.rarely_blank
        for j, column in enumerate(observed.schema.modelled):
            has_value = ~np.isnan(cells.values[:, j])
            distinct, codes = np.unique(cells.values[has_value, j], return_inverse=True)
            if j in self.marginals:
                input_mask[has_value, j] = _find_suspect_values(column, self.marginals[j], distinct)[codes]
            else:
                input_mask[has_value, j] = self.level_counts[j][distinct.astype(int)][codes] < 2
            if column.name in texts:
                input_mask[:, j] |= texts[column.name].total_odds > 1
        return FilteredTable(cells.apply_mask(input_mask | suspect_mask), texts)


def fit_univariate_filter(observed: ObservedTable, keep_texts: bool) -> UnivariateFilter:
    """Without `keep_texts`, nothing is kept of ids and free text but their shapes."""
    cells, columns = observed.aligned.cells, observed.schema.modelled
    marginals, level_counts = {}, {}
    for j, column in enumerate(columns):
        values = cells.values[:, j]
        if column.kind == "category":
            level_counts[j] = np.bincount(values[~np.isnan(values)].astype(int), minlength=column.level_count)
        else:
            marginals[j] = fit_marginal_density(column, values)
    text_columns = [column for column in observed.schema.columns if column.kind in ("category", "id", "text")]
    sources = [
        (observed.get_raw_column(c), observed.unmasked[c.name], keep_texts or c.kind == "category")
        for c in text_columns
    ]
    text_models = dict(zip((column.name for column in text_columns), fit_text_models(sources), strict=True))
    for column in columns:
        if text_model := text_models.get(column.name):
            text_model.exempt_clustered_texts(
                text_model.score_texts(observed.get_raw_column(column), observed.unmasked[column.name]), cells.values
            )
    return UnivariateFilter(
        marginals, level_counts, compute_rarity_odds(cells.empty.sum(0), len(cells)) > 1, text_models
    )


def _find_suspect_values(column: Column, marginal: MarginalDensity, distinct: np.ndarray) -> np.ndarray:
    """Return a mask of the `distinct` values that are more likely errors than not, in any row."""
    suspect = (marginal.is_in_tail(distinct) | ~marginal.is_on_step(distinct)) & (marginal.count_repeats(distinct) == 0)
    values = distinct[suspect]
    candidates = invert_corruptions(column, values, marginal.get_steps(values), np.zeros(len(values), bool))
    corruption_mass = (
        candidates.weights * PRIOR_RATES[candidates.kinds] * marginal.compute_probability(candidates.values)
    )
    p_error = np.bincount(candidates.cells, corruption_mass, len(values)) + PRIOR_RATES[
        ErrorKind.OUTLIER
    ] * marginal.compute_outlier_probability(values)
    for value, fraction in get_placeholders(column).items():
        p_error += PRIOR_RATES[ErrorKind.PLACEHOLDER] * fraction * (values == value)
    suspect[suspect] = FILTER_RATE_FACTOR * p_error > marginal.compute_probability(values)
    return suspect
