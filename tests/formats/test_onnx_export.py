"""An exported model gives the plan's values, in onnxruntime and when it is loaded back."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

import jreshape as jrs
from jreshape import onnx as jonnx
from tests.formats.chains import REDUCTIONS, chains, windows_with_options
from tests.formats.onnx_models import run_onnxruntime, session_of
from tests.support import assert_same, counting, normal, patterns, reshape_pairs

B, H, W = jax.export.symbolic_shape("b, h, w")


def exported(plan, dtype="float32"):
    model = jonnx.export(plan, dtype=dtype)
    onnx.checker.check_model(model, full_check=True)
    return model


def assert_gives(model, x, expected):
    """With and without onnxruntime's optimizer, which rewrites the graph."""
    for optimized in (False, True):
        (found,) = session_of(model, optimized).run(None, {"x": x})
        if expected.dtype.kind == "f":
            tolerance = 100 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
        else:
            assert_same(found, expected)


def in_jax(plan, x):
    with jax.enable_x64(x.dtype.itemsize == 8):
        return np.asarray(plan(jnp.asarray(x)))


def in_numpy(plan, x):
    """Much quicker than compiling each random plan, and the same for float32."""
    with np.errstate(all="ignore"):
        return np.asarray(plan(x))


@given(reshape_pairs(), st.sampled_from("CF"))
def test_reshapes(shapes, order):
    model, x = exported(jrs.plan.reshape(*shapes, order=order)), counting(shapes[0])
    assert_gives(model, x, x.reshape(shapes[1], order=order))
    assert_same(jonnx.load(model)(x), x.reshape(shapes[1], order=order))


@given(st.sampled_from(["rearrange", "repeat"]), st.data())
def test_patterns_with_empty_axes(verb, data):
    shape, pattern, sizes = data.draw(patterns(verb, least_size=0))
    plan, x = getattr(jrs.plan, verb)(shape, pattern, **sizes), counting(shape)
    assert_gives(exported(plan), x, plan(x))


def test_an_empty_repeat():
    plan = jrs.plan.repeat((2, 2), "a b -> b (a k)", k=0)
    assert_gives(exported(plan), counting((2, 2)), counting((2, 0)))


@settings(max_examples=150)
@given(chains(reductions=[], least_size=0))
def test_chains_that_move_data_run_and_load_back(chain):
    shape, build = chain
    plan, x = build(shape), counting(shape) + 2
    assert_gives(exported(plan), x, plan(x))
    assert_same(jonnx.load(exported(plan))(x), plan(x))


@given(chains(), st.sampled_from(["float32", "int32", "uint8", "int64"]))
def test_chains_with_reductions(chain, dtype):
    shape, build = chain
    plan, x = build(shape), (normal(shape) if dtype == "float32" else counting(shape, dtype) % 3)
    assert_gives(exported(plan, dtype), x, in_jax(plan, x))


@settings(max_examples=60)
@given(chains(["sum", "mean", "max", "min"]))
def test_one_export_of_a_chain_serves_every_size(chain):
    shape, build = chain
    large = tuple(size + 4 for size in shape)
    symbolic = jax.export.symbolic_shape("b, h, w", constraints=["b >= 4", "h >= 4", "w >= 4"])
    model = exported(build(symbolic))
    for x in (normal(large), normal((4, 9, 7))):
        assert_gives(model, x, in_numpy(build(x.shape), x))


@settings(max_examples=60)
@given(windows_with_options(REDUCTIONS), st.booleans())
def test_windows_with_padding_dilation_and_reduction(build, is_symbolic):
    symbolic = jax.export.symbolic_shape("b, h, w", constraints=["b >= 6", "h >= 6", "w >= 6"])
    x = normal((6, 7, 8))
    model = exported(build(symbolic if is_symbolic else x.shape))
    assert_gives(model, x, in_numpy(build(x.shape), x))


@pytest.mark.parametrize("dtype", ["float32", "bool", "int16"])
@pytest.mark.parametrize("reduction", ["max", "mean", "prod"])
def test_pooling_of_extreme_values_leaves_padding_out(reduction, dtype):
    plan = jrs.plan.windows((9, 7), (3, 2), stride=2, padding="same", reduction=reduction)
    x = extreme_values((9, 7), dtype)
    assert_gives(exported(plan, dtype), x, in_jax(plan, x))


