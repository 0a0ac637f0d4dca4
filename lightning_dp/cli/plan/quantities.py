"""Read counts, sizes, speeds and times as people type them, and write them back."""

import math
import re

_NUMBER = r"(?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_QUANTITY = re.compile(rf"\s*(?P<number>(?:{_NUMBER})(?:[eE][+-]?\d+)?)\s*(?P<unit>[A-Za-z/]*)\s*")
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_COUNTS = {
    **{"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12},
    **{"million": 1e6, "billion": 1e9, "trillion": 1e12},
}
_SECONDS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "min": 60}


class PlanError(Exception):
    """Bad input. The message is all that the user needs."""


def _split(name: str, text: str, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text)
    if match is None and re.search(r"\d,\d", text):
        raise PlanError(f"{name} {text!r} is ambiguous. Write decimals with a point, as in {example}.")
    value = float(re.sub("[,_ ]", "", match["number"])) if match else 0
    if match is None or not 1e-12 < value < 1e24:
        raise _invalid(name, text, example)
    return value, match["unit"]


def _invalid(name: str, text: str, example: str) -> PlanError:
    return PlanError(f"{name} {text!r} is not valid. Give a value above zero, such as {example}.")


def _scale(prefix: str, binary: str) -> int:
    return (1024 if binary else 1000) ** _PREFIXES[prefix.lower()]


def number(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "25 or 0.5")
    if unit:
        raise _invalid(name, text, f"{example}, with no unit")
    return value


def whole_number(name: str, text: str) -> int:
    value, unit = _split(name, text, example := "8 or 4096")
    if unit or not value.is_integer() or re.search(r"\.\d{3}\s*$", text):  # 2.000 may mean thousands
        raise _invalid(name, text, f"{example}, in plain digits")
    return int(value)


def parameter_count(text: str) -> int:
    name, example = "The parameter count", "7B, 1.3e9 or 125,000,000"
    value, unit = _split(name, text, example)
    if unit.lower() not in _COUNTS:
        raise _invalid(name, text, example)
    count = round(value * _COUNTS[unit.lower()])
    if not 10**6 <= count <= 10**13:
        raise PlanError(f"{name} {text!r} means {count:,}. Give one from 1M to 10T, such as {example}.")
    return count


def memory_bytes(name: str, text: str) -> int:
    value, unit = _split(name, text, example := "80GB or 79.6GiB")
    if not unit:
        if 4096 < value < 1e9:  # such as the MiB that `nvidia-smi` prints
            raise PlanError(f"{name} {text!r} is ambiguous. Add its unit: MiB, GB or B.")
        return math.ceil(value if value >= 1e9 else value * 1e9)
    match = re.fullmatch(r"(?:([kmgtp])(i?))?(?:b|bytes?)?", unit.lower())
    if match is None:
        raise _invalid(name, text, example)
    return math.ceil(value * _scale(match[1] or "", match[2]))


def bytes_a_second(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "100Gbit/s or 12.5GB/s")
    match = re.fullmatch(r"(?:([kmgt])(i?))?(bits?|bytes?|be|b|)(/s|/sec|ps|)", unit, re.IGNORECASE)
    if match is None:
        raise _invalid(name, text, example)
    prefix, binary, base, rate = match.groups("")
    # The case of a lone B counts only where the writer has minded case; "gbps" is always bits.
    bits = base.lower() in ("bit", "bits", "be") or (base == "b" and (rate == "ps" or not prefix.islower()))
    in_bytes = base.lower().startswith("byte") or (base == "B" and rate.islower())
    if not (bits or in_bytes):
        amount = f"{value:g}{prefix.upper() or 'G'}"
        raise PlanError(
            f"{name} {text!r} is ambiguous. Write {amount}bit/s for bits or {amount}B/s for bytes."
        )
    return value * _scale(prefix, binary) / (8 if bits else 1)


def seconds(name: str, text: str) -> float:
    value, unit = _split(name, text, example := "1.5s or 500ms")
    if unit.lower() not in _SECONDS:
        raise _invalid(name, text, example)
    return value * _SECONDS[unit.lower()]


def _scaled(value: float, units: list[str]) -> str:
    value = float(f"{value:.3g}")
    power = min(int(math.log10(max(value, 1))) // 3, len(units) - 1)
    return f"{value / 1000**power:g}{units[power]}"


def show_bytes(value: float) -> str:
    return _scaled(value, [" B", " kB", " MB", " GB", " TB", " PB"]) if value else "0"


def show_count(value: float) -> str:
    return _scaled(value, ["", "k", "M", "B", "T"])


def show_speed(value: float) -> str:
    return _scaled(8 * value, [" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"])


def show_seconds(value: float) -> str:
    return _scaled(1000 * value, [" ms", " s"])


def first_line(error: BaseException) -> str:
    """One that ends in a colon is joined to the next."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
    return f"{type(error).__name__}: {line}".rstrip(".: ")
