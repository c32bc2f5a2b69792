"""Self-contained HTML pages (no scripts or external resources): tables, charts, and the verify and fill reports."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib.resources import files
from itertools import islice
from typing import TYPE_CHECKING, Any

from itp.locations import get_file_name
from itp.reporting.formatting import format_count, format_probability, truncate_text
from itp.reporting.terminal import Reporter, escape_control_characters
from itp.streaming.findings import EMPTY_LABEL, ROW_KIND_TITLES, FileFinding, FindingStore

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from itp.columns.edits import CellEdits
    from itp.columns.encoding import Column
    from itp.columns.frames import InputFrame
    from itp.files import Table
    from itp.files.chunked.base import TableExcerpt, TableReader
    from itp.model import TableModel

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
PLOT_SIZE, MARGIN_LEFT, MARGIN_TOP = 300, 46, 10  # in pixels
COLOUR_COUNT = 8
# Larger pages are slow in a browser.
MAX_REPORT_FINDINGS = 2_000
MAX_REPORT_CELLS = 100_000
HIGH_ERROR_PROBABILITY = 0.9  # the threshold for the stronger colour
MAX_SERIES_PLOTS = 120
MAX_OBSERVED_POINTS, MAX_FILLED_POINTS = 1_000, 300  # in one plot
SERIES_WIDTH, SERIES_HEIGHT, SERIES_MARGIN = 820, 150, 70  # in pixels


def write_page(
    table: "Table | TableExcerpt | TableReader | str",
    command: str,
    body: Iterable[str],
    path: str,
    extra_stylesheet: str | None = None,
) -> None:
    """Write the `body` lines as an HTML page about `table`, or with that title.

    `extra_stylesheet` names a file to append to report.css.
    """
    from itp.files import atomic_write

    name = escape_html(table if isinstance(table, str) else get_file_name(table.origin.location or "standard input"))
    style = "".join(
        files("itp.reporting").joinpath(stylesheet).read_text("utf-8")
        for stylesheet in ("report.css", extra_stylesheet)
        if stylesheet
    )
    page = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">',
        f"<title>{name}: itp {command}</title>",
        f"<style>{style}</style></head><body>",
        f"<h1>{name}</h1>",
        *body,
        "</body></html>\n",
    ]
    with atomic_write(path) as file:
        file.write("\n".join(page).encode())


def render_table(css_class: str, header: Iterable[str], rows: Iterable[str]) -> list[str]:
    names = "".join(f"<th>{escape_html(name)}</th>" for name in header)
    return [f'<div class="{css_class}"><table><thead><tr>{names}</tr></thead><tbody>', *rows, "</tbody></table></div>"]


def escape_html(text: object, max_length: int = 200) -> str:
    """Truncate `text` to `max_length` characters, and escape its control characters and HTML."""
    return escape(escape_control_characters(truncate_text(str(text), max_length)))


@dataclass
class Curve:
    name: str
    x: "np.ndarray"
    y: "np.ndarray"


def render_line_chart(
    title: str, caption: str, axis_labels: tuple[str, str], curves: Sequence[Curve], show_markers: bool = False
) -> list[str]:
    """Return the HTML lines of a chart of `curves` in the unit square, with its diagonal."""
    centre_x, centre_y = _to_pixels(0.5, 0.5)
    view_box = f"0 0 {PLOT_SIZE + MARGIN_LEFT + 14} {PLOT_SIZE + MARGIN_TOP + 42}"
    parts = [f'<svg viewBox="{view_box}" role="img" aria-label="{title}">']
    for tick in (0, 0.2, 0.4, 0.6, 0.8, 1):
        x, y = _to_pixels(tick, tick)
        parts.append(
            f'<path class="grid" d="M{x:g} {MARGIN_TOP}v{PLOT_SIZE}M{MARGIN_LEFT} {y:g}h{PLOT_SIZE}"/>'
            f'<text x="{x:g}" y="{MARGIN_TOP + PLOT_SIZE + 16}" text-anchor="middle">{tick:.1f}</text>'
            f'<text x="{MARGIN_LEFT - 6}" y="{y + 4:g}" text-anchor="end">{tick:.1f}</text>'
        )
    parts.append(
        f'<path class="diagonal" d="M{MARGIN_LEFT} {MARGIN_TOP + PLOT_SIZE}l{PLOT_SIZE} {-PLOT_SIZE}"/>'
        f'<text x="{centre_x:g}" y="{MARGIN_TOP + PLOT_SIZE + 36}" text-anchor="middle">{axis_labels[0]}</text>'
        f'<text transform="translate(12 {centre_y:g}) rotate(-90)" text-anchor="middle">{axis_labels[1]}</text>'
    )
    for colour_index, curve in enumerate(curves):
        # Round to half a pixel and deduplicate, to bound the page size for any number of rows.
        points = list(
            dict.fromkeys(zip(*((2 * part).round() / 2 for part in _to_pixels(curve.x, curve.y)), strict=True))
        )
        parts.append(f'<g class="c{colour_index}"><polyline points="{" ".join(f"{x:g},{y:g}" for x, y in points)}"/>')
        parts += [f'<circle cx="{x:g}" cy="{y:g}" r="3"/>' for x, y in points if show_markers] + ["</g>"]
    legend_items = "".join(
        f'<li><i class="c{colour_index}"></i>{escape_html(legend_curve.name)}</li>'
        for colour_index, legend_curve in enumerate(curves)
    )
    return render_figure(title, caption, [*parts, "</svg>", f'<ul class="keys">{legend_items}</ul>'])


def render_bar_chart(title: str, caption: str, values: dict[str, float], format_spec: str) -> list[str]:
    """Return the HTML lines of a bar chart of `values`, in the order given. A negative value has no bar."""
    max_value = max([*values.values(), 1e-12])
    rows = [
        f'<tr><th>{escape_html(name, 40)}</th><td><i style="width:{max(value, 0) / max_value:.1%}"></i></td>'
        f"<td>{value:{format_spec}}</td></tr>"
        for name, value in values.items()
    ]
    return render_figure(title, caption, ['<table class="bars">', *rows, "</table>"])


def render_figure(title: str, caption: str, content: list[str]) -> list[str]:
    return [f"<figure><h3>{title}</h3>", *content, f"<figcaption>{caption}</figcaption></figure>"]


def _to_pixels(x: Any, y: Any) -> tuple[Any, Any]:
    return MARGIN_LEFT + PLOT_SIZE * x, MARGIN_TOP + PLOT_SIZE * (1 - y)


def write_verify_report(table: "Table | TableExcerpt", records: Iterable[FileFinding], path: str) -> None:
    findings = FindingStore.from_iterable(records)
    body = [*_render_column_findings(findings), *_render_row_findings(findings)]
    if findings:
        body += ["<h2>Cells</h2>"] * bool(body) + _render_sections(table, findings)
    else:
        body.append(f"<p>No{' other' * bool(body)} cell looks wrong in {format_count(len(table), 'row')}.</p>")
    write_page(table, "verify", body, path)


def _render_column_findings(findings: FindingStore) -> list[str]:
    faults = findings.list_column_faults()
    rows = [(fault.column, fault.kind, fault.repair_text, fault.reason) for fault in faults]
    return _render_finding_group("Column faults", ("Column", "Cause", "What to do", "Why"), rows) if rows else []


def _render_row_findings(findings: FindingStore) -> Iterator[str]:
    for kind, group in findings.group_row_findings().items():
        rows = [
            (each.position, each.other_position or "", format_probability(each.probability), each.reason)
            for each in group
        ]
        yield from _render_finding_group(ROW_KIND_TITLES[kind], ("Where", "Earlier row", "Wrong", "Why"), rows)


def _render_finding_group(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    note = f", of which the first {MAX_REPORT_FINDINGS:,} are listed" * (len(rows) > MAX_REPORT_FINDINGS)
    cells = ("</td><td>".join(escape_html(cell, 1000) for cell in row) for row in rows[:MAX_REPORT_FINDINGS])
    table = render_table("findings", header, (f"<tr><td>{line}</td></tr>" for line in cells))
    return [f"<h2>{title}: {len(rows):,}{note}</h2>", *table]


def _render_sections(table: "Table | TableExcerpt", findings: FindingStore) -> list[str]:
    displayed = findings.worst(min(MAX_REPORT_FINDINGS, MAX_REPORT_CELLS // table.frame.shape[1]))
    by_cause, flagged_row_count = findings.count_by_cause(), findings.row_count
    truncation_note = (
        f" This page shows the worst {len(displayed):,}; <code>itp verify -o findings.csv</code> lists them all."
    )
    return [
        f"<p><b>{format_count(len(findings), 'cell')}</b> flagged, "
        f"in {flagged_row_count:,} of {format_count(len(table), 'row')}."
        f"{truncation_note if len(displayed) < len(findings) else ''}</p>",
        '<ul class="columns">',
        *(f"<li>{escape_html(column)}: {kind} <b>{number:,}</b></li>" for column, kind, number in by_cause),
        "</ul>",
        "<h2>Findings, worst first</h2>",
        *render_table(
            "findings",
            ("Where", "Column", "Written", "Suggestion", "Wrong", "Why"),
            (_render_finding(finding, number) for number, finding in enumerate(displayed)),
        ),
        "<h2>The rows with findings</h2>",
        f'<p>In the file\'s order. <span class="sure">At least {HIGH_ERROR_PROBABILITY:.0%} likely to be wrong</span> '
        '<span class="unsure">Less sure</span> A marked cell leads to its reason.</p>',
        *render_table("rows", ("", *table.frame.columns), _render_flagged_rows(table, displayed, findings)),
    ]


def _render_finding(finding: FileFinding, finding_index: int) -> str:
    confidence_html = (
        f" <small>({escape(format_probability(finding.repair_probability))} sure)</small>"
        if finding.suggestion_text
        else ""
    )
    return (
        f'<tr id="finding{finding_index}"><th><a href="#cell{finding_index}">{escape_html(finding.position)}</a></th>'
        f'<td>{escape_html(finding.column)}</td><td><span class="{_get_css_class(finding)}">'
        f"{escape_html(finding.value or EMPTY_LABEL)}</span></td>"
        f"<td>{escape_html(finding.suggestion_text)}{confidence_html}</td>"
        f"<td>{escape(format_probability(finding.probability))}</td>"
        f"<td>{escape_html(finding.reason, 1000)}</td></tr>"
    )


def _render_flagged_rows(
    table: "Table | TableExcerpt", displayed: list[FileFinding], all_findings: FindingStore
) -> Iterable[str]:
    findings = all_findings.select_rows({finding.row for finding in displayed})
    finding_indices = {(finding.row, finding.column): finding_index for finding_index, finding in enumerate(findings)}
    for row in sorted({finding.row for finding in displayed}):
        cells = [f"<th>{escape_html(table.address(row))}</th>"]
        for column in table.frame.columns:
            text, finding_index = escape_html(table.written(row, column), 80), finding_indices.get((row, column))
            if finding_index is None:
                cells.append(f"<td>{text}</td>")
                continue
            finding, text = findings[finding_index], text or EMPTY_LABEL
            link = f'<a href="#finding{finding_index}">{text}</a>' if finding_index < len(displayed) else text
            repair = (
                f" <small>&rarr; {escape_html(finding.suggestion_text, 80)}</small>" if finding.suggestion_text else ""
            )
            cells.append(
                f'<td id="cell{finding_index}" class="{_get_css_class(finding)}" '
                f'title="{escape_html(finding.reason, 1000)}">{link}{repair}</td>'
            )
        yield f"<tr>{''.join(cells)}</tr>"


def _get_css_class(finding: FileFinding) -> str:
    return "sure" if finding.probability >= HIGH_ERROR_PROBABILITY else "unsure"


class HtmlReporter(Reporter):
    """Collects as HTML `lines` what a `Reporter` prints."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def print_text(self, text: str = "", style: str = "", indent: int = 0) -> None:
        if text:
            self.lines.append(f'<p class="{style}">{escape_html(text, 2000)}</p>')

    def print_list(self, items: Sequence[str], indent: int) -> None:
        self.lines += ['<ul class="columns">', *(f"<li>{escape_html(item)}</li>" for item in items), "</ul>"]

    def print_table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[object]],
        right_aligned: Collection[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        escaped_rows = (map(escape_html, row) for row in rows)
        lines = (f"<tr><th>{name}</th><td>{'</td><td>'.join(cells)}</td></tr>" for name, *cells in escaped_rows)
        self.lines += render_table("figures", header, lines)


def render_filled_series(model: "TableModel", rows: "InputFrame", edits: "CellEdits") -> list[str]:
    """Return the HTML lines of a plot for each numeric series that `edits` fill, or none if `rows` have no order."""
    figures = list(islice(_iterate_series_figures(model, rows, edits), MAX_SERIES_PLOTS + 1))
    if not figures:
        return []
    note = f" Only the first {MAX_SERIES_PLOTS} series are plotted." if len(figures) > MAX_SERIES_PLOTS else ""
    return [
        "<h2>Filled series</h2>",
        f'<p class="dim">Orange points are filled values, and their bars are the 90% ranges.{note}</p>',
        *(line for figure in figures[:MAX_SERIES_PLOTS] for line in figure),
    ]


def _iterate_series_figures(model: "TableModel", rows: "InputFrame", edits: "CellEdits") -> Iterator[list[str]]:
    import numpy as np
    import pandas as pd

    from itp.columns.frames import InputFrame
    from itp.engine.experts.series import SERIES_GENERATOR, SeriesFeatureGenerator

    schema, generator = model.state.schema, model.state.engine.generators.get(SERIES_GENERATOR)
    if not isinstance(generator, SeriesFeatureGenerator) or not generator.targets:
        return
    filled = schema.align_rows(InputFrame.from_data(edits.apply_to(rows.frame)))
    if (features := generator.transform_table(filled, filled.cells, training=False)) is None:
        return
    index, column_indices = features.view.context.index, {column.name: j for j, column in enumerate(schema.modelled)}
    read_texts = cache(filled.read_texts)
    filled_cells = {
        j: pd.DataFrame(np.nan if cells.ranges is None else cells.ranges, cells.positions, ["low", "high"])
        for j, name in enumerate(filled.names)
        if (cells := edits.columns.get(name)) and schema.modelled[j].kind == "number"
        if j not in generator.series.keys.columns
    }

    def format_key(name: Any, row: int) -> str:
        j = column_indices.get(name)
        if j is None or schema.modelled[j].level_count:
            return f"{name} {read_texts(name)[row]}"
        return f"{name} {schema.modelled[j].format_value(filled.cells.values[row, j])}"

    for start in np.unique(index.starts[index.stops - index.starts > 1]):
        span = slice(start, index.stops[start])
        positions = index.rows[span]
        prefix = "" if generator.entity_name is None else f"{format_key(generator.entity_name, positions[0])}: "
        for j, ranges in filled_cells.items():
            values, is_filled = filled.cells.values[positions, j], ranges.index.get_indexer(pd.Index(positions)) >= 0
            is_plotted = ~np.isnan(values) & ~rows.totals[positions]
            if not (is_filled & is_plotted).any():
                continue
            points = ranges.reindex(positions).assign(time=index.times[span], value=values, is_filled=is_filled)
            points = points[is_plotted]
            sample = _sample_points(points)
            time_labels = [
                ", ".join(format_key(name, row) for name in generator.order_names) or f"data row {row + 1:,}"
                for row in sample.index[[0, -1]]
            ]
            yield render_figure(
                escape_html(f"{prefix}{filled.names[j]}"),
                f"A sample of {len(sample):,} of {len(points):,} values." if len(sample) < len(points) else "",
                _render_series_plot(sample, schema.modelled[j], time_labels),
            )


def _sample_points(points: "pd.DataFrame") -> "pd.DataFrame":
    """Return evenly spaced filled and observed `points`, up to their limits and in their original order."""
    import numpy as np

    kept = []
    for is_filled, limit in ((True, MAX_FILLED_POINTS), (False, MAX_OBSERVED_POINTS)):
        indices = np.flatnonzero(points["is_filled"] == is_filled)
        kept.append(indices[np.linspace(0, len(indices) - 1, min(len(indices), limit)).round().astype(int)])
    return points.iloc[np.sort(np.concatenate(kept))]


def _choose_ticks(lowest: float, highest: float) -> list[float]:
    """Return at most six values in the range, which are the multiples of 1, 2 or 5 times a power of ten."""
    if lowest == highest:
        return [lowest]
    exponent = math.floor(math.log10((highest - lowest) / 5))
    step = next(
        factor * 10.0**exponent for factor in (1, 2, 5, 10, 20) if 5 * factor * 10.0**exponent >= highest - lowest
    )
    return [round(n * step, -exponent) for n in range(math.ceil(lowest / step), math.floor(highest / step) + 1)]


def _render_series_plot(points: "pd.DataFrame", column: "Column", time_labels: list[str]) -> list[str]:
    """Return SVG lines: a line through `points`, which are sorted by time, and a marker and range for filled ones."""
    import numpy as np

    extents, is_filled = points[["value", "low", "high"]].to_numpy(), points["is_filled"].to_numpy()
    limits, bottom = (np.nanmin(extents), np.nanmax(extents)), MARGIN_TOP + SERIES_HEIGHT
    left, right = SERIES_MARGIN, SERIES_MARGIN + SERIES_WIDTH
    x = np.asarray(np.interp(points["time"], points["time"].iloc[[0, -1]], (left, right)))
    y, y_low, y_high = np.interp(extents, limits, (bottom, MARGIN_TOP)).T
    lines = [f'<svg class="series" viewBox="0 0 {right + 10} {bottom + 24}" role="img" aria-label="Series plot">']
    for value in _choose_ticks(*limits):
        tick = np.interp(value, limits, (bottom, MARGIN_TOP))
        lines.append(
            f'<path class="grid" d="M{left} {tick:.0f}H{right}"/><text x="{left - 8}" y="{tick + 4:.0f}" '
            f'text-anchor="end">{escape_html(column.format_value(value))}</text>'
        )
    for label, label_x, anchor in zip(time_labels, (left, right), ("start", "end"), strict=True):
        lines.append(f'<text x="{label_x}" y="{bottom + 18}" text-anchor="{anchor}">{escape_html(label, 70)}</text>')
    has_range = ~np.isnan(extents).any(axis=1)
    ranges = "".join(map("M{:.1f} {:.1f}V{:.1f}".format, x[has_range], y_low[has_range], y_high[has_range]))
    markers = "".join(map("M{:.1f} {:.1f}h0".format, x[is_filled], y[is_filled]))
    return [
        *lines,
        f'<polyline class="c0" points="{" ".join(map("{:.1f},{:.1f}".format, x, y))}"/>',
        f'<path class="ranges c1" d="{ranges}"/><path class="fills c1" d="{markers}"/></svg>',
    ]
