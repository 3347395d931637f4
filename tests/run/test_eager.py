"""Every eager lowering gives the bits that the plain one gives."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jreshape as jrs
from jreshape._run import executables
from tests.run.support import assert_same_bits, random_bits
from tests.support import assert_same, counting, patterns, reshape_pairs

PATCHES = "b (h p) (w q) c -> b (h w) (p q c)"
DTYPES = ["uint8", "bfloat16", "float16", "float32", "complex64", "float8_e5m2"]


@settings(max_examples=12)
@given(patterns("rearrange"), st.sampled_from(DTYPES), st.sampled_from([1, 5, 16]))
def test_patterns_keep_every_bit(case, dtype, scale):
    shape, pattern, sizes = case
    sizes = sizes | {"a": sizes["a"] * scale}
    groups = pattern.split("->")[0].split(")")
    shape = tuple(n * scale ** ("a" in group) for n, group in zip(shape, groups, strict=False))
    plan, x = jrs.plan.rearrange(shape, pattern, **sizes), random_bits(shape, dtype)
    assert_same_bits(plan(jnp.asarray(x)), einops.rearrange(x, pattern, **sizes))


@settings(max_examples=8)
@given(reshape_pairs(), st.sampled_from("CF"), st.sampled_from(DTYPES))
def test_reshapes_keep_every_bit(shapes, order, dtype):
    plan, x = jrs.plan.reshape(*shapes, order=order), random_bits(shapes[0], dtype)
    assert_same_bits(plan(jnp.asarray(x)), x.reshape(shapes[1], order=order))


def on_auto_mesh(x):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    return jax.device_put(x, NamedSharding(mesh, P("x")))


@pytest.mark.parametrize(
    "make",
    [
        lambda shape: jnp.full(shape, 1.5),
        lambda shape: jax.device_put((counting(shape) % 7).astype(jnp.int4)),
        lambda shape: jnp.asarray(counting(shape) % 3 == 0),
        lambda shape: jax.random.wrap_key_data(counting((*shape, 2), np.uint32)),
        lambda shape: jnp.asarray(counting(shape)),
        lambda shape: jax.device_put(counting(shape), jax.devices()[3]),
        lambda shape: on_auto_mesh(counting(shape)),
    ],
    ids=["weak", "int4", "bool", "keys", "uncommitted", "committed", "sharded"],
)
def test_the_result_is_typed_and_placed_as_under_jit(make):
    x = make((2, 4, 4, 3))
    plan = jrs.plan.rearrange(x.shape, PATCHES, p=2, q=2)
    with jax.transfer_guard("disallow"):
        found, expected = plan(x), jax.jit(plan)(x)
    assert jax.typeof(found) == jax.typeof(expected)
    assert (found.sharding, found.committed) == (expected.sharding, expected.committed)
    words = jax.random.key_data if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray
    assert_same(words(found), words(expected))


def test_axes_are_not_merged_on_an_auto_mesh():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    x = jax.device_put(counting((3, 4, 6, 5, 3)), NamedSharding(mesh, P(None, "x")))
    assert jrs.rearrange(x, "a b c d e -> a b d (c e)").sharding.shard_shape((3, 4, 5, 18))[1] == 2


def test_a_wide_array_stays_wide_after_x64_is_turned_off():
    with jax.enable_x64():
        x = jnp.ones((2, 4, 4, 3), "float64")
    plan = jrs.plan.rearrange(x.shape, PATCHES, p=2, q=2)
    assert plan(x).dtype == jax.jit(plan)(x).dtype


def test_inside_jax_contexts():
    x = jnp.asarray(counting((2, 4, 4, 3)))
    plan = jrs.plan.rearrange(x.shape, PATCHES, p=2, q=2)
    for context in (
        jax.disable_jit,
        lambda: jax.set_mesh(jax.make_mesh((2,), ("x",))),
        lambda: jax.default_device(jax.devices()[2]),
    ):
        with context():
            found, expected = plan(x), jax.jit(plan)(x)
        assert_same(found, expected)
        assert found.sharding == expected.sharding


def test_caches_let_go_of_old_plans_and_hold_no_array():
    x = jnp.zeros((7, 11, 13))
    jrs.rearrange(x, "a b c -> c b a")
    plan, array = weakref.ref(jrs.plan.rearrange(x.shape, "a b c -> c b a")), weakref.ref(x)
    del x
    gc.collect()
    assert array() is None and plan() is not None
    for size in range(2000):
        jrs.rearrange(np.empty((size, 2)), "a b -> b a")
    assert plan() is None


def test_threads_share_the_caches_safely():
    def work(seed):
        for size in np.random.default_rng(seed).integers(1, 700, 300).tolist():
            x = counting((size, 6))
            if size % 100 == 0:
                x = jnp.asarray(x)
            y = jrs.rearrange(x, "a (b c) -> c a b", c=2)
            assert_same(y, np.asarray(x).reshape(size, 3, 2).transpose(2, 0, 1))
        return seed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_executables_are_bounded_and_come_back_when_needed(monkeypatch):
    monkeypatch.setattr(executables, "MOST_EXECUTABLES", 3)
    monkeypatch.setattr(executables, "_held", [])
    client = jax.devices()[0].client
    plans = [jrs.plan.flatten((size, 101)) for size in range(1, 5)]
    inputs = [
        (plan, jax.device_put(counting(plan.input_shape, dtype)))
        for plan in plans
        for dtype in ("int32", "float32")
    ]
    before, counts = client.live_executables(), []
    for plan, x in inputs * 2:
        assert_same(plan(x), np.ravel(x))
        counts.append(len(client.live_executables()) - len(before))
    assert max(counts) == 3


def test_the_executables_of_a_bare_gradient_are_bounded_too(monkeypatch):
    monkeypatch.setattr(executables, "MOST_EXECUTABLES", 4)
    monkeypatch.setattr(executables, "_held", [])
    client = jax.devices()[0].client
    before = client.live_executables()
    for width in (6, 9000, 9002):  # both with and without a fast path
        x = jax.device_put(counting((2, width)))
        y, backward = jax.vjp(lambda x: jrs.reduce(x, "b (t 2) -> b t", "max"), x)
        assert_same(np.asarray(backward(y)[0])[:, 1::2], y)
    del backward
    gc.collect()
    assert len(client.live_executables()) - len(before) <= 4


@pytest.mark.parametrize("dtype", [*DTYPES, "float8_e4m3fn"])
def test_numpy_windows_keep_every_bit_of_a_strided_array(dtype):
    x = random_bits((6, 22), dtype)[::-1, ::2]
    positions = np.arange(0, 8, 2)[:, None] + np.arange(5)
    assert_same_bits(jrs.windows(x, 5, stride=2), x[:, positions])


def test_overlapping_windows_of_keys_cannot_be_averaged():
    plan = jrs.plan.windows((5,), 3)
    with pytest.raises(jrs.ShapeError, match="random keys"):
        plan.undo(plan(jax.random.wrap_key_data(counting((5, 2), np.uint32))))
