"""Line and bar charts as inline SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

Points = Sequence[tuple[int, float]]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 24, 12, 44
_WIDE, _BAR, _LONGEST_LABEL = 1080, 26, 44


def lines(series: Mapping[str, Points], ideal: Points, spell: Callable[[float], str], title: str) -> str:
    """Ranks go along a logarithmic axis. Throughput that spans a wide range gets one too."""
    points = [point for line in (*series.values(), ideal) for point in line]
    counts, values = sorted({ranks for ranks, _ in points}), [value for _, value in points]
    is_wide = min(values) > 0 and max(values) > 20 * min(values)
    ticks = _decades(min(values), max(values)) if is_wide else _ticks(max(values))
    scale: Callable[[float], float] = math.log if is_wide else float

    def x(ranks: int) -> float:
        share = math.log(ranks / counts[0]) / math.log(counts[-1] / counts[0]) if len(counts) > 1 else 0.5
        return _LEFT + 12 + share * (_WIDTH - _LEFT - _RIGHT - 12)

    def y(value: float) -> float:
        share = (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))
        return _HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP)

    def polyline(line: Points, style: str) -> str:
        return (
            f'<polyline points="{" ".join(f"{x(r):.1f},{y(v):.1f}" for r, v in line)}" fill="none" {style}/>'
        )

    parts = [_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, "Ranks", "middle")]
    for tick in ticks:
        parts.append(_rule(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)))
        parts.append(_text(_LEFT - 8, y(tick) + 4, spell(tick), "end"))
    last_label = -math.inf
    for ranks in counts:
        if x(ranks) - last_label > 30:
            parts.append(_text(last_label := x(ranks), _HEIGHT - _BOTTOM + 18, f"{ranks:,}", "middle"))
    parts.append(polyline(ideal, 'stroke="#888" stroke-dasharray="2 4" stroke-width="1.5"'))
    for number, (name, line) in enumerate(series.items()):
        dashes = ' stroke-dasharray="8 4"' * (number >= len(COLOURS))
        parts.append(polyline(line, f'stroke="{colour(number)}" stroke-width="2"{dashes}'))
        parts += [
            f'<circle cx="{x(ranks):.1f}" cy="{y(value):.1f}" r="4" fill="{colour(number)}">'
            f"<title>{escape(f'{name}, {ranks}: {spell(value)}')}</title></circle>"
            for ranks, value in line
        ]
    return _svg(_WIDTH, _HEIGHT, title, parts)


def stacked_bars(
    bars: Sequence[tuple[str, Mapping[str, float], str]], spell: Callable[[float], str], title: str
) -> str:
    """Each bar has a label, its parts by name, and a remark for its end."""
    left = 16 + 7 * min(_LONGEST_LABEL, max(len(label) for label, _, _ in bars))
    ticks, bottom = _ticks(max(sum(parts.values()) for _, parts, _ in bars)), _BAR * len(bars) + 4
    unit = (_WIDE - left - 170) / ticks[-1]
    shapes = []
    for tick in ticks:
        shapes.append(_rule(left + tick * unit, 0, left + tick * unit, bottom))
        shapes.append(_text(left + tick * unit, bottom + 16, spell(tick), "middle"))
    for row, (label, parts, remark) in enumerate(bars):
        start, top = float(left), _BAR * row + 4
        short = label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]
        shapes.append(_text(left - 8, top + 14, short, "end"))
        for number, (name, value) in enumerate(parts.items()):
            shapes.append(
                f'<rect x="{start:.1f}" y="{top}" width="{value * unit:.1f}" height="{_BAR - 7}" '
                f'fill="{colour(number)}"><title>{escape(f"{name}: {spell(value)}")}</title></rect>'
            )
            start += value * unit
        shapes.append(_text(start + 6, top + 14, remark, "start"))
    return _svg(_WIDE, bottom + 24, title, shapes)


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _ticks(highest: float) -> list[float]:
    """Round values from zero to at least `highest`."""
    highest = highest or 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 6 * power * factor >= highest)
    return [step * number for number in range(math.ceil(highest / step - 1e-9) + 1)]


def _decades(lowest: float, highest: float) -> list[float]:
    return [10.0**n for n in range(math.floor(math.log10(lowest)), math.ceil(math.log10(highest)) + 1)]


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, content: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(content)}</text>'


def _svg(width: int, height: int, title: str, parts: list[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
