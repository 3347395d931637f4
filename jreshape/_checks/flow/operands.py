"""The arrays that a `check_flow` pattern describes, with one axis for each name."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import islice, product
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

from ..._core.arguments import Sizes
from ..._core.binding import NamedSizes, bind_operands, check_inputs
from ..._core.errors import counted
from ..._core.parsing import (
    Side,
    end_span,
    error_at,
    parse_arrow,
    tokens_of,
    whole_span,
)
from ..._run.arrays import NumPyArray


class Operand(NamedTuple):
    """An input or a result, with one axis for each name in its pattern.

    Attributes:
        names: The name of each axis, or "" if it has none.
        groups: For each axis of the array itself, how many of these axes it holds.
    """

    label: str
    names: tuple[str, ...]
    shape: Sizes
    groups: Sizes

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.names, self.shape, strict=True))

    @property
    def array_shape(self) -> Sizes:
        sizes = iter(self.shape)
        return tuple(prod(islice(sizes, count)) for count in self.groups)

    def slices(self, box: Mapping[str, slice]) -> tuple[slice, ...]:
        """The index that takes these slices of the named axes."""
        return tuple(box.get(name, slice(None)) for name in self.names)

    def has(self, names: Sequence[str]) -> bool:
        return set(names) <= set(self.names)

    def spread(self, mask: NumPyArray, names: Sequence[str]) -> NumPyArray:
        """A mask or ids in this shape. Along an axis that this operand lacks, any True counts.

        Where it has a name twice, as pairs `t t` do, the mask must be True on both axes.
        """
        lacking = tuple(axis for axis, name in enumerate(names) if name not in self.names)
        mask = np.asarray(mask.any(lacking)) if lacking else mask
        places = [self.axes_of(name) for name in names if name in self.names]
        padded = mask.reshape(mask.shape + (1,) * (len(self.shape) - mask.ndim))
        placed = (np.moveaxis(padded, range(mask.ndim), axes) for axes in product(*places))
        return np.broadcast_to(reduce(np.logical_and, placed), self.shape)

    def axes_of(self, name: str) -> list[int]:
        return [axis for axis, other in enumerate(self.names) if other == name]

    def at(self, ranges: Sequence[range]) -> str:
        """Such as "x[b=0, t=4:8]"."""
        places = (
            f"{name}{'=' * bool(name)}{span.start}{f':{span.stop}' * (len(span) > 1)}"
            for name, span in zip(self.names, ranges, strict=True)
        )
        return f"{self.label}[{', '.join(places)}]" if ranges else self.label


def parse_flow(pattern: str, given: NamedSizes) -> tuple[list[Side], list[Side]]:
    """The sides of the inputs, and those of the results."""
    inputs, results = parse_arrow(pattern, ("_",))
    if not results:
        raise error_at(pattern, end_span(pattern), "the arrow is missing: write `x -> result`.")
    check_inputs(pattern, inputs + results, inputs + results, given)
    return inputs, results


def operands(
    pattern: str, sides: list[Side], arrays: object, what: str, given: NamedSizes
) -> list[Operand]:
    """Each array is read alone, since a function may resize an axis that keeps its name."""
    shapes = [(keystr(path), x.shape) for path, x in jax.tree.leaves_with_path(arrays)]
    if what == "result" and len(sides) == 1 and [x.is_ellipsis for x in sides[0]] == [True]:
        sides = sides * len(shapes)  # A gradient has an array for each weight.
    if len(sides) != len(shapes):
        rule = (
            f"the pattern describes {counted(len(sides), 'array')} for {what}, which has "
            f"{len(shapes)}. Write one operand for each array, between commas"
        )
        rule += ", or `-> ...` for a gradient." if what == "result" else "."
        raise error_at(pattern, whole_span(pattern), rule)
    found = []
    for side, (key, shape) in zip(sides, shapes, strict=True):
        label = what if len(sides) == 1 else what + key
        (written_out,), _, sizes = bind_operands(pattern, {label: (side, shape)}, given)
        tokens = tokens_of(written_out)
        names = tuple(token.name for token in tokens)
        groups = tuple(len(axis.tokens) for axis in written_out)
        found.append(Operand(label, names, tuple(sizes[token.key] for token in tokens), groups))
    return found


def renamed_axis_hint(name: str, inputs: list[Operand], results: list[Operand]) -> str:
    """A sentence for a result that lacks `name`, but has a new name for an axis of that size."""
    sizes = {x.sizes[name] for x in inputs if name in x.names}
    known = {"", *(other for x in inputs for other in x.names)}
    for result in results:
        for other, size in result.sizes.items():
            if other not in known and size in sizes:
                return f" If `{other}` of {result.label} is that axis, name it `{name}` too."
    return ""


def grouped_sizes(inputs: list[Operand], results: list[Side]) -> NamedSizes:
    """The sizes that the inputs give to names in the results' groups, which need them to split."""
    groups = [axis for side in results for axis in side if len(axis.tokens) > 1]
    names = {token.name for token in tokens_of(groups)} - {""}
    return tuple((name, size) for x in inputs for name, size in x.sizes.items() if name in names)
