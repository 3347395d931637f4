"""Whatever comes in is not changed in silence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from jreshape.nnx import Flatten

from ..support import assert_same, counting


class Pair(NamedTuple):
    first: object
    second: object


def test_only_a_list_is_stacked():
    ints, floats = np.arange(6).reshape(2, 3), counting((2, 3))
    for pair in ((ints, floats), Pair(ints, floats)):
        result = jrs.rearrange(pair, "a b -> b a")
        assert type(result) is type(pair)
        jax.tree.map(assert_same, tuple(result), (ints.T, floats.T))
    assert jrs.rearrange([ints, ints], "k a b -> (k a) b").shape == (4, 3)
    assert_same(jrs.flatten(((1, 2), [3, np.int64(4)])), np.arange(1, 5))
    assert_same(jrs.flatten(jrs.Shape((2, 3))), np.array([2, 3]))
    assert jrs.flatten(Pair(1, 2.0)).second.shape == (1,)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jrs.pack([x, jnp.ones(2, int)], "*")[0],
        lambda x: jrs.pack({"a": x, "b": jnp.ones(2, int)}, "*")[0],
        lambda x: jrs.flatten([x, jnp.ones(2, int)]),
        lambda x: jrs.flatten([x.tolist(), jnp.ones(2, int)]),
        lambda x: jrs.flatten(x, out_sharding=jax.P()),
        lambda x: jrs.unpack(x, [(2,)], "*", out_sharding=jax.P())[0],
        lambda x: jrs.einsum(x, jnp.ones(2, int), "a, a -> a"),
        lambda x: jrs.reshape_dynamic(x, [2], bound=(2,), out_sharding=jax.P()).data,
    ],
)
def test_a_wide_integer_is_never_cut_on_its_way_into_jax(call):
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert call(np.array([7, 1]))[0] == 7
        with pytest.raises(jrs.ShapeError, match=r"1099511627776.*does not fit int32"):
            call(np.array([2**40, 1]))


def test_a_wide_float_may_be_rounded_but_may_not_overflow():
    assert jrs.flatten([np.array([0.1, np.inf]), jnp.ones(2)])[0] == np.float32(0.1)
    with pytest.raises(jrs.ShapeError, match="does not fit float32"):
        jrs.flatten([np.array([1e300, 0]), jnp.ones(2)])


MASKED = np.ma.masked_equal(counting((2, 3)), 4)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: jrs.rearrange(x, "a b -> (b a)"),
        lambda x: jrs.reshape(x, -1, copy=True),
        lambda x: jrs.reshape_dynamic(x, [3, 2]),
        lambda x: jrs.repeat(x, "a b -> (a 2) b"),
        lambda x: jrs.broadcast_to(x, (2, 2, 3)),
        lambda x: jrs.flatten([x, x]),
        lambda x: jrs.pack([x, np.zeros(2, "float32")], "a *")[0],
        lambda x: jrs.pack({"x": x}, "a *")[0],
        lambda x: jrs.unpack(x, [(1,), (2,)], "a *")[1],
        lambda x: jrs.windows(x, 2),
        lambda x: jrs.unflatten(x, 1, (-1, 2), remainder=jrs.Pad(9)),
        lambda x: jrs.unflatten(x, 1, (-1, 5), remainder=jrs.Pad(mode="wrap")),
        lambda x: jrs.unflatten(x, 1, (-1, 2), remainder="drop"),
    ],
)
def test_a_mask_moves_with_its_data(move):
    result = move(MASKED)
    assert_same(result.data, move(MASKED.data))
    assert_same(np.ma.getmaskarray(result), result.data == 4)


def test_a_reduction_skips_what_is_masked():
    assert jrs.reduce(MASKED, "a b -> a", "sum").tolist() == [3, 8]
    pooled = jrs.reduce(MASKED, "a (b 2) -> a b", "mean", remainder="pad")
    assert pooled.tolist() == [[0.5, 2], [3, 5]]
    assert jrs.reduce(MASKED[1, 1:2], "a -> 1", "max").mask.tolist() == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda: jrs.flatten([MASKED, jnp.ones((2, 3))]),
        lambda: jrs.pack([MASKED, jnp.ones(2)], "a *"),
        lambda: jrs.einsum(MASKED, "a b -> a"),
        lambda: jrs.plan.reduce((2, 3), "a b -> a", "max").backward(np.ones(2), MASKED),
        lambda: jrs.plan.windows((4,), 3).undo(MASKED),
        lambda: jrs.check_backward(jnp.sin, jnp.multiply, MASKED),
        lambda: jrs.reshape_dynamic(MASKED, [6], bound=(8,)),
        lambda: jrs.Bounded.pad(MASKED, (4, 4)),
    ],
)
def test_where_a_mask_cannot_be_kept_it_is_refused(call):
    with pytest.raises(jrs.ShapeError, match=r"masked array.*filled"):
        call()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_an_array():
    x = counting((2, 6))
    for function in (
        jrs.flatten,
        Flatten(last=2),
        jrs.plan.flatten((2, 6)),
        lambda x: jrs.reshape(x, (2, 3, 2)),
        lambda x: jrs.reshape_dynamic(x, [12]),
        lambda x: jrs.reduce(x, "a (b 2) -> b", "max"),
        lambda x: jrs.pack([x, x], "*")[0],
    ):
        assert_same(function(np.matrix(x)), function(x))


@pytest.mark.parametrize("pattern", ["a b -> a b k", "a b -> (a k) b", "a b -> b (k a)"])
def test_a_numpy_repeat_owns_its_memory(pattern):
    x = counting((2, 3))
    plan = jrs.plan.repeat(x.shape, pattern, k=1)
    for result in (plan(x), plan.then(jrs.plan.unflatten(plan.output_shape, 0, (1, -1)))(x)):
        assert result.flags.writeable and not np.shares_memory(result, x)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", ">f4", "U3", object])
def test_a_numpy_repeat_of_several_axes_keeps_the_dtype_and_the_mask(dtype):
    data = np.arange(6).reshape(3, 2).astype(dtype).T
    x = np.ma.masked_array(data, np.eye(2, 3, dtype=bool))
    y = jrs.repeat(x, "h w -> n (h p) (q w)", n=2, p=3, q=4)
    expected = x[None][[0, 0]][:, np.arange(6) // 3][:, :, np.arange(12) % 3]
    assert y.dtype == x.dtype and y.flags.c_contiguous
    assert np.array_equal(y.data, expected.data) and np.array_equal(y.mask, expected.mask)


def test_a_numpy_repeat_stores_nothing_for_an_empty_or_an_impossible_result():
    assert jrs.repeat(np.ones(1), "a -> n a r", n=0, r=2**50).shape == (0, 1, 2**50)
    with pytest.raises(jrs.ShapeError):
        jrs.repeat(np.ones(1), "a -> a r", r=2**62)


def test_copy_true_never_returns_the_inputs_buffer():
    x = jnp.asarray(counting((2, 3)))
    with jax.disable_jit():
        plain = jrs.reshape(x, (2, 3), copy=True)
    mapped = jax.vmap(lambda row: jrs.reshape(row, 3, copy=True))(x)
    differentiated = jax.jvp(lambda x: jrs.reshape(x, (2, 3), copy=True), (x,), (x,))[0]
    for result in (plain, mapped, differentiated, jrs.reshape(x, (2, 3), copy=True)):
        assert result.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
        assert_same(result, x)


@pytest.mark.parametrize(
    "call",
    [
        jrs.flatten,
        Flatten(),
        jrs.plan.flatten((4,)),
        jrs.batch_apply(jnp.sin, 1),
        lambda x: jrs.rearrange({"tokens": x}, "... -> ..."),
        lambda x: jrs.windows([x], 2),
        lambda x: jrs.merge_batch(x, 1),
        lambda x: jrs.pack([x], "*"),
        lambda x: jrs.pack(x, "*"),
        lambda x: jrs.einsum(x, "a -> a"),
    ],
)
def test_a_verb_that_is_given_a_bounded_says_what_to_do(call):
    with pytest.raises(jrs.ShapeError, match=r"reshape_dynamic.*x\.data.*unpad"):
        call(jrs.Bounded.pad(np.ones(3), (4,)))


def test_a_python_number_beside_numpy_arrays_stays_in_numpy():
    fine = np.array(1 + 1e-12)
    assert_same(jrs.einsum(fine, 0.1, ", ->"), fine * 0.1)
    assert_same(jrs.flatten([fine, 0.1]), np.array([fine, 0.1]))
    assert jrs.unpack(*jrs.pack({"w": fine, "rate": 0.1}, "*"), "*") == {"w": fine, "rate": 0.1}
    assert_same(jrs.flatten({"steps": 2**40})["steps"], np.array([2**40]))


KEYS, FLOAT8 = jax.random.split(jax.random.key(0), 2), jnp.ones(2, "float8_e4m3fn")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrs.pack([2**40, jnp.array(1)], "*"), "does not fit int32"),
        (
            lambda: jrs.pack([jnp.array(2**32 - 1, "uint32"), jnp.array([1])], "*"),
            "operand 0: int32",
        ),
        (lambda: jrs.flatten([jnp.ones(1), jnp.array([2**24 + 1])]), "item 1: float32"),
        (lambda: jrs.pack({"w": np.array(0.1), "b": jnp.ones(1)}, "*"), "would be rounded"),
        (lambda: jrs.flatten([FLOAT8, jnp.ones(2)]), "no dtype holds"),
        (lambda: jrs.flatten([KEYS, jnp.ones(2)]), "no dtype holds"),
        (lambda: jrs.einsum(FLOAT8, jnp.ones(2), "a, a ->"), "no dtype holds"),
        (lambda: jrs.einsum(KEYS, "a ->"), "not numbers"),
        (lambda: jrs.reduce(KEYS, "a ->", "sum"), "not numbers"),
        (lambda: jrs.einsum(FLOAT8, "a ->", precision="best"), "precision must be"),
    ],
)
def test_values_that_cannot_meet_are_refused(call, message):
    with pytest.raises(jrs.ShapeError, match=message):
        call()
