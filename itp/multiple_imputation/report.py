"""The HTML report and the methods paragraph of multiple imputation."""

from typing import Any

import numpy as np
import pandas as pd

import itp
from itp.columns.frames import to_name_list
from itp.draws.joint_model import SWEEPS_BY_EFFORT
from itp.draws.sampler import Draws
from itp.multiple_imputation import diagnostics
from itp.reporting import pages
from itp.reporting.formatting import format_count

MAX_PATTERNS, MAX_PREDICTORS, MAX_PLOTS, MAX_LISTED_COLUMNS = 20, 3, 60, 40
MAX_P_VALUE = 0.01  # of a listed predictor
PLOT_WIDTH, PLOT_HEIGHT, HISTOGRAM_BINS = 320, 130, 20


def describe_method(draws: Draws) -> str:
    """Return a paragraph for the methods section of a paper."""
    sampler, request = draws.sampler, draws.request
    names, row_count = request.aligned.names, int((~draws.rows.totals).sum())
    config, options = sampler.state.config, sampler.options.given
    counts = [f"{names[j]} ({request.target_mask[:, j].sum():,})" for j in diagnostics.list_gap_columns(draws)]
    sentences = [
        f"Missing values were multiply imputed with itp {itp.__version__} "
        f"({format_count(len(draws.values), 'imputation')}, effort {config.effort}, seed {config.random_state}).",
        f"Of {format_count(row_count, 'row')}, {request.target_mask.any(1).sum():,} had missing values"
        + (f", in {_join_names(counts)}." if counts else "."),
        f"The imputation model included {_join_names(names)}, and assumed that values were missing at random.",
    ]
    if sampler.is_for_other_rows:
        sentences.append("These counts describe the training sample, whose parameter draws were applied to all rows.")
    if sampler.joint_model:
        sentences.append(
            "It factorized their joint distribution into a sequence of Bayesian regressions with latent Gaussian "
            "errors, whose order, transformations, and quadratic, spline and interaction terms were chosen from the "
            f"data. Each imputation came from its own Gibbs chain of {SWEEPS_BY_EFFORT[config.effort]} iterations "
            "after a shared burn-in, and unless bounds were set, was limited to the observed range, extended in "
            "sparse tails by the width of the tail."
        )
    elif counts:
        sentences.append(
            "Values were drawn from an ensemble of models of each row and of the adjacent rows of its series, with a "
            "Bayesian linear perturbation for parameter uncertainty."
        )
    if explained_count := sum(outcome.explained for outcome in draws.build_completion(0).outcomes):
        sentences.append(f"{format_count(explained_count, 'structural blank')} did not apply, and stayed empty.")
    for name, (low, high) in (options.bounds or {}).items():
        limits = [f"{word} {end}" for word, end in (("at least", low), ("at most", high)) if end is not None]
        sentences += [f"Draws of {name} were {' and '.join(limits)}."] * bool(limits)
    for name, formula in (options.derived or {}).items():
        sentences.append(f"{name} was recomputed {f'as {formula}' if isinstance(formula, str) else 'from its terms'}.")
    for name, predictors in (options.exclude or {}).items():
        sentences.append(f"The model of {name} excluded {_join_names(to_name_list(predictors))}.")
    for name, delta in (options.delta or {}).items():
        sentences.append(f"As a sensitivity analysis, draws of {name} were shifted by {delta:+g}.")
    return " ".join(sentences)


