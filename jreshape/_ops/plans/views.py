"""`copy=`: a result that shares its input's memory, or one that does not."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError, error_context
from ..._core.steps import Placement
from ..._run.arrays import Array, NumPyArray, is_eager
from .plan import Plan


def run_as_copy(plan: Plan, x: Array) -> Array:
    result = plan._run(x)
    if isinstance(result, np.ndarray):
        return result.copy() if np.may_share_memory(result, x) else result
    # A compiled call returns a new buffer, but a traced primitive may return its operand.
    was_compiled = is_eager(x) and not jax.config.jax_disable_jit  # type: ignore[attr-defined, unused-ignore]
    return result if was_compiled else jnp.copy(result)


def run_as_view(plan: Plan, x: Array) -> Array:
    if x.size == 0:  # there is no memory to share
        return plan._run(x)
    with error_context(f"cannot {plan} with copy=False"):
        if isinstance(plan._steps[-1], Placement):
            raise ShapeError("a view stays where its input is, so it takes no out_sharding.")
        if isinstance(x, np.ndarray):
            return _numpy_view(plan, x)
        if plan.moves_data:
            raise ShapeError("data must move, because JAX arrays are row-major.")
        # Under a transformation there is no buffer yet, and XLA decides what is shared.
        return _jax_view(plan, x) if is_eager(x) else plan._run(x)


def _numpy_view(plan: Plan, x: NumPyArray) -> Array:
    result = plan._run(x)
    if not np.may_share_memory(result, x):
        raise ShapeError(f"data must move, because the input's strides are {x.strides}.")
    return result


def _jax_view(plan: Plan, x: jax.Array) -> jax.Array:
    device: Any
    device, *others = x.sharding.device_set
    if others or device.platform != "cpu":
        where = f"{1 + len(others)} devices" if others else str(device)
        raise ShapeError(f"only an array on one CPU device can be shared, and this is on {where}.")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        raise ShapeError("key arrays cannot be shared. Reshape jax.random.key_data(x) instead.")
    if x.weak_type:
        raise ShapeError("a view cannot keep a weak type. Give the array a dtype when you make it.")
    placement = x.sharding if x.committed else None
    if isinstance(placement, jax.NamedSharding):
        placement = jax.eval_shape(plan._run, x).sharding.update(mesh=placement.mesh)
    # On the CPU, JAX and NumPy use each other's buffers. Nothing is transferred.
    with jax.transfer_guard("allow"), jax.default_device(device):
        buffer = np.asarray(x)
        result: jax.Array = jax.device_put(
            buffer.reshape(plan.output_shape), placement, may_alias=True
        )
        is_shared = np.may_share_memory(np.asarray(result), buffer)
    if not is_shared:
        raise ShapeError(f"JAX cannot share a buffer of dtype {x.dtype} in this memory layout.")
    return result
