import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from itp.engine.runtime import limit_device_threads, map_overlapped, run_once, run_parallel, select_device


def test_auto_device_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (select_device("auto").type, select_device("mps").type) == ("cpu", "mps")


def test_tasks_for_mps_run_on_calling_thread():
    with limit_device_threads(torch.device("mps")):
        assert set(run_parallel([threading.get_ident] * 4)) == {threading.get_ident()}
    assert threading.get_ident() not in run_parallel([threading.get_ident] * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_loading_booster_starts_no_thread():
    import lightgbm

    rows = torch.rand(100, 2).numpy()
    model_text = lightgbm.train(
        {"num_threads": 1, "verbose": -1}, lightgbm.Dataset(rows, rows.sum(1))
    ).model_to_string()
    script = """
import os, sys, lightgbm
from itp.features.boosting import load_booster
thread_count = len(os.listdir("/proc/self/task"))
print(load_booster(sys.stdin.read()).num_trees(), len(os.listdir("/proc/self/task")) - thread_count)
"""
    result = subprocess.run([sys.executable, "-c", script], input=model_text, capture_output=True, text=True)
    assert result.stdout.split() == ["100", "0"], result.stderr


def test_overlapped_map_keeps_order_and_reads_few_items_ahead():
    thread_count, items = torch.get_num_threads(), iter(range(20))
    results = map_overlapped(lambda item: sum(run_parallel([lambda: item] * 2)), items)
    assert next(results) == 0
    skipped = next(items)
    assert skipped <= 3
    assert list(results) == [2 * item for item in range(1, 20) if item != skipped]
    assert torch.get_num_threads() == thread_count


def test_overlapped_map_raises_first_error():
    with pytest.raises(ValueError, match="'first'"):
        list(map_overlapped(int, ["1", "first", "second", "2"]))


def test_run_once_shares_one_result_between_threads():
    results = run_parallel([run_once(lambda: np.random.default_rng().random(100_000))] * 8)
    assert all(result is results[0] for result in results)
