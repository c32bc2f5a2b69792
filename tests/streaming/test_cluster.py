import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import itp
from experiments.cluster import open_proxy
from itp import serialization
from itp.files import limits
from itp.files.chunked import base, parts
from itp.files.chunked.parquet import ParquetFragment
from itp.files.chunked.sampling import draw_sample
from itp.streaming import executor
from itp.streaming.transfer import pack_object

pytestmark = pytest.mark.usefixtures("short_training")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def start_dask_process(program, *arguments):
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *LOOPBACK, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_cluster_matches_local_after_worker_loss_and_fails_cleanly_on_scheduler_loss(
    run_cli, dataset_directory, model_path, read_tree, monkeypatch, tmp_path
):
    monkeypatch.setattr(limits, "CHUNK_CELLS", 400)
    Path("here").mkdir(), Path("there").mkdir()
    verify = "verify sales --effort quick -o {0}/findings.csv --repair {0}/repaired"
    fill = "fill sales --effort quick -o {0}/filled --changes {0}/changes.csv"
    expected = [run_cli(*command.format("here").split()) for command in (verify, fill)]
    scheduler_file_option = ("--scheduler-file", tmp_path / "scheduler.json")
    with ExitStack() as stack:
        scheduler = stack.enter_context(start_dask_process("scheduler", "--port", 0, *scheduler_file_option))
        client = stack.enter_context(
            Client(scheduler_file=str(scheduler_file_option[1]), set_as_default=False, timeout=120)
        )
        scheduler_option = ("--scheduler", client.scheduler.address)
        monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
        with monkeypatch.context() as zero_timeout:
            zero_timeout.setattr(executor, "WORKER_TIMEOUT_SECONDS", 0)
            assert "has had no worker" in run_cli("fill", "sales", *scheduler_option)[1]
        options = ("--nthreads", 1, "--no-nanny", "--local-directory", tmp_path, *scheduler_file_option)
        workers = {
            name: stack.enter_context(start_dask_process("worker", "--name", name, *options)) for name in ("one", "two")
        }
        client.wait_for_workers(2, timeout=120)
        names = {address: worker["name"] for address, worker in client.scheduler_info()["workers"].items()}
        result, to_kill = executor.Cluster._wait_for_result, []

        def kill_then_get_result(self, future):
            busy = [names[address] for address, tasks in client.processing().items() if tasks]
            if to_kill and busy:
                to_kill.pop()(busy[0]).kill()
            return result(self, future)

        monkeypatch.setattr(executor.Cluster, "_wait_for_result", kill_then_get_result)
        outputs = [run_cli(*verify.format("there").split(), *scheduler_option)]
        to_kill.append(workers.get)
        outputs.append(run_cli(*fill.format("there").split(), *scheduler_option))
        assert (to_kill, len(client.nthreads())) == ([], 1)
        before = read_tree(Path("there"))
        to_kill.append(lambda _: scheduler)
        status, error_output = run_cli("fill", "sales", "--model", model_path, "-o", "there/filled", *scheduler_option)
        assert (status, "was lost" in error_output, read_tree(Path("there"))) == (3, True, before)
    assert [(status, text.replace("there", "here")) for status, text in outputs] == [
        (status, text.replace("there", "here")) for status, text in expected
    ]
    for name in ("findings.csv", "changes.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(f"there/{name}"), pd.read_csv(f"here/{name}"), atol=2e-4)
    for name in ("filled", "repaired"):
        assert read_tree(Path("there", name)) == read_tree(Path("here", name))


@pytest.fixture(scope="module")
def threaded_cluster():
    """A cluster whose worker is a thread of this process, so that it sees monkeypatches."""
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        yield cluster


def test_result_arrives_once_over_a_link_that_is_slower_than_the_poll_interval(threaded_cluster, monkeypatch):
    monkeypatch.setattr(executor, "POLL_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
    with (
        open_proxy(threaded_cluster.scheduler_address, bytes_per_second=1e6) as proxy,
        executor.connect_cluster(proxy.address) as cluster,
    ):
        assert [len(data) for data in cluster(os.urandom, [500_000])] == [500_000]
    assert proxy.byte_count < 1_000_000


@pytest.mark.parametrize("storage", ["shared", "separate", "lost"])
def test_rows_pass_through_the_client_only_if_the_workers_lack_the_storage(
    threaded_cluster, dirty_sales, model_path, read_tree, monkeypatch, tmp_path, storage
):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(limits, "CHUNK_CELLS", 1400)
    monkeypatch.chdir(tmp_path)
    rng, model = np.random.default_rng(0), itp.load(model_path)
    rows = dirty_sales.assign(payload=[rng.bytes(5000).hex() for _ in range(len(dirty_sales))])
    Path("sales").mkdir()
    rows[:500].to_parquet("sales/0.parquet", index=False)
    rows[500:].assign(zone=None).to_parquet("sales/1.parquet", index=False)  # a column of the null type
    expected = itp.fill_file("sales", "here", model=model, changes="here.csv")
    if storage != "shared":  # "lost": the first check succeeds, as if the worker had joined afterwards
        answers = iter([storage == "lost"])
        monkeypatch.setattr(base.os, "access", lambda path, mode: mode != os.R_OK or next(answers, False))
        monkeypatch.setattr(parts, "_is_shared", lambda directory: False)
    with open_proxy(threaded_cluster.scheduler_address) as proxy:
        summary = itp.fill_file("sales", "there", model=model, changes="there.csv", scheduler=proxy.address)
    assert (summary.outcomes, read_tree(Path("there"))) == (expected.outcomes, read_tree(Path("here")))
    assert Path("there.csv").read_text() == Path("here.csv").read_text()
    assert (proxy.byte_count < sum(map(len, read_tree(Path("sales")).values()))) == (storage == "shared")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("model_file", ["unchanged", "deleted", "replaced", "forbidden"])
def test_model_is_sent_only_if_the_workers_lack_its_file(
    threaded_cluster, dataset_directory, model_path, read_tree, monkeypatch, tmp_path, model_file
):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
    monkeypatch.chdir(tmp_path)
    model = itp.load(shutil.copy(model_path, "sales.itp"))
    model_bytes = len(pack_object(model.state.engine))
    itp.fill_file("sales", "here", model=model)
    assert len(pack_object(model.state.engine)) < 1.05 * model_bytes  # without the caches that the fill has built
    if model_file == "deleted":
        Path("sales.itp").unlink()
    elif model_file == "replaced":
        other_model = itp.load(model_path)
        other_model.state.engine.combiners.clear()
        other_model.save("sales.itp")
    elif model_file == "forbidden":  # as in the home directory of another user
        monkeypatch.setattr(serialization, "read_model_file", Mock(side_effect=PermissionError))
    with open_proxy(threaded_cluster.scheduler_address) as proxy:
        itp.fill_file("sales", "there", model=model, scheduler=proxy.address)
    assert read_tree(Path("there")) == read_tree(Path("here"))
    assert (proxy.byte_count < model_bytes) == (model_file == "unchanged")


@pytest.mark.parametrize("is_shared", [True, False])
def test_training_sample_is_drawn_by_a_worker_that_shares_the_storage(
    threaded_cluster, dataset_directory, monkeypatch, is_shared
):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(base.os, "access", lambda path, mode: is_shared)
    iter_batches, reading_threads = ParquetFragment.iter_batches, set()
    with itp.open_table(dataset_directory) as file, executor.connect_cluster(threaded_cluster.scheduler_address) as run:
        expected = draw_sample(file)
        monkeypatch.setattr(
            ParquetFragment,
            "iter_batches",
            lambda self: reading_threads.add(threading.get_ident()) or iter_batches(self),
        )
        with executor.offload_scans(file, run):
            sample = draw_sample(file)
    pd.testing.assert_frame_equal(sample.table.frame, expected.table.frame)
    assert sample.columns_with_gaps == expected.columns_with_gaps == {"tax", "zone"}
    assert (threading.get_ident() in reading_threads) != is_shared


def test_row_and_column_findings_match_local(
    threaded_cluster, sales, model_path, set_chunk_bytes, monkeypatch, tmp_path
):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 60)
    monkeypatch.chdir(tmp_path)
    set_chunk_bytes(6000)
    rows, model = pd.concat([sales[::2], sales[:20:2]]), itp.load(model_path)
    rows.assign(total=(rows.total * 100).round()).to_csv("batch.csv", index=False)
    expected = itp.verify_file("batch.csv", model=model, repair="here.csv")
    summary = itp.verify_file(
        "batch.csv", model=model, repair="there.csv", scheduler=threaded_cluster.scheduler_address
    )
    assert [(each.column, each.kind) for each in summary.column_findings] == [("total", "scale")]
    assert [(each.row, each.kind) for each in summary.row_findings] == [(row, "duplicate") for row in range(300, 310)]
    assert (summary.column_findings, summary.row_findings) == (expected.column_findings, expected.row_findings)
    assert Path("there.csv").read_text() == Path("here.csv").read_text()


@pytest.mark.parametrize("address_template", ["tcp://127.0.0.1:{}", "127.0.0.1:{}:x", "ftp://127.0.0.1:{}"])
def test_unreachable_scheduler_is_reported(run_cli, dataset_directory, address_template, monkeypatch):
    monkeypatch.setattr(executor, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        status, outputs = run_cli(
            "fill", "sales", "--scheduler", address_template.format(unresponsive_socket.getsockname()[1])
        )
    assert (status, outputs.count("\n")) == (2, 1)
    assert "No Dask scheduler answers" in outputs
