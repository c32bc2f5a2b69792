"""Write a synthetic table as CSV."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from synth import ERROR_KINDS, MECHANISMS, RELATIONS, Recipe, best_possible, generate_demo_csv, orders, plant_errors
from synth.relations import find_relation
from synth.series import GAP_PATTERNS, LAYOUTS, SeriesRecipe, compute_rmse

DEMO_PATH = Path(__file__).parents[1] / "itp" / "data" / "orders.csv"
SERIES_OPTION_HELP = {
    "length": "the number of days for each entity",
    "entities": "the number of independent series",
    "width": "the number of value columns",
    "correlation": "the correlation between the columns' innovations",
    "noise": "the standard deviation of the observation noise",
    "trend": "the standard deviation of the slope",
    "season": "the amplitude of the season",
    "period": "the period of the season, in days",
    "entity_effect": "the standard deviation of an entity's initial level",
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    try:
        text = options.make_csv(options)
        if options.out:
            options.out.write_text(text, encoding="utf-8", newline="")
        else:
            sys.stdout.write(text)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m synth", description=__doc__)
    commands = parser.add_subparsers(required=True)

    table_parser = commands.add_parser("table", help="a table whose last column is a function of the others")
    table_parser.add_argument("relation", help=f"{', '.join(RELATIONS)}, or a custom function as MODULE:FUNCTION")
    table_parser.add_argument(
        "--width", type=int, default=Recipe.width, help="the number of columns, including the output"
    )
    table_parser.add_argument(
        "--noise", type=float, default=Recipe.noise, help="as a fraction of the output's standard deviation"
    )
    table_parser.add_argument("--mechanism", default=Recipe.mechanism, help=", ".join(MECHANISMS))
    table_parser.add_argument(
        "--share", type=float, default=Recipe.share, help="the fraction of outputs that are empty"
    )
    table_parser.add_argument(
        "--logistic",
        "--chancy",
        action="store_true",
        help="make cells empty with a logistic probability, instead of by a threshold",
    )
    table_parser.add_argument("--best", action="store_true", help="report the best possible scores on standard error")
    table_parser.set_defaults(make_csv=_make_relation_csv)

    orders_parser = commands.add_parser("orders", help="a realistic table of orders")
    orders_parser.add_argument(
        "--errors", type=float, default=0.0, metavar="RATE", help="the fraction of cells to corrupt"
    )
    orders_parser.add_argument("--kinds", nargs="+", default=ERROR_KINDS, metavar="KIND", help=", ".join(ERROR_KINDS))
    orders_parser.add_argument(
        "--truth", type=Path, metavar="CSV", help="the output path for the list of injected errors"
    )
    orders_parser.set_defaults(make_csv=_make_orders_csv)

    series_parser = commands.add_parser("series", help="a daily series or panel with gaps")
    for field in fields(SeriesRecipe):
        help_text = f"{SERIES_OPTION_HELP[field.name]} (default: {field.default})"
        flag = f"--{field.name.replace('_', '-')}"
        series_parser.add_argument(flag, type=type(field.default), default=field.default, help=help_text)
    series_parser.add_argument("--layout", default="entity", help=f"the row order: {', '.join(LAYOUTS)}")
    series_parser.add_argument("--gaps", default="cells", help=f"the gap pattern: {', '.join(GAP_PATTERNS)}")
    series_parser.add_argument("--rate", type=float, default=0.2, help="the fraction of the values to remove")
    series_parser.add_argument("--truth", type=Path, metavar="CSV", help="the output path for the table without gaps")
    series_parser.add_argument("--best", action="store_true", help="report the best possible RMSE on standard error")
    series_parser.set_defaults(make_csv=_make_series_csv)

    for command in (table_parser, orders_parser):
        command.add_argument("--rows", type=int, default=1000)
    for command in (table_parser, orders_parser, series_parser):
        command.add_argument("--seed", type=int, default=0)
        command.add_argument("-o", "--out", type=Path, help="default: standard output")

    demo_parser = commands.add_parser("demo", help="regenerate the table that `itp demo` runs on")
    demo_parser.add_argument("-o", "--out", type=Path, default=DEMO_PATH)
    demo_parser.set_defaults(make_csv=lambda _: generate_demo_csv())
    return parser


def _make_relation_csv(options: argparse.Namespace) -> str:
    relation = find_relation(options.relation)
    recipe = Recipe(relation, options.width, options.noise, options.mechanism, options.share, not options.logistic)
    table = recipe.table(options.rows, options.seed)
    if options.best:
        best = best_possible(recipe)
        print(f"Best possible: NRMSE {best.nrmse:.4f}, accuracy on empties {best.empty_accuracy:.4f}", file=sys.stderr)
    return table.to_csv(index=False, lineterminator="\n")


def _make_series_csv(options: argparse.Namespace) -> str:
    recipe = SeriesRecipe(**{field.name: getattr(options, field.name) for field in fields(SeriesRecipe)})
    truth = recipe.generate_table(options.layout, options.seed)
    gaps = recipe.generate_gaps(truth, options.gaps, options.rate, options.seed)
    table = truth.mask(gaps)
    if options.best:
        mean, std = recipe.compute_posterior(table)
        rmse, expected_rmse = compute_rmse(mean - truth[recipe.value_columns], gaps), compute_rmse(std, gaps)
        print(f"Best possible: RMSE {rmse:.4f} on these values, {expected_rmse:.4f} in expectation", file=sys.stderr)
    if options.truth:
        truth.to_csv(options.truth, index=False, lineterminator="\n")
    return table.to_csv(index=False, lineterminator="\n")


def _make_orders_csv(options: argparse.Namespace) -> str:
    table, errors = plant_errors(orders(options.rows, options.seed), options.errors, options.seed, options.kinds)
    if options.truth:
        errors.to_csv(options.truth, index=False)
    return table.convert_dtypes().to_csv(index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
