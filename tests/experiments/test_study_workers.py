import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import experiments
from experiments.__main__ import main
from experiments.study.report import read_trials
from experiments.study.workers import open_workers

REPOSITORY_ROOT = Path(experiments.__file__).parents[1]
STUDY = """
mechanism = "MNAR"
method = ["paper", "lightgbm"]
body = ["mlp", "resnet"]
rows = 200
test_rows = 100
steps = 30
seed = [0, 1, 2]
"""
TRIAL_COUNT = 9
LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def start_module(*arguments):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        assert process.poll() is None
        time.sleep(0.02)


def read_scores(output_directory):
    return read_trials(output_directory).drop(columns="seconds")


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("workers") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def local_scores(study_path):
    assert (
        main(["run", str(study_path), "--out", str(study_path.parent / "local"), "--jobs", "1", "--device", "cpu"]) == 0
    )
    return read_scores(study_path.parent / "local")


def test_cluster_matches_local_results_after_worker_loss(study_path, local_scores, tmp_path):
    output_directory = tmp_path / "out"
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"))
        command = (
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--nthreads",
            1,
            "--no-nanny",
            *LOOPBACK_OPTIONS,
        )
        workers = {
            name: stack.enter_context(start_module(*command, "--name", name, "--local-directory", tmp_path))
            for name in ("killed", "surviving")
        }
        client = stack.enter_context(Client(cluster, set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        addresses = {worker["name"]: address for address, worker in client.scheduler_info()["workers"].items()}

        def kill_busy_worker():
            wait_until(lambda: any(output_directory.glob("trials/*.json")), workers["killed"])
            assert client.processing()[addresses["killed"]]
            workers["killed"].kill()

        killed = stack.enter_context(ThreadPoolExecutor(1)).submit(kill_busy_worker)
        options = ["--out", str(output_directory), "--scheduler", cluster.scheduler_address, "--device", "cpu"]
        assert main(["run", str(study_path), *options]) == 0
        killed.result()
        assert list(client.nthreads()) == [addresses["surviving"]]
    pd.testing.assert_frame_equal(read_scores(output_directory), local_scores, check_exact=True)


def test_killed_study_resumes(study_path, local_scores, tmp_path):
    command = ["run", str(study_path), "--out", str(tmp_path), "--jobs", "1", "--device", "cpu"]
    with start_module("experiments", *command) as process:
        wait_until(lambda: len(list(tmp_path.glob("trials/*.json"))) >= 2, process)
    completed_trials = {path: path.read_text() for path in tmp_path.glob("trials/*.json")}
    assert len(completed_trials) < TRIAL_COUNT
    assert main(command) == 0
    assert all(path.read_text() == text for path, text in completed_trials.items())
    pd.testing.assert_frame_equal(read_scores(tmp_path), local_scores, check_exact=True)


def test_crashing_trial_is_isolated_and_others_complete():
    tasks = {index: partial(os._exit, 1) if index == 2 else partial(tuple, [index, {}]) for index in range(4)}
    with open_workers(2, None) as run_tasks:
        has_failed = {index: "failure" in record for index, record in run_tasks(tasks)}
    assert has_failed == {0: False, 1: False, 2: True, 3: False}
