"""Text as an input: the generator that hashes a table's string columns, and the experts that read those hashes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import CategoryColumn, Column, EncodedTable, find_marked_cells, hash_rows
from itp.columns.inference import LOW_CARDINALITY
from itp.columns.redaction import RedactedColumn, get_explicit_kinds, is_identifier_text_column, remove_identifiers
from itp.columns.schema import AlignedTable, Schema
from itp.columns.series import RawCell
from itp.config import ModelConfig
from itp.engine.binning import Binning, NumericBinning
from itp.engine.experts.base import ContextFit, ExpertOutput, FeatureBatch, FeatureGenerator
from itp.features.text_classifier import LevelNames, TextClassifier, fit_text_classifier, index_level_names
from itp.features.text_hashing import IN_MEMORY_LIMITS, KEY, SAVED_LIMITS, HashedTexts, hash_texts
from itp.features.text_linear import find_masked_rows
from itp.features.text_regressor import TextRegressor, fit_text_regressor
from itp.features.text_screening import MAX_SCREEN_ROWS, screen_text
from itp.stored import stored

TEXT_EXPERT = "text"
MAX_TARGETS = {"quick": 2, "normal": 4, "best": 12}  # each target costs one fit
MAX_SOURCES = 8  # for one target
MAX_SCREENED_SOURCES = 24
MAX_TARGET_LEVELS = 20_000
MIN_TARGET_ROWS = 20
MIN_GAIN = 0.02  # of a primary source, on any target but the best one
# A category is a primary source if new levels are this frequent, or if its levels have at most this many rows each.
MIN_NEW_LEVEL_RATE, MAX_MEAN_LEVEL_ROWS = 0.015, 20
MIN_COPY_PROBABILITY = 0.9


@stored("engine.text_source")
@dataclass
class TextSource:
    """A column whose cells are read as text."""

    name: str | int
    column_index: int  # among the modelled columns; -1 for free text and ids


@dataclass
class TextFeatures:
    """The hashed text of each source, and the encoded cell that it belongs to."""

    texts: list[HashedTexts]
    # (n_rows, n_sources): the text is visible only while its cell is this level, or NaN if it is empty. -1: always.
    levels: np.ndarray

    def __getitem__(self, rows: Any) -> "TextFeatures":
        return TextFeatures([text[rows] for text in self.texts], self.levels[rows])


@stored("engine.text_target")
@dataclass
class TextTarget:
    """A column that is predicted from text, and its sources."""

    column_index: int
    source_indices: list[int]  # into `TextGenerator.sources`; the primary sources come first
    source_column_indices: list[int]
    primary_count: int  # the sources that tell more than the row-wise experts see; small categories do not
    gains: np.ndarray

    def select_sources(self, cells: EncodedTable) -> list[HashedTexts]:
        """Return the text of each source, masked wherever `cells` masks or replaces the source's cell."""
        features, sources = cells.features[TEXT_EXPERT], []
        assert isinstance(features, TextFeatures)
        for index, j in zip(self.source_indices, self.source_column_indices, strict=True):
            source, levels = features.texts[index], features.levels[:, index]
            if j >= 0:
                is_visible = (levels < 0) | (levels == cells.values[:, j]) | (np.isnan(levels) & cells.empty[:, j])
                source = source.apply_mask(~is_visible)
            sources.append(source)
        return sources


