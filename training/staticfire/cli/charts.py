"""Line charts as SVG that needs no script, style sheet or font from anywhere."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 560, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 544, 40, 246
_MOST_POINTS = 400


@dataclass(frozen=True)
class Line:
    label: str
    color: str
    points: Sequence[Point]
    dashed: bool = False


@dataclass(frozen=True)
class Mark:
    label: str
    color: str
    x: float


def chart(title: str, x_label: str, lines: Sequence[Line], marks: Sequence[Mark] = (), from_zero: bool = False) -> str:
    lines = [line for line in lines if line.points]
    height = _HEIGHT + 18 * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12" fill="#333">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="14" font-weight="600">{escape(title)}</text>',
    ]
    if not lines:
        return "".join([*parts, f'<text x="{_LEFT}" y="140" fill="#666">Nothing recorded.</text></svg>'])

    thinned = [_thin(line.points) for line in lines]
    xs, ys = zip(*(point for points in thinned for point in points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(xs)), _ticks(0 if from_zero else min(ys), max(ys))
    to_x, to_y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {to_y(tick)}H{_RIGHT}" stroke="#e6e6e6"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{to_y(tick) + 4}" text-anchor="end">{_number(tick)}</text>')
    parts += [f'<text x="{to_x(x)}" y="{_BOTTOM + 17}" text-anchor="middle">{_number(x)}</text>' for x in x_ticks]
    parts.append(f'<text x="{_RIGHT}" y="{_BOTTOM + 35}" text-anchor="end" fill="#666">{escape(x_label)}</text>')
    for mark in marks:
        x = to_x(min(mark.x, x_ticks[-1]))  # a pause can come after the last logged step
        parts.append(
            f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="{mark.color}" stroke-dasharray="2 3" '
            f'stroke-width="1.5" opacity=".7"><title>{escape(mark.label)}</title></path>'
        )
    for index, (line, points) in enumerate(zip(lines, thinned, strict=True)):
        stroke = f'fill="none" stroke="{line.color}" stroke-width="2"' + ' stroke-dasharray="6 4"' * line.dashed
        parts.append(f'<polyline points="{" ".join(f"{to_x(x)},{to_y(y)}" for x, y in points)}" {stroke}/>')
        for x, y in points if len(points) <= 20 else []:
            fill = "#fff" if line.dashed else line.color
            parts.append(
                f'<circle cx="{to_x(x)}" cy="{to_y(y)}" r="3" fill="{fill}" stroke="{line.color}">'
                f"<title>{_number(y)} at {_number(x)}</title></circle>"
            )
        y = _HEIGHT - 4 + 18 * index
        parts.append(f'<path d="M{_LEFT} {y - 4}h26" {stroke}/>')
        parts.append(f'<text x="{_LEFT + 34}" y="{y}">{escape(line.label)}: {_number(line.points[-1][1])}</text>')
    return "".join([*parts, "</svg>"])


def _thin(points: Sequence[Point]) -> list[Point]:
    """Means of neighbours, so that a long run's page stays small."""
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 6)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(ticks: list[float], start: int, end: int) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
