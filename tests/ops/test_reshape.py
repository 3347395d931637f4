import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jreshape as jrs

from ..support import assert_same, counting, primitives, reshape_pairs, shapes_with_zeros


@settings(max_examples=50)
@given(reshape_pairs(), st.sampled_from([(), (2,), (0,), (2, 3)]), st.sampled_from("CF"))
def test_reshape_is_numpys_on_each_example(pair, batch, order):
    source, target = pair
    x = counting(batch + source)
    expected = np.empty(batch + target, x.dtype)
    for example in np.ndindex(batch):
        expected[example] = x[example].reshape(target, order=order)
    for array in (x, jnp.asarray(x)):
        result = jrs.reshape(array, (-1, *target[1:]), batch_dims=len(batch), order=order)
        assert type(result) is type(array)
        assert_same(result, expected)


def test_jgnn_is_column_major():
    matrix = jnp.array([[1, 2, 3], [4, 5, 6]])
    plan = jrs.plan.reshape(matrix.shape, (1, 6), order="F")
    assert plan(matrix).tolist() == [[1, 4, 2, 5, 3, 6]]
    assert plan.backward(np.array([[1, 2, 3, 4, 5, 6]])).tolist() == [[1, 3, 5], [2, 4, 6]]


@given(shapes_with_zeros.filter(len), st.data())
def test_unflatten_undoes_flatten(shape, data):
    start = data.draw(st.integers(0, len(shape) - 1))
    end = data.draw(st.integers(start, len(shape) - 1))
    x = counting(shape)
    flat = jrs.flatten(x, start, end - len(shape))
    assert flat.shape == (*shape[:start], np.prod(shape[start : end + 1]), *shape[end + 1 :])
    assert_same(flat.ravel(), x.ravel())
    assert_same(jrs.unflatten(flat, start, shape[start : end + 1]), x)


@given(shapes_with_zeros, st.data())
def test_broadcast_to_is_numpys_and_unbroadcast_is_its_gradient(target, data):
    kept = target[data.draw(st.integers(0, len(target))) :]
    x = jnp.asarray(counting([data.draw(st.sampled_from([1, size])) for size in kept]))
    g, expected = counting(target), np.broadcast_to(x, target)
    gradient = jax.jit(jax.grad(lambda x: (jnp.broadcast_to(x, target) * g).sum()))(x)
    for convert in (np.asarray, jnp.asarray):
        assert_same(jrs.broadcast_to(convert(x), target), expected)
        assert_same(jrs.unbroadcast(convert(g), x.shape), gradient)


def test_inputs_as_people_write_them():
    assert jrs.flatten(jnp.float32(3)).shape == (1,)
    assert jrs.reshape(np.float64(3), (1, 1)).dtype == np.float64
    assert jrs.reshape([[1, 2], [3, 2**40]], 4).tolist() == [1, 2, 3, 2**40]
    assert jrs.broadcast_to(1.0, [2]).weak_type
    assert isinstance(jrs.flatten(nnx.Param(jnp.ones((2, 2)))), jax.Array)


def test_sizes_past_32_bits():
    huge = jrs.broadcast_to(np.zeros((), np.uint8), (2**20, 2**20))
    assert jrs.reshape(huge, (2**33, -1)).shape == (2**33, 128)
    spec = jax.ShapeDtypeStruct((2**20, 2**20), "uint8")
    assert jax.eval_shape(jrs.flatten, spec).shape == (2**40,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jrs.reshape(x, (6.0, 4)), "the float 6.0"),
        (lambda x: jrs.reshape(x, (True, 24)), "the bool True"),
        (lambda x: jrs.reshape(x, jnp.array([6.0, 4.0])), "the float 6.0"),
        (lambda x: jrs.reshape(x, (12,), batch_dims=True), "the bool True"),
        (lambda x: jrs.reshape(x, (6, 4), order="A"), "order must be one of 'C', 'F'"),
        (lambda x: jrs.reshape(x, (6, 4), copy="no"), "copy must be"),
        (lambda x: jrs.reshape("x", (1,)), "expected a JAX or NumPy array"),
        (lambda x: jrs.reshape([x, x[0]], -1), r"item 1 has shape \(3, 4\)"),
        (lambda x: jrs.flatten(x, 3), "start=3 is out of range"),
        (lambda x: jrs.flatten(x, 2, 1), "comes after"),
        (lambda x: jrs.unflatten(x, -4, (1,)), "axis=-4 is out of range"),
        (lambda x: jrs.unflatten(x, 2, (3, -1)), "(?s)axis 2 of .* not a multiple of 3"),
        (lambda x: jrs.broadcast_to(x, (3, 4)), "more axes"),
        (lambda x: jrs.unbroadcast(x, (5,)), "5 cannot stretch to 4"),
        (lambda x: jax.jit(jrs.reshape)(x, (6, 4)), "(?s)static_argnames.*reshape_dynamic"),
        (lambda x: jax.jit(jrs.reshape)(x, jnp.array([6, 4])), "reshape_dynamic"),
    ],
)
def test_refusals_whatever_was_cached_before(call, message):
    x = jnp.zeros((2, 3, 4))
    jrs.reshape(x, (6, 4)), jrs.reshape(x, (1, 24)), jrs.reshape(x, (12,), batch_dims=1)
    with pytest.raises(jrs.ShapeError, match=message):
        call(x)


def test_inside_jit_it_is_what_one_would_write_by_hand():
    x = jnp.zeros((2, 3, 4))
    assert primitives(lambda x: jrs.reshape(x, (2, 6), batch_dims=1), x) == ["reshape"]
    assert primitives(lambda: jrs.reshape(x, (4, 6))) == ["reshape"]
    assert primitives(lambda x: jrs.reshape(x, (4, 6), copy=False), x) == ["reshape"]
    assert primitives(lambda x: jrs.broadcast_to(x, (5, 2, 3, 4)), x) == ["broadcast_in_dim"]
    assert primitives(lambda x: jrs.rearrange(x, "a b c -> c a b"), x) == ["transpose"]
    assert primitives(lambda x: jrs.rearrange(x, "a b (c d) -> (a b) c d", c=2), x) == ["reshape"]


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_follows_onnx_index_by_index(mode):
    block, depth = 2, 3
    x = counting((2, depth * block * block, 2, 3))
    expected = np.empty((2, depth, 2 * block, 3 * block), x.dtype)
    for c, dy, dx in np.ndindex(depth, block, block):
        offset = dy * block + dx
        channel = offset * depth + c if mode == "DCR" else c * block * block + offset
        expected[:, c, dy::block, dx::block] = x[:, channel]
    for channels, axes in [("first", (0, 1, 2, 3)), ("last", (0, 2, 3, 1))]:
        deep, wide = jnp.transpose(x, axes), jnp.transpose(expected, axes)
        assert_same(jrs.depth_to_space(deep, block, mode=mode, channels=channels), wide)
        assert_same(jrs.space_to_depth(wide, block, mode=mode, channels=channels), deep)
        assert_same(jrs.space_to_depth(wide[0], block, mode=mode, channels=channels), deep[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 3}, "(?s)block=3.*size 4.*multiple of 3"),
        ({"block": 0}, "at least 1"),
        ({"block": 2, "mode": "dcr"}, "mode must be"),
        ({"block": 2, "channels": "NHWC"}, "channels must be"),
    ],
)
def test_block_refusals(options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.space_to_depth(np.zeros((1, 4, 6, 3)), **options)
