from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from itp.cli import main
from tests.training import shorten_training


@dataclass
class CliResult:
    status: int
    out: str
    err: str

    @property
    def output_text(self):
        """Standard output and standard error, joined and with whitespace normalized."""
        return " ".join(f"{self.out} {self.err}".split())


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run_cli(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return CliResult(status, *capfd.readouterr())

    return run_cli


def _make_sales(row_count, seed):
    rng = np.random.default_rng(seed)
    city = rng.choice(["Lyon", "Lille", "Nice", "Metz"], row_count)
    price, units, gift = (
        rng.uniform(2, 40, row_count).round(2),
        rng.integers(1, 9, row_count),
        rng.random(row_count) < 0.4,
    )
    return pd.DataFrame(
        {
            # Shuffled, because `fill` would continue a counter.
            "code": [f"S-{seed}{row:04}" for row in np.random.default_rng(0).permutation(row_count)],
            "city": city,
            "zone": [{"Lyon": "east", "Metz": "east", "Lille": "north", "Nice": "south"}[name] for name in city],
            "price": [f"{value:.2f}" for value in price],
            "units": units.astype(str),
            "total": [f"{value:.2f}" for value in price * units],
            "gift": np.where(gift, "yes", "no"),
            "wrap": np.where(gift, rng.choice(["red", "gold"], row_count), ""),
            "luck": rng.integers(0, 1000, row_count).astype(str),
        }
    )


@pytest.fixture
def sales():
    """Held-out rows for the model at `model_path`, as strings."""
    return _make_sales(200, 1)


@pytest.fixture
def reference_path(tmp_path):
    _make_sales(300, 0).to_csv(tmp_path / "old.csv", index=False)
    return "old.csv"


@pytest.fixture
def sales_with_gaps(sales, tmp_path):
    rows = sales.copy()
    rows.loc[[3, 40, 77], "zone"] = ""
    rows.loc[[5, 90], "total"] = ""
    rows.loc[8, ["code", "units"]] = "?"
    rows.to_csv(tmp_path / "data.csv", index=False)
    return rows


@pytest.fixture(scope="session")
@shorten_training()
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    _make_sales(300, 0).to_csv(directory / "sales.csv", index=False)
    assert main(["fit", str(directory / "sales.csv"), "--effort", "quick"]) == 0
    return directory / "sales.itp"


@pytest.fixture
def read_csv_text():
    """Return a function that reads a CSV file with every cell as a string."""
    return lambda path, **options: pd.read_csv(path, dtype=str, keep_default_na=False, **options)
