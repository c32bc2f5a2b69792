"""The same table and settings give the same cells through every interface.

Each `fill_with_*` function takes the path of a CSV file and returns the filled table as a DataFrame.
"""

import httpx
import numpy as np
import pandas as pd
import pytest

import itp
from itp.app.page.state.source import FileSource
from itp.app.page.state.workspace import Workspace
from itp.app.server import ServerConfig, serve_in_background
from itp.app.service import create_service
from itp.cli import main
from itp.config import ModelConfig
from itp.files import limits
from itp.files.chunked import open_table
from itp.streaming.fill import fill_file
from tests.training import shorten_training

pytestmark = pytest.mark.usefixtures("short_training")

ROW_COUNT = 160
SETTINGS = {"effort": "quick", "kinds": {"batch": "id"}, "missing": {"units": [-1]}}
CLI_SETTINGS = ["--effort", "quick", "--kind", "batch=id", "--missing", "units=-1"]
ZONES = {"Lyon": "east", "Metz": "east", "Lille": "north", "Nice": "south"}
# Unknown cells, by (row, column). A rule determines these, so every fit must give the true value.
DETERMINED_CELLS = {(3, "zone"): "", (150, "zone"): "?", (8, "total"): "n/a", (90, "total"): "?", (40, "units"): "-1"}
# These are estimates, which are equal only for the same fitted model.
ESTIMATED_CELLS = {(20, "tax"): "", (70, "tax"): "n/a", (120, "tax"): "?"}
ID_CELL = (60, "batch")  # stays blank only if `kinds` is applied
EXTRA_COLUMN = "note"  # absent from the shared model's training data


@pytest.fixture(scope="module")
def clean_table():
    rng = np.random.default_rng(0)
    city = rng.choice(list(ZONES), ROW_COUNT)
    price, units = rng.uniform(2, 40, ROW_COUNT).round(2), rng.integers(1, 9, ROW_COUNT)
    columns = {
        "city": city,
        "zone": [ZONES[name] for name in city],
        "batch": rng.integers(1, 30, ROW_COUNT),
        "price": price,
        "units": units,
        "total": (price * units).round(2),
        "tax": (price * 0.2 + rng.normal(0, 0.5, ROW_COUNT)).round(2),
        EXTRA_COLUMN: [f"N-{row:04}" for row in range(ROW_COUNT)],
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def csv_path(clean_table, tmp_path_factory):
    table, path = clean_table.astype(str), tmp_path_factory.mktemp("contract") / "sales.csv"
    for cell, text in (DETERMINED_CELLS | ESTIMATED_CELLS | {ID_CELL: ""}).items():
        table.loc[cell] = text
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
@shorten_training()
def model(csv_path):
    return itp.TableModel(**SETTINGS).fit(read_text_cells(csv_path).drop(columns=EXTRA_COLUMN))


@pytest.fixture(scope="module")
def expected_table(csv_path, model):
    return normalize_cells(fill_with_python(csv_path, model))


def read_text_cells(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def normalize_cells(frame):
    """Convert the cells to floats, strings and None, as a file and JSON have no dtypes."""

    def normalize_cell(cell):
        if pd.isna(cell) or cell == "":
            return None
        try:
            return float(cell)
        except ValueError:
            return cell

    return pd.DataFrame({name: list(map(normalize_cell, frame[name])) for name in frame}, dtype=object)


def fill_with_python(path, model=None):
    rows = read_text_cells(path)
    return model.fill(rows) if model else itp.fill(rows, **SETTINGS)


def fill_with_read_table(path, model):
    return model.fill(itp.read_table(path))


def fill_with_imputer(path):
    return itp.Imputer(blanks="auto", estimate="likely", **SETTINGS).fit_transform(read_text_cells(path))


def fill_with_cli(path, model=None):
    output_path, model_path = path.with_name("cli.csv"), path.with_suffix(".itp")
    if model:
        model.save(model_path)
    options = ["--model", str(model_path)] if model else CLI_SETTINGS
    assert main(["fill", str(path), "-o", str(output_path), *options]) == 0
    return read_text_cells(output_path)


def fill_with_chunked_file(path, model):
    output_path = path.with_name("chunked.csv")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES"):
            monkeypatch.setattr(limits, name, 2000)
        with open_table(path) as reader:
            assert len(list(reader.iter_chunks())) > 1
        fill_file(path, output_path, model=model)
    return read_text_cells(output_path)


def fill_with_service(path, model):
    with serve_in_background(create_service(model, ROW_COUNT), ServerConfig()) as url:
        body = {"rows": read_text_cells(path).to_dict("records")}
        response = httpx.post(f"{url}/fill", json=body, trust_env=False, timeout=120)
    assert response.status_code == 200, response.text
    return pd.DataFrame(response.json()["rows"])


def fill_with_page(path, model=None):
    workspace, source = Workspace(path.parent, ModelConfig(**SETTINGS), model), FileSource(path, path.name)
    workspace.open_table(source, source.read_table())
    if model is None:
        workspace.fit_model()
        workspace.task.wait()
    (fills := workspace.active.fills).update()
    fills.accept_cells(fills.list_cells())
    workspace.document.write_download(output_path := workspace.make_temp_path(".csv"))
    assert workspace.notices == []
    return read_text_cells(output_path)


def assert_equal_except_estimates(actual_table, clean_table):
    """Check that determined cells have their true values, estimates are plausible, and nothing else has changed."""
    expected = normalize_cells(clean_table)
    expected.loc[ID_CELL] = None
    for cell in ESTIMATED_CELLS:
        assert actual_table.loc[cell] == pytest.approx(expected.loc[cell], abs=2)
        expected.loc[cell] = actual_table.loc[cell]
    assert actual_table.to_dict("list") == expected.to_dict("list")


def test_table_model_fills_exactly_the_unknown_cells(expected_table, clean_table):
    assert_equal_except_estimates(expected_table, clean_table)


@pytest.mark.parametrize(
    "fill_table", [fill_with_read_table, fill_with_cli, fill_with_chunked_file, fill_with_service, fill_with_page]
)
def test_same_model_gives_same_cells(fill_table, csv_path, model, expected_table):
    assert normalize_cells(fill_table(csv_path, model)).to_dict("list") == expected_table.to_dict("list")


@pytest.mark.parametrize("fill_table", [fill_with_python, fill_with_imputer, fill_with_cli, fill_with_page])
def test_same_settings_give_same_determined_cells(fill_table, csv_path, clean_table):
    assert_equal_except_estimates(normalize_cells(fill_table(csv_path)), clean_table)
