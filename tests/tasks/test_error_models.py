"""Error models that work without a fitted engine."""

import numpy as np
import pandas as pd
import pytest

from itp.columns.continuous import NumberColumn
from itp.columns.series import RawColumn
from itp.columns.temporal import DateColumn
from itp.tasks.verify.error_kinds import LEARNED_RATE_COUNT, PRIOR_RATES, ErrorKind, fit_error_rates
from itp.tasks.verify.numeric_errors import fit_marginal_density, invert_corruptions
from itp.tasks.verify.text_errors import fit_text_models


def get_repair_candidates(column, observed, error_kind):
    candidates = invert_corruptions(column, np.array([observed]), column.step, np.ones(1, bool))
    return set(column.round_to_step(candidates.values[candidates.kinds == error_kind]).tolist())


@pytest.mark.parametrize(
    ("step", "observed", "error_kind", "true_value"),
    [
        (0.01, 31.8, ErrorKind.TENFOLD, 3.18),
        (1, 12, ErrorKind.TENFOLD, 123),
        (0.1, 12500, ErrorKind.SCALE, 12.5),
        (0.1, 27.6, ErrorKind.UNIT, 12.5),
        (0.01, 41, ErrorKind.FIRST_DIGITS_SWAPPED, 14),
        (1, 15, ErrorKind.FIRST_DIGITS_SWAPPED, 105),
        (0.1, -193.5, ErrorKind.DIGITS_SWAPPED, -139.5),
        (1, 2207, ErrorKind.DIGIT, 2007),
    ],
)
def test_numeric_corruption_is_inverted_to_true_value(step, observed, error_kind, true_value):
    assert true_value in get_repair_candidates(NumberColumn("x", "number", step=step), float(observed), error_kind)


def test_day_month_swap_is_inverted():
    observed, true_value = (pd.Timestamp(day).timestamp() for day in ("2024-03-11", "2024-11-03"))
    assert get_repair_candidates(DateColumn("x", "date", step=86400), observed, ErrorKind.DIGITS_SWAPPED) == {
        true_value
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", ["normal", "skewed", "binary", "heaped", "mostly zero"])
def test_marginal_density_sums_to_about_one(shape, seed):
    rng = np.random.default_rng(seed)
    values = {
        "normal": rng.normal(500, 80, 2000),
        "skewed": rng.lognormal(5, 1, 2000),
        "binary": rng.integers(0, 2, 2000),
        "heaped": rng.normal(500, 80, 2000).round(-1) + rng.integers(0, 10, 2000) * (rng.random(2000) < 0.3),
        "mostly zero": rng.exponential(100, 2000) * (rng.random(2000) < 0.1),
    }[shape].round() + 0.0
    density = fit_marginal_density(NumberColumn("x", "number", step=1), values)
    assert density.compute_probability(np.arange(-5000.0, 50_000)).sum() == pytest.approx(1, abs=0.2)


def test_outliers_and_placeholders_have_low_density():
    heights = np.random.default_rng(0).normal(170, 10, 2000).round()
    density = fit_marginal_density(NumberColumn("x", "number", step=1), np.concatenate([heights, [1700] * 3, [0] * 40]))
    assert (density.compute_probability(np.array([0.0, 1700.0])) < 1e-6).all()


def find_suspect_texts(counts, keep=True):
    raw = RawColumn(pd.Series(np.repeat(list(counts), list(counts.values())), dtype=object))
    observed_mask = np.ones(len(raw.series), bool)
    [error_model] = fit_text_models([(raw, observed_mask, keep)])
    return set(raw.series[error_model.score_texts(raw, observed_mask).total_odds > 1]), error_model


def test_typos_and_variants_are_distinguished_from_rare_levels():
    common = {"Marseille": 400, "Strasbourg": 300, "Saint-Étienne": 200, "Lyon": 300}
    corrupted = {"Marseile": 1, "Stra.": 1, "saint etienne": 2, "LYON": 5}
    assert find_suspect_texts(common | corrupted | {"Bordeaux": 1, "Nice": 2})[0] == set(corrupted)


def test_similar_valid_levels_are_not_flagged():
    assert not find_suspect_texts({"A+": 300, "A-": 40, "A": 500, "B+": 200, "B-": 9})[0]
    assert not find_suspect_texts({"Acme Inc. Europe Division": 300, "Acme Inc.": 2})[0]
    assert not find_suspect_texts({f"Ward {number}": 60 if number < 20 else 1 for number in range(25)})[0]


@pytest.mark.parametrize(
    ("malformed", "repaired"),
    [("555 010-1234", "555-010-1234"), ("555-O10-1234", "555-010-1234"), ("555-010-123", None)],
)
def test_pattern_violation_is_repaired_unless_digit_is_missing(malformed, repaired):
    flagged, error_model = find_suspect_texts(
        {f"555-{n:03}-{7 * n:04}": 1 for n in range(200)} | {malformed: 1}, keep=False
    )
    assert flagged == {malformed}
    assert error_model.repair_text(malformed) == repaired
    assert error_model.vocabulary.texts == []


def test_longer_sequential_ids_are_not_flagged():
    assert not find_suspect_texts({f"A{number}": 1 for number in range(1, 1002)}, keep=False)[0]


def test_error_rates_are_estimated_per_column():
    ratios = np.zeros((5000, 2, LEARNED_RATE_COUNT + 1), np.float32)
    ratios[..., :LEARNED_RATE_COUNT] = 0.1
    assert (fit_error_rates(ratios)[:, :LEARNED_RATE_COUNT] <= PRIOR_RATES[:LEARNED_RATE_COUNT]).all()
    ratios[:100, 0, ErrorKind.TENFOLD] = 1e6
    first, second = fit_error_rates(ratios)[:, ErrorKind.TENFOLD]
    assert first == pytest.approx(0.02, rel=0.3)
    assert second < first / 3
