"""Each fast path computes what the plain program does, under every transformation."""

from functools import partial
from math import prod

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jreshape as jrs
from jreshape._core.program import lower
from jreshape._run.fast import choice
from jreshape._run.fast import windows as fast_windows
from jreshape._run.fast.pooling import SlicedPooling
from jreshape._run.fast.transposes import Transposition
from jreshape._run.fast.uncropped import UncroppedPooling
from jreshape._run.fast.windows import FastWindows
from jreshape._run.on_jax import FastPath, run_jax, run_operations
from jreshape._run.runner import Runner
from tests.run.support import assert_same_bits, random_bits
from tests.support import assert_same, normal, patterns

pytestmark = pytest.mark.usefixtures("any_size")

BITS = ["uint8", "bfloat16", "float16", "float32", "complex64"]
NUMBERS = ["uint8", "int8", "int32", "bfloat16", "float16", "float32"]
REDUCTIONS = ["max", "min", "sum", "mean"]
CHOICES = {
    "cpu": choice.for_cpu,
    "eager": partial(choice.for_cpu, is_standalone=True),
    "gpu": choice.for_gpu,
}
platforms = st.sampled_from(list(CHOICES))


def on_fast_paths(program, platform, kind=FastPath):
    """The program in a platform's fast paths, to be run on the CPU, or None if none is a `kind`."""
    chosen = CHOICES[platform](program)
    if any(isinstance(each, kind) for each in chosen):
        return partial(run_operations, chosen, "")
    return None


def both(plan, platform, kind):
    assume(0 not in plan.output_shape and (fast := on_fast_paths(plan._program, platform, kind)))
    return fast, partial(run_jax, plan._program)


def with_ties(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(0, 4, shape).astype(dtype)


def assert_close(found, expected):
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        rounding = 4 * jnp.finfo(a.dtype).eps if jnp.issubdtype(a.dtype, jnp.inexact) else 0
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=float(rounding), atol=8 * float(rounding))


@st.composite
def transposes(draw):
    """Every factor has an odd chance to end the result, which decides among the rules."""
    names = list("abcde")[: draw(st.integers(2, 5))]
    sizes = {name: draw(st.sampled_from([3, 2, 1, 5])) for name in names}
    order = draw(st.permutations(names))
    cut = draw(st.integers(0, len(names) - 1))
    pattern = f"({' '.join(names)}) -> ({' '.join(order[:cut])}) ({' '.join(order[cut:])})"
    return jrs.plan.rearrange((prod(sizes.values()),), pattern, **sizes), pattern, sizes


@st.composite
def tiles(draw):
    reduction = draw(st.sampled_from(REDUCTIONS))
    if draw(st.booleans()):
        shape, pattern, sizes = draw(patterns("reduce"))
        return jrs.plan.reduce(shape, pattern, reduction, **sizes)
    shape = draw(st.tuples(st.integers(4, 7), st.integers(4, 7), st.sampled_from([1, 3, 20])))
    side = draw(st.sampled_from(["start", "end", "both"]))
    sizes = {name: draw(st.integers(1, 3)) for name in "pq"}
    pattern = "(h p) (w q) c -> h w c"
    return jrs.plan.reduce(shape, pattern, reduction, remainder=jrs.Pad(side=side), **sizes)


@st.composite
def windows(draw, reductions=(None,)):
    shape = draw(st.lists(st.sampled_from([8, 5, 1, 21]), min_size=1, max_size=3))
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, 2))]
    dilations = [draw(st.sampled_from([1, 1, 2])) if shape[axis] > 1 else 1 for axis in axes]
    most = [
        (shape[axis] + 1) // 2 if d == 2 else shape[axis]
        for axis, d in zip(axes, dilations, strict=True)
    ]
    sizes = tuple(
        min(n, draw(st.sampled_from([3, 2, 19] if len(axes) == 1 else [3, 2]))) for n in most
    )
    return jrs.plan.windows(
        tuple(shape),
        sizes,
        stride=tuple(draw(st.integers(1, 4)) for _ in axes),
        dilation=tuple(dilations),
        axis=tuple(axes),
        padding=draw(st.sampled_from([0, 0 if 2 in dilations else "same"])),
        mode=draw(st.sampled_from(["constant", "constant", "reflect", "wrap", "edge"])),
        reduction=draw(st.sampled_from(reductions)),
        remainder="drop",
    )


