"""The JSON service, on a real loopback server."""

import json
import os
import queue
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_info

import itp
from itp.app.server import ServerConfig, serve_in_background
from itp.app.service import WorkerPool, create_service, schemas
from itp.estimators import load_classifier
from itp.vision import Tab2VisualClassifier

FORMAT_DIRECTORY = Path(__file__).parents[1] / "formats/1"
TYPED_ROW = {"day": "2025-08-23", "product": "mug", "price": 7.25, "quantity": 2, "returned": True}
FORM_ROW = {" Day": "2025-08-23T00:00", "PRODUCT": " Mug", "price": "7.250", "quantity": " 2", "returned": "true"}
RESPONSE_MODELS = {
    "/suggest": schemas.SuggestResponse,
    "/fill": schemas.FillResponse,
    "/verify": schemas.VerifyResponse,
    "/classify": schemas.ClassifyResponse,
}
MAX_ROWS = 300


@contextmanager
def start_server(model):
    service = create_service(model, MAX_ROWS)
    with (
        serve_in_background(service, ServerConfig()) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def model():
    return itp.load(FORMAT_DIRECTORY / "model.itp")


@pytest.fixture(scope="module")
def client(model):
    with start_server(model) as client:
        yield client


@pytest.fixture(scope="module")
def rows():
    return json.loads(pd.read_csv(FORMAT_DIRECTORY / "rows.csv").to_json(orient="records"))


def post_json(client, path, body):
    """Send `body` with `json.dumps`, which allows NaN and lone surrogates as some clients do."""
    text = body if isinstance(body, str | bytes) else json.dumps(body)
    return client.post(path, content=text, headers={"Content-Type": "application/json"})


def call_endpoint(client, path, **body):
    response = post_json(client, path, body)
    assert response.status_code == 200, response.text
    assert RESPONSE_MODELS[path].model_validate(response.json()).model_dump() == response.json()
    return response.json()


def build_body(path, row):
    return {"row": row} | ({"label": "reason"} if path == "/classify" else {})


def test_concurrent_histories_are_isolated(client):
    def suggest_for_client(number):
        history = [{"day": f"203{number}-03-{day}", "product": f"vase {'abcdef'[number]}"} for day in range(10, 20)]
        return call_endpoint(client, "/suggest", row={}, history=history, k=20)

    expected = call_endpoint(client, "/suggest", row={})
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(suggest_for_client, list(range(6)) * 2))
    for number, result in enumerate(results):
        products = [item["value"] for item in result["product"]]
        assert result["day"][0]["value"] == f"203{number % 6}-03-20"
        assert (
            [product for product in products if "vase" in product] == products[:1] == [f"vase {'abcdef'[number % 6]}"]
        )
    assert call_endpoint(client, "/suggest", row={}) == expected


@pytest.mark.parametrize(
    ("history", "field"), [({}, "history"), ([3], "history[0]"), ([{}, {"price": [1]}], "history[1].price")]
)
def test_invalid_history_names_its_field(client, history, field):
    response = post_json(client, "/suggest", {"row": {}, "history": history})
    assert (response.status_code, response.json()["field"]) == (422, field)


def test_suggest_matches_python_api(client, model):
    expected = {name: list(map(asdict, result)) for name, result in model.suggest(TYPED_ROW, k=2).items()}
    result = call_endpoint(client, "/suggest", row=TYPED_ROW, k=2)
    assert result == {
        name: [entry | {"probability": pytest.approx(entry["probability"], rel=1e-4)} for entry in entries]
        for name, entries in expected.items()
    }
    assert result["total"][0]["value"] == 14.5


def test_blank_is_unknown_unless_listed_as_empty(client):
    unknown = call_endpoint(client, "/suggest", row={"reason": "", "price": None, "weight": " "})
    assert unknown == call_endpoint(client, "/suggest", row={})
    empty = call_endpoint(client, "/suggest", row={"reason": ""}, empty=["Reason"])
    assert "reason" not in empty
    assert empty["returned"][0]["value"] is False
    assert empty["returned"][0]["probability"] > 0.9 > unknown["returned"][0]["probability"]
    assert call_endpoint(client, "/suggest", row={"reason": "late"}, empty=["reason"])["returned"][0]["value"] is True


def test_prefix_filters_suggestions(client):
    result = call_endpoint(
        client, "/suggest", row={"product": "P", "day": "2025-1"}, prefix={"product": "P", "day": "2025-1"}
    )
    assert {item["value"] for item in result["product"]} == {"pen", "pad"}
    day = result["day"][0]["value"]
    assert (day[:6], len(day)) == ("2025-1", 10)


