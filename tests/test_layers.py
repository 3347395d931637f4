"""Every layer in both frameworks, and every kind of layer through every transformation."""

import copy
import dataclasses
import inspect
import pickle
from itertools import cycle

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jreshape as jrs
import jreshape.linen
import jreshape.nnx

from .support import assert_same, counting, normal

SHAPE = (2, 4, 2, 4)
X = jnp.asarray(normal(SHAPE))


def by_einops(function, *args, **sizes):
    return lambda x: function(x, *args, **sizes)


def reverse(row):
    return row[::-1]


# Each case: how to build the layer from a framework's module, and the same thing by hand.
CASES = {
    "Reshape": (lambda m: m.Reshape((8, -1), batch_dims=1), lambda x: x.reshape(len(x), 8, 4)),
    "Reshape_checked": (
        lambda m: m.Reshape([8], input_shape=[2, 4], order="F", names=["n"]),
        by_einops(einops.rearrange, "... a b -> ... (b a)"),
    ),
    "Flatten": (lambda m: m.Flatten(batch_dims=1), lambda x: x.reshape(len(x), 32)),
    "Flatten_last": (lambda m: m.Flatten(last=2), lambda x: x.reshape(len(x), 4, 8)),
    "BroadcastTo": (
        lambda m: m.BroadcastTo((3, 4, 2, 4)),
        lambda x: jnp.broadcast_to(x[:, None], (len(x), 3, 4, 2, 4)),
    ),
    "ReshapeDynamic": (lambda m: m.ReshapeDynamic(), lambda x: x.reshape(-1, 16)),
    "Rearrange": (
        lambda m: m.Rearrange("b (h p) w c -> b h (w p c)", p=2),
        by_einops(einops.rearrange, "b (h p) w c -> b h (w p c)", p=2),
    ),
    "Repeat": (
        lambda m: m.Repeat("b ... c -> b ... (c r)", r=2),
        lambda x: jnp.stack([x, x], -1).reshape(len(x), 4, 2, 8),
    ),
    "Reduce": (lambda m: m.Reduce("b h w c -> b c", "max"), lambda x: x.max((1, 2))),
    "Apply": (
        lambda m: m.Apply(reverse, "b (g [h]) w c -> b w c ([h] g)", g=2),
        lambda x: einops.rearrange(x[:, np.array([1, 0, 3, 2])], "b (g h) w c -> b w c (h g)", g=2),
    ),
    "CheckShape": (lambda m: m.CheckShape("b h w c", c=4), lambda x: x),
    "SpaceToDepth": (
        lambda m: m.SpaceToDepth(2),
        by_einops(einops.rearrange, "b (h p) (w q) c -> b h w (p q c)", p=2, q=2),
    ),
    "Rearrange_padded": (
        lambda m: m.Rearrange("b (h p) ... -> b h p ...", p=3, remainder={"p": "pad"}),
        lambda x: jnp.concatenate([x, jnp.zeros_like(x[:, :2])], 1).reshape(len(x), 2, 3, 2, 4),
    ),
    "Windows": (
        lambda m: m.Windows(3, stride=2, remainder=jrs.Pad(mode="wrap")),
        lambda x: x[..., np.array([[0, 1, 2], [2, 3, 0]])],
    ),
    "Windows_pooled": (
        lambda m: m.Windows([2], dilation=2, padding="same", mode=["wrap"], reduction="max"),
        lambda x: jnp.maximum(x[..., np.array([3, 0, 1, 2])], x[..., np.array([1, 2, 3, 0])]),
    ),
    "DepthToSpace": (
        lambda m: m.DepthToSpace(2, mode="CRD", channels="first"),
        by_einops(einops.rearrange, "b (c p q) h w -> b c (h p) (w q)", p=2, q=2),
    ),
}
REDUCING = "Reduce", "Windows_pooled"
# The cases in each group run the same kinds of operation. Every other case is a group of its own.
REARRANGING = (
    *("Reshape", "Reshape_checked", "Flatten", "Flatten_last", "CheckShape"),
    *("Rearrange", "SpaceToDepth", "DepthToSpace"),
)
REPEATING = "BroadcastTo", "Repeat"
GROUPS = [REARRANGING, REPEATING, *([c] for c in CASES if c not in REARRANGING + REPEATING)]
SHAPE_TENSOR = jnp.array([-1.0, 16.0])

