"""The cells that a fill must predict, and the summary of its outcome."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.display import render_notebook_html
from itp.columns.edits import CellEdits, ColumnEdits
from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import InputFrame, to_name_list
from itp.columns.inference import OpenCategoryColumn
from itp.columns.schema import AlignedTable, Schema
from itp.engine.experts.base import FeatureGenerator, add_features
from itp.engine.scores import ColumnScore
from itp.errors import ErrorCode, InputError, check_choice
from itp.tasks.blank_patterns import Gate, find_footer_rows
from itp.tasks.blanks import BLANK_POLICIES, BlankClassifier, BlankStatus

BlankPolicy = str | Mapping[Any, str]
MIN_OPEN_CATEGORY_PROBABILITY = 0.5
# The field of `Outcome` that counts the blanks left for each reason.
BLANK_REASONS = {
    "explained": BlankStatus.EXPLAINED,
    "mostly_blank": BlankStatus.MOSTLY_BLANK,
    "unticked": BlankStatus.UNTICKED,
    "short_table": BlankStatus.SHORT_TABLE,
    "ambiguous": BlankStatus.AMBIGUOUS,
    "footer": BlankStatus.FOOTER,
    "group_label": BlankStatus.GROUP_LABEL,
    "kept": BlankStatus.KEPT,
}


@dataclass
class FillRequest:
    """The cells to predict in one table. The arrays are (n_rows, n_modelled_columns)."""

    aligned: AlignedTable
    blank_status: np.ndarray  # of `BlankStatus`
    cells: EncodedTable  # with the gaps masked too
    target_mask: np.ndarray
    requires_value: np.ndarray  # cells that may not be predicted as empty
    blank_classifier: BlankClassifier
    follow_ups: np.ndarray  # blanks that are filled after the gate on which their emptiness depends
    conditional: np.ndarray  # the follow-ups that stay blank if their gate's value implies it
    for_draws: bool = False

    def add_features(self, generators: Mapping[str, FeatureGenerator]) -> "FillRequest":
        """Return a copy whose cells carry the features that an engine with these `generators` reads."""
        return replace(self, cells=add_features(generators, self.aligned, self.cells))


def resolve_blank_policies(schema: Schema, blanks: BlankPolicy, columns: list[Column] | None = None) -> list[str]:
    """Return the blank policy of each of `columns`, by default the modelled ones."""
    by_name = (
        {schema.get_column(name).name: policy for name, policy in blanks.items()} if isinstance(blanks, Mapping) else {}
    )
    default = "auto" if isinstance(blanks, Mapping) else blanks
    for policy in (default, *by_name.values()):
        check_choice("blanks", policy, BLANK_POLICIES)
    return [by_name.get(column.name, default) for column in columns or schema.modelled]


def select_columns(schema: Schema, names: Iterable[Any] | None) -> np.ndarray:
    """Return a mask of the modelled columns in `names`, or of all for None. `names` may also list derived columns."""
    if names is None:
        return np.ones(len(schema.modelled), bool)
    chosen = [schema.get_column(name) for name in to_name_list(names)]
    for column in chosen:
        if column not in schema.modelled and all(rule.target != column.name for rule in schema.string_rules):
            raise InputError(
                f"Column {column.name!r} has kind {column.kind!r}, which is never predicted. "
                "If it holds categories or numbers, set its kind with --kind (in Python, kinds=).",
                code=ErrorCode.UNPREDICTABLE_COLUMN,
                column=column.name,
                option="kinds",
            )
    return np.array([column in chosen for column in schema.modelled], bool)


def make_fill_request(
    schema: Schema,
    blank_classifier: BlankClassifier,
    aligned: AlignedTable,
    blanks: BlankPolicy,
    allow_empty: bool,
    only: Iterable[Any] | None,
    for_draws: bool = False,
) -> FillRequest:
    """Decide which cells to predict. With `for_draws`, blanks="fill" keeps the blanks of a skip pattern."""
    cells, policies = aligned.cells, resolve_blank_policies(schema, blanks)
    is_auto, is_writable = np.array(policies) == "auto", ~aligned.locked & select_columns(schema, only)
    statuses = blank_classifier.classify_blanks(cells, policies)
    if (cells.empty & is_auto).any():
        statuses[find_footer_rows(aligned, schema.modelled)[:, None] & cells.empty & is_auto] = BlankStatus.FOOTER
    obeys_gates = is_auto.copy()
    for j in {gate.target for gate in blank_classifier.gates if for_draws and _is_filled_with_sources(gate, policies)}:
        obeys_gates[j] = True
        statuses[cells.empty[:, j] & blank_classifier.find_structural_blanks(cells.values, j), j] = (
            BlankStatus.EXPLAINED
        )
    gaps = statuses == BlankStatus.GAP
    target_mask = (aligned.target_mask | gaps) & is_writable
    follow_ups, is_evidence = _find_follow_ups(blank_classifier, statuses, target_mask, is_writable, is_auto)
    statuses[follow_ups] = BlankStatus.GAP
    # Blanks are NaN already, so the values need no copy.
    masked_cells = replace(cells, empty=cells.empty & ~((gaps | follow_ups) & ~is_evidence))
    requires_value = gaps | follow_ups | (not allow_empty)
    return FillRequest(
        aligned,
        statuses,
        masked_cells,
        target_mask | follow_ups,
        requires_value,
        blank_classifier,
        follow_ups,
        follow_ups & obeys_gates,
        for_draws,
    )


def _is_filled_with_sources(gate: Gate, policies: list[str]) -> bool:
    """Whether "fill" covers a whole skip pattern. Given for the follow-up alone, it forces a value."""
    return all(policies[j] == "fill" for j in (gate.target, *gate.sources))


def _find_follow_ups(
    blank_classifier: BlankClassifier,
    statuses: np.ndarray,
    target_mask: np.ndarray,
    is_writable: np.ndarray,
    is_auto: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two (rows, columns) masks: the blanks whose gate is predicted too, and those of them that inform it.

    A blank informs its gate unless the two tend to be missing together. Where the training rows do not show which is
    the case, it does so under blanks="auto" and not under blanks="fill".
    """
    follow_ups, is_evidence = np.zeros((2, *statuses.shape), bool)
    previous_count = -1
    while previous_count < follow_ups.sum():  # a follow-up can be a gate too
        previous_count = int(follow_ups.sum())
        for gate in blank_classifier.gates:
            j, sources = gate.target, list(gate.sources)
            rows = (target_mask[:, sources] | follow_ups[:, sources]).any(1) & is_writable[:, j]
            rows &= np.isin(statuses[:, j], (BlankStatus.GAP, BlankStatus.AMBIGUOUS))
            follow_ups[rows, j] = True
            is_evidence[rows, j] |= is_auto[j] if gate.missing_together is None else not gate.missing_together
    return follow_ups, is_evidence


