"""`apply`, against loops over single elements and against einx."""

import re
from functools import partial
from math import prod

import einx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax

import jreshape as jrs
from jreshape._run.multi_array.apply import _TAKING_AXIS

from ..support import assert_same, collectives, grouped, normal, primitives


@st.composite
def cases(draw, bracketed):
    """The axes of each operand and of the result, and the sizes. Capitals are bracketed."""
    sizes = {name: draw(st.sampled_from([0, 1, 2, 2, 3, 3, 3])) for name in "abc"}
    sizes |= {name: draw(st.integers(1, 3)) for name in bracketed}
    names = st.lists(st.sampled_from(list(sizes)), unique=True, max_size=4)
    operands = draw(st.lists(names, min_size=1, max_size=3))
    used = sorted({name for side in operands for name in side})
    result = draw(st.permutations([n for n in used if n.islower() or draw(st.booleans())]))
    return [grouped(draw, side) for side in (*operands, result)], {n: sizes[n] for n in used}


def check_against_loops(case, xp, transform=lambda f: f):
    sides, sizes = case
    *names, result = ([name for axis in side for name in axis] for side in sides)
    *inner, inner_result = ("".join(filter(str.isupper, side)) for side in (*names, result))

    def fn(*operands, xp=xp):
        """It tells its operands apart, and their axes."""
        factors = [x + number for number, x in enumerate(operands)]
        if not any(inner):
            return prod(factors)
        return xp.einsum(f"{','.join(inner)}->{inner_result}", *factors)

    apart = [normal([sizes[n] for n in side], seed) for seed, side in enumerate(names)]
    expected = np.zeros([sizes[name] for name in result], "float32")
    mapped = list(filter(str.islower, result))
    for values in np.ndindex(*(sizes[name] for name in mapped)):
        at = dict(zip(mapped, values, strict=True))
        *indices, place = (tuple(at.get(n, slice(None)) for n in side) for side in (*names, result))
        expected[place] = fn(*(x[i] for x, i in zip(apart, indices, strict=True)), xp=np)

    *operands, expected = (
        x.reshape([prod(sizes[name] for name in axis) for axis in side])
        for x, side in zip((*apart, expected), sides, strict=True)
    )
    *left, right = (" ".join(f"({' '.join(axis)})" for axis in side) for side in sides)
    pattern = re.sub("[A-Z]", r"[\g<0>]", f"{', '.join(left)} -> {right}")
    run = lambda *operands: jrs.apply(fn, *operands, pattern, **sizes)  # noqa: E731
    found = transform(run)(*operands)
    assert isinstance(found, xp.ndarray)
    np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


@settings(max_examples=200)
@given(cases(""))
def test_elementwise_against_loops(case):
    check_against_loops(case, np)


@settings(max_examples=60)
@given(cases("ST"))
def test_brackets_against_loops(case):
    check_against_loops(case, jnp, jax.jit)


@pytest.mark.parametrize(
    "sides",
    [
        (["ab", "c", "S"], ["a", "b", "S"], ["c", "a", "b"]),
        (["a", "b", "S"], ["a", "S", "b"], ["ab"]),
        (["a", "b", "S"], ["b"], ["S", "a", "b"]),
    ],
)
def test_an_eager_call_that_may_merge_its_mapped_axes(sides):
    sizes = {
        name: size for name, size in zip("abcS", (2, 3, 2, 2), strict=True) if name in str(sides)
    }
    check_against_loops((sides, sizes), jnp)


