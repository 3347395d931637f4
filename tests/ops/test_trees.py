"""Verbs and plans on pytrees, and packing one."""

import pickle
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jreshape as jrs

from ..support import assert_same, counting
from .test_inputs import Pair

ROLLOUT = {
    "obs": jnp.asarray(counting((4, 6, 2))),
    "rest": Pair(counting((4, 6), "int8"), [counting((4, 6, 1, 3)) > 5, None]),
}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jrs.rearrange(x, "t e ... -> (e t) ..."),
        lambda x: jrs.repeat(x, "t e ... -> t (e 2) ..."),
        lambda x: jrs.reduce(x, "(t 3) e ... -> t e ...", "max", remainder="pad"),
        lambda x: jrs.reshape(x, (2, -1), copy=True),
        lambda x: jrs.flatten(x, 1),
        lambda x: jrs.unflatten(x, 1, (2, 3)),
        lambda x: jrs.windows(x, 3, axis=0),
        lambda x: jrs.space_to_depth(x, (2,), channels="first", remainder="pad"),
    ],
)
def test_a_verb_maps_over_the_leaves_and_keeps_their_kind(function):
    found, expected = function(ROLLOUT), jax.tree.map(function, ROLLOUT)
    jax.tree.map(assert_same, found, expected)
    assert list(map(type, jax.tree.leaves(found))) == list(map(type, jax.tree.leaves(ROLLOUT)))


def test_a_name_has_one_size_in_all_leaves():
    tree = {"a": np.ones((4, 6)), "b": [np.ones((4, 5, 2))]}
    with pytest.raises(jrs.ShapeError) as caught:
        jrs.rearrange(tree, "t e ... -> (e t) ...")
    assert str(caught.value) == (
        "cannot apply rearrange to tree['b'][0]:\n  `e` is 5 here, but 6 in tree['a']."
    )
    with pytest.raises(jrs.PatternError, match=r"(?s)tree\['a'\].*rank 2"):
        jrs.reduce(tree, "t e c -> t", "sum")
    with pytest.raises(jrs.ShapeError, match=r"(?s)tree\['name'\].*got the str"):
        jrs.flatten({"name": "digits"})


def test_a_list_of_pytrees_is_stacked_leaf_by_leaf():
    steps = [{"obs": np.full((2, 3), t), "done": np.zeros(2, bool)} for t in range(4)]
    batch = jrs.rearrange(steps, "t e ... -> (e t) ...")
    assert (batch["obs"][:4, 0].tolist(), batch["done"].dtype) == ([0, 1, 2, 3], bool)
    with pytest.raises(jrs.ShapeError, match="whose item 1 is"):
        jrs.flatten([steps[0], {"obs": np.ones(2)}])


def test_a_plan_and_its_backward_rule_take_pytrees():
    plan = jrs.plan.reduce((2, 3), "a b -> a", "max")
    x = {"up": counting((2, 3)), "down": -counting((2, 3))}
    gradient = plan.backward(plan(x), x)
    jax.tree.map(assert_same, gradient, {k: plan.backward(plan(v), v) for k, v in x.items()})
    with pytest.raises(jrs.ShapeError, match=r"(?s)tree\[1\].*got \(3, 2\)"):
        plan((np.ones((2, 3)), np.ones((3, 2))))
    with pytest.raises(jrs.ShapeError, match="pytrees of one structure"):
        plan.backward(plan(x), x["up"])


def test_rearrange_undoes_microbatch():
    restored = jrs.rearrange(jrs.microbatch(ROLLOUT, 2), "count batch ... -> (batch count) ...")
    jax.tree.map(assert_same, restored, ROLLOUT)
    assert jrs.merge_batch(np.ones(3), 0).shape == (1, 3)


@pytest.mark.parametrize(
    "tree",
    [
        {"w": jnp.ones((2, 3, 4), "bfloat16"), "b": jnp.ones(2), "on": jnp.array([True, False])},
        Pair(np.array([[2**40], [-3]]), np.ones((2, 0), "float32")),
        [[jnp.ones((2, 3)), jnp.ones(2, "int16")], [jnp.ones((2, 1), "complex64")]],
        ({"keys": jax.random.split(jax.random.key(0), (2, 3))},),
        nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
    ],
)
def test_unpack_gives_the_packed_pytree_back(tree):
    def round_trip(tree):
        return jrs.unpack(*jrs.pack(tree, "b *"), "b *")

    for result in (
        round_trip(tree),
        *([] if isinstance(tree, Pair) else [jax.jit(round_trip)(tree)]),
    ):
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        for found, leaf in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True):
            assert (type(found), found.dtype, found.shape) == (type(leaf), leaf.dtype, leaf.shape)
            assert (found == leaf).all()


