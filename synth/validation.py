"""Validation of option values."""

from collections.abc import Iterable


def match_choice(name: str, options: Iterable[str], parameter_name: str) -> str:
    """Return the member of `options` that equals `name`, ignoring case, or raise `ValueError`."""
    by_lowercase = {option.lower(): option for option in options}
    if str(name).lower() not in by_lowercase:
        raise ValueError(f"Unknown {parameter_name} {name!r}. Choose from {', '.join(by_lowercase.values())}.")
    return by_lowercase[name.lower()]


def check_fraction(value: float, parameter_name: str) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{parameter_name} must be at least 0 and below 1, not {value}.")


def check_minimum(value: float, minimum: float, parameter_name: str) -> None:
    if not minimum <= value < float("inf"):
        raise ValueError(f"{parameter_name} must be at least {minimum}, not {value}.")
