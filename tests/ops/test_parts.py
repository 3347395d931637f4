"""`split` and `concat`, against loops over single elements and against einx."""

import pickle
from itertools import chain
from math import prod
from xml.etree import ElementTree

import einx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import jreshape as jrs

from ..support import assert_same, collectives, counting, grouped, normal, primitives

QKV = "b t (h d + g d + g d) -> b h t d, b g t d, b g t d"


@st.composite
def cases(draw, repeats=False):
    """The whole as a list of axes with None for the sum, its terms, each part's axes, and sizes."""
    sizes = {name: draw(st.sampled_from([0, 1, 2, 2, 3, 3])) for name in "abcpqr"}
    outer = list("abc")[: draw(st.integers(0, 3))]
    whole = grouped(draw, outer)
    whole.insert(draw(st.integers(0, len(whole))), None)
    term = st.lists(st.sampled_from("pqr"), max_size=2, unique=True)
    terms = draw(st.lists(term, min_size=2, max_size=3))
    parts = []
    for names in terms:
        kept = [name for name in outer if not (repeats and draw(st.booleans()))]
        parts.append(grouped(draw, draw(st.permutations(kept + names))))
    return whole, terms, parts, {n: sizes[n] for n in chain(outer, *terms)}


def written(whole, terms, parts):
    total = " + ".join(" ".join(term) or "1" for term in terms)
    sides = (
        " ".join(f"({total if axis is None else ' '.join(axis)})" for axis in side)
        for side in (whole, *parts)
    )
    return next(sides), ", ".join(sides)


def shape_of(side, sizes):
    return tuple(prod(sizes[name] for name in axis) for axis in side)


def joined_by_loops(operands, whole, terms, parts, sizes):
    def index(side, at):
        places = ([(at[name], sizes[name]) for name in axis] for axis in side)
        return [np.ravel_multi_index(*zip(*axis, strict=True)) if axis else 0 for axis in places]

    axis, lengths = whole.index(None), shape_of(terms, sizes)
    shape = [sum(lengths) if a is None else shape_of([a], sizes)[0] for a in whole]
    result = np.full(shape, np.nan, "float32")
    for number, (x, term, part) in enumerate(zip(operands, terms, parts, strict=True)):
        piece = [term if a is None else a for a in whole]
        names = [*chain(*piece)]
        for values in np.ndindex(*(sizes[name] for name in names)):
            at = dict(zip(names, values, strict=True))
            place = index(piece, at)
            place[axis] += sum(lengths[:number])
            result[tuple(place)] = x[tuple(index(part, at))]
    return result


def operands_of(parts, sizes):
    return [normal(shape_of(part, sizes), seed) for seed, part in enumerate(parts)]


@settings(max_examples=200)
@given(cases())
def test_each_is_the_inverse_of_the_other(case):
    *layout, sizes = case
    (whole, parts), operands = written(*layout), operands_of(layout[2], sizes)
    expected = joined_by_loops(operands, *case)
    assert_same(jrs.concat(*operands, f"{parts} -> {whole}", **sizes), expected)
    plan = jrs.plan.split(expected.shape, f"{whole} -> {parts}", **sizes)
    for found in (plan(expected), plan.inverse.inverse(expected), plan.inverse.backward(expected)):
        jax.tree.map(assert_same, found, tuple(operands))
    for found in (plan.inverse(*operands), plan.inverse(plan(expected)), plan.backward(operands)):
        assert_same(found, expected)
    for each in (plan, plan.inverse):
        assert pickle.loads(pickle.dumps(each)) == each and b"jreshape._" not in pickle.dumps(each)
        assert ElementTree.fromstring(each.to_svg()).tag.endswith("svg")


