"""String rules applied to tables: learning them, and deriving, suggesting and checking cells as they are written."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from itp.columns.continuous import NumberColumn
from itp.columns.edits import ColumnEdits
from itp.columns.encoding import MODELLED_KINDS, Column, EncodedTable, find_marked_cells, to_object_array
from itp.columns.frames import InputFrame
from itp.columns.redaction import RedactedColumn, contains_identifier, is_paragraph
from itp.columns.schema import AlignedTable, Schema
from itp.columns.series import RawCell, RawColumn, assign_cells, make_blank_series, to_level, to_number
from itp.engine.rules import Rule, RulePrediction
from itp.engine.rules.base import smooth_frequency
from itp.engine.rules.string_learning import VALIDATION_ROW_COUNT, learn_string_rules
from itp.engine.rules.string_programs import StringPrediction, StringRule
from itp.features import series_rules
from itp.stored import stored
from itp.tasks.blanks import BlankStatus
from itp.tasks.request import BlankPolicy, FillRequest, resolve_blank_policies

FEW_EXAMPLE_COUNT = 30  # up to which the engine cannot learn a column, so any column may be a rule's source
MAX_PAIR_COUNT = 3000  # of a target and a source, screened per table
MIN_MODELLED_PRECISION = 0.97  # at which a rule replaces an engine that had many examples
MAX_CELL_ERROR_RATE = 0.03  # further violations are exceptions to the rule, not errors
REPAIR_SHARE = 0.8  # of a violation's probability; the wrong cell may be a source instead
MIN_BLANK_LEVEL_ROWS = 5
SEQUENCE_ROW_COUNT = 2000  # the leading rows in which a counter or a group label is detected
MAX_LABEL_INDEX, MAX_LABEL_WORDS = 1, 4  # unlike a sparse note, a group label is short and among the first columns
# A few leading examples look like the labels of groups, but the rule gives the value of every row.
_FILLABLE_STATUSES = (BlankStatus.GAP, BlankStatus.MOSTLY_BLANK, BlankStatus.SHORT_TABLE, BlankStatus.GROUP_LABEL)


@stored("tasks.derivation")
@dataclass(eq=False, repr=False)
class Derivation(Rule):
    """A string rule of a table. `columns` lists only those of its columns that are modelled."""

    program: StringRule
    target: str | int
    sources: list[str | int]
    has_intended_blanks: bool = False  # another column says in which rows the target is blank

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        """Determine no cell: the rule reads cells as they are written, which encoding discards."""
        return RulePrediction.from_values(np.full(len(cells), np.nan), 0.0)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return str(self)


@stored("tasks.sequence_rule")
@dataclass(eq=False, repr=False)
class SequenceRule(Rule):
    """An id that counts by `step` from row to row or, if `step` is 0, a text on the first row of each group."""

    target: str | int
    step: int

    @property
    def has_intended_blanks(self) -> bool:
        return not self.step

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        """Determine no cell, as the target is not modelled."""
        return RulePrediction.from_values(np.full(len(cells), np.nan), 0.0)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return str(self)

    def predict_texts(self, texts: np.ndarray, is_blank: np.ndarray) -> np.ndarray:
        """Predict the cells that are "" in `texts`. A counter applies only if these rows confirm it."""
        if not self.step:
            return texts[np.maximum.accumulate(np.where(is_blank, 0, np.arange(len(texts))))]
        _, support_count, tested_count = series_rules.count_counter_steps(texts, self.step)
        is_confirmed = support_count >= max(series_rules.MIN_APPLIED_AGREEMENT * tested_count, 1)
        return series_rules.extend_counter(texts, self.step) if is_confirmed else texts


def learn_sequence_rules(schema: Schema, aligned: AlignedTable) -> list[SequenceRule]:
    """Find the counters and the group labels among the id and text columns that no string rule derives."""
    rows, rules = np.arange(min(len(aligned.frame), SEQUENCE_ROW_COUNT)), []
    for index, column in enumerate(schema.columns):
        if column.kind not in ("id", "text") or any(item.target == column.name for item in schema.string_rules):
            continue
        name, texts = column.name, _read_texts(schema, aligned, column.name, rows)
        step, support_count, tested_count = series_rules.count_counter_steps(texts)
        if step and support_count >= max(series_rules.MIN_AGREEMENT * tested_count, series_rules.MIN_PAIR_COUNT):
            if (texts != "").mean() > series_rules.MIN_LABEL_BLANK_FRACTION:
                text = f"{name} = previous {name} {'+' if step > 0 else '-'} {abs(step)}"
                rules.append(SequenceRule((), text, support_count, tested_count, name, step))
        elif index <= MAX_LABEL_INDEX and all(len(text.split()) <= MAX_LABEL_WORDS for text in texts):
            codes = np.where(texts == "", np.nan, pd.factorize(texts)[0])
            is_blank = aligned.get_raw_cells(name)[0].blank[rows]
            if series_rules.find_group_labels(codes[:, None], is_blank[:, None], [column.kind]):
                text = f"{name} is written only on the first row of its group"
                rules.append(SequenceRule((), text, tested_count, tested_count, name, 0))
    return rules


def _continue_sequences(
    schema: Schema, rows: InputFrame, request: FillRequest, blanks: BlankPolicy
) -> dict[Any, ColumnEdits]:
    """Return the edits of the cells that `schema.sequence_rules` determine, by column label."""
    aligned, columns = request.aligned, {}
    for rule in schema.sequence_rules:
        if not (is_gap := _find_gaps(schema, rows, request, rule, blanks)).any():
            continue
        column, (raw, masked) = schema.get_column(rule.target), aligned.get_raw_cells(rule.target)
        texts = _read_texts(schema, aligned, rule.target, np.arange(len(is_gap)))
        texts = rule.predict_texts(texts, raw.blank & ~masked)
        if len(positions := np.flatnonzero(is_gap & (texts != ""))):
            values = to_object_array([parse_cell_text(column, text) for text in texts[positions]])
            confidence = np.full(len(positions), smooth_frequency(rule.support_count, rule.tested_count))
            series = assign_cells(raw.series, positions, values)
            columns[raw.series.name] = ColumnEdits(positions, series.iloc[positions], confidence)
    return columns


def _is_parsed_column(column: Column) -> bool:
    """Whether `column` held number or date objects at fit, so that its cells have no written form of their own."""
    return column.kind in ("number", "date") and getattr(column, "cell_type", "") != "str"


def _has_numeric_dtype(column: Column) -> bool:
    return column.dtype.lower().startswith(("int", "uint", "float"))


def format_cell_text(column: Column, value: Any) -> str:
    """Return the text that rules read for a non-blank cell. It does not depend on the notation of a parsed file."""
    if isinstance(value, str) and not _is_parsed_column(column):
        return value
    if column.kind not in ("number", "date"):
        return str(to_level(value))
    encoded = column.encode_one(value)
    if isinstance(column, NumberColumn) and column.notation and not _is_parsed_column(column) and np.isfinite(encoded):
        return column.notation.format(encoded)
    return column.format_value(encoded)


def parse_cell_text(column: Column, text: str) -> Any:
    """Return the cell for a rule's output `text`, or None if `column` cannot hold it."""
    if _is_parsed_column(column):
        return column.decode_one(column.encode_one(text))
    if not _has_numeric_dtype(column):
        return text
    return int(text) if text.isdecimal() else number if np.isfinite(number := to_number(text)) else None


