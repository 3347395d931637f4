"""A max or min keeps a NaN, and every way to differentiate it shares ties alike."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jreshape as jrs
from jreshape._run.fast import choice
from jreshape._run.on_jax import run_operations
from jreshape._run.reductions import winners_and_ties
from jreshape._run.runner import Runner
from tests.support import assert_same, normal

SHAPE = (24, 24, 16)  # large enough for XLA to call its library
WHERE = ["one device", "several devices", "plain"]
# Each call, and the size and stride of its windows along both middle axes.
CALLS = {
    "tiles": (partial(jrs.plan.reduce, pattern="b (h 2) (w 2) c -> b h w c"), 2, 2),
    "whole axes": (partial(jrs.plan.reduce, pattern="b h w c -> b 1 1 c"), 24, 1),
    "windows": (partial(jrs.plan.windows, size=(12, 12), stride=6, axis=(1, 2)), 12, 6),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("where", WHERE)
def test_a_nan_is_never_lost(request, call, where):
    is_odd = (list(CALLS).index(call) + WHERE.index(where)) % 2  # so each meets both of these
    name, dtype = ("min", "bfloat16") if is_odd else ("max", "float32")
    if where == "one device":
        request.getfixturevalue("one_device")
    make, size, stride = CALLS[call]
    shape = (4 + WHERE.index(where), *SHAPE)  # so that no trace is reused
    x = normal(shape).astype(dtype)
    x.flat[5::997], x.flat[11::1013] = np.nan, -np.nan
    windows = sliding_window_view(x.astype("float32"), (size, size), (1, 2))
    expected = getattr(windows[:, ::stride, ::stride], name)((4, 5))
    with jrs.plain() if where == "plain" else nullcontext():
        found = jax.jit(Runner(make(shape, reduction=name)._program))(x)
    assert_same(np.asarray(found, "float32"), expected)


@pytest.mark.parametrize("side", [32, 33])
def test_a_nan_passes_through_a_convolution_a_relu_and_max_pooling(one_device, side):
    """On jax 0.10.2, XLA fuses all three if it may, and the fused ReLU turns a NaN into 0."""

    def block(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return jrs.reduce(jax.nn.relu(y), "b (h 2) (w 2) c -> b h w c", "max", remainder="drop")

    x, expected = normal((4, side, side, 8)), np.zeros((4, 16, 16, 32), bool)
    x[1, 5, 5, 0], expected[1, 2:4, 2:4] = np.nan, True
    assert_same(np.isnan(jax.jit(block)(x, normal((3, 3, 8, 32)))), expected)


def test_a_nan_is_not_lost_between_devices():
    x = np.where(np.eye(4, 5), np.float32(np.nan), 1)
    sharded = jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x")))
    assert_same(jrs.reduce(sharded, "a b -> b", "max"), x.max(0))


def test_a_nan_is_not_lost_where_vmap_makes_a_small_array_large(one_device):
    x = normal((512, 64))
    x[::2, 7] = np.nan
    found = jax.jit(jax.vmap(lambda row: jrs.reduce(row, "(t 32) -> t", "max")))(x)
    assert_same(found, x.reshape(512, 2, 32).max(2))


def ways_to_differentiate(plan, x, g):
    def through(function):
        return lambda x, g: jax.vjp(function, x)[1](g)[0]

    fresh = Runner(plan._program)
    chosen = choice.for_cpu(plan._program), choice.for_gpu(plan._program)
    on_fast_paths = [through(partial(run_operations, each, "")) for each in chosen]
    on_device = jnp.asarray(x), jnp.asarray(g)
    yield through(fresh)(*on_device)
    yield from jax.jit(lambda x, g: [f(x, g) for f in (through(fresh), *on_fast_paths)])(x, g)
    yield plan.backward(g, x)
    yield plan.backward(*on_device[::-1])


@pytest.mark.parametrize(
    ("name", "dtype", "stride"),
    [("max", "bfloat16", 4), ("min", "float32", 3)],
    ids=["tiles", "overlapping"],
)
def test_ties_share_the_gradient_a_nan_wins_and_padding_does_not(name, dtype, stride):
    nan, worst, sign = np.nan, -np.inf, 1 if name == "max" else -1
    # The windows are columns 0 to 3 and the last three, with one element of padding.
    rows = [
        ([1, 1, 0, -1, 2, 2, 2], [6, 6, 0, 0, 4, 4, 4]),
        ([nan, 1, nan, 0, 1, nan, np.inf], [6, 0, 6, 0, 0, 12, 0]),
        ([0, 3, 1, worst, worst, worst, worst], [0, 12, 0, 0, 4, 4, 4]),
    ]
    x, expected = (np.array(column, "float32") for column in zip(*rows, strict=True))
    if stride == 3:  # the second window starts at column 3, which the first loses
        x, expected = x[:, [0, 1, 2, 4, 5, 6]], expected[:, [0, 1, 2, 4, 5, 6]]
        x[:2, 3], expected[0] = [-1, 0], [6, 6, 0, 0, 6, 6]
    plan = jrs.plan.windows(x.shape, 4, stride=stride, reduction=name, remainder="pad")
    x, g = (sign * x).astype(dtype), np.full(plan.output_shape, 12, dtype)
    for found in ways_to_differentiate(plan, x, g):
        assert_same(found, expected.astype(dtype))


@pytest.mark.parametrize("length", [32, 33], ids=["counted in integers", "counted in floats"])
def test_ties_along_a_long_axis_share_the_gradient(length):
    x = np.zeros((3, 2 * length - 3), "float32")  # the second group has three elements of padding
    expected = np.zeros_like(x)
    x[0, [1, 7, 9, -1]], expected[0, [1, 7, 9, -1]] = 5, [4, 4, 4, 12]
    x[1, [0, 2, 3, -2]], expected[1, [0, 2, -2]] = [np.nan, np.nan, np.inf, np.nan], [6, 6, 12]
    x[2], expected[2] = -np.inf, np.repeat([12 / length, 12 / (length - 3)], [length, length - 3])
    plan = jrs.plan.reduce(x.shape, "b (t k) -> b t", "max", k=length, remainder="pad")
    for found in ways_to_differentiate(plan, x, np.full((3, 2), 12, "float32")):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_more_ties_than_float32_can_count_are_counted_in_integers():
    def dtype_of_count(length):
        x, y = (jax.ShapeDtypeStruct((size,), "float32") for size in (length, 1))
        return jax.eval_shape(partial(winners_and_ties, axes=(0,), spans=()), x, y)[1].dtype

    assert (dtype_of_count(2**24 - 1), dtype_of_count(2**24 + 1)) == ("float32", "int32")


def test_our_own_rule_passes_its_check_at_a_nan():
    x = np.array([[np.nan, 1, 2, 2]], "float32")
    plan = jrs.plan.reduce(x.shape, "b (t 2) -> b t", "max")
    jrs.check_backward(plan, plan.backward, x)
    assert_same(plan.backward(np.ones((1, 2), "float32"), x), np.float32([[1, 0, 0.5, 0.5]]))


@pytest.mark.parametrize(
    ("dtype", "ties", "gap"),
    [
        ("bfloat16", 1024, 0),
        ("float16", 2**17, 0),
        ("float8_e4m3fn", 512, 0),
        ("float8_e5m2", 32, 1),
    ],
)
def test_more_ties_than_the_dtype_can_count(dtype, ties, gap):
    """With a gap, the ties are one of two overlapping windows."""
    x = np.ones(ties + gap, dtype)
    plan = jrs.plan.windows(x.shape, ties, stride=ties if gap == 0 else 1, reduction="max")
    g = np.array([256, 0][: 1 + gap], dtype)
    expected = np.pad(np.full(ties, 256 / ties, "float32"), (0, gap)).astype(dtype)
    backward = jax.jit(lambda x, g: jax.vjp(plan, x)[1](g)[0])
    for found in (backward(x, g), plan.backward(g, x)):
        assert_same(np.asarray(found, "float32"), expected.astype("float32"))


@pytest.mark.parametrize("name", ["max", "mean", "prod"])
def test_long_windows_and_their_gradients_are_as_with_stored_windows(name):
    plan = jrs.plan.windows((2, 150), 39, stride=3, dilation=2, padding="same", reduction=name)
    x, g = 1 + normal((2, 150)).round() / 8, normal(plan.output_shape, 1)
    y, (gradient,) = jax.jit(lambda x: (plan(x), jax.vjp(plan, x)[1](g)))(x)
    np.testing.assert_allclose(y, plan(x), rtol=1e-5)
    np.testing.assert_allclose(gradient, plan.backward(g, x), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["mean", "max"])
@pytest.mark.parametrize("has_one_device", [False, True])
def test_a_moving_reduction_stores_no_windows(request, name, has_one_device):
    if has_one_device:
        request.getfixturevalue("one_device")
    x = jax.ShapeDtypeStruct((100_000,), "float32")
    plan = jrs.plan.windows(x.shape, 1000).then(jrs.plan.reduce((99_001, 1000), "n k -> n", name))
    memory = jax.jit(Runner(plan._program)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * 400_000


@pytest.mark.parametrize("xp", [np, jnp])
def test_argmax_as_a_reduction_is_pointed_to_apply(xp):
    with pytest.raises(jrs.ShapeError, match=r"argmax was called with .*\(1,\).*jrs\.apply"):
        jrs.reduce(xp.ones((2, 3)), "b n -> b", xp.argmax)
