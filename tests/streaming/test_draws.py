import numpy as np
import pandas as pd

import itp


def test_a_long_file_is_drawn_in_chunks(tmp_path, set_chunk_bytes):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=600).round(2)})
    table["high"], table["y"] = (table["x"] > 1) * 1, (table["x"] ** 2 + rng.normal(0, 0.2, 600)).round(2)
    is_gap = rng.random(600) < 0.2
    table.assign(x=table["x"].mask(is_gap), high=table["high"].mask(is_gap)).to_csv(tmp_path / "data.csv", index=False)
    set_chunk_bytes(2000)
    summary = itp.fill_file(tmp_path / "data.csv", [tmp_path / "1.csv", tmp_path / "2.csv"], derived={"high": "x > 1"})
    assert summary.draws.sampler.is_for_other_rows
    draw = pd.read_csv(tmp_path / "2.csv")[is_gap]
    assert (draw["high"] == (draw["x"] > 1)).all()
    assert (draw["x"] ** 2).corr(draw["y"]) > 0.95
