"""Suggest exact values for a new row from the rows above it.

A generator finds the most recent rows whose context (two features, such as a typed key or the value above) equals
that of the new row, and each match proposes a value. Per column, generators are selected greedily by hit rate, and a
conditional logit model with a "none of these" outcome turns their votes into probabilities.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from itp.columns.encoding import Column
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.errors import InputError
from itp.features.history_generators import (
    CHANGED,
    COLUMN_A,
    COLUMN_OFFSET,
    COPY,
    FEATURE_A,
    KEY_OFFSET,
    MODE,
    NO_CONTEXT,
    PLUS,
    PREVIOUS,
    PREVIOUS_STEP,
    ROTATION,
    ROW_OFFSET,
    RUN_LENGTH,
    STEP,
    TARGET,
    UNKNOWN,
    UNUSED,
    VALUE,
    WINDOW_ROW_COUNT,
    CellEncoder,
    Window,
    compute_typed_features,
    encode_months,
    find_least_recent,
    find_matches,
    get_required_columns,
    hash_cells,
    hash_contexts,
    propose_cells,
)
from itp.stored import stored

MATCH_COUNT = 8
SELECTION_ROW_COUNT = 500
TRAINING_ROW_COUNT = 1000
MAX_INPUT_COLUMNS = 14
MAX_SELECTED_GENERATORS = 6
MIN_ORDER_TEST_ROWS = 60
MIN_ORDER_Z_SCORE = 3.0
MAX_SEARCHED_COLUMNS = 60  # later columns get the default generators, which bounds the time of a wide table's fit
MIN_OFFSET_FRACTION = 0.15  # of rows that share their difference from another column, for that to be an operand
MAX_DISTINCT_FRACTION = 0.97
MAX_EXACT_DIGITS = 13
MAX_CACHED_HISTORIES, MAX_MEMO_SIZE = 4, 50_000
MIN_REFIT_ROW_RATIO = 4  # a history this much longer than the training table has better evidence
L2_PENALTY = 1.0


def _build_vote_features() -> np.ndarray:
    """Return (n_states, 5) features of a state: (is the latest match, agreeing matches, all matches)."""
    is_latest, count, total = np.indices((2, MATCH_COUNT + 1, MATCH_COUNT + 1)).reshape(3, -1)
    share = count / np.maximum(total, 1)
    return np.column_stack([is_latest, np.log1p(count), share, count == total, (count / MATCH_COUNT) ** 2])


VOTE_FEATURES = _build_vote_features()
PRIOR_WEIGHTS, PRIOR_BIAS = np.array([0.3, 0.2, 0.5, 0.3, 0.5]), 2.0


@stored("features.history_model")
@dataclass
class HistoryModel:
    """Fitted state, without rows or values. Head 0 applies when all inputs of a column are typed, otherwise head 1."""

    generators: np.ndarray  # (n_generators, 8) int, sorted by TARGET and MODE
    weights: np.ndarray  # (2, n_generators, 5)
    biases: np.ndarray  # (2, n_columns): the logit of "none of these"
    is_ordered: np.ndarray  # (n_columns,) bool: False if shuffling the rows loses no hits


def _make_generator(
    target: int, mode: int, first: tuple[int, int], second: tuple[int, int] = NO_CONTEXT, operands: Sequence[int] = ()
) -> tuple[int, ...]:
    return (target, mode, *first, *second, *(operands or (UNUSED, UNUSED)))


def _propose_for_rows(
    generators: np.ndarray, window: Window, rows: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Replay `rows` of the window. Return proposal hashes, their validity and the matches."""
    cells, matches = window.cells, find_matches(generators, window, rows, count)
    proposed, is_valid = propose_cells(generators, cells, cells[:, rows - 1], cells[:, rows], matches)
    return hash_cells(proposed), is_valid, matches


