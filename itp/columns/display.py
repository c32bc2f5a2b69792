"""How the public objects appear in a notebook."""

from html import escape

import pandas as pd

MAX_DISPLAYED_ROWS, MAX_DISPLAYED_COLUMNS = 30, 20


def render_notebook_html(owner: object, *frames: pd.DataFrame) -> str:
    """Return the first line of `owner`'s repr as a heading, then the `frames` that have rows. All text is escaped."""
    with pd.option_context("display.max_colwidth", None):
        tables = [
            frame.to_html(
                max_rows=MAX_DISPLAYED_ROWS, max_cols=MAX_DISPLAYED_COLUMNS, na_rep="", float_format="{:.6g}".format
            )
            for frame in frames
            if len(frame)
        ]
    return f"<div><p><b>{escape(repr(owner).splitlines()[0].strip('<>:'))}</b></p>{''.join(tables)}</div>"
