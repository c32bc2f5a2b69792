import numpy as np
import pandas as pd
import pytest

import synth


def make_mixed_frame(seed, row_count=300):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "small": rng.integers(0, 200, row_count).astype("uint8"),
            "nullable": pd.array(
                np.where(rng.random(row_count) < 0.1, None, rng.integers(0, 999, row_count)), dtype="Int64"
            ),
            "single": rng.normal(size=row_count).astype("float32"),
            "flag": rng.random(row_count) < 0.5,
            "level": pd.Categorical(rng.choice(["red", "dark green", "Été"], row_count)),
            "timestamp": pd.date_range("2020-01-01", periods=row_count, freq="37h", tz="UTC"),
            "all_missing": np.nan,
            7: "constant",
        }
    )
    return frame.set_axis([f"r{index}" for index in rng.permutation(row_count)])


def find_changed_cells(clean, dirty):
    return {
        (row, name)
        for name in clean
        for row, before, after in zip(clean.index, clean[name].tolist(), dirty[name].tolist(), strict=True)
        if pd.isna(before) != pd.isna(after) or (not pd.isna(before) and before != after)
    }


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make_table", [make_mixed_frame, lambda seed: synth.orders(200, seed)])
def test_error_list_matches_changed_cells(make_table, seed):
    clean = make_table(seed)
    dirty, errors = synth.plant_errors(clean, 0.01 * (seed + 1), seed)
    pd.testing.assert_frame_equal(clean, make_table(seed))
    pd.testing.assert_frame_equal(dirty, synth.plant_errors(clean, 0.01 * (seed + 1), seed)[0])
    assert find_changed_cells(clean, dirty) == set(zip(errors.row, errors.column, strict=True))
    assert len(errors) == round(0.01 * (seed + 1) * len(clean) * clean.notna().any().sum())
    for row, name, _, true_value in errors.itertuples(index=False):
        assert pd.isna(clean.at[row, name]) if pd.isna(true_value) else clean.at[row, name] == true_value


def test_error_kinds_are_injected_in_applicable_columns():
    _, errors = synth.plant_errors(synth.orders(1000), 0.06)
    columns = errors.groupby("kind").column.agg(set)
    assert set(columns.index) == set(synth.ERROR_KINDS)
    assert columns["pattern"] == {"order_id", "phone"}
    assert columns["not_blank"] == {"return_reason"}
    assert {"total", "region", "unit_price"} <= columns["rule"]
    assert not {"weight_kg", "payment"} & columns["rule"]


def test_inapplicable_or_unknown_error_kind_is_rejected():
    with pytest.raises(ValueError, match="apply to only 0"):
        synth.plant_errors(synth.Recipe().table(100), 0.1, kinds=["typo"])
    with pytest.raises(ValueError, match="unknown_kind"):
        synth.plant_errors(make_mixed_frame(0), kinds=["unknown_kind"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mechanism", ["MCAR", "MAR", "MNAR"])
def test_gap_fraction_matches_rate(mechanism, seed):
    frame = make_mixed_frame(seed, 3000)
    gap_mask = synth.gaps(frame, mechanism, 0.3, seed)
    assert not (gap_mask & frame.isna()).any(axis=None)
    fractions = (gap_mask.sum() / frame.count()).dropna()
    assert np.allclose(fractions[fractions > 0], 0.3, atol=0.035)
    assert (fractions == 0).any() == (mechanism == "MAR")


@pytest.mark.parametrize(
    ("mechanism", "depends_on_self", "depends_on_other"), [("MCAR", 0, 0), ("MAR", 0, 1), ("MNAR", 1, 0)]
)
def test_gap_dependence_matches_mechanism(mechanism, depends_on_self, depends_on_other):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 2)))
    gap_mask = synth.gaps(frame, mechanism, seed=1)
    gap_column = gap_mask.sum().idxmax()
    assert [abs(gap_mask[gap_column].corr(frame[name])) > 0.2 for name in (gap_column, 1 - gap_column)] == [
        depends_on_self,
        depends_on_other,
    ]
