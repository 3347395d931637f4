"""Windows as convolutions and pooling have them, against loops over single positions."""

import pickle
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import jreshape as jrs

from ..support import assert_same, collectives, counting, normal

REDUCTIONS = ["sum", "mean", "max", "min", "prod", "any", "all"]
BLANK, STATED = -1, -2  # in place of the index of an element


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=1, max_size=3)))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, min(2, len(shape))))]

    def each(strategy):
        return tuple(draw(strategy) for _ in axes)

    modes = ["constant", "constant", "edge", "reflect", "wrap"]
    options = {
        "size": each(st.integers(1, 3)),
        "stride": each(st.integers(1, 3)),
        "dilation": each(st.sampled_from([1, 1, 2, 3])),
        "axis": axes,
        "padding": draw(st.sampled_from(["same", each(st.tuples(*[st.integers(0, 2)] * 2))])),
        "mode": draw(st.sampled_from([each(st.sampled_from(modes)), (jrs.Pad(3),) * len(axes)])),
        "remainder": draw(st.sampled_from(["drop", "pad"])),
    }
    return shape, options


def sources(length, size, stride, dilation, padding, mode, remainder):
    """The index that each place of each window reads, and whether it is real."""
    extent = (size - 1) * dilation + 1
    if padding == "same":
        (padding,), remainder = lax.padtype_to_pads([length], [extent], [stride], "SAME"), "drop"
    if mode in ("edge", "reflect", "wrap"):
        line = np.pad(np.arange(length), padding, mode)
    else:
        filler = BLANK if mode == "constant" else STATED
        line = np.pad(np.arange(length), padding, constant_values=filler)
    starts = list(range(0, len(line) - extent + 1, stride))
    following = starts[-1] + stride if starts else 0
    if (
        remainder == "pad"
        and following < padding[0] + length
        and (not starts or starts[-1] + extent < len(line))
    ):
        starts.append(following)
    positions = np.array(starts, int)[:, None] + np.arange(size) * dilation
    index = np.pad(line, (0, extent), constant_values=BLANK)[positions]
    return index, (positions >= padding[0]) & (positions < padding[0] + length)


def by_loops(x, size, stride, dilation, axis, padding, mode, remainder):
    """The windows, masked where padding has no stated value; and where they are real."""
    paddings = [padding] * len(axis) if padding == "same" else padding
    rows = zip(axis, size, stride, dilation, paddings, mode, strict=True)
    tables = {a: sources(x.shape[a], *row, remainder) for a, *row in rows}
    counts = [len(tables[a][0]) if a in tables else n for a, n in enumerate(x.shape)]
    y, real = np.ma.zeros((*counts, *size), x.dtype), np.zeros((*counts, *size), bool)
    for outer, inner in product(np.ndindex(*counts), np.ndindex(*size)):
        index, are_real = list(outer), []
        for a, place in zip(axis, inner, strict=True):
            index[a], is_real = (table[outer[a], place] for table in tables[a])
            are_real.append(is_real)
        real[outer + inner] = all(are_real)
        y[outer + inner] = np.ma.masked if BLANK in index else 3 if STATED in index else x[*index]
    return y, real


@settings(max_examples=300)
@given(cases())
def test_windows_their_mask_undo_and_backward(case):
    shape, options = case
    x, plan = counting(shape, float) + 10, jrs.plan.windows(shape, **options)
    expected, real = by_loops(x, **options)
    assert_same(plan(x), expected.filled(0))
    g = normal(plan.output_shape, 1, float)
    assert np.vdot(plan(x) - plan(0 * x), g) == pytest.approx(np.vdot(x, plan.backward(g)))
    assert pickle.loads(pickle.dumps(plan)) == plan and "<svg" in plan.to_svg()
    if set(expected.data[real]) == set(x.flat):
        assert_same(plan.undo(np.where(real, plan(x), -5)), x)
    else:
        with pytest.raises(jrs.ShapeError, match=r"no window|drops data"):
            plan.undo(plan(x))


def pooling_plan(shape, options, reduction):
    """None where a window would be all padding."""
    windows, _ = by_loops(np.ones(shape), **options)
    inner = tuple(range(len(shape), windows.ndim))
    if not np.ma.getmaskarray(windows).all(inner).any():
        return jrs.plan.windows(shape, reduction=reduction, **options)
    with pytest.raises(jrs.ShapeError, match="all padding"):
        jrs.plan.windows(shape, reduction=reduction, **options)
    return None


@settings(max_examples=300)
@given(cases(), st.sampled_from(REDUCTIONS))
def test_a_reduction_leaves_out_padding_with_no_stated_value(case, reduction):
    shape, options = case
    x = normal(shape, dtype=float).round()
    windows, _ = by_loops(x, **options)
    assume(windows.size and (plan := pooling_plan(shape, options, reduction)))
    expected = getattr(windows.reshape(*windows.shape[: x.ndim], -1), reduction)(-1)
    np.testing.assert_allclose(plan(x), np.asarray(expected), strict=True)
    assert pickle.loads(pickle.dumps(plan)) == plan and reduction in plan.to_svg()