def _score_generators(generators: np.ndarray, window: Window, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (n_generators, n_rows) hits of the latest match, and hit rates given whether the next match agrees."""
    hashes, is_valid, _ = _propose_for_rows(generators, window, rows, 2)
    hits = is_valid[0] & (hashes[0] == window.features[VALUE, generators[0, TARGET], rows])
    states = is_valid[0] * (1 + is_valid[1] * (1 + (hashes[0] == hashes[1]))) + 4 * np.arange(len(hits))[:, None]
    rates = np.bincount(states.ravel(), hits.ravel()) / (np.bincount(states.ravel()) + 2)
    return hits, rates[states]


def _has_common_offset(targets: np.ndarray, operands: np.ndarray) -> bool:
    """Whether `targets` often equal `operands`, or differ from them by one amount, as a due date does from a date."""
    if np.mean(targets == operands) > 0.03:
        return True
    offset_count, target_count = (
        np.unique(cells.real.round(6), return_counts=True)[1].max() for cells in (targets - operands, targets)
    )
    return bool(offset_count > max(MIN_OFFSET_FRACTION * len(targets), 2 * target_count))


def _list_generators(target: int, window: Window, rows: np.ndarray) -> list[tuple[int, ...]]:
    """List the generators with one context feature. The first three are used for every column."""
    cells, column_count = window.cells, len(window.cells) - 1
    # Keys tend to be the first columns of a table, and operands tend to be adjacent to their result.
    by_distance = sorted(range(column_count), key=lambda column: 0 if column < 4 else abs(column - target))
    inputs = [column for column in by_distance if column < target][:MAX_INPUT_COLUMNS]
    contexts = [(PREVIOUS_STEP, target), (RUN_LENGTH, target), *product((VALUE, CHANGED), inputs)]
    contexts += [(STEP, column) for column in inputs if cells[column].real.any()]
    contexts += [(PREVIOUS, column) for column in by_distance[:MAX_INPUT_COLUMNS]]
    pool = [(COPY, NO_CONTEXT), (ROW_OFFSET, NO_CONTEXT), (COPY, (PREVIOUS, target)), (ROTATION, NO_CONTEXT)]
    if target >= MAX_SEARCHED_COLUMNS:
        return [_make_generator(target, mode, context) for mode, context in pool[:3]]
    # No context can help a mode whose outcomes hardly ever repeat, as with a measurement.
    for mode, feature in ((COPY, VALUE), (ROW_OFFSET, STEP)):
        if len(np.unique(window.features[feature, target])) < MAX_DISTINCT_FRACTION * cells.shape[1]:
            pool += product([mode], contexts)
    if cells[target].real.any():
        pool += [(KEY_OFFSET, (VALUE, column)) for column in inputs]
    generators = [_make_generator(target, mode, context) for mode, context in pool]
    for column in inputs:
        if _has_common_offset(cells[target, rows], cells[column, rows]):
            operands = (column, UNUSED)
            for context in [NO_CONTEXT, *product((VALUE, CHANGED), inputs[:7])]:
                generators.append(_make_generator(target, COLUMN_OFFSET, context, operands=operands))
    amounts, steps = cells.real[:, rows], (cells[target, rows] - cells[target, rows - 1]).real
    for plus, minus in product([UNUSED, *inputs], repeat=2):
        if np.mean((steps != 0) & (np.abs(amounts[plus] - amounts[minus] - steps) < 1e-6)) > 0.25:
            generators.append(_make_generator(target, ROW_OFFSET, NO_CONTEXT, operands=(plus, minus)))
    return list(dict.fromkeys(generators))


def _select_greedily(hits: np.ndarray, rates: np.ndarray) -> list[int]:
    """Add the generators that most reduce the Brier score when the one with the highest rate answers each row."""
    gains = rates * (2 * hits - rates)
    selected, best_rates, best_gains = [0, 1, 2], np.zeros(hits.shape[1]), np.zeros(hits.shape[1])
    for _ in range(MAX_SELECTED_GENERATORS):
        totals = ((rates > best_rates) * (gains - best_gains)).sum(axis=1)
        index = int(totals.argmax())
        if totals[index] < 1:
            break
        best_gains = np.where(rates[index] > best_rates, gains[index], best_gains)
        best_rates = np.maximum(best_rates, rates[index])
        selected.append(index)
    return list(dict.fromkeys(selected))


def _select_generators(target: int, window: Window, rows: np.ndarray) -> np.ndarray:
    """Select among single contexts, then again with pairs of the best contexts added."""
    pool = np.array(_list_generators(target, window, rows))
    hits, rates = _score_generators(pool, window, rows)
    selected = _select_greedily(hits, rates)
    ranked = [*selected, *np.argsort(-(hits * rates).sum(axis=1), kind="stable")[:12]]
    contexts = dict.fromkeys((int(pool[index, FEATURE_A]), int(pool[index, COLUMN_A])) for index in ranked)
    contexts.pop(NO_CONTEXT)
    pairs = [
        _make_generator(target, mode, *pair) for pair in combinations([*contexts][:7], 2) for mode in (COPY, ROW_OFFSET)
    ]
    pool = np.array([*pool[list(dict.fromkeys(ranked))], *pairs])
    generators = pool[_select_greedily(*_score_generators(pool, window, rows))]
    # An offset from a typed column must also apply while its context is not typed yet.
    operands = generators[generators[:, MODE] == COLUMN_OFFSET, PLUS:].tolist()
    fallbacks = [_make_generator(target, COLUMN_OFFSET, NO_CONTEXT, operands=pair) for pair in operands]
    generators = np.array(list(dict.fromkeys([*map(tuple, generators.tolist()), *fallbacks])))
    return generators[np.argsort(generators[:, MODE], kind="stable")]


def _count_votes(
    hashes: np.ndarray, is_valid: np.ndarray, matches: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge equal proposals within each group (a row in training, a column in prediction).

    Returns the state index and the candidate index of each vote, and each candidate's (match, generator, row) index.
    """
    is_equal = (hashes[:, None] == hashes) & is_valid
    is_first = is_valid & ~(is_equal & np.tri(len(hashes), k=-1, dtype=bool)[:, :, None, None]).any(axis=1)
    generator, row, match = np.nonzero(is_first.transpose(1, 2, 0))
    counts, totals = is_equal.sum(axis=1, dtype=np.uint8)[match, generator, row], (matches >= 0).sum(axis=0)
    states = ((match == 0) * (MATCH_COUNT + 1) + counts) * (MATCH_COUNT + 1) + totals[generator, row]
    keys = hashes[match, generator, row] + np.broadcast_to(groups, totals.shape)[generator, row].astype(np.uint64)
    _, first, candidates = np.unique(keys, return_index=True, return_inverse=True)
    return generator * len(VOTE_FEATURES) + states, candidates, np.stack([match, generator, row])[:, first]


def _compute_softmax(logits: np.ndarray, groups: np.ndarray, group_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return probabilities, and each group's normalizer, which includes "none of these" at logit 0."""
    odds = np.exp(np.minimum(logits, 200))
    totals = np.bincount(groups, odds, group_count) + 1
    return odds / totals[groups], totals


def _fit_head(
    hashes: np.ndarray, is_valid: np.ndarray, matches: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return (n_generators, 5) weights and the bias that maximize the penalized likelihood of `expected` hashes."""
    _, generator_count, row_count = hashes.shape
    states, candidates, sources = _count_votes(hashes, is_valid, matches, np.arange(row_count))
    rows = sources[2]
    is_hit = hashes[tuple(sources)] == expected[rows]
    prior = np.append(np.tile(PRIOR_WEIGHTS, generator_count), PRIOR_BIAS)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        table = parameters[:-1].reshape(generator_count, -1) @ VOTE_FEATURES.T
        logits = np.bincount(candidates, table.ravel()[states], len(rows)) - parameters[-1]
        probabilities, totals = _compute_softmax(logits, rows, row_count)
        errors, shift = probabilities - is_hit, parameters - prior
        gradient = np.bincount(states, errors[candidates], table.size).reshape(table.shape) @ VOTE_FEATURES
        loss = np.log(totals).sum() - logits[is_hit].sum() + L2_PENALTY * shift @ shift / 2
        return loss, np.append(gradient, -errors.sum()) + L2_PENALTY * shift

    fitted = minimize(compute_loss, prior, jac=True, method="L-BFGS-B", options={"maxiter": 25, "ftol": 1e-4}).x
    return fitted[:-1].reshape(generator_count, -1), float(fitted[-1])


def _detect_order(generators: np.ndarray, window: Window, shuffled: Window, rows: np.ndarray) -> bool:
    """Whether any generator has significantly more hits in file order. True if the test has no power."""
    if len(rows) < MIN_ORDER_TEST_ROWS or not window.features[CHANGED, generators[0, TARGET], rows].any():
        return True
    actual, baseline = (_score_generators(generators, each, rows)[0].mean(axis=1) for each in (window, shuffled))
    variance = (actual * (1 - actual) + baseline * (1 - baseline) + 1 / len(rows)) / len(rows)
    return bool(((actual - baseline) / np.sqrt(variance)).max() > MIN_ORDER_Z_SCORE)


@threadpool_limits.wrap(limits=1, user_api="blas")  # L-BFGS on vectors this short is slower with threads
def fit_history(cells: np.ndarray, columns: Sequence[Column]) -> HistoryModel:
    """Fit on the (n_columns, n_rows) `cells` of `columns`, in file order."""
    rng, row_count = np.random.default_rng(0), cells.shape[1]
    window, shuffled = (Window.from_cells(each, columns) for each in (cells, cells[:, rng.permutation(row_count)]))
    rows = np.arange(1, row_count)[-TRAINING_ROW_COUNT:]
    selection_rows = np.sort(rng.permutation(rows)[:SELECTION_ROW_COUNT]) if len(rows) else np.zeros(1, int)
    selected, weights, biases, is_ordered = [], [], [], []
    for target in range(len(columns)):
        generators = _select_generators(target, window, selection_rows)
        hashes, is_valid, matches = _propose_for_rows(generators, window, rows, MATCH_COUNT)
        last_inputs = get_required_columns(generators).max(axis=1)
        is_available = last_inputs[:, None] < rng.integers(0, max(last_inputs.max(), 0) + 1, len(rows))
        expected = window.features[VALUE, target, rows]
        complete = _fit_head(hashes, is_valid, matches, expected)
        partial = complete if is_available.all() else _fit_head(hashes, is_valid & is_available, matches, expected)
        selected.append(generators)
        weights.append([complete[0], partial[0]])
        biases.append([complete[1], partial[1]])
        is_ordered.append(_detect_order(generators, window, shuffled, rows))
    return HistoryModel(np.vstack(selected), np.concatenate(weights, axis=1), np.array(biases).T, np.array(is_ordered))


class HistoryIndex:
    """The last rows of one history, indexed by context. Calls keep no state but a cache, so threads can share it."""

    def __init__(self, model: HistoryModel, encoder: CellEncoder, cells: np.ndarray) -> None:
        self.model, self.encoder, self.cells = model, encoder, cells
        self.window = Window.from_cells(cells, encoder.schema.columns)
        # Latest row first, so that argmax finds the latest match. The new row is the last entry and ends the search.
        self.contexts = hash_contexts(model.generators, np.roll(self.window.features[:, :, ::-1], -1, axis=2))
        self.rotations = np.full((MATCH_COUNT, len(model.generators), 1), -1)
        for index in np.flatnonzero(model.generators[:, MODE] == ROTATION):
            hashes = self.window.features[VALUE, model.generators[index, TARGET]]
            self.rotations[:, index] = find_least_recent(hashes, np.array([cells.shape[1]]), MATCH_COUNT)
        self.required_columns = get_required_columns(model.generators)
        self.vote_logits = model.weights @ VOTE_FEATURES.T
        self._value_counts: dict[int, dict[Any, int]] = {}

    def predict_values(self, typed: np.ndarray, counts: Mapping[int, int | None]) -> dict[int, dict[Any, float]]:
        """Return the probabilities of the likeliest values (see `CellEncoder.decode_cell`), by column index.

        `typed` holds the new row's cells. `counts` gives the number of values for each requested column; None is all.
        """
        cells, probabilities, targets, is_derived = self._rank_candidates(typed)
        bounds, predictions = np.searchsorted(targets, np.arange(len(typed) + 1)).tolist(), {}
        for index, count in counts.items():
            predictions[index] = prediction = dict[Any, float]()
            for position in range(*bounds[index : index + 2])[:count]:
                cell = cells[position]
                if is_derived[position] and not cell.imag and abs(cell.real) < 10**MAX_EXACT_DIGITS:
                    cell = complex(float(f"{round(cell.real, 9):.{MAX_EXACT_DIGITS}g}"))
                value = self.encoder.decode_cell(cell)
                prediction[value] = prediction.get(value, 0) + probabilities[position]
        return predictions

    def _rank_candidates(self, typed: np.ndarray) -> tuple[list[complex], list[float], np.ndarray, list[bool]]:
        """Return the candidates' cells, probabilities, columns and derivation flags, by column and then by rank."""
        model, cells, row_count = self.model, self.window.cells, self.cells.shape[1]
        current = np.append(encode_months(typed, self.window.monthly_offsets), 0)
        is_typed = current != UNKNOWN
        is_available, all_targets = is_typed[self.required_columns].all(axis=1), model.generators[:, TARGET]
        heads = np.minimum(np.bincount(all_targets[~is_available], minlength=len(typed)), 1)
        active = np.flatnonzero(is_available & ~is_typed[all_targets])
        generators, targets, above = model.generators[active], all_targets[active], cells[:, row_count - 1]
        features = np.vstack([compute_typed_features(current, above), self.window.features[PREVIOUS:, :, -1]])
        is_match = self.contexts[active] == hash_contexts(generators, features)[:, None]
        matches, positions = np.empty((MATCH_COUNT, len(active), 1), int), np.arange(len(active))
        for rank in range(MATCH_COUNT):
            is_match[:, -1] = True
            distances = is_match.argmax(axis=1)
            matches[rank, :, 0], is_match[positions, distances] = row_count - 1 - distances, False
        matches = np.where(generators[:, MODE, None] == ROTATION, self.rotations[:, active], matches)
        proposed, is_valid = propose_cells(generators, cells, above[:, None], current[:, None], matches)
        states, candidates, sources = _count_votes(hash_cells(proposed), is_valid, matches, targets[:, None])
        votes, groups = self.vote_logits[heads[targets], active].ravel()[states], targets[sources[1]]
        logits = np.bincount(candidates, votes, len(groups)) - model.biases[heads[groups], groups]
        probabilities, _ = _compute_softmax(logits, groups, len(typed))
        order = np.lexsort((sources[0], -probabilities, groups))
        sources = sources[:, order]
        is_derived = np.isin(generators[sources[1], MODE], (ROW_OFFSET, KEY_OFFSET))
        return proposed[tuple(sources)].tolist(), probabilities[order].tolist(), groups[order], is_derived.tolist()

    def filter_values(
        self, index: int, history: dict[Any, float], predicate: Callable[[Any], bool]
    ) -> dict[Any, float]:
        """Condition `history` on `predicate`, after spreading "none of these" over column `index` by frequency."""
        if (values := self._value_counts.get(index)) is None:
            counts = Counter(self.cells[index, ::-1].tolist())
            values = {self.encoder.decode_cell(cell): count for cell, count in counts.items() if cell != UNKNOWN}
            self._value_counts[index] = values
        others = {value: count for value, count in values.items() if value not in history}
        # Good-Turing: unseen values are as frequent as values seen once, and pass the predicate as often.
        singletons = [value for value, count in values.items() if count == 1]
        unit = max(1 - sum(history.values()), 1e-6) / (sum(others.values()) + len(singletons) + 1)
        history = history | {value: unit * count for value, count in others.items()}
        accepted = {value: probability for value, probability in history.items() if predicate(value)}
        total = sum(accepted.values()) + unit * (sum(value in accepted for value in singletons) + 0.5)
        return {value: probability / total for value, probability in accepted.items()}


class HistoryCache:
    """Builds the index of each history, and keeps the latest ones in memory. A copy or a pickle is empty.

    An entry is reused only for equal cells, so a result never depends on the histories of other calls.
    """

    def __init__(self, schema: Schema, model: HistoryModel | None, training_row_count: int) -> None:
        self._arguments = (schema, model, training_row_count)
        self._encoder = CellEncoder(schema)
        self._indexes: tuple[HistoryIndex, ...] = ()
        self._refitted: tuple[tuple[np.ndarray, HistoryModel], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return HistoryCache, self._arguments

    def get_index(self, history: Any) -> HistoryIndex | None:
        """Return the index of the table `history`, or None if it has no rows."""
        schema, model, training_row_count = self._arguments
        if self._encoder.memo_size > MAX_MEMO_SIZE + WINDOW_ROW_COUNT * len(schema.columns):
            self._encoder = CellEncoder(schema)
        encoder, rows = self._encoder, _wrap_history(history)
        if not len(rows) or not (cells := encoder.encode_rows(rows, len(rows))).size:
            return None
        if model is None or MIN_REFIT_ROW_RATIO * training_row_count <= min(len(rows), TRAINING_ROW_COUNT):
            # The fit omits up to an eighth of the rows, so that most appended rows reuse it.
            block_size = min(2 ** max(int(math.log2(len(rows))) - 3, 0), 128)
            model = self._get_refitted_model(encoder.encode_rows(rows, len(rows) // block_size * block_size))
        indexes = self._indexes
        index = next((each for each in indexes if each.model is model and np.array_equal(each.cells, cells)), None)
        if index is None or index.encoder is not encoder:
            index = HistoryIndex(model, encoder, cells)
            self._indexes = (index, *indexes)[:MAX_CACHED_HISTORIES]
        return index

    def _get_refitted_model(self, cells: np.ndarray) -> HistoryModel:
        model = next((model for fitted_cells, model in self._refitted if np.array_equal(fitted_cells, cells)), None)
        if model is None:
            model = fit_history(cells, self._encoder.schema.columns)
            self._refitted = ((cells, model), *self._refitted)[:MAX_CACHED_HISTORIES]
        return model


def _wrap_history(history: Any) -> InputFrame | Sequence[Mapping[Any, Any]]:
    if isinstance(history, list | tuple) and all(isinstance(row, dict) for row in history):
        return history
    if isinstance(history, Mapping | pd.Series):
        raise InputError("history must be a table or a list of rows, not one row. Pass [row].", option="history")
    return InputFrame.from_data(history)
