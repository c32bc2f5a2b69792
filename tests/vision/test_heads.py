import numpy as np
import pytest
import torch
from scipy.special import softmax

from itp.vision import heads
from itp.vision.heads import MLPHead, MLPModule, fit_calibration


def test_blockwise_head_learns_pairwise_interaction(monkeypatch):
    monkeypatch.setattr(heads, "MAX_BLOCK_ROWS", 250)
    monkeypatch.setattr(heads, "FREQUENCY_COUNT", 128)
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (800, 1, 5, 1)).astype(np.float32)
    codes = (features[:, 0, 1, 0] * features[:, 0, 3, 0] > 0).astype(int)
    head = heads.fit_fourier_head(features.__getitem__, np.arange(600), codes, 2, rng)
    assert (head.compute_logits(torch.tensor(features[600:, 0])).argmax(1).numpy() == codes[600:]).mean() > 0.85
    assert set(head.scales.argsort()[-2:]) == {1, 3}


def test_calibration_recovers_true_scale_and_biases():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 3))
    codes = rng.multinomial(1, softmax(2.5 * scores + [1, 0, -1], axis=1)).argmax(1)
    factor, shifts = fit_calibration(scores, codes, np.zeros(3))
    np.testing.assert_allclose([factor, *shifts], [2.5, 1, 0, -1], atol=0.15)


@pytest.mark.parametrize("hidden_sizes", [(), (5,), (6, 5, 4)], ids=str)
def test_folded_head_matches_trained_network(hidden_sizes):
    rng = np.random.default_rng(0)
    features = torch.tensor(rng.normal(2, 3, (20, 2, 3))).float()
    net = MLPModule(rng.normal(size=(2, 3)), rng.random(2), hidden_sizes, 2, 0.5, 0)
    net(features)  # updates the running normalization statistics
    expected = 2 * net.eval()(features).detach().numpy() + [1, -1]
    np.testing.assert_allclose(
        MLPHead.from_module(net, 2.0, np.array([1, -1])).compute_logits(features), expected, atol=1e-5
    )