@st.composite
def pools_that_drop(draw):
    shape = draw(st.tuples(st.integers(3, 8), st.integers(9, 14), st.sampled_from([16, 260])))
    reduction, (p, q, _) = draw(st.sampled_from(REDUCTIONS)), draw(st.permutations([1, 2, 3]))
    if pattern := draw(st.sampled_from(["(h p) (w q) c -> c w h", "(h p) (q w) c -> h w c", ""])):
        return jrs.plan.reduce(shape, pattern, reduction, p=p, q=q, remainder="drop")
    return jrs.plan.windows(shape, 9, stride=p + 1, axis=1, reduction=reduction, remainder="drop")


pools = tiles() | windows(REDUCTIONS)


@settings(max_examples=10)
@given(transposes(), st.sampled_from(["cpu", "eager"]), st.sampled_from(BITS))
def test_a_transpose_keeps_every_bit(case, platform, dtype):
    plan, pattern, sizes = case
    fast, _ = both(plan, platform, Transposition)
    x = random_bits(plan.input_shape, dtype)
    assert_same_bits(jax.jit(fast)(x), einops.rearrange(x, pattern, **sizes))


@settings(max_examples=8)
@given(windows(), platforms, st.sampled_from(BITS))
def test_windows_keep_every_bit(plan, platform, dtype):
    assume(dtype != "bfloat16" or np.all(plan.mask))  # XLA's padding changes a NaN's payload
    fast, _ = both(plan, platform, FastWindows)
    x = random_bits(plan.input_shape, dtype)
    assert_same_bits(jax.jit(fast)(x), plan(x))


@settings(max_examples=14)
@given(pools, platforms, st.sampled_from(NUMBERS), st.booleans())
def test_pooling_gives_the_plain_result_and_dtype(plan, platform, dtype, has_nan):
    fast, plain = both(plan, platform, SlicedPooling)
    x = with_ties(plan.input_shape, dtype) * np.array(40).astype(dtype)  # sums overflow 8 bits
    if has_nan and jnp.issubdtype(dtype, jnp.floating):
        x.flat[::7], x.flat[3::11] = np.nan, -np.inf
    assert_close(*jax.jit(lambda x: (fast(x), plain(x)))(x))


@settings(max_examples=20)
@given(pools_that_drop(), st.sampled_from(["float32", "float32", "int8"]))
def test_pooling_without_its_crop_gives_numpys_result(plan, dtype):
    fast, _ = both(plan, "cpu", UncroppedPooling)
    x = with_ties(plan.input_shape, dtype)
    if dtype == "float32":
        x.flat[::37] = np.nan
    np.testing.assert_allclose(jax.jit(fast)(x), plan(x), rtol=1e-6)


@settings(max_examples=80)
@given(pools, st.sampled_from([*NUMBERS, "float64", ">i2", "bool"]), st.booleans())
def test_numpy_pooling_gives_the_plain_result_and_dtype(plan, dtype, has_nan):
    class Subclass(np.ndarray):
        """It takes the plain path."""

    both(plan, "eager", SlicedPooling)
    fast, x = Runner(plan._program), (with_ties(plan.input_shape) * 40).astype(dtype)
    if has_nan and x.dtype.kind == "f":
        x.flat[::7] = np.nan
    before = x.copy()
    found = fast(x)
    assert_same(found, fast(x.view(Subclass)))
    assert_same_bits(x, before)
    assert not np.may_share_memory(found, x)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 2048)])
def test_narrow_floats_are_added_in_float32(convert, dtype, large):
    """In the dtype itself, each 1 would be lost beside the large number."""
    plan = jrs.plan.reduce((2, 5), "a b -> a", "sum")
    x = convert(np.array([[large, 1, 1, 1, 1]] * 2).astype(dtype))
    assert_same(Runner(plan._program)(x), np.full(2, large + 4).astype(dtype))


def derivatives(function, x, tangent, weights):
    """The value and the gradient of a quadratic loss, both their tangents, and a mapped call."""

    def loss(x):
        y = function(x)
        return jnp.sum(y**2 * weights) / 2, y

    (gradient, y), (second, jvp) = jax.jvp(jax.grad(loss, has_aux=True), (x,), (tangent,))
    mapped = jax.vmap(function, -1)(jnp.stack([x, tangent], -1))
    return {"value": y, "jvp": jvp, "gradient": gradient, "second": second, "vmap": mapped}


