"""Which fast path each call gets on each platform, read off the program that it emits."""

import gc
import re
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jreshape as jrs
from jreshape._run.extrema import CPU_LOSES_NAN
from jreshape._run.fast import choice, pooling
from jreshape._run.fast.transposes import XLA_USES_TILES, Transposition, transpose_for_cpu
from jreshape._run.on_jax import run_operations
from jreshape._run.runner import Runner
from tests.run.support import BARRIER, gradient, lowered, operations
from tests.support import ROOT, assert_same, collectives, counting, normal, run_python

PATCHES = "b (h p) (w q) c -> b (h w) (p q c)"
POOL = "b (h p) (w q) c -> b h w c"
IMAGES = (4, 56, 84, 3)
EACH_FAST_PATH = {
    "transpose": jrs.plan.rearrange(IMAGES, PATCHES, p=14, q=14),
    "tiles": jrs.plan.reduce(IMAGES, POOL, "max", p=2, q=2),
    "pooling": jrs.plan.windows(IMAGES, 3, stride=2, axis=2, padding="same", reduction="max"),
    "windows": jrs.plan.windows(IMAGES, 4, stride=2, axis=2),
}
each_fast_path = pytest.mark.parametrize("plan", EACH_FAST_PATH.values(), ids=EACH_FAST_PATH)


def has_cpu_fast_path(plan):
    program = plan._program
    return (
        choice.FastPaths(program).is_large_enough and choice.for_cpu(program) != program.operations
    )


def with_gradient(function):
    return lambda x: (function(x), gradient(function)(x))


def test_a_transposition_is_rewritten_to_an_equal_one_at_any_size():
    """The rules read real sizes here. NumPy carries out what they choose, so nothing compiles."""
    random, seen = np.random.default_rng(0), set()
    for _ in range(300):
        shape = tuple(random.choice([2, 3, 7, 8, 14, 50], 4).tolist())
        axes, cut = tuple(random.permutation(4).tolist()), random.integers(4)
        expected = (x := np.arange(prod(shape)).reshape(shape)).transpose(axes)
        expected = expected.reshape(*expected.shape[:cut], -1)
        plain, itemsize = Transposition(shape, axes, expected.shape), random.choice([1, 2, 4])
        in_jit, standalone = (transpose_for_cpu(plain, it, itemsize) or plain for it in (0, 1))
        for path in (in_jit, standalone):
            found = x.reshape(path.split).transpose(path.axes).reshape(path.shape)
            assert np.array_equal(found, expected)
        seen.add((in_jit.has_barrier, standalone.has_barrier, standalone.is_reversed))
    # A barrier costs a standalone program no fusion, so it has one wherever `jit` does, and more.
    assert {case[:2] for case in seen} == {(False, False), (False, True), (True, True)}
    assert ((False, False, True) in seen) == XLA_USES_TILES


@pytest.mark.parametrize(
    "plan",
    [
        jrs.plan.rearrange((1, 56, 84, 3), PATCHES, p=14, q=14),
        jrs.plan.rearrange((8, 30, 30, 32), "b h w c -> b c h w"),
        jrs.plan.rearrange((6, 12, 500, 64), "b h t d -> b t (h d)"),
        jrs.plan.reduce((4096, 9), "a b -> a", "max"),
        jrs.plan.reduce((8, 10, 15, 20), "b (h 5) (w 5) (d 5) -> b h w d", "max"),
        jrs.plan.reduce(IMAGES, POOL, "prod", p=2, q=2),
        jrs.plan.reduce((64, 2, 257), "a b c -> a c", "sum"),
        jrs.plan.reduce((64, 1, 256), "a b c -> a c", "sum"),
        jrs.plan.windows((8, 4000), 100, stride=50, reduction="sum"),
    ],
    ids=[
        "small",
        "two long axes change places",
        "attention's heads are merged",
        "a long factor",
        "a large group",
        "a product",
        "a long chunk",
        "a group of one",
        "long windows that hardly overlap",
    ],
)
def test_what_keeps_the_plain_path_on_the_cpu(plan):
    assert not has_cpu_fast_path(plan)


@pytest.mark.parametrize("dtype", ["float8_e5m2", "int4"])
def test_dtypes_that_xla_converts_keep_the_plain_path(one_device, dtype):
    assert BARRIER not in lowered(EACH_FAST_PATH["transpose"], IMAGES, dtype)


