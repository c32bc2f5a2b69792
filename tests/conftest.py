import os

import pytest

from tests.training import shorten_training

# A stalled download of the backbone must fail its test and not hang the suite. The hub client reads this on import,
# and overflows on an inherited value above 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# Idle OpenMP threads would otherwise spin on the core of another xdist worker. OpenMP reads this when it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# These run first, so that no xdist worker starts one of them when the other has nearly finished.
SLOWEST_FILES = (
    "tests/app/test_page.py",
    "tests/experiments/test_study_workers.py",
    "tests/streaming/test_cluster.py",
    "tests/tasks/test_fill.py",
    "tests/tasks/test_verify.py",
    "tests/test_docs.py",
    "tests/test_edge_cases.py",
    "tests/test_model.py",
    "tests/vision/test_classifiers.py",
)


def pytest_configure(config):
    # xdist workers already occupy the cores, so further threads only contend for the GIL.
    if "PYTEST_XDIST_WORKER" in os.environ:
        import torch

        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST_FILES))


@pytest.fixture
def two_threads():
    """Run torch and `run_parallel` on two threads, for tests of concurrency and of restored thread counts."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def short_training():
    """Apply `shorten_training` to one test, but not to its fixtures of a wider scope."""
    with shorten_training():
        yield
