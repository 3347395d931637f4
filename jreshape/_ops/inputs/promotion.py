"""The dtype that joined arrays share, and whether their values survive in it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import Array, is_tracer, namespace
from ..._run.dtypes import DType
from ..._run.raising import raise_unless


def common_dtype(arrays: Sequence[Array], verb: str) -> DType:
    try:
        with jax.numpy_dtype_promotion("standard"):
            return namespace(*arrays).result_type(*arrays)
    except (TypeError, ValueError):
        listed = " and ".join(dict.fromkeys(str(x.dtype) for x in arrays))
        raise ShapeError(
            f"cannot {verb} {listed}: no dtype holds them all. Convert them to one with .astype."
        ) from None


def check_nothing_is_lost(
    arrays: Sequence[Array], names: Iterable[str], verb: str, given: Sequence[object] = ()
) -> None:
    """Refuse arrays whose promotion would round or wrap an integer, or overflow a float.

    Known values are checked directly. A traced array is refused if any value of its dtype could
    change. `given` has the user's original items: a Python number is known even if `jit` has turned
    its array into a tracer.
    """
    if len({x.dtype for x in arrays}) <= 1:
        return
    common = common_dtype(arrays, verb)
    for x, name, source in zip(arrays, names, given or arrays, strict=False):
        dtype, may_round = x.dtype, jnp.issubdtype(x.dtype, jnp.inexact)
        if holds_every_value(common, dtype):
            continue
        if not is_known(x):
            x = _values_of(source, x)
        if is_known(x) and fits(x, common, may_round):
            continue
        why = ", and it is traced, so its values cannot be checked"
        if is_known(x):
            why = f", such as {np.asarray(x).item()}" if x.size == 1 else ""
        option = ", or pass dtype= if you mean it" * (verb == "pack")
        raise ShapeError(
            f"cannot {verb} {name}: {common}, the dtype that the arrays share, does not hold every "
            f"{dtype}{why}. Keep it apart, or convert it first{option}."
        )


def with_traced_numbers_converted(
    arrays: list[Array], given: Sequence[object], verb: str
) -> list[Array]:
    """A Python number that was passed to `jit` takes the common dtype, as it would eagerly.

    It arrives as a weakly typed tracer, so its value is checked when the program runs.
    """
    if len({x.dtype for x in arrays}) <= 1:
        return arrays
    common = common_dtype(arrays, verb)

    def refuse() -> NoReturn:
        raise ShapeError(
            f"cannot {verb} a number that {common}, the dtype that the arrays share, does not "
            "hold. Keep it apart, or convert it first."
        )

    def convert(x: Any, source: object) -> Array:
        if is_known(source) or x.ndim or not x.weak_type or holds_every_value(common, x.dtype):
            return x
        may_round = jnp.issubdtype(x.dtype, jnp.inexact)
        return converted(checked_at_run_time(x, common, may_round, refuse), common)

    return list(map(convert, arrays, given))


def checked_at_run_time(
    x: jax.Array, dtype: DType, may_round: bool, refuse: Callable[[], NoReturn]
) -> jax.Array:
    """`x`, after a check in the program that calls `refuse` if `dtype` does not hold its values."""
    is_valid = raise_unless(survives(jax.lax.stop_gradient(x), dtype, may_round).all(), refuse)
    return jnp.where(is_valid, x, jnp.zeros_like(x))


def _values_of(source: object, traced: Array) -> Array:
    """The concrete values of `source` if it has any, and else the tracer that was made from it."""
    if isinstance(source, jax.Array):
        return source
    is_on_host = isinstance(source, int | float | complex | np.generic | np.ndarray | list | tuple)
    if is_on_host and all(map(is_known, jax.tree.leaves(source))):
        return np.asarray(source)
    return traced


def is_known(x: object) -> bool:
    return not is_tracer(x)


def fits(x: Array, dtype: DType, may_round: bool = False) -> bool:
    """Whether the known values of `x` are the same in `dtype`."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # `shard_map` cannot evaluate at trace time.
        x = np.asarray(x)
    with jax.ensure_compile_time_eval():
        return bool(survives(x, dtype, may_round).all())


@jax.numpy_dtype_promotion("standard")
def survives(x: Array, dtype: DType, may_round: bool) -> Array:
    """Whether each value is the same in `dtype`."""
    xp, there = namespace(x), converted(x, dtype)
    is_kind = partial(jnp.issubdtype, dtype)
    if may_round and is_kind(jnp.inexact):
        lost = (xp.isfinite(x) & ~xp.isfinite(there)) | (xp.isnan(there) & ~xp.isnan(x))
        return ~(lost if is_kind(jnp.complexfloating) else lost | (xp.imag(x) != 0))
    # A round trip alone misses two cases. A cast that wraps restores the value, but has the wrong
    # sign in between. A cast that saturates restores the largest integer, which was rounded up.
    kept = (converted(there, x.dtype) == x) & ((xp.real(there) < 0) == (xp.real(x) < 0))
    for whole, rounded in ((x, there), (there, x)):
        if jnp.issubdtype(whole.dtype, jnp.integer) and jnp.issubdtype(rounded.dtype, jnp.inexact):
            wide = xp.real(rounded)
            wide = wide.astype("float32") if wide.dtype.itemsize < 4 else wide
            kept &= wide < float(jnp.iinfo(whole.dtype).max + 1)
    return kept | ((x != x) & (there != there))


def converted(x: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)


def holds_every_value(common: DType, dtype: DType) -> bool:
    """Whether `common` holds every value of `dtype`. A float may be rounded, but not overflow."""
    if not (jnp.issubdtype(dtype, jnp.number) and jnp.issubdtype(common, jnp.number)):
        return True
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.finfo(common).maxexp >= jnp.finfo(dtype).maxexp
    if jnp.issubdtype(common, jnp.integer):
        wide, narrow = jnp.iinfo(common), jnp.iinfo(dtype)
        return wide.min <= narrow.min and narrow.max <= wide.max
    return jnp.iinfo(dtype).max <= 2 ** (jnp.finfo(common).nmant + 1)
