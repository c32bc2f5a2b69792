import numpy as np
import pandas as pd
import pytest

from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.serialization import write_model
from itp.vision.preprocessor import MAX_FEATURES, MAX_LEVELS, Preprocessor


def fit_features(frame, **schema_options):
    rows = InputFrame.from_data(frame)
    return Preprocessor.fit(Schema.infer_predictable(rows, **schema_options), rows, ModelConfig(effort="quick"))


def transform_to_frame(features, frame):
    return pd.DataFrame(features.transform(InputFrame.from_data(frame)), frame.index, features.names)


def make_houses(count, seed=0):
    rng = np.random.default_rng(seed)
    area, garage = rng.uniform(50, 250, count), rng.random(count) < 0.6
    return pd.DataFrame(
        {
            "id": [f"H-{seed}{row:04}" for row in range(count)],
            "area": area,
            "price": 3 * area + rng.normal(0, 5, count),
            "sort": np.array(["flat", "house", "villa"])[np.digitize(area, [130, 200])],
            "size": rng.choice(["S", "M", "L"], count),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, count), "D"),
            "garage": np.where(garage, "yes", "no"),
            "doors": np.where(garage, rng.uniform(1, 4, count), np.nan),
            "floors": 2.0,
        }
    )


@pytest.fixture(scope="module")
def features():
    return fit_features(make_houses(300), kinds={"size": ["S", "M", "L"]})


def test_every_column_kind_is_scaled_to_unit_interval(features):
    rows = make_houses(300)
    actual = transform_to_frame(features, rows)
    assert list(dict.fromkeys(features.columns)) == list(rows.columns[1:])
    assert (actual.dtypes == np.float32).all()
    for name in ("area", "sold"):
        np.testing.assert_allclose(actual[name], (rows[name] - rows[name].min()) / np.ptp(rows[name]), atol=1e-6)
    np.testing.assert_array_equal(actual["size"], rows["size"].map({"S": 0, "M": 0.5, "L": 1}))
    np.testing.assert_array_equal(actual["sort=villa"], rows["sort"] == "villa")
    np.testing.assert_array_equal(actual["garage=no"], rows["garage"] == "no")
    np.testing.assert_array_equal(features.by_column(np.ones(len(features))), [1, 1, 3, 1, 1, 1, 2, 1])


def test_structural_blank_gets_indicator_and_gap_is_imputed(features):
    rows = make_houses(40, 1).assign(doors=np.nan)
    actual, has_no_garage = transform_to_frame(features, rows), rows["garage"] == "no"
    np.testing.assert_array_equal(actual["doors=(empty)"], has_no_garage)
    assert (actual["doors"][has_no_garage] == 0).all()
    assert actual["doors"][~has_no_garage].between(0.2, 0.8).all()


def test_unseen_levels_and_out_of_range_values_stay_in_range(features):
    actual = transform_to_frame(
        features, make_houses(2, 1).assign(area=[-1e9, 1e9], sort="yurt", floors=[9, -9], price=[np.inf, "ask"])
    )
    assert actual["area"].tolist() == [0, 1]
    assert not actual["floors"].any()
    assert actual["price"].between(0, 1).all()


def test_unseen_level_is_treated_as_masked(features):
    unseen, unknown = (
        transform_to_frame(features, make_houses(9, 1).assign(sort=level, garage=level)) for level in ("yurt", "?")
    )
    pd.testing.assert_frame_equal(unseen, unknown)


@pytest.mark.parametrize("gaps_at_fit", [False, True])
def test_gaps_are_imputed_from_other_columns(gaps_at_fit):
    training, new = make_houses(300)[["area", "price", "sort"]], make_houses(60, 1)[["area", "price", "sort"]]
    features = fit_features(training.mask(np.random.default_rng(0).random(training.shape) < 0.1 * gaps_at_fit))
    truth = transform_to_frame(features, new)
    assert (transform_to_frame(features, new.assign(price=np.nan)) - truth)["price"].abs().mean() < 0.02
    sorts = transform_to_frame(features, new.assign(sort="?")).filter(like="sort")
    assert (sorts.idxmax(axis=1) == "sort=" + new["sort"]).mean() > 0.85


def test_transform_is_independent_of_batch(features):
    rows = make_houses(20, 2)
    rows = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.3)
    alone = pd.concat(transform_to_frame(features, rows[index : index + 1]) for index in range(len(rows)))
    pd.testing.assert_frame_equal(transform_to_frame(features, rows), alone, check_exact=True)


def test_scaling_is_robust_to_outlier():
    rows = make_houses(200)[["area", "price"]]
    rows.loc[0, "area"] = 1e9
    assert transform_to_frame(fit_features(rows), rows)["area"].std() > 0.25


def test_rare_and_unseen_levels_share_one_feature():
    rows = pd.DataFrame({"shop": [f"shop {number % 60}" for number in range(300)], "sales": np.arange(300) % 7})
    features = fit_features(rows, kinds={"shop": "category"})
    actual = transform_to_frame(features, pd.concat([rows, pd.DataFrame({"shop": ["new", None], "sales": 1})])).filter(
        like="shop"
    )
    assert actual.shape[1] == MAX_LEVELS
    np.testing.assert_allclose(actual.sum(axis=1), 1, atol=0.02)
    assert actual["shop=(other)"].iloc[-2] == 1


def test_wide_categorical_table_respects_feature_limit():
    rows = pd.DataFrame(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwx"), (100, 190)))
    features = fit_features(rows, kinds=dict.fromkeys(rows, "category"))
    assert MAX_FEATURES - 190 < len(features) <= MAX_FEATURES


def test_saved_size_is_independent_of_row_count(tmp_path):
    for count in (3000, 12_000):
        rows = make_houses(count)[["area", "price"]]
        rows.loc[::10, "price"] = np.nan
        write_model(fit_features(rows), tmp_path / str(count))
    assert (tmp_path / "12000").stat().st_size < (tmp_path / "3000").stat().st_size + 9000 * 4
