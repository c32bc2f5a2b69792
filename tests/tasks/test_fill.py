"""Which cells `fill` predicts, and the accuracy and joint consistency of its predictions."""

import numpy as np
import pandas as pd
import pytest

import itp
import synth
from itp import api
from itp.columns.encoding import Column
from itp.config import ModelConfig
from itp.engine.binning import fit_binning
from itp.engine.experts.mixtures import MAX_BLOCK_NUMBERS
from itp.engine.scores import aggregate_metrics
from tests.training import shorten_training


@pytest.fixture(scope="module")
def houses():
    """A table with structural, random, jointly missing and time-dependent blanks."""
    rng, row_count = np.random.default_rng(0), 1200
    area = rng.lognormal(5, 0.3, row_count).round()
    garage = np.where(rng.random(row_count) < 0.15, 0, rng.integers(15, 60, row_count))
    built = rng.integers(1930, 2020, row_count)
    jointly_missing = rng.random(row_count) < 0.1
    return pd.DataFrame(
        {
            "area": area,
            "built": built,
            "garage_area": garage,
            "garage_year": np.where(garage == 0, np.nan, built + rng.integers(0, 3, row_count)),
            "frontage": np.where(
                rng.random(row_count) < 0.2, np.nan, (area**0.5 + rng.normal(0, 1, row_count)).round(1)
            ),
            "fence": np.where(rng.random(row_count) < 0.8, None, rng.choice(["wood", "wire"], row_count)),
            "damp": np.where(jointly_missing, np.nan, rng.normal(50, 5, row_count).round(1)),
            "radon": np.where(jointly_missing, np.nan, rng.normal(90, 9, row_count).round(1)),
            "day": pd.date_range("2020-01-01", periods=row_count),
            "noise": np.where(
                (np.arange(row_count) > 300) & (np.arange(row_count) < 500), np.nan, rng.normal(size=row_count)
            ),
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def houses_model(houses):
    return itp.TableModel(effort="quick").fit(houses[:1000])


@pytest.fixture(scope="module", params=["one call", "model"])
@shorten_training()
def filled(request, houses):
    if request.param == "one call":
        return itp.fill(houses, effort="quick")
    return request.getfixturevalue("houses_model").fill(houses)


def test_structural_blank_is_kept(houses, filled):
    assert filled["garage_year"].isna().equals(houses["garage_area"] == 0)


def test_mostly_blank_column_is_kept(houses, filled):
    assert filled["fence"].equals(houses["fence"])


@pytest.mark.parametrize("column", ["frontage", "damp", "radon", "noise"])
def test_blanks_related_only_to_other_blanks_dates_or_row_order_are_filled(filled, column):
    assert filled[column].notna().all()


@pytest.mark.usefixtures("short_training")
def test_multivariate_boundary_identifies_structural_blanks():
    x = np.random.default_rng(0).random((4000, 2))
    table = pd.DataFrame(x, columns=["a", "b"]).assign(c=np.where(x.sum(1) > 1.3, np.nan, x[:, 0] - x[:, 1]))
    assert itp.fill(table, effort="quick")["c"][x.sum(1) > 1.4].isna().mean() > 0.97


@pytest.mark.usefixtures("short_training")
def test_per_column_blank_policy_is_applied_and_reported(houses):
    blanks = {"fence": "fill", "frontage": "keep"}
    result = api.fit_fill_model(houses, ModelConfig(effort="quick"), blanks=blanks).complete(houses, blanks=blanks)
    assert result.frame["fence"].notna().all()
    assert result.frame["frontage"].equals(houses["frontage"])
    outcomes, counts = {outcome.column: outcome for outcome in result.outcomes}, houses.isna().sum()
    assert outcomes["fence"].filled == counts["fence"]
    assert outcomes["frontage"].kept == counts["frontage"]
    assert outcomes["garage_year"].explained == counts["garage_year"]
    assert not outcomes["noise"].score.predictable


def test_masked_cell_may_be_predicted_empty_unless_disallowed(houses, houses_model):
    model, held_out = houses_model, houses[1000:]
    assert model.fill(held_out, ["garage_year"])["garage_year"].isna().equals(held_out["garage_year"].isna())
    assert model.fill(held_out, ["garage_year"], allow_empty=False)["garage_year"].notna().all()


def test_likely_estimate_returns_zero_mode_unlike_mean():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=800), "gain": (rng.random(800) < 0.1) * rng.uniform(2000, 6000, 800)})
    model = api.fit_general_model(table, ModelConfig(effort="quick"))
    assert (model.fill(table[:50], ["gain"])["gain"] == 0).all()
    assert 200 < model.fill(table[:50], ["gain"], estimate="mean")["gain"].mean() < 700