def test_what_pack_remembers_is_a_static_value_that_fits_another_batch():
    tree = {"w": jnp.ones((2, 3, 4), "bfloat16"), "b": jnp.ones(2)}
    flat, shapes = jax.jit(lambda tree: jrs.pack(tree, "b *"))(tree)
    assert b"jreshape._" not in pickle.dumps(shapes)
    assert {shapes: "found"}[pickle.loads(pickle.dumps(shapes))] == "found"
    more = jax.jit(lambda flat, shapes: jrs.unpack(flat, shapes, "n b *"))(flat[None] / 3, shapes)
    assert (more["w"].shape, more["w"].dtype) == ((1, 2, 3, 4), jnp.bfloat16)
    gradient = jax.grad(lambda tree: jrs.pack(tree, "*")[0].sum())(tree)
    jax.tree.map(assert_same, gradient, tree)


EXTREMES = {
    "bool": [False, True],
    "int8": [-128, 127],
    "uint8": [0, 255],
    "int32": [-(2**31), 2**24 + 1, 2**31 - 1, 5],
    "uint32": [2**31, 2**32 - 1, 5],
    "float16": [-65504, 0.5],
    "bfloat16": [2.0**100, 0.5],
    "float32": [2.0**-100, 0.5],
}


@pytest.mark.parametrize("xp", [np, jnp])
def test_any_two_dtypes_come_back_exactly_or_are_refused(xp):
    refused = set()
    for first, second in product(EXTREMES, repeat=2):
        for value in EXTREMES[first]:
            tree = {"a": xp.asarray(np.array([value], first)), "b": xp.asarray(np.ones(1, second))}
            try:
                packed = jrs.pack(tree, "*")
            except jrs.ShapeError:
                refused.add((first, second, value))
            else:
                jax.tree.map(assert_same, jrs.unpack(*packed, "*"), tree)
    assert ("int32", "float32", 5) not in refused
    assert (("int32", "float32", 2**24 + 1) in refused) == (xp is jnp)


def test_values_that_would_be_lost_are_refused():
    tree = {"step": jnp.array(3), "w": jnp.ones(2, "float16")}
    with pytest.raises(jrs.ShapeError, match=r"tree\['step'\].*traced"):
        jax.jit(lambda tree: jrs.pack(tree, "*")[0])(tree)
    _, shapes = jrs.pack(tree, "*")
    for values, leaf in [([1.5, 1, 1], "step"), ([np.nan, 1, 1], "step"), ([1, 1e9, 1], "w")]:
        with pytest.raises(jrs.ShapeError, match=rf"cannot unpack tree\['{leaf}'\]"):
            jrs.unpack(jnp.array(values), shapes, "*")
    with pytest.raises(jrs.ShapeError, match="no dtype holds"):
        jrs.pack({"key": jax.random.key(0), "w": jnp.ones(2)}, "*")
    with pytest.raises(jrs.PatternError, match=r"`b` is 3 in tree\['y'\].*2 in tree\['x'\]"):
        jrs.pack({"x": np.ones(2), "y": np.ones(3)}, "b *")


def test_a_flat_sequence_packs_as_in_einops():
    arrays = [np.ones((2, 3)), np.ones(2)]
    for given in (arrays, tuple(arrays), iter(arrays), [arrays[0].tolist(), [1.0, 1.0]]):
        packed, shapes = jrs.pack(given, "b *")
        assert (packed.shape, shapes) == ((2, 4), [(3,), ()])


