import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks as checks

import itp
from itp import vision
from itp.images.layouts import DRAWING_FACTORIES
from itp.vision.encoders import ENCODERS, resolve_encoder


def make_patients(count, seed=0):
    rng = np.random.default_rng(seed)
    weight = rng.normal(75, 12, count)
    return pd.DataFrame(
        {
            "weight": weight,
            "waist": weight + rng.normal(10, 3, count),
            "ward": rng.choice(["north", "south", "east"], count),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, count), "D"),
            "site": "Lyon",
            "note": [f"seen by doctor {number} in the morning, with no complaint" for number in range(count)],
        }
    )


@pytest.fixture(scope="module", params=ENCODERS)
def fitted(request):
    return ENCODERS[request.param](size=(32, 48)).fit(make_patients(120))


def test_every_drawing_has_public_encoder():
    assert list(ENCODERS) == list(DRAWING_FACTORIES)
    assert all(getattr(vision, encoder_class.__name__) is encoder_class for encoder_class in ENCODERS.values())


def test_irregular_rows_are_encoded_independently_of_batch(fitted):
    rows = make_patients(12, 1)
    rows.loc[0, "weight"], rows.loc[1, "ward"], rows.loc[2, "waist"], rows.loc[3, "ward"] = np.nan, "new", 1e6, None
    images = fitted.transform(rows)
    assert (images.shape, images.dtype) == ((12, 32, 48, 3), np.uint8)
    assert len({image.tobytes() for image in images}) == 12
    np.testing.assert_array_equal(np.concatenate(list(fitted.batches(rows, 5))), images)
    np.testing.assert_array_equal(fitted.transform(rows[:1]), images[:1])
    np.testing.assert_array_equal(fitted.transform(pl.from_pandas(rows)), images)
    assert fitted.transform(rows[:0]).shape == (0, 32, 48, 3)


def test_clones_are_independent_and_deterministic(fitted):
    rows = make_patients(120)
    before = fitted.transform(rows)
    clone(fitted).fit(rows.assign(weight=rows["weight"] * 100))
    np.testing.assert_array_equal(fitted.transform(rows), before)
    np.testing.assert_array_equal(clone(fitted).fit_transform(rows, np.arange(120) % 2), before)


def test_reloaded_encoder_reproduces_images(fitted, tmp_path):
    rows = make_patients(10, 1).assign(waist=np.nan)
    fitted.save(tmp_path / "encoder.itp")
    loaded = type(fitted).load(tmp_path / "encoder.itp")
    assert (type(loaded), loaded.get_params()) == (type(fitted), fitted.get_params())
    np.testing.assert_array_equal(loaded.transform(rows), fitted.transform(rows))
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.transform(rows.rename(columns={"ward": "wing"}))


@pytest.mark.parametrize("encoder_class", ENCODERS.values())
def test_encoder_passes_sklearn_checks(encoder_class):
    for check in (
        checks.check_no_attributes_set_in_init,
        checks.check_parameters_default_constructible,
        checks.check_set_params,
        checks.check_estimators_overwrite_params,
        checks.check_dont_overwrite_parameters,
        checks.check_fit2d_1sample,
        checks.check_fit2d_1feature,
        checks.check_n_features_in,
    ):
        check(encoder_class.__name__, encoder_class())
    with pytest.raises(NotFittedError):
        encoder_class().transform(make_patients(3))


def test_encoder_works_in_pipeline():
    rows, flatten = make_patients(200), FunctionTransformer(lambda images: images.reshape(len(images), -1) / 255)
    pipeline = make_pipeline(vision.BarEncoder(size=(1, 64)), flatten, LogisticRegression())
    assert pipeline.fit(rows[:150], rows["weight"][:150] > 75).score(rows[150:], rows["weight"][150:] > 75) > 0.9


def test_bars_are_ordered_by_column_name():
    encoder = vision.BarEncoder(order=["Seen", "ward"]).fit(make_patients(50))
    ordered_columns = [encoder.features_.columns[index] for index in encoder.drawing_.order]
    assert ordered_columns == ["seen", "ward", "ward", "ward", "weight", "waist", "site"]
    with pytest.raises(itp.InputError, match="wieght"):
        vision.BarEncoder(order=["wieght"]).fit(make_patients(50))


def test_encoder_size_overrides_default_size():
    features = vision.BIE().fit(make_patients(50)).features_
    matrix = np.random.default_rng(0).random((9, len(features)))
    assert resolve_encoder("igtd")._fit_layout(features, matrix, 40).height == 40
    drawing = resolve_encoder(vision.BarEncoder(size=16, rows=2))._fit_layout(features, matrix, 40)
    assert (drawing.height, drawing.bar_row_count) == (16, 2)


def test_transform_exceeding_memory_limit_is_rejected():
    encoder, rows = vision.BarEncoder(size=2048).fit(make_patients(50)), make_patients(400)
    with pytest.raises(itp.InputError, match="batches"):
        encoder.transform(rows)
    assert next(encoder.batches(rows, 1)).shape == (1, 2048, 2048, 3)