def test_against_einx():
    x, bias, picks = normal((2, 3, 4)), normal((3,), 1), np.array([[1, 0, 3], [2, 2, 0]])
    for found, expected in [
        (jrs.apply(np.add, x, bias, "b c w, c -> w b c"), einx.add("b c w, c -> w b c", x, bias)),
        (jrs.apply(jax.nn.softmax, x, "b [c] w"), einx.softmax("b [c] w", x)),
        (
            jrs.apply(jnp.mean, x, "b c (g [k]) -> g b c", g=2),
            einx.mean("b c (g [k]) -> g b c", x, g=2),
        ),
        (
            jrs.apply(jnp.take, x, picks, "b c [w], b c -> b c"),
            einx.get_at("b c [w], b c -> b c", x, picks),
        ),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_axis_is_passed_only_where_it_equals_mapping():
    x = jnp.asarray(normal((2, 4, 3)).round())

    @jax.jit
    def both(x):
        pairs = []
        for module, names in _TAKING_AXIS.items():
            for fn in (getattr(module, name) for name in names.split()):
                pattern = "a [s] b" if jax.eval_shape(fn, x[0, 0]).ndim else "a [s] b -> a b"
                pairs.append((jrs.apply(fn, x, pattern), jrs.apply(partial(fn), x, pattern)))
        return pairs

    for found, expected in both(x):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_scalars_and_several_results():
    scores, keep = jnp.ones((2, 3), "bfloat16"), jnp.array([True, False])
    for run in (lambda f, x: f(x), lambda f, x: jax.jit(f)(x)):
        masked = run(lambda x: jrs.apply(jnp.where, keep, x, -8.0, "b, b s, -> b s"), scores)
        assert_same(masked, np.array([[1] * 3, [-8] * 3], scores.dtype))
    x = jnp.asarray(normal((3, 5)))
    for found in (
        jrs.apply(partial(lax.top_k, k=2), x.T, "[e] n -> n [k], n [k]"),
        jrs.apply(lax.top_k, x, 2, "n [e], -> n [k], n [k]"),
    ):
        jax.tree.map(assert_same, found, tuple(lax.top_k(x, 2)))
    assert_same(
        jrs.apply(np.divmod, np.array([7, 2**40]), 2, "n, -> n, n 1")[0], np.array([3, 2**39])
    )
    assert_same(jrs.apply(jnp.trace, jnp.ones((2, 3, 3)), "b [n n] -> b"), np.float32([3, 3]))
    ids = jnp.array([[4, 0], [1, 1]])
    for pattern, axes in [("n [e], a b -> n a b", (0, 1, 2)), ("n [e], a b -> b n a", (2, 0, 1))]:
        assert_same(jrs.apply(jnp.take, x, ids, pattern), x[:, ids].transpose(axes))
    assert jrs.apply(jnp.equal, keep, keep, "t, s -> 1 t s").shape == (1, 2, 2)
    assert jrs.apply(jnp.outer, x, x, "b [i], b [j] -> b ([i j])").shape == (3, 25)
    assert jrs.apply(partial(jnp.sum, keepdims=True), x, "b [i] -> b [1]").shape == (3, 1)
    assert jrs.apply(jnp.ravel, jnp.ones((2, 3, 4)), "b [...] -> b [(n 2)]").shape == (2, 12)


def test_flax_modules():
    video = jnp.asarray(normal((2, 3, 5, 5, 2)))
    pattern = "b t [h w c] -> b t [h w d]"
    conv = nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0))
    np.testing.assert_allclose(jrs.apply(conv, video, pattern), conv(video), atol=1e-5)
    gradient = nnx.grad(lambda conv: jrs.apply(conv, video, pattern).sum())(conv)
    assert gradient.bias[...].tolist() == [150] * 4

    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(x)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jrs.apply(Inner(name="inner"), x, pattern)

    y, variables = Outer().init_with_output(jax.random.key(0), video)
    bound = Inner().bind({"params": variables["params"]["inner"]})
    for found in (Outer().apply(variables, video), jrs.apply(bound, video, pattern), bound(video)):
        np.testing.assert_allclose(found, y, atol=1e-5)


