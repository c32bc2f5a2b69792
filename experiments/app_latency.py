"""Measure the latency of `itp app` in headless Chromium: scrolling, filtering, sorting and, with a model, typing."""

import argparse
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import itp
from experiments.cli import add_seed_option, format_markdown, parse_positive_int

if TYPE_CHECKING:
    from playwright.sync_api import Page

BROWSER_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
BROWSER_ARGUMENTS += ["--disable-component-update", "--disable-sync"]
PERCENTILES = {"median": 50, "90th": 90, "99th": 99, "slowest": 100}
KEYS_PER_FIELD = 3  # followed by Tab
ACTION_INTERVAL_MS = 80  # from one response to the next action, as for a fast typist
TRIAL_COUNT, WHEEL_STEPS, ROW_HEIGHT = 20, 100, 28

# Timed inside the page, from the event to the first frame whose DOM contains the response.
_START_TIMER_SCRIPT = """([type, route]) => {
    performance.clearResourceTimings();
    const hasResponse = () => performance.getEntriesByType("resource").some(({ name }) => name.endsWith(route));
    const isRendered = () => document.querySelector(".entry[aria-busy=false], .ag-row") &&
        ![...document.querySelectorAll(".row-name")].some((cell) => !cell.textContent);
    window.elapsedMs = new Promise((resolve) => addEventListener(type, ({ timeStamp }) => {
        const checkFrame = () => (!route || hasResponse()) && isRendered()
            ? resolve(performance.now() - timeStamp) : requestAnimationFrame(checkFrame);
        requestAnimationFrame(checkFrame);
    }, { capture: true, once: true }));
}"""
_RECORD_FRAMES_SCRIPT = """() => {
    window.frameTimes = [];
    const recordFrame = (time) => window.frameTimes && (frameTimes.push(time), requestAnimationFrame(recordFrame));
    requestAnimationFrame(recordFrame);
}"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", type=Path, help="a saved model of the table; with it, typing is timed instead")
    parser.add_argument(
        "--typed-rows", type=parse_positive_int, default=5, help="the number of rows to type (default: 5)"
    )
    parser.add_argument(
        "--key-interval",
        type=parse_positive_int,
        default=ACTION_INTERVAL_MS,
        help=f"the milliseconds from a response to the next key (default: {ACTION_INTERVAL_MS})",
    )
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    table, rng = itp.read_table(options.table), np.random.default_rng(options.seed)
    with open_page(options.table, options.model) as page:
        times = measure_typing(page, table, rng, options) if options.model else measure_grid(page, table, rng)
    percentiles = [np.percentile(samples, list(PERCENTILES.values())) for samples in times.values()]
    frame = pd.DataFrame(percentiles, pd.Index(times, name="milliseconds"), list(PERCENTILES))
    print(format_markdown(frame.assign(count=[len(samples) for samples in times.values()]), decimals=0))
    return 0


@contextmanager
def open_page(table: Path, model: Path | None) -> Iterator["Page"]:
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        raise itp.InputError("This benchmark requires chromium on the PATH.")
    command = [sys.executable, "-m", "itp", "app", str(table.resolve()), "--port", "0", "--no-browser"]
    command += ["--model", str(model.resolve())] if model else []
    with (
        TemporaryDirectory() as temp_directory,
        subprocess.Popen([*command, "--journal-dir", temp_directory], stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            assert server.stdout is not None
            if not (first_line := server.stdout.readline()):
                raise itp.InputError("itp app did not start.")
            browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_ARGUMENTS)
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            page.goto(first_line.split()[2])
            yield page
        finally:
            server.send_signal(signal.SIGINT)


def time_action(
    page: "Page", event: str, route: str, action: Callable[[], object], delay_ms: int = ACTION_INTERVAL_MS
) -> float:
    page.wait_for_timeout(delay_ms)
    page.evaluate(_START_TIMER_SCRIPT, [event, route])
    action()
    return float(page.evaluate("window.elapsedMs"))


def measure_typing(
    page: "Page", table: itp.Table, rng: np.random.Generator, options: argparse.Namespace
) -> dict[str, list[float]]:
    page.locator(".entry[aria-busy=false]").wait_for()
    key_times, tab_times = [], []
    time_key = partial(time_action, page, "keydown", "", delay_ms=options.key_interval)
    for row in rng.choice(len(table), options.typed_rows).tolist():
        for name in table.frame.columns:
            for key in filter(str.isascii, table.written(row, name)[:KEYS_PER_FIELD]):
                key_times.append(time_key(partial(page.keyboard.type, key)))
            tab_times.append(time_key(partial(page.keyboard.press, "Tab")))
        page.keyboard.press("Enter")
    return {"keystroke to suggestions": key_times, "Tab to the next field's suggestions": tab_times}


def measure_grid(page: "Page", table: itp.Table, rng: np.random.Generator) -> dict[str, list[float]]:
    page.get_by_role("tab", name="Fill").click()
    page.locator(".ag-row .row-name").first.hover()
    page.wait_for_timeout(1000)
    page.evaluate(_RECORD_FRAMES_SCRIPT)
    for _ in range(WHEEL_STEPS):
        page.mouse.wheel(0, 4 * ROW_HEIGHT)
    frames = np.diff(page.evaluate("() => { const all = frameTimes; frameTimes = null; return all; }")).tolist()

    scroll_one_jump = partial(page.mouse.wheel, 0, ROW_HEIGHT * (len(table) - 4 * WHEEL_STEPS) / (TRIAL_COUNT + 1))
    jump_times = [
        time_action(page, "wheel", "rows", scroll_one_jump) for _ in range(TRIAL_COUNT if len(table) > 10_000 else 0)
    ]
    filter_times, sort_times, filter_inputs = [], [], page.locator(".ag-floating-filter input:visible")
    for trial in range(TRIAL_COUNT):
        column_index = trial % min(filter_inputs.count(), table.frame.shape[1])
        filter_text = (
            table.written(int(rng.integers(len(table))), table.frame.columns[column_index])[:KEYS_PER_FIELD] or "="
        )
        for text in (filter_text, ""):
            filter_times.append(time_action(page, "input", "rows", partial(filter_inputs.nth(column_index).fill, text)))
        sort_times.append(
            time_action(page, "click", "rows", page.locator(f'.ag-header-cell-sortable[col-id="{column_index}"]').click)
        )
    times = {"frame interval while scrolling": frames, "long scroll to rendered rows": jump_times}
    times |= {"filter to rendered rows": filter_times, "sort to rendered rows": sort_times}
    return {name: samples for name, samples in times.items() if samples}