def derivatives_in_numpy(plan, x, tangent, weights):
    """The same, from the plan's own backward rule. These plans are piecewise linear."""
    y = plan(x)
    rows = np.eye(y.size, dtype="float32").reshape(-1, *y.shape)
    jvp = np.reshape([np.vdot(plan.backward(row, x), tangent) for row in rows], y.shape)
    gradient, second = (plan.backward(z * weights, x) for z in (y, jvp))
    mapped = np.stack([y, plan(tangent)])
    return {"value": y, "jvp": jvp, "gradient": gradient, "second": second, "vmap": mapped}


def pooled(size, reduction, shape=(2, 22), **options):
    return partial(jrs.plan.windows, shape, size, reduction=reduction, remainder="pad", **options)


# One case for each way in which a fast path computes its tangent.
TANGENTS = {
    "transpose": ("eager", partial(jrs.plan.rearrange, (2, 5, 3), "a b c -> b (a c)")),
    "mean of tiles, after a crop": (
        "cpu",
        partial(jrs.plan.reduce, (5, 16), "(n 2) c -> n c", "mean", remainder="drop"),
    ),
    "max of tiles": ("cpu", pooled(3, "max", stride=3)),
    "mean of tiles": ("cpu", pooled(3, "mean", stride=3)),
    "short sum": ("cpu", pooled(3, "sum", (8, 16), axis=0, stride=2)),
    "min by blocks": ("cpu", pooled(3, "min", stride=2, dilation=2)),
    "mean by blocks": ("cpu", pooled((3, 2), "mean", (8, 5), stride=2, padding="same")),
    "long max": ("cpu", pooled(17, "max")),
    "long mean": ("cpu", pooled(17, "mean")),
    "max by offsets": ("gpu", pooled(3, "max", stride=2, padding="same")),
    "mean by offsets": ("gpu", pooled(3, "mean", padding="same", mode="reflect")),
    "windows in blocks": ("cpu", pooled(5, None, stride=2)),
    "windows by offsets": ("gpu", pooled(3, None, padding="same", mode="wrap")),
}


@pytest.mark.parametrize(("platform", "make"), TANGENTS.values(), ids=TANGENTS)
def test_derivatives_are_as_in_numpy(platform, make):
    plan = make()
    shapes = plan.input_shape, plan.input_shape, plan.output_shape
    arrays = [with_ties(shape, seed=seed) for seed, shape in enumerate(shapes)]
    found = jax.jit(partial(derivatives, on_fast_paths(plan._program, platform)))(*arrays)
    is_close = partial(np.testing.assert_allclose, rtol=1e-5, strict=True)
    jax.tree.map(is_close, found, derivatives_in_numpy(plan, *arrays))


@pytest.mark.parametrize(
    ("platform", "shape", "size", "stride"),
    [("cpu", (40,), 20, 1), ("cpu", (9, 8), (3, 4), (2, 2)), ("gpu", (2, 23), 8, 3)],
)
def test_joining_windows_is_as_in_numpy(platform, shape, size, stride):
    plan = jrs.plan.windows(shape, size, stride=stride)
    fast = on_fast_paths(lower(("undo",), plan._steps[0].undone()), platform, FastWindows)
    y, g = normal(plan.output_shape), normal(shape)
    found, (gradient,) = jax.jit(lambda y: (fast(y), jax.vjp(fast, y)[1](g)))(y)
    np.testing.assert_allclose(found, plan.undo(y), atol=1e-6)
    assert np.vdot(gradient, y) == pytest.approx(np.vdot(g, plan.undo(y)), abs=1e-4)


@pytest.mark.parametrize(
    ("shape", "size", "options", "way"),
    [
        ((2, 9, 8), (3, 2), {"axis": (2, 1), "stride": (2, 3), "dilation": (1, 2)}, "offsets"),
        ((2, 22), 6, {"stride": 4}, "blocks"),
        ((2, 22), 6, {"stride": 4, "padding": 3, "mode": "reflect"}, "blocks"),
        ((5, 6), (3, 3), {"padding": "same", "mode": "wrap", "axis": (0, 1)}, "offsets"),
        ((2, 22), 5, {"stride": 7, "dilation": 2}, "blocks"),
        ((22, 2), 7, {"axis": 0, "stride": 3}, "gathered"),
        ((9, 2, 11), (4, 3), {"axis": (2, 0), "stride": (2, 4), "dilation": (2, 1)}, "gathered"),
    ],
)
def test_each_way_of_a_gpu_to_add_windows_back(monkeypatch, shape, size, options, way):
    monkeypatch.setattr(fast_windows, "LARGEST_WINDOW", 64 if way == "offsets" else 4)
    plan = jrs.plan.windows(shape, size, remainder="drop", **options)
    fast, g = on_fast_paths(plan._program, "gpu", FastWindows), with_ties(plan.output_shape)
    backward = jax.jit(lambda g: jax.vjp(fast, np.zeros(shape, "float32"))[1](g)[0])
    assert_same(jax.jit(fast)(normal(shape)), plan(normal(shape)))
    assert_same(backward(g), plan.backward(g))
    text = backward.lower(g).as_text()
    assert "scatter" not in text and ("gather" in text) == (way == "gathered")