def extreme_values(shape, dtype):
    random = np.random.default_rng(0)
    if dtype == "bool":
        return random.random(shape) < 0.7
    if np.dtype(dtype).kind == "f":
        return random.choice([np.nan, np.inf, -np.inf, 0, 1, 2, -3, 0.5], shape).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "bool", "uint8", "int16", "int32", "int64", "uint64"]
)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_reductions_of_extreme_values_leave_padding_out(reduction, dtype):
    plan = jrs.plan.reduce((9, 7), "a (b 3) -> b a", reduction, remainder="pad")
    x = extreme_values((9, 7), dtype)
    assert_gives(exported(plan, dtype), x, in_jax(plan, x))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "any", "all"])
@pytest.mark.parametrize("shape", [(2, 0), (0, 2)])
def test_empty_reductions(shape, reduction, dtype):
    plan, x = jrs.plan.reduce(shape, "a b -> a", reduction), np.zeros(shape, dtype)
    assert_gives(exported(plan, dtype), x, in_jax(plan, x))


@pytest.mark.parametrize("reduction", ["sum", "prod"])
def test_int64_is_exact_along_a_symbolic_axis(reduction):
    model = exported(jrs.plan.reduce((B, H), "b h -> b", reduction), "int64")
    x = np.array([[2**53 + 1, 3, 1], [3**19, 3**20, -1]])
    assert_gives(model, x, getattr(x, reduction)(1))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int4", "uint4"]
MOVES = [
    jrs.plan.rearrange((2, 5), "a b -> (b a)"),
    jrs.plan.repeat((2, 5), "a b -> a 2 b"),
    jrs.plan.unflatten((2, 5), 1, (-1, 2), remainder=jrs.Pad(3)),
    jrs.plan.windows((2, 5), 2, stride=2, remainder="drop"),
    jrs.plan.windows((2, 5), 4, stride=3, remainder=jrs.Pad(mode="reflect")),
]


@pytest.mark.parametrize("dtype", [*NARROW, "complex64", "uint16"])
@pytest.mark.parametrize("plan", MOVES, ids=str)
def test_rare_dtypes_are_moved_exactly(plan, dtype):
    values = counting((2, 5)) % 8
    values[0, 0] = np.inf if dtype in ("bfloat16", "float8_e5m2") else 1
    x = values.astype(jnp.dtype(dtype))
    model = exported(plan, x.dtype)
    if dtype != "complex64":  # onnxruntime has a kernel for every node, or this raises.
        session_of(model)
    for found in (ReferenceEvaluator(model).run(None, {"x": x})[0], jonnx.load(model)(x)):
        assert found.dtype == x.dtype
        np.testing.assert_array_equal(found.astype(complex), plan(values))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("reduction", ["max", "min", "any"])
def test_rare_dtypes_are_reduced(reduction, dtype):
    plan = jrs.plan.reduce((2, 5), "a (b 2) -> a b", reduction, remainder="pad")
    values = counting((2, 5)) % 8
    model = exported(plan, jnp.dtype(dtype))
    (found,) = ReferenceEvaluator(model).run(None, {"x": values.astype(jnp.dtype(dtype))})
    np.testing.assert_array_equal(found.astype(float), plan(values))


SWIN = "b (h p) (w q) c -> (b h w) (p q) c"


