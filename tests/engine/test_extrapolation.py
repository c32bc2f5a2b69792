"""A linear relation continues beyond the training range, unless the validation cells show that it wraps around."""

import numpy as np
import pandas as pd
import pytest

import itp

pytestmark = pytest.mark.usefixtures("short_training")


def recover_arrivals(period, departure):
    rng = np.random.default_rng(0)
    departures, durations = rng.uniform(300, 1300, 3000), rng.uniform(30, 300, 3000)
    arrivals = (departures + durations + rng.normal(0, 10, 3000)) % period
    reference = pd.DataFrame({"departure": departures, "duration": durations, "arrival": arrivals})
    rows = pd.DataFrame({"departure": [departure], "duration": [280.0]})
    return itp.recover(rows, reference, estimate="mean").frame["arrival"].item()


def test_linear_relation_continues_beyond_training_range():
    assert recover_arrivals(10_000, 2000.0) == pytest.approx(2280, abs=30)


def test_clock_time_wraps_around_at_midnight():
    assert recover_arrivals(1440, 1270.0) == pytest.approx(110, abs=150)