def fill_gates_first(
    request: FillRequest, rows: np.ndarray, fill_stage: Callable[[FillRequest, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the (len(rows), columns) values, with each follow-up filled in a later stage than its gate.

    `fill_stage(request, rows)` fills one stage; it always gets the same rows in the same order.
    """
    follow_ups = request.follow_ups[rows]
    if not follow_ups.any():
        return fill_stage(request, rows)
    cells, pending, conditional = request.cells[rows], request.target_mask[rows], request.conditional[rows]
    while pending.any():
        deferred = np.zeros_like(pending)
        for gate in request.blank_classifier.gates:
            deferred[:, gate.target] |= pending[:, list(gate.sources)].any(1)
        deferred &= pending & follow_ups
        deferred[(deferred == pending).all(1)] = False  # columns that are each other's gates
        current = pending & ~deferred
        cells = cells.apply_mask(current)
        for j in np.flatnonzero((current & conditional).any(0)).tolist():
            # A gate that is itself a structural blank closes its own follow-ups.
            is_closed = request.blank_classifier.find_structural_blanks(cells.values, j)
            is_closed |= request.blank_classifier.find_unknown_gates(cells, j)
            cells.empty[:, j] |= current[:, j] & conditional[:, j] & is_closed
        current &= ~cells.empty
        stage = replace(request, cells=cells, target_mask=current, requires_value=request.requires_value[rows])
        values = fill_stage(stage, np.arange(len(rows)))[current]
        cells.values[current], cells.empty[current] = values, np.isnan(values)
        pending = deferred
    return cells.values


def exclude_closed_follow_ups(request: FillRequest, values: np.ndarray) -> FillRequest:
    """Mark as explained, instead of filled, the follow-ups that are NaN in `values` of shape (rows, columns)."""
    is_closed = request.conditional & request.target_mask & np.isnan(values)
    statuses = np.where(is_closed, np.int8(BlankStatus.EXPLAINED), request.blank_status)
    return replace(request, blank_status=statuses, target_mask=request.target_mask & ~is_closed)


@dataclass
class Outcome:
    """The numbers of blank and masked cells in one column that were filled, or left blank for each reason.

    Attributes
    ----------
    column : str or int
        The column's name.
    kind : str
        The column's kind, such as "number" or "category".
    filled : int
        Cells that received a value.
    answered_empty : int
        Masked cells that were predicted to be empty.
    explained : int
        Blanks left because the row's other values imply that they are empty.
    mostly_blank : int
        Blanks left because the column is mostly blank.
    kept : int
        Blanks left because of `blanks="keep"`.
    skipped : int
        Gaps left because they are locked, or because `only` excludes the column.
    carried : int
        Gaps left in ids, free text and wholly blank columns, where no string rule determines them.
    unpredictable : int
        Cells that `recover` left blank because the column cannot be predicted.
    score : ColumnScore or None
        The `error` and `baseline` on held-out cells. None if no measurement applies to the filled cells: for random
        draws, and for a gate question whose follow-up is unknown too.
    expected_error : float or None
        From `recover`: the error that the model expects, given the columns that these rows have.
    unticked : int
        Blanks left because the column has one distinct value, as a checkbox has.
    short_table : int
        Blanks left because the training table is too short to distinguish a gap from an intended blank.
    ambiguous : int
        Blanks left because the cell that determines whether they are gaps is unknown too.
    footer : int
        Blanks left because their row is a separator or a note.
    withheld : int
        Cells left blank because the probability of their answer is below `min_confidence`.
    derived : int
        The filled or withheld cells whose answer comes from a string rule.
    group_label : int
        Blanks left because the column is written only on the first row of each group.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Bern"] * 20, "country": ["FR", "CH"] * 20})
    >>> [outcome] = itp.TableModel(effort="quick").fit(rows).complete([{"city": "Bern", "country": "?"}]).outcomes
    >>> outcome.column, outcome.filled
    ('country', 1)
    """

    column: Any
    kind: str
    filled: int = 0
    answered_empty: int = 0
    explained: int = 0
    mostly_blank: int = 0
    kept: int = 0
    skipped: int = 0
    carried: int = 0
    unpredictable: int = 0
    score: ColumnScore | None = None
    expected_error: float | None = None
    unticked: int = 0
    short_table: int = 0
    ambiguous: int = 0
    footer: int = 0
    withheld: int = 0
    derived: int = 0
    group_label: int = 0

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if value or name == "column")
        return f"Outcome({', '.join(fields)})"


class Completion:
    """The result of `TableModel.complete` or `recover`: the edited cells, the completed rows and a summary.

    Parameters
    ----------
    edits : CellEdits
        The predicted cells.
    outcomes : list of Outcome
        The summary of each column.
    rows : InputFrame
        The input rows.
    aligned : AlignedTable
        `rows`, aligned with the model's columns.

    Attributes
    ----------
    edits : CellEdits
        The predicted cells, each with its value, probability and 90% interval.
    withheld : CellEdits
        The answers that `min_confidence` excluded, for review. Their cells are blank in `frame`.
    outcomes : list of Outcome
        One for each column that had blank or masked cells.
    frame : DataFrame, ndarray or list
        The completed rows, in the type of the input.
    changed : ndarray of bool, shape (n_rows, n_columns)
        True for each predicted cell of `frame`.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Bern"] * 20, "country": ["FR", "CH"] * 20})
    >>> completion = itp.TableModel(effort="quick").fit(rows).complete([{"city": "Bern", "country": "?"}])
    >>> completion.frame, len(completion.edits)
    ([{'city': 'Bern', 'country': 'CH'}], 1)
    """

    def __init__(self, edits: CellEdits, outcomes: list[Outcome], rows: InputFrame, aligned: AlignedTable) -> None:
        self.edits, self.outcomes, self.withheld = edits, outcomes, CellEdits({}, edits.column_names)
        # Copy-on-write snapshots, so that `frame` ignores the caller's later changes to the input.
        self._rows = replace(rows, frame=rows.frame.copy(deep=False))
        self._aligned = replace(aligned, frame=aligned.frame.copy(deep=False))

    def __repr__(self) -> str:
        return f"<Completion: {len(self.edits):,} cells answered in {len(self._rows):,} rows>"

    def _repr_html_(self) -> str:
        counts = pd.DataFrame([vars(outcome) for outcome in self.outcomes], [x.column for x in self.outcomes])
        counts = counts.drop(columns=["column", "score", "expected_error"], errors="ignore")
        return render_notebook_html(self, counts.loc[:, counts.astype(bool).any()], self.edits.to_frame())

    @cached_property
    def frame(self) -> Any:
        """The completed rows, in the type of the input. They are built on first access."""
        aligned = self._aligned
        # Writing no cell still adds the absent columns, and clears the marks in pass-through columns.
        frame = aligned.write_cells(aligned.cells.values, np.zeros_like(aligned.target_mask))
        columns = self.edits.columns | {
            name: self.edits.columns[name][~np.isin(self.edits.columns[name].positions, edits.positions)].merge(
                edits.clear_values()
            )
            for name, edits in self.withheld.columns.items()
        }
        return self._rows.to_source_type(replace(self.edits, columns=columns).apply_to(frame))

    @cached_property
    def changed(self) -> np.ndarray:
        """The boolean mask of the predicted cells, in the shape of `frame`."""
        return self.edits.to_mask(len(self._rows))


def merge_completions(base: Completion, overlay: Completion, labels: list[Any]) -> Completion:
    """Return `base` with the edits and outcomes of the columns `labels` taken from `overlay`."""
    columns = base.edits.columns | {name: edits for name, edits in overlay.edits.columns.items() if name in labels}
    outcomes = [outcome for outcome in base.outcomes if outcome.column not in labels]
    outcomes += [outcome for outcome in overlay.outcomes if outcome.column in labels]
    outcomes.sort(key=lambda outcome: base.edits.column_names.index(outcome.column))
    return Completion(CellEdits(columns, base.edits.column_names), outcomes, base._rows, base._aligned)


def add_derived_cells(completion: Completion, schema: Schema, derived: Mapping[Any, ColumnEdits]) -> Completion:
    """Return `completion` with the cells that string rules determine, which `derived` holds by column label."""
    columns, labels = dict(completion.edits.columns), completion.edits.column_names
    outcomes = {outcome.column: outcome for outcome in completion.outcomes}
    for label, edits in derived.items():
        columns[label] = columns[label].merge(edits) if columns.get(label) else edits
        outcome = outcomes.get(label) or Outcome(label, schema.get_column(label).kind)
        outcomes[label] = replace(
            outcome,
            filled=outcome.filled + len(edits),
            derived=len(edits),
            carried=max(outcome.carried - len(edits), 0),
            score=outcome.score if outcome.filled else None,
        )
    ordered_outcomes = [outcomes[label] for label in labels if label in outcomes]
    return Completion(CellEdits(columns, labels), ordered_outcomes, completion._rows, completion._aligned)


def withhold_uncertain_cells(completion: Completion, schema: Schema, min_confidence: float) -> Completion:
    """Return `completion` with the answers whose probability is below `min_confidence` moved to `withheld`.

    In an `OpenCategoryColumn` the threshold is at least `MIN_OPEN_CATEGORY_PROBABILITY`, so that no text is invented.
    """
    columns_by_label = zip(completion._aligned.names, schema.modelled, strict=True)
    open_labels = {label for label, column in columns_by_label if isinstance(column, OpenCategoryColumn)}
    if not (min_confidence or open_labels):
        return completion
    rows, columns, withheld, outcomes = completion._rows, dict(completion.edits.columns), {}, []
    for outcome in completion.outcomes:
        name, edits = outcome.column, columns.get(outcome.column)
        threshold = max(min_confidence, MIN_OPEN_CATEGORY_PROBABILITY * (name in open_labels))
        if edits and edits.probabilities is not None and (is_uncertain := edits.probabilities < threshold).any():
            withheld[name], columns[name] = edits[is_uncertain], edits[~is_uncertain]
            if rows.is_parsed and name in rows.frame:  # a file is written from the edits, so clear its masked values
                has_value = rows.frame[name].iloc[withheld[name].positions].notna().to_numpy()
                columns[name] = columns[name].merge(withheld[name][has_value].clear_values())
            is_empty = edits.values.isna().to_numpy()[~is_uncertain]
            outcome = replace(
                outcome, filled=int((~is_empty).sum()), answered_empty=int(is_empty.sum()), withheld=len(withheld[name])
            )
        outcomes.append(outcome)
    result = Completion(replace(completion.edits, columns=columns), outcomes, rows, completion._aligned)
    result.withheld = replace(completion.edits, columns=withheld)
    return result


def check_min_confidence(min_confidence: float) -> None:
    if not isinstance(min_confidence, Real) or not 0 <= min_confidence <= 1:
        message = f"min_confidence must be a probability from 0 to 1, not {min_confidence!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="min_confidence")


def summarize_outcomes(
    schema: Schema, request: FillRequest, values: np.ndarray, scores: dict[int, ColumnScore]
) -> list[Outcome]:
    aligned, blank_status, target_mask = request.aligned, request.blank_status, request.target_mask
    masks = {
        "filled": target_mask & ~np.isnan(values),
        "answered_empty": target_mask & np.isnan(values),
        "skipped": (aligned.target_mask | (blank_status == BlankStatus.GAP)) & ~target_mask,
    } | {name: blank_status == status for name, status in BLANK_REASONS.items()}
    counts: dict[str, Any] = {name: mask.sum(0) for name, mask in masks.items()}
    outcomes = [
        Outcome(aligned.names[j], column.kind, **{name: int(n[j]) for name, n in counts.items()}, score=scores.get(j))
        for j, column in enumerate(schema.modelled)
        if any(n[j] for n in counts.values())
    ]
    outcomes += [
        Outcome(name, schema.get_column(name).kind, carried=gaps)
        for name, gaps in aligned.passthrough_gap_counts.items()
        if gaps
    ]
    indices = {name: index for index, name in enumerate(aligned.frame.columns)}
    return sorted(outcomes, key=lambda outcome: indices[outcome.column])
