import os
from itertools import count

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

import itp
from experiments.postgresql import PASSWORD, find_postgresql_programs, start_postgresql
from itp.cli import main
from itp.files import limits
from tests.training import shorten_training

_schema_numbers = count()


@pytest.fixture(scope="session")
def postgresql_url():
    if not (programs := find_postgresql_programs()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed: initdb was not found.")
    with start_postgresql(programs) as url:
        yield url


class EmptyDatabase:
    """A database for one test. `source` is what a user passes to itp."""

    def __init__(self, source, url):
        self.source, self.engine = source, sa.create_engine(url, poolclass=sa.NullPool)

    def execute(self, *statements):
        """Run `statements` in one transaction, and return the rows of the last."""
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
            return [tuple(row) for row in result] if result.returns_rows else None

    def list_tables(self):
        return sorted(sa.inspect(self.engine).get_table_names())

    def read_frame(self, name):
        with self.engine.connect() as connection:
            return pd.read_sql_query(f"SELECT * FROM {name} ORDER BY id", connection)

    def create_sales(self, rows, name="sales"):
        self.execute(
            f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, city VARCHAR(10), zone TEXT, price NUMERIC(6, 2), "
            "units SMALLINT, total DOUBLE PRECISION)"
        )
        with self.engine.begin() as connection:
            rows.to_sql(name, connection, if_exists="append", index=False)


@pytest.fixture
def sqlite(tmp_path):
    return EmptyDatabase(str(tmp_path / "shop.db"), f"sqlite:///{tmp_path / 'shop.db'}")


@pytest.fixture
def postgresql(postgresql_url):
    schema = f"test_{next(_schema_numbers)}"
    url = f"{postgresql_url}&options=-csearch_path%3D{schema}"
    database = EmptyDatabase(url, url)
    database.execute(f"CREATE SCHEMA {schema}")
    return database


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    return request.getfixturevalue(request.param)


def make_sales(row_count, seed):
    rng = np.random.default_rng(seed)
    city = rng.choice(["Lyon", "Lille", "Nice", "Metz"], row_count)
    price, units = rng.uniform(2, 40, row_count).round(2), rng.integers(1, 9, row_count)
    zone = pd.Series(city).map({"Lyon": "east", "Metz": "east", "Lille": "north", "Nice": "south"})
    columns = {"city": city, "zone": zone, "price": price, "units": units, "total": (price * units).round(2)}
    return pd.DataFrame({"id": np.arange(row_count) + 1001} | columns)


@pytest.fixture
def sales():
    return make_sales(300, 1)


@pytest.fixture
def sales_with_gaps(sales):
    rows = sales.astype({"units": "Int64"})
    rows.loc[3::30, "zone"] = rows.loc[10::30, "units"] = rows.loc[17::30, "total"] = None
    return rows


@pytest.fixture(scope="session")
@shorten_training()
def model():
    return itp.TableModel(effort="quick", order=None).fit(make_sales(300, 0))


@pytest.fixture(scope="session")
def model_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "sales.itp"
    model.save(path)
    return path


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(limits, "IN_MEMORY_CELLS", 600)
    monkeypatch.setattr(limits, "CHUNK_CELLS", 600)


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path` and returns its exit status and combined output."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        capfd.readouterr()
        status, output = main([str(argument) for argument in arguments]), "".join(capfd.readouterr())
        assert PASSWORD not in output
        return status, " ".join(output.split())

    return run_cli