def test_a_linen_dropout_draws_anew_at_every_mapped_index():
    dropout = nn.Dropout(0.5, deterministic=False).bind({}, rngs={"dropout": jax.random.key(0)})
    first, second = jrs.apply(dropout, jnp.ones((2, 32)), "b [c]")
    assert first.tolist() != second.tolist()


def test_an_eager_call_sees_what_the_function_closes_over_now():
    scale, x = [1.0], jnp.ones((2, 3))

    def scaled(row):
        return row * scale[0]

    jrs.apply(scaled, x, "b [d]")
    scale[0] = 2.0
    assert_same(jrs.apply(scaled, x, "b [d]"), 2 * x)


def test_it_adds_no_transpose():
    x, bias = jnp.ones((2, 3, 4)), jnp.ones(3)
    for fn, operands, pattern, transposes in [
        (jnp.add, (x, bias), "b c w, c", 0),
        (jnp.add, (x, x), "b c w, b c w -> w c b", 1),
        (jax.nn.softmax, (x,), "b [c] w", 0),
        (lambda v: v * v.sum(), (x,), "b c [w]", 0),
    ]:
        traced = primitives(lambda *x, f=fn, p=pattern: jrs.apply(f, *x, p), *operands)
        assert traced.count("transpose") == transposes


def normalized(x, scale):
    y = jrs.apply(lambda v: v / jnp.linalg.norm(v), x, "... (g [c])", g=2)
    return jrs.apply(jnp.multiply, y, scale, "b ... d, b")


def test_pytrees_grad_vmap_scan_and_export():
    x, scale = normal((4, 3, 6)), normal((4,), 1)

    def by_hand(x, scale):
        groups = x.reshape(4, 3, 2, 3)
        y = groups / jnp.linalg.norm(groups, axis=-1, keepdims=True)
        return y.reshape(x.shape) * scale[:, None, None]

    b, t, d = jax.export.symbolic_shape("b, t, 2 * c")
    specs = jax.ShapeDtypeStruct((b, t, d), "float32"), jax.ShapeDtypeStruct((b,), "float32")
    for found in (
        normalized({"x": x}, scale)["x"],
        jax.vmap(normalized, (1, None), 1)(x, scale),
        lax.scan(lambda _, x: (None, normalized(x, scale)), None, x[None])[1][0],
        jax.export.export(jax.jit(normalized))(*specs).call(x, scale),
    ):
        np.testing.assert_allclose(found, by_hand(x, scale), atol=1e-5)
    gradients = (
        jax.jit(jax.grad(lambda x, f=f: f(x, scale).sum()))(x) for f in (normalized, by_hand)
    )
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        x = jax.device_put(normal((4, 3, 6)), P("data", None, "model"))
        scale = jax.device_put(normal((4,), 1), P())
        assert jax.jit(normalized)(x, scale).sharding.spec == x.sharding.spec
        assert collectives(normalized, x, scale) == []
        scaled = jrs.apply(jnp.multiply, x, scale, "b [t] d, b -> b [t] d")
        assert scaled.sharding.spec == x.sharding.spec
        with pytest.raises(jrs.ShardingError, match="out_sharding"):
            jrs.apply(jnp.sin, x, "b t d -> b (t d)")
        y = jrs.apply(jnp.sin, x, "b t d -> b (t d)", out_sharding=P("data", None))
        assert y.sharding.spec == P("data", None)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_out_sharding_lets_the_function_move_data(transform):
    table, ids, z = normal((6, 2)), np.int32([5, 0, 1, 1]), normal((4, 6), 1)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        sharded = jax.device_put((table, ids, z), (P(), P("data"), P("data", "model")))
        for fn, operands, pattern, expected in [
            (jnp.take, sharded[:2], "[v] d, b -> b d", table[ids]),
            (lambda e, i: e[i], sharded[:2], "[v d], b -> b [d]", table[ids]),
            (jnp.sort, sharded[2:], "b [c]", np.sort(z)),
            (jnp.equal, sharded[1:2] * 2, "i, j -> i j", ids[:, None] == ids),
        ]:
            with pytest.raises(Exception, match="Pass out_sharding"):
                jrs.apply(fn, *operands, pattern)
            run = lambda *x, f=fn, p=pattern: jrs.apply(f, *x, p, out_sharding=P("data"))  # noqa: E731
            found = transform(run)(*operands)
            assert found.sharding.spec[0] == "data"
            assert_same(found, expected)


