import pandas as pd

import itp


def test_public_objects_render_escaped_tables(tmp_path):
    rows = pd.DataFrame({"city": ["<Lyon>", "Bern"] * 50, "country": ["FR", "CH"] * 50})
    model = itp.TableModel(effort="quick", without=["network", "trees"], kinds=dict.fromkeys(rows, "category"))
    assert "<table" not in model._repr_html_()
    model.fit(rows)
    rows.loc[0, "city"], rows.loc[2, "country"] = "?", "CH"
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for item in (model, itp.read_table(tmp_path / "rows.csv"), model.complete(rows), model.verify(rows)):
        html = item._repr_html_()
        assert "<table" in html
        assert "country" in html or "city" in html
        assert "<Lyon>" not in html
    assert repr(model.complete(rows, only=["city"]).outcomes[0]).startswith(
        "Outcome(column='city', kind='category', filled=1"
    )
