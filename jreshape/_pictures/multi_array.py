"""The picture of a verb of several arrays: operands side by side above, and results below."""

from collections.abc import Hashable, Sequence
from itertools import chain

from .._core.diagram import Box, Link, Part, Stage, boxes, parts
from .._core.multi_array.program import Contraction, MultiArrayProgram, Split
from .._core.provenance import FactoredShape
from .._core.steps import Regrouping, Steps


def multi_array_stage(program: MultiArrayProgram) -> Stage:
    if isinstance(operation := program.operation, Contraction):
        return _contraction(program, operation)
    if isinstance(operation, Split):
        return _parts(program.input_factors[0], _regroupings(program.results), operation.axis)
    swapped = [step.swapped() for step in _regroupings(program.operands)]
    return _parts(program.output_factors[0], swapped, operation.axis).upside_down()


def _contraction(program: MultiArrayProgram, operation: Contraction) -> Stage:
    """The picture of an einsum, with one colour for each name."""
    (result,), above = _regroupings(program.results), _Row()
    below = {operation.result[factor]: part for factor, part in parts(result.target).items()}
    colours: dict[Hashable, int] = {}
    links = []
    for step, names in zip(_regroupings(program.operands), operation.operands, strict=True):
        for factor, part in above.add(step.input_factors, parts(step.source)).items():
            name = names[factor]
            colour = colours.setdefault(name, len(colours))
            links.append(Link(colour, part, below.get(name), "" if name in below else "sum"))
    return Stage(tuple(above.boxes), boxes(result.output_factors), tuple(links))


def _parts(whole: FactoredShape, steps: Sequence[Regrouping], axis: int) -> Stage:
    """The picture of a split: the whole above, with its sum divided into terms, and parts below."""
    above, below = list(boxes(whole)), _Row()
    terms = [boxes(step.input_factors)[axis].parts or ("1",) for step in steps]
    above[axis] = above[axis]._replace(parts=tuple(chain(*terms)))
    colours: dict[Hashable, int] = {}
    links = []
    for term, step in enumerate(steps):
        first = sum(map(len, terms[:term]))
        places = parts(step.source).items()
        starts = {f: (box, part + first * (box == axis)) for f, (box, part) in places}
        ends = below.add(step.output_factors, parts(step.target))
        if not step.source[axis]:  # a term that is 1 has no factor
            links.append(Link(-1 - term, (axis, first), None, f"part {term}", is_padding=True))
        for factor in starts | ends:
            start, end = starts.get(factor), ends.get(factor)
            colour = colours.setdefault(step.names[factor] or start or end, len(colours))
            links.append(Link(colour, start, end, "" if start and end else "repeat"))
    return Stage(tuple(above), tuple(below.boxes), tuple(links))


class _Row:
    def __init__(self) -> None:
        self.boxes: list[Box] = []

    def add(self, shape: FactoredShape, places: dict[int, Part]) -> dict[int, Part]:
        """Append an array's boxes, and return `places` counted from the start of the row."""
        first = len(self.boxes)
        for axis, box in enumerate(boxes(shape)):
            self.boxes.append(box._replace(starts_an_array=axis == 0 < first))
        return {factor: (first + box, part) for factor, (box, part) in places.items()}


def _regroupings(sequences: Sequence[Steps]) -> list[Regrouping]:
    return [step for steps in sequences for step in steps if isinstance(step, Regrouping)]
