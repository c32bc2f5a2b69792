"""Find rows whose cells lie one column to the left or right of their own, from some column to the end."""

import numpy as np

from itp.columns.encoding import Column, encode_column
from itp.columns.series import RawColumn
from itp.tasks.verify.report import RowFinding
from itp.tasks.verify.row_faults import format_raw_cell
from itp.tasks.verify.univariate import ObservedTable

MIN_ROWS, MAX_CANDIDATE_ROWS = 10, 2000
MIN_RESOLVED_CELLS = 3  # misfits that the shift explains, including the cell that it vacates
TAIL_FRACTION, RARE_LEVEL_FRACTION = 0.02, 0.005
FITS, UNUSUAL, INVALID = 0, 1, 2


class _ColumnRange:
    """The cells that are usual in one column of the table. For an id or a text, only the first character counts."""

    def __init__(self, codec: Column | None, raw: RawColumn, values: np.ndarray | None) -> None:
        self.codec, self.low, self.high = codec, -np.inf, np.inf
        self.is_blank_usual = raw.blank.sum() > max(2 * TAIL_FRACTION * len(raw), 2)
        values = self.encode_cells(raw) if values is None else values
        present, self.level_counts = values[~np.isnan(values)], None
        if codec is None or codec.level_count:
            self.level_counts = np.bincount(present.astype(int), minlength=codec.level_count if codec else 2)
        elif len(present) > 2:
            fraction = max(TAIL_FRACTION, 1.5 / len(present))
            low, high = np.quantile(present, [fraction, 1 - fraction], method="nearest")
            self.low, self.high = low - (high - low) / 2, high + (high - low) / 2
        self.ratings = self.rate_cells(values, raw.blank, max(2, RARE_LEVEL_FRACTION * len(raw)))

    def encode_cells(self, raw: RawColumn) -> np.ndarray:
        if self.codec:
            return encode_column(self.codec, raw, np.zeros(len(raw), bool)).values
        if raw.is_native:
            return np.ones(len(raw))
        return raw.broadcast_to_rows([text is None or not text[:1].isalpha() for text in raw.texts], 0.0)

    def rate_cells(self, values: np.ndarray, blank: np.ndarray, min_level_count: float = 1) -> np.ndarray:
        """Return FITS, UNUSUAL or INVALID for each cell. `values` is NaN where a cell is blank or unreadable."""
        ratings = np.where((values < self.low) | (values > self.high), UNUSUAL, FITS)
        if self.level_counts is not None:
            ratings[self.level_counts[np.nan_to_num(values).astype(int)] < min_level_count] = UNUSUAL
        ratings[np.isnan(values)] = INVALID
        ratings[blank] = FITS if self.is_blank_usual else UNUSUAL
        return ratings


def find_shifted_rows(observed: ObservedTable) -> list[RowFinding]:
    """Return the rows in which several cells misfit their columns, and all fit after a shift by one column."""
    rows, aligned = observed.rows, observed.aligned
    row_count, column_count = rows.frame.shape
    if row_count < MIN_ROWS or column_count < MIN_RESOLVED_CELLS:
        return []
    name_by_index = {index: name for name, index in observed.frame_indices.items()}
    modelled_indices = {label: j for j, label in enumerate(aligned.names)}
    ranges, own = [], np.zeros(rows.frame.shape, np.int8, order="F")
    for index, (label, raw) in enumerate(zip(rows.frame.columns, rows.raw_columns, strict=True)):
        name, j = name_by_index.get(index), modelled_indices.get(label)
        codec = None if j is None else observed.schema.modelled[j]
        ranges.append(_ColumnRange(codec, raw, None if j is None else aligned.cells.values[:, j]))
        if name is not None:
            own[:, index] = ranges[-1].ratings * observed.unmasked[name]
    misfit_counts = (own > FITS).sum(1)
    positions = np.flatnonzero(misfit_counts >= MIN_RESOLVED_CELLS)
    positions = positions[np.argsort(-own[positions].sum(1), kind="stable")[:MAX_CANDIDATE_ROWS]]
    if not len(positions):
        return []
    cells = [RawColumn(raw.series.iloc[positions]) for raw in rows.raw_columns]
    own, blank = own[positions], np.column_stack([raw.blank for raw in cells])
    findings = {}
    for step, direction in ((1, "right"), (-1, "left")):
        # moved[:, k] rates the cell of column k in the column from which it would have come.
        moved = np.zeros(own.shape, int)
        for index in range(max(step, 0), column_count + min(step, 0)):
            origin = ranges[index - step]
            values = origin.encode_cells(cells[index])
            if rows.get_formatter and origin.codec and not origin.codec.level_count:
                # A file reader leaves a cell as text unless it is in the notation of the column that holds it.
                texts = np.array([cell if isinstance(cell, str) else "" for cell in cells[index].series], object)
                parsed = rows.get_formatter(rows.frame.columns[index - step]).parse_texts(texts)
                values = np.where(np.isnan(parsed), values, parsed)
            moved[:, index] = origin.rate_cells(values, blank[:, index])
        for candidate, position in enumerate(positions.tolist()):
            start = _find_shift_start(own[candidate], moved[candidate], blank[candidate], step)
            if start is not None:
                example = (
                    start + max(step, 0) + int((own[candidate] * ~blank[candidate])[start + max(step, 0) :].argmax())
                )
                labels = rows.frame.columns
                reason = (
                    f"from {labels[start]} on, its cells are one column too far {direction}: {labels[example]} is "
                    f"{format_raw_cell(observed, position, example)}, which fits {labels[example - step]}"
                )
                findings[position] = RowFinding(position, None, "shifted", 0.95, reason, (start, step))
    return list(findings.values())


def _find_shift_start(own: np.ndarray, moved: np.ndarray, blank: np.ndarray, step: int) -> int | None:
    """Return the first column of a shift that explains the ratings `own` of one row, or None."""
    if step < 0 and not blank[-1]:
        return None

    def count_from(is_counted: np.ndarray) -> np.ndarray:
        """Return, for each start, the count among the cells that a shift from there has moved."""
        counts = is_counted[::-1].cumsum()[::-1]
        return counts - is_counted if step > 0 else counts

    resolved_counts = count_from((own > FITS) & (moved == FITS) & ~blank)
    misfit_counts = count_from(moved > FITS) + count_from(moved == INVALID)
    # A shift to the right starts with a blank, or with the second part of a split cell.
    is_evident = (step < 0) | blank | (count_from(own == INVALID) >= 2)
    is_valid = is_evident & (resolved_counts >= MIN_RESOLVED_CELLS - 1) & (4 * misfit_counts <= resolved_counts)
    scores = np.where(is_valid, resolved_counts - misfit_counts + 0.5 * blank * (step > 0), -1)
    return len(own) - 1 - int(scores[::-1].argmax()) if is_valid.any() else None
