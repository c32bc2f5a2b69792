"""Look-up rules, in which a key column determines another column, and their search.

The search screens each column pair on a sample of rows that share a key, then counts the candidates on all rows.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.continuous import SECONDS_PER_DAY
from itp.columns.encoding import Column, EncodedTable
from itp.columns.schema import AlignedTable, Schema
from itp.columns.series import RawColumn, to_level
from itp.engine.rules.base import (
    CALENDAR_PARTS,
    CERTAIN_CONFIDENCE,
    PART_STEPS,
    Rule,
    RulePrediction,
    ValueGroups,
    extract_calendar_part,
    format_calendar_part,
    format_support,
    smooth_frequency,
)
from itp.stored import stored

_SCREENED_PAIRS = 400
_MIN_AGREEMENT = 0.92
_MIN_NON_MODE_AGREEMENT = 0.8  # on rows whose target is not the mode
_MIN_REPEATED = 0.4  # the share of rows whose key occurs in another row too
_MIN_EVIDENCE = 20.0  # nats over guessing from the target's frequencies
_EXPECTED_ERROR_RATE = 0.04  # exceptions that wrong cells, in the key or the target, may cause under any key
_MAX_SYSTEMATIC = 0.01  # the share of rows that are exceptions under keys with many more than that
_SINGLE_ROW_ERROR_RATE = 0.07


@stored("engine.lookup_entries")
@dataclass(eq=False)
class LookupEntries:
    keys: np.ndarray  # ascending
    values: np.ndarray
    support_counts: np.ndarray  # training rows with this key and this value
    key_counts: np.ndarray  # training rows with this key and any value
    confidence: np.ndarray

    def __getitem__(self, keep: np.ndarray) -> "LookupEntries":
        return LookupEntries(
            self.keys[keep], self.values[keep], self.support_counts[keep], self.key_counts[keep], self.confidence[keep]
        )

    def look_up(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's value and confidence; NaN and 0 for an unknown key."""
        if not len(self.keys):
            return np.full(keys.shape, np.nan), np.zeros(keys.shape)
        index = self.keys[:-1].searchsorted(keys)
        found = self.keys[index] == keys
        return np.where(found, self.values[index], np.nan), self.confidence[index] * found

    def look_up_certain(self, keys: np.ndarray) -> np.ndarray:
        """Each key's value where that is certain, else NaN."""
        values, confidence = self.look_up(keys)
        return np.where(confidence >= CERTAIN_CONFIDENCE, values, np.nan)


@stored("engine.lookup_rule")
@dataclass(eq=False, repr=False)
class LookupRule(Rule):
    """`columns` is (target, key)."""

    forward: LookupEntries
    backward: LookupEntries  # the target's values that point to one key
    part: str = ""  # the calendar part of the key column that serves as the key, if any

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        entries, keys = self._select_direction(cells, j)
        value, confidence = entries.look_up(keys)
        return RulePrediction(value, np.zeros(len(cells)), confidence, np.full(len(cells), np.nan))

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        targets, keys = cells.values[:, self.columns[0]], self._extract_keys(cells)
        return (np.abs(self.forward.look_up_certain(keys) - targets) > 0) | (
            np.abs(self.backward.look_up_certain(targets) - keys) > 0
        )

    def find_nearest_solution(self, cells: EncodedTable, j: int) -> np.ndarray:
        if j == self.columns[0]:
            return self.predict_column(cells, j).value
        targets, keys = cells.values[:, self.columns[0]], cells.values[:, j]
        solutions = np.full(len(cells), np.nan)
        if self.part:
            for shift in (sign * count * PART_STEPS[self.part] for count in range(31, -1, -1) for sign in (1, -1)):
                matches = self.forward.look_up_certain(extract_calendar_part(keys + shift, self.part)) == targets
                solutions[matches] = keys[matches] + shift
            return solutions
        for target in np.intersect1d(targets, self.forward.values):
            rows, candidates = targets == target, self.forward.keys[self.forward.values == target]
            solutions[rows] = candidates[((candidates[1:] + candidates[:-1]) / 2).searchsorted(keys[rows])]
        return solutions

    def find_forbidden_levels(self, cells: EncodedTable, j: int, level_count: int) -> np.ndarray:
        levels = np.arange(level_count, dtype=float)
        if j == self.columns[0]:
            return np.abs(self.forward.look_up_certain(self._extract_keys(cells))[:, None] - levels) > 0
        implied, observed = self.forward.look_up_certain(levels), cells.values[:, self.columns[0]]
        # A value that no key maps to, such as a typo, does not constrain the key.
        observed = np.where(np.isin(observed, implied), observed, np.nan)
        return (observed[:, None] < implied) | (observed[:, None] > implied)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        entries, keys = self._select_direction(cells[row : row + 1], j)
        matches = np.flatnonzero(entries.keys == keys[0])
        if not len(matches):
            return str(self)
        index, source = matches[0], columns[self.columns[j == self.columns[0]]]
        key = f"{self.part} {format_calendar_part(keys[0], self.part)} of {source.name}" if self.part else None
        key = key or f"{source.name} {source.format_value(keys[0])}"
        support = format_support(entries.support_counts[index], entries.key_counts[index])
        return f"{key} goes with {columns[j].format_value(entries.values[index])} in {support}"

    def _extract_keys(self, cells: EncodedTable) -> np.ndarray:
        keys = cells.values[:, self.columns[1]]
        return extract_calendar_part(keys, self.part) if self.part else keys

    def _select_direction(self, cells: EncodedTable, j: int) -> tuple[LookupEntries, np.ndarray]:
        if j == self.columns[0]:
            return self.forward, self._extract_keys(cells)
        return self.backward, cells.values[:, self.columns[0]]


