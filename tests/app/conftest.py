"""Fixtures: a sales table with injected gaps and errors, a model fitted on it, an app server and a browser."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import itp

CITIES = {"Lyon": "East", "Lille": "North", "Nantes": "West", "Nancy": "East"}
PRICES = {"Desk": 249, "Desk lamp": 34.5, "Mug": 7.25}
HEADER = "order;day;city;region;product;price;quantity;total;returned;reason"
# Keyed by (row, column). Row 0 is line 3 of the file, after a title and the header.
INJECTED_CELLS = {(3, 3): "", (5, 3): "", (8, 7): "?", (9, 7): "?", (20, 2): "Nanttes", (30, 7): "9999,00"}
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
CHROMIUM_FLAGS += ["--disable-component-update", "--disable-sync"]
TIMEOUT_MS = 120_000  # reached only by a failing test


def format_decimal_comma(number):
    return f"{number:.2f}".replace(".", ",")


@pytest.fixture(scope="session")
def clean_rows():
    rng, rows = np.random.default_rng(0), []
    for row in range(240):
        city = "Nantes" if row == 20 else str(rng.choice(list(CITIES)))
        product, quantity = str(rng.choice(list(PRICES), p=[0.25, 0.55, 0.2])), int(rng.choice([1, 2, 3, 12, 12]))
        returned = rng.random() < 0.25
        day = f"{rng.integers(1, 29):02}/{rng.integers(1, 13):02}/2025"
        amount_fields = [
            format_decimal_comma(PRICES[product]),
            str(quantity),
            format_decimal_comma(PRICES[product] * quantity),
        ]
        return_fields = ["yes", str(rng.choice(["late", "broken"]))] if returned else ["no", ""]
        rows.append([f"SO-{1000 + row}", day, city, CITIES[city], product, *amount_fields, *return_fields])
    return rows


@pytest.fixture(scope="session")
def shop_bytes(clean_rows):
    """Return a function that serializes the table as a cp1252, semicolon-delimited CSV file.

    Its arguments list the keys of `INJECTED_CELLS` to restore, and the lines to append.
    """

    def serialize_rows(restored_cells=(), appended_lines=()):
        injected = {cell: text for cell, text in INJECTED_CELLS.items() if cell not in restored_cells}
        rows = [[injected.get((i, j), text) for j, text in enumerate(row)] for i, row in enumerate(clean_rows)]
        return "".join(
            f"{line}\r\n" for line in ["Ventes de l'été", HEADER, *map(";".join, rows), *appended_lines]
        ).encode("cp1252")

    return serialize_rows


@pytest.fixture(scope="session")
def shop_file(shop_bytes, tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.csv"
    path.write_bytes(shop_bytes())
    return path


@pytest.fixture(scope="session")
def shop_model(shop_file):
    return itp.TableModel(effort="quick").fit(itp.read_table(shop_file))


class AppServer:
    """An `itp app` process with a saved model. `directory` is its working directory."""

    def __init__(self, model_path, directory, temp_directory):
        self.model_path, self.directory, self.temp_directory = model_path, directory, temp_directory
        self.journal_root, self.errors_path = temp_directory / "journals", temp_directory / "errors"

    def start(self, *arguments, port=0):
        command = [sys.executable, "-m", "itp", "app", *arguments, "--model", self.model_path, "--effort", "quick"]
        command += ["--port", str(port), "--no-browser"]
        # NiceGUI behaves differently when PYTEST_CURRENT_TEST is set.
        env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        env |= {"TMPDIR": str(self.temp_directory), "ITP_JOURNAL_DIR": str(self.journal_root)}
        env["PYTHONWARNINGS"] = "ignore:resource_tracker"  # it reports the semaphores of a killed server
        with self.errors_path.open("a") as errors:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=self.directory, env=env
            )
        self.url = self.process.stdout.readline().split()[2]

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture(scope="module")
def app_server(shop_model, tmp_path_factory):
    shop_model.save(model_path := tmp_path_factory.mktemp("model") / "shop.itp")
    server = AppServer(model_path, tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch"))
    server.start()
    yield server
    server.kill()
    assert server.errors_path.read_text() == ""


@pytest.fixture(scope="module")
def browser_page(app_server):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The page's tests need chromium on the PATH.")
    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS) as browser,
    ):
        context = browser.new_context(viewport={"width": 1366, "height": 768}, reduced_motion="reduce")
        context.set_default_timeout(TIMEOUT_MS)
        context.grant_permissions(["clipboard-write"])
        page = context.new_page()
        page.script_errors, page.requested_urls = [], []
        page.on("pageerror", lambda error: page.script_errors.append(str(error)))
        page.on("request", lambda request: page.requested_urls.append(request.url))
        page.on("websocket", lambda socket: page.requested_urls.append(socket.url.replace("ws:", "http:", 1)))
        page.goto(app_server.url)
        yield page


@pytest.fixture
def page(browser_page, app_server):
    yield browser_page
    url, directory = app_server.url, app_server.directory
    assert browser_page.script_errors == []
    assert [item for item in browser_page.requested_urls if not item.startswith((f"{url}/", "data:"))] == []
    assert list(directory.iterdir()) == []