def test_rejected_suggestion_is_ranked_last(client):
    first, second = call_endpoint(client, "/suggest", row={}, prefix={"product": "p"})["product"]
    passed = {"Product": [first["value"].upper()]}
    assert call_endpoint(client, "/suggest", row={}, prefix={"product": "p"}, passed=passed)["product"] == [
        second,
        first,
    ]


@pytest.mark.parametrize("path", RESPONSE_MODELS)
def test_form_strings_match_typed_values(client, path):
    clean = call_endpoint(client, path, **build_body(path, TYPED_ROW | {"total": 145}))
    from_text = call_endpoint(client, path, **build_body(path, FORM_ROW | {"total": "145.00"}))
    for response in (clean, from_text):  # these fields echo the request
        response.pop("rows", None)
        for finding in response.get("findings", []):
            del finding["value"]
    assert from_text == clean
    assert any(clean.values())


def test_fill_changes_only_gaps(client, rows):
    request_rows = [
        rows[1] | {"total": None, "price": "19.90"},
        {"product": "mug", "quantity": 2},
        rows[0] | {"price": "?"},
    ]
    result = call_endpoint(client, "/fill", rows=request_rows)
    assert result["rows"][0] == rows[1] | {"price": "19.90"}
    assert (result["rows"][1]["total"], result["rows"][1]["id"]) == (14.5, None)
    assert result["rows"][2] == rows[0]
    assert result["filled"][0] == {"row": 0, "column": "total", "value": 79.6}
    assert {"column": "reason", "cells": 1, "reason": "explained"} in result["left"]
    assert call_endpoint(client, "/fill", rows=request_rows[:1], blanks={"TOTAL": "keep"})["filled"] == []
    masked = call_endpoint(client, "/fill", row={"product": "pen", "price": "junk"}, mask=["price"], only=["price"])
    assert masked["filled"] == [{"row": 0, "column": "price", "value": 2.5}]


def test_verify_flags_incorrect_and_unparsable_cells(client, rows):
    request_rows = [rows[0], rows[1] | {"total": 796}, rows[2] | {"weight": "heavy"}]
    result = {
        (entry["row"], entry["column"]): entry
        for entry in call_endpoint(client, "/verify", rows=request_rows)["findings"]
    }
    assert (result[1, "total"]["value"], result[1, "total"]["suggestion"]) == (796, 79.6)
    assert result[2, "weight"]["value"] == "heavy"


def test_verify_reports_absent_and_extra_columns(client, rows):
    row = {name: value for name, value in rows[0].items() if name != "weight"} | {"warehouse": "north"}
    response = call_endpoint(client, "/verify", rows=[row])
    findings = [(each["column"], each["kind"]) for each in response["column_findings"]]
    assert (findings, response["passed"]) == ([("weight", "absent"), ("warehouse", "extra")], False)
    response = call_endpoint(client, "/verify", rows=[row], mask=["weight"])
    assert [each["kind"] for each in response["column_findings"]] == ["extra"]


@pytest.mark.parametrize("label", ["product", "reason", "quantity"])
def test_table_model_classify_matches_suggest_and_ignores_label(client, rows, label):
    row = {name: rows[0][name] for name in ("weight", "returned", label)}
    [prediction] = call_endpoint(client, "/classify", row=row, label=label.upper())["predictions"]
    del row[label]
    best = call_endpoint(client, "/suggest", row=row)[label][0]
    assert (prediction["value"], prediction["probability"]) == (best["value"], pytest.approx(best["probability"], 1e-3))
    assert sum(item["probability"] for item in prediction["classes"]) == pytest.approx(1)


def test_image_classifier_matches_python_api(tmp_path):
    frame = pd.DataFrame({"size": np.arange(40) / 4, "ward": ["east", "west"] * 20})
    classifier = Tab2VisualClassifier(backbone="resnet18.a1_in1k", size=(8, 32))
    classifier.fit(frame, pd.Series(np.where(frame["size"] > 5, "big", "small"), name="class")).save(tmp_path / "a.itp")
    expected = classifier.predict_proba(pd.DataFrame({"size": [0.5, 9.0], "ward": ["east", "?"]}))
    with start_server(load_classifier(tmp_path / "a.itp")) as client:
        response = call_endpoint(client, "/classify", rows=[{"size": "0.5", "ward": " EAST"}, {"size": 9}])[
            "predictions"
        ]
    assert [entry["value"] for entry in response] == ["small", "big"]
    assert [entry["probability"] for entry in response] == pytest.approx(expected.max(1), abs=1e-3)


