"""The one cached executable behind an eager call, and its two faster forms for one CPU device.

Neither is used under a user's `jit`: a layout constraint cannot be exported, and it gathers
on an Auto mesh. docs/performance.md has the reasons for each rule.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding, SingleDeviceSharding

from ..algebra.admit import Sizes
from ..algebra.lowering import as_transpose
from ..algebra.symbolic import is_symbolic
from . import host
from .emit import run_jax
from .inputs import Array
from .placement import resolve

if TYPE_CHECKING:
    from .plans import Plan

TUNED_ELEMENTS = 512  # below this, dispatch is all the cost
HOST_BYTES = 32 * 2**20  # from here malloc maps fresh pages, and page faults are most of the cost
HOST_RUN_BYTES = 8  # NumPy is slow to move shorter runs


def executable(plan: "Plan") -> Callable[[Array], jax.Array]:
    # The functions hold a copy of the plan: a cycle would keep evicted executables alive.
    plain = jax.jit(partial(run_jax, replace(plan)))
    if isinstance(plan.out_sharding, NamedSharding):
        return partial(_onto_mesh, plain, replace(plan, out_sharding=None), plan.out_sharding)
    size = plan.input_shape.size
    is_tunable = plan.out_sharding is None and plan.reduction is None and not is_symbolic(size)
    transpose = is_tunable and size >= TUNED_ELEMENTS and as_transpose(plan.steps)
    return _tuned(plain, *transpose, plan.output_shape) if transpose else plain


def _tuned(
    plain: Callable[[Array], jax.Array], shape: Sizes, axes: Sizes, output_shape: Sizes
) -> Callable[[Array], jax.Array]:
    pinned = jax.jit(partial(_pinned_transpose, shape, axes, output_shape))
    on_device = pinned if len(axes) > 1 else plain
    run_length = shape[-1] if axes[-1] == len(axes) - 1 else 0
    size = prod(shape)

    def run(x: Array) -> jax.Array:
        sharding, dtype = getattr(x, "sharding", None), x.dtype
        if type(sharding) is not SingleDeviceSharding or not _has_plain_bytes(dtype):
            return plain(x)
        (device,) = sharding.device_set
        if device.platform != "cpu":
            return plain(x)
        is_large = size * dtype.itemsize >= HOST_BYTES
        if not is_large or run_length * dtype.itemsize < HOST_RUN_BYTES:
            return on_device(x)
        if x.weak_type or not jax.sharding.get_abstract_mesh().empty:
            return on_device(x)
        copy = host.transposed_copy(host.borrow(x), shape, axes).reshape(output_shape)
        return host.adopt(copy, device, sharding if x.committed else None)

    return run


def _pinned_transpose(shape: Sizes, axes: Sizes, output_shape: Sizes, x: Array) -> jax.Array:
    """Left alone, XLA fuses the last reshape in, and then divides to find every element."""
    moved = lax.transpose(lax.reshape(x, shape), axes)
    return lax.reshape(with_layout_constraint(moved, Layout(tuple(range(len(axes))))), output_shape)


@lru_cache(maxsize=64)
def _has_plain_bytes(dtype: Any) -> bool:
    """False for keys, and for types such as int4 that XLA packs."""
    return isinstance(dtype, np.dtype) and jax.dtypes.itemsize_bits(dtype) >= 8


def _onto_mesh(
    plain: Callable[[Array], jax.Array], unplaced: "Plan", wanted: NamedSharding, x: Array
) -> jax.Array:
    if isinstance(wanted.mesh, jax.sharding.AbstractMesh):
        return plain(x)
    if getattr(getattr(x, "sharding", None), "mesh", None) == wanted.mesh:
        return plain(x)
    # One executable cannot span two sets of devices.
    return jax.device_put(unplaced.run(x), resolve(wanted, unplaced.output_shape))