def _read_texts(schema: Schema, aligned: AlignedTable, name: str | int, rows: np.ndarray) -> np.ndarray:
    """Return the texts of the column `name` at the indices `rows`, with "" for blank and masked cells."""
    column, (raw, masked) = schema.get_column(name), aligned.get_raw_cells(name)
    cells = RawColumn(raw.series.iloc[rows])
    texts = to_object_array([*(format_cell_text(column, value) for value in cells.distinct), ""])
    texts = texts[cells.broadcast_to_rows(range(len(cells.distinct)), -1)]
    texts[masked[rows] | raw.blank[rows]] = ""
    return texts


def _find_known_rows(aligned: AlignedTable, name: str | int) -> np.ndarray:
    raw, masked = aligned.get_raw_cells(name)
    return ~masked & ~raw.blank


def find_lost_passthrough_columns(schema: Schema, aligned: AlignedTable) -> list[str | int]:
    """Return the names of the derived text and id columns that hold no value in `aligned`."""
    names = [item.target for item in schema.string_rules if schema.get_column(item.target).kind not in MODELLED_KINDS]
    return [name for name in names if not _find_known_rows(aligned, name).any()]


def learn_derivations(schema: Schema, aligned: AlignedTable) -> list[Derivation]:
    """Learn the string rules of a table. With a redacted `schema`, they hold no personal data."""
    columns = {str(column.name): column for column in schema.columns if column.kind != "empty"}
    is_known = {name: _find_known_rows(aligned, column.name) for name, column in columns.items()}
    known_counts = {name: int(mask.sum()) for name, mask in is_known.items()}
    if not (sources_by_target := _select_sources(columns, known_counts)):
        return []
    order = np.random.default_rng(0).permutation(len(aligned.frame))
    is_sampled = np.zeros(len(order), bool)
    is_sampled[order[:VALIDATION_ROW_COUNT]] = True
    for name in sources_by_target:  # a sample of the table could miss the few examples of a target
        is_sampled[order[is_known[name][order]][: 4 * FEW_EXAMPLE_COUNT]] = True
    names = set(sources_by_target).union(*sources_by_target.values())
    rows = np.flatnonzero(is_sampled)
    table = pd.DataFrame({name: _read_texts(schema, aligned, columns[name].name, rows) for name in names}, dtype=object)
    derivations = []
    for rule in learn_string_rules(table, sources_by_target):
        target, sources = columns[rule.target], [columns[name] for name in rule.sources]
        tested_count = rule.match_count + rule.violation_count
        has_many_examples, is_modelled = known_counts[rule.target] > FEW_EXAMPLE_COUNT, target.kind in MODELLED_KINDS
        if is_modelled and has_many_examples and rule.match_count < MIN_MODELLED_PRECISION * tested_count:
            continue
        if isinstance(target, RedactedColumn) and any(column.level_count for column in sources):
            continue  # the rule and the stored levels would reproduce the redacted values
        if schema.is_redacted and not (rule := _redact_rule(rule)).branches:
            continue
        derivations.append(
            Derivation(
                tuple(schema.modelled.index(c) for c in (target, *sources) if c.kind in MODELLED_KINDS),
                str(rule),
                rule.match_count,
                tested_count,
                rule,
                target.name,
                [column.name for column in sources],
                has_many_examples and not is_modelled and _are_blanks_explained(schema, aligned, target),
            )
        )
    # Of two inverse rules, the one that combines more columns is more probably the way the table was made.
    return sorted(derivations, key=lambda derivation: -len(derivation.sources))