@dataclass(frozen=True)
class KeyHasher:
    """A feature generator without experts. Its feature is a hash of each row's key that is equal in every chunk."""

    label: Any  # of the key column in the frame

    @property
    def feature_name(self) -> str:
        return f"key {self.label!r}"

    def hash_keys(self, aligned: AlignedTable) -> np.ndarray:
        """Return (n_rows,) floats, NaN where the row has no key."""
        if self.label not in aligned.frame:
            return np.full(len(aligned.cells), np.nan)
        raw = RawColumn(aligned.frame[self.label])
        texts = np.array([str(to_level(value)).strip() for value in raw.distinct], object)
        hashes = raw.broadcast_to_rows(pd.util.hash_array(texts, categorize=False) >> np.uint64(11), np.nan)
        hashes[raw.blank | raw.marked | raw.missing_tokens] = np.nan
        if self.label in aligned.names:
            hashes[aligned.target_mask[:, aligned.names.index(self.label)]] = np.nan
        return hashes

    def transform_table(self, aligned: AlignedTable, cells: EncodedTable, *, training: bool) -> np.ndarray | None:
        return None if training else self.hash_keys(aligned)

    def make_training_tasks(self, *_: Any) -> list[Any]:
        return []


@dataclass(eq=False, repr=False)
class KeyLookupRule(Rule):
    """A look-up over every row of the table being filled. `columns` is (target,). It holds keys, so it is not saved.

    It reads the key from the raw cells, so the key can be an id, or a level that the training sample lacks.
    """

    hasher: KeyHasher
    entries: LookupEntries

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        keys = np.asarray(cells.features.get(self.hasher.feature_name, np.full(len(cells), np.nan)))
        value, confidence = self.entries.look_up(keys)
        return RulePrediction(value, np.zeros(len(cells)), confidence, np.full(len(cells), np.nan))

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return str(self)


@dataclass
class LookupCandidate:
    entries: LookupEntries
    support_count: int
    tested_count: int
    is_rule: bool


def find_lookups(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups], rng: np.random.Generator
) -> list[LookupRule]:
    targets = [j for j, group in groups.items() if has_repeats(group)]
    if not targets:
        return []
    baseline_disagreement = np.array([1 - np.square(groups[j].counts / len(groups[j].rows)).sum() for j in targets])
    rules: list[LookupRule] = []
    mutual: set[tuple[int, int]] = set()
    for key, part, key_groups in _enumerate_keys(cells, columns, groups):
        disagreement = _estimate_disagreement(cells, key_groups, rng)[targets]
        for target in (targets[index] for index in np.flatnonzero(disagreement <= 0.4 * baseline_disagreement)):
            if target == key or (not part and (target, key) in mutual):
                continue
            forward = tabulate_lookup(key_groups, groups[target])
            if not forward.is_rule:
                continue
            name = f"the {part} of {columns[key].name}" if part else columns[key].name
            text = f"{name} determines {columns[target].name}"
            backward = forward.entries[np.arange(0)]
            if not part:
                reverse = tabulate_lookup(groups[target], key_groups)
                backward = reverse.entries
                if reverse.is_rule:
                    mutual.add((key, target))
                    text = f"{name} and {columns[target].name} determine each other"
                else:
                    backward = backward[(backward.confidence >= _MIN_AGREEMENT) & (backward.key_counts >= 5)]
            rules.append(
                LookupRule(
                    (target, key), text, forward.support_count, forward.tested_count, forward.entries, backward, part
                )
            )
    return rules


