"""Validate arguments in the forms that people type in Python and in YAML. Each check returns the value.

It also writes sizes for people to read.
"""

import math
import re
from collections.abc import Collection
from datetime import timedelta
from typing import Any, Literal

# LightningCLI checks a config against the annotations before any of our code runs, so they list the forms.
Count = int | float
"""A whole number, which may be written `1e5`."""
NoneWord = Literal["none", "None", "NONE"]
"""Spellings of None that YAML reads as strings."""

MOST_SECONDS = 1e9
_MAX_COUNT = 2**63 - 1
_MAX_EXACT_FLOAT = 1e15
_EXPONENT_FORM = re.compile(r"\d+(\.\d*)?[eE][+-]?\d+")  # PyYAML reads this form as a string


def optional(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "none" else value


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    for form in (value, optional(value)):
        for choice in choices:
            if type(form) is type(choice) and _in_lower_case(form) == _in_lower_case(choice):
                return choice
    raise _invalid(name, value, f"Choose from: {', '.join(map(repr, choices))}")


def flag(name: str, value: Any) -> bool:
    return one_of(name, value, (True, False))


def optional_flag(name: str, value: Any) -> bool | None:
    return one_of(name, value, (True, False, None))


def count(name: str, value: Any, least: int = 0, most: int = _MAX_COUNT) -> int:
    number = _as_number(value)
    if isinstance(number, float):
        most = min(most, int(_MAX_EXACT_FLOAT))
    if number is not None and number > most:
        raise _invalid(name, value, f"The limit is {most:,}")
    if number is None or not number >= least or number % 1:
        kind = "a positive integer: a whole number" if least else "a whole number"
        raise _invalid(name, value, f"Give {kind}, {least} or more")
    return int(number)


def optional_count(name: str, value: Any, least: int = 0) -> int | None:
    return None if optional(value) is None else count(name, value, least)


def positive(name: str, value: Any, unit: str, most: float) -> float:
    if (number := _as_number(value)) is None or not number > 0:
        raise _invalid(name, value, f"Give a positive number{unit and ' of '}{unit}")
    if number > most:
        raise _invalid(name, value, f"The limit is {most:,.0f}{unit and ' '}{unit}")
    return number


def fraction(name: str, value: Any) -> float:
    if (number := _as_number(value)) is None or not 0 <= number < 1:
        raise _invalid(name, value, "Give a number from 0 up to, but not, 1")
    return number


def duration(name: str, value: Any) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if (seconds := positive(name, seconds, "seconds", MOST_SECONDS)) < 1e-3:  # torch takes 0 ms for no limit
        raise _invalid(name, value, "Give at least 0.001 seconds")
    return timedelta(seconds=seconds)


def show_scaled(value: float, units: list[str]) -> str:
    value = float(f"{value:.3g}")
    power = min(int(math.log10(max(value, 1))) // 3, len(units) - 1)
    return f"{value / 1000**power:g}{units[power]}"


def show_bytes(value: float) -> str:
    return show_scaled(value, [" B", " kB", " MB", " GB", " TB", " PB"]) if value else "0"


def _as_number(value: Any) -> float | None:
    if isinstance(value, str) and _EXPONENT_FORM.fullmatch(value):
        return float(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _invalid(name: str, value: Any, advice: str) -> ValueError:
    return ValueError(f"`{name}={value!r}` is not valid. {advice}.")
