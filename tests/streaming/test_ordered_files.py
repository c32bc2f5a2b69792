import numpy as np
import pandas as pd
import pytest

import itp
from itp.files import limits


@pytest.fixture
def panel():
    """Four interleaved random walks with gaps, and a spike in row 300."""
    rng = np.random.default_rng(0)
    level = (100 + rng.normal(0, 1, (120, 4)).cumsum(0)).ravel().round(2)
    frame = pd.DataFrame({"day": np.arange(480) // 4, "sensor": list("abcd") * 120, "level": level})
    frame.loc[300, "level"] += 15
    frame.loc[5::11, "level"] = None
    return frame


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 150)


def test_a_long_ordered_file_gives_the_results_of_a_short_one(panel, tmp_path, set_chunk_bytes, small_samples):
    panel.to_csv(tmp_path / "data.csv", index=False)
    summaries = {}
    for name in ("short", "long"):
        (directory := tmp_path / name).mkdir()
        summaries[name] = itp.fill_file(
            tmp_path / "data.csv", directory / "filled.csv", changes=directory / "changes.csv", effort="quick"
        )
        itp.verify_file(
            tmp_path / "data.csv",
            directory / "findings.csv",
            repair=directory / "repaired.csv",
            confidence=0.2,
            effort="quick",
        )
        set_chunk_bytes(1200)
    for path in (tmp_path / "short").iterdir():
        assert path.read_bytes() == (tmp_path / "long" / path.name).read_bytes(), path.name
    assert summaries["long"].outcomes == summaries["short"].outcomes
    assert pd.read_csv(tmp_path / "long" / "findings.csv").query("kind == 'spike'").row.tolist() == [300]

    (tmp_path / "parts").mkdir()
    for index in range(3):
        panel[160 * index : 160 * (index + 1)].to_parquet(tmp_path / "parts" / f"{index}.parquet", index=False)
    itp.fill_file(tmp_path / "parts", tmp_path / "filled", model=summaries["short"].model)
    expected = pd.read_csv(tmp_path / "short" / "filled.csv").level.tolist()
    assert pd.read_parquet(tmp_path / "filled").level.tolist() == expected


def test_rows_are_independent_beyond_the_size_limit(panel, tmp_path, set_chunk_bytes, small_samples, monkeypatch):
    monkeypatch.setattr(limits, "SERIES_CELLS", 1000)
    panel.to_csv(tmp_path / "data.csv", index=False)
    set_chunk_bytes(1200)
    summary = itp.fill_file(tmp_path / "data.csv", tmp_path / "filled.csv", effort="quick")
    assert summary.model.order is None
    assert pd.read_csv(tmp_path / "filled.csv").level.notna().all()
    with pytest.raises(itp.InputError, match="limited to 1,000 cells"):
        itp.fill_file(tmp_path / "data.csv", tmp_path / "filled.csv", order="day")


@pytest.mark.parametrize(("streamed", "kind"), [(False, "id"), (True, "id"), (True, "number"), (True, "category")])
def test_a_value_on_another_row_of_its_key_is_copied(tmp_path, set_chunk_bytes, monkeypatch, streamed, kind):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 400)
    rng = np.random.default_rng(0)
    order = rng.permutation(np.arange(1600) // 2)
    truth = pd.DataFrame(
        {"order": order, "shop": rng.choice(list("abcdef"), 800)[order], "x": rng.integers(9, size=1600)}
    )
    frame = truth.assign(shop=truth.shop.mask(rng.random(1600) < 0.1))
    frame.to_csv(tmp_path / "data.csv", index=False)
    if streamed:
        set_chunk_bytes(4000)
    summary = itp.fill_file(tmp_path / "data.csv", tmp_path / "out.csv", effort="quick", kinds={"order": kind})
    is_wrong = pd.read_csv(tmp_path / "out.csv").shop != truth.shop
    assert not is_wrong[frame.shop.notna().groupby(order).transform("any")].any()
    assert summary.outcomes[0].score.error == pytest.approx(is_wrong[frame.shop.isna()].mean(), abs=0.1)