@pytest.mark.parametrize(
    "tree",
    [
        {},
        (),
        None,
        {"a": None, "b": []},
        [[1.0, 2.0], [3.0]],
        [(1.0, 2.0), jnp.ones(2)],
        [[jnp.array(1.0), jnp.array(2.0)]],
        ([], jnp.ones(2)),
        Pair(1.0, 2.0),
        jnp.ones((2, 3)),
        2.0,
    ],
    ids=str,
)
def test_a_pytree_comes_back_with_its_structure_eagerly_as_under_jit(tree):
    def round_trip(tree):
        return jrs.unpack(*jrs.pack(tree, "*"), "*")

    for result in (round_trip(tree), jax.jit(round_trip)(tree)):
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        jax.tree.map(np.testing.assert_array_equal, result, tree)


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: jrs.pack([a, b], "*")[0],
        lambda a, b: jrs.concat(a, b, ", -> (1 + 1)"),
        lambda a, b: jrs.flatten([a, b]),
    ],
)
def test_joining_changes_no_value(join, default_promotion):
    half, brain = jnp.ones((), "float16"), jnp.ones((), "bfloat16")
    for value, other in [(1e10, half), (1001, brain), (jnp.array(1001), brain)]:
        for call in (join, lambda a, b: jax.jit(lambda b: join(a, b))(b)):
            with pytest.raises(jrs.ShapeError, match="does not hold every"):
                call(value, other)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="does not hold"):
        jax.jit(join)(1001, brain).block_until_ready()
    assert jax.jit(join)(3, brain).tolist() == [3, 1]
    assert jax.jit(lambda b: join(3, b))(brain).tolist() == [3, 1]
    assert jax.jit(lambda b: join(0.5, b))(half).dtype == jnp.float16


def test_a_dtype_says_that_the_conversion_is_meant():
    tree = {"step": jnp.array(1001), "w": jnp.ones(2, "bfloat16")}
    flat, shapes = jax.jit(lambda tree: jrs.pack(tree, "*", dtype="float32"))(tree)
    assert_same(flat, np.float32([1001, 1, 1]))
    shapes = pickle.loads(pickle.dumps(shapes))
    assert jax.jit(lambda flat: jrs.unpack(flat + 0.5, shapes, "*"))(flat)["step"] == 1001
    assert_same(jrs.pack([1e10, np.ones(1)], "*", dtype=np.float32)[0], np.float32([1e10, 1]))


def test_a_traced_unpack_drops_nothing(default_promotion):
    flat, shapes = jrs.pack({"w": jnp.ones(2)}, "*")
    with pytest.raises(jrs.ShapeError, match=r"tree\['w'\].*every complex64"):
        jax.jit(lambda flat: jrs.unpack(flat * 1j, shapes, "*"))(flat)
    flat, shapes = jrs.pack({"step": jnp.array(3), "w": jnp.ones(2)}, "*")
    scaled = jax.jit(lambda scale: jrs.unpack(flat * scale, shapes, "*"))
    with pytest.raises(Exception, match=r"cannot unpack tree\['step'\]"):
        jax.block_until_ready(scaled(0.5))
    assert scaled(2.0)["step"] == 6
    assert jax.grad(lambda scale: scaled(scale)["w"].sum())(1.0) == 2
    flat, shapes = jrs.pack({"half": jnp.float16(3), "w": jnp.ones(2)}, "*")
    with pytest.raises(Exception, match=r"cannot unpack tree\['half'\]"):
        jax.block_until_ready(jax.jit(lambda flat: jrs.unpack(flat, shapes, "*"))(flat * 1e6))


@pytest.mark.parametrize("number", [1e39, -1e300, 1e39j, 2**70])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_python_number_that_jax_cannot_hold_is_refused(number, wrap):
    with pytest.raises(jrs.ShapeError, match="JAX"):
        wrap(lambda x: jrs.pack([number, x], "*")[0])(jnp.ones(2))


def test_unpack_does_not_saturate():
    _, shapes = jrs.pack({"a": jnp.ones(2), "n": jnp.array(3)}, "*")
    assert jrs.unpack(jnp.array([1, 2, -(2.0**31)]), shapes, "*")["n"] == -(2**31)
    with pytest.raises(jrs.ShapeError, match="cannot unpack"):
        jrs.unpack(jnp.array([1, 2, 2.0**31]), shapes, "*")


def test_an_infinity_does_not_become_nan():
    with pytest.raises(jrs.ShapeError, match="such as -inf"):
        jrs.pack([jnp.ones(1, "float8_e4m3fn"), -np.inf], "*")


def test_objects_are_packed_in_numpy_alone():
    assert jrs.pack([np.ones(1), 2**70 + 1], "*")[0].tolist() == [1, 2**70 + 1]
    with pytest.raises(jrs.ShapeError, match="cannot be packed as object"):
        jrs.pack([jnp.ones(1)], "*", dtype=object)