def test_with_tiles_there_is_no_barrier_where_it_may_lose(one_device):
    shuffle = jrs.plan.rearrange((8, 20, 1600), "b h (g c) -> b h (c g)", g=50)
    patches = jrs.plan.rearrange((2, 3, 224, 112), "b c (h p) (w q) -> b (h w) (c p q)", p=14, q=14)
    for plan, dtype in ((shuffle, "float32"), (patches, "bfloat16")):
        assert (BARRIER in lowered(plan, plan.input_shape, dtype)) != XLA_USES_TILES


def test_an_eager_call_has_a_barrier_where_jit_would_lose_a_fusion_by_it(one_device):
    plan = jrs.plan.rearrange((4, 64, 80, 3), PATCHES, p=4, q=4)
    in_jit, eager = (lowered(f, plan.input_shape) for f in (plan, plan._runner._compiled))
    assert BARRIER in eager and BARRIER not in in_jit
    assert operations(in_jit).count("reverse") == 2 * XLA_USES_TILES


def test_no_fast_path_keeps_a_tracer(one_device):
    gc.freeze()  # or the check would search the whole heap again and again
    try:
        with jax.checking_leaks():
            for plan in EACH_FAST_PATH.values():
                function = with_gradient(Runner(plan._program))
                traced = jax.jit(function).trace(jax.ShapeDtypeStruct(IMAGES, "float32"))
                assert "platform_index" in str(traced.jaxpr)
    finally:
        gc.unfreeze()


def test_a_row_of_bytes_must_be_longer_to_get_a_barrier(one_device):
    plan = jrs.plan.rearrange((30, 4, 168, 49), "b c (h p) (w q) -> b (h w) (c p q)", p=7, q=7)
    assert BARRIER in lowered(plan, plan.input_shape)
    assert BARRIER not in lowered(plan, plan.input_shape, "uint8")


@pytest.mark.parametrize(("heads", "has_barrier"), [(16, True), (3, False)])
def test_narrow_runs_of_an_odd_length_never_get_a_loop_that_divides(one_device, heads, has_barrier):
    plan = jrs.plan.rearrange((6, heads, 256, 72), "b h t d -> b t (h d)")
    text = lowered(plan, plan.input_shape, "uint8")
    assert (BARRIER in text) == has_barrier
    assert ("reverse" in operations(text)) == (has_barrier and XLA_USES_TILES)


def test_a_differentiated_transpose_has_no_barrier(one_device):
    text = lowered(gradient(EACH_FAST_PATH["transpose"]), IMAGES)
    assert BARRIER not in text and "reverse" not in operations(text)


def test_a_barrier_survives_in_the_compiled_program_and_copies_nothing(one_device):
    compiled = jax.jit(partial(EACH_FAST_PATH["transpose"])).lower(jnp.zeros(IMAGES)).compile()
    text = compiled.as_text()
    found = re.findall(r" (fusion|call|copy|conditional)\(", text[text.index("ENTRY") :])
    assert found == ["fusion", "call"]
    assert compiled.memory_analysis().temp_size_in_bytes == 0


@pytest.mark.parametrize(
    ("reduction", "p", "q", "channels"),
    [("max", 2, 2, 3), ("min", 8, 8, 15), ("sum", 8, 8, 15), ("mean", 2, 2, 3)],
)
def test_short_factors_are_reduced_by_slices(one_device, reduction, p, q, channels):
    text = lowered(lambda x: jrs.reduce(x, POOL, reduction, p=p, q=q), (4, 64, 80, channels))
    assert operations(text).count("slice") == p + q
    assert BARRIER in text and "reduce" not in operations(text)
    first = re.search(r"slice .* -> tensor<(.*)xf32>", text).group(1)
    assert first == f"4x{64 // p}x1x{80 // q}x{q}x{channels}"  # the outer factor goes first


@pytest.mark.parametrize("channels", [16, 256])
def test_a_long_chunk_is_sliced_only_where_no_convolution_can_take_it_in(one_device, channels):
    shape = (4, 16, 16, channels)
    plan = jrs.plan.reduce(shape, POOL, "max", p=2, q=2)
    padded = jrs.plan.reduce(shape, POOL, "max", p=3, q=3, remainder="pad")
    assert ("slice" in operations(lowered(plan, shape))) == CPU_LOSES_NAN
    assert "slice" in operations(lowered(padded, shape))
    assert "slice" in operations(lowered(plan._runner._compiled, shape))  # an eager call
    backward = operations(lowered(gradient(plan), shape))
    assert "slice" in backward and "pad" not in backward


