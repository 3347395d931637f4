"""A plan's picture, independent of the output format: rows of axes, joined by links."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from .factoring import Grouping, label
from .provenance import FactoredShape


class Box(NamedTuple):
    """One axis in a picture. `parts` labels the factors or padding that it is divided into."""

    label: str
    parts: tuple[str, ...]
    starts_an_array: bool = False  # true where one array ends and the next begins in a row


Part: TypeAlias = tuple[int, int]  # the index of a box in its row, and of a part in it


class Link(NamedTuple):
    """A factor's path between two rows. If one end is None, `note` says why, such as "max"."""

    factor: int
    above: Part | None
    below: Part | None
    note: str = ""
    is_padding: bool = False


class Stage(NamedTuple):
    """Two neighbouring rows of a picture, and the links between them."""

    above: tuple[Box, ...]
    below: tuple[Box, ...]
    links: tuple[Link, ...]

    def label_of(self, link: Link) -> str:
        row, part = (self.below, link.below) if link.below else (self.above, link.above)
        assert part is not None
        return row[part[0]].parts[part[1]]

    def upside_down(self) -> "Stage":
        links = (link._replace(above=link.below, below=link.above) for link in self.links)
        return Stage(self.below, self.above, tuple(links))


def boxes(shape: FactoredShape) -> tuple[Box, ...]:
    return tuple(Box(label(axis), tuple(label((factor,)) for factor in axis)) for axis in shape)


def parts(side: Grouping) -> dict[int, Part]:
    """Where each factor is drawn."""
    return {f: (box, part) for box, axis in enumerate(side) for part, f in enumerate(axis)}


def axis_by_axis(above: FactoredShape, below: FactoredShape, sources: Iterable[int]) -> Stage:
    """A link to each axis below, from the axis above that it comes from."""
    links = (Link(axis, (source, 0), (axis, 0)) for axis, source in enumerate(sources))
    return Stage(boxes(above), boxes(below), tuple(links))
