"""Reading, checking and setting the shardings of JAX arrays."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .._core.arguments import Sizes
from .._core.errors import ShardingError
from .._core.sharding import Layout
from .arrays import is_eager

OutSharding: TypeAlias = NamedSharding | PartitionSpec | None


def as_sharding(out_sharding: Any) -> OutSharding:
    if out_sharding is None or isinstance(out_sharding, NamedSharding | PartitionSpec):
        return out_sharding
    raise ShardingError(
        f"out_sharding must be a PartitionSpec or a NamedSharding, got {out_sharding!r}."
    )


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding in the type of `x`, if its mesh has explicit axes."""
    if not isinstance(x, jax.Array):
        return None
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def mesh_of(*arrays: Any) -> Any:
    """The mesh of the first array that is on one, or else the current one, which may be empty."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def layout_of(sharding: NamedSharding) -> Layout:
    return tuple(
        entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
        for entry in sharding.spec.partitions
    )


def with_layout(sharding: NamedSharding, layout: Sequence[tuple[Hashable, ...]]) -> NamedSharding:
    return sharding.update(spec=sharding.spec.update(partitions=[axes or None for axes in layout]))


def restricted(sharding: NamedSharding, mesh_axes: Sequence[Hashable]) -> NamedSharding:
    layout = [tuple(name for name in axes if name in mesh_axes) for axes in layout_of(sharding)]
    return with_layout(sharding, layout)


def resolve(out_sharding: OutSharding, shape: Sizes, *arrays: Any) -> NamedSharding | None:
    """`out_sharding` as a sharding on the arrays' mesh. It is refused unless it fits `shape`."""
    if out_sharding is None:
        return None
    if isinstance(out_sharding, NamedSharding):
        mesh, spec = out_sharding.mesh, out_sharding.spec
    else:
        mesh, spec = mesh_of(*arrays), out_sharding
    if mesh.empty:
        raise ShardingError(
            f"out_sharding={spec} needs a mesh, and the input is on none. "
            "Use jax.set_mesh(mesh), or pass a NamedSharding."
        )
    current = jax.sharding.get_abstract_mesh()
    if current.manual_axes and current.shape_tuple == mesh.shape_tuple:
        mesh = current  # inside shard_map, the same mesh has manual axes
    try:
        sharding = NamedSharding(mesh, spec)
        sharding.check_compatible_aval(shape)
        for size, names in zip(shape, layout_of(sharding), strict=False):
            parts = prod(
                mesh.shape[name] for name in names if name is not PartitionSpec.UNCONSTRAINED
            )
            if size % parts != 0:
                raise ShardingError(f"an axis of size {size} cannot be split into {parts} parts.")
    except Exception as error:  # JAX uses several types, some of them private
        raise ShardingError(
            f"out_sharding={spec} does not fit the shape {shape}: {error}"
        ) from None
    return sharding


def place(x: Any, sharding: NamedSharding) -> Any:
    """Explicit mesh axes go into the type; Auto ones are a constraint on the compiler."""
    mesh = sharding.mesh
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, restricted(sharding, mesh.explicit_axes))
    if mesh.auto_axes:
        x = lax.with_sharding_constraint(x, restricted(sharding, mesh.auto_axes))
    return x


def onto_mesh(x: Any, out_sharding: OutSharding) -> Any:
    """An executable has one set of devices, so an eager array is first copied to the mesh's."""
    if not isinstance(out_sharding, NamedSharding) or not isinstance(x, jax.Array):
        return x
    mesh = out_sharding.mesh
    if not is_eager(x) or isinstance(mesh, AbstractMesh) or getattr(x.sharding, "mesh", 0) == mesh:
        return x
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))


def split_along(x: Any, axes: Iterable[int]) -> list[Hashable]:
    """The explicit mesh axes that split any of these axes of `x` over more than one device."""
    sharding = explicit_sharding(x)
    if sharding is None:
        return []
    layout = layout_of(sharding)
    return [name for axis in axes for name in layout[axis] if sharding.mesh.shape[name] > 1]


def unsplit(sharding: NamedSharding, axes: Collection[int]) -> NamedSharding:
    layout = layout_of(sharding)
    return with_layout(sharding, [() if i in axes else names for i, names in enumerate(layout)])


