"""A max or min that keeps a NaN, which XLA does not always do on the CPU."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._core.symbolic import surely_less
from .dtypes import accumulator, neutral_value
from .plain import is_plain
from .platforms import cannot_be_sharded_on_cpu, with_cpu_workaround

# `lax.reduce` or `lax.reduce_window`, as a function of the operand, initial value and operator.
Reducing: TypeAlias = Callable[[jax.Array, Any, Callable[[Any, Any], Any]], jax.Array]

EXTREMA = {"max": lax.max, "min": lax.min}
# These versions compute a large max or min with an outside library, which can ignore a NaN.
CPU_LOSES_NAN = jax.__version_info__ < (0, 12, 1)
_LEAST_FOR_LIBRARY = 4096  # elements


def extremum(reducing: Reducing, name: str, x: jax.Array) -> jax.Array:
    """The max or min of each group, which is NaN if the group holds one."""
    x = lax.convert_element_type(x, x.dtype)  # the result is not weakly typed
    start = np.array(neutral_value(name, x.dtype), x.dtype)

    def unchecked(x: jax.Array) -> jax.Array:
        return reducing(x, start, EXTREMA[name])

    def checked(x: jax.Array) -> jax.Array:
        has_nan = reducing((x != x).astype(np.float32), np.float32(-np.inf), lax.max) > 0
        return jnp.where(has_nan, np.array(np.nan, x.dtype), unchecked(x))

    def checked_if_any_nan(x: jax.Array) -> jax.Array:
        return lax.cond(jnp.isnan(x.sum(dtype=accumulator(x.dtype))), checked, unchecked, x)

    def without_library(x: jax.Array) -> jax.Array:
        """The library takes no custom operator. A small array needs this, as `vmap` may grow it."""
        return reducing(x, start, lambda a, b: lax.select(a != a, a, EXTREMA[name](a, b)))

    if not jnp.issubdtype(x.dtype, jnp.floating) or (is_plain() and not CPU_LOSES_NAN):
        return unchecked(x)
    # On every version, a max across CPU devices can lose a NaN too.
    if is_plain() or not cannot_be_sharded_on_cpu(x):
        return with_cpu_workaround(checked, unchecked, x)
    if not CPU_LOSES_NAN:
        return unchecked(x)
    is_small = surely_less(x.size, _LEAST_FOR_LIBRARY)
    return with_cpu_workaround(without_library if is_small else checked_if_any_nan, unchecked, x)
