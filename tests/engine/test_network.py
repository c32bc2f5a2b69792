from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import itp
import synth
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import BODIES
from itp.engine.binning import fit_binning
from itp.engine.experts.base import FeatureBatch, compute_associations
from itp.engine.experts.mixtures import MixtureConfig, fit_mixture, split_column_blocks
from itp.engine.experts.network import Architecture, NetworkSchedule, train_network
from itp.engine.experts.network_inputs import make_input_encoder
from itp.engine.masking import MaskSampler
from itp.engine.monitor import TrainingMonitor
from itp.engine.runtime import run_parallel
from itp.images import make_bar_drawing


def build_linear_architecture(frame, body="mlp", token_length=8):
    rows = InputFrame.from_data(frame)
    schema = Schema.infer_predictable(rows)
    cells = schema.align_rows(rows).cells
    binnings = [fit_binning(column, cells.values[:, j], cells.empty[:, j]) for j, column in enumerate(schema.modelled)]
    architecture = Architecture.from_binnings(
        binnings, make_input_encoder(schema.modelled, binnings, segment_count=0), body, 32, 1
    )
    return replace(architecture, token_length=token_length, binned=False), FeatureBatch(cells, binnings)


def train_on_cpu(architecture, batch, validation_batch, schedule, skip=None):
    options = {"device": torch.device("cpu"), "monitor": TrainingMonitor(), "name": "", "rng": np.random.default_rng(0)}
    mask_sampler = MaskSampler(max_masked_cells=1)
    return run_parallel(
        [
            lambda: train_network(
                architecture,
                batch,
                validation_batch,
                mask_sampler=mask_sampler,
                schedule=schedule,
                skip=skip,
                **options,
            )
        ]
    )[0]


def test_numeric_embedding_is_linear_without_piecewise_encoding():
    architecture, batch = build_linear_architecture(synth.Recipe("exponential").table(300))
    np.testing.assert_allclose(architecture.input_encoder.encode_batch(batch).features, batch.standardized, atol=1e-5)


@pytest.mark.parametrize("body", [body for body in BODIES if body != "bars"])
def test_every_body_accepts_configured_token_length(body):
    architecture, batch = build_linear_architecture(synth.Recipe().table(50), body, token_length=12)
    network, inputs = architecture.build_network(0), architecture.input_encoder.encode_batch(batch)
    assert network.embedding(*inputs).shape == (50, 3, 12)
    assert network(inputs).mean.shape == (50, 3)


def test_baseline_network_learns_means_levels_and_empties_with_adamw():
    frame = synth.Recipe(mechanism="MAR").table(1000)
    architecture, batch = build_linear_architecture(frame.assign(half=np.where(frame["x2"] > 0.5, "upper", "lower")))
    expert = train_on_cpu(
        architecture, batch[100:], batch[:100], NetworkSchedule(300, 128, 0.02, 0.01, muon=False, patience=10)
    )
    number, level = (
        expert.predict_batch(FeatureBatch(batch.cells.apply_mask(np.arange(4) == j), batch.binnings))[j] for j in (2, 3)
    )
    assert number.probs is None
    assert np.nanmean((number.mean - batch.standardized[:, 2]) ** 2) < 0.02
    assert ((number.p_empty > 0.5) == batch.cells.empty[:, 2]).mean() > 0.97
    assert (level.probs.argmax(1) == batch.bin_indices[:, 3]).mean() > 0.95


def test_muon_can_be_disabled():
    architecture, batch = build_linear_architecture(synth.Recipe().table(100))
    weights = [
        train_on_cpu(architecture, batch, batch, NetworkSchedule(5, 32, 0.01, 0, muon=muon)).weights
        for muon in (True, False)
    ]
    assert any(not np.allclose(weights[0][key], weights[1][key]) for key in weights[0] if key.startswith("body"))


def test_bars_body_input_matches_bar_image_with_masked_and_empty_slots():
    frame = synth.Recipe(mechanism="MAR").table(60).assign(side=["left", "right"] * 30)
    architecture, batch = build_linear_architecture(frame, "bars", token_length=6)
    inputs = architecture.input_encoder.encode_batch(
        FeatureBatch(batch.cells.apply_mask(np.arange(4) == 3), batch.binnings)
    )
    pixels = 255 * (1 - architecture.build_network(0).embedding(*inputs).numpy())
    bars, empty = make_bar_drawing(5, (1, 30)).render_images(inputs.features.numpy())[:, 0], batch.cells.empty[:, 2]
    assert empty.any()
    np.testing.assert_allclose(pixels[:, :12], bars[:, :12], atol=0.51)
    np.testing.assert_allclose(pixels[~empty, 12:18], bars[~empty, 12:18], atol=0.51)
    assert not pixels[empty, 12:18].any()
    np.testing.assert_allclose(pixels[:, 18:], np.broadcast_to([[63.75], [191.25]] * 6, (60, 12, 3)))