frameworks = pytest.mark.parametrize("module", [jreshape.nnx, jreshape.linen], ids=["nnx", "linen"])
cases = pytest.mark.parametrize("case", CASES)


def pairwise(name, values):
    """Pair each value with each group of cases. The cases of a group take turns."""
    pairs = [pair for group in GROUPS for pair in zip(cycle(group), values)]
    return pytest.mark.parametrize(("case", name), pairs)


def as_function(layer):
    extra = [SHAPE_TENSOR] if type(layer).__name__.endswith("ReshapeDynamic") else []
    if isinstance(layer, nn.Module):
        return lambda x: layer.apply({}, x, *extra)
    return lambda x: layer(x, *extra)


def loss(function):
    return lambda x: jnp.sin(function(x)).sum()


TRANSFORMATIONS = {
    "eager": lambda f: f(X),
    "jit": lambda f: jax.jit(f)(X),
    "grad": lambda f: jax.jit(jax.grad(loss(f)))(X),
    "jvp": lambda f: jax.jvp(f, (X,), (X * 2,))[1],
    "hessian": lambda f: jax.jit(jax.hessian(loss(f)))(X),
    "vmap": lambda f: jax.vmap(f, in_axes=1)(jnp.stack([X, -X], 1)),
    "scan": lambda f: jax.lax.scan(lambda _, x: (None, f(x)), None, jnp.stack([X, -X]))[1],
    "remat": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f))))(X),
}


@cases
def test_linen_runs_the_program_that_nnx_runs(case):
    """So the tests of transformations and dtypes hold for both."""
    build, by_hand = CASES[case]
    ours, theirs = (as_function(build(module)) for module in (jreshape.linen, jreshape.nnx))
    assert str(jax.make_jaxpr(ours)(X)) == str(jax.make_jaxpr(theirs)(X))
    assert_same(ours(X), by_hand(X))


@pairwise("transformation", TRANSFORMATIONS)
def test_transformations(case, transformation):
    build, by_hand = CASES[case]
    functions = as_function(build(jreshape.nnx)), by_hand
    result, expected = map(TRANSFORMATIONS[transformation], functions)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)


@cases
def test_an_empty_batch(case):
    build, by_hand = CASES[case]
    assert_same(jax.jit(as_function(build(jreshape.nnx)))(X[:0]), jax.jit(by_hand)(X[:0]))


@cases
def test_export_for_every_platform_with_a_symbolic_batch(case):
    build, by_hand = CASES[case]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 2, 4"), X.dtype)
    function = jax.jit(as_function(build(jreshape.nnx)))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(spec)
    assert_same(exported.call(X), by_hand(X))


@pairwise("dtype", ["bool", "int4", "float8_e4m3fn", "bfloat16", "complex64"])
def test_dtypes(case, dtype):
    build, by_hand = CASES[case]
    values = counting(SHAPE) % 7
    expected = np.asarray(by_hand(values)).astype(dtype)
    assert_same(as_function(build(jreshape.nnx))(jnp.asarray(values.astype(dtype))), expected)


@cases
def test_key_arrays_and_weak_types(case):
    build, by_hand = CASES[case]
    function = as_function(build(jreshape.nnx))
    weak = jnp.full(SHAPE, 1.0)
    stays_weak = case not in REDUCING  # as with every reduction in JAX
    assert function(weak).weak_type == jax.jit(function)(weak).weak_type == stays_weak
    if case not in REDUCING:  # keys have no order
        keys = jax.random.split(jax.random.key(0), SHAPE)
        expected = by_hand(jax.random.key_data(keys)[..., 1])
        assert_same(jax.random.key_data(function(keys))[..., 1], expected)