def _select_sources(columns: Mapping[str, Column], known_counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Return the candidate sources of each target. Relations that formulas and look-ups cover are not searched."""
    passthrough_names = [name for name, column in columns.items() if column.kind not in MODELLED_KINDS]
    text_names = [name for name in passthrough_names if not _has_numeric_dtype(columns[name])]
    sources_by_target, remaining_pair_count = {}, MAX_PAIR_COUNT
    for name in sorted(columns, key=lambda name: (columns[name].kind in MODELLED_KINDS, known_counts[name])):
        column, candidates = columns[name], list(dict.fromkeys([*passthrough_names, *columns]))
        if known_counts[name] > FEW_EXAMPLE_COUNT:
            if column.kind in MODELLED_KINDS or _has_numeric_dtype(column):
                is_eligible = column.level_count > 2 or column.kind in ("date", "id")
                candidates = text_names if is_eligible else []
            else:  # a fractional number is rarely part of a text, and wide tables have many
                candidates = [
                    other for other in candidates if columns[other].kind != "number" or columns[other].step >= 1
                ]
        elif column.kind == "number" and _is_parsed_column(column):
            candidates = [other for other in candidates if columns[other].kind != "number"]
        if sources := [other for other in candidates if other != name][:remaining_pair_count]:
            sources_by_target[name] = sources
            remaining_pair_count -= len(sources)
        if not remaining_pair_count:
            break
    return sources_by_target


def _redact_rule(rule: StringRule) -> StringRule:
    """Remove the branches that hold a whole cell, an identifier or prose as a constant."""

    def is_private(program: Sequence[Any]) -> bool:
        constants = [part for part in program if isinstance(part, str)]
        return len(constants) == len(program) or any(contains_identifier(c) or is_paragraph(c) for c in constants)

    kept_count = next(
        (index for index, branch in enumerate(rule.branches) if any(map(is_private, branch.programs))), None
    )
    return replace(rule, branches=rule.branches[:kept_count])  # a later branch would take the rows of a removed one


def _are_blanks_explained(schema: Schema, aligned: AlignedTable, target: Column) -> bool:
    """Whether most blanks of `target` are in the levels of one category in which nearly every row is blank."""
    raw, masked = aligned.get_raw_cells(target.name)
    is_blank = raw.blank[~masked]
    for j, column in enumerate(schema.modelled if is_blank.any() else ()):
        if column.level_count:
            levels = np.nan_to_num(aligned.cells.values[~masked, j], nan=column.level_count).astype(int)
            counts, blank_counts = np.bincount(levels), np.bincount(levels, is_blank)
            is_blank_level = (counts >= MIN_BLANK_LEVEL_ROWS) & (blank_counts >= 0.97 * counts)
            unexplained_count = blank_counts[~is_blank_level].sum()
            if is_blank_level.any() and unexplained_count <= 0.2 * counts[~is_blank_level].sum():
                return True
    return False


def _apply_rules(
    derivations: Sequence[Derivation], read_texts: Callable[[str | int], np.ndarray], gaps: Mapping[Any, np.ndarray]
) -> dict[str | int, StringPrediction]:
    """Predict the `gaps`, (n_rows,) masks by column name. A derived cell can be the source of another rule."""
    names = dict.fromkeys(name for item in derivations for name in (item.target, *item.sources))
    texts = {name: read_texts(name) for name in names}
    confidences = {name: (texts[name] != "").astype(float) for name in names}
    is_new = {name: np.ones(len(texts[name]), bool) for name in names}
    while any(mask.any() for mask in is_new.values()):
        was_new, is_new = is_new, {name: np.zeros_like(mask) for name, mask in is_new.items()}
        for item in derivations:
            has_new_source = np.any([was_new[name] for name in item.sources], axis=0)
            rows = np.flatnonzero(gaps[item.target] & (texts[item.target] == "") & has_new_source)
            table = pd.DataFrame({str(name): texts[name][rows] for name in item.sources}, dtype=object)
            values, confidence = item.program.predict_values(table)
            for name in item.sources:
                confidence *= np.where(texts[name][rows] == "", 1, confidences[name][rows])
            rows, values, confidence = (array[confidence > 0] for array in (rows, values, confidence))
            texts[item.target][rows], confidences[item.target][rows], is_new[item.target][rows] = (
                values,
                confidence,
                True,
            )
    return {
        item.target: StringPrediction(texts[item.target], confidences[item.target] * gaps[item.target])
        for item in derivations
    }


def derive_cells(
    schema: Schema, rows: InputFrame, request: FillRequest, blanks: BlankPolicy, only: Iterable[Any] | None
) -> tuple[FillRequest, dict[Any, ColumnEdits]]:
    """Return the request for the cells that no string rule determines, and the edits of the others by label."""
    aligned, names = request.aligned, None if only is None else {schema.get_column(name).name for name in only}
    gaps = {
        item.target: _find_gaps(schema, rows, request, item, blanks)
        for item in schema.string_rules
        if names is None or item.target in names
    }
    derivations = [item for item in schema.string_rules if item.target in gaps and gaps[item.target].any()]
    columns = _continue_sequences(schema, rows, request, blanks) if only is None else {}
    if not derivations:
        return request, columns
    indices = np.flatnonzero(np.any(list(gaps.values()), axis=0))
    predictions = _apply_rules(
        derivations,
        lambda name: _read_texts(schema, aligned, name, indices),
        {name: mask[indices] for name, mask in gaps.items()},
    )
    cells, is_derived = request.cells.copy(), np.zeros_like(request.target_mask)
    for name, (texts, confidence) in predictions.items():
        column, raw = schema.get_column(name), aligned.get_raw_cells(name)[0]
        values = to_object_array([parse_cell_text(column, text) if text else None for text in texts])
        has_value = (confidence > 0) & pd.notna(values)
        if any(rule.target == name for rule in schema.unique_rules):
            all_texts = _read_texts(schema, aligned, name, np.arange(len(aligned.frame)))
            candidates = np.flatnonzero(has_value)
            has_value[candidates] = ~pd.Index([*all_texts, *texts[candidates]]).duplicated()[len(all_texts) :]
        if not has_value.any():
            continue
        positions, values = indices[has_value], values[has_value]
        series = make_blank_series(column.get_fitted_dtype(), raw.series.index) if raw.blank.all() else raw.series
        if column.kind in MODELLED_KINDS:
            j = schema.modelled.index(column)
            cells.values[positions, j] = encoded = column.encode(RawColumn(pd.Series(values, dtype=object)))[0]
            cells.empty[positions, j], is_derived[positions, j] = False, True
        if column.kind in ("number", "date") and (
            _is_parsed_column(column) or (raw.is_native and series is raw.series)
        ):
            series = aligned.render_column(j, positions, encoded)
        else:
            series = assign_cells(series, positions, values)
        columns[raw.series.name] = ColumnEdits(positions, series.iloc[positions], confidence[has_value])
    remaining_request = replace(
        request,
        aligned=replace(aligned, target_mask=aligned.target_mask & ~is_derived),
        blank_status=np.where(is_derived, np.int8(BlankStatus.NOT_BLANK), request.blank_status),
        cells=cells,
        target_mask=request.target_mask & ~is_derived,
        follow_ups=request.follow_ups & ~is_derived,
        conditional=request.conditional & ~is_derived,
    )
    return remaining_request, columns


def _find_gaps(
    schema: Schema, rows: InputFrame, request: FillRequest, derivation: Derivation | SequenceRule, blanks: BlankPolicy
) -> np.ndarray:
    """Return the (n_rows,) mask of the cells that `derivation` may fill."""
    column = schema.get_column(derivation.target)
    if column.kind in MODELLED_KINDS:
        j = schema.modelled.index(column)
        is_gap = request.target_mask[:, j] | np.isin(request.blank_status[:, j], _FILLABLE_STATUSES)
        return is_gap & ~request.aligned.locked[:, j] & ~request.conditional[:, j]
    (raw, masked), [policy] = (
        request.aligned.get_raw_cells(column.name),
        resolve_blank_policies(schema, blanks, [column]),
    )
    is_gap = masked | (raw.blank & (policy == "fill" or (policy == "auto" and not derivation.has_intended_blanks)))
    is_gap &= ~rows.totals
    if policy == "auto":
        is_gap &= masked | ~(request.blank_status == BlankStatus.FOOTER).any(axis=1)
    if column.name not in request.aligned.absent_columns:
        is_gap &= ~rows.locked[:, rows.frame.columns.get_loc(raw.series.name)]
    return is_gap


def derive_row(
    schema: Schema, row: Mapping[Any, Any] | pd.Series, mask: Column | None = None
) -> dict[str | int, tuple[str, float]]:
    """Return, by column name, the text and the confidence of each absent or masked cell that the rules determine."""
    if not schema.string_rules:
        return {}
    items, texts = list(row.items()), {}
    for column, (_, value) in zip(schema.match_partial_row([label for label, _ in items]), items, strict=True):
        if column is not None and column is not mask and not find_marked_cells(column, cell := RawCell(value))[0]:
            texts[column.name] = "" if cell.blank[0] else format_cell_text(column, value)
    derivations = [item for item in schema.string_rules if item.target not in texts]
    if not any(texts.get(name) for item in derivations for name in item.sources):
        return {}
    gaps = {item.target: np.ones(1, bool) for item in derivations}
    predictions = _apply_rules(derivations, lambda name: to_object_array([texts.get(name, "")]), gaps)
    return {
        name: (values[0], float(confidence[0])) for name, (values, confidence) in predictions.items() if confidence[0]
    }


class Violation(NamedTuple):
    """A cell that differs from the output of its string rule."""

    position: int
    derivation: Derivation
    observed: str
    expected: str
    probability: float  # that the row has an error


def find_violations(schema: Schema, aligned: AlignedTable, flagged: Collection[tuple[int, Any]]) -> list[Violation]:
    """Return the fewest cells that account for the violated rules.

    `flagged` holds the (position, schema column name) of other findings, which explain the rules that read them.
    """
    derivations, rows = schema.string_rules, np.arange(len(aligned.frame))
    names = dict.fromkeys(name for item in derivations for name in (item.target, *item.sources))
    table = pd.DataFrame({str(name): _read_texts(schema, aligned, name, rows) for name in names}, dtype=object)
    by_position: dict[int, list[Violation]] = {}
    for item in derivations:
        # A masked source is not a blank one, which a branch of the rule may expect.
        is_masked = np.any([aligned.get_raw_cells(name)[1] for name in item.sources], axis=0)
        error_share = min(1, (1 + MAX_CELL_ERROR_RATE * item.tested_count) / max(item.program.violation_count, 1))
        positions, prediction = item.program.find_violations(table)
        observed = table[item.program.target].to_numpy()
        for position, expected, confidence in zip(positions.tolist(), *prediction, strict=True):
            if not is_masked[position]:
                violation = Violation(position, item, observed[position], expected, float(confidence * error_share))
                by_position.setdefault(position, []).append(violation)
    violations = []
    for position, pending in by_position.items():
        while pending:
            involved = [name for item in pending for name in (item.derivation.target, *item.derivation.sources)]
            best = max(
                pending,
                key=lambda item: (
                    (position, item.derivation.target) in flagged,
                    involved.count(item.derivation.target),
                ),
            )
            target = best.derivation.target
            if (position, target) in flagged or not any(
                (position, name) in flagged for name in best.derivation.sources
            ):
                violations.append(best)
            pending = [item for item in pending if item is not best and target not in item.derivation.sources]
    return violations