@pytest.mark.parametrize(
    ("pattern", "channels", "dtype", "skips_crop"),
    [
        (POOL, 16, "float32", True),
        (POOL, 15, "float32", False),
        (POOL, 16, "bfloat16", False),
        ("b (p h) (w q) c -> b h w c", 16, "float32", False),  # these are no tiles
    ],
)
def test_a_remainder_is_dropped_without_a_copy(one_device, pattern, channels, dtype, skips_crop):
    plan = jrs.plan.reduce((4, 21, 21, channels), pattern, "mean", p=2, q=2, remainder="drop")
    found = operations(lowered(plan, plan.input_shape, dtype))
    assert ("reduce_window" in found, "slice" in found) == (skips_crop, not skips_crop)


@pytest.mark.parametrize(
    ("length", "side", "skips_crop"), [(48, "end", True), (44, "end", False), (48, "start", False)]
)
def test_a_crop_stays_if_it_changes_the_windows(one_device, length, side, skips_crop):
    padded = jrs.plan.unflatten((length, 512), 0, (-1, 51), remainder=jrs.Pad(side=side))
    pool = jrs.plan.windows((length, 512), 12, stride=4, axis=0, reduction="sum")
    plan, x = padded.inverse.then(pool), counting((1, 51, 512)) % 7
    assert_same(jax.jit(plan)(x), plan(x))
    assert (f"tensor<{length}x512x" not in lowered(plan, x.shape)) == skips_crop


@pytest.mark.parametrize(
    ("shape", "is_sliced"), [((2048, 2, 3), True), ((2046, 2, 3), False), ((2048, 2, 257), False)]
)
def test_numpy_slices_where_there_are_many_short_chunks(monkeypatch, shape, is_sliced):
    calls, by_slices = [], pooling._slices_numpy
    monkeypatch.setattr(pooling, "_slices_numpy", lambda *a: calls.append(1) or by_slices(*a))
    x = counting((shape[0] // 2, *shape[1:]))
    assert_same(jrs.reduce(x, "a b c -> a c", "max"), x.max(1))
    assert bool(calls) == is_sliced


@pytest.mark.parametrize(
    ("size", "stride", "blocks"), [(400, 160, 3), (16, 1, 16), (17, 1, 0), (8, 509, 0)]
)
def test_windows_are_gathered_whole_and_added_back_in_blocks(one_device, size, stride, blocks):
    plan = jrs.plan.windows((8, 4080), size, stride=stride)
    assert f"slice_sizes = array<i64: 8, {size}>" in lowered(plan, plan.input_shape)
    for function, shape in ((gradient(plan), plan.input_shape), (plan.backward, plan.output_shape)):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, "float32"))
        text, cuda = (traced.lower(lowering_platforms=(it,)).as_text() for it in ("cpu", "cuda"))
        assert ("scatter" in operations(text)) == (blocks == 0)
        assert (BARRIER in text) == (blocks > 0)
        assert "scatter" not in operations(cuda)


@each_fast_path
def test_the_fast_path_is_that_of_the_platform_that_is_lowered_for(one_device, plan):
    traced = jax.jit(with_gradient(plan)).trace(jax.ShapeDtypeStruct(IMAGES, "float32"))
    cpu, cuda, tpu = (
        traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu")
    )
    assert BARRIER in cpu
    for text in (cuda, tpu):
        assert BARRIER not in text and "reverse" not in operations(text)
    has_bits = plan in (EACH_FAST_PATH["tiles"], EACH_FAST_PATH["pooling"])
    assert ("popcnt" in operations(cuda)) == has_bits
    assert not {"popcnt", "optimization_barrier"} & set(operations(tpu))


@each_fast_path
def test_plain_turns_the_fast_paths_off_and_leaves_no_trace_behind(one_device, plan):
    x = jax.ShapeDtypeStruct(IMAGES, "float32")
    for function in map(jax.jit, map(with_gradient, (plan, plan._runner._compiled))):
        assert BARRIER in function.lower(x).as_text()
        with jrs.plain():
            assert not re.search("cond|inlineable|rev|custom", str(function.trace(x).jaxpr))
        assert BARRIER in function.lower(x).as_text()


@each_fast_path
def test_jet_works_on_a_plain_program(one_device, plan):
    x, tangent = jnp.asarray(normal(IMAGES)), jnp.asarray(normal(IMAGES, 1))
    with jrs.plain():
        y, (first,) = jax.jit(lambda x, t: jet.jet(plan, (x,), ([t],)))(x, tangent)
    assert_same(y, plan(np.asarray(x)))
    assert np.vdot(first, y) == pytest.approx(np.vdot(tangent, plan.backward(y, x)), rel=1e-3)


