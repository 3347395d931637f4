import pickle
from functools import partial
from math import prod
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops.tests.test_einsum import test_functional_cases as EINOPS_CASES
from hypothesis import given, settings
from hypothesis import strategies as st

import jreshape as jrs
import jreshape.linen
import jreshape.nnx

from ..support import assert_same, collectives, counting_compilations, grouped, normal

SCORES = "b t (h d), b s (h d) -> b h t s"


@pytest.mark.parametrize(("pattern", "letters", "shapes", "_"), EINOPS_CASES)
def test_the_cases_of_einops(pattern, letters, shapes, _):
    operands = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    for convert in (np.asarray, jnp.asarray):
        found = jrs.einsum(*map(convert, operands), pattern)
        assert isinstance(found, jax.Array) == (convert is jnp.asarray)
        np.testing.assert_allclose(found, np.einsum(letters, *operands), atol=1e-4, strict=True)


@st.composite
def contractions(draw):
    """Operands, a pattern with groups, its sizes, and NumPy's answer."""
    sizes = {name: draw(st.sampled_from([0, 1, 2, 2, 3, 3, 3, 4])) for name in "abcde"}
    terms = draw(st.lists(st.lists(st.sampled_from("abcde"), max_size=4), min_size=1, max_size=3))
    used = sorted({name for term in terms for name in term})
    result = draw(st.permutations(used))[: draw(st.integers(0, len(used)))]
    arrays = [normal([sizes[n] for n in term], seed, float) for seed, term in enumerate(terms)]
    answer = np.einsum(f"{','.join(map(''.join, terms))}->{''.join(result)}", *arrays)
    sides = [grouped(draw, term) for term in (*terms, result)]
    *operands, expected = (
        np.reshape(x, [prod(sizes[name] for name in axis) for axis in side])
        for x, side in zip((*arrays, answer), sides, strict=True)
    )
    *left, right = (" ".join(f"({' '.join(axis)})" for axis in side) for side in sides)
    return operands, f"{', '.join(left)} -> {right}", {n: sizes[n] for n in used}, expected


@settings(max_examples=300)
@given(contractions())
def test_against_numpy(case):
    operands, pattern, sizes, expected = case
    np.testing.assert_allclose(jrs.einsum(*operands, pattern, **sizes), expected, strict=True)


