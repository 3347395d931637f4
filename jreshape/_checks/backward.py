"""`check_backward`: a handwritten rule against JAX's own gradient."""

from collections.abc import Callable
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arguments import as_integer
from .._core.errors import ShapeError, counted
from .._ops.inputs.host_arrays import to_host
from .._ops.inputs.operands import as_array, is_tree
from .._run.arrays import Array, NumPyArray, to_jax

_PyTree: TypeAlias = Any


@overload
def check_backward(
    forward: Callable[[jax.Array], Array],
    backward: Callable[[jax.Array, jax.Array], Array],
    x: Array,
    *,
    trials: int = 3,
    seed: int = 0,
    tolerance: float | None = None,
) -> float: ...
@overload
def check_backward(
    forward: Callable[[_PyTree], _PyTree],
    backward: Callable[[_PyTree, _PyTree], _PyTree],
    x: _PyTree,
    *,
    trials: int = 3,
    seed: int = 0,
    tolerance: float | None = None,
) -> float: ...
def check_backward(
    forward: Callable[[_PyTree], _PyTree],
    backward: Callable[[_PyTree, _PyTree], _PyTree],
    x: _PyTree,
    *,
    trials: int = 3,
    seed: int = 0,
    tolerance: float | None = None,
) -> float:
    """Compare `backward(g, x)` with the gradient of `forward` at `x`, for random `g`.

    If `x` spans several processes, each of them must call this with the same seed.

    Args:
        forward: A function of one argument, which JAX can differentiate. It gives an array, or a
            tuple or other pytree of them.
        backward: The rule to check. It takes a gradient for the result of `forward`, and `x`.
        x: The floating or complex input at which to compare: an array, or a pytree of them.
        trials: How many random gradients to try.
        seed: The seed for those gradients.
        tolerance: The largest difference to allow. By default it follows the dtype.

    Returns:
        The largest difference, as a fraction of the largest entry of JAX's gradient
        for that array.

    Raises:
        AssertionError: If the rule's result has the wrong shape, or is past the tolerance.
        ShapeError: If the input or the output is neither floating nor complex.

    >>> plan = jrs.plan.reshape((2, 3), (3, 2), order="F")
    >>> jrs.check_backward(plan, plan.backward, jnp.ones((2, 3)))
    0.0
    """
    is_one_array = not is_tree(x)
    x = as_array(x) if is_one_array else jax.tree.map(as_array, x)
    x = jax.tree.map(to_jax, x)
    epsilon = _epsilon(x, "input")
    y, pull_back = jax.vjp(forward, x)
    epsilon = max(epsilon, _epsilon(y, "output"))
    tolerance = epsilon ** (2 / 3) if tolerance is None else tolerance
    random = np.random.default_rng(seed)

    def noise_like(y: jax.Array) -> jax.Array:
        noise: NumPyArray = random.standard_normal(y.shape)
        if jnp.iscomplexobj(y):
            noise = noise + 1j * random.standard_normal(y.shape)
        return jnp.zeros_like(y) + np.asarray(noise, y.dtype)  # the sum takes the sharding of y

    worst = 0.0
    for _ in range(as_integer(trials, "trials", 1)):
        g = jax.tree.map(noise_like, y)
        found = [backward(g, x)] if is_one_array else jax.tree.leaves(backward(g, x))
        expected = jax.tree.leaves_with_path(pull_back(g)[0])
        if len(found) != len(expected):
            raise AssertionError(
                f"the backward rule returned {counted(len(found), 'array')}; "
                f"the input has {len(expected)}."
            )
        for ours, (path, theirs) in zip(found, expected, strict=True):
            rule = "the backward rule" + f" for x{jax.tree_util.keystr(path)}" * bool(path)
            worst = max(worst, _difference(rule, ours, theirs, tolerance))
    return worst


def _epsilon(tree: _PyTree, role: str) -> float:
    """That of the coarsest dtype among the arrays."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(tree)]
    others = [str(dtype) for dtype in dtypes if not jnp.issubdtype(dtype, jnp.inexact)]
    if others or not dtypes:
        got = ", ".join(others) or "no array"
        raise ShapeError(f"check_backward needs a floating or complex {role}, got {got}.")
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)


def _difference(rule: str, found: Array, expected: Array, tolerance: float) -> float:
    if np.shape(found) != expected.shape:
        raise AssertionError(
            f"{rule} returned shape {np.shape(found)}; the input's is {expected.shape}."
        )
    found, expected = to_host(found), to_host(expected)
    if expected.size == 0:
        return 0.0
    scale = np.abs(expected.astype(complex)).max() or 1.0
    with np.errstate(invalid="ignore"):
        errors = np.abs(found.astype(complex) - expected.astype(complex)) / scale
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    if not errors[index] <= tolerance:  # true of NaN too
        raise AssertionError(
            f"{rule} disagrees with jax.grad at index {index}: it gives {found[index]}, "
            f"and jax.grad gives {expected[index]} (tolerance {tolerance:.1e})."
        )
    return float(errors[index])