@cases
@frameworks
def test_pickling(case, module):
    build, by_hand = CASES[case]
    layer = build(module)
    as_function(layer)(X)
    assert b"jreshape._" not in pickle.dumps(layer) and b"flax" not in pickle.dumps(layer)
    assert_same(as_function(pickle.loads(pickle.dumps(layer)))(X), by_hand(X))


@cases
def test_nnx_layers_have_no_state_and_equal_graphdefs(case):
    build, by_hand = CASES[case]
    graphdef, state = nnx.split(build(jreshape.nnx))
    assert not jax.tree.leaves(state)
    assert {graphdef: "found"}[nnx.graphdef(build(jreshape.nnx))] == "found"
    assert_same(as_function(nnx.merge(graphdef, state))(X), by_hand(X))


@cases
def test_linen_layers_are_equal_and_survive_lifting(case):
    build, by_hand = CASES[case]
    assert {build(jreshape.linen): "found"}[build(jreshape.linen)] == "found"

    class Lifted:
        def __getattr__(self, name):
            return nn.remat(getattr(jreshape.linen, name))

    if case != "ReshapeDynamic":  # remat would trace its shape
        assert_same(as_function(build(Lifted()))(X), by_hand(X))


@pytest.mark.parametrize("case", [case for case in CASES if case != "ReshapeDynamic"])
def test_sequential_and_tabulate(case):
    build, by_hand = CASES[case]
    name, output = case.split("_")[0], ",".join(map(str, by_hand(X).shape))
    plain = {"console_kwargs": {"force_terminal": False, "width": 200}}
    model = nnx.Sequential(build(jreshape.nnx), jnp.negative)
    assert_same(nnx.jit(lambda model, x: model(x))(model, X), -by_hand(X))
    linen = nn.Sequential([build(jreshape.linen), jnp.negative])
    assert_same(linen.apply({}, X), -by_hand(X))
    for table in (nnx.tabulate(model, X, **plain), linen.tabulate(jax.random.key(0), X, **plain)):
        assert any(name in row and output in row for row in table.splitlines())


def test_a_bounded_layer_in_sequential_and_tabulate():
    arguments = X, jnp.array([-1, 16])
    model = nnx.Sequential(jreshape.nnx.ReshapeDynamic(bound=[5, 16]), lambda padded: padded.data)
    linen = nn.Sequential([jreshape.linen.ReshapeDynamic((5, 16)), lambda padded: padded.data])
    for result in (jax.jit(model)(*arguments), jax.jit(linen.apply)({}, *arguments)):
        assert_same(result[:4], X.reshape(4, 16))
    assert "5,16" in nnx.tabulate(model, *arguments)
    assert "5,16" in linen.tabulate(jax.random.key(0), *arguments)


def test_spelling_does_not_cause_a_retrace():
    def variants(m):
        yield m.Reshape((6,)), m.Reshape(np.int64(6)), m.Reshape((2, 3))
        pattern = "(a b) -> a b"
        yield (
            m.Rearrange(pattern, a=2, b=3),
            m.Rearrange(pattern, b=3, a=2),
            m.Rearrange(pattern, a=3),
        )

    for first, same, other in variants(jreshape.linen):
        assert first == same != other
    for layers in variants(jreshape.nnx):
        first, same, other = map(nnx.graphdef, layers)
        assert first == same != other


@frameworks
def test_trailing_axes_are_right_with_any_batch(module):
    for layer in (module.Reshape((8,), input_shape=(2, 4)), module.Flatten(last=2)):
        function = as_function(layer)
        assert_same(jax.vmap(jax.vmap(function))(X), function(X))


@frameworks
def test_a_layer_gives_its_plan(module):
    layer = module.Reshape((8, 4), names=("rows", "columns"))
    assert layer.output_shape == (8, 4)
    assert str(layer.plan(SHAPE)) == "reshape (2, 4, 2, 4) -> (2, rows=8, columns=4)"
    assert_same(layer.plan(SHAPE).inverse(as_function(layer)(X)), X)
    assert module.Flatten().plan((5,)).output_shape == (5, 1)


