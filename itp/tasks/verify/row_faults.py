"""Find duplicate rows, near duplicates and repeated ids, unless repeats are natural in the table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA

from itp.engine.rules.constraint import is_dense_and_unique
from itp.tasks.explain import quote_text
from itp.tasks.verify.profile import ReferenceProfile
from itp.tasks.verify.report import RowFinding
from itp.tasks.verify.univariate import ObservedTable

KINDS = ("near_duplicate", "repeated_id", "duplicate", "shifted")
MAX_DUPLICATE_SHARE = 0.05  # above which repeats are a property of the table
MAX_NEAR_DUPLICATE_SHARE, MAX_UNEXPLAINED_SHARE = 0.02, 0.003
MAX_REPEATED_ID_SHARE = 0.03
ALLOWED_REPEATS = 3  # on top of each share, for short tables
MAX_CHANCE_SHARE = 0.15  # of the repeats; low, as the estimate of chance repeats is a lower bound
MAX_EXPECTED_COPIES = 0.01  # of a row, if the columns were independent
MAX_EXPECTED_NEAR_COPIES = 1e-6  # lower, as there are many ways to differ in one cell
MIN_BLOCK_ROWS, MAX_BLOCK_COPIES = 8, 3
MIN_TEXT_SIMILARITY = 0.75


@dataclass
class RowKeys:
    """What the search for exact repeats needs of each row, so that it can span the chunks of a file."""

    positions: np.ndarray  # (n_rows,) without total rows and blank rows
    hashes: np.ndarray  # (n_rows,) uint64
    log_probabilities: np.ndarray  # (n_rows,) if the columns were independent
    id_hashes: dict[str | int, np.ndarray]  # by id column and unique column, (n_rows,) uint64; 0 for a blank
    unique_names: list[str | int]  # the columns that have a uniqueness rule
    chance_rate: float  # the expected number of chance duplicates, over n_rows squared

    @classmethod
    def concatenate_all(cls, parts: Sequence["RowKeys"]) -> "RowKeys":
        names = ("positions", "hashes", "log_probabilities")
        positions, hashes, log_probabilities = (np.concatenate([vars(part)[name] for part in parts]) for name in names)
        id_hashes = {
            name: np.concatenate([part.id_hashes.get(name, np.zeros_like(part.hashes)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.id_hashes)
        }
        unique_names = list(dict.fromkeys(name for part in parts for name in part.unique_names))
        chance_rate = sum(part.chance_rate * len(part.hashes) for part in parts) / max(len(hashes), 1)
        return cls(positions, hashes, log_probabilities, id_hashes, unique_names, chance_rate)


class RowComparison:
    """Hashes of the cells of a table. A row's hash is their sum, so any column can be left out of it."""

    def __init__(self, observed: ObservedTable) -> None:
        self.observed, rows = observed, observed.rows
        self.kinds = dict.fromkeys(range(rows.frame.shape[1]), "text")
        self.kinds |= {i: observed.schema.get_column(name).kind for name, i in observed.frame_indices.items()}
        is_filled = (
            np.array([~raw.blank for raw in rows.raw_columns]).reshape(len(self.kinds), len(rows)) & ~rows.marked.T
        )
        self.positions = np.flatnonzero(~rows.totals & (is_filled.sum(0) > 1))
        self.is_filled = is_filled[:, self.positions]
        self.cell_hashes = np.zeros(self.is_filled.shape, np.uint64)
        for index in self.kinds:
            self.cell_hashes[index] = self._hash_cells(index)
        self.hashes = self.cell_hashes.sum(0)
        self.is_first = ~pd.Series(self.hashes).duplicated().to_numpy()
        self.log_frequencies, self.collision_odds = (
            np.zeros(self.is_filled.shape, np.float32),
            np.zeros(len(self.kinds)),
        )
        for index, hashes in enumerate(self.cell_hashes if len(self.positions) else ()):
            codes, _ = pd.factorize(hashes)
            counts = np.bincount(codes, self.is_first)
            self.log_frequencies[index] = np.log((counts - 0.9) / counts.sum())[codes] * self.is_filled[index]
            collision = (counts * (counts - 1)).sum() / counts.sum() ** 2
            self.collision_odds[index] = min(collision / (1 - collision), 2)

    def _hash_cells(self, index: int) -> np.ndarray:
        """Hash the encoded value where there is one, because the chunks of a file may differ in dtype."""
        aligned, label = self.observed.aligned, self.observed.rows.frame.columns[index]
        values = np.full(len(self.positions), np.nan)
        if label in aligned.names:
            values = aligned.cells.values[self.positions, aligned.names.index(label)] + 0.0
        hashes, is_text = pd.util.hash_array(values), np.isnan(values) & self.is_filled[index]
        if is_text.any():
            hashes[is_text] = pd.util.hash_array(self._read_texts(index)[is_text])
        return pd.util.hash_array(hashes + np.uint64(index + 1)) * self.is_filled[index]

    def _read_texts(self, index: int) -> np.ndarray:
        raw = self.observed.rows.raw_columns[index]
        return raw.format_texts(np.zeros(len(raw), bool))[self.positions]

    def _estimate_chance_count(self, hashes: np.ndarray, indices: Sequence[int]) -> float:
        """Estimate how many of `hashes` repeat by chance, from the rows that differ only in one of `indices`.

        If two rows that agree elsewhere differ in a column by chance, they also agree in it by chance, with the odds
        of any two rows. That needs no model of how the other columns depend on each other.
        """
        is_first = ~pd.Series(hashes).duplicated().to_numpy()
        counts = [_count_repeats((hashes - self.cell_hashes[i])[is_first]) for i in indices]
        return float((np.maximum(np.array(counts) - 1, 0) * self.collision_odds[list(indices)]).max(initial=0))

    def _find_unique_names(self) -> list[str | int]:
        """Return the ids that the schema declares unique, and the numbers that are unique among the distinct rows."""
        observed = self.observed
        names = [rule.target for rule in observed.schema.unique_rules]
        for name, index in observed.frame_indices.items():
            column, raw = observed.schema.get_column(name), observed.rows.raw_columns[index]
            if column.kind == "number" and column.step == 1:
                values = observed.aligned.cells.values[
                    :, observed.aligned.names.index(observed.rows.frame.columns[index])
                ]
            elif column.kind == "id" and raw.is_numeric:
                values = raw.series.to_numpy(float, na_value=np.nan)
            else:
                continue
            values = values[self.positions[self.is_first & self.is_filled[index]]]
            if is_dense_and_unique(np.sort(pd.unique(values)), len(values), 1):
                names.append(name)
        return names

    def get_keys(self, profile: ReferenceProfile) -> RowKeys:
        indices = self.observed.frame_indices
        unique_names = self._find_unique_names() if profile.duplicate_share is None else profile.unique_names
        unique_names = [name for name in unique_names if name in indices]
        id_hashes = {name: self.cell_hashes[i] for name, i in indices.items() if self.kinds[i] == "id"}
        id_hashes |= {name: self.cell_hashes[indices[name]] for name in unique_names}
        chance_rate = self._estimate_chance_count(self.hashes, list(self.kinds)) / max(len(self.hashes), 1) ** 2
        return RowKeys(self.positions, self.hashes, self.log_frequencies.sum(0), id_hashes, unique_names, chance_rate)

    def find_near_duplicates(self) -> list[RowFinding]:
        """Return the rows that repeat an earlier one except for their ids and at most one other cell."""
        indices = [index for index, kind in self.kinds.items() if kind != "id"]
        hashes, log_probabilities = self.cell_hashes[indices].sum(0), self.log_frequencies[indices].sum(0)
        row_count, originals = len(hashes), _find_originals(hashes)
        expected_copies = np.exp(log_probabilities.astype(float)) * row_count
        rows = np.flatnonzero((originals >= 0) & self.is_first)
        max_count = MAX_NEAR_DUPLICATE_SHARE * row_count + ALLOWED_REPEATS
        chance_count = self._estimate_chance_count(hashes, indices) if len(rows) else 0
        if len(rows) > max_count or chance_count > MAX_CHANCE_SHARE * len(rows):
            return []
        pairs = {row: (originals[row], 0.9) for row in rows[expected_copies[rows] < 1e-3 * MAX_EXPECTED_COPIES]}
        distinct, unexplained_count = np.flatnonzero(originals < 0), 0
        unexplained: dict[int, dict[int, tuple[int, float]]] = {}
        for index in indices:
            others = _find_originals((hashes - self.cell_hashes[index])[distinct])
            rows, others = distinct[others >= 0], distinct[others[others >= 0]]
            unexplained_count += len(rows)
            if not 0 < len(rows) <= max_count:
                continue
            texts = self._read_texts(index)
            is_informative = expected_copies[rows] < MAX_EXPECTED_NEAR_COPIES * np.exp(
                self.log_frequencies[index, rows]
            )
            for row, other in zip(rows[is_informative], others[is_informative], strict=True):
                if self.kinds[index] in ("text", "category") and _is_respelling(texts[row], texts[other]):
                    pairs[row], unexplained_count = (other, 0.9), unexplained_count - 1
                elif self.kinds[index] != "date":  # the same transaction on another day is usually a recurring one
                    unexplained.setdefault(index, {})[row] = other, 0.6
        has_ids, repeat_count = len(indices) < len(self.kinds), int((~self.is_first).sum())
        is_rare = unexplained_count <= MAX_UNEXPLAINED_SHARE * row_count + ALLOWED_REPEATS
        if is_rare and not has_ids and repeat_count <= MAX_DUPLICATE_SHARE * row_count + ALLOWED_REPEATS:
            # Where similar rows are natural, more of them differ in two cells than in one.
            for index, column_pairs in unexplained.items():
                reduced = hashes[distinct] - self.cell_hashes[index, distinct]
                counts = [_count_repeats(reduced - self.cell_hashes[i, distinct]) for i in indices if i != index]
                if (np.array(counts) - _count_repeats(reduced)).sum() < len(column_pairs):
                    pairs = column_pairs | pairs
        return [self._describe_near_duplicate(row, *pair) for row, pair in pairs.items()]

    def _describe_near_duplicate(self, row: int, other: int, probability: float) -> RowFinding:
        rows, positions = self.observed.rows, self.positions[[row, other]].tolist()
        differences = []
        for index in np.flatnonzero(self.cell_hashes[:, row] != self.cell_hashes[:, other]).tolist():
            new, old = (format_raw_cell(self.observed, position, index) for position in positions)
            differences.append(f"{rows.frame.columns[index]} is {new} instead of {old}")
        reason = f"it repeats an earlier row, except that {' and '.join(differences)}"
        return RowFinding(positions[0], positions[1], "near_duplicate", probability, reason)


