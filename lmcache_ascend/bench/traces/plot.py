"""Draws a sweep as an SVG line chart: hit rate against pool size."""

import itertools
import math
from html import escape

from lmcache_ascend.bench.traces.report import BELADY, NO_CONNECTOR, Sweep

_LEFT, _TOP, _RIGHT, _BOTTOM = 60, 30, 520, 330  # of the area inside the axes
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
_BOUND_STYLES = {BELADY: 'stroke="#000" stroke-dasharray="5 4"', NO_CONNECTOR: 'stroke="#999"'}


def draw(sweep: Sweep) -> str:
    """The pool's axis is logarithmic."""
    points = sorted(sweep.points, key=lambda point: point.pool_tokens)
    logs = [math.log(point.pool_tokens) for point in points]
    xs = [_LEFT + (_RIGHT - _LEFT) * (log - logs[0]) / (logs[-1] - logs[0] or 1) for log in logs]
    tenths = math.ceil(10 * max(s.hit_rate for point in points for s in point.scores)) or 1

    def y(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate * 10 / tenths

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(10, _TOP - 14, "Prompt tokens hit", "start"),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 42, "Pool size", "middle"),
        *(_text(x, _BOTTOM + 20, p.pool, "middle") for x, p in zip(xs, points, strict=True)),
    ]
    for rate in (tenth / 10 for tenth in range(tenths + 1)):
        parts.append(_line([(_LEFT, y(rate)), (_RIGHT, y(rate))], 'stroke="#ddd"'))
        parts.append(_text(_LEFT - 8, y(rate) + 4, f"{rate:.0%}", "end"))
    colours = itertools.cycle(_COLOURS)
    for row, scores in enumerate(zip(*(point.scores for point in points), strict=True)):
        name, legend_y = scores[0].name, _TOP + 22 * row
        style = _BOUND_STYLES.get(name) or f'stroke="{next(colours)}"'
        style += ' stroke-width="2"'
        parts.append(_line([(x, y(s.hit_rate)) for x, s in zip(xs, scores, strict=True)], style))
        parts.append(_line([(_RIGHT + 20, legend_y), (_RIGHT + 44, legend_y)], style))
        parts.append(_text(_RIGHT + 50, legend_y + 4, name, "start"))
    size = f'width="{_RIGHT + 330}" height="{_BOTTOM + 55}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(corners: list[tuple[float, float]], style: str) -> str:
    listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
    return f'<polyline points="{listed}" fill="none" {style}/>'
