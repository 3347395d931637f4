"""A plan as SVG: the input's axes above, the output's below, a ribbon for each factor."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import cycle

from .._core.diagram import Box, Part, Stage
from .text import printable

_COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2", "#edc948", "#9c755f")
_PADDING_COLOUR = "#999999"
_CHARACTER = 7.3  # the width of a character in the 12-pixel monospace font
_MARGIN, _GAP, _ARRAY_GAP, _BOX, _RIBBON, _TITLE = 14, 14, 36, 26, 104, 36

_Span = tuple[float, float]  # left edge and width


def stages_svg(title: str, stages: Sequence[Stage]) -> str:
    rows = [stages[0].above, *(stage.below for stage in stages)]
    # A row between two stages must have room for the parts of both.
    widths = [
        [max(map(_box_width, boxes)) for boxes in zip(row, again, strict=True)]
        for row, again in zip(rows, [*(stage.above for stage in stages), rows[-1]], strict=True)
    ]
    spans = list(map(_side_by_side, rows, widths))
    row_widths = [sum(row[-1]) if row else 0 for row in spans]
    width = max(*row_widths, len(title) * _CHARACTER) + 2 * _MARGIN
    spans = [
        [(left + (width - row_width) / 2, box_width) for left, box_width in row]
        for row, row_width in zip(spans, row_widths, strict=True)
    ]
    height = _TITLE + len(stages) * (_BOX + _RIBBON) + _BOX + _MARGIN
    ribbons, labels = [], [_text(width / 2, _TITLE / 2, title)]
    for number, (row, row_spans) in enumerate(zip(rows, spans, strict=True)):
        top = _TITLE + number * (_BOX + _RIBBON)
        labels += [_box(box, span, top) for box, span in zip(row, row_spans, strict=True)]
    for number, (stage, colours) in enumerate(zip(stages, _colours(stages), strict=True)):
        top = _TITLE + number * (_BOX + _RIBBON) + _BOX
        for link in stage.links:
            above = _part(link.above, stage.above, spans[number])
            below = _part(link.below, stage.below, spans[number + 1])
            colour = _PADDING_COLOUR if link.is_padding else colours[link.factor]
            ribbons.append(_ribbon(above, below, top, colour))
            if above and link.above:
                name = stage.above[link.above[0]].parts[link.above[1]]
                labels.append(_text(_centre(above), top + 11, name))
            if below:
                labels.append(_text(_centre(below), top + _RIBBON - 11, stage.label_of(link)))
            if link.note and (span := above or below):
                middle = top + _RIBBON / 2 + (4 if above else -4)
                labels.append(_text(_centre(span), middle, link.note))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="monospace" font-size="12" '
        f'text-anchor="middle"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(ribbons + list(dict.fromkeys(labels)))}</svg>"
    )


def _colours(stages: Sequence[Stage]) -> Iterator[dict[int, str]]:
    """Each stage's colour for each factor. An axis's first part inherits the axis's colour."""
    unused = cycle(_COLOURS)
    arriving: dict[Part | None, str] = {}
    for stage in stages:
        colours: dict[int, str] = {}
        for link in stage.links:
            if link.factor not in colours and not link.is_padding:
                colours[link.factor] = arriving.pop(link.above, "") or next(unused)
        yield colours
        real = [link for link in stage.links if link.below and not link.is_padding]
        boxes = [link.below[0] for link in real if link.below]
        arriving = {
            (box, 0): colours[link.factor]
            for box, link in zip(boxes, real, strict=True)
            if boxes.count(box) == 1
        }


def _box_width(box: Box) -> float:
    widest_part = max(map(len, box.parts), default=0)
    return max(len(box.label) + 2, len(box.parts) * max(widest_part + 2, 7), 4) * _CHARACTER


def _side_by_side(row: Sequence[Box], widths: Sequence[float]) -> list[_Span]:
    spans, left = [], 0.0
    for box, width in zip(row, widths, strict=True):
        left += _ARRAY_GAP * box.starts_an_array
        spans.append((left, width))
        left += width + _GAP
    return spans


def _part(part: Part | None, row: Sequence[Box], spans: Sequence[_Span]) -> _Span | None:
    """The parts of a box share its width equally."""
    if part is None:
        return None
    box, position = part
    left, width = spans[box]
    share = width / len(row[box].parts)
    return left + position * share, share


def _box(box: Box, span: _Span, top: float) -> str:
    return (
        f'<rect x="{span[0]:.1f}" y="{top}" width="{span[1]:.1f}" height="{_BOX}" rx="4" '
        f'fill="#f4f4f4" stroke="#444"/>{_text(_centre(span), top + _BOX / 2, box.label)}'
    )


def _ribbon(above: _Span | None, below: _Span | None, top: float, colour: str) -> str:
    """A band between two spans. If one is None, the band tapers to a point halfway."""
    start, stop = top, top + _RIBBON
    if above and not below:
        below, stop = (_centre(above), 4), top + _RIBBON / 2 - 6
    if below and not above:
        above, start = (_centre(below), 4), top + _RIBBON / 2 + 6
    assert above and below
    middle = (start + stop) / 2
    a, b, c, d = (f"{x:.1f}" for x in (above[0] + 2, below[0] + 2, sum(below) - 2, sum(above) - 2))
    return (
        f'<path d="M{a},{start} C{a},{middle} {b},{middle} {b},{stop} H{c} '
        f'C{c},{middle} {d},{middle} {d},{start} Z" fill="{colour}" fill-opacity="0.55"/>'
    )


def _centre(span: _Span) -> float:
    return span[0] + span[1] / 2


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}">{escape(printable(text))}</text>'