@pytest.fixture(scope="module")
def orders():
    return synth.orders(700, seed=3)


@pytest.fixture(scope="module")
@shorten_training()
def orders_model(orders):
    return itp.TableModel(effort="quick").fit(orders[:600])


def test_jointly_filled_cells_satisfy_rules(orders, orders_model):
    lost = ["city", "region", "customer", "phone", "product", "unit_price", "quantity", "total", "returned"]
    rows = orders[600:].drop(columns=[*lost, "return_reason"])
    for table in (orders_model.fill(rows), *orders_model.sample(rows, n=20)):
        np.testing.assert_allclose(table["total"], table["unit_price"] * table["quantity"], atol=0.006)
        assert table["return_reason"].isna().equals(table["returned"] == "no")
        for pair in (["city", "region"], ["product", "unit_price"]):
            assert set(map(tuple, table[pair].to_numpy())) <= set(map(tuple, orders[pair].to_numpy()))


@pytest.mark.parametrize("column", ["total", "quantity", "region"])
def test_rule_gives_exact_value(orders, orders_model, column):
    assert orders_model.fill(orders[600:], [column], estimate="mean")[column].equals(orders[600:][column])


def test_date_offset_extrapolates_beyond_training_range(orders, orders_model):
    later = orders[600:].assign(order_date=orders["order_date"][600:] + pd.Timedelta(days=900))
    delay = orders_model.fill(later, ["ship_date"])["ship_date"] - later["order_date"]
    assert delay.dt.days.between(-3, 14).all()


def test_recover_leaves_unpredictable_columns_blank(houses, houses_model):
    model, held_out = houses_model, houses[1000:]
    result = model.recover(held_out.drop(columns=["frontage", "damp"]))
    assert result.frame["frontage"].notna().all()
    assert result.frame["damp"].isna().all()
    assert result.frame["radon"].equals(held_out["radon"])
    # The two columns are each other's only predictor.
    assert model.recover(held_out.drop(columns=["area", "frontage"])).frame["frontage"].isna().all()


def test_slipped_digit_in_the_reference_leaves_a_column_recoverable():
    rng = np.random.default_rng(0)
    length = rng.uniform(170, 230, 120).round()
    table = pd.DataFrame({"length": length, "mass": (50 * length - 5800 + rng.normal(0, 200, 120)).round()})
    reference, rows = table[:80].rename(columns=str.upper), table[80:]
    reference.loc[7, "MASS"] *= 10
    result = itp.recover(rows.assign(mass=np.nan), reference, effort="quick")
    assert (result.frame["mass"] - rows["mass"]).abs().mean() < 250
    assert result.outcomes[0].expected_error < 350


def test_one_outlier_does_not_hide_the_skill_of_a_column():
    baseline_errors = np.append(np.random.default_rng(0).normal(size=100), 60)
    errors = np.append(baseline_errors[:-1] / 3, 60)
    metrics = np.array([errors**2, baseline_errors**2, abs(baseline_errors) - abs(errors), np.ones(101)])
    binning = fit_binning(Column("mass", "number"), baseline_errors, np.zeros(101, bool))
    assert aggregate_metrics(binning, metrics).predictable


def make_nonlinear_table(row_count, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, (2, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) * b + (b > 1) + rng.normal(0, 0.1, row_count)})


@pytest.mark.parametrize("expert", ["network", "mixtures", "trees", "neighbours"])
def test_each_expert_learns_nonlinear_relation(expert):
    table = make_nonlinear_table(3000, 0)
    incomplete = table.assign(y=table["y"].mask(table.index < 300))
    without = {"network", "mixtures", "trees", "neighbours"} - {expert}
    errors = itp.fill(incomplete, estimate="mean", without=without)["y"][:300] - table["y"][:300]
    assert errors.std() < 0.3 * table["y"].std()


def test_reference_rows_improve_model_fitted_on_few_rows():
    table, held_out = make_nonlinear_table(3000, 1), make_nonlinear_table(300, 2)
    model = api.fit_general_model(table[:80], ModelConfig(effort="quick"))
    errors_without_reference, errors_with_reference = (
        model.fill(held_out, ["y"], reference=rows)["y"] - held_out["y"] for rows in (None, table)
    )
    assert errors_with_reference.std() < 0.7 * errors_without_reference.std()


