"""Filling of ordered tables: detection, exact rules across rows, intervals, draws and the absence of leakage."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.api import fit_fill_model
from itp.config import ModelConfig
from tests.training import shorten_training


def make_walk(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"price": rng.normal(size=row_count).cumsum(), "noise": rng.normal(size=row_count)})


def make_panel(entity_count=30, length=20, prefix="P"):
    rng = np.random.default_rng(1)
    entities = np.arange(entity_count).repeat(length)
    levels = 10 * rng.normal(size=(entity_count, 1)) + rng.normal(size=(entity_count, length)).cumsum(1)
    return pd.DataFrame(
        {
            "patient": [f"{prefix}{entity:03}" for entity in entities],
            "visit": np.tile(pd.date_range("2024-01-01", periods=length, freq="7D"), entity_count),
            "height": rng.normal(170, 10, entity_count).round(1)[entities],
            "level": levels.ravel(),
        }
    )


def make_ledger(row_count=120):
    rng = np.random.default_rng(2)
    amounts = rng.integers(-5000, 5000, row_count)
    return pd.DataFrame(
        {
            "entry": 1000.0 + np.arange(row_count),
            "date": pd.date_range("2024-01-01", periods=row_count),
            "amount": amounts / 100,
            "balance": (100_000 + amounts.cumsum()) / 100,
        }
    )


def blank_cells(frame, **rows_by_column):
    return frame.assign(**{name: frame[name].mask(frame.index.isin(rows)) for name, rows in rows_by_column.items()})


def fit_for_gaps(frame, blanks="fill", **settings):
    return fit_fill_model(frame, ModelConfig(effort="quick", **settings), blanks=blanks)


def compute_rmse(filled, expected, rows):
    return np.sqrt(np.mean((filled - expected).loc[list(rows)].to_numpy() ** 2))


@pytest.fixture(scope="module")
@shorten_training()
def walk_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "walk.itp"
    itp.TableModel(effort="quick").fit(make_walk(800)).save(path)
    return itp.load(path)


@pytest.mark.parametrize("kind", ["category", "id"])
def test_shuffled_panel_is_filled_from_the_same_entity(kind):
    expected = make_panel().sample(frac=1, random_state=0, ignore_index=True)
    rows = range(0, 600, 9)
    frame = blank_cells(expected, level=rows, height=range(1, 600, 9))
    model = fit_for_gaps(frame, kinds={"patient": kind})
    filled = model.fill(frame, blanks="fill")
    assert model.series_keys == {"order": ["visit"], "entity": "patient"}
    assert compute_rmse(filled["level"], expected["level"], rows) < 1.1  # the best possible is about 0.75
    assert filled["height"].equals(expected["height"])
    assert "height is constant within each patient" in [rule.text for rule in model.rules]


def test_entities_that_training_lacked_have_their_own_context():
    model = fit_for_gaps(blank_cells(make_panel(), level=range(0, 600, 9)), kinds={"patient": "category"})
    expected, rows = make_panel(4, prefix="Q"), range(3, 80, 7)
    filled = model.fill(blank_cells(expected, level=rows), blanks="fill")
    assert compute_rmse(filled["level"], expected["level"], rows) < 1.5


def test_rules_across_rows_give_exact_values():
    expected = make_ledger()
    frame = blank_cells(expected, entry=[0, 50, 119], date=[7, 8, 119], amount=[30], balance=[10, 11, 12, 118, 119])
    model = fit_for_gaps(frame, kinds={"entry": "number"})
    for estimate in ("likely", "mean"):
        pd.testing.assert_frame_equal(model.fill(frame, blanks="fill", estimate=estimate), expected, check_exact=True)
    pd.testing.assert_frame_equal(model.sample(frame, blanks="fill", n=1)[0], expected)
    assert {"balance = previous balance + amount", "entry = previous entry + 1"} <= {rule.text for rule in model.rules}
    assert {outcome.score.error for outcome in model.complete(frame, blanks="fill").outcomes} == {0}
    # In a subset, the previous row is not the previous entry.
    assert model.predict(expected[::7].assign(balance=["?", *expected["balance"][7::7]])).eval("low < high").all()


def test_irregular_time_is_filled_between_its_neighbours():
    seconds = np.random.default_rng(0).integers(1, 7200, 200).cumsum()
    expected = make_walk(200).assign(time=pd.to_datetime(seconds, unit="s", origin="2024-01-01"))
    filled = itp.fill(blank_cells(expected, time=range(5, 195, 20)), effort="quick")
    assert filled["time"].is_monotonic_increasing


@pytest.mark.parametrize("pattern", ["INV-{:04}", "{}/A", 0])
def test_id_counter_is_continued_only_in_consecutive_rows(pattern):
    numbers = range(95, 155) if pattern else np.arange(100_001.0, 100_061)
    expected = make_walk(60).assign(invoice=[pattern.format(number) if pattern else number for number in numbers])
    frame = blank_cells(expected, invoice=[0, 4, 5, 30, 59])
    model = fit_for_gaps(frame, kinds={"invoice": "id"})
    pd.testing.assert_frame_equal(model.fill(frame), expected)
    assert "invoice = previous invoice + 1" in [rule.text for rule in model.rules]
    assert model.fill(frame.sample(frac=1, random_state=0))["invoice"].isna().sum() == 5


@pytest.mark.parametrize("kinds", [None, {"region": "category"}])
def test_group_label_is_left_blank_or_copied_down(kinds):
    regions = np.repeat(["North", "South", "East", "West", "Centre", "Islands"], [9, 4, 12, 7, 10, 8])
    expected = pd.DataFrame({"region": regions, "sales": np.random.default_rng(0).normal(size=50)})
    frame = expected.assign(region=expected["region"].mask(expected["region"].duplicated()))
    [outcome] = fit_for_gaps(frame, "auto", kinds=kinds).complete(frame).outcomes
    assert (outcome.group_label if kinds else outcome.carried, outcome.filled) == (44, 0)
    pd.testing.assert_frame_equal(itp.fill(frame, blanks="fill", effort="quick", kinds=kinds), expected)


def test_intervals_widen_in_a_gap_and_draws_are_paths(walk_model):
    frame = blank_cells(make_walk(200, seed=1), price=[20, *range(60, 100), *range(170, 200)])
    cells = walk_model.predict(frame, frame.isna()).set_index("row")
    widths = cells["high"] - cells["low"]
    assert widths[80] > 2 * widths[20]
    assert widths[199] > 2 * widths[170]
    paths = np.array([draw["price"][65:95] for draw in walk_model.sample(frame, blanks="fill", n=10)])
    assert np.diff(paths).std() < 0.7 * paths.std(0).mean()  # independent draws would give 1.4


def test_series_can_leave_the_training_range(walk_model):
    expected = make_walk(100, seed=1)
    expected["price"] += make_walk(800)["price"].max() + 10 - expected["price"][50]
    cell = walk_model.predict(expected, blank_cells(expected, price=[50]).isna()).iloc[0]
    assert cell["value"] == pytest.approx(expected["price"][50], abs=2.5)
    assert cell["low"] < cell["value"] < cell["high"]


def test_rows_without_context_get_the_row_wise_prediction(walk_model):
    frame = blank_cells(make_walk(800).sample(60, random_state=0, ignore_index=True), price=[30])
    together, alone = (walk_model.complete(rows, blanks="fill") for rows in (frame, frame[30:31]))
    assert walk_model.series_keys == {"order": "rows", "entity": None}
    assert together.frame["price"][30] == pytest.approx(alone.frame["price"][30], abs=0.05)
    assert together.outcomes[0].score.skill < 0.1 < 0.8 < walk_model.evaluate().loc["price", "skill"]


def test_table_sorted_by_its_label_is_no_series():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "label": np.repeat(["a", "b", "c"], 100)})
    assert fit_for_gaps(blank_cells(frame, label=range(5, 300, 10))).series_keys is None


def test_emptiness_is_predicted_from_adjacent_rows():
    frame = blank_cells(make_walk(600), noise=np.flatnonzero(np.arange(600) // 25 % 3 == 1))
    mask = blank_cells(make_walk(600), noise=range(12, 600, 25)).isna()
    filled = itp.fill(frame, mask, blanks="keep", effort="quick")
    assert filled["noise"].isna().equals(frame["noise"].isna())


def test_imputer_uses_other_rows_only_with_order():
    expected, rows = make_walk(300), range(5, 300, 10)
    frame = blank_cells(expected, price=rows)
    independent, ordered = (itp.Imputer(effort="quick", order=order).fit_transform(frame) for order in (None, "rows"))
    errors = [compute_rmse(filled["price"], expected["price"], rows) for filled in (independent, ordered)]
    assert errors[0] > 3 * errors[1]


@pytest.mark.parametrize("order", [["season", "week"], "season,week", "code"])
def test_order_can_name_several_columns_or_an_id(order):
    steps, rows = np.arange(200), range(5, 200, 10)
    expected = make_walk(200).assign(season=steps // 40, week=steps % 40, code=[f"T-{step}" for step in steps])
    frame = blank_cells(expected, price=rows).sample(frac=1, random_state=0)
    filled = itp.fill(frame, blanks="fill", effort="quick", order=order, entity=None)
    assert compute_rmse(filled["price"], expected["price"], rows) < 1.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": "day"}, "day"),
        ({"order": 1.5}, "order must be"),
        ({"order": "patient", "kinds": {"patient": "category"}}, "no order"),
        ({"order": "visit", "entity": "visit"}, "also the entity"),
        ({"order": None, "entity": "patient"}, "no effect"),
    ],
)
def test_invalid_keys_are_rejected(settings, message):
    with pytest.raises(itp.InputError, match=message):
        itp.fill(blank_cells(make_panel(3), level=[4]), **settings)


@pytest.mark.parametrize("time", [pd.date_range("2024-01-01", periods=40), np.arange(1981, 2021)], ids=["date", "year"])
def test_short_rising_series_is_ordered_by_its_clock(time):
    readings = np.exp(np.random.default_rng(0).normal(size=40)).cumsum().round(2)
    frame = blank_cells(pd.DataFrame({"time": time, "reading": readings}), reading=[7, 19, 30])
    assert fit_for_gaps(frame).series_keys == {"order": ["time"], "entity": None}
    assert fit_for_gaps(frame[["reading"]].assign(double=2 * readings + 1)).series_keys is None


def test_short_random_walk_is_ordered_by_rows():
    assert fit_for_gaps(blank_cells(make_walk(50), price=[7, 19, 30])).series_keys == {"order": "rows", "entity": None}


def test_fill_follows_a_run_that_violates_an_inexact_inequality():
    rng = np.random.default_rng(0)
    low = 20 * np.sin(np.arange(600) / 15) + rng.normal(0, 0.3, 600)
    expected = pd.DataFrame({"low": low, "high": low + 10 * (1 + np.sin(np.arange(600) / 4))}).round(2)
    expected.loc[300:306, "low"] += 30
    filled = fit_for_gaps(frame := blank_cells(expected, low=[303, *range(5, 290, 20)])).fill(frame, blanks="fill")
    assert filled.loc[303, "low"] > expected.loc[303, "high"] + 2