@given(contractions())
def test_in_jax_with_the_handwritten_rule_against_jax_grad(case):
    operands, pattern, sizes, expected = case
    plan = jrs.plan.einsum(*map(np.shape, operands), pattern, **sizes)
    g = normal(plan.output_shape, 9)

    @jax.jit
    def everything(g, *operands):
        y, pull_back = jax.vjp(plan, *operands)
        return y, pull_back(g), plan.backward(g, *operands)

    y, automatic, handwritten = everything(g, *operands)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    for gradients in (handwritten, plan.backward(g, *operands)):
        for found, wanted in zip(gradients, automatic, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64", "complex64"]


@pytest.mark.parametrize("side", [4, 128])  # below and above the size at which a path is searched
@pytest.mark.parametrize("first", DTYPES)
def test_mixed_dtypes_in_numpy(side, first):
    x = np.full((side, side, 3), 100).astype(first)
    x[1:, 2:] = 0  # so that float16 holds the sum
    for second in DTYPES:
        y, dtype = np.ones(3, second), np.result_type(first, second)
        with np.errstate(over="ignore"):
            exact = np.asarray(x.astype(complex).sum())
            expected = (exact if dtype.kind == "c" else exact.real.astype(int)).astype(dtype)
            assert_same(jrs.einsum(x, y, "h w c, c ->"), expected)


def test_an_image_of_bytes_is_summed_in_the_dtype_of_its_weights(default_promotion):
    for xp in (np, jnp):
        image, weights = xp.full((128, 128, 3), 200, "uint8"), xp.ones(3, "float32")
        assert jrs.einsum(image, weights, "h w c, c ->") == 9_830_400


@pytest.mark.parametrize("xp", [np, jnp])
def test_any_number_of_operands_and_names(xp):
    turn = xp.asarray([[0.0, 1.0], [1.0, 0.0]])
    pattern = ", ".join(f"i{n} i{n + 1}" for n in range(71)) + " -> i0 i71"
    assert_same(jrs.einsum(*[turn] * 71, pattern), turn)
    assert jrs.einsum(np.ones([1] * 53), "... ->") == 1


def test_an_eager_backward_compiles_once():
    x, g = jnp.ones((3, 7)), jnp.ones(3)
    plan = jrs.plan.einsum(x.shape, "i j -> i")
    plan.backward(g, x)
    with counting_compilations() as compilations:
        plan.backward(g, x)
    assert compilations == []


def test_an_ellipsis_broadcasts_and_a_name_never_does():
    a, b = normal((5, 1, 3)), normal((4, 3), 1)
    np.testing.assert_allclose(jrs.einsum(a, b, "... d, ... d -> ..."), (a * b).sum(-1), atol=1e-5)
    plan = jrs.plan.einsum(a.shape, b.shape, "... d, ... d -> (...)")
    forward, backward = lambda a: plan(a, b), lambda g, a: plan.backward(g, a, b)[0]
    assert jrs.check_backward(forward, backward, a) < 1e-5
    with pytest.raises(jrs.PatternError) as caught:
        jrs.einsum(a, b, "n t d, t d -> n")
    assert str(caught.value).startswith(
        "axis 0 of operand 1 (4, 3) has size 4, but `t` is 1; "
        "`t` was bound to 1 by axis 1 of operand 0 (5, 1, 3)."
    )


def test_options_pass_through():
    x = jnp.ones((2, 300), "bfloat16")
    options = {"precision": "highest", "preferred_element_type": jnp.float32}
    traced = jax.make_jaxpr(lambda x: jrs.einsum(x, x, "a k, b k -> a b", **options))(x)
    assert "HIGHEST" in str(traced)
    for array in (x, np.asarray(x)):
        assert_same(jrs.einsum(array, array, "a k, a k -> a", **options), np.float32([300, 300]))
        assert_same(jrs.einsum(array, "a k -> a"), np.full(2, 300, jnp.bfloat16))
    narrow = np.full(3, 100, "int8")
    assert jrs.einsum(narrow, narrow, "k, k ->", preferred_element_type="int32") == 30_000


def test_pytrees_layers_vmap_and_export():
    q, k = normal((2, 3, 8)), normal((2, 5, 8), 1)
    expected = np.einsum("bthd,bshd->bhts", q.reshape(2, 3, 2, 4), k.reshape(2, 5, 2, 4))
    layer, linen = jreshape.nnx.Einsum(SCORES, h=2), jreshape.linen.Einsum(SCORES, h=2)
    shapes = jax.export.symbolic_shape("b, t, s")
    specs = [jax.ShapeDtypeStruct((shapes[0], n, 8), "float32") for n in shapes[1:]]
    for found in (
        jrs.einsum({"q": q}, k, SCORES, h=2)["q"],
        jrs.einsum((q, q), (k, k), SCORES, h=2)[1],
        pickle.loads(pickle.dumps(layer))(q, k),
        linen.apply({}, q, k),
        jax.vmap(layer)(q[None], k[None])[0],
        jax.export.export(jax.jit(layer))(*specs).call(q, k),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_plan_is_a_value_with_a_picture():
    plan = jrs.plan.einsum((2, 3, 8), (2, 5, 8), SCORES, h=2)
    assert str(plan) == "einsum (b=2, t=3, h*d=8), (b=2, s=5, h*d=8) -> (b=2, h=2, t=3, s=5)"
    assert (plan.input_shapes, plan.output_shape) == (((2, 3, 8), (2, 5, 8)), (2, 2, 3, 5))
    assert pickle.loads(pickle.dumps(plan)) == plan and b"jreshape._" not in pickle.dumps(plan)
    texts = [node.text for node in ElementTree.fromstring(plan.to_svg()).iterfind("{*}text")]
    assert texts.count("sum") == 2 and "label=sum" in plan.to_dot()
    with pytest.raises(jrs.ShapeError, match="takes arrays of shapes"):
        plan(np.ones((2, 3, 8)))


def test_on_an_explicit_mesh():
    q, w = normal((4, 3, 8)), normal((8, 6), 1)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        x = jax.device_put(q, jax.P("data", None, "model"))
        scores = jrs.einsum(x, x, SCORES, h=2)
        assert scores.sharding.spec[:2] == ("data", "model")
        plan = jrs.plan.einsum(x.shape, x.shape, SCORES, h=2)
        assert collectives(lambda x: plan.backward(plan(x, x), x, x), x) == []
        weights = jax.device_put(w, jax.P("model"))
        project = partial(jrs.plan.einsum, x.shape, w.shape, "b t d, d e -> (b t) e")
        assert collectives(project(), x, weights) == ["all-reduce"]
        assert collectives(lambda x: jrs.einsum(x, q[..., 0], "b t d, b t -> b d"), x) == []
        weights = jax.device_put(w, jax.P("data"))
        with pytest.raises(jrs.ShardingError, match=r"out_sharding=P\('data', None\)"):
            project()(x, weights)
        y = project(out_sharding=jax.P("data", None))(x, weights)
        assert y.sharding.spec[0] == "data"
    np.testing.assert_allclose(y, (q @ w).reshape(12, 6), atol=1e-5)


X = np.ones((2, 6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a b -> a", X), "operands and then the pattern"),
        ((X, "a b, a b -> a"), "2 operand"),
        ((X, "ab -> a"), "`a` is in no operand"),
        ((X, X, "ij,kj->ik"), '"i j,k j->i k"'),
        ((X, "a b -> a a"), "twice"),
        ((X, "a b -> a, b"), "second output"),
        ((X, "a b -> a 2"), "`2` is in no operand"),
        ((X, "a b -> ... a"), "in no operand"),
        ((X, "a b"), "arrow is missing"),
        ((X, "a (h d) -> a h"), "cannot be told apart"),
        ((X, X.T, "..., ... -> ..."), "operand 1.*operand 0"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(jrs.PatternError, match=message):
        jrs.einsum(*arguments)


def test_it_stands_in_for_einops():
    import einops

    functions = [name for name in einops.__all__ if name[0].islower()]
    assert [name for name in (*functions, "EinopsError") if not hasattr(jrs, name)] == []
    assert_same(
        jrs.asnumpy(tensor=jrs.rearrange(tensor=jnp.ones((2, 3)), pattern="a b -> b a")),
        np.ones((3, 2), "float32"),
    )


@pytest.mark.parametrize("option", ["precision", "preferred_element_type", "out_sharding"])
def test_the_layer_reads_an_integer_for_an_option_as_the_size_of_an_axis(option):
    layer = jreshape.nnx.Einsum(f"({option} k) -> {option}", **{option: 2})
    assert layer(np.arange(6)).tolist() == [3, 12]