def _join_names(names: list[Any]) -> str:
    texts = [str(name) for name in names[:MAX_LISTED_COLUMNS]]
    if len(names) > MAX_LISTED_COLUMNS:
        texts.append(format_count(len(names) - MAX_LISTED_COLUMNS, "other column"))
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def render_diagnostics(draws: Draws) -> list[str]:
    """Return the HTML lines of the report's sections."""
    patterns, predictors = diagnostics.tabulate_patterns(draws), diagnostics.tabulate_gap_predictors(draws)
    pattern_rows = [
        (f"{count:,}", *("missing" if is_gap else "" for is_gap in gaps))
        for *gaps, count in patterns.head(MAX_PATTERNS).itertuples(index=False)
    ]
    predictor_rows = [
        (row.column, row.predictor, f"{row.lowest_rate:.0%} to {row.highest_rate:.0%}", f"{row.p_value:.1g}")
        for row in predictors[predictors["p_value"] < MAX_P_VALUE].groupby("column").head(MAX_PREDICTORS).itertuples()
    ]
    page = pages.HtmlReporter()
    page.lines += ["<h2>Methods</h2>", f"<p>{pages.escape_html(describe_method(draws), 10_000)}</p>"]
    page.lines.append("<h2>Patterns of missingness</h2>")
    page.print_text(f"The {len(pattern_rows)} most frequent of {format_count(len(patterns), 'pattern')}.", "dim")
    page.print_table(("rows", *patterns.columns[:-1]), pattern_rows)
    page.lines.append("<h2>What predicts the gaps</h2>")
    if predictor_rows:
        page.print_text("The share of gaps ranges over the predictor's levels or quintiles.", "dim")
        page.print_table(("gaps in", "predictor", "share of gaps", "p-value"), predictor_rows)
    else:
        page.print_text(f"No column predicts another's gaps at p < {MAX_P_VALUE}.")
    page.lines.append("<h2>Imputed against observed values</h2>")
    page.print_text("Where another column predicts the gaps, the two distributions are expected to differ.", "dim")
    figures = [line for j in diagnostics.list_gap_columns(draws)[:MAX_PLOTS] for line in _render_histograms(draws, j)]
    return [*page.lines, '<div class="panels">', *figures, "</div>"]


def _render_histograms(draws: Draws, j: int) -> list[str]:
    """Return a figure with the observed and the drawn shares of each level or bin, as paired bars."""
    column, parts = draws.state.schema.modelled[j], diagnostics.split_observed_and_drawn(draws, j)
    if not all(map(len, parts)):
        return []
    frequent = pd.Series(np.concatenate(parts)).value_counts().index.to_numpy()
    if column.kind == "category" or len(frequent) <= diagnostics.MAX_COMPARED_LEVELS:
        ticks = np.sort(frequent[: diagnostics.MAX_COMPARED_LEVELS])
        shares = np.array([[(part == level).mean() for level in ticks] for part in parts])
    else:
        low, high = np.quantile(parts[0], [0.005, 0.995]) if len(parts[0]) > 1000 else (min(frequent), max(frequent))
        width = (high - low + column.step) / HISTOGRAM_BINS or 1
        width = column.step * np.ceil(width / column.step) if column.step else width  # equally many steps in each bin
        ticks = low + width * np.arange(min(HISTOGRAM_BINS, (high - low) // width + 1))
        bins = [((part - low) / width + 1e-6).astype(int).clip(0, len(ticks) - 1) for part in parts]
        shares = np.array([np.bincount(indices, minlength=len(ticks)) / len(indices) for indices in bins])
    slot, heights = PLOT_WIDTH / len(ticks), PLOT_HEIGHT * shares / shares.max()
    lines = [f'<svg viewBox="0 0 {PLOT_WIDTH} {PLOT_HEIGHT + 22}" role="img" aria-label="Histograms">']
    for source, row in enumerate(heights):
        bars = "".join(
            f"M{slot * (index + 0.1 + 0.4 * source):.1f} {PLOT_HEIGHT}v{-height:.1f}h{0.4 * slot:.1f}v{height:.1f}z"
            for index, height in enumerate(row)
        )
        lines.append(f'<path class="c{source}" style="fill:currentColor" d="{bars}"/>')
    label_step = 1 if column.level_count else -(-len(ticks) // 4)
    for index in range(label_step // 2, len(ticks), label_step):
        value = ticks[index] if column.kind != "number" or column.step else float(f"{ticks[index]:.3g}")
        label = pages.escape_html(column.format_value(column.round_to_step(value)), max(int(slot * label_step / 7), 4))
        lines.append(f'<text x="{slot * (index + 0.5):.0f}" y="{PLOT_HEIGHT + 16}" text-anchor="middle">{label}</text>')
    lines += ["</svg>", '<ul class="keys"><li><i class="c0"></i>observed</li><li><i class="c1"></i>imputed</li></ul>']
    caption = f"{len(parts[0]):,} observed values, and {len(parts[1]):,} imputed values in all draws."
    return pages.render_figure(pages.escape_html(draws.request.aligned.names[j]), caption, lines)
