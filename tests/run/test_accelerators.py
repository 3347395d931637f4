"""Every verb and layer, with its gradient, compiled for an H100 and lowered for a TPU.

Nothing runs. The H100's tests need the `cuda` extra, and are skipped without it.
"""

import inspect
import re
from functools import partial

import einops
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jreshape as jrs
import jreshape.linen
import jreshape.nnx
from benchmarks import h100
from jreshape._run import raising
from tests.run.support import BARRIER, operations

needs_h100 = pytest.mark.skipif(bool(h100.what_is_missing()), reason=h100.what_is_missing())
pytestmark = pytest.mark.usefixtures("one_device", "default_promotion")

PATCHES, POOL = "b (h p) (w q) c -> b (h w) (p q c)", "b (h p) (w q) c -> b h w c"
NCHW = "b c (h p) (w q) -> b c h w"
X = jax.ShapeDtypeStruct((4, 28, 28, 12), "float32")  # large enough for the fast paths
RESNET = {"size": (3, 3), "stride": 2, "axis": (1, 2), "padding": "same"}


def run_time_shape(x):
    return jnp.stack([(x.sum() > 0) + 1, -1]).astype("int32")


VERBS = {
    "reshape": lambda x: jrs.reshape(x, (12, -1), order="F"),
    "flatten": lambda x: jrs.flatten(x, 1),
    "unflatten": lambda x: jrs.unflatten(x, 3, (3, 4)),
    "broadcast_to": lambda x: jrs.broadcast_to(x, (2, *x.shape)),
    "unbroadcast": lambda x: jrs.unbroadcast(x, (28, 1, 12)),
    "rearrange": lambda x: jrs.rearrange(x, PATCHES, p=5, q=5, remainder="pad"),
    "repeat": lambda x: jrs.repeat(x, "b h w c -> b h (w 2) c"),
    "reduce": lambda x: [jrs.reduce(x, POOL, name, p=2, q=2) for name in ("min", "mean", "prod")],
    "space_to_depth": lambda x: jrs.space_to_depth(x, 7),
    "depth_to_space": lambda x: jrs.depth_to_space(x, 2),
    "windows": lambda x: (
        jrs.windows(x, 3, dilation=2, padding="same", mode="wrap"),
        jrs.windows(x, **RESNET, reduction="max"),
        jrs.windows(x, (9, 9), axis=(1, 2), reduction="mean"),
    ),
    "merge_batch": lambda x: jrs.merge_batch({"x": x}, 2),
    "split_batch": lambda x: jrs.split_batch({"x": x}, (2, -1)),
    "microbatch": lambda x: jrs.microbatch({"x": x}, 2),
    "batch_apply": lambda x: jrs.batch_apply(jnp.sin)(x),
    "einsum": lambda x: jrs.einsum(x, x, "b h w (g c), b h v (g c) -> b h g w v", g=3),
    "pack": lambda x: jrs.pack([x, x[:, 0]], "b * c")[0],
    "unpack": lambda x: jrs.unpack(x, [(2, 2), (8,)], "b h w *"),
    "apply": lambda x: jrs.apply(
        jax.nn.softmax, jrs.apply(jnp.add, x, x[0, 0], "b h w c, w c"), "b h [w] c"
    ),
    "split": lambda x: jrs.split(x, "b h w (n d + d) -> b n h w d, b h w d", d=4),
    "concat": lambda x: jrs.concat(x[0, 0], x, "w c, b h w c -> b (1 + h) w c"),
    "reshape_dynamic": lambda x: jrs.reshape_dynamic(x[0], run_time_shape(x), bound=(2, 9408)).data,
    "reshape_dynamic_backward": lambda x: jrs.reshape_dynamic_backward(
        x[0], x[0].ravel(), x.shape[1:]
    ),
}
LAYERS = {
    "Apply": lambda make: make(jnp.cumsum, "b h [w] c"),
    "BatchApply": lambda make: make(jnp.sin),
    "BroadcastTo": lambda make: make((2, 28, 28, 12)),
    "CheckShape": lambda make: make("b h w c"),
    "DepthToSpace": lambda make: make(2),
    "Einsum": lambda make: make("b h w c -> b c"),
    "Flatten": lambda make: make(),
    "Rearrange": lambda make: make(PATCHES, p=14, q=14),
    "Reduce": lambda make: make(POOL, "max", p=2, q=2),
    "Repeat": lambda make: make("b h w c -> b (h 2) w c"),
    "Reshape": lambda make: make((-1, 3)),
    "ReshapeDynamic": lambda make: make(bound=(2, 37632)),
    "SpaceToDepth": lambda make: make(2),
    "Windows": lambda make: make(**RESNET, reduction="min"),
}
NOT_ON_ARRAYS = r"find_pattern|check_|.*_shapes?$|can_broadcast|asnumpy|audit|named|plain"


def in_both_apis(name, x):
    nnx, linen = (LAYERS[name](getattr(api, name)) for api in (jreshape.nnx, jreshape.linen))
    inputs = (x, run_time_shape(x)) if name == "ReshapeDynamic" else (x,)
    return [
        leaf for y in (nnx(*inputs), linen.apply({}, *inputs)) for leaf in jax.tree.leaves(y)[:1]
    ]


