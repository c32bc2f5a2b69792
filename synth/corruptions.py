"""Functions that corrupt a single value. Each returns the value unchanged if it does not apply."""

import re
from typing import Any

import numpy as np
import pandas as pd

Rng = np.random.Generator
KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
HOMOGLYPHS = {"0": "O", "1": "l", "2": "Z", "5": "S", "8": "B"}
# Conversion factors for kilo, inch, pound and mile, in both directions.
UNIT_FACTORS = [factor**power for factor in (1000, 2.54, 2.2046, 1.609) for power in (1, -1)]


def choose_random(options: Any, rng: Rng) -> Any:
    return options[rng.integers(len(options))]


def shift_decimal_point(value: float, rng: Rng) -> float:
    return float(f"{value * choose_random([10, 10, 0.1, 0.1, 100, 0.01], rng):.12g}")


def change_unit(value: float, rng: Rng) -> float:
    factor = choose_random(UNIT_FACTORS, rng)
    return _round_like(value, value * factor) or float(f"{value * factor:.12g}")


def perturb_value(value: Any, rng: Rng) -> Any:
    """Change `value` so little that it stays plausible and only a rule can detect the error."""
    sign = choose_random([-1, 1], rng)
    if isinstance(value, pd.Timestamp):
        return value + pd.Timedelta(days=sign * int(rng.integers(1, 10)))
    perturbed = _round_like(value, value * (1 + sign * rng.uniform(0.05, 0.3)))
    return perturbed if perturbed != value else value + 1


def swap_digits(value: Any, rng: Rng) -> Any:
    if isinstance(value, pd.Timestamp):
        return value.replace(month=value.day, day=value.month) if value.day <= 12 else value
    text = value if isinstance(value, str) else _format_number(value)
    indices = [match.start() for match in re.finditer(r"(\d)(?=\d)(?!\1)", text)]
    if not indices:
        return value
    swapped = _transpose_characters(text, choose_random(indices, rng))
    return swapped if isinstance(value, str) else type(value)(swapped)


def add_typo(value: str, rng: Rng) -> str:
    indices = [index for index, letter in enumerate(value) if letter.isalpha()]
    if len(indices) < 3:
        return value
    index = choose_random(indices[1:], rng)
    before, letter, after = value[:index], value[index], value[index + 1 :]
    return choose_random(
        [
            before + after,
            before + letter * 2 + after,
            _transpose_characters(value, index - 1),
            _substitute_adjacent_key(value, index),
        ],
        rng,
    )


def vary_spelling(value: str, rng: Rng) -> str:
    variants = [value.upper(), value.lower(), value.title(), value.replace(" ", "-"), re.sub(r"[-_]", " ", value)]
    if len(value) > 6:
        variants.append(value[:4].rstrip() + ".")
    return choose_random([variant for variant in variants if variant != value] or [value], rng)


def break_pattern(value: str, rng: Rng) -> str:
    digits = [index for index, letter in enumerate(value) if letter.isdigit()]
    if not digits:
        return value
    index = choose_random(digits, rng)
    replacement = choose_random(["", value[index] * 2, HOMOGLYPHS.get(value[index], "x")], rng)
    return choose_random([value[:index] + replacement + value[index + 1 :]] * 3 + [re.sub(r"\W", "", value)], rng)


def choose_placeholder(value: Any, rng: Rng) -> Any:
    if isinstance(value, pd.Timestamp):
        return pd.Timestamp(choose_random(["1900-01-01", "1970-01-01"], rng), tz=value.tz)
    return choose_random(["unknown", "xxx", "TBD"] if isinstance(value, str) else [0, -1, 999, 9999, -999], rng)


def add_text(value: float, rng: Rng) -> str:
    text = _format_number(value)
    return choose_random([f"about {text}", f"{text} approx", f"{text}x", "see note", "tbc"], rng)


def _format_number(number: float) -> str:
    return str(number) if isinstance(number, int) else np.format_float_positional(number, trim="-")


def _round_like(template: float, number: float) -> float:
    """Round `number` to as many decimals as `template` has."""
    return round(number, len(_format_number(template).partition(".")[2]))


def _transpose_characters(text: str, index: int) -> str:
    return text[:index] + text[index + 1] + text[index] + text[index + 2 :]


def _substitute_adjacent_key(text: str, index: int) -> str:
    letter = text[index].lower()
    row = next((row for row in KEYBOARD_ROWS if letter in row), None)
    neighbour = "e" if row is None else row[abs(row.index(letter) - 1)]
    return text[:index] + (neighbour.upper() if text[index].isupper() else neighbour) + text[index + 1 :]
