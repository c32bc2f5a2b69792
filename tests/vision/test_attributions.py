import numpy as np
import pytest
import torch

import itp
from itp.vision import IGTD, ImageClassifier, attributions
from itp.vision.training import predict_head_proba


@pytest.fixture(scope="module")
def attribution_result(fitted, clinic):
    return fitted.attributions(clinic[0][160:190], target="ill")


def test_informative_columns_have_largest_attributions(attribution_result, clinic):
    rows = clinic[0][160:190]
    assert attribution_result.columns.index.equals(rows.index)
    assert list(attribution_result.columns) == list(rows)
    assert set(attribution_result.importances.nlargest(2).index) == {"fever", "ward"}
    assert attribution_result.importances["patient_id"] == 0
    assert np.corrcoef(attribution_result.columns["fever"], rows["fever"])[0, 1] > 0.5


def test_attributions_sum_to_log_odds_difference(fitted, clinic, monkeypatch):
    monkeypatch.setattr(attributions, "INTEGRATION_STEPS", 200)
    [network], attribution_result = fitted.networks_, fitted.attributions(clinic[0][160:163], "ill")
    image = network.drawing.render_images(network.mean_features[None])
    baseline_probabilities = predict_head_proba(
        network.head, network.extractor.extract_features(image, torch.device("cpu"))
    )
    odds = np.log(np.vstack([baseline_probabilities, fitted.predict_proba(clinic[0][160:163])])) @ [1, -1]
    np.testing.assert_allclose(attribution_result.columns.sum(axis=1), odds[1:] - odds[0], atol=0.25)
    np.testing.assert_allclose(
        attribution_result.columns.sum(axis=1), attribution_result.maps.sum((1, 2, 3)), atol=1e-3
    )


def test_default_target_is_predicted_class(attribution_result, fitted, clinic):
    rows = clinic[0][160:166]
    with torch.no_grad():
        default_result = fitted.attributions(rows)
    assert list(default_result.targets) == list(fitted.predict(rows))
    signs = np.where(default_result.targets == "ill", 1, -1)[:, None]
    np.testing.assert_allclose(default_result.columns, signs * attribution_result.columns[:6], atol=1e-3)


def test_encoders_of_different_sizes_are_resized_to_common_size(clinic, backbone):
    classifier = ImageClassifier(["distance", IGTD(size=(12, 20))], size=16, backbone=backbone)
    attribution_result = classifier.fit(clinic[0][:60], clinic[1][:60]).attributions(clinic[0][:3])
    assert attribution_result.images.shape == (3, 2, 16, 20, 3)
    np.testing.assert_allclose(
        attribution_result.columns.sum(axis=1), attribution_result.maps.sum((2, 3)).mean(1), atol=1e-3
    )
    assert attribution_result.overlay(2, encoder=1).shape == (16, 20, 3)


def test_overlay_is_red_for_positive_and_blue_for_negative():
    overlay_image = attributions.render_overlay(
        np.full((1, 45, 3), 255, np.uint8), np.repeat([[2.0, 0, -2]], 15, axis=1)
    )
    assert overlay_image[:, ::22].tolist() == [
        [list(attributions.POSITIVE_COLOUR), [255] * 3, list(attributions.NEGATIVE_COLOUR)]
    ]


def test_unknown_target_and_too_many_rows_are_rejected(fitted, clinic, monkeypatch):
    with pytest.raises(itp.InputError, match="one of the classes"):
        fitted.attributions(clinic[0][:2], target="cured")
    monkeypatch.setattr(attributions, "MAX_OUTPUT_BYTES", 10**5)
    with pytest.raises(itp.InputError, match="rows at once, not 240"):
        fitted.attributions(clinic[0])