def format_raw_cell(observed: ObservedTable, position: int, index: int) -> str:
    """Format a cell for a reason, in the notation of its file."""
    rows = observed.rows
    if rows.raw_columns[index].blank[position]:
        return "blank"
    value = rows.frame.iloc[position, index]
    if isinstance(value, str):
        return quote_text(value)
    return rows.format_cell(rows.frame.columns[index], value) if rows.format_cell else str(value)


def _is_respelling(text: str, other: str) -> bool:
    """Texts that differ in a digit, such as two sizes or rooms, name different things."""
    text, other = (" ".join(each.casefold().split()) for each in (text, other))
    has_same_digits = list(filter(str.isdigit, text)) == list(filter(str.isdigit, other))
    return has_same_digits and OSA.normalized_similarity(text, other) >= MIN_TEXT_SIMILARITY


def _count_repeats(hashes: np.ndarray) -> int:
    return len(hashes) - len(pd.unique(hashes))


def _find_originals(hashes: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each hash, or -1 for that occurrence itself."""
    codes, _ = pd.factorize(hashes)
    is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    return np.where(is_first, -1, np.flatnonzero(is_first)[codes])


def merge_row_findings(findings: list[RowFinding]) -> list[RowFinding]:
    """Keep one finding for each row, by position: the one whose kind is last in `KINDS`."""
    by_position = {each.position: each for each in sorted(findings, key=lambda each: KINDS.index(each.kind))}
    return [by_position[position] for position in sorted(by_position)]


def measure_repeats(keys: RowKeys) -> tuple[float, dict[str | int, float]]:
    """Return the share of duplicate rows, and each id column's share of repeats in the other rows."""
    is_first = _find_originals(keys.hashes) < 0
    id_shares = {
        name: float(((_find_originals(hashes) >= 0) & (hashes != 0) & is_first).sum() / max((hashes != 0).sum(), 1))
        for name, hashes in keys.id_hashes.items()
    }
    return float((~is_first).sum() / max(len(is_first), 1)), id_shares


def find_repeated_rows(keys: RowKeys, profile: ReferenceProfile) -> list[RowFinding]:
    """Return the exact duplicates, and the other rows that repeat the table's key or a unique column."""
    originals, (_, id_shares) = _find_originals(keys.hashes), measure_repeats(keys)
    key_name = _select_key(keys, id_shares, profile)
    findings = list(_find_duplicates(keys, originals, profile, key_name))
    for name in dict.fromkeys([*keys.unique_names, *([] if key_name is None else [key_name])]):
        if not profile.repeated_id_shares and name != key_name and id_shares[name] > MAX_REPEATED_ID_SHARE:
            continue  # unique only within a chunk or a sample
        others = _find_originals(keys.id_hashes[name])
        reason = f"an earlier row has the same {name} but other values, and {name} is otherwise unique"
        findings += [
            RowFinding(int(keys.positions[row]), int(keys.positions[others[row]]), "repeated_id", 0.95, reason)
            for row in np.flatnonzero((others >= 0) & (originals < 0) & (keys.id_hashes[name] != 0))
        ]
    return findings


def _select_key(keys: RowKeys, id_shares: dict[str | int, float], profile: ReferenceProfile) -> str | int | None:
    """Return the first id column that is nearly unique, in the reference if any. Others may be foreign keys."""
    shares = profile.repeated_id_shares or id_shares
    limit = MAX_REPEATED_ID_SHARE + (0 if profile.repeated_id_shares else 1 / max(len(keys.hashes), 1))
    return next((name for name in keys.id_hashes if shares.get(name, 1) <= limit), None)


def _find_duplicates(
    keys: RowKeys, originals: np.ndarray, profile: ReferenceProfile, key_name: str | int | None
) -> Iterator[RowFinding]:
    row_count, is_copy = len(originals), originals >= 0
    count = int(is_copy.sum())
    if not count:
        return
    expected_copies = np.exp(keys.log_probabilities.astype(float)) * row_count
    chance_share = keys.chance_rate * row_count**2 / count
    is_frequent = count > MAX_DUPLICATE_SHARE * row_count + ALLOWED_REPEATS
    if profile.duplicate_share is not None:
        is_frequent = profile.duplicate_share > MAX_DUPLICATE_SHARE or (is_frequent and profile.duplicate_share > 0.01)
    is_natural = is_frequent or chance_share > MAX_CHANCE_SHARE
    is_informative = expected_copies < min(MAX_EXPECTED_COPIES, count / row_count / 10)
    is_certain = _find_repeated_blocks(originals) & (expected_copies < 1)
    if key_name is not None:
        is_certain |= keys.id_hashes[key_name] != 0
    for row in np.flatnonzero(is_copy & (is_certain | (is_informative & (not is_natural)))):
        probability = 0.99 if is_certain[row] else round(0.95 - chance_share, 2)
        position, other_position = keys.positions[[row, originals[row]]].tolist()
        yield RowFinding(
            position, other_position, "duplicate", probability, "it repeats an earlier row in every column"
        )


def _find_repeated_blocks(originals: np.ndarray) -> np.ndarray:
    """Return the mask of the runs of rows that repeat a run in order, as when a file is appended twice."""
    is_copy = originals >= 0
    continues = np.append(False, is_copy[:-1] & (np.diff(originals) == 1))
    run_ids = np.cumsum(~continues)
    copy_counts = np.bincount(originals[is_copy], minlength=len(originals))[originals]
    return is_copy & (np.bincount(run_ids)[run_ids] >= MIN_BLOCK_ROWS) & (copy_counts <= MAX_BLOCK_COPIES)
