import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.base import clone

import itp
from itp.images import make_bar_drawing
from itp.vision import Tab2VisualClassifier
from itp.vision.backbones import FeatureExtractor, create_untrained, load_pretrained
from itp.vision.cache import ENTRY_OVERHEAD_BYTES, FeatureCache

CPU = torch.device("cpu")


def make_weights_directory(path, weights):
    path.mkdir()
    config = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "classifier": "fc", "first_conv": "conv1"}
    (path / "config.json").write_text(
        json.dumps({"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": config})
    )
    if weights:
        safetensors.numpy.save_file(weights, path / "model.safetensors")
    return path


def test_local_weights_match_hub_and_saved_model_is_self_contained(fitted, clinic, backbone, tmp_path):
    rows, outcome = clinic
    directory = make_weights_directory(tmp_path / "weights", load_pretrained(backbone).full.weights)
    clone(fitted).set_params(backbone=directory).fit(rows[:160], outcome[:160]).save(tmp_path / "model.itp")
    shutil.rmtree(directory)
    loaded = Tab2VisualClassifier.load(tmp_path / "model.itp")
    np.testing.assert_allclose(loaded.predict_proba(rows), fitted.predict_proba(rows), atol=1e-6)
    for private in (b"P-0007", tmp_path.name.encode()):
        assert private not in (tmp_path / "model.itp").read_bytes()
    assert (loaded.backbone, fitted._to_saved().settings["backbone"]) == ("resnet18 from a directory", backbone)


@pytest.mark.parametrize("weights", [None, {"conv1.weight": np.zeros((64, 3, 7, 7), np.float32)}], ids=["none", "some"])
def test_missing_weights_are_rejected(clinic, tmp_path, weights):
    with pytest.raises(itp.InputError, match="could not be loaded"):
        Tab2VisualClassifier(backbone=make_weights_directory(tmp_path / "weights", weights)).fit(*clinic)


def test_unknown_timm_tag_is_rejected(clinic):
    with pytest.raises(itp.InputError, match="could not be loaded"):
        Tab2VisualClassifier(backbone="resnet18.no_such_tag").fit(*clinic)


def test_saved_backbone_accepts_only_architecture_names(backbone, tmp_path):
    with pytest.raises(itp.InputError, match="has no backbone"):
        replace(load_pretrained(backbone).truncated, architecture=f"local-dir:{tmp_path}").build_module()


def test_pretrained_backbone_is_cached(backbone):
    assert load_pretrained(backbone) is load_pretrained(backbone)


@pytest.mark.parametrize("name", ["resnet18", "tf_efficientnetv2_b0"])
def test_single_line_features_match_centre_of_tall_image(name):
    early_stages = create_untrained(name, 0).truncated
    images = make_bar_drawing(3, (192, 48)).render_images(np.random.default_rng(0).random((2, 3)))
    with torch.no_grad():
        tall = FeatureExtractor(early_stages, (3, 3), False).build_frozen_module(CPU)(torch.from_numpy(images)).numpy()
    line = FeatureExtractor(early_stages, (1, 3), True).extract_features(images, CPU)
    np.testing.assert_allclose(line, tall[:, 3:6], atol=1e-4 * np.abs(tall).max())


def test_cache_key_includes_extractor_and_image_shape(backbone):
    early_stages = load_pretrained(backbone).truncated
    images = np.random.default_rng(0).integers(256, size=(2, 8, 16, 3), dtype=np.uint8)
    for extractor in (
        FeatureExtractor(early_stages, (1, 2), False),
        FeatureExtractor(early_stages, (2, 1), False),
        FeatureExtractor(early_stages, (1, 2), True),
    ):
        for batch in (images, images.reshape(2, 16, 8, 3), images[[1, 1, 0]]):
            np.testing.assert_array_equal(
                extractor.extract_features_cached(batch, CPU), extractor.extract_features(batch, CPU)
            )


def test_cache_evicts_least_recently_used():
    cache, entry = FeatureCache(2 * (80 + ENTRY_OVERHEAD_BYTES)), np.zeros(10)
    cache.put_many({b"a": entry, b"b": entry})
    cache.get_many([b"a"])
    cache.put_many({b"c": entry})
    assert set(cache.get_many([b"a", b"b", b"c"])) == {b"a", b"c"}
