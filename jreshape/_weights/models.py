"""A model as a list of leaves with keys, and putting arrays where its leaves are."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from .._core.errors import ShapeError
from .._run.arrays import Array, NumPyArray, is_tracer
from .dtypes import contiguous


@dataclass(eq=False)
class Leaf:
    """An array of a model. It has several keys if NNX modules share it."""

    keys: list[str]
    value: Any
    position: int

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def nbytes(self) -> int:
        return prod(self.value.shape) * self.value.dtype.itemsize

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.value, jax.ShapeDtypeStruct)


class Model:
    """Any pytree, taken apart.

    Attributes:
        weights: Its arrays, real or abstract, except for its random state.
        random_state: Its random keys, and the counts of NNX's streams.
    """

    def __init__(self, tree: Any) -> None:
        # As a pytree, an NNX model would lose what its modules share. So it goes through `split`.
        self._graph, shared = None, []
        modules = _flax_type("flax.nnx", "Pytree")
        items = jax.tree.leaves(tree, lambda x: isinstance(x, modules)) if modules else []
        if any(isinstance(item, modules) for item in items):
            nnx = sys.modules["flax.nnx"]
            shared = [list(map(_joined, paths)) for paths in nnx.find_duplicates(tree)]
            self._graph, state = nnx.split(tree)
            _refuse_static_arrays(nnx, tree, state)
            tree = state

        self._values, self._structure = jax.tree.flatten(tree)
        self.weights: list[Leaf] = []
        self.random_state: list[Leaf] = []
        streams = _flax_type("flax.nnx", "RngState")
        for position, (key, box, value) in enumerate(_named_leaves(tree)):
            if is_tracer(value):
                raise ShapeError(f"{key} is traced. Load and save outside jit.")
            value = np.asarray(value) if isinstance(value, np.generic) else value
            if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
                is_random = isinstance(box, streams) or not isinstance(value.dtype, np.dtype)
                leaves = self.random_state if is_random else self.weights
                leaves.append(Leaf(_every_key(key, shared), value, position))
            elif value is tree or (hasattr(value, "shape") and hasattr(value, "dtype")):
                # It may well hold weights, so it cannot be passed over.
                raise ShapeError(
                    f"{key or 'the model'} is a {type(value).__name__}, and a model is a pytree "
                    "of JAX or NumPy arrays."
                )

    def with_arrays(self, arrays: Mapping[Leaf, Array]) -> Any:
        """A new model, with these arrays in place of those leaves."""
        values = list(self._values)
        for leaf, array in arrays.items():
            values[leaf.position] = array
        tree = jax.tree.unflatten(self._structure, values)
        return tree if self._graph is None else sys.modules["flax.nnx"].merge(self._graph, tree)


def _flax_type(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`. If Flax is not imported, nothing has the type."""
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()


def _refuse_static_arrays(nnx: Any, model: Any, state: Any) -> None:
    """Under `eval_shape`, NNX takes a bare `jnp` array for a static attribute."""
    leaves = {id(x): x for x in jax.tree.leaves(state)}
    # A real model may well have a `ShapeDtypeStruct` among its settings.
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves.values())
    static = [
        _joined(path)
        for path, x in nnx.iter_graph(model)
        if is_tracer(x) or (is_abstract and isinstance(x, jax.ShapeDtypeStruct))
        if id(x) not in leaves
    ]
    if static:
        raise ShapeError(
            f"{', '.join(static)} would stay abstract. Wrap such an array in nnx.Variable and give "
            "it a rule, or pass a real model."
        )


def _joined(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def _named_leaves(tree: Any) -> Iterator[tuple[str, Any, Any]]:
    """The key, box and value of each leaf. A key leaves out the `.value` of Flax's boxes."""
    boxes = _flax_type("flax.nnx", "Variable") + _flax_type("flax.core.meta", "AxisMetadata")
    for path, item in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, boxes)):
        inside = jax.tree.leaves_with_path(item) if isinstance(item, boxes) else [((), item)]
        for rest, value in inside:
            yield jax.tree_util.keystr((*path, *rest[1:]), simple=True, separator="."), item, value


def _every_key(key: str, shared: list[list[str]]) -> list[str]:
    """Each list in `shared` has the keys of one variable or module, with its own key first."""
    keys = [key]
    for first, *others in sorted(shared, key=lambda names: -len(names[0])):  # innermost first
        tails = [x.removeprefix(first) for x in keys if f"{x}.".startswith(f"{first}.")]
        keys += [other + tail for other in others for tail in tails]
    return keys


def current_mesh() -> Mesh:
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        raise ShapeError("this works on the host. Load and save outside jit.") from None


def sharding_of(leaf: Leaf) -> Sharding | None:
    """Where the leaf's array goes. With None it is not committed to a device."""
    value = leaf.value
    if isinstance(value, np.ndarray):
        return None
    if value.dtype != jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True):
        raise ShapeError(f"JAX has no {value.dtype} unless jax_enable_x64 is set")
    sharding = value.sharding if leaf.is_abstract or value.committed else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        if sharding.mesh.empty:
            return None
        mesh = current_mesh()  # `eval_shape` leaves out the devices
        if mesh.shape_tuple != sharding.mesh.shape_tuple:
            raise ShapeError(
                f"its mesh {dict(sharding.mesh.shape)} has no devices. Load inside "
                "`with jax.set_mesh(mesh):`"
            )
        sharding = sharding.update(mesh=mesh)
    if sharding is not None:
        try:
            sharding.shard_shape(value.shape)
        except (ValueError, IndexError, AssertionError):
            raise ShapeError(f"its shape {value.shape} does not divide by {sharding}") from None
    return sharding


def place(x: NumPyArray, leaf: Leaf, sharding: Sharding | None) -> Array:
    """`x` as the leaf's array. JAX reads a strided view much faster than NumPy would copy it."""
    if isinstance(leaf.value, np.ndarray):
        return contiguous(x)
    if sharding is None:
        return jax.device_put(x).block_until_ready()
    # Unlike `device_put`, this does not compare `x` between processes.
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__).block_until_ready()


def new_random_state(leaf: Leaf, number: int, sharding: Sharding | None) -> Array:
    """A count of zero, or keys that differ from those for any other `number`."""
    shape, dtype = leaf.value.shape, leaf.value.dtype
    if isinstance(dtype, np.dtype):
        return place(np.zeros(shape, dtype), leaf, sharding)

    keys = jax.random.split(jax.random.fold_in(jax.random.key(0, dtype=dtype), number), shape)
    return jax.device_put(keys, sharding)
