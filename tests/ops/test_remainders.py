"""Sizes that do not divide: padding, dropping, masks and the cropping inverse."""

import re
from itertools import permutations

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jreshape as jrs

from ..chains import MODES, SIDES, padded, pads
from ..support import assert_same, collectives, counting, normal

WINDOWS = "b (h p) (w q) c -> (b h w) (p q) c"
POOL = "b (h 2) (w 3) c -> b h w c"
REDUCTIONS = ["sum", "mean", "max", "min", "prod", "any", "all"]


def up(length, multiple):
    return -(-length // multiple) * multiple


@given(st.tuples(*[st.integers(1, 7)] * 4), pads, st.booleans())
def test_padding_is_numpys_and_the_inverse_crops(numbers, pad, in_jax):
    h, w, p, q = numbers
    x = counting((2, h, w, 3)) + 1
    plan = jrs.plan.rearrange(x.shape, WINDOWS, p=p, q=q, remainder=pad)
    whole = padded(padded(x, 1, up(h + pad.offset, p), pad), 2, up(w + pad.offset, q), pad)
    y = plan(jnp.asarray(x) if in_jax else x)
    assert_same(y, einops.rearrange(whole, WINDOWS, p=p, q=q))
    assert_same(plan.inverse(y), x)


def test_dropping_cuts_the_end_and_has_no_inverse():
    plan = jrs.plan.rearrange((7,), "(n k) -> n k", k=3, remainder="drop")
    for xp in (np, jnp):
        assert plan(xp.arange(7)).tolist() == [[0, 1, 2], [3, 4, 5]]
        assert plan.backward(xp.ones((2, 3))).tolist() == [1] * 6 + [0]
    for undo in (lambda: plan.inverse, lambda: plan.undo(np.ones((2, 3)))):
        with pytest.raises(jrs.ShapeError, match="drops data"):
            undo()
    assert jrs.unflatten(jnp.ones(2), 0, (-1, 3), remainder="drop").shape == (0, 3)


def test_a_size_that_divides_is_the_plain_plan():
    for remainder in ("pad", "drop", jrs.Pad(mode="wrap")):
        plan = jrs.plan.rearrange((2, 4, 6, 3), WINDOWS, p=2, q=3, remainder=remainder)
        assert plan == jrs.plan.rearrange((2, 4, 6, 3), WINDOWS, p=2, q=3)
        assert plan.mask.tolist() == [[[True]]]


def test_with_every_size_given_the_axis_takes_their_product():
    assert jrs.unflatten(np.ones(3), 0, (2, 4), remainder="pad").sum(1).tolist() == [3, 0]
    assert jrs.unflatten(np.arange(9), 0, (2, 2), remainder="drop").tolist() == [[0, 1], [2, 3]]
    assert jrs.rearrange(np.ones(3), "b -> b", b=5, remainder={"b": "pad"}).shape == (5,)
    for length, remainder in [(9, "pad"), (3, "drop")]:
        with pytest.raises(jrs.ShapeError, match=f"has {length} elements"):
            jrs.unflatten(np.ones(length), 0, (2, 4), remainder=remainder)


def test_a_dict_sets_each_axis_and_the_others_still_refuse():
    x, pattern = counting((5, 5, 5)) + 1, "(a p) (b q) (c r) -> a p b q c r"
    options = {"p": jrs.Pad(mode="edge"), "b": "drop", "r": "pad"}
    expected = np.pad(np.pad(x[:, :4], [(0, 1), (0, 0), (0, 0)], "edge"), [(0, 0), (0, 0), (0, 1)])
    y = jrs.rearrange(x, pattern, p=2, q=2, r=2, remainder=options)
    assert_same(y, expected.reshape(3, 2, 2, 2, 3, 2))
    with pytest.raises(jrs.PatternError, match=r"axis 1 .* multiple of 2"):
        jrs.rearrange(x, pattern, p=2, q=2, r=2, remainder={"p": "pad", "r": "pad"})
    with pytest.raises(jrs.PatternError, match="bound to 8"):  # one setting covers splits only
        jrs.rearrange(np.ones((5, 5)), "a (b q) -> a b q", a=8, q=2, remainder="pad")


def pooled_by_hand(x, reduction, side="end"):
    pad = jrs.Pad(side=side)
    h, w = up(x.shape[1], 2), up(x.shape[2], 3)
    real = padded(padded(np.ones(x.shape, bool), 1, h, pad), 2, w, pad)
    groups = einops.rearrange(
        [padded(padded(x, 1, h, pad), 2, w, pad), real],
        "n b (h p) (w q) c -> (b h w c) n (p q)",
        p=2,
        q=3,
    )
    values = [getattr(np, reduction)(group[is_real != 0]) for group, is_real in groups]
    return np.reshape(values, (len(x), h // 2, w // 3, -1))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "uint8", "bool", "complex64"]
)
def test_padding_never_reaches_a_reduction(reduction, dtype):
    sign = 1 if reduction == "min" or dtype in ("uint8", "bool") else -1
    values = sign * (counting((1, 3, 4, 2)) % 2 + (reduction != "any"))
    x = values.astype(dtype)
    expected = pooled_by_hand(x.astype("complex64").real, reduction)
    for array in (x, jnp.asarray(x)):
        y = jrs.reduce(array, POOL, reduction, remainder="pad")
        assert y.dtype == jrs.reduce(array[:, :2, :3], POOL, reduction).dtype
        np.testing.assert_allclose(np.asarray(y).astype("complex64"), expected, rtol=1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS[:5])
@pytest.mark.parametrize("side", SIDES)
def test_padded_reductions_and_their_gradients(reduction, side):
    x = normal((2, 5, 7, 2))
    plan = jrs.plan.reduce(x.shape, POOL, reduction, remainder=jrs.Pad(side=side))
    np.testing.assert_allclose(plan(jnp.asarray(x)), pooled_by_hand(x, reduction, side), atol=1e-5)
    assert jrs.check_backward(jax.jit(plan), plan.backward, x, trials=1) < 1e-5
    step, g, wide = normal(x.shape, 1, float), normal(plan.output_shape, 2, float), x.astype(float)
    slope = np.vdot(plan(wide + 1e-7 * step) - plan(wide - 1e-7 * step), g) / 2e-7
    assert np.vdot(plan.backward(g, wide), step) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize(
    ("reduction", "dtype", "value"),
    [("max", "float32", -np.inf), ("min", "float32", np.inf), ("max", "float8_e4m3fn", -448)],
)
def test_padding_takes_no_share_of_a_tie(reduction, dtype, value):
    x = jnp.full(2, value, dtype)
    plan = jrs.plan.reduce((2,), "(n 4) -> n", reduction, remainder="pad")
    y, pull_back = jax.vjp(plan, x)
    for gradient in (pull_back(jnp.ones_like(y))[0], plan.backward(jnp.ones_like(y), x)):
        assert gradient.astype("float32").tolist() == [0.5, 0.5]
    assert jax.jvp(plan, (x,), (jnp.ones_like(x),))[1].tolist() == [1]


def test_stated_padding_counts_as_data():
    x = np.array([-4.0, -2.0, -6.0])
    for pad, reduction, last in [
        (jrs.Pad(0), "max", 0),
        (jrs.Pad(0), "mean", -3),
        (jrs.Pad(mode="reflect"), "mean", -4),
        (jrs.Pad(2), np.median, -2),
    ]:
        assert jrs.reduce(x, "(n 2) -> n", reduction, remainder=pad)[-1] == last


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("offset", [0, 2])
def test_a_group_that_is_all_padding_is_refused_exactly_when_there_is_one(side, offset):
    for length in range(1, 8):
        for order in permutations("nab"):
            for kept in ("", "n", "a", "n a", "a b"):
                pattern, pad = f"({' '.join(order)}) -> {kept}", jrs.Pad(side=side, offset=offset)
                real = padded(np.ones(length, bool), 0, up(length + offset, 6), pad)
                if einops.reduce(real, pattern, "any", a=2, b=3).all():
                    result = jrs.reduce(np.ones(length), pattern, "mean", a=2, b=3, remainder=pad)
                    assert (result == 1).all()
                else:
                    with pytest.raises(jrs.PatternError, match="all padding"):
                        jrs.plan.reduce((length,), pattern, "mean", a=2, b=3, remainder=pad)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("length", "multiple"), [(5, 4), (2, 9), (1, 4)])
def test_copies_send_their_gradient_back(mode, length, multiple):
    pad = jrs.Pad(mode=mode, side="both")
    plan = jrs.plan.space_to_depth((length, length, 2), multiple, remainder=pad)
    x, g = normal(plan.input_shape), normal(plan.output_shape, 1)
    assert_same(plan(jnp.asarray(x)), plan(x))
    assert jrs.check_backward(plan, plan.backward, x, trials=1) < 1e-5
    assert np.vdot(plan(x), g) == pytest.approx(np.vdot(x, plan.backward(g)), rel=1e-4)


def test_the_mask_is_small_and_is_no_constant_of_the_program():
    plan = jrs.plan.rearrange((4, 250, 250, 96), WINDOWS, p=7, q=7, remainder="pad")
    assert (plan.mask.shape, plan.mask.dtype) == ((4 * 36 * 36, 49, 1), bool)
    pool = jrs.plan.reduce(plan.input_shape, "b (h 7) (w 7) c -> b h w c", "mean", remainder="pad")
    traced = jax.jit(lambda x: (jnp.where(plan.mask, plan(x), -1), pool(x), pool.backward(pool(x))))
    lowered = traced.lower(jax.ShapeDtypeStruct(plan.input_shape, "float32"))
    assert len(lowered.as_text()) < 20_000
    constants = re.findall(r"\w+\[([\d,]*)\]\S* constant\(", lowered.compile().as_text())
    assert max(np.prod([int(n) for n in shape.split(",") if n]) for shape in constants) <= 252


def test_keys_weak_types_and_empty_axes():
    keys = jax.random.split(jax.random.key(0), 5)
    plan = jrs.plan.unflatten((5,), 0, (-1, 2), remainder="pad")
    assert (plan.inverse(plan(keys)) == keys).all()
    assert plan(jnp.full(5, 1.0)).weak_type
    assert plan(np.array(list("abcde")))[-1].tolist() == ["e", ""]
    for shape, expected in [((0, 5, 5, 2), (0, 3, 2, 2)), ((2, 0, 5, 2), (2, 0, 2, 2))]:
        for reduction in REDUCTIONS:
            for xp in (np, jnp):
                assert (
                    jrs.reduce(xp.ones(shape), POOL, reduction, remainder="pad").shape == expected
                )


def test_values_that_compare_equal_are_not_confused():
    def last(value):
        return jrs.unflatten(jnp.ones(1), 0, (-1, 2), remainder=jrs.Pad(value))[0, 1]

    assert [np.signbit(last(value)) for value in (0.0, -0.0, np.float32(0))] == [False, True, False]
    assert jrs.Pad(np.nan) == jrs.Pad(float("nan")) != jrs.Pad()
    assert np.isnan(last(jnp.array(np.nan)))


def any_size(x, remainder):
    plan = jrs.plan.rearrange(x.shape, WINDOWS, p=3, q=4, remainder=remainder)
    y = plan(x)
    if remainder == "drop":
        return y, plan.backward(y)
    pooled = [jrs.reduce(x, POOL, name, remainder=remainder) for name in ("mean", "max")]
    return y, plan.mask, plan.undo(y[..., :1]), plan.backward(y), *pooled


@pytest.mark.parametrize(
    "remainder",
    [
        "pad",
        "drop",
        jrs.Pad(side="both"),
        jrs.Pad(offset=1),
        *(jrs.Pad(mode=m, side="both") for m in MODES),
    ],
)
def test_one_export_serves_every_height_and_width(remainder):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 2"), "float32")
    exported = jax.export.export(jax.jit(lambda x: any_size(x, remainder)))(spec)
    for x in map(normal, [(1, 1, 2, 2), (2, 7, 5, 2), (1, 6, 12, 2)]):
        for found, expected in zip(exported.call(x), any_size(x, remainder), strict=True):
            np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=1e-5)


