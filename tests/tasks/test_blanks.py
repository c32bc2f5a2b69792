"""Which blanks are gaps and which are intended, and the order in which a skip pattern is answered."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from experiments.pooling_designs import DESIGNS
from itp.api import fit_general_model
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.engine.rules import find_rules
from itp.tasks.blanks import BlankStatus, fit_blank_classifier
from itp.tasks.completion import sample_completions
from itp.tasks.request import make_fill_request


def classify_blanks(frame, blanks="auto"):
    """Return a frame of `Blank` codes for the modelled columns, without fitting an engine."""
    rows, rng = InputFrame.from_data(frame), np.random.default_rng(0)
    schema = Schema.infer_predictable(rows)
    aligned, columns = schema.align_rows(rows), schema.modelled
    blank_classifier = fit_blank_classifier(
        aligned.cells, columns, find_rules(aligned.cells, columns, rng), ["auto"] * len(columns), rng
    )
    return pd.DataFrame(
        make_fill_request(schema, blank_classifier, aligned, blanks, True, None).blank_status, columns=aligned.names
    )


def make_ledger(row_count, shares):
    rng = np.random.default_rng(row_count)
    column_indices = np.append(np.arange(len(shares)), rng.choice(len(shares), row_count - len(shares), p=shares))
    amounts = rng.uniform(5, 400, row_count).round(2)
    return pd.DataFrame({f"amount {j}": np.where(column_indices == j, amounts, np.nan) for j in range(len(shares))})


def make_exit_years(rng, person_count, exit_share):
    return np.where(rng.random(person_count) < exit_share, rng.integers(2011, 2016, person_count), np.nan)


def convert_to_dates(years):
    return pd.to_datetime([None if np.isnan(year) else f"{year:.0f}-06-30" for year in years])


@pytest.mark.parametrize("row_count", [4, 25, 300])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.97, 0.03), (0.7, 0.2, 0.1)])
def test_exclusive_columns_have_no_gaps(row_count, shares):
    ledger = make_ledger(row_count, shares)
    assert (classify_blanks(ledger) == BlankStatus.EXPLAINED).equals(ledger.isna())


def test_a_row_with_no_exclusive_value_is_ambiguous():
    ledger = make_ledger(60, (0.6, 0.4)).assign(fee=np.arange(60) % 7 / 2)
    ledger.iloc[30, :2] = np.nan
    assert classify_blanks(ledger).iloc[30, :2].tolist() == [BlankStatus.AMBIGUOUS] * 2


@pytest.mark.parametrize("marks", [["Tram"], [1], ["x", "X"], [True]])
@pytest.mark.parametrize("ticked_share", [0.3, 0.95])
def test_an_unticked_box_is_no_gap_unless_requested(marks, ticked_share):
    rng = np.random.default_rng(0)
    box = pd.Series(rng.choice(marks, 80)).where(rng.random(80) < ticked_share)
    survey = pd.DataFrame({"age": rng.integers(18, 80, 80), "box": box})
    assert set(classify_blanks(survey)["box"][box.isna()]) == {BlankStatus.UNTICKED}
    assert set(classify_blanks(survey, "fill")["box"][box.isna()]) == {BlankStatus.GAP}


def test_a_blank_among_zeros_and_ones_is_a_gap():
    flags = pd.DataFrame({"flag": [0, 1, 1, 0, 1, np.nan] * 8, "size": np.arange(48) % 7})
    assert set(classify_blanks(flags)["flag"][5::6]) == {BlankStatus.GAP}


@pytest.mark.parametrize(
    "footer",
    [
        [["-----", None, None]],
        [["=====", "-----", None]],
        [["Source: annual survey", None, None]],
        [["______", None, None], ["Figures are provisional", None, None]],
    ],
)
def test_a_footer_has_no_gaps_but_a_row_with_only_a_label_does(footer):
    rows = [[f"Site {chr(65 + index)}", index % 7 + 0.5, index % 5 + 0.25] for index in range(25)]
    statuses = classify_blanks(pd.DataFrame([*rows, ["Site Z", None, None], *footer], columns=["site", "x", "y"]))
    assert statuses["y"][25:].tolist() == [BlankStatus.GAP] + [BlankStatus.FOOTER] * len(footer)


@pytest.mark.parametrize("exit_share", [0.3, 0.8, 1.0])
@pytest.mark.parametrize("as_dates", [False, True])
@pytest.mark.parametrize("layout", ["wide", "long"])
def test_only_the_blanks_before_an_exit_are_gaps(layout, as_dates, exit_share):
    rng, years = np.random.default_rng(1), np.arange(2011, 2016)
    exit_years = make_exit_years(rng, 120, exit_share)
    has_left = years > exit_years[:, None]
    is_gap = ~has_left & (rng.random(has_left.shape) < 0.05)
    wages = np.where(has_left | is_gap, np.nan, rng.normal(40, 5, has_left.shape).round(1))
    if layout == "wide":
        panel = pd.DataFrame(wages, columns=[f"wage {year}" for year in years])
    else:
        panel, exit_years = pd.DataFrame({"wage": wages.ravel()}), exit_years.repeat(len(years))
    wage_names = list(panel)
    panel["left"] = convert_to_dates(exit_years) if as_dates else exit_years
    if layout == "long":
        panel["year"] = np.tile(years, 120)
    gaps = classify_blanks(panel) == BlankStatus.GAP
    assert gaps[wage_names].to_numpy().ravel().tolist() == is_gap.ravel().tolist()
    assert not gaps["left"].any()


def test_a_short_table_keeps_its_blanks_unless_a_rule_decides():
    rng = np.random.default_rng(0)
    net, tax, weight = rng.uniform(5, 90, (3, 16)).round(2)
    table = pd.DataFrame({"net": net, "tax": tax, "gross": (net + tax).round(2), "weight": weight})
    table.loc[[2, 5], "gross"] = table.loc[[7, 9], "weight"] = np.nan
    statuses = classify_blanks(table)
    assert statuses["gross"][[2, 5]].tolist() == [BlankStatus.GAP] * 2
    assert statuses["weight"][[7, 9]].tolist() == [BlankStatus.SHORT_TABLE] * 2


def test_a_gate_with_too_few_rows_for_a_rule_keeps_its_blanks():
    table = pd.DataFrame({"employed": ["no"] * 3 + ["yes"] * 27, "wage": np.arange(30) % 11 + 20.5})
    table.loc[[0, 1, 2, 17], "wage"] = np.nan
    assert classify_blanks(table)["wage"][[0, 1, 2, 17]].tolist() == [BlankStatus.SHORT_TABLE] * 3 + [BlankStatus.GAP]


@pytest.mark.parametrize("seed", range(8))
def test_random_blanks_in_a_small_table_are_gaps(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(30, 100))
    table = pd.DataFrame(rng.normal(size=(row_count, 4)).round(2)).assign(
        level=rng.choice(list("abc"), row_count), year=rng.integers(2010, 2020, row_count)
    )
    table = table.mask(rng.random(table.shape) < 0.15)
    assert (classify_blanks(table) == BlankStatus.GAP).equals(table.isna())


def make_respondents(rng, row_count):
    table = pd.DataFrame(rng.normal(size=(row_count, 3)).round(3), columns=["answer", "y", "z"])
    return table.assign(sex=rng.choice(["f", "m"], row_count), age=rng.integers(5, 80, row_count))


GAP_LOG_ODDS = {
    "one column": lambda table: 3 * table["y"] - 2,
    "two columns": lambda table: 2 * (table["y"] + table["z"]) - 2,
    "both tails": lambda table: 4 * table["y"].abs() - 4.5,
}


@pytest.mark.parametrize("row_count", [400, 3000])
@pytest.mark.parametrize("mechanism", GAP_LOG_ODDS)
@pytest.mark.parametrize("seed", range(2))
def test_blanks_that_are_only_probable_are_gaps(mechanism, row_count, seed):
    rng = np.random.default_rng(seed)
    table = make_respondents(rng, row_count)
    table["answer"] = table["answer"].mask(rng.random(row_count) < expit(GAP_LOG_ODDS[mechanism](table)))
    assert (classify_blanks(table) == BlankStatus.GAP).equals(table.isna())


def test_a_tied_value_in_a_tail_of_gaps_is_no_gate():
    rng = np.random.default_rng(0)
    table = make_respondents(rng, 400)
    is_tied = table["y"].rank(ascending=False).between(15, 30)
    table["y"] = table["y"].mask(is_tied, table["y"][is_tied].max())
    table["answer"] = table["answer"].mask(is_tied | (rng.random(400) < expit(6 * table["y"].rank(pct=True) - 4.3)))
    assert (classify_blanks(table) == BlankStatus.GAP).equals(table.isna())


def test_related_columns_that_are_missing_together_are_gaps():
    rng = np.random.default_rng(0)
    table = pd.DataFrame((rng.normal(size=(1500, 1)) + rng.normal(0, 0.1, (1500, 4))).round(3))
    table.loc[rng.random(1500) < 0.3, [0, 1, 2]] = np.nan
    assert (classify_blanks(table) == BlankStatus.GAP).equals(table.isna())


@pytest.mark.parametrize("condition", ["age < 30", "sex == 'm'", "sex == 'm' and age > 35"])
@pytest.mark.parametrize("cause", ["y", "(40 - age) / 20"])
def test_a_skip_pattern_stays_beside_gaps_with_a_trend(condition, cause):
    rng = np.random.default_rng(0)
    table = make_respondents(rng, 1000)
    is_skipped = table.eval(condition)
    is_gap = ~is_skipped & (rng.random(1000) < expit(table.eval(cause) - 2))
    statuses = classify_blanks(table.assign(answer=table["answer"].mask(is_skipped | is_gap)))["answer"]
    assert (statuses[is_skipped] == BlankStatus.EXPLAINED).mean() > 0.98
    assert (statuses[is_gap] == BlankStatus.GAP).mean() > 0.95


def test_structural_blanks_do_not_support_a_second_condition():
    """In this sample, 100 of the 102 rows with the highest y are blank, most of them behind an unknown gate."""
    design, rng = DESIGNS["skip"], np.random.default_rng([0, 4])
    population = design.make_population(np.random.default_rng(0), None)
    table = design.add_gaps(population.sample(400, random_state=rng, ignore_index=True), 0.3, rng)
    is_gap = classify_blanks(table)["cigarettes"] == BlankStatus.GAP
    assert is_gap[(table["smoker"] == "yes") & table["cigarettes"].isna()].all()


def make_survey(are_missing_together):
    """Return 400 answers, 30% of them from car owners, with a quarter of the gate cells blank."""
    rng = np.random.default_rng(0)
    owns_car, is_missing = np.arange(400) % 10 < 3, rng.random(400) < 0.25
    has_mileage = owns_car & (rng.random(400) > 0.1) & ~(is_missing & are_missing_together)
    return pd.DataFrame(
        {
            "age": rng.integers(18, 80, 400),
            "car": np.where(is_missing, None, np.where(owns_car, "yes", "no")),
            "mileage": np.where(has_mileage, rng.integers(2, 30, 400), np.nan),
        }
    )


@pytest.fixture(scope="module", params=[True, False], ids=["missing together", "missing independently"])
def survey_and_model(request):
    survey = make_survey(request.param)
    return survey, fit_general_model(survey, ModelConfig(effort="quick"))


@pytest.mark.parametrize("blanks", ["auto", "fill"])
def test_draws_fill_the_gate_first(survey_and_model, blanks):
    survey, model = survey_and_model
    draws = pd.concat(model.sample(survey, blanks=blanks, n=10))
    assert (draws["car"][survey.index[survey["car"].isna()]] == "yes").mean() == pytest.approx(0.3, abs=0.08)
    assert draws["mileage"].notna().equals(draws["car"] == "yes")


@pytest.mark.parametrize("estimate", ["likely", "mean"])
def test_a_mostly_structural_column_is_filled_only_behind_its_gate(survey_and_model, estimate):
    survey, model = survey_and_model
    completion = model.complete(survey, estimate=estimate)
    is_owner, outcome = completion.frame["car"] == "yes", completion.outcomes[-1]
    assert completion.frame["mileage"].notna().equals(is_owner)
    assert outcome.explained == (~is_owner).sum()
    assert outcome.filled == completion.changed[:, 2].sum() == (is_owner & survey["mileage"].isna()).sum()


def test_a_forced_follow_up_does_not_decide_its_gate(survey_and_model):
    survey, model = survey_and_model
    filled = model.fill(survey, blanks="fill")
    assert filled.notna().all(axis=None)
    assert (filled["car"][survey["car"].isna()] == "yes").mean() < 0.4


def test_scores_are_reported_only_where_they_apply(survey_and_model):
    survey, model = survey_and_model
    assert not any(outcome.score for outcome in sample_completions(model.state, survey, n=1)[0].outcomes)
    # The follow-up reveals the gate in held-out rows, but not in rows that lack both.
    is_missing_together = survey["mileage"][survey["car"].isna()].isna().all()
    gate = model.complete(survey, blanks="fill").outcomes[0]
    assert (gate.column, gate.score is None) == ("car", is_missing_together)
