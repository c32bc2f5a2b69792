import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def people():
    """A table in which weight depends on height and team on city. Shared by the session: do not mutate."""
    rng = np.random.default_rng(0)
    height, city = rng.normal(170, 10, 300).round(1), rng.choice(["Lyon", "Oslo", "Bern"], 300)
    columns = {
        "customer_id": np.arange(5000, 5300),
        "note": [f"secret remark {number} of {number * 7}" for number in range(300)],
        "height": height,
        "weight": (height - 100 + rng.normal(0, 2, 300)).round(1),
        "city": city,
        "team": pd.Categorical(np.where((city == "Lyon") ^ (rng.random(300) < 0.05), "red", "blue")),
        "visits": pd.array(rng.poisson(3, 300), "Int64"),
        "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, 300), "D"),
    }
    return pd.DataFrame(columns, index=rng.permutation(300) + 1000)


@pytest.fixture(scope="session")
def people_with_gaps(people):
    gaps = np.random.default_rng(1).random(people.shape) < 0.1
    gaps[:, people.columns.get_loc("customer_id")] = False
    return people.mask(gaps)
