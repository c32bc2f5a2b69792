import numpy as np
import pandas as pd
import pytest

import itp
from itp.cli import main
from itp.files import limits


def _make_sales(row_count, seed):
    rng = np.random.default_rng(seed)
    city = rng.choice(["Lyon", "Lille", "Nice", "Metz"], row_count)
    price, units = rng.uniform(2, 40, row_count).round(2), rng.integers(1, 9, row_count).astype(float)
    zone = pd.Series(city).map({"Lyon": "east", "Metz": "east", "Lille": "north", "Nice": "south"})
    total, tax = (price * units).round(2), (price * 0.2 + rng.normal(0, 0.5, row_count)).round(1)
    frame = pd.DataFrame({"city": city, "zone": zone, "price": price, "units": units, "total": total, "tax": tax})
    return frame.sort_values("city", ignore_index=True, kind="stable")


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "sales.itp"
    itp.TableModel(effort="quick").fit(_make_sales(300, 0)).save(path)
    return path


@pytest.fixture
def sales():
    return _make_sales(600, 1)


@pytest.fixture
def dirty_sales(sales):
    """`sales` with gaps, and an incorrect total in rows 7 and 550."""
    rows = sales.copy()
    rows.loc[[7, 550], "total"] *= 100
    rows.loc[10::20, "tax"] = rows.loc[13::50, "zone"] = None
    rows.loc[550, "tax"] = sales.tax[550]
    return rows


@pytest.fixture
def dataset_directory(dirty_sales, tmp_path):
    """A Hive-partitioned Parquet directory with Spark's marker and checksum files."""
    dirty_sales.to_parquet(
        tmp_path / "sales", partition_cols=["city"], basename_template="part-{i}.parquet", index=False
    )
    (tmp_path / "sales" / "_SUCCESS").touch()
    (tmp_path / "sales" / "city=Lyon" / ".part-0.parquet.crc").write_text("sum")
    return tmp_path / "sales"


@pytest.fixture
def set_chunk_bytes(monkeypatch):
    def set_size(size):
        for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES"):
            monkeypatch.setattr(limits, name, size)

    return set_size


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path` and returns its exit status and combined output."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        capfd.readouterr()
        return main([str(argument) for argument in arguments]), "".join(capfd.readouterr())

    return run_cli


@pytest.fixture
def read_tree():
    return lambda root: {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