@stored("engine.text_expert")
@dataclass
class TextExpert:
    """Predicts one column from hashed text. It abstains on the rows in which every primary source is masked."""

    target: TextTarget
    model: TextClassifier | TextRegressor | None  # None if the column has too few values

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        j = self.target.column_index
        if self.model is None or j not in batch.target_rows:
            return {}
        cells = batch.cells[batch.target_rows[j]]
        sources = self.target.select_sources(cells)
        output = self._predict_column(sources, batch.binnings[j])
        output.abstains = find_masked_rows(sources[: self.target.primary_count])
        output.has_unseen_input = np.zeros(len(cells), bool)
        for source, k in zip(sources[: self.target.primary_count], self.target.source_column_indices, strict=False):
            output.has_unseen_input |= (k >= 0) & (source.codes > 0) & cells.masked[:, k]
        return {j: output}

    def _predict_column(self, sources: list[HashedTexts], binning: Binning) -> ExpertOutput:
        if isinstance(self.model, TextRegressor):
            assert isinstance(binning, NumericBinning)
            numbers = self.model.predict(sources)
            mean = np.where(numbers.copy_probability > MIN_COPY_PROBABILITY, numbers.copied_value, numbers.mean)
            return ExpertOutput(mean=binning.standardize(mean), std=numbers.std / binning.scale)
        assert self.model is not None
        probs, shared_bin = self.model.predict(sources).to_dense().astype(np.float32), binning.bin_count - 1
        if probs.shape[1] == binning.bin_count:
            return ExpertOutput(probs)
        rare = probs[:, shared_bin:]
        return ExpertOutput(np.column_stack([probs[:, :shared_bin], rare.sum(1)]), rare_level_probs=rare)


@stored("engine.text_generator")
@dataclass
class TextGenerator:
    """Hashes the source columns, and trains one `TextExpert` for each target."""

    sources: list[TextSource]
    targets: list[TextTarget]
    level_names: dict[int, LevelNames]  # hashed, by the index of a categorical target
    is_redacted: bool  # whether the experts may be saved, and so must not learn personal data

    def covers_targets(self, targets: np.ndarray, cells: EncodedTable) -> bool:
        """Return whether text predicts all `targets`, boolean (n_columns,). It does not predict emptiness."""
        covered = {target.column_index for target in self.targets}
        return covered.issuperset(np.flatnonzero(targets).tolist()) and not cells.empty[:, targets].any()

    def transform_table(self, aligned: AlignedTable, cells: EncodedTable, *, training: bool) -> TextFeatures:
        texts = [aligned.read_texts(source.name) for source in self.sources]
        levels = np.full((len(cells), len(texts)), -1.0)
        for index, source in enumerate(self.sources):
            if (j := source.column_index) >= 0:
                # The text of an unseen level stays visible, as does that of a level that `cells` withholds.
                values = aligned.cells.values[:, j]
                is_unlisted = aligned.unparsed_mask[:, j] | (~np.isnan(values) & np.isnan(cells.values[:, j]))
                levels[:, index] = np.where(is_unlisted, -1, values)
        if training and self.is_redacted:
            texts = _redact_texts(texts, levels, aligned.cells)
        return TextFeatures(list(map(hash_texts, texts)), levels)

    def make_training_tasks(
        self, table: FeatureBatch, validation_masks: list[np.ndarray], rng: np.random.Generator
    ) -> list[Callable[[], ContextFit]]:
        return [partial(self._fit_target, target, table, np.array(validation_masks)) for target in self.targets]

    def _fit_target(self, target: TextTarget, table: FeatureBatch, validation_masks: np.ndarray) -> ContextFit:
        j, limits = target.column_index, SAVED_LIMITS if self.is_redacted else IN_MEMORY_LIMITS
        rows = table.observed[:, j]
        validation_masks = validation_masks[:, rows]
        if rows.sum() < MIN_TARGET_ROWS or (~validation_masks).sum(1).min() < MIN_TARGET_ROWS // 4:
            return ContextFit(TextExpert(target, None), [TextExpert(target, None)] * len(validation_masks))
        sources, values = target.select_sources(table.cells[rows]), table.cells.values[rows, j]
        models: Sequence[TextClassifier | TextRegressor]
        if isinstance(binning := table.binnings[j], NumericBinning):
            values = values.clip(binning.low, binning.high)
            models = fit_text_regressor(sources, values, target.gains, validation_masks, limits)
        else:
            names = self.level_names[j]
            models = fit_text_classifier(sources, values.astype(int), names, target.gains, validation_masks, limits)
        experts = [TextExpert(target, model) for model in models]
        return ContextFit(experts[-1], list(experts[: len(validation_masks)]))