def test_reloaded_bars_body_predicts_levels_numbers_and_empties(tmp_path):
    frame = synth.Recipe(mechanism="MAR").table(1000)
    frame["half"] = np.where(frame["x2"] > 0.5, "upper", "lower")
    model = itp.TableModel(body="bars", effort="quick", without=["mixtures", "rules"]).fit(frame[:800])
    model.save(tmp_path / "m.itp")
    held_out, model = frame[800:], itp.load(tmp_path / "m.itp")
    assert (model.fill(held_out, ["half"])["half"] == held_out["half"]).mean() > 0.95
    restored = model.fill(held_out, ["x3"], estimate="mean")["x3"]
    assert (restored.isna() == held_out["x3"].isna()).mean() > 0.95
    assert (restored - held_out["x3"]).std() < 0.25 * held_out["x3"].std()


def test_bars_body_supports_wide_tables_dates_constants_and_high_cardinality():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((1200, 300))).add_prefix("x")
    extra = {"shop": [f"s{row % 400}" for row in range(1200)], "day": pd.date_range("2020-01-01", periods=1200)}
    architecture, batch = build_linear_architecture(
        pd.concat([frame, pd.DataFrame(extra).assign(one=1.0)], axis=1), "bars", None
    )
    features = architecture.input_encoder.encode_batch(batch).features.numpy()
    assert (features.min(), features.max()) == (0, 1)
    assert architecture.input_encoder.widths[300] == 65
    assert len(np.unique(features[:, 300:365], axis=0)) == 400
    expert = train_on_cpu(architecture, batch[50:], batch[:50], NetworkSchedule(2, 16, 0.02, 0.1))
    assert np.isfinite(
        expert.predict_batch(FeatureBatch(batch.cells[:5].apply_mask(np.arange(303) == 300), batch.binnings))[300].probs
    ).all()


def make_mixed_batch(seed):
    """Return an architecture and rows with a skewed number, a many-level category, gaps, empties and an outlier."""
    rng = np.random.default_rng(seed)
    frame = synth.factors(1200, 6, seed=seed).assign(shop=[f"s{row % 300}" for row in range(1200)])
    frame["skewed"] = np.exp(rng.normal(size=1200)).round(3)
    architecture, batch = build_linear_architecture(frame.mask(rng.random(frame.shape) < 0.1), "resnet", None)
    cells = batch.cells.apply_mask(rng.random(frame.shape) < 0.15)
    cells.values[0, 0], cells.empty[0, 0] = 1e5, False
    return replace(architecture, binned=True), FeatureBatch(cells, batch.binnings)


def fit_test_mixture(batch, density):
    (block,) = split_column_blocks(batch.is_numeric, compute_associations(batch))
    return fit_mixture(batch, block, MixtureConfig(density, True, 3), TrainingMonitor(), np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("expert_name", ["gaussian", "mixture", "network", "network with skip path"])
def test_leave_one_out_equals_masking_each_column(expert_name, seed):
    architecture, batch = make_mixed_batch(seed)
    expert = fit_test_mixture(batch[1:], 0.5 * (expert_name == "mixture"))
    if "network" in expert_name:
        skip = expert if "skip" in expert_name else None
        expert = train_on_cpu(architecture, batch[1:], batch[1:20], NetworkSchedule(5, 64, 0.03, 0), skip)
    cells, columns = batch.cells[:60], np.arange(len(batch.binnings))
    all_targets = FeatureBatch(cells, batch.binnings, np.ones_like(cells.empty))
    for j, outputs in enumerate(expert.iterate_leave_one_out(all_targets, list(columns[:, None]))):
        expected = expert.predict_batch(FeatureBatch(cells.apply_mask(columns == j), batch.binnings))[j]
        rows = slice(0 if j == 0 else 1, None)  # as an input, the outlier is imprecise in float32
        for name, part in vars(expected).items():
            if part is not None:
                np.testing.assert_allclose(getattr(outputs[j], name)[rows], part[rows], atol=2e-3, err_msg=name)


def test_network_without_mixtures_follows_a_linear_relation():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd"))
    frame["y"] = frame @ [1.3, -0.7, 0.4, 2.1] + 0.01 * rng.normal(size=300)
    incomplete = frame.assign(y=frame["y"].mask(frame.index < 50))
    filled = itp.fill(incomplete, blanks="fill", effort="quick", without=["mixtures", "neighbours", "rules"])
    assert (filled["y"] - frame["y"])[:50].std() < 0.05
