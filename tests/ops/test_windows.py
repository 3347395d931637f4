import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import jreshape as jrs

from ..chains import padded, pads
from ..support import assert_same, collectives, counting, normal


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 8), min_size=1, max_size=3)))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape)))]
    sizes, strides = ([draw(st.integers(1, 4)) for _ in axes] for _ in range(2))
    return (
        shape,
        sizes,
        {"stride": strides, "axis": axes, "remainder": draw(pads | st.just("drop"))},
    )


def by_hand(x, sizes, stride, axis, remainder):
    index = [slice(None)] * x.ndim
    for size, step, one in zip(sizes, stride, axis, strict=True):
        length = size
        while length < x.shape[one] + getattr(remainder, "offset", 0):
            length += step
        if length - size >= x.shape[one] + getattr(remainder, "offset", 0):
            length = x.shape[one] + getattr(remainder, "offset", 0)  # no window of padding alone
        index[one] = slice(0 if remainder == "drop" and x.shape[one] < size else None, None, step)
        if remainder != "drop":
            x = padded(x, one, length, remainder)
        elif x.shape[one] < size:
            x, index[one] = padded(x, one, size, jrs.Pad()), slice(0)
    return sliding_window_view(x, sizes, axis)[tuple(index)]


@settings(max_examples=400)
@given(cases())
def test_windows_are_numpys_and_backward_is_their_adjoint(case):
    shape, sizes, options = case
    x, plan = normal(shape, dtype=float), jrs.plan.windows(shape, sizes, **options)
    assert_same(plan(x), by_hand(x, sizes, **options))
    g = normal(plan.output_shape, 1, float)
    assert np.vdot(plan(x) - plan(0 * x), g) == pytest.approx(np.vdot(x, plan.backward(g)))


@given(cases())
def test_in_jax(case):
    shape, sizes, options = case
    x, plan = normal(shape), jrs.plan.windows(shape, sizes, **options)
    g = normal(plan.output_shape, 1)

    @jax.jit
    def everything(x, g):
        y, pull_back = jax.vjp(plan, x)
        return y, pull_back(g)[0], plan.backward(g), jax.jvp(plan, (x,), (x,))[1]

    y, automatic, handwritten, tangent = everything(x, g)
    assert_same(y, by_hand(x, sizes, **options))
    np.testing.assert_allclose(tangent, plan(x) - plan(0 * x), atol=1e-6)
    for gradient in (automatic, handwritten):
        np.testing.assert_allclose(gradient, plan.backward(g), atol=1e-4, strict=True)


@pytest.mark.parametrize("xp", [np, jnp])
def test_undo_averages_what_overlaps(xp):
    plan = jrs.plan.windows((7, 6), (4, 3), stride=(2, 1), remainder="pad")
    y = normal(plan.output_shape)
    total, cover = np.zeros((8, 6)), np.zeros((8, 6))
    for i, j in np.ndindex(y.shape[:2]):
        total[2 * i : 2 * i + 4, j : j + 3] += y[i, j]
        cover[2 * i : 2 * i + 4, j : j + 3] += 1
    np.testing.assert_allclose(plan.undo(xp.asarray(y)), (total / cover)[:7], atol=1e-6)
    x = xp.asarray(counting((7, 6), "uint8") + 200)
    assert plan.undo(plan(x)).tolist() == x.tolist()
    with pytest.raises(jrs.ShapeError, match=r"overlap. plan.undo"):
        _ = plan.inverse