def recount_lookup(rule: LookupRule, cells: EncodedTable) -> LookupRule:
    """Return `rule`, which was found on a sample, with the entries of all of `cells`."""
    target, key = (ValueGroups.from_column(cells.values[:, j]) for j in rule.columns)
    counted = tabulate_lookup(key, target)
    return replace(
        rule, forward=counted.entries, support_count=counted.support_count, tested_count=counted.tested_count
    )


def find_key_dependents(keys: np.ndarray, cells: EncodedTable) -> list[int]:
    """Return the indices of the columns that `keys`, (n_rows,), determines, tested on the rows whose key repeats."""
    rows = _find_repeated_rows(keys)
    if not len(rows):
        return []
    disagreement = _estimate_disagreement(cells, ValueGroups.from_column(keys), np.random.default_rng(0))
    key = ValueGroups.from_column(keys[rows])
    targets = {j: ValueGroups.from_column(cells.values[rows, j]) for j in np.flatnonzero(disagreement < 0.3).tolist()}
    return [j for j, target in targets.items() if len(target.values) > 1 and tabulate_lookup(key, target).is_rule]


def find_key_pairs(schema: Schema, aligned: AlignedTable, *, ids_only: bool) -> list[tuple[KeyHasher, int]]:
    """Return (key, target index) for each look-up that a `LookupRule` from a sample of the rows cannot cover.

    The key is an id or, without `ids_only`, a modelled column that has a value with at most two known targets.
    """
    pairs = []
    passthrough = [column for column in schema.columns if column not in schema.modelled]
    for column, label in zip(passthrough, aligned.passthrough_gap_counts, strict=True):
        if column.kind in ("id", "text") and not RawColumn(aligned.frame[label]).series.dropna().astype(str).is_unique:
            hasher = KeyHasher(label)
            pairs += [(hasher, j) for j in find_key_dependents(hasher.hash_keys(aligned), aligned.cells)]
    values = aligned.cells.values
    for k, column in enumerate(() if ids_only else schema.modelled):
        for j in find_key_dependents(values[:, k], aligned.cells) if column.step >= 1 else ():
            if j != k and pd.Series(values[:, j]).groupby(values[:, k]).count().min() <= 2:
                pairs.append((KeyHasher(aligned.names[k]), j))
    return pairs


def build_key_lookups(pairs: list[tuple[KeyHasher, int]], chunks: Iterable[AlignedTable]) -> list[KeyLookupRule]:
    """Count the look-ups of `pairs` in all `chunks` of a table. Only their keys and targets are held in memory."""
    keys: dict[KeyHasher, list[np.ndarray]] = {hasher: [] for hasher, _ in pairs}
    values: dict[int, list[np.ndarray]] = {j: [] for _, j in pairs}
    for aligned in chunks if pairs else ():
        for hasher, parts in keys.items():
            parts.append(hasher.hash_keys(aligned))
        for j, parts in values.items():
            parts.append(aligned.cells.values[:, j].copy())
    lookups = (
        _build_key_lookup(hasher, np.concatenate(keys[hasher]), j, aligned.names[j], np.concatenate(values[j]))
        for hasher, j in pairs
    )
    return [lookup for lookup in lookups if lookup is not None]


def _build_key_lookup(
    hasher: KeyHasher, keys: np.ndarray, target: int, target_name: Any, values: np.ndarray
) -> KeyLookupRule | None:
    """Tabulate the `keys` that have a gap in `values`, both (n_rows,). Return None if the look-up does not hold."""
    rows = _find_repeated_rows(keys)
    keys, values = keys[rows], values[rows]
    if not 0 < np.isnan(values).sum() < len(rows):
        return None
    counted = tabulate_lookup(ValueGroups.from_column(keys), ValueGroups.from_column(values))
    entries = counted.entries
    entries = entries[np.isin(entries.keys, keys[np.isnan(values)]) & (2 * entries.support_counts > entries.key_counts)]
    if not (counted.is_rule and len(entries.keys)):
        return None
    entries.confidence[:] = smooth_frequency(counted.support_count, counted.tested_count)
    text = f"{hasher.label} determines {target_name}"
    return KeyLookupRule((target,), text, counted.support_count, counted.tested_count, hasher, entries)


