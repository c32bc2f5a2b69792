"""The state of the single-row forms and of recovered columns, without a browser."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import itp
from itp.app.page.routes import DraftRequest, make_routes
from itp.app.page.state.forms import Draft
from itp.engine.monitor import TrainingMonitor
from itp.vision import backbones
from tests.app.test_workspace import get_suggestions, open_workspace, wait_for_task


@pytest.fixture
def workspace(shop_file, shop_model):
    return open_workspace(shop_file, shop_model)


@pytest.fixture
def make_small_workspace(clean_rows, tmp_path):
    """Return a function that opens a table without the column "region"."""

    def open_rows(model=None):
        lines = "".join(f"{row[2]},{row[4]},{row[6]}\n" for row in clean_rows[:60])
        (path := tmp_path / "small.csv").write_text("city,product,quantity\n" + lines)
        return open_workspace(path, model)

    return open_rows


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the server's `weights` for any path, or refuses if they are None. It stalls until `is_responsive`."""

    def do_HEAD(self):
        self.server.has_request.set()
        self.server.is_responsive.wait()
        self.send_response(403 if self.server.weights is None else 200)
        self.send_header("Content-Length", str(len(self.server.weights or b"")))
        self.send_header("ETag", '"weights"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.weights or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.weights, server.has_request, server.is_responsive = None, threading.Event(), threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(backbones, "_load_pretrained_cached", backbones._load_pretrained_cached.__wrapped__)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_responsive.set()
        server.shutdown()


def get_warnings(workspace, accepted=(), **texts):
    """Verify `texts`, of which the fields `accepted` hold suggestions that were derived from the fields before them."""
    names = list(texts)
    sources = {name: names[: names.index(name)] for name in accepted}
    return workspace.active.new_row_form.verify_fields(Draft(texts, set(texts), None, sources))


@pytest.mark.parametrize(("price", "total"), [("249,00", "498,00"), ("72,50", "145,00")])
def test_accepted_suggestion_is_no_evidence_for_its_sources(workspace, price, total):
    row = {"product": "Mug", "price": price, "quantity": "2"}
    expected = get_warnings(workspace, **row)
    assert expected
    assert get_warnings(workspace, ["total"], **row, total=total) == expected
    corrected = get_warnings(workspace, ["total"], **row | {"price": "7,25"}, total=total)
    assert {name: warning.repair for name, warning in corrected.items()} == {"total": "14,50"}


def test_accepted_suggestion_is_evidence_for_later_fields(workspace):
    warnings = get_warnings(workspace, ["product"], city="Lyon", product="Mug", price="72,50")
    assert list(warnings) == ["price"]
    assert warnings["price"].repair == "7,25"
    assert "7,25" in warnings["price"].reason


@pytest.mark.parametrize("others", [{}, {"region": "West"}, {"region": "East"}])
def test_typo_is_repaired_to_the_similar_level_whatever_the_row_predicts(workspace, others):
    warning = get_warnings(workspace, city="Nantex", **others)["city"]
    assert warning.repair == "Nantes"
    assert not any(city in warning.reason for city in ("Lyon", "Lille", "Nancy"))


@pytest.mark.parametrize("interruptible", [True, False])
def test_keystroke_interrupts_the_verification_of_a_draft(workspace, monkeypatch, interruptible):
    endpoints = {route.path: route.endpoint for route in make_routes(workspace).routes}
    body = DraftRequest(opened=workspace.active.id, names=["city"], texts=["Lyon"], done=[True])
    form = workspace.active.new_row_form
    verify_fields = form.verify_fields

    def verify_after_keystroke(draft):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(endpoints["/api/suggestions"], body).result()
        return verify_fields(draft)

    monkeypatch.setattr(form, "verify_fields", verify_after_keystroke)
    assert endpoints["/api/warnings"](body, interruptible) == (None if interruptible else [None])


def test_prefix_of_a_date_selects_among_more_than_the_listed_choices(workspace):
    listed = [choice.text for choice in get_suggestions(workspace, "day")["day"].choices]
    choices = [choice.text for digit in "012" for choice in get_suggestions(workspace, "day", digit)["day"].choices]
    assert set(choices) > set(listed)


def test_cancel_stops_the_fit_of_a_classifier(make_small_workspace, monkeypatch):
    workspace, advance_progress, completed_steps = make_small_workspace(), TrainingMonitor.advance_progress, []
    has_started, is_cancelled = threading.Event(), threading.Event()

    def advance_after_cancel(monitor, work):
        has_started.set()
        is_cancelled.wait()
        completed_steps.append(advance_progress(monitor, work))

    monkeypatch.setattr(TrainingMonitor, "advance_progress", advance_after_cancel)
    workspace.fit_classifier("product", "table")
    has_started.wait()
    workspace.cancel_task()
    is_cancelled.set()
    assert (wait_for_task(workspace).active.classify_form, workspace.notices, completed_steps) == (None, [], [])


def test_cnn_survives_a_stalled_and_a_refused_download_and_keeps_the_case(make_small_workspace, mock_hub):
    import safetensors.torch
    import timm

    workspace = make_small_workspace()
    workspace.fit_classifier("product", "cnn")
    mock_hub.has_request.wait()
    stalled_task = workspace.task
    workspace.cancel_task()
    workspace.fit_classifier("product", "table")
    table_form = wait_for_task(workspace).active.classify_form
    table_form.texts |= {"city": "Lille", "quantity": "99999"}
    assert table_form.quality_text.startswith("Table model: on held-out rows")
    mock_hub.is_responsive.set()
    stalled_task.wait()
    assert workspace.notices == []

    workspace.fit_classifier("product", "cnn")
    assert wait_for_task(workspace).active.classify_form is table_form
    [notice] = workspace.notices
    assert "could not be loaded" in notice
    assert notice.endswith("Check the connection to the hub.")

    mock_hub.weights = safetensors.torch.save(timm.create_model("tf_efficientnetv2_b0").state_dict())
    workspace.fit_classifier("product", "cnn")
    cnn_form = wait_for_task(workspace).active.classify_form
    assert cnn_form.quality_text.startswith("CNN on the bars: on held-out rows")
    assert cnn_form.texts == {"city": "Lille", "quantity": "99999"}
    for form in (table_form, cnn_form):
        assert form.get_range_warning("quantity") == "Far outside the learned range, 1 to 12."
        for text in ("13", "", "?", "many"):
            form.texts["quantity"] = text
            assert form.get_range_warning("quantity") is None


def test_recovered_column_is_listed_and_classified_under_the_sheets_name(make_small_workspace, shop_model, clean_rows):
    workspace = make_small_workspace(shop_model)
    lines = "".join(f"{row[2]},{row[3]}\n" for row in clean_rows)
    (path := workspace.make_temp_path(".csv")).write_text("CITY,REGION\n" + lines)
    workspace.start_recovery(itp.read_table(path))
    state = wait_for_task(workspace).active
    assert workspace.notices == []
    summary = state.list_column_summaries()[1]
    assert (summary["name"], summary["kind"], summary["distinct"], summary["proposed"]) == ("region", "category", 3, 60)
    state.fills.accept_cells(state.fills.list_cells("region"))
    workspace.fit_classifier("region", "table")
    form = wait_for_task(workspace).active.classify_form
    form.texts["city"] = "Lille"
    assert form.predict_case().probabilities[0][0] == "North"
    assert "recovered values" in form.quality_text