@pytest.mark.parametrize("remainder", ["pad", "drop", jrs.Pad(mode="reflect")])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_sharded_batch_stays_sharded(kind, remainder):
    def function(x):
        results, pull_back = jax.vjp(lambda x: any_size(x, remainder)[::2], x)
        return *results, *pull_back(results)

    host = normal((8, 4, 5, 2))
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    x = jax.device_put(host, jax.NamedSharding(mesh, jax.P("data")))
    for found, expected in zip(any_size(x, remainder), any_size(host, remainder), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with jax.set_mesh(mesh):
        assert collectives(function, x) == []
        assert {result.sharding.spec[0] for result in jax.jit(function)(x)} == {"data"}


def test_padding_a_sharded_axis_needs_out_sharding():
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        x = jax.device_put(counting((10,)), jax.P("x"))
        with pytest.raises(jrs.ShardingError, match=r"out_sharding=P\('x', None\)"):
            jrs.unflatten(x, 0, (-1, 3), remainder="pad")
        y = jrs.unflatten(x, 0, (-1, 3), remainder="pad", out_sharding=jax.P("x"))
    assert_same(y, np.pad(counting((10,)), (0, 2)).reshape(4, 3))


def test_the_picture_shows_the_padding():
    plan = jrs.plan.unflatten((5,), 0, (-1, 4), remainder=jrs.Pad(mode="edge", side="both"))
    assert str(plan) == "unflatten (5,) -> (2, 4), padded to (8,)"
    assert {"+1", "+2", "edge"} <= set(re.findall(r">([^<]+)</text>", plan.to_svg()))
    assert ">crop<" in plan.inverse.to_svg() and "label=crop" in plan.inverse.to_dot()


X = np.ones((5, 4))


@pytest.mark.parametrize(
    ("call", "fixes"),
    [
        (lambda **k: jrs.rearrange(X, "(a p) c -> a p c", p=2, **k), ['"pad"', '"drop"']),
        (lambda **k: jrs.reduce(X, "(a 2) c -> a c", np.var, **k), ["jrs.Pad(value=0)", '"drop"']),
        (
            lambda **k: jrs.reduce(X, "(a p) c -> a p", "max", p=2, **k),
            ["jrs.Pad(value=0)", '"drop"'],
        ),
        (lambda **k: jrs.unflatten(X, 0, (2, 3), **k), ['"pad"']),
        (lambda **k: jrs.space_to_depth(X[..., None], 2, **k), ['"pad"', '"drop"']),
        (lambda **k: jrs.windows(X, 3, stride=2, **k), ['"pad"', '"drop"']),
    ],
)
def test_the_default_refuses_and_names_the_settings_that_work(call, fixes):
    with pytest.raises(jrs.ShapeError) as caught:
        call()
    assert re.findall(r"remainder=(\S+) to", str(caught.value)) == fixes
    for fix in fixes:
        call(remainder=eval(fix))


def split(x, k=2, remainder="pad"):
    return jrs.rearrange(x, "(n k) c -> n k c", k=k, remainder=remainder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split(X, remainder="ceil"), "remainder must be"),
        (lambda: split(X, remainder=None), "remainder must be"),
        (lambda: split(X, remainder={"kk": "pad"}), "`kk`.*Did you mean `k`"),
        (lambda: split(X, remainder={"k": "pad", "n": "drop"}), "two different settings"),
        (lambda: split(X, remainder={0: "pad"}), "axis names"),
        (lambda: split(X, k=10**12), "the limit is"),
        (lambda: split(X, k=10**9), "would add"),
        (lambda: split(X.astype(int), remainder=jrs.Pad(0.5)), "does not hold"),
        (lambda: split(jnp.ones((5, 4), "uint8"), remainder=jrs.Pad(-1)), "does not hold"),
        (lambda: split(X.astype(int), remainder=jrs.Pad(-np.inf)), "does not hold"),
        (lambda: split(X.astype("float16"), remainder=jrs.Pad(-1e9)), "does not hold"),
        (lambda: split(X, remainder=jrs.Pad(1j)), "does not hold"),
        (
            lambda: jrs.unflatten(X[:0], 0, (2, 2), remainder=jrs.Pad(mode="edge")),
            "nothing to copy",
        ),
        (lambda: jrs.reduce(X, "(n 2) c -> n c", np.var, remainder="pad"), "a function cannot"),
        (lambda: jrs.Pad(0, "edge"), "takes no value"),
        (lambda: jrs.Pad("edge"), "one number"),
        (lambda: jrs.unflatten(X, 0, (1, 5), remainder=jrs.Pad(offset=1)), "do not fit into 5"),
        (lambda: jrs.Pad(offset=-1), "at least 0"),
        (lambda: jrs.Pad(side="left"), "side must be"),
        (lambda: jrs.Pad(mode="symmetric"), "mode must be"),
        (lambda: jax.jit(jrs.Pad)(1.0), "traced"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jrs.ShapeError, match=message):
        call()


def test_a_symbolic_length_must_be_known_to_fit_a_fixed_size():
    def plan(*constraints):
        shape = jax.export.symbolic_shape("n", constraints=constraints)
        return jrs.plan.unflatten(shape, 0, (2, 4), remainder="pad")

    with pytest.raises(jrs.ShapeError, match='constraints=\\["8 >= n"\\]'):
        plan("n <= 9")
    assert plan("8 >= n").output_shape == (2, 4)


def test_a_factor_of_size_zero_is_not_padded():
    assert jrs.unflatten(np.ones(0), 0, (3, 0), remainder="pad").shape == (3, 0)
    with pytest.raises(jrs.PatternError, match="beside a 0"):
        jrs.rearrange(np.ones(3), "(n k) -> n k", k=0, remainder="pad")
    with pytest.raises(jrs.ShapeError, match="not a multiple of 0"):
        jrs.plan.rearrange((0, 3), "(n k) c -> k (n c)", k=2).undo(np.ones((2, 3)))
