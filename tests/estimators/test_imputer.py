import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import itp
from tests.training import shorten_training

pytestmark = pytest.mark.usefixtures("short_training")


def make_imputer(**options):
    return itp.Imputer(effort="quick", **options)


@pytest.fixture(scope="module")
@shorten_training()
def fitted_imputer(people_with_gaps):
    return make_imputer().fit(people_with_gaps)


def test_mixed_frame_is_fully_imputed(fitted_imputer, people, people_with_gaps):
    before = people_with_gaps.copy()
    filled = fitted_imputer.transform(people_with_gaps)
    assert_frame_equal(people_with_gaps, before)
    assert filled.notna().all().all()
    assert_frame_equal(filled.mask(people_with_gaps.isna()), people_with_gaps)
    gaps = people_with_gaps["weight"].isna() & people_with_gaps["height"].notna()
    assert (filled["weight"] - people["weight"])[gaps].abs().mean() < 3
    assert (filled["note"][people_with_gaps["note"].isna()] == "missing").all()


def test_gap_in_column_complete_at_fit_is_imputed(people):
    filled = make_imputer().fit(people[:250]).transform(people[250:].assign(weight=np.nan))
    assert (filled["weight"] - people["weight"][250:]).abs().mean() < 3


def test_transform_is_independent_of_batch(fitted_imputer, people_with_gaps):
    row_by_row = pd.concat([fitted_imputer.transform(people_with_gaps[row : row + 1]) for row in range(25)])
    batched = fitted_imputer.transform(people_with_gaps)[:25]
    assert (row_by_row.pop("joined") - batched.pop("joined")).abs().max() < pd.Timedelta(minutes=1)
    assert_frame_equal(row_by_row, batched, rtol=1e-5)


def test_pickle_round_trip(fitted_imputer, people_with_gaps):
    assert_frame_equal(
        pickle.loads(pickle.dumps(fitted_imputer)).transform(people_with_gaps),
        fitted_imputer.transform(people_with_gaps),
    )


def test_transform_accepts_zero_rows(fitted_imputer, people_with_gaps):
    assert_frame_equal(fitted_imputer.transform(people_with_gaps[:0]), people_with_gaps[:0])


def test_y_is_ignored(fitted_imputer, people_with_gaps):
    assert_frame_equal(
        make_imputer().fit_transform(people_with_gaps, people_with_gaps["height"] > 170),
        fitted_imputer.transform(people_with_gaps),
    )


@pytest.mark.parametrize(
    ("dtype", "placeholder"),
    [
        ("float64", 0),
        ("Int64", 0),
        ("object", 0),
        ("boolean", False),
        ("string", "missing"),
        ("datetime64[ns, UTC]", pd.Timestamp(0, tz="UTC")),
    ],
)
def test_all_blank_column_gets_placeholder(dtype, placeholder):
    frame = pd.DataFrame({"never": pd.Series([None] * 4, dtype=dtype)})
    assert_frame_equal(
        make_imputer().fit_transform(frame), pd.DataFrame({"never": pd.Series([placeholder] * 4, dtype=dtype)})
    )


def test_missing_id_gets_placeholder(fitted_imputer, people):
    assert (fitted_imputer.transform(people[:3].assign(customer_id=np.nan))["customer_id"] == 0).all()


def test_counter_in_array_is_treated_as_numeric():
    table = np.column_stack([np.arange(60.0), np.arange(60.0) * 2.5])
    table[30, 0] = np.nan
    assert make_imputer().fit_transform(table)[30, 0] == pytest.approx(30, abs=1)


def test_blanks_can_be_kept(people_with_gaps):
    filled = make_imputer(blanks={"weight": "keep", "height": "fill"}).fit_transform(people_with_gaps)
    assert filled["height"].notna().all()
    assert_frame_equal(filled[["weight", "note"]], people_with_gaps[["weight", "note"]])


