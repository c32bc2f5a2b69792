"""The columns that were recovered from another table, as the screens other than Fill list them."""

from typing import Any

import pandas as pd

from itp.app.page.state.fills import FillProposals
from itp.app.page.state.sheet import Sheet
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.files.cells import MASK_TEXT
from itp.reporting.formatting import EXAMPLE_COUNT


def list_recovered_names(sheet: Sheet) -> list[str]:
    """Return the columns that hold an accepted recovered value."""
    with sheet.lock:
        return [
            name for name, cells in sheet.edits.items() if any(item.origin == "recovered" for item in cells.values())
        ]


def summarize_recovered_column(fills: FillProposals, name: str) -> dict[str, Any]:
    """Summarize the accepted and the proposed values of `name`, with the keys of `summarize_column`.

    The extra key "proposed" counts the values that are not yet accepted.
    """
    sheet, pending = fills.sheet, fills.pending.get(name, {})
    with sheet.lock:
        values = {row: item.value for row, item in (pending | sheet.edits[name]).items() if item.value != MASK_TEXT}
        unknown_count = len(sheet.get_active_rows()) - len(values)
    cells, format_value = (
        pd.Series(list(values.values()), dtype=object).infer_objects(),
        sheet.get_converter(name).format_value,
    )
    counts = cells.value_counts()
    kind = Schema.infer_columns(InputFrame.from_data(cells.to_frame(name))).columns[0].kind if len(counts) else "empty"
    summary = {"name": name, "kind": kind, "blank": int(cells.isna().sum()), "marked": unknown_count, "unread": 0}
    summary |= {"proposed": len(pending), "distinct": len(counts)}
    if kind in ("number", "date") and cells.dtype != object:
        summary |= {"least": format_value(cells.min()), "most": format_value(cells.max())}
    return summary | {"examples": [format_value(value) for value in counts.index[:EXAMPLE_COUNT].tolist()]}
