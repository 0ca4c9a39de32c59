"""Draws an outline as one page, with no script and nothing to fetch."""

import statistics
from collections.abc import Sequence
from html import escape
from textwrap import wrap

from pumice.cli.outline import Box

_WIDTH, _GAP, _LINE, _CHARACTERS = 300, 28, 15, 42
_LEGEND = {
    "input": "input or output",
    "gpu": "one GPU kernel, with the operators fused into it",
    "cpu": "runs in PyTorch on the CPU",
}
_STYLE = """
body { font: 14px system-ui, sans-serif; color: #1b1f24; background: #fff; margin: 24px }
span { border: 1px solid #57606a; border-radius: 6px; padding: 3px 8px; margin-right: 8px }
svg { font: 11px ui-monospace, monospace; margin-top: 24px; overflow: visible }
rect { stroke: #57606a; rx: 6px } path { fill: none; stroke: #8c959f; marker-end: url(#tip) }
.input, .output { fill: #eaeef2; background: #eaeef2 } .gpu { fill: #ddf4ff; background: #ddf4ff }
.cpu { fill: #ffd8b5; background: #ffd8b5; stroke-dasharray: 5 3; border-style: dashed }
text:first-of-type { font-weight: bold }
"""


def page(title: str, boxes: Sequence[Box]) -> str:
    corners = _layout(boxes)
    width = max((x + _WIDTH for x, _ in corners.values()), default=0) + 3 * _GAP
    height = max((y + _height(box) for box, (_, y) in corners.items()), default=0) + 1
    edges = [_edge(source, corners[source], corners[box]) for box in boxes for source in box.sources]
    legend = "".join(f'<span class="{kind}">{text}</span>' for kind, text in _LEGEND.items())
    tip = '<marker id="tip" refX="6" refY="3" markerWidth="7" markerHeight="6" orient="auto">'
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
            f"<style>{_STYLE}</style><h1>{escape(title)}</h1><p>{legend}</p>",
            f'<svg width="{width}" height="{height}">',
            f'{tip}<polygon points="0,0 6,3 0,6" fill="#57606a"/></marker>',
            *edges,
            *(_drawn(box, *corners[box]) for box in boxes),
            "</svg></html>\n",
        ]
    )


def _layout(boxes: Sequence[Box]) -> dict[Box, tuple[int, int]]:
    """Each box goes in the row below its last source, as near to under its sources as there is room."""
    depths: dict[Box, int] = {}
    rows: dict[int, list[Box]] = {}
    for box in boxes:
        depths[box] = max((depths[source] + 1 for source in box.sources), default=0)
        rows.setdefault(depths[box], []).append(box)
    corners: dict[Box, tuple[int, int]] = {}
    top = 0
    for _, row in sorted(rows.items()):
        row.sort(key=lambda box: statistics.fmean([corners[source][0] for source in box.sources] or [0]))
        corners |= {box: (column * (_WIDTH + 2 * _GAP), top) for column, box in enumerate(row)}
        top += max(map(_height, row)) + _GAP
    return corners


def _text(box: Box) -> list[str]:
    return [part for line in (box.title, *box.lines) for part in wrap(line, _CHARACTERS)]


def _height(box: Box) -> int:
    return _LINE * len(_text(box)) + 10


def _drawn(box: Box, x: int, y: int) -> str:
    lines = (f'<text x="8" y="{_LINE * at + 16}">{escape(line)}</text>' for at, line in enumerate(_text(box)))
    frame = f'<rect class="{box.kind}" width="{_WIDTH}" height="{_height(box)}"/>'
    return f'<g transform="translate({x} {y})">{frame}{"".join(lines)}</g>'


def _edge(source: Box, start: tuple[int, int], end: tuple[int, int]) -> str:
    (x, y), (to_x, to_y) = (start[0], start[1] + _height(source)), end
    if to_y - y < 2 * _GAP + _LINE:
        x, to_x = x + _WIDTH // 2, to_x + _WIDTH // 2
        return f'<path d="M{x} {y}C{x} {to_y} {to_x} {y} {to_x} {to_y}"/>'
    # It skips rows, so it runs beside them.
    x, to_x, y, to_y = x + _WIDTH, to_x + _WIDTH, y - 8, to_y + 8
    side = max(x, to_x) + min(_GAP + (to_y - y) // 16, 2 * _GAP + 10)
    return f'<path d="M{x} {y}C{side} {y} {side} {to_y} {to_x} {to_y}"/>'
