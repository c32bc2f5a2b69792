import numpy as np
import pytest

from itp.features import text_linear
from itp.features.text_classifier import fit_text_classifier, index_level_names
from itp.features.text_hashing import IN_MEMORY_LIMITS, KEY, TOKEN, encode_one_hot, hash_texts
from itp.features.text_regressor import fit_text_regressor
from itp.features.text_screening import screen_text

LEVEL_NAMES = index_level_names(["Transport", "Groceries", "Lodging"])
KEYWORDS = ["petrol", "супермаркет", "旅館"]


def generate_words(count, seed):
    return ["".join(word) for word in np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (count, 7))]


def generate_merchants(count, seed):
    labels = np.random.default_rng(seed).integers(3, size=count)
    return [f"{word} {KEYWORDS[i]}" for word, i in zip(generate_words(count, seed), labels, strict=True)], labels


@pytest.fixture(scope="module")
def classifier():
    texts, labels = generate_merchants(150, seed=0)
    return fit_text_classifier([hash_texts(texts)], labels, LEVEL_NAMES)[-1]


def test_unseen_texts_are_classified_by_their_words(classifier):
    texts, labels = generate_merchants(30, seed=1)
    probabilities = classifier.predict([hash_texts(texts)]).to_dense()
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    assert probabilities[np.arange(30), labels].min() > 0.9


def test_a_partly_typed_word_is_evidence(classifier):
    assert classifier.predict([hash_texts(["petr", "суперм"])]).to_dense().argmax(1).tolist() == [0, 1]


def test_an_empty_or_unknown_text_is_uncertain(classifier):
    assert classifier.predict([hash_texts([None, "zzz"])]).to_dense().max() < 0.7


def test_rare_levels_are_found_by_name():
    names, rng = generate_words(150, seed=2), np.random.default_rng(2)
    labels = np.concatenate([np.arange(150), rng.integers(50, size=150)])
    named = np.arange(300) >= 100
    named[:50] = True  # the names of levels 50 to 99 occur in no training text
    texts = [f"{w} {names[i]}" if n else w for w, i, n in zip(generate_words(300, 3), labels, named, strict=True)]
    model = fit_text_classifier([hash_texts(texts)], labels, index_level_names(names))[-1]
    actual = model.predict([hash_texts([f"new {name.upper()}" for name in names[50:100]])]).to_dense().argmax(1)
    assert actual.tolist() == list(range(50, 100))


def test_repeated_keys_match_a_lookup():
    rng = np.random.default_rng(4)
    keys, key_labels = [f"ID-{index:04}" for index in range(150)], rng.integers(20, size=150)
    rows = np.concatenate([np.arange(150), rng.integers(150, size=150)])
    source = hash_texts([keys[row] for row in rows])
    model = fit_text_classifier(
        [source], key_labels[rows], index_level_names(generate_words(20, 4)), limits=IN_MEMORY_LIMITS
    )[-1]
    assert model.predict([hash_texts(keys)]).to_dense().argmax(1).tolist() == key_labels.tolist()


def test_features_of_a_single_row_are_not_stored():
    texts, labels = generate_merchants(60, seed=5)
    texts[0] = "confidential"
    source = hash_texts(texts)
    model = fit_text_classifier([source], labels, LEVEL_NAMES)[-1]
    stored = [model.counts[0].keys, model.counts[0].tokens, *model.linear.encoders[0]]
    private = [source[:1].get_features(KEY).hashes, source[:1].get_features(TOKEN).hashes]
    assert not np.isin(np.concatenate(private), np.concatenate([table.hashes for table in stored])).any()


def test_models_have_no_skill_on_the_noise_that_they_hold_out():
    rng, masks = np.random.default_rng(6), np.array([np.arange(300) < 100, abs(np.arange(300) - 110) < 50])
    source, labels, targets = hash_texts(generate_words(300, 6)), rng.integers(3, size=300), rng.normal(size=300)
    classifiers = fit_text_classifier([source], labels, LEVEL_NAMES, None, masks, IN_MEMORY_LIMITS)
    regressors = fit_text_regressor([source], targets, None, masks, IN_MEMORY_LIMITS)
    for mask, classifier, regressor in zip(masks, classifiers, regressors, strict=False):
        assert np.log(classifier.predict([source]).to_dense()[mask, labels[mask]]).mean() < -1.05
        assert (regressor.predict([source]).mean - targets)[mask].std() > 0.95 * targets[mask].std()


