"""Which sharding a reshape can keep without communication.

Write an element's flat row-major index as a mixed-radix number. Each mesh axis that shards the
array is one digit of it. The reshape needs no communication exactly when each such digit fits
inside an output axis, and either leads that axis or directly follows another such digit. Checking
this takes the same time for any number of devices.
"""

from collections.abc import Hashable, Iterable, Mapping
from math import prod
from typing import TypeAlias

from .arguments import Sizes

Layout: TypeAlias = tuple[tuple[Hashable, ...], ...]  # the mesh axes on each array axis


def reshape_layout(
    source: Sizes, layout: Layout, target: Sizes, mesh: Mapping[Hashable, int]
) -> tuple[Layout, list[Hashable]]:
    """The output's layout, and the mesh axes that it cannot keep without moving data."""
    empty = 0 in source
    if empty:  # No data can move. Replace each 0 by a size that every mesh axis divides.
        devices = prod(mesh.values())
        source, target = (tuple(size or devices for size in shape) for shape in (source, target))
    starts = [prod(target[:axis]) for axis in range(len(target))]
    placed: list[tuple[Hashable, ...]] = [()] * len(target)
    shards = [1] * len(target)
    blocked = []
    for array_axis, mesh_axes in enumerate(layout):
        place = prod(source[:array_axis])
        for mesh_axis in mesh_axes:
            count = mesh[mesh_axis]
            candidates = [
                axis
                for axis, size in enumerate(target)
                if starts[axis] * shards[axis] == place and size % (shards[axis] * count) == 0
            ]
            if candidates:
                # Only a mesh axis of size 1 can have several candidates. Prefer an axis that, like
                # its input axis, is or is not of size 1, and then an unsharded one.
                is_unit = source[array_axis] == 1
                chosen = min(
                    candidates, key=lambda a: ((target[a] == 1) != is_unit, bool(placed[a]))
                )
                placed[chosen] += (mesh_axis,)
                shards[chosen] *= count
            elif count > 1 and not empty:
                blocked.append(mesh_axis)
            place *= count
    return tuple(placed), blocked


def spread_layout(
    shape: Sizes, layout: Layout, unused: Iterable[Hashable], mesh: Mapping[Hashable, int]
) -> Layout:
    """`layout`, with each `unused` mesh axis added to the first array axis that it divides."""
    spread = list(layout)
    for mesh_axis in unused:
        for axis, size in enumerate(shape):
            if size != 0 and size % prod(mesh[name] for name in (*spread[axis], mesh_axis)) == 0:
                spread[axis] += (mesh_axis,)
                break
    return tuple(spread)