def through_plans(x):
    tiles = jrs.plan.windows(x.shape, (8, 8), stride=6, axis=(1, 2), remainder="pad")
    pooling = jrs.plan.windows(x.shape, **RESNET, reduction="max")
    return tiles.undo(tiles(x) * tiles.mask), pooling.backward(pooling(x), x)


EVERYTHING = (
    VERBS | {name: partial(in_both_apis, name) for name in LAYERS} | {"plans": through_plans}
)


@pytest.fixture(autouse=True)
def no_callback(monkeypatch):
    """JAX lowers a callback, which reports a bad run-time shape, only where it has the device."""
    monkeypatch.setattr(raising, "_call_from_every_device", lambda passed, *_, **__: passed)


def test_no_verb_or_layer_is_left_out():
    functions = [name for name in jrs.__all__ if inspect.isfunction(getattr(jrs, name))]
    assert set(VERBS) == {name for name in functions if not re.match(NOT_ON_ARRAYS, name)}
    assert set(LAYERS) == set(jreshape.nnx.__all__) == set(jreshape.linen.__all__)


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_tpu_gets_no_other_platforms_fast_path(name):
    function, *arguments = EVERYTHING[name], X
    if name not in LAYERS:  # a layer's gradient is that of its verb
        function, *arguments = h100.value_and_gradient(function, X)
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert BARRIER not in text and not {"popcnt", "optimization_barrier"} & set(operations(text))


@needs_h100
@pytest.mark.parametrize("name", EVERYTHING)
def test_it_compiles_for_an_h100(name):
    function, *arguments = h100.value_and_gradient(EVERYTHING[name], X)
    text = h100.compiled(function, *arguments).as_text()
    assert "inlineable" not in text
    assert " conditional(" not in text or "dynamic" in name.lower()


def pool(pattern, reduction, **options):
    return lambda x: jrs.reduce(x, pattern, reduction, **options)


@needs_h100
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "shape", "most"),
    [
        (pool(POOL, "max", p=2, q=2), (16, 56, 56, 64), 1.2),
        (pool(NCHW, "min", p=3, q=3, remainder="pad"), (16, 64, 56, 56), 1.2),
        (pool("b (t 2) c -> b t c", "max"), (16, 3000, 64), 1.2),
        (partial(jrs.windows, **RESNET, reduction="max"), (16, 56, 56, 64), 1.2),
        (pool(NCHW, "mean", p=2, q=2), (16, 64, 56, 56), 1.05),
        (partial(jrs.windows, **RESNET, reduction="mean"), (16, 56, 56, 64), 1.05),
        (lambda x: jrs.rearrange(x, PATCHES, p=14, q=14), (16, 224, 224, 3), 1.05),
        (partial(jrs.windows, size=400, stride=160, remainder="pad"), (16, 16001), 1.1),
        (partial(jrs.windows, size=400, stride=160, padding=200, mode="reflect"), (16, 16000), 1.1),
        (partial(jrs.windows, **RESNET), (16, 56, 56, 16), 1.1),
        (partial(jrs.windows, size=96, axis=1), (16, 700, 7), 1.1),
    ],
)
def test_the_bytes_that_an_h100_would_move(function, shape, most, dtype):
    both = h100.value_and_gradient(function, jax.ShapeDtypeStruct(shape, dtype))
    assert round(h100.traffic(*both).over_least, 2) <= most


@needs_h100
def test_a_training_step_moves_and_keeps_less_than_with_einops():
    def loss(library, kernels, x):
        for kernel in kernels:
            x = lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x = library.reduce(jax.nn.relu(x), POOL, "max", p=2, q=2)
        return jnp.mean(x**2)

    kernels = [jax.ShapeDtypeStruct((3, 3, a, b), "float32") for a, b in ((4, 64), (64, 128))]
    x = jax.ShapeDtypeStruct((64, 64, 64, 4), "float32")
    ours, theirs = (h100.traffic(jax.grad(partial(loss, it)), kernels, x) for it in (jrs, einops))
    assert ours.moved < theirs.moved and ours.scratch < theirs.scratch


@needs_h100
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["batch", "rows"])
def test_on_four_h100s_the_fast_paths_apply_and_add_no_collective(kind, spec):
    def function(x):
        windows = jrs.windows(x, 3, stride=2, axis=2, padding="same", reduction="max")
        frames = jrs.windows(x, 4, stride=2, axis=2)
        return pool(POOL, "max", p=2, q=2)(x), jrs.rearrange(x, PATCHES, p=7, q=7), windows, frames

    def gradient(x):
        results, backward = jax.vjp(function, x)
        return backward(results)

    sharding = NamedSharding(Mesh(h100.devices(4), ("x",), axis_types=(kind,)), spec)
    x = jax.ShapeDtypeStruct((8, 56, 56, 12), "float32")
    text = h100.compiled(gradient, x, sharding=sharding).as_text()
    assert "popcnt" in text and " scatter(" not in text
    assert not re.findall("all-reduce|all-gather|all-to-all|collective-permute", text)