@frameworks
def test_an_axis_may_share_a_name_with_a_setting(module):
    layer = module.Rearrange("(pattern sizes) -> sizes pattern", pattern=2, sizes=3)
    assert as_function(layer)(jnp.zeros(6)).shape == (3, 2)


def test_linen_keeps_its_name_keyword():
    assert jreshape.linen.Reduce("a b -> a", reduction="sum", name="pool", b=2).name == "pool"


@frameworks
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: m.Reshape((5,), input_shape=(2, 3)), "6 elements, the target has 5"),
        (lambda m: m.Reshape((-1, -1)), "only one"),
        (lambda m: m.Reshape((-1, 0)), "beside a 0"),
        (lambda m: m.Reshape((-2,)), "at least -1"),
        (lambda m: m.Reshape((4.0,)), "float"),
        (lambda m: m.Reshape((4,), order="K"), "order"),
        (lambda m: m.Reshape((4,), batch_dims=-1), "batch_dims"),
        (lambda m: m.Reshape((4,), names=("a", "b")), "names needs"),
        (lambda m: m.Flatten(last=0), "at least 1"),
        (lambda m: m.Flatten(out_sharding="x"), "PartitionSpec"),
        (lambda m: m.BroadcastTo((-1,)), "at least 0"),
        (lambda m: m.Rearrange("a b -> a"), "left side only"),
        (lambda m: m.Rearrange("a -> a", b=2), "names no axis"),
        (lambda m: m.Repeat("a -> a r"), "needs a size"),
        (lambda m: m.Reduce("a ->", "median"), "reduction must be"),
        (lambda m: m.CheckShape("a (b"), "never closed"),
        (lambda m: m.SpaceToDepth(2, mode="RCD"), "mode"),
        (lambda m: m.SpaceToDepth((2, 0)), "at least 1"),
        (lambda m: m.Windows((2, 2), axis=1), "one entry for each axis"),
        (lambda m: m.Windows(2, padding="full"), "padding"),
        (lambda m: m.Windows(2, reduction="median"), "reduction"),
        (lambda m: m.Rearrange("(a b) -> a b", b=2, remainder={"c": "pad"}), "not on the left"),
        (lambda m: m.Einsum("a b, b -> c"), "in no operand"),
        (lambda m: m.Apply("a", "a"), "takes a function"),
        (lambda m: m.Apply(jnp.add, "a, a"), "one operand"),
        (lambda m: m.Apply(jnp.sum, "a b -> a"), "would vanish"),
        (lambda m: m.BatchApply(jnp.sin, 0), "at least 1"),
        (lambda m: m.ReshapeDynamic(on_error="mask"), "needs a bound"),
    ],
)
def test_refusals_at_construction(module, build, message):
    with pytest.raises(jrs.ShapeError, match=message):
        build(module)


@frameworks
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: m.Reshape((8,), input_shape=(4, 2)), r"does not end in \(4, 2\)"),
        (lambda m: m.Reshape((7,), names=["pixels"]), "pixels"),
        (lambda m: m.Reshape((1,), batch_dims=5), "below batch_dims=5"),
        (
            lambda m: m.Reshape((8,), input_shape=(2, 4), batch_dims=1),
            "2 batch axes, but batch_dims is 1",
        ),
        (lambda m: m.Flatten(last=1, batch_dims=1), "3 batch axes, but batch_dims is 1"),
        (lambda m: m.Flatten(last=5), "rank of at least 5"),
        (lambda m: m.BroadcastTo((4, 3, 4)), "axis -2"),
        (lambda m: m.CheckShape("b h w c", c=3), "c=3"),
    ],
)
def test_refusals_at_the_call(module, build, message):
    with pytest.raises(jrs.ShapeError, match=message):
        as_function(build(module))(X)