def test_solvers_agree(monkeypatch):
    texts, labels = generate_merchants(120, seed=7)
    sources, train_masks = [hash_texts(texts)], np.arange(120)[None] >= 30
    arguments = sources, np.ones(1), encode_one_hot(labels, 3), train_masks, 0.3, IN_MEMORY_LIMITS
    expected = text_linear.fit_linear_models(*arguments)[0].predict(sources)
    monkeypatch.setattr(text_linear, "MAX_DUAL_ROWS", 10)
    np.testing.assert_allclose(text_linear.fit_linear_models(*arguments)[0].predict(sources), expected, atol=0.03)


def test_a_number_in_the_text_is_copied():
    rng = np.random.default_rng(8)
    years = rng.integers(1950, 2020, size=120).astype(float)
    texts = [f"bin {rng.integers(3000)} {w} {y:.0f} 750ml" for w, y in zip(generate_words(120, 8), years, strict=True)]
    model = fit_text_regressor([hash_texts(texts)], years)[-1]
    prediction = model.predict([hash_texts(["bin 389 reserve 1987 750ml", "no vintage"])])
    assert prediction.copied_value[0] == 1987
    assert prediction.copy_probability[0] > 0.9
    assert prediction.copy_probability[1] == 0
    assert prediction.mean[0] == pytest.approx(1987, abs=1)
    assert prediction.std[1] > 5


def test_regression_mean_and_std_match_the_generating_process():
    texts, labels = generate_merchants(400, seed=9)
    source, targets = hash_texts(texts), 100 * labels + np.random.default_rng(10).normal(0, 10, 400)
    prediction = fit_text_regressor([source[:300]], targets[:300])[-1].predict([source[300:]])
    assert np.abs(prediction.mean - 100 * labels[300:]).mean() < 5
    assert 8 < np.median(prediction.std) < 13


@pytest.mark.parametrize("texts", [[None] * 4, ["same"] * 4, ["a", "b 1", "c", ""]])
def test_degenerate_tables_give_finite_predictions(texts):
    sources = [hash_texts(texts)]
    assert (
        fit_text_classifier(sources, np.zeros(4, int), index_level_names(["only"]))[-1]
        .predict(sources)
        .to_dense()
        .tolist()
        == [[1]] * 4
    )
    assert fit_text_regressor(sources, np.ones(4))[-1].predict(sources).mean == pytest.approx(1)


def test_screen_keeps_only_dependent_targets():
    texts, labels = generate_merchants(300, seed=11)
    rng = np.random.default_rng(12)
    dependent = [labels, np.where(rng.random(300) < 0.3, np.nan, labels + rng.normal(size=300))]
    targets = np.column_stack([*dependent, rng.integers(3, size=300), rng.normal(size=300), np.ones(300)])
    gains = screen_text(hash_texts(texts), targets, [LEVEL_NAMES, None, LEVEL_NAMES, None, None])
    assert gains[:2].min() > 0.1
    assert gains[2:].tolist() == [0, 0, 0]


def test_masking_the_informative_source_widens_the_prediction():
    texts, labels = generate_merchants(300, seed=13)
    sources = [hash_texts(texts), hash_texts(generate_words(300, 14))]
    queries = [hash_texts(["petrol", None, None]), hash_texts(["abc", "abc", None])]
    probabilities = fit_text_classifier(sources, labels, LEVEL_NAMES)[-1].predict(queries).to_dense()
    assert probabilities[0, 0] > 0.9
    assert probabilities[1].max() < 0.6
    np.testing.assert_allclose(probabilities[2], np.bincount(labels) / 300, atol=0.01)
    std = fit_text_regressor(sources, labels.astype(float))[-1].predict(queries).std / labels.std()
    assert std[0] < 0.4
    assert std[1] > 0.6
    assert std[2] == pytest.approx(1)
