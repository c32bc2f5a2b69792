"""Time and memory stay bounded, and predictions accurate, on wide and high-cardinality tables."""

import tracemalloc

import numpy as np
import pytest

import itp
import synth
from experiments.__main__ import main
from itp.engine.binning import CategoryBinning
from itp.engine.distribution import MAX_PROBABILITY_ENTRIES
from itp.engine.masking import MAX_PASSES_PER_ROW
from itp.tasks.predict import MAX_ROWS_PER_CHUNK, map_row_chunks


@pytest.mark.usefixtures("short_training")
def test_wide_table_is_verified_in_bounded_passes_that_separate_rule_columns():
    table = synth.factors(400, 45)
    table["sum"] = (table["measure_1"] + table["measure_21"]).round(2)
    model = itp.TableModel(effort="quick").fit(table)
    pass_by_column = dict(zip(table.columns, model.state.verifier.column_groups, strict=True))
    assert len(set(pass_by_column.values())) == MAX_PASSES_PER_ROW
    assert len({pass_by_column[name] for name in ("measure_1", "measure_21", "sum")}) == 3

    rows = table[:40].copy()
    rows.loc[3, "measure_33"] *= 10
    rows.loc[9, "sum"] += 100
    top_findings = model.verify(rows).findings[:2]
    assert set(zip(top_findings["row"], top_findings["column"], strict=True)) == {(3, "measure_33"), (9, "sum")}


@pytest.mark.usefixtures("short_training")
def test_high_cardinality_fill_uses_bounded_memory():
    complete = synth.factors(60_000, 4, levels=20_000)
    table = complete.mask(np.random.default_rng(0).random(complete.shape) < 0.05)
    tracemalloc.start()
    try:
        filled = itp.fill(table, effort="quick")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert filled.notna().all(axis=None)
    assert filled["code"].isin(complete["code"]).all()
    assert peak < 8 * MAX_PROBABILITY_ENTRIES * 12  # 12 float64 arrays of the maximum size


@pytest.mark.parametrize("seed", range(10))
def test_chunks_preserve_row_order_and_respect_size_limits(seed):
    rng = np.random.default_rng(seed)
    count, levels = int(rng.integers(1, 20_000)), int(rng.integers(300, 60_000))
    binnings = [CategoryBinning(np.ones(256), 0, 0, np.ones(levels)), CategoryBinning(np.ones(3), 0, 0, np.ones(3))]
    target_mask = np.sort(rng.random((count, 2)) < rng.random(), 0)  # sorting groups the expensive rows
    chunks = map_row_chunks(lambda rows: rows, np.arange(count), binnings, target_mask)
    assert np.concatenate(chunks).tolist() == list(range(count))
    assert max(map(len, chunks)) <= MAX_ROWS_PER_CHUNK + 1
    assert max(target_mask[rows, 0].sum() for rows in chunks) * levels <= MAX_PROBABILITY_ENTRIES + levels


def test_scale_benchmark_fills_and_scores(capsys):
    assert main(["scale", "--rows", "500", "--columns", "10", "--effort", "quick"]) == 0
    summary = capsys.readouterr().out.splitlines()[-1]
    assert "0 cells left blank" in summary
    assert 0.2 < float(summary.split(", ")[1].split()[0]) < 0.9