LINEAR = {
    "transpose": lambda: jrs.plan.rearrange((2, 6, 15), "b (h p) (w q) -> b w (p h q)", p=3, q=5),
    "tiles": lambda: jrs.plan.reduce((2, 6, 4), "b (h 3) (w 2) -> b h w", "sum"),
    "pooling": lambda: jrs.plan.windows((2, 11), 3, stride=2, reduction="sum"),
    "windows": lambda: jrs.plan.windows((2, 11), 5, stride=2),
}


@pytest.mark.parametrize("make", LINEAR.values(), ids=LINEAR)
def test_a_fast_path_transposes_exports_and_runs_in_a_loop(make):
    plan = make()
    fast, x, g = Runner(plan._program), with_ties(plan.input_shape), with_ties(plan.output_shape)
    assert "platform_index" in str(jax.make_jaxpr(fast)(x))
    exported = jax.export.export(jax.jit(fast), platforms=["cpu", "cuda", "tpu"])(x)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    step = jax.checkpoint(lambda total, x: (total + jnp.sum(fast(x) * g), None))

    def every_way(x, g):
        y, backward = jax.vjp(restored.call, x)
        looped = jax.grad(lambda xs: jax.lax.scan(step, 0.0, xs)[0])(jnp.stack([x, x]))
        return y, (*backward(g), *jax.linear_transpose(fast, x)(g), looped[1])

    y, gradients = jax.jit(every_way)(x, g)
    assert_same(y, plan(x))
    for gradient in gradients:
        assert_same(gradient, plan.backward(g))


@pytest.mark.parametrize("make", LINEAR.values(), ids=LINEAR)
def test_an_unusual_array_is_typed_as_in_the_plain_path(make):
    plan = make()
    functions = Runner(plan._program), partial(run_jax, plan._program)

    def both_ways(*scalars):  # Inside jit, the branches for all platforms must have one type.
        arrays = [jnp.broadcast_to(scalar, plan.input_shape) for scalar in scalars]
        return [[function(x) for function in functions] for x in arrays]

    for found, expected in jax.jit(both_ways)(1.5, 2, True, np.complex64(1j)):  # two are weak
        assert jax.typeof(found) == jax.typeof(expected)
        assert_same(found, expected)


def test_integers_pass_through_a_function_that_is_differentiated():
    fast = Runner(LINEAR["transpose"]()._program)
    pool = Runner(LINEAR["tiles"]()._program)

    @jax.jit
    def function(scale, a, b):
        return scale * (fast(a).sum() + pool(b).sum()).astype("float32")

    a, b = jnp.ones((2, 6, 15), "int32"), jnp.ones((2, 6, 4), "int32")
    assert jax.grad(function, (0, 1, 2), allow_int=True)(1.0, a, b)[0] == a.size + b.size


@pytest.mark.parametrize(
    ("dtype", "size", "stride"),
    [  # On the CPU, 4 every 2 are added in blocks, and the others are scattered.
        ("bool", 4, 2),
        ("bool", 20, 1),
        ("uint8", 4, 2),
        ("int32", 2, 4),
        ("bfloat16", 20, 1),
        ("complex64", 4, 2),
    ],
)
def test_windows_of_any_dtype_are_added_back(dtype, size, stride):
    plan = jrs.plan.windows((2, 22), size, stride=stride)
    g = with_ties(plan.output_shape, dtype)
    program = lower(("backward",), plan._steps[0].transposed())
    functions = [on_fast_paths(program, platform, FastWindows) for platform in ("cpu", "gpu")]
    for found in jax.jit(lambda g: [function(g) for function in functions])(g):
        assert_same(found, plan.backward(g))


def test_bfloat16_windows_compile():
    x = random_bits((4, 8192), "bfloat16")
    plan = jrs.plan.windows(x.shape, 2, stride=5)
    assert_same_bits(plan(jnp.asarray(x)), plan(x))
    with jrs.plain():
        assert_same_bits(plan(jnp.asarray(x)), plan(x))