def _find_repeated_rows(keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero(pd.Index(keys).duplicated(keep=False) & ~np.isnan(keys))


def has_repeats(groups: ValueGroups) -> bool:
    """Return whether values other than the mode repeat; many zeros do not make an amount column a key."""
    others = len(groups.rows) - groups.counts.max()
    return bool(others - (groups.counts == 1).sum() >= max(_MIN_REPEATED * others, 2))


def _enumerate_keys(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups]
) -> Iterator[tuple[int, str, ValueGroups]]:
    for j, whole in groups.items():
        if has_repeats(whole):
            yield j, "", whole
        if columns[j].kind == "date":
            for part in CALENDAR_PARTS:
                if part != "day" or columns[j].step < SECONDS_PER_DAY:
                    parts = ValueGroups.from_column(extract_calendar_part(cells.values[:, j], part))
                    if has_repeats(parts):
                        yield j, part, parts


def sample_row_pairs(key: ValueGroups, pair_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return two (pair_count,) arrays of row indices. The rows of a pair are distinct and share their `key`."""
    shared = np.flatnonzero(key.counts > 1)
    ends = np.cumsum(key.counts[shared])
    group = shared[ends.searchsorted(rng.integers(ends[-1], size=pair_count), side="right")]
    counts, starts = key.counts[group], key.starts[group]
    first = rng.integers(counts)
    second = (first + rng.integers(1, counts)) % counts
    return key.rows[starts + first], key.rows[starts + second]


def _estimate_disagreement(cells: EncodedTable, key: ValueGroups, rng: np.random.Generator) -> np.ndarray:
    """Return, for each column, how often two rows with the same `key` differ in it."""
    first, second = sample_row_pairs(key, _SCREENED_PAIRS, rng)
    gaps = np.abs(cells.values[first] - cells.values[second])
    compared = (gaps >= 0).sum(axis=0)
    return np.where(compared > 0, (gaps > 0).sum(axis=0) / np.maximum(compared, 1), 1)


def tabulate_lookup(key: ValueGroups, target: ValueGroups) -> LookupCandidate:
    """Tabulate the mode of `target` for each key, and score the table by leave-one-out accuracy."""
    both = (key.codes >= 0) & (target.codes >= 0)
    width = len(target.values)
    pairs, counts = np.unique(key.codes[both] * width + target.codes[both], return_counts=True)
    order = np.lexsort((-counts, pairs // width))
    (keys, values), counts = np.divmod(pairs[order], width), counts[order]
    first = np.flatnonzero(np.diff(keys, prepend=-1))
    key_counts, top = np.add.reduceat(counts, first), counts[first]
    runner_up = np.where(key_counts > top, counts[np.minimum(first + 1, len(counts) - 1)], 0)

    # Leaving one row out lowers its value's count by 1, which may cause a tie.
    hits = top * np.clip((top - runner_up) / 2, 0, 1) * (key_counts > 1)
    support, tested = int(top[key_counts > 1].sum()), int(key_counts[key_counts > 1].sum())
    agreement = smooth_frequency(hits.sum(), tested)
    frequency = np.bincount(values, counts, width) / counts.sum()
    mode = frequency.argmax()
    non_mode_count = counts[(values != mode) & np.repeat(key_counts > 1, np.diff(first, append=len(counts)))].sum()
    evidence = -(np.maximum(hits - 1, 0) * np.log(frequency[values[first]])).sum()
    evidence += (tested - hits.sum()) * np.log(1 - agreement)
    misses, expected_misses = key_counts - top, _EXPECTED_ERROR_RATE * key_counts
    systematic = misses[misses > expected_misses + 3 * np.sqrt(expected_misses) + 1].sum()
    is_rule = (
        agreement >= _MIN_AGREEMENT
        and hits[values[first] != mode].sum() >= _MIN_NON_MODE_AGREEMENT * non_mode_count
        and non_mode_count >= _MIN_REPEATED * (1 - frequency[mode]) * counts.sum()
        and systematic <= _MAX_SYSTEMATIC * tested
        and evidence >= _MIN_EVIDENCE
    )

    uncertainty = np.minimum((1 - agreement + _SINGLE_ROW_ERROR_RATE) / np.maximum(top - runner_up, 0.1) ** 2, 0.5)
    confidence = (top + 2 * agreement) / (key_counts + 2) * (1 - uncertainty)
    entries = LookupEntries(key.values[keys[first]], target.values[values[first]], top, key_counts, confidence)
    return LookupCandidate(entries, support, tested, bool(is_rule))