def test_indicators_cover_columns_with_gaps_at_fit(people, people_with_gaps):
    frame = people[["height", "weight", "visits"]].assign(weight=people_with_gaps["weight"])
    step = make_imputer(add_indicator=True, missing={"visits": 0}).fit(frame)
    filled = step.transform(frame.assign(height=people_with_gaps["height"]))
    names = [*frame.columns, "missingindicator_weight", "missingindicator_visits"]
    assert list(filled.columns) == list(step.get_feature_names_out()) == names
    assert filled["missingindicator_weight"].equals(frame["weight"].isna().astype(float))
    assert filled["missingindicator_visits"].tolist() == (frame["visits"] == 0).tolist()
    assert (filled["visits"] > 0).all()


def test_inverse_transform_restores_missing_values(people_with_gaps):
    frame = people_with_gaps[["height", "weight"]].fillna(-1)
    step = make_imputer(add_indicator=True, missing_values=-1)
    filled = step.fit_transform(frame)
    assert (filled[["height", "weight"]] > 0).all(axis=None)
    assert_frame_equal(step.inverse_transform(filled), frame)
    np.testing.assert_array_equal(step.inverse_transform(filled.to_numpy()), frame)
    with pytest.raises(itp.InputError, match="add_indicator"):
        step.inverse_transform(frame)


def test_sample_posterior_gives_new_draws_for_every_column(people, people_with_gaps):
    names = ["height", "weight", "city"]
    step = make_imputer(sample_posterior=True).fit(people[names])
    first, second = step.transform(people_with_gaps[names]), step.transform(people_with_gaps[names])
    assert first.notna().all(axis=None)
    assert not first.equals(second)
    assert first["height"].corr(first["weight"]) == pytest.approx(people["height"].corr(people["weight"]), abs=0.05)
    assert_frame_equal(make_imputer(sample_posterior=True).fit(people[names]).transform(people_with_gaps[names]), first)


def test_indicators_with_integer_column_names_work_in_pipeline(people_with_gaps):
    frame = people_with_gaps[["height", "weight"]].set_axis([0, 1], axis=1)
    assert make_pipeline(make_imputer(add_indicator=True), StandardScaler()).fit_transform(frame).shape == (300, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_array_dtype_is_preserved(people_with_gaps, dtype):
    table = people_with_gaps[["height", "weight"]].to_numpy(dtype)
    filled = make_imputer(add_indicator=True).fit_transform(table)
    assert filled.dtype == dtype
    assert not np.isnan(filled).any()
    np.testing.assert_array_equal(filled[:, 2:], np.isnan(table))


def test_mixed_lists_keep_numeric_values():
    filled = make_imputer().fit_transform([["a", 1.5], ["b", 9.5]] * 15 + [["b", np.nan]])
    assert filled[0].tolist() == ["a", 1.5]
    assert filled[-1, 1] == pytest.approx(9.5, abs=0.5)


def test_polars_input_returns_polars(people_with_gaps):
    frame = pl.from_pandas(people_with_gaps)
    filled = make_imputer(add_indicator=True).fit_transform(frame)
    assert filled.select(frame.columns).schema == frame.schema
    assert sum(filled.null_count().row(0)) == 0
    assert filled["missingindicator_city"].to_list() == frame["city"].is_null().to_list()


def test_imputer_works_in_grid_search(people, people_with_gaps):
    pipeline = make_pipeline(make_imputer(), StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"imputer__add_indicator": [False, True]}, cv=2, error_score="raise")
    assert search.fit(people_with_gaps[["height", "weight"]], people["height"] > 170).best_score_ > 0.9


@pytest.mark.parametrize("options", [{"blanks": "all"}, {"estimate": "median"}, {"kinds": {"hieght": "number"}}])
def test_invalid_parameter_is_rejected_at_fit(people_with_gaps, options):
    with pytest.raises(itp.InputError):
        make_imputer(**options).fit(people_with_gaps)