def test_classifier_serves_classify_and_rejects_other_endpoints():
    classifier = itp.Classifier.load(FORMAT_DIRECTORY / "classifier.itp")
    expected = classifier.predict_proba(pd.DataFrame({"price": [2.5, 4.0], "weight": [7.5, np.nan]}))
    with start_server(classifier) as client:
        response = call_endpoint(
            client, "/classify", rows=[{"Weight": "7.5", "price": 2.5, "quantity": True}, {"price": "4"}]
        )
        assert [entry["probability"] for entry in response["predictions"]] == pytest.approx(expected.max(1))
        assert [entry["value"] for entry in response["predictions"]] == classifier.classes_[expected.argmax(1)].tolist()
        schema = client.get("/schema").json()
        assert (schema["label"], schema["classes"]) == ("quantity", [False, True])
        assert post_json(client, "/classify", {"row": {}, "label": "price"}).json()["field"] == "label"
        for path in ("/suggest", "/fill", "/verify"):
            error_response = post_json(client, path, {"row": {}})
            assert error_response.status_code == 409
            assert "classifier" in error_response.json()["detail"]


@pytest.mark.parametrize("path", RESPONSE_MODELS)
@pytest.mark.parametrize(
    "cell",
    [
        {"price": float("nan")},
        {"price": float("inf")},
        {"price": 10**400},
        {"price": True},
        {"price": [1]},
        {"product": {"a": 1}},
        {"product": "\ud800"},
        {"product": "0" * 5000},
        {"prize": 1},
        {"quantity": 1, "Quantity": 2},
    ],
    ids=lambda cell: ascii(cell)[:30],
)
def test_invalid_cell_error_names_field(client, path, cell):
    response = post_json(client, path, build_body(path, cell))
    assert (response.status_code, response.json()["field"]) == (422, f"row.{list(cell)[-1]}")


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/suggest", {"row": {"price": "cheap"}}, 422, "row.price"),
        ("/suggest", {"row": {"price": "1e999"}}, 422, "row.price"),
        ("/suggest", {"row": {"day": 5}}, 422, "row.day"),
        ("/suggest", {}, 422, "row"),
        ("/suggest", {"row": []}, 422, "row"),
        ("/suggest", {"row": {}, "k": 0}, 422, "k"),
        ("/suggest", {"row": {}, "empty": ["prize"]}, 422, "empty"),
        ("/suggest", {"row": {}, "prefix": {"prize": "1"}}, 422, "prefix.prize"),
        ("/suggest", {"row": {}, "passed": {"price": [[1]]}}, 422, "passed.price"),
        ("/suggest", {"row": {}, "prefixes": {}}, 422, "prefixes"),
        ("/suggest", '{"row": ', 400, "body"),
        ("/suggest", b'{"row": {"product": "\xff"}}', 400, "body"),
        ("/suggest", "[" * 100_000, 400, "body"),
        ("/suggest", '{"row": {"price": ' + "9" * 5000 + "}}", 400, "body"),
        ("/suggest", "", 422, "body"),
        ("/fill", {"rows": [{}, {"day": "2025-02-30"}]}, 422, "rows[1].day"),
        ("/fill", {"rows": [{}, 3]}, 422, "rows[1]"),
        ("/fill", {"rows": {"price": 1}}, 422, "rows"),
        ("/fill", {"rows": [{}], "row": {}}, 422, "rows"),
        ("/fill", {"rows": []}, 422, "rows"),
        ("/fill", {"rows": [{}] * (MAX_ROWS + 1)}, 413, "rows"),
        ("/fill", {"row": {}, "blanks": {"price": "drop"}}, 422, "blanks"),
        ("/fill", {"row": {}, "only": ["id"]}, 422, "only"),
        ("/verify", {"row": {}, "mask": ["prize"]}, 422, "mask"),
        ("/classify", {"row": {}}, 422, "label"),
        ("/classify", {"row": {}, "label": "weight"}, 422, "label"),
        ("/classify", {"row": {}, "label": "id"}, 422, "label"),
        ("/health", {}, 405, "method"),
        ("/docs", {}, 404, "path"),
    ],
    ids=lambda part: ascii(part)[:40],
)
def test_invalid_request_error_names_field(client, path, body, status, field):
    response = post_json(client, path, body)
    assert (response.status_code, response.json()["field"]) == (status, field)
    assert schemas.ErrorResponse(**response.json()).model_dump() == response.json()


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"row": {"price": []}}, "invalid_value"),
        ({"row": {}, "mask": ["no such column"]}, "unknown_column"),
        ({"rows": []}, "invalid_option"),
        ({"rows": [{}] * (MAX_ROWS + 1)}, "limit_exceeded"),
        ("{", "invalid_request"),
    ],
)
def test_error_response_has_code(client, body, code):
    assert post_json(client, "/fill", body).json()["code"] == code