@pytest.mark.parametrize(
    ("fn", "shapes", "pattern", "message"),
    [
        (jnp.add, [(2, 3), (1,)], "b c, c", "`c` was bound to 3"),
        (jnp.add, [(2, 1), (2,)], "..., ...", r"`...` is \(2,\) in operand 1"),
        (jnp.add, [(2,), (3,)], "a, b", 'Write "a, b -> a b"'),
        (jnp.sum, [(2, 3)], "b c -> b", r"`c` would vanish.*write \[c\]"),
        (jnp.sin, [(2, 3)], "b c -> b c k", r"`k` is in no operand.*\[k\]"),
        (jnp.sin, [(2, 3)], "b chan -> b chna", "Did you mean `chan`"),
        (jnp.sin, [(2, 3)], "b [c] -> b c", "in brackets in one place only"),
        (jnp.sin, [(2, 3)], "b 3 -> b", "Name it"),
        (jnp.sum, [(2, 3)], "b c", r"(?s)shape \(\), but the pattern gives \(2, 3\).*b c"),
        (jnp.sum, [(2, 3)], "b [c]", r"(?s)shape \(\), but the pattern gives \(3,\).*b \[c\]"),
        (jnp.diff, [(2, 3)], "b [c]", r"shape \(2,\), but the pattern gives \(3,\)"),
        (jnp.sum, [(2, 3)], "b [c] -> b [k]", r"gives \(k,\)"),
        (lambda a, b: a, [(2,), (3,)], "a, b -> a b", r"shape \(2, 1\)"),
        (lambda v: (v, v[1:]), [(3,)], "[c] -> [k], [k]", "as result 1"),
        (jnp.modf, [(2,)], "a", "2 arrays, but the pattern has 1 result"),
        (lambda v: {"v": v}, [(2,)], "[a]", "must return arrays"),
        (jnp.sin, [(2, 3)], "b [c", "never closed"),
        (jnp.sin, [(2, 3)], "b c]", "closes nothing"),
        (jnp.sin, [(2, 3)], "[b [c]]", "nested"),
        (jnp.sin, [(2, 2)], "a a", "twice"),
        (jnp.sin, [(2, 3)], "a (b + c)", "jrs.split"),
        (jnp.ones(2), [(2,)], "a", "a function first"),
    ],
)
def test_refusals(fn, shapes, pattern, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.apply(fn, *map(jnp.ones, shapes), pattern)


def test_an_error_inside_the_function_says_which_shapes_it_was_given():
    with pytest.raises(TypeError, match=r"gave the function the shapes \(3,\), \(4,\)"):
        jrs.apply(jnp.dot, jnp.ones((2, 3)), jnp.ones((2, 4)), "b [i], b [j] -> b")


def test_a_numpy_integer_that_meets_a_jax_array_is_not_cut():
    with pytest.raises(jrs.ShapeError, match="does not fit int32"):
        jrs.apply(jnp.add, np.array([2**40]), jnp.ones(1, int), "b, b")


def test_eagerly_a_function_of_jaxs_may_need_the_values():
    x = jnp.arange(6.0).reshape(2, 3)
    assert jrs.apply(jnp.linalg.norm, x, jnp.inf, "a [b], -> a").tolist() == [2, 5]
    counts = jnp.array([2, 0, 1])
    assert jrs.apply(jnp.repeat, x, counts, "a [b], [b] -> a [k]").tolist() == [
        [0, 0, 2],
        [3, 3, 5],
    ]