@pytest.mark.parametrize("row_count", [50, 150, 300])
def test_fill_on_small_noise_table_is_no_worse_than_mean(row_count):
    rng = np.random.default_rng(row_count)
    table = pd.DataFrame(rng.normal(size=(row_count, 10)))
    gap_mask = rng.random(table.shape) < 0.2
    incomplete = table.mask(gap_mask)
    itp_errors, mean_errors = (
        (item - table).to_numpy()[gap_mask] for item in (itp.fill(incomplete), incomplete.fillna(incomplete.mean()))
    )
    assert np.sqrt((itp_errors**2).mean() / (mean_errors**2).mean()) < 1.05


def test_high_cardinality_columns_work_as_feature_and_target():
    rng = np.random.default_rng(0)
    town = rng.integers(0, 2000, 12_000)
    price = rng.normal(size=2000)[town] + rng.normal(0, 0.2, len(town))
    table = pd.DataFrame({"town": [f"town {i}" for i in town], "code": [f"c{i * 7}" for i in town], "price": price})
    model = itp.TableModel(effort="quick").fit(table[:11_500])
    held_out = table[11_500:]
    assert (model.fill(held_out, ["price"])["price"] - held_out["price"]).std() < 0.5
    assert (model.fill(held_out, ["code"])["code"] == held_out["code"]).mean() > 0.97


@pytest.mark.usefixtures("short_training")
def test_wide_table_is_fitted_in_blocks():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(400, 9)).repeat(10, 1) + rng.normal(0, 0.2, (400, 90)))
    assert table.shape[1] > MAX_BLOCK_NUMBERS
    gap_mask = rng.random(table.shape) < 0.05
    assert (itp.fill(table.mask(gap_mask), effort="quick") - table).to_numpy()[gap_mask].std() < 0.3


@pytest.mark.usefixtures("short_training")
def test_jointly_filled_addends_are_non_negative_and_sum_to_total():
    rng = np.random.default_rng(1)
    parts = pd.DataFrame({"few": rng.integers(0, 50, 400), "many": rng.integers(0, 200, 400)})
    model = itp.TableModel(effort="quick").fit(parts.assign(total=parts.sum(axis=1)))
    totals = pd.DataFrame({"total": np.tile(np.arange(40), 5)})
    for filled in (model.fill(totals), *model.sample(totals, n=3)):
        assert (filled["few"] + filled["many"]).tolist() == totals["total"].tolist()
        assert filled.min(axis=None) == 0


@pytest.fixture(scope="module")
def shipments():
    """Held-out rows, and a model fitted on the others."""
    rng, row_count = np.random.default_rng(0), 900
    city, size = rng.choice(["Lyon", "Bern", "Graz"], row_count), rng.integers(10, 90, row_count)
    rows = pd.DataFrame({"city": city, "size": size, "weight": (size + rng.normal(0, 3, row_count)).round()})
    rows["country"] = rows["city"].map({"Lyon": "FR", "Bern": "CH", "Graz": "AT"})
    return rows[600:], api.fit_general_model(rows[:600], ModelConfig(effort="quick"))


@pytest.mark.parametrize("estimate", ["likely", "mean"])
def test_edits_match_the_frame_and_are_calibrated(shipments, estimate):
    rows, model = shipments
    completion = model.complete(rows, ["city", "weight", "country"], estimate=estimate)
    edits = completion.edits.to_frame()
    assert list(edits) == ["position", "column", "value", "probability", "low", "high"]
    assert len(edits) == len(completion.edits) == completion.changed.sum() == 3 * len(rows)
    for name, cells in edits.groupby("column"):
        assert cells["value"].tolist() == completion.frame[name].tolist()
        values = cells["value"].astype(float).round() if name == "weight" else cells["value"]
        # The country follows from the filled city, but it is no more certain than the city.
        assert cells["probability"].mean() == pytest.approx((values.to_numpy() == rows[name]).mean(), abs=0.1)
    weights = edits[edits["column"] == "weight"].set_axis(rows.index)
    assert rows["weight"].between(weights["low"], weights["high"]).mean() > 0.85
    predicted = model.predict(rows, ["city", "weight", "country"]).query("column == 'weight'")
    assert weights[["low", "high"]].to_numpy().tolist() == predicted[["low", "high"]].to_numpy().tolist()


def test_cell_deduced_by_a_rule_is_nearly_certain(shipments):
    rows, model = shipments
    assert (model.complete(rows, ["country"]).edits.to_frame()["probability"] > 0.95).all()
    assert model.complete(rows).edits.to_frame().empty


def test_lazy_frame_ignores_later_changes_to_the_input(shipments):
    rows, model = shipments[0].copy(), shipments[1]
    completion = model.complete(rows, ["weight"])
    rows.loc[:, "size"] = 0
    assert completion.frame["size"].equals(shipments[0]["size"])