def _redact_texts(texts: list[np.ndarray], levels: np.ndarray, cells: EncodedTable) -> list[np.ndarray]:
    """Remove the identifiers from `texts`, and mask them in copies of a row, which must not add to a hash's support.

    The levels of the schema, where `levels` is not -1, are unchanged.
    """
    is_copy = pd.DataFrame(dict(enumerate([hash_rows(cells), *texts]))).duplicated().to_numpy()
    redacted = []
    for column_texts, is_unlisted in zip(texts, levels.T < 0, strict=True):
        codes, distinct = pd.factorize(column_texts)
        cleaned = np.array([*map(remove_identifiers, distinct), None], object)[codes]
        redacted.append(np.where(is_unlisted, np.where(is_copy, np.array(None), cleaned), column_texts))
    return redacted


def read_row_texts(schema: Schema, row: Mapping[Any, Any] | pd.Series) -> dict[Any, str | None]:
    """Return the cells of one row as `AlignedTable.read_texts` does, by column name."""
    items, texts = list(row.items()), {}
    for column, (_, value) in zip(schema.match_partial_row([label for label, _ in items]), items, strict=True):
        if column is not None:
            raw = RawCell(value)
            texts[column.name] = raw.format_texts(find_marked_cells(column, raw))[0]
    return texts


def list_text_sources(generators: Mapping[str, FeatureGenerator], column_index: int | None = None) -> list[TextSource]:
    """Return the columns whose text informs the column `column_index`, or any column, beyond their encoded cells."""
    if not isinstance(generator := generators.get(TEXT_EXPERT), TextGenerator):
        return []
    targets = [target for target in generator.targets if column_index in (None, target.column_index)]
    indices = {index for target in targets for index in target.source_indices[: target.primary_count]}
    return [generator.sources[index] for index in sorted(indices)]


def hash_row_texts(cells: EncodedTable) -> np.ndarray:
    """Return a uint64 hash of each row's text features, (n_rows,); 0 if `cells` has none."""
    hashes, features = np.zeros(len(cells), np.uint64), cells.features.get(TEXT_EXPERT)
    for text in features.texts if isinstance(features, TextFeatures) else ():
        keys = text.get_features(KEY)
        hashes[np.diff(keys.indptr) > 0] += keys.hashes
    return hashes


def add_text_features(
    generators: Mapping[str, FeatureGenerator], cells: EncodedTable, texts: Sequence[Mapping[Any, str | None]]
) -> EncodedTable:
    """Return `cells` with the features of each row's `texts`, by column name, if `generators` read text.

    An absent name is masked. A text is read even if its cell is masked, as an unseen or partly typed level is.
    """
    if not isinstance(generator := generators.get(TEXT_EXPERT), TextGenerator):
        return cells
    # One call hashes all sources, because its fixed cost exceeds that of a few texts.
    stacked, source_count = (
        hash_texts(row.get(s.name) for row in texts for s in generator.sources),
        len(generator.sources),
    )
    hashed = [stacked[index::source_count] for index in range(source_count)]
    levels = np.full((len(cells), len(hashed)), -1.0)
    for index, source in enumerate(generator.sources):
        if (j := source.column_index) >= 0:
            levels[:, index] = np.where(cells.masked[:, j], -1, cells.values[:, j])
    return replace(cells, features=cells.features | {TEXT_EXPERT: TextFeatures(hashed, levels)})


