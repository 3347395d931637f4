"""Canaries for what a check that raises from a callback uses of JAX's lowering and runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import dispatch

import jreshape as jrs
from jreshape._internals.callbacks import deferred_callback, raise_only_from_results

MESH = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))


def on_two_devices():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.device_put(np.ones(2, "float32"), jax.NamedSharding(mesh, jax.P()))


def known_when_lowered(around):
    """What the callback is told, where `around(callback)` is the program."""
    seen = []
    callback = deferred_callback(lambda x, on_host, **known: seen.append(known) or x)
    jax.jit(around(jax.jit(lambda x: callback(x, on_host=None)))).lower(on_two_devices())
    return seen[-1]


def test_a_lowering_rule_sees_its_devices():
    known = known_when_lowered(lambda callback: callback)
    assert known == {"device_count": 2, "may_diverge": False}, "see axis_context.num_devices"


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P()], ids=["varying", "the same"])
def test_a_lowering_rule_sees_the_control_flow_around_it(spec):
    def around(callback):
        branching = lambda x: lax.cond(x.sum() > 0, callback, jnp.sin, x)  # noqa: E731
        return jax.shard_map(branching, mesh=MESH, in_specs=spec, out_specs=spec)

    may_diverge = known_when_lowered(around)["may_diverge"]
    assert may_diverge == (spec != jax.P()), "see mlir.jaxpr_subcomp, and shard_map's parameters"


def test_only_marked_errors_are_kept_from_the_barrier():
    """If this fails, dispatch.RuntimeTokenSet has changed."""

    def fail(message):
        def on_host(_):
            raise RuntimeError(message)

        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.jit(lambda x: jax.pure_callback(on_host, x, x))(
                on_two_devices()
            ).block_until_ready()

    raise_only_from_results("first canary")
    fail("second canary")
    with pytest.raises((jax.errors.JaxRuntimeError, ExceptionGroup)):
        jax.effects_barrier()
    fail("first canary")
    jax.effects_barrier()


def test_jaxs_method_is_replaced_only_once_a_check_has_failed():
    raise_only_from_results.cache_clear()
    before, x = dispatch.RuntimeTokenSet.block_until_ready, on_two_devices()
    regroup = jax.jit(lambda x, shape: jrs.reshape_dynamic(x, shape, bound=(3,)).data)
    regroup(x, np.array([2])).block_until_ready()
    assert dispatch.RuntimeTokenSet.block_until_ready is before
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="while the program ran"):
        regroup(x, np.array([3])).block_until_ready()
    assert dispatch.RuntimeTokenSet.block_until_ready is not before
    jax.effects_barrier()