@given(cases(repeats=True))
def test_in_jax_with_repeats_and_the_handwritten_rule_against_jax_grad(case):
    *layout, sizes = case
    (whole, parts), operands = written(*layout), operands_of(layout[2], sizes)
    plan = jrs.plan.concat(*map(np.shape, operands), f"{parts} -> {whole}", **sizes)

    @jax.jit
    def everything(g, *operands):
        y, pull_back = jax.vjp(plan, *operands)
        return y, pull_back(g), plan.backward(g, *operands)

    y, automatic, handwritten = everything(normal(plan.output_shape), *operands)
    assert_same(y, joined_by_loops(operands, *case))
    for found, expected in zip(handwritten, automatic, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_the_backward_rule_of_a_split_that_repeats():
    plan = jrs.plan.split((2, 6), "b (h d + d) -> b h d, b r d", h=2, r=3)
    assert jrs.check_backward(plan, plan.backward, normal((2, 6))) < 1e-6
    with pytest.raises(jrs.ShapeError, match="no inverse: it repeats"):
        _ = plan.inverse


@pytest.mark.parametrize("xp", [np, jnp])
def test_the_calls_of_the_guide(xp):
    y = xp.asarray(counting((2, 3, 16)))
    q, _, v = jrs.split(y, QKV, g=1, d=4)
    assert isinstance(q, jax.Array) == (xp is jnp)
    assert_same(q, y[..., :8].reshape(2, 3, 2, 4).transpose(0, 2, 1, 3))
    assert_same(v, y[:, None, :, 12:])
    jax.tree.map(assert_same, jrs.split(y, "... (f + f)"), (y[..., :8], y[..., 8:]))
    jax.tree.map(assert_same, jrs.split(y, "b (1+t) d -> b d, b t d"), (y[:, 0], y[:, 1:]))
    jax.tree.map(assert_same, jrs.split(y, "b t (6 + r) -> 6 t b, b t r")[0], y[..., :6].T)
    assert_same(jrs.concat(y[0, 0], y[:, 1:], "d, b t d -> b (1 + t) d")[0], y[0])
    assert_same(jrs.concat(y[..., :5], y[..., 5:], "... (m + n)"), y)
    assert_same(jrs.concat([y[:1], y[1:]], "(m + n) ..."), y)
    assert jrs.concat(0, y, ", b t d -> b (1 + t) d").dtype == y.dtype


def test_against_einx():
    a, b = normal((2, 3, 4)), normal((4,), 1)
    pattern = "b t d, d -> b (t + 1) d"
    assert_same(jrs.concat(a, b, pattern), einx.id(pattern, a, b))
    pattern = "b t (p + q) -> t b p, q b t"
    jax.tree.map(assert_same, jrs.split(a, pattern, p=1), tuple(einx.id(pattern, a, p=1)))


def test_it_traces_to_the_handwritten_line():
    y = jnp.ones((2, 3, 16))
    assert primitives(lambda y: jrs.split(y, "... (f + f)"), y) == ["split"]
    assert primitives(lambda y: jrs.concat(y, y, "b t d, b s d -> b (t + s) d"), y) == [
        "concatenate"
    ]


def test_pytrees_vmap_scan_and_export():
    def swap(x):
        return jrs.concat(
            *jrs.split(x, "... (1 + t) -> ..., ... t")[::-1], "... t, ... -> ... (t + 1)"
        )

    x = counting((3, 4, 5))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b, t"), "float32")
    for found in (
        swap({"x": x})["x"],
        jax.vmap(swap, 1, 1)(x),
        jax.lax.scan(lambda _, row: (None, swap(row)), None, x)[1],
        jax.export.export(jax.jit(swap))(spec).call(x),
    ):
        assert_same(found, np.roll(x, -1, -1))
    assert jrs.split({}, "(f + f)") == ({}, {})
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4 * h + 8"), "float32")
    q, _, _ = jax.eval_shape(lambda y: jrs.split(y, QKV, g=1, d=4), spec)
    assert str(q.shape) == "(b, h, t, 4)"


@pytest.fixture
def fused():
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        yield jax.device_put(normal((4, 3, 32)), P("data", None, "model"))


def test_a_fused_projection_stays_tensor_parallel(fused):
    heads = P("data", "model", None, None)
    with pytest.raises(jrs.ShardingError, match=r"out_sharding=P\('data', 'model', None, None\)"):
        jrs.split(fused, QKV, g=2, d=4)
    plan = jrs.plan.split(fused.shape, QKV, g=2, d=4, out_sharding=heads)
    parts = plan(fused)
    assert [part.sharding.spec for part in parts] == [heads] * 3
    jax.tree.map(assert_same, parts, jrs.split(np.asarray(fused), QKV, g=2, d=4))
    by_hand = collectives(lambda y: jnp.split(y, [16, 24], -1), fused)
    assert collectives(plan, fused) == by_hand and "all-gather" not in by_hand
    for whole in (
        plan.backward(parts, fused),
        jrs.concat(*parts, " -> ".join(QKV.split("->")[::-1]), out_sharding=fused.sharding.spec),
    ):
        assert whole.sharding.spec == fused.sharding.spec
        assert_same(whole, fused)
    one_head = jrs.split(fused, QKV, g=1, d=8, out_sharding=(heads, P("data"), P("data")))
    assert [part.sharding.spec[1] for part in one_head] == ["model", None, None]
    with pytest.raises(jrs.ShardingError, match="2 specs for 3 results"):
        jrs.split(fused, QKV, g=1, d=8, out_sharding=[heads, heads])


def test_unpack_keeps_the_parts_sharded(fused):
    spec = fused.sharding.spec
    parts = jrs.unpack(fused, [(16,), (8,), (8,)], "b t *", out_sharding=spec)
    assert [part.sharding.spec for part in parts] == [spec] * 3
    for shapes in ([(3,), (29,)], [(3, 8), (8,)]):
        parts = jrs.unpack(fused, shapes, "b t *", out_sharding=spec)
        jax.tree.map(assert_same, parts, jrs.unpack(np.asarray(fused), shapes, "b t *"))


def test_other_axes_stay_sharded_for_free(fused):
    def with_a_token(token, x):
        return jrs.split(jrs.concat(token, x, "d, b t d -> b (1 + t) d"), "b (s + s) d")[0]

    token = jax.device_put(normal((32,)), P())
    assert with_a_token(token, fused).sharding.spec == fused.sharding.spec
    assert collectives(with_a_token, token, fused) == []
    token = jax.device_put(token, P("model"))
    gradient = jax.grad(lambda *operands: (with_a_token(*operands) ** 2).sum())
    assert set(collectives(gradient, token, fused)) == {"all-reduce"}


@pytest.mark.parametrize(
    ("pattern", "sizes", "carets", "message"),
    [
        ("b d", {}, "b d", "needs one array with a sum"),
        ("b (p + q)", {}, "(p + q)", "`p` and `q` cannot be told apart"),
        ("b (f + f + f + f)", {}, "(f + f + f + f)", "a multiple of 4"),
        ("b (1 + f + f)", {}, "(1 + f + f)", "1 plus a multiple of 2"),
        ("b (7 + f)", {}, "(7 + f)", "at least 7"),
        ("b (p + q)", {"p": 1, "q": 2}, "(p + q)", "is 3"),
        ("b (f + f) -> b f", {}, "(f + f)", "2 terms, and the pattern 1 part"),
        ("b (p + q) -> b q, b p", {"p": 1}, "q", "not in term 0"),
        ("b (f + f) -> f, b f", {}, "b", "part 0 lacks `b`"),
        ("b (f + f) -> b f k, b f", {}, "k", "pass k="),
        ("(a + a) (f + f)", {}, "(f + f)", "a second sum"),
        ("b p, b q -> b (p + q)", {}, "(p + q)", "sum on the left"),
        ("b (f +)", {}, ")", "a term on each side"),
        ("b (+ f)", {}, "+", "a term on each side"),
        ("b f + f", {}, "+", "in parentheses"),
        ("b (... + 1)", {}, "...", "jrs.pack"),
        ("b (b + f)", {}, "b", "twice"),
        ("b ([f] + f)", {}, "[", "only jrs.apply"),
    ],
)
def test_refusals_of_split(pattern, sizes, carets, message):
    with pytest.raises(jrs.PatternError, match=message) as caught:
        jrs.split(np.zeros((2, 6)), pattern, **sizes)
    *_, line, marks = str(caught.value).splitlines()
    assert line[marks.index("^") : len(marks)] == carets


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("b p, b q -> b (p + q)", "`b` was bound to 2"),
        ("a p, b q -> a (p + q)", "`b` is in part 1, but not in the whole"),
        ("a p, b q -> a b k (p + q)", "pass k="),
        ("a p, b q -> a b (p r + q)", "part 0 lacks `r`"),
        ("a (p + q) -> a p, a q", "sum on the right"),
        ("a p, b q, r -> a b (p + q + r)", "3 operand"),
    ],
)
def test_refusals_of_concat(pattern, message):
    with pytest.raises(jrs.PatternError, match=message):
        jrs.concat(np.zeros((2, 6)), np.zeros((1, 3)), pattern)
