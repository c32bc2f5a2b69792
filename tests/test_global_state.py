"""Process-wide state is left as found and does not change results."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from threadpoolctl import threadpool_info, threadpool_limits

import itp
from itp.engine.runtime import run_parallel
from itp.vision import Tab2VisualClassifier

pytestmark = pytest.mark.usefixtures("two_threads")

INTERRUPTED_IMPORT = """
import signal, sys
from itp.__main__ import run_program

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == module_name:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                pass

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
module_name = sys.argv.pop()
if module_name == "finalizer":
    import itp.files.chunked
    itp.files.chunked.open_table = lambda *_, **__: Finalized() and None
sys.meta_path.insert(0, InterruptingFinder())
sys.exit(run_program())
"""


def make_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 3)).cumsum(1), columns=list("abc"))
    return frame.assign(d=np.where(frame["a"] > 0, "up", "down")).mask(rng.random((60, 4)) < 0.1)


def run_with_unusual_torch_state(function):
    rng_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            result = function()
            assert not torch.is_grad_enabled()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), rng_state)
    return result


def test_overlapping_calls_restore_thread_counts():
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))

    def run_first():
        run_parallel([lambda: (first_started.set(), second_started.wait(30))])
        first_ended.set()

    def run_second():
        first_started.wait(30)
        run_parallel([lambda: (second_started.set(), first_ended.wait(30))])
        return torch.get_num_threads()

    expected = torch.get_num_threads()
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(2) as pool:
        before = [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]
        first, second = pool.submit(run_first), pool.submit(run_second)
        assert (first.result(), second.result()) == (None, expected)
        assert [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"] == before


@pytest.mark.parametrize("body", ["resnet", "bars"])
@pytest.mark.usefixtures("short_training")
def test_default_dtype_and_grad_mode_do_not_change_a_fill(body):
    def fill():
        return itp.fill(make_frame(), blanks="fill", effort="quick", body=body)

    assert_frame_equal(run_with_unusual_torch_state(fill), fill(), check_exact=True)


@pytest.mark.parametrize("options", [{}, {"hidden": [8], "epochs": 1}])
def test_default_dtype_and_grad_mode_do_not_change_an_image_classifier(options):
    frame = make_frame().dropna()

    def classify():
        classifier = Tab2VisualClassifier(backbone="resnet18.a1_in1k", **options)
        return classifier.fit(frame[["b", "c"]], frame["d"]).predict_proba(frame[["b", "c"]])

    np.testing.assert_array_equal(run_with_unusual_torch_state(classify), classify())


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX signals")
@pytest.mark.parametrize("module_name", ["typer", "numpy", "finalizer"])
def test_interrupt_that_would_be_swallowed_ends_the_command(module_name, tmp_path):
    path = tmp_path / "data.csv"
    make_frame().to_csv(path, index=False)
    expected = path.read_bytes()
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, "fill", path, "-o", path, module_name]
    result = subprocess.run(command, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (130, b"")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], expected)
