import numpy as np
import pandas as pd
import pytest

from itp.vision import Tab2VisualClassifier


@pytest.fixture(scope="session")
def backbone():
    """The only pretrained weights that the tests use."""
    return "resnet18.a1_in1k"


@pytest.fixture(scope="session")
def clinic():
    """Features and an outcome that depends on fever and ward. Shared by the session: do not mutate."""
    rng = np.random.default_rng(0)
    fever, ward = rng.normal(37.5, 1, 240).round(1), rng.choice(["east", "west", "north"], 240)
    columns = {
        "patient_id": [f"P-{row:04}" for row in range(240)],
        "shoe": rng.integers(36, 47, 240),
        "fever": fever,
        "ward": ward,
        "admitted": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 400, 240), "D"),
    }
    rows = pd.DataFrame(columns, index=rng.permutation(240) + 1000)
    ill = fever + (ward == "east") + rng.normal(0, 0.3, 240) > 37.8
    return rows, pd.Series(np.where(ill, "ill", "well"), rows.index, name="outcome")


@pytest.fixture(scope="session")
def fitted(clinic, backbone):
    """A classifier fitted on the first 160 rows of `clinic`."""
    return Tab2VisualClassifier(backbone=backbone).fit(clinic[0][:160], clinic[1][:160])