@pytest.mark.parametrize(
    ("layer", "verb"),
    [
        ("Rearrange", jrs.rearrange),
        ("Repeat", jrs.repeat),
        ("Reduce", jrs.reduce),
        ("SpaceToDepth", jrs.space_to_depth),
        ("DepthToSpace", jrs.depth_to_space),
        ("Windows", jrs.windows),
    ],
)
def test_a_layer_has_the_parameters_defaults_and_descriptions_of_its_verb(layer, verb):
    def after_the_first(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return {p.name: (p.kind, p.default, p.annotation) for p in parameters}

    layer, expected = getattr(jreshape.nnx, layer), after_the_first(verb)
    assert after_the_first(layer.__init__) == expected
    for field in dataclasses.fields(layer):
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        assert field.name == "sizes" or default == expected[field.name][1]
        assert f"{field.name}: " in layer.__doc__
    assert " x: " not in layer.__doc__


@frameworks
def test_wrong_arguments_to_a_pattern_layer(module):
    with pytest.raises(TypeError, match="needs the argument 'reduction'"):
        module.Reduce("a b -> a")
    with pytest.raises(TypeError, match="only pattern by position"):
        module.Rearrange("(a b) -> a b", 2)
    with pytest.raises(jrs.ShapeError, match=r"where.*option|option.*where"):
        module.Reduce("a b -> a", "sum", where=np.ones(2, bool))


def test_apply_trains_an_nnx_module_that_all_calls_share():
    linear = nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))
    model = nnx.Sequential(jreshape.nnx.Apply(linear, "b h [w] c -> b h [v] c"), jnp.sin)
    gradient = nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)
    expected = jax.grad(loss(lambda w: jnp.einsum("bhwc,wv->bhvc", X, w)))(linear.kernel[...])
    (found,) = jax.tree.leaves(gradient)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert "kernel" in nnx.tabulate(model, X)


def test_apply_trains_a_linen_module_that_all_calls_share():
    mixing = jreshape.linen.Apply(nn.Dense(3, use_bias=False), "b h [w] c -> b h [v] c")
    network = nn.Sequential([mixing, jnp.sin])
    variables = network.init(jax.random.key(0), X)
    (kernel,) = jax.tree.leaves(variables)
    (found,) = jax.tree.leaves(jax.jit(jax.grad(lambda v: network.apply(v, X).sum()))(variables))
    expected = jax.grad(loss(lambda w: jnp.einsum("bhwc,wv->bhvc", X, w)))(kernel)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_check_shape_passes_an_absent_input_on():
    assert jreshape.nnx.CheckShape("b ..., b")(X, None)[1] is None


@frameworks
def test_settings_cannot_be_changed(module):
    layer = module.Rearrange("(n k) -> n k", k=2)
    for name, value in [("k", 3), ("n", 3), ("pattern", "a -> a"), ("remainder", "pad")]:
        with pytest.raises(jrs.ShapeError, match=f"cannot set `{name}`"):
            setattr(layer, name, value)
    assert as_function(layer)(jnp.ones(6)).shape == (3, 2)


def test_a_subclass_may_keep_its_own_attributes():
    class Patches(jreshape.nnx.Rearrange):
        def __init__(self, p):
            super().__init__("(n p) -> n p", p=p)
            self.p, self.scale = p, nnx.Param(jnp.ones(()))

    class Scaled(jreshape.linen.Rearrange):
        scale: float = 1.0

    assert nnx.jit(lambda model, x: model(x))(copy.deepcopy(Patches(2)), jnp.ones(6)).shape == (
        3,
        2,
    )
    assert Scaled("(n p) -> n p", p=2, scale=2.0).clone().scale == 2


@frameworks
def test_layers_take_pytrees_and_have_a_short_ancestry(module):
    tree = {"image": X, "depth": X[..., 0]}
    shapes = jax.tree.map(jnp.shape, as_function(module.Flatten())(tree))
    assert shapes == {"image": (2, 32), "depth": (2, 8)}
    with pytest.raises(jrs.ShapeError, match=r"`b` is 2 here, but 1 in tree\['a'\]"):
        as_function(module.Rearrange("b ... -> ... b"))({"a": X[:1], "b": X})
    ours = [
        [c for c in getattr(module, n).__mro__ if "jreshape" in c.__module__]
        for n in module.__all__
    ]
    assert max(map(len, ours)) <= 5
