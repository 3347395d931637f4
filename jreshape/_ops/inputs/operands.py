"""What counts as an array, and what as a pytree of arrays."""

import reprlib
from collections.abc import Iterable
from itertools import count
from math import inf
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._core.shape import Shape
from ..._run.arrays import Array, NumPyArray, namespace, to_jax
from ..._run.multi_array.parts import numpy_module_for
from ..._run.placement import sharded_alike
from ..bounded.container import Bounded
from .host_arrays import NUMBERS, is_list_of_numbers, to_host
from .promotion import check_nothing_is_lost, with_traced_numbers_converted
from .tensors import Tensor, is_tensor, refuse_tensor, tensor_to_numpy

jax.tree_util.register_static(Shape)
# A static pytree has no leaves, so without this `jnp.array(shape)` would give floats.
Shape.__jax_array__ = lambda self: jnp.array(tuple(self), int)  # type: ignore[attr-defined]

PYTHON_NUMBERS = frozenset((bool, int, float, complex))
_LARGEST = float(np.finfo(np.float32).max)
_NEVER_TREES = (np.ndarray, jax.Array, np.generic, Bounded, *NUMBERS)


def as_array(x: Any) -> Array:
    """`x` as a JAX or NumPy array. A list is stacked, and stays in NumPy unless it holds JAX."""
    if type(x) is np.ndarray or isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ndarray):
        return np.asarray(x) if isinstance(x, np.matrix) else x  # a matrix keeps two axes
    if isinstance(x, np.generic):
        return np.asarray(x)
    if isinstance(x, list) or is_list_of_numbers(x):
        return _stack(x)
    if isinstance(x, int | float | complex):
        # A number too large for 32 bits stays in NumPy. `to_jax` refuses it if it is needed in JAX.
        fits = -(2**31) <= x < 2**31 if isinstance(x, int) else not _LARGEST < abs(x) < inf
        return jnp.asarray(x) if fits else np.asarray(x)
    if getattr(x, "__jax_array__", None):  # an nnx.Param, for one
        return as_array(x.__jax_array__())
    if isinstance(x, Bounded):
        raise ShapeError(
            "expected an array, got a Bounded, whose padding would mix with its values. Reshape "
            "it with jrs.reshape_dynamic(x, shape, bound=...), pass x.data and x.mask alike, or "
            "call x.unpad() outside jit."
        )
    refuse_tensor(x)
    hint = " To stack arrays, put them in a list." * isinstance(x, tuple)
    raise ShapeError(
        f"expected a JAX or NumPy array, got the {type(x).__name__} {reprlib.repr(x)}.{hint}"
    )


def as_arrays(items: Iterable[Any]) -> list[Array]:
    """One call's operands as arrays. Python numbers go to NumPy if all the arrays are NumPy."""
    arrays: list[Any] = [
        x if type(x) is np.ndarray or type(x) in PYTHON_NUMBERS else as_array(x) for x in items
    ]
    numbers = [type(x) in PYTHON_NUMBERS for x in arrays]
    if not any(numbers):
        return arrays
    on_host = not all(numbers) and namespace(*arrays) is np
    return [np.asanyarray(x) if on_host else as_array(x) for x in arrays]


def is_tree(x: Any) -> bool:
    """Whether `x` is a pytree to map over, as opposed to a value that converts to one array."""
    if isinstance(x, _NEVER_TREES) or x is None or is_list_of_numbers(x):
        return False
    if isinstance(x, list):
        return any(map(is_tree, x))
    return not getattr(x, "__jax_array__", None) and not jax.tree_util.all_leaves([x])


def is_leaf(x: object) -> bool:
    """A `Bounded` is a pytree, but its parts only make sense together."""
    return isinstance(x, Bounded)


def stacked_tree(trees: list[Any]) -> Any:
    """Stack a list of pytrees of one structure, leaf by leaf."""
    structures: list[object] = [jax.tree.structure(tree, is_leaf) for tree in trees]
    for position, structure in enumerate(structures):
        if structure != structures[0]:
            raise ShapeError(
                f"cannot stack a list whose item 0 is {structures[0]} "
                f"and whose item {position} is {structure}."
            )
    return jax.tree.map(lambda *leaves: _stack(list(leaves)), *trees, is_leaf=is_leaf)


def ready_to_join(items: Iterable[Any], verb: str, noun: str = "operand") -> list[Array]:
    """Prepare items for joining: all JAX or all NumPy, and unchanged by their common dtype."""
    arrays = as_arrays(items := list(items))
    if namespace(*arrays) is not np and not all(isinstance(x, jax.Array) for x in arrays):
        arrays = list(map(to_jax, arrays))
    arrays = with_traced_numbers_converted(arrays, items, verb)
    check_nothing_is_lost(arrays, map(f"{noun} {{}}".format, count()), verb, items)
    return arrays


def asnumpy(x: Array | Tensor | None = None, *, tensor: Array | Tensor | None = None) -> NumPyArray:
    """`x` as a NumPy array on the host, as einops' function of this name gives it.

    Args:
        x: A JAX or NumPy array, or a PyTorch tensor. A tensor may need gradients, and keeps its
            dtype, even bfloat16. One on the CPU shares its memory with the result.
        tensor: einops' name for `x`.

    Raises:
        ShapeError: If `x` is not an array.
    """
    x = tensor if x is None else x
    if is_tensor(x):
        return tensor_to_numpy(x)
    return x if isinstance(x, np.ndarray) else to_host(x)


def _stack(items: list[Any] | tuple[Any, ...]) -> Array:
    if all(isinstance(item, NUMBERS) for item in items):
        return np.asarray(items)
    arrays = ready_to_join(items, "stack", "item")
    for position, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ShapeError(
                f"cannot stack a list whose item 0 has shape {arrays[0].shape} "
                f"and whose item {position} has shape {array.shape}."
            )
    if namespace(*arrays) is np:
        return numpy_module_for(arrays).stack(arrays)
    return jnp.stack(sharded_alike(arrays, "stacking this list", "First reshard its items alike."))
