"""The orders of an office supplier: look-ups, a formula, dates, a code, and a column that is empty by rule."""

from itertools import product

import numpy as np
import pandas as pd

from synth.error_injection import plant_errors
from synth.missingness import gaps
from synth.validation import check_minimum

REGION_OF_CITY = {
    "Paris": "North",
    "Lille": "North",
    "Lyon": "East",
    "Strasbourg": "East",
    "Marseille": "South",
    "Toulouse": "South",
    "Nantes": "West",
    "Bordeaux": "West",
}
PRODUCTS = pd.DataFrame(
    [
        ("Desk", 249.00, 28.0, 0.5),
        ("Office chair", 139.50, 12.5, 1.5),
        ("Bookcase", 94.90, 21.0, 0.6),
        ("Monitor", 179.99, 4.6, 1.2),
        ("Desk lamp", 34.50, 1.4, 2.0),
        ("Keyboard", 42.00, 0.8, 2.5),
        ("Headset", 59.90, 0.4, 2.0),
        ("Printer paper", 6.40, 2.5, 9.0),
        ("Notebook", 3.75, 0.3, 12.0),
        ("Whiteboard", 68.00, 6.2, 0.4),
    ],
    columns=["name", "price", "weight", "extra_units"],
)
FIRST_NAMES = "Alice Bruno Camille David Emma Farid Gaelle Hugo Ines Jules Karim Louise Marc Nadia Olivier Pauline"
LAST_NAMES = "Bernard Caron Dubois Fontaine Garcia Henry Lambert Martin Nguyen Petit Roux Simon Traore Vidal"
PAYMENTS = ["card", "invoice", "transfer"]
RETURN_REASONS = ["damaged", "wrong item", "not needed"]
ORDERS_PER_CUSTOMER = 15
MIN_FREIGHT_KG = 25


def orders(rows: int = 1000, seed: int = 0) -> pd.DataFrame:
    """Return a clean table. Every rule holds, and the only blanks are return reasons of orders not returned."""
    check_minimum(rows, 1, "rows")
    rng = np.random.default_rng(seed)
    customers = _generate_customers(max(3, rows // ORDERS_PER_CUSTOMER), rng)
    order_customers = customers.iloc[rng.integers(len(customers), size=rows)].reset_index(drop=True)
    order_products = PRODUCTS.iloc[rng.integers(len(PRODUCTS), size=rows)].reset_index(drop=True)
    quantity = 1 + rng.poisson(order_products["extra_units"])
    weight = (order_products["weight"] * quantity * rng.normal(1.08, 0.03, rows) + 0.2).round(1)
    freight, express = weight >= MIN_FREIGHT_KG, rng.random(rows) < 0.3
    order_dates = pd.Timestamp("2025-01-01") + pd.to_timedelta(np.sort(rng.integers(365, size=rows)), unit="D")
    shipping_days = np.select([freight, express], [6, 1], 3) + rng.binomial(2, 0.3, rows)
    returned = rng.random(rows) < np.where(freight, 0.25, 0.1)
    reason = np.where(freight & (rng.random(rows) < 0.7), "damaged", rng.choice(RETURN_REASONS, rows))
    return pd.DataFrame(
        {
            "order_id": [f"SO-{100_001 + index}" for index in range(rows)],
            "order_date": order_dates,
            "customer": order_customers["name"],
            "phone": order_customers["phone"],
            "city": order_customers["city"],
            "region": order_customers["city"].map(REGION_OF_CITY),
            "product": order_products["name"],
            "unit_price": order_products["price"],
            "quantity": quantity,
            "total": (order_products["price"] * quantity).round(2),
            "weight_kg": weight,
            "shipping": np.select([freight, express], ["freight", "express"], "standard"),
            "ship_date": order_dates + pd.to_timedelta(shipping_days, unit="D"),
            "payment": np.where(rng.random(rows) < 0.75, order_customers["payment"], rng.choice(PAYMENTS, rows)),
            "returned": np.where(returned, "yes", "no"),
            "return_reason": pd.Series(reason).where(returned),
        }
    )


def generate_demo_csv() -> str:
    """Return the CSV text that `itp demo` uses: 600 orders with some gaps and five wrong cells."""
    table = orders(600, seed=1)
    error_mask = pd.DataFrame(False, table.index, table.columns)
    error_kinds = {"total": "swapped_digits", "unit_price": "decimal", "city": "typo", "region": "rule"}
    for seed, (name, kind) in enumerate({**error_kinds, "return_reason": "not_blank"}.items()):
        table, errors = plant_errors(table, 1 / len(table), seed, kinds=[kind], columns=[name])
        error_mask.loc[errors["row"], :] = True
    gap_mask = gaps(table[["region", "quantity", "total", "weight_kg", "shipping", "payment"]], rate=0.025, seed=2)
    table = table.astype({"quantity": "Int64"})
    for money_column in ("unit_price", "total"):
        table[money_column] = table[money_column].map("{:.2f}".format)
    for column, column_gaps in gap_mask.items():
        table[column] = table[column].mask(column_gaps & ~error_mask[column])
    return table.to_csv(index=False, lineterminator="\n")


def _generate_customers(count: int, rng: np.random.Generator) -> pd.DataFrame:
    names = rng.permutation([" ".join(pair) for pair in product(FIRST_NAMES.split(), LAST_NAMES.split())])[:count]
    line_numbers = rng.choice(10_000, len(names), replace=False)
    return pd.DataFrame(
        {
            "name": names,
            # A range reserved for fiction.
            "phone": [f"06 39 98 {line_number // 100:02} {line_number % 100:02}" for line_number in line_numbers],
            "city": rng.permutation(np.resize(list(REGION_OF_CITY), len(names))),
            "payment": rng.choice(PAYMENTS, len(names)),
        }
    )