def test_non_json_content_type_is_reported(client):
    assert client.post("/suggest", data={"row": "{}"}).json()["field"] == "Content-Type"


def test_edge_case_values_cause_no_server_error(client, rows):
    rng = random.Random(0)
    edge_values = [
        None,
        "",
        "?",
        "N/A",
        "nan",
        "-inf",
        "1e149",
        -1e149,
        1e40,
        5e-324,
        2**70,
        0,
        -1,
        True,
        "\0",
        "²",
        "1_0",
    ]
    edge_values += ["٣", "<b>", "9999-12-31", "0001-01-01T00:00+14:00", "2025-01-01T00:00Z", "12:30", "1,5", "-", "."]
    for _ in range(30):
        for path in RESPONSE_MODELS:
            row = rng.choice([{}, *rows[:3]]) | {rng.choice(list(rows[0])): rng.choice(edge_values)}
            body = build_body(path, row)
            if path == "/suggest":
                body["prefix"] = {rng.choice(list(rows[0])): str(rng.choice(edge_values))}
            if post_json(client, path, body).status_code != 422:
                call_endpoint(client, path, **body)
    assert post_json(client, "/suggest", {"row": {"\ud800": 1}}).status_code == 422


def test_response_values_round_trip_as_input():
    rng, count = np.random.default_rng(0), 80
    timestamps = pd.Timestamp("2025-03-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(0, 10**7, count), "s")
    table = {
        0: rng.choice([-1, 3, 4, 5], count),
        "at": timestamps,
        "day": timestamps.strftime("%d/%m/%Y"),
        "took": pd.to_timedelta(rng.integers(60, 9000, count), "s"),
        "cost": [f"{value:.2f} €".replace(".", ",") for value in rng.uniform(1, 99, count)],
        "size": rng.choice(["S", "M", "L"], count),
        "zip": rng.choice([1000, 2000], count),
    }
    kinds = {"size": ["S", "M", "L"], "zip": "category"}
    model = itp.TableModel(effort="quick", kinds=kinds, missing={0: -1}).fit(pd.DataFrame(table))
    with start_server(model) as client:
        suggested = {name: result[0]["value"] for name, result in call_endpoint(client, "/suggest", row={}).items()}
        for row in (suggested, call_endpoint(client, "/fill", row={})["rows"][0]):
            assert [type(value) for value in row.values()] == [int, str, str, float, float, str, int]
            texts = {name: str(value).lower() for name, value in row.items()} | {"at": row["at"]}
            for name in row:
                filled = [
                    call_endpoint(client, "/fill", row=request_rows, mask=[name])["filled"]
                    for request_rows in (row, texts)
                ]
                assert filled[0] == filled[1] != []
            assert call_endpoint(client, "/suggest", row=texts) == {}
            assert call_endpoint(client, "/verify", row=texts) == call_endpoint(client, "/verify", row=row)
        assert call_endpoint(client, "/fill", row=row | {"0": "-1"})["filled"][0]["column"] == "0"
        assert (
            len(call_endpoint(client, "/classify", row={"cost": "12,50 €"}, label="size")["predictions"][0]["classes"])
            == 3
        )


def test_schema_and_openapi_describe_loaded_model(client):
    assert client.get("/health").json() == {"status": "ok"}
    columns = {column["name"]: column for column in client.get("/schema").json()["columns"]}
    assert (columns["day"]["kind"], sorted(columns["reason"]["levels"])) == ("date", ["broken", "late"])
    document = client.get("/openapi.json").json()
    assert list(document["components"]["schemas"]["Row"]["properties"]) == list(columns)
    for path, response_model in RESPONSE_MODELS.items():
        responses = document["paths"][path]["post"]["responses"]
        schema_refs = {code: item["content"]["application/json"]["schema"]["$ref"] for code, item in responses.items()}
        assert schema_refs == {
            "200": f"#/components/schemas/{response_model.__name__}",
            "4XX": "#/components/schemas/ErrorResponse",
        }


@pytest.mark.usefixtures("two_threads")
def test_concurrent_requests_match_sequential_and_restore_thread_settings(model, rows):
    def get_thread_settings():
        return (
            torch.get_num_threads(),
            round(sys.getswitchinterval(), 4),
            [pool["num_threads"] for pool in threadpool_info()],
        )

    calls = [(path, build_body(path, row | {"weight": None})) for row in rows[:3] for path in RESPONSE_MODELS]
    calls.append(("/fill", {"rows": rows * 2, "mask": ["weight"]}))
    before = get_thread_settings()
    with start_server(model) as client, ThreadPoolExecutor(8) as pool:
        sequential = [call_endpoint(client, path, **body) for path, body in calls]
        assert list(pool.map(lambda call: call_endpoint(client, call[0], **call[1]), calls * 3)) == sequential * 3
    assert get_thread_settings() == before


@pytest.mark.usefixtures("two_threads")
def test_large_fill_does_not_block_small_requests(client, model, rows, monkeypatch):
    started, release, complete = threading.Event(), threading.Event(), model.complete

    def block_until_released(frame, *arguments, **options):
        if len(frame) > 1:
            started.set()
            release.wait()
        return complete(frame, *arguments, **options)

    monkeypatch.setattr(model, "complete", block_until_released)
    with ThreadPoolExecutor(1) as pool:
        slow_future = pool.submit(call_endpoint, client, "/fill", rows=rows)
        try:
            assert started.wait(120)
            assert client.get("/health").status_code == 200
            assert all(call_endpoint(client, path, **build_body(path, TYPED_ROW)) for path in RESPONSE_MODELS)
        finally:
            release.set()
        assert len(slow_future.result()["rows"]) == len(rows)


def test_requests_of_disconnected_clients_are_stopped_or_never_started(client, model, rows, monkeypatch):
    events, outcomes, complete, run_job = queue.Queue(), [], model.complete, WorkerPool.run_job
    release = threading.Event()

    def block_until_released(*arguments, **options):
        events.put("started")
        release.wait()
        outcomes.append("stopped")
        completion = complete(*arguments, **options)
        outcomes[-1] = "finished"
        return completion

    async def report_job(pool, job):
        events.put("queued")
        try:
            return await run_job(pool, job)
        finally:
            events.put("left")

    monkeypatch.setattr(model, "complete", block_until_released)
    monkeypatch.setattr(WorkerPool, "run_job", report_job)
    connections = [HTTPConnection(client.base_url.host, client.base_url.port) for _ in range(2)]
    try:
        for connection, expected_events in zip(connections, (["queued", "started"], ["queued"]), strict=True):
            connection.request(
                "POST", "/fill", json.dumps({"rows": rows, "mask": ["weight"]}), {"Content-Type": "application/json"}
            )
            assert [events.get(timeout=120) for _ in expected_events] == expected_events
        for connection in connections:
            connection.close()
            assert events.get(timeout=120) == "left"
    finally:
        release.set()
    assert len(call_endpoint(client, "/fill", rows=rows)["rows"]) == len(rows)
    assert outcomes == ["stopped", "finished"]


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_serve_binds_free_port_hides_token_and_exits_on_sigint():
    command = [sys.executable, "-m", "itp", "serve", str(FORMAT_DIRECTORY / "model.itp"), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ITP_TOKEN": "hush"}, **pipes) as process:
        try:
            first = process.stdout.readline()
            assert first.startswith("Listening on http://127.0.0.1:")
            with httpx.Client(base_url=first.split()[2], trust_env=False, timeout=120) as client:
                assert client.get("/health").status_code == 401
                assert client.get("/health?token=hush", follow_redirects=True).status_code == 200
                assert call_endpoint(client, "/suggest", row=TYPED_ROW)["total"][0]["value"] == 14.5
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "hush" not in first + output
    assert "Traceback" not in output


def test_missing_token_and_extra_column_are_accepted(client):
    row = {"product": "mug", "weight": "n/a", "comment": "call first"}
    expected = call_endpoint(client, "/suggest", row={"product": "mug"}, empty=["weight"])
    assert call_endpoint(client, "/suggest", row=row) == expected
    [filled] = call_endpoint(client, "/fill", row=row)["rows"]
    assert (filled["comment"], filled["price"]) == ("call first", 7.25)
