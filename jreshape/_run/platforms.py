"""Code that depends on the platform. It runs while tracing, so it must not start a backend."""

import os
import re
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
from jax import lax

from .._core.provenance import auditing
from .placement import mesh_of
from .plain import is_plain

Function: TypeAlias = Callable[[jax.Array], jax.Array]
Platform: TypeAlias = Literal["cpu", "cuda"]


def with_cpu_workaround(workaround: Function, otherwise: Function, x: jax.Array) -> jax.Array:
    """Work around a bug of XLA's CPU backend. A plain program does so on every platform."""
    if auditing.get():
        return otherwise(x)
    if is_plain():
        return workaround(x)
    return lax.platform_dependent(x, cpu=workaround, default=otherwise)


def cannot_be_sharded_on_cpu(x: jax.Array) -> bool:
    """A tracer does not show what XLA will shard, so this is sure only with one CPU device."""
    return _cpu_devices() <= 1 and not jax.distributed.is_initialized() and mesh_of(x).empty


def _cpu_devices() -> int:
    """How many CPU devices the process has asked for. `jax.devices` would start the backend."""
    flags = re.findall(r"xla_force_host_platform_device_count=(\d+)", os.getenv("XLA_FLAGS", ""))
    configured: int = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined, unused-ignore]
    return max([configured, *map(int, flags)])