@each_fast_path
def test_the_cpu_has_fast_paths_only_where_nothing_can_be_sharded(plan, request):
    assert BARRIER not in lowered(plan, IMAGES)  # there are eight devices
    assert (
        BARRIER in lowered(Runner(plan._program)._compiled, IMAGES)
        or plan is EACH_FAST_PATH["windows"]
    )
    request.getfixturevalue("one_device")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",))):
        assert BARRIER not in lowered(with_gradient(plan), IMAGES)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("tiles", AxisType.Explicit),
        ("tiles", "manual"),
        ("pooling", AxisType.Auto),
        ("pooling", AxisType.Explicit),
        ("windows", AxisType.Explicit),
        ("windows", "manual"),
    ],
)
def test_the_gpus_fast_paths_run_on_a_mesh_with_no_collective(name, kind):
    """They run on the CPU here, and XLA partitions a program in the same way for both."""
    plan = EACH_FAST_PATH[name]
    mesh = jax.make_mesh(
        (2,), ("x",), axis_types=(AxisType.Explicit if kind == "manual" else kind,)
    )
    x, g = normal((2, *IMAGES)).round(), normal((2, *plan.output_shape))
    on_gpu = jax.vmap(partial(run_operations, choice.for_gpu(plan._program), ""))

    def backward(x, g):
        return jax.vjp(on_gpu, x)[1](g)[0]

    if kind == "manual":
        backward = jax.shard_map(backward, mesh=mesh, out_specs=P("x"))
    sharded = jax.device_put((x, g), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert collectives(backward, *sharded) == []
        found = jax.jit(backward)(*sharded)
    np.testing.assert_allclose(np.asarray(found)[1], plan.backward(g[1], x[1]), atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_axis_that_may_be_sharded_is_not_sliced_on_a_gpu(kind):
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (kind,))
    x = jax.ShapeDtypeStruct((4, 2**13), "float32", sharding=NamedSharding(mesh, P("x")))
    with jax.sharding.use_abstract_mesh(mesh):
        whole, pooled = (
            jax.jit(gradient(partial(jrs.reduce, pattern=pattern, reduction="max")))
            .trace(x)
            .lower(lowering_platforms=("cuda",))
            .as_text()
            for pattern in ("d t -> t", "d (t 2) -> d t")
        )
    assert "popcnt" not in whole and "popcnt" in pooled


def test_an_out_sharding_keeps_the_plain_path_on_the_cpu(one_device):
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    whole = NamedSharding(mesh, P())
    plan = jrs.plan.rearrange(IMAGES, PATCHES, p=14, q=14, out_sharding=whole)
    assert BARRIER not in lowered(plan, IMAGES)


def test_symbolic_sizes_keep_the_plain_path(one_device):
    shape = jax.export.symbolic_shape("b, 128, 128, 3")
    function = jax.jit(lambda x: jrs.reduce(x, POOL, "max", p=2, q=2))
    text = jax.export.export(function)(jax.ShapeDtypeStruct(shape, "float32")).mlir_module()
    assert BARRIER not in text and "reduce" in operations(text)


def test_the_audit_sees_the_plain_program(one_device):
    def model(x):
        return EACH_FAST_PATH["transpose"](x), EACH_FAST_PATH["tiles"](x)

    assert BARRIER in lowered(model, IMAGES)
    report = jrs.audit(model, jnp.zeros(IMAGES))
    assert len(report.steps) == 2 and not report.findings


def test_tracing_starts_no_backend_and_one_device_gets_the_fast_paths():
    code = f"""
import jax, jreshape as jrs
x = jax.ShapeDtypeStruct({IMAGES}, "float32")
pool = lambda x: jrs.reduce(x, {POOL!r}, "max", p=2, q=2).sum()
frames = lambda x: jrs.windows(x, 3, stride=2, reduction="mean").sum() + jrs.windows(x, 2).sum()
traced = jax.jit(jax.grad(lambda x: pool(x) + frames(x))).trace(x)
jax.config.update("jax_num_cpu_devices", 2)  # which raises if a backend has started
print(traced.lower().as_text())
"""
    assert BARRIER in run_python("-c", code)


def test_only_the_runner_imports_the_fast_paths():
    files = (ROOT / "jreshape" / "_run").glob("*.py")
    assert [f.name for f in files if "from .fast" in f.read_text("utf-8")] == ["runner.py"]