@given(cases(), st.sampled_from([None, *REDUCTIONS[:5]]))
def test_in_jax_with_the_handwritten_rule_against_jax_grad(case, reduction):
    shape, options = case
    plan = (
        pooling_plan(shape, options, reduction) if reduction else jrs.plan.windows(shape, **options)
    )
    assume(plan and plan.output_shape.size)
    x, g = normal(shape).round(), normal(plan.output_shape, 1)  # with many ties

    @jax.jit
    def everything(x, g):
        y, pull_back = jax.vjp(plan, x)
        return y, pull_back(g)[0], plan.backward(g, x), plan.mask

    y, automatic, handwritten, mask = everything(x, g)
    np.testing.assert_allclose(y, plan(x), atol=1e-5)
    for gradient in (automatic, handwritten):
        np.testing.assert_allclose(gradient, plan.backward(g, x), atol=1e-4, strict=True)
    if not reduction:
        assert_same(np.broadcast_to(mask, y.shape), by_loops(x, **options)[1])


def test_resnets_pooling_and_a_periodic_stencil_are_one_call_each():
    x = normal((2, 8, 7, 3)) - 5
    for padding, same_in_lax in [("same", "SAME"), (1, ((0, 0), (1, 1), (1, 1), (0, 0)))]:
        options = {"stride": 2, "axis": (1, 2), "padding": padding, "remainder": "drop"}
        expected = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), same_in_lax)
        assert_same(jrs.windows(jnp.asarray(x), (3, 3), reduction="max", **options), expected)
    laplacian = jrs.windows(x, 3, padding="same", mode="wrap") @ np.float32([1, -2, 1])
    np.testing.assert_allclose(laplacian, np.roll(x, 1, -1) - 2 * x + np.roll(x, -1, -1), atol=1e-5)


def test_a_chain_of_windows_and_their_reduction_is_one_operation():
    windows = jrs.plan.windows((2, 9), 3, stride=2)
    chain = windows.then(jrs.plan.reduce(windows.output_shape, "b n k -> n b", "max"))
    assert [type(step).__name__ for step in chain._steps] == ["Pooling", "Regrouping"]
    assert_same(chain(normal((2, 9))), windows(normal((2, 9))).max(-1).T)
    padded = jrs.plan.windows((2, 9), 3, padding=1)
    with pytest.raises(jrs.ShapeError, match=r"no stated value.*reduction="):
        padded.then(jrs.plan.reduce(padded.output_shape, "b n k -> b n", "max"))


def pooled(x):
    options = {"stride": (2, 1), "dilation": (1, 2), "axis": (1, 2), "padding": "same"}
    plan = jrs.plan.windows(x.shape, 3, reduction="mean", mode=("constant", "edge"), **options)
    y, pull_back = jax.vjp(plan, x)
    return y, *pull_back(y), plan.backward(y)


def test_one_export_serves_every_size():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w"), "float32")
    exported = jax.export.export(jax.jit(pooled))(spec)
    for x in map(normal, [(2, 8, 5), (1, 3, 1)]):
        for found, expected in zip(exported.call(x), jax.jit(pooled)(x), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_a_symbolic_axis_that_a_dilated_window_might_step_over_needs_a_constraint():
    def trace(size, *constraints):
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t", constraints=constraints), "f")
        options = {"dilation": 2, "padding": "same", "reduction": "mean"}
        return jax.eval_shape(lambda x: jrs.windows(x, size, **options), spec)

    with pytest.raises(jrs.ShapeError, match="t >= 2"):
        trace(2)
    assert str(trace(2, "t >= 2").shape) == str(trace(3).shape) == "(t,)"


def test_a_sharded_batch_stays_sharded():
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        x = jax.device_put(normal((4, 6, 5, 2)), jax.P("data", None, None, "model"))
        assert collectives(pooled, x) == []
        with pytest.raises(jrs.ShardingError, match="out_sharding"):
            jrs.windows(x, 3, axis=0, padding=1, reduction="max")


def test_empty_axes():
    assert jrs.windows(jnp.ones((0, 5)), 3, padding=1, reduction="max").shape == (0, 5)
    assert jrs.windows(np.ones((2, 0)), 3, padding="same", reduction="max").shape == (2, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "'same', 'valid'"),
        ({"padding": -1}, "at least 0"),
        ({"padding": (1, 2)}, r"padding=\(\(1, 2\),\)"),
        ({"padding": ((1, 2, 3),)}, r"\(before, after\)"),
        ({"padding": 1, "stride": 2}, 'size 8 with its padding.*remainder="drop"'),
        ({"dilation": 0}, "at least 1"),
        ({"dilation": (1, 2)}, "one entry for each axis"),
        ({"mode": "circular"}, "'wrap'"),
        ({"mode": jrs.Pad(side="both")}, "no side"),
        ({"reduction": np.max}, "reduction must be one of"),
        ({"padding": 3, "reduction": "max"}, "all padding"),
        ({"padding": 1, "stride": 2, "reduction": "max", "remainder": jrs.Pad(1)}, "State its"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.windows(np.zeros((5, 6)), 3, **options)