def fit_text_generator(
    schema: Schema,
    aligned: AlignedTable,
    cells: EncodedTable,
    config: ModelConfig,
    targets: np.ndarray,
    columns: Sequence[Column] | None = None,
) -> TextGenerator | None:
    """Return a generator for the `targets` that gain most from text, or None if none does.

    `columns` are those of `cells`: by default `schema.modelled`, which a label may follow. `targets` is boolean,
    (n_columns,). Without free text, ids or a sparse category, this returns before it hashes anything.
    """
    columns = schema.modelled if columns is None else columns
    candidates = _list_candidates(schema, cells, config)
    if TEXT_EXPERT in config.without or len(cells) < MIN_TARGET_ROWS or not any(primary for _, primary in candidates):
        return None
    target_indices = [j for j in np.flatnonzero(targets).tolist() if columns[j].level_count <= MAX_TARGET_LEVELS]
    level_names = {
        j: index_level_names([str(level) for level in column.levels])
        for j in target_indices
        if isinstance(column := columns[j], CategoryColumn) and column.kind == "category"
    }
    rows = np.flatnonzero(~np.isnan(cells.values[:, target_indices]).all(1))
    rows = np.random.default_rng(0).permutation(rows)[:MAX_SCREEN_ROWS]
    values, names = cells.values[rows][:, target_indices], [level_names.get(j) for j in target_indices]
    gains, primary_gains = np.zeros((2, len(candidates), len(target_indices)))
    for index, (source, is_primary) in enumerate(candidates):
        if not is_primary and not primary_gains.any():
            return None
        texts = aligned.read_texts(source.name)[rows]
        if source.column_index < 0 and not _is_readable(source, texts, schema.is_redacted):
            continue
        hashed, is_other_column = hash_texts(texts), np.array(target_indices) != source.column_index
        gains[index] = screen_text(hashed, values, names) * is_other_column
        if is_primary and source.column_index < 0:
            primary_gains[index] = gains[index]
        elif is_primary:  # with one row for each level, only a resemblance between different levels shows a gain
            first = np.unique(hashed.codes, return_index=True)[1]
            primary_gains[index] = np.minimum(gains[index], screen_text(hashed[first], values[first], names))

    totals = primary_gains.sum(0)
    ranked = np.argsort(-totals, kind="stable")[: MAX_TARGETS[config.effort]].tolist()
    sources: list[TextSource] = []
    text_targets = []
    for k in (k for k in ranked if totals[k] > (0 if k == ranked[0] else MIN_GAIN)):
        order = np.lexsort([-gains[:, k], primary_gains[:, k] == 0])[: min((gains[:, k] > 0).sum(), MAX_SOURCES)]
        chosen = [candidates[index][0] for index in order]
        sources += [source for source in chosen if source not in sources]
        indices = [sources.index(source) for source in chosen], [source.column_index for source in chosen]
        primary_count = int(np.count_nonzero(primary_gains[order, k]))
        text_targets.append(TextTarget(target_indices[k], *indices, primary_count, gains[order, k]))
    level_names = {j: level_names[j] for target in text_targets if (j := target.column_index) in level_names}
    return TextGenerator(sources, text_targets, level_names, schema.is_redacted) if text_targets else None


def _list_candidates(schema: Schema, cells: EncodedTable, config: ModelConfig) -> list[tuple[TextSource, bool]]:
    """Return the columns that may be read as text, and whether each is a primary source. Those come first."""
    kinds = ("text",) if schema.is_redacted else ("text", "id")
    # Giving a column the kind "text" is the documented way to keep it out of a model file.
    secret_names = get_explicit_kinds(schema, config.kinds) if schema.is_redacted else {}
    sources = [
        (TextSource(column.name, -1), True)
        for column in schema.columns
        if column.kind in kinds and not isinstance(column, RedactedColumn) and column.name not in secret_names
    ]
    for j, column in enumerate(schema.modelled):
        if isinstance(column, CategoryColumn) and column.level_count > 1 and isinstance(column.levels[0], str):
            sources.append((TextSource(column.name, j), _is_sparse_category(column, cells.values[:, j])))
    return sorted(sources, key=lambda pair: not pair[1])[:MAX_SCREENED_SOURCES]


def _is_sparse_category(column: CategoryColumn, values: np.ndarray) -> bool:
    """Whether the encoded `values` have many levels with few rows, so that new rows will bring new levels."""
    if column.level_count <= LOW_CARDINALITY:
        return False
    counts = np.bincount(values[~np.isnan(values)].astype(int), minlength=1)
    # A redacted schema has no level of one row, so the levels of two rows count too.
    new_level_rate = max((counts == 1).sum(), 2 * (counts == 2).sum()) / max(counts.sum(), 1)
    return bool(new_level_rate >= MIN_NEW_LEVEL_RATE or counts.sum() <= MAX_MEAN_LEVEL_ROWS * column.level_count)


def _is_readable(source: TextSource, texts: np.ndarray, is_redacted: bool) -> bool:
    """Whether to read a free-text or id column with these `texts`: not plain numbers, nor identifiers if redacted."""
    distinct = list(dict.fromkeys(filter(None, texts)))[:200]
    if all(text.isdecimal() for text in distinct):
        return False
    return not (is_redacted and is_identifier_text_column(source.name, distinct))
