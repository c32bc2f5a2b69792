import pytest

import synth


@pytest.fixture
def table_directory(tmp_path):
    tables = tmp_path / "tables"
    tables.mkdir()
    columns = ["order_id", "order_date", "city", "region", "quantity", "weight_kg", "return_reason"]
    synth.orders(150)[columns].to_csv(tables / "orders.csv", index=False)
    synth.Recipe().table(150).to_csv(tables / "linear.csv", index=False)
    return tables