def whole_along(x: Any, axes: Collection[int]) -> Any:
    """`x` with no explicit mesh axis on any of these axes."""
    sharding = explicit_sharding(x)
    if sharding is None or not any(layout_of(sharding)[axis] for axis in axes):
        return x
    return jax.sharding.reshard(x, unsplit(sharding, axes))


def gradient_sharding(x: Any) -> NamedSharding | None:
    """A gradient is sharded like its input, and is never `unreduced`."""
    sharding = explicit_sharding(x)
    return sharding and sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def summed_over_devices(x: Any) -> Any:
    """Finish the sum of an `unreduced` array, whose devices each hold one term of it."""
    sharding = explicit_sharding(x)
    if sharding is None or not sharding.spec.unreduced:
        return x
    spec = PartitionSpec(*sharding.spec.partitions, reduced=sharding.spec.reduced)
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def common_layout(
    arrays: Sequence[Any], labels: Sequence[Sequence[Hashable]]
) -> tuple[dict[Hashable, tuple[Hashable, ...]], bool]:
    """The mesh axes of each labelled axis, and whether resharding to them moves no data.

    No data moves if each device only has to slice the shard that it has.
    """
    mesh_axes_of: dict[Hashable, tuple[Hashable, ...]] = {}
    is_free = True
    for x, own in zip(arrays, labels, strict=True):
        sharding = explicit_sharding(x)
        for label, names in zip(own, layout_of(sharding), strict=True) if sharding else ():
            if label is None:  # an axis of size 1 that is paired with no other
                continue
            coarser, finer = sorted([mesh_axes_of.get(label, ()), names], key=len)
            taken = {
                name for other in mesh_axes_of if other != label for name in mesh_axes_of[other]
            }
            if finer[: len(coarser)] == coarser and taken.isdisjoint(finer):
                mesh_axes_of[label] = finer
            else:
                is_free = False
    return mesh_axes_of, is_free


def sharded_alike(
    arrays: Sequence[Any], action: str, fix: str, labels: Sequence[Sequence[Hashable]] = ()
) -> list[Any]:
    """The arrays, all in the finest of their shardings. Axes pair by label, or else by position."""
    on_mesh = next(filter(None, map(explicit_sharding, arrays)), None)
    if on_mesh is None:
        return list(arrays)
    arrays = list(map(summed_over_devices, arrays))
    labels = labels or [range(x.ndim) for x in arrays]
    mesh_axes_of, is_free = common_layout(arrays, labels)
    if not is_free:
        raise conflict(action, arrays, fix)
    # An eager array that is on no mesh cannot be resharded, and JAX takes it as it is.
    return [
        jax.sharding.reshard(x, laid_out(on_mesh, mesh_axes_of, own))
        if own and (explicit_sharding(x) or not is_eager(arrays))
        else x
        for x, own in zip(arrays, labels, strict=True)
    ]


def laid_out(
    like: NamedSharding,
    mesh_axes_of: Mapping[Hashable, tuple[Hashable, ...]],
    labels: Sequence[Hashable],
) -> NamedSharding:
    return with_layout(
        like.update(spec=PartitionSpec()), [mesh_axes_of.get(key, ()) for key in labels]
    )


def conflict(action: str, arrays: Sequence[Any], fix: str) -> ShardingError:
    specs = " and ".join(repr(s.spec) for s in map(explicit_sharding, arrays) if s)
    return ShardingError(
        f"{action} would move data between devices: its operands are split as {specs}, which "
        f"puts one axis on different mesh axes, or two axes on one.\n  {fix}"
    )


def divides(sharding: NamedSharding, axis: int, size: int) -> bool:
    """Whether the mesh axes that split `axis` would divide a length of `size` evenly."""
    names = layout_of(sharding)[axis : axis + 1]
    return size % prod(sharding.mesh.shape.get(name, 1) for row in names for name in row) == 0


def must_move(call: str, sharding: NamedSharding, mesh_axis: Hashable, fix: str) -> ShardingError:
    array_axis = next(axis for axis, names in enumerate(layout_of(sharding)) if mesh_axis in names)
    return ShardingError(
        f"{call} would move data between devices:\n  array axis {array_axis} is split over mesh "
        f"axis {mesh_axis!r} (size {sharding.mesh.shape[mesh_axis]}), and no output axis can "
        f"keep that split.\n  Pass out_sharding={fix} (or another spec) to ask for the move."
    )