@pytest.mark.parametrize("xp", [np, jnp])
def test_narrow_floats_are_added_up_in_float32(xp):
    plan = jrs.plan.windows((1000,), 500)
    ones = xp.ones(plan.output_shape, jnp.bfloat16)
    assert plan.backward(ones)[499] == 500
    assert_same(plan.undo(ones), np.ones(1000, jnp.bfloat16))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int32", "uint32", "float16", "bfloat16", "float32"]
)
def test_where_the_windows_agree_undo_gives_their_value(xp, dtype):
    values = [True, False]
    if jnp.issubdtype(dtype, jnp.integer):
        values = [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, jnp.iinfo(dtype).max // 3 + 1]
    elif dtype != "bool":
        info = jnp.finfo(dtype)
        values = [info.min, info.max, info.tiny, 0.1, np.inf, -np.inf, np.nan]
    x = np.resize(np.array(values, dtype), (9, 8))
    plan = jrs.plan.windows(x.shape, (3, 7), padding=(0, 2))
    back = np.asarray(plan.undo(plan(xp.asarray(x))))
    assert_same(back.astype(float), x.astype(float))


def test_undo_keeps_integers_that_no_float_holds_and_cannot_overflow():
    plan, big = jrs.plan.windows((4,), 3), 2**63 - 1
    assert plan.undo(np.array([[big, big, 1], [big - 2, 4, -big]])).tolist() == [
        big,
        big - 1,
        3,
        -big,
    ]
    most = np.finfo("float32").max
    assert plan.undo(jnp.array([[0, most, -most], [-most, most, 0]])).tolist() == [0, 0, 0, 0]
    gradient = jax.grad(lambda y: plan.undo(y).sum())(jnp.ones((2, 3)))
    assert gradient.tolist() == [[1, 0.5, 0.5], [0.5, 0.5, 1]]


def test_no_window_is_added_that_would_be_all_padding():
    assert jrs.windows(np.arange(1, 9), 2, stride=4, remainder="pad").tolist() == [[1, 2], [5, 6]]
    assert jrs.windows(np.arange(1, 6), 2, stride=4, remainder="pad").tolist() == [[1, 2], [5, 0]]


def test_tiles_have_an_exact_inverse():
    plan = jrs.plan.windows((5, 7), 3, stride=3, axis=(0, 1), remainder="pad")
    x = counting((5, 7), "int32")
    assert_same(plan.inverse(plan(x)), x)
    assert_same(plan.undo(plan(x)), x)


def test_arguments_as_people_write_them():
    x = np.zeros((4, 5, 6))
    assert jrs.windows(x, [2, np.int8(3)]).shape == (4, 4, 4, 2, 3)
    assert jrs.windows(x, np.int64(2), axis=np.array([0, -1]), stride=2).shape == (2, 5, 3, 2, 2)
    assert jrs.windows(x, (2,), axis=0).shape == (3, 5, 6, 2)
    assert jrs.windows(x, 2, stride=2**31 - 1, remainder="drop").shape == (4, 5, 1, 2)


@pytest.mark.parametrize("xp", [np, jnp])
def test_empty_axes(xp):
    for shape, remainder, expected in [
        ((0, 5), "error", (0, 2, 3)),
        ((2, 0), "pad", (2, 0, 3)),
        ((2, 2), "drop", (2, 0, 3)),
    ]:
        plan = jrs.plan.windows(shape, 3, stride=2, remainder=remainder)
        assert plan(xp.ones(shape)).shape == expected
        assert_same(plan.backward(xp.ones(expected, "float32")), np.zeros(shape, "float32"))


def framed(x, remainder="pad"):
    plan = jrs.plan.windows(x.shape, (4, 3), stride=(2, 3), axis=(1, 2), remainder=remainder)
    y, pull_back = jax.vjp(plan, x)
    return y, *pull_back(y), plan.backward(y), plan.undo(y) if remainder == "pad" else x


@pytest.mark.parametrize(("remainder", "sizes"), [("pad", "b, h, w"), ("drop", "b, h + 3, w + 2")])
def test_one_export_serves_every_size(remainder, sizes):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), "float32")
    exported = jax.export.export(jax.jit(lambda x: framed(x, remainder)))(spec)
    for shape in [(2, 9, 7), (1, 4, 3), (1, 2, 1)][: 2 + (remainder == "pad")]:
        x = jnp.asarray(normal(shape))
        for found, expected in zip(exported.call(x), framed(x, remainder), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_sharded_batch_and_sharded_channels_stay_sharded(kind):
    host = normal((4, 7, 5, 6))
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (kind, kind))):
        x = jax.device_put(host, jax.P("data", None, None, "model"))
        assert collectives(framed, x) == []
        results = jax.jit(framed)(x)
    for found, expected in zip(results, framed(jnp.asarray(host)), strict=True):
        assert found.sharding.spec[:4] == ("data", None, None, "model")
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "at least 1"),
        (2, {"stride": -1}, "at least 1"),
        (2.0, {}, "the float 2.0"),
        (7, {}, "less than one window of 7"),
        (3, {"stride": 2}, "leave 1 over"),
        (2**31, {"remainder": "pad"}, "up to 2147483647"),
        (2, {"stride": 10**30, "remainder": "drop"}, "up to 2147483647"),
        (2**30, {"remainder": "pad"}, "would add"),
        ((2, 2), {"axis": 0}, "one entry for each axis"),
        (2, {"stride": (1, 1)}, "one entry for each axis"),
        ((), {}, "one entry for each axis"),
        (2, {"axis": (1, -1)}, "only once"),
        ((2, 2, 2), {}, "out of range"),
        (2, {"remainder": {"p": "pad"}}, "remainder must be"),
    ],
)
def test_refusals(size, options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.windows(np.zeros((5, 6)), size, **options)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("block", [(3,), (2, 3), (2, 3, 2), (1, 2, 2, 2)])
def test_pixel_shuffle_with_a_block_for_each_axis(block, mode):
    depth, offsets = 2, list(np.ndindex(block))
    x = counting((2, *[2] * len(block), depth * len(offsets)))
    expected = np.empty((2, *(2 * size for size in block), depth), x.dtype)
    for number, offset in enumerate(offsets):
        places = (slice(start, None, size) for start, size in zip(offset, block, strict=True))
        channels = [
            number * depth + c if mode == "DCR" else c * len(offsets) + number for c in (0, 1)
        ]
        expected[(slice(None), *places)] = x[..., channels]
    assert_same(jrs.depth_to_space(jnp.asarray(x), block, mode=mode), expected)
    first = jrs.space_to_depth(np.moveaxis(expected, -1, 1), block, mode=mode, channels="first")
    assert_same(first, np.moveaxis(x, -1, 1))


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (2, 2)])
def test_a_symbolic_axis_that_turns_out_empty_gets_no_window(size, stride):
    def function(x):
        return jrs.windows(x[1:], size, stride=stride, remainder="pad")

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    exported = jax.export.export(jax.jit(function))(spec)
    for x in map(normal, [1, 2, 7]):
        assert_same(exported.call(x), function(x))