@pytest.mark.parametrize(
    ("symbolic", "shapes", "build"),
    [
        (
            "a*b + 1, 2*a - c, a",
            [(7, 3, 2)],
            lambda s: jrs.plan.repeat(
                s, "x y z -> x y z j k", j=(s[0] - 1) // s[2], k=2 * s[2] - s[1]
            ),
        ),
        (
            "floordiv(h, 2), 3*floordiv(h, 2)",
            [(0, 0), (2, 6)],
            lambda s: jrs.plan.unflatten(s, 0, (-1, 3), remainder=jrs.Pad(mode="wrap")),
        ),
        ("b, t, 12", [(2, 5, 12), (1, 1, 12)], lambda s: jrs.plan.unflatten(s, 2, (3, 4))),
        ("b, t", [(2, 5)], lambda s: jrs.plan.repeat(s, "b t -> b t k", k=s[1] ** 2 + 1)),
        (
            "b, 2*h + b",
            [(3, 7)],
            lambda s: jrs.plan.repeat(s, "a b -> a k b", k=(s[1] - s[0]) // 2),
        ),
        ("b*t, n, 6", [(4, 5, 6)], lambda s: jrs.plan.rearrange(s, "a n (p q) -> (a p) n q", q=2)),
        (
            "b, h, w, 2",
            [(1, 7, 14, 2), (2, 1, 9, 2)],
            lambda s: jrs.plan.rearrange(s, SWIN, p=7, q=7, remainder=jrs.Pad(mode="reflect")),
        ),
        (
            "b, h, w, 6",
            [(2, 3, 1, 6)],
            lambda s: jrs.plan.depth_to_space(s, (2, 3), mode="CRD"),
        ),
        (
            "b, t",
            [(2, 1), (1, 11)],
            lambda s: jrs.plan.windows(s, 4, stride=3, remainder="pad"),
        ),
        ("b, t", [(2, 1), (1, 11)], lambda s: jrs.plan.windows(s, 4, stride=3, remainder="drop")),
    ],
)
def test_symbolic_sizes(symbolic, shapes, build):
    model = exported(build(jax.export.symbolic_shape(symbolic, constraints=["2*a >= c"])))
    for x in map(counting, shapes):
        assert_gives(model, x, build(x.shape)(x))
        assert_same(jonnx.load(model)(x), build(x.shape)(x))


def test_a_symbolic_export_loads_back_with_symbolic_sizes(tmp_path):
    plan = jrs.plan.rearrange((B, H, W, 2), SWIN, p=3, q=3, remainder="pad")
    jonnx.export(plan, tmp_path / "é.json")
    any_size = jax.ShapeDtypeStruct((B, H, W, 2), "float32")
    function = jax.export.export(jax.jit(jonnx.load(tmp_path / "é.json")))(any_size).call
    x = counting((2, 4, 7, 2))
    assert_same(function(x), jrs.rearrange(x, SWIN, p=3, q=3, remainder="pad"))


def test_an_inverse_crops():
    plan, x = (
        jrs.plan.rearrange((1, 5, 4, 2), SWIN, p=3, q=3, remainder="pad"),
        normal((1, 5, 4, 2)),
    )
    assert_same(run_onnxruntime(exported(plan.inverse), plan(x)), x)


def test_a_long_axis_makes_no_large_file():
    cut = jrs.plan.windows((10**6,), 400, stride=160, remainder=jrs.Pad(mode="wrap"))
    pool = jrs.plan.reduce(cut.output_shape, "(a 7) b -> a", "mean", remainder="pad")
    assert exported(cut.then(pool)).ByteSize() < 5000


def test_names_and_types_are_declared():
    plan = jrs.plan.reduce((B, 4), "b (c 2) -> b c", "any")
    graph = jonnx.export(plan, dtype=np.uint8, input_name="y/Cast_1", output_name="y").graph
    assert graph.input[0] == helper.make_tensor_value_info("y/Cast_1", 2, ["b", 4])
    assert graph.output[0] == helper.make_tensor_value_info("y", 9, ["b", 2])


@pytest.mark.parametrize(
    ("plan", "dtype", "message"),
    [
        (jrs.plan.reduce((2,), "a ->", np.sum), "float32", "Python function"),
        (jrs.plan.reduce((2,), "a ->", "sum"), "complex64", "no arithmetic on complex"),
        (jrs.plan.reduce((2,), "a ->", "any"), "complex64", "no arithmetic on complex"),
        (jrs.plan.reduce((2,), "a ->", "max"), str, "holds no numbers"),
        (jrs.plan.reduce((2,), "a ->", "mean"), jnp.float8_e5m2, "no mean of float8_e5m2"),
        (jrs.plan.reduce((2,), "a ->", "sum"), jnp.uint4, "no sum of uint4"),
        (jrs.plan.flatten((2, 2)), jnp.float4_e2m1fn, "opset 21"),
        (jrs.plan.flatten((2, 2)), "datetime64[s]", "opset 21"),
        (jrs.plan.unflatten((3,), 0, (-1, 2), remainder=jrs.Pad(-1)), "uint8", "does not hold"),
        (jrs.plan.repeat((B,), "b -> b h", h=H), "float32", "size h cannot be worked out"),
        (
            jrs.plan.unflatten((H,), 0, (-1, 4), remainder="pad").inverse,
            "float32",
            "size h cannot be worked out",
        ),
    ],
)
def test_what_onnx_cannot_hold_is_refused(plan, dtype, message, tmp_path):
    with pytest.raises(jrs.ShapeError, match=message):
        jonnx.export(plan, tmp_path / "model.onnx", dtype=dtype)
    assert not list(tmp_path.iterdir())
