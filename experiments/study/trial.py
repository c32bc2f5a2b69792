"""One trial of a study of masked cells."""

import json
from dataclasses import asdict, dataclass

from experiments.study.base import BaseTrial, compute_digest

NETWORKS = ("paper", "default")
BASELINES = ("lightgbm", "tablemodel")
NO_EXPERTS = "none"  # the `experts` value for the network alone

RECIPE_KEYS = ("relation", "mechanism", "noise", "columns", "missing_rate", "sharp")
NETWORK_KEYS = ("body", "masks", "embedding", "steps", "rate", "experts")
TABLE_KEYS = ("csv", *RECIPE_KEYS, "test_rows", "rows")
MODEL_KEYS = ("method", "effort", *NETWORK_KEYS)
# At these values a key is not part of the digest, so that a study whose records lack the key resumes.
OPTIONAL_DEFAULTS = {"missing_rate": 0.2, "sharp": True, "effort": "normal"}


@dataclass(frozen=True)
class Trial(BaseTrial):
    """A setting is None if it does not apply or if itp's default is used."""

    rows: int
    test_rows: int
    csv: str | None = None
    relation: str | None = None
    mechanism: str | None = None
    noise: float | None = None
    columns: int | None = None
    body: str | None = None
    masks: int | None = None
    embedding: int | None = None
    steps: int | None = None
    rate: float | None = None
    experts: str | None = None
    missing_rate: float | None = None
    sharp: bool | None = None
    effort: str | None = None

    @property
    def digest(self) -> str:
        omitted = {key for key, value in OPTIONAL_DEFAULTS.items() if getattr(self, key) in (None, value)}
        return compute_digest(json.dumps({k: v for k, v in asdict(self).items() if k not in omitted}, sort_keys=True))

    @property
    def key(self) -> tuple[str, ...]:
        return self.method.replace(":", "-"), str(self.rows), self.digest

    def __str__(self) -> str:
        names = (self.csv, self.relation, self.mechanism, f"{self.rows} rows", self.method, self.body, self.effort)
        return ", ".join([*filter(None, names), f"seed {self.seed}"])
