"""The checker: whether the names in patterns, `check_shapes` and annotations agree."""

# ruff: noqa: F722, F821

import cProfile
import gc
import linecache
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from typing import Annotated, Optional

import einops
import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import pytest
from beartype import beartype
from einops.layers.flax import EinMix, Rearrange
from flax import linen as nn
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jaxtyping import Array, Float, PyTree, jaxtyped

import jreshape as jrs
import jreshape.nnx
from jreshape._audit.checker.recording import recording
from tests.audit.stand_ins import floats

CUBE, SQUARE, VECTOR = floats(4, 4, 4), floats(4, 4), floats(4)
Batch = Float[Array, "b t"]


def source(place):
    return linecache.getline(place.file, place.line)


def mismatches(function, *args):
    findings = jrs.audit(function, *args).findings
    assert all(x.rule == "name-mismatch" for x in findings if x.severity == "error")
    return [x for x in findings if x.rule == "name-mismatch"]


def heads(library):
    def function(x):
        y = library.rearrange(x, "b t (h d) -> b h t d", h=2)  # STATED
        return library.reduce(jnp.tanh(y), "b t h d -> b h d", "mean")  # BUG

    return function


def weighted(x: Float[Array, "b t"], weights: Float[Array, "b"]):  # STATED
    return x[:, 1:] * weights  # BUG


def declared_late(x, weights):
    y = x * weights  # BUG
    jrs.check_shapes("t b, b", x.T + 1, weights)  # STATED
    return y


def group_order(x):
    y = einops.rearrange(x, "b t d -> (b t) d")  # STATED
    return jrs.rearrange(y @ jnp.ones((4, 3)), "(t b) e -> t b e", t=4)  # BUG


def einsum_group(x, w):
    y = jrs.einsum(x, w, "b t c, c d -> b (t d)")  # STATED
    return einops.einsum(jrs.rearrange(y, "b (d t) -> b d t", t=4), "b d t -> b")  # BUG


def keys_for_queries(x):
    scores = einops.einsum(x, x, "b q d, b k d -> b q k")  # STATED
    return einops.reduce(scores, "b k q -> b k", "sum")  # BUG


def wrong_mean(x: Float[Array, "b t d"]) -> Float[Array, "b d"]:  # STATED
    return x.mean(-1)  # BUG


def transposed_result(x: Batch) -> tuple[Batch, int]:  # STATED
    return x.T, 0  # BUG


def through_layers(x: Float[Array, "b h w c"]):  # STATED
    y = nnx.Conv(4, 5, (3, 3), strides=2, rngs=nnx.Rngs(0))(jnp.pad(x, 1))
    y = nnx.Linear(5, 3, rngs=nnx.Rngs(0))(nnx.max_pool(y, (2, 2)))
    return einops.reduce(y, "b c h w -> b c", "mean")  # BUG


def checked_twice(x):
    jrs.check_shapes("b t", x)  # STATED
    jrs.check_shapes("b t", x.T)  # BUG


def in_a_dict(batch: dict[str, Batch]):  # STATED
    return batch["x"] + batch["y"].T  # BUG


def in_a_callee(x: Batch, weights: Float[Array, "b"]):  # STATED
    def scale(a: Float[Array, "rows columns"], by):
        return a * by  # BUG

    return jax.jit(scale)(x, weights)


def scanned(x: Batch, y: Batch):  # STATED
    return lax.scan(lambda c, rows: (c, None), 0, (x, y.T))  # BUG


def applied(x: Batch, weights: Float[Array, "b"]):  # STATED
    return jrs.apply(jnp.multiply, x, weights, "i j, j")  # BUG


def parts(x):
    q, _ = jrs.split(x, "b t (h d + g d) -> b h t d, b g t d", g=1, d=2)  # STATED
    return jrs.apply(jnp.sort, q, "b t h [d]")  # BUG


def comprehension(x):
    y = einops.rearrange(x, "b t -> t b")  # STATED
    return [einops.reduce(z, "b t -> b", "sum") for z in (y, y)]  # BUG


def packed(x):
    y, _ = einops.pack([x, x], "b * d")  # STATED
    return einops.parse_shape(y, "d _ b")  # BUG


def whole_slice(x: Batch, weights: Float[Array, "b"]):  # STATED
    return x[:, :4] * weights.reshape(1, -1)  # BUG


def outer_result(x: Batch, y: Float[Array, "b"]) -> Float[Array, "b"] | None:  # STATED
    return x.sum(1)[:, None] - y[None]  # BUG


def any_batch(x: Float[Array, "*batch d"], weights: Float[Array, "*batch"]):  # STATED
    return x * weights  # BUG


def in_a_tree(tree: PyTree[Batch], *weights: Float[Array, "b"]):  # STATED
    return tree["x"][0] * weights[0]  # BUG


def gradient(x: Batch, y: Batch):  # STATED
    return y - jax.grad(lambda x: (x**2).sum())(x).T  # BUG


def mixed(x: Batch):  # STATED
    layer = EinMix("t b -> b e", weight_shape="t e", sizes={"t": 4, "e": 2})
    return layer.apply({"params": {"weight": jnp.ones((4, 2))}}, x)  # BUG


def transposed_weights(x: Float[Array, "b d"], w: Float[Array, "d_ff d"]):  # STATED
    return x @ w  # BUG


def segment_sums(x: Batch, ids: Float[Array, "t"]):  # STATED
    return jax.ops.segment_sum(x, ids.astype(int), 3)  # BUG


def transposed_update(cache: Float[Array, "b s"], new: Batch):  # STATED
    return lax.dynamic_update_slice(cache, new.T, (0, 0))  # BUG


def second_iteration(x):
    for y in (x + 1, x * 2):
        jrs.check_shapes("b t", y)  # STATED
    return y / y.sum(1)  # BUG


WRONG = {
    "a longer name beside the short one": (transposed_weights, SQUARE, SQUARE),
    "a transposed update": (transposed_update, SQUARE, SQUARE),
    "indices of a scatter": (segment_sums, SQUARE, VECTOR),
    "the second iteration of a loop": (second_iteration, SQUARE),
    "a whole slice": (whole_slice, SQUARE, VECTOR),
    "the result's rank": (outer_result, floats(4, 5), VECTOR),
    "*batch": (any_batch, SQUARE, VECTOR),
    "PyTree and *args": (in_a_tree, {"x": [SQUARE]}, VECTOR),
    "gradient": (gradient, SQUARE, SQUARE),
    "EinMix": (mixed, SQUARE),
    "jreshape": (heads(jrs), CUBE),
    "einops": (heads(einops), CUBE),
    "slice": (weighted, floats(4, 5), VECTOR),
    "declared late": (declared_late, SQUARE, VECTOR),
    "group": (group_order, CUBE),
    "group in einsum": (einsum_group, CUBE, SQUARE),
    "self-attention": (keys_for_queries, CUBE),
    "reduction": (wrong_mean, floats(2, 3, 4)),
    "result": (transposed_result, SQUARE),
    "layers": (through_layers, floats(2, 8, 8, 2)),
    "check_shapes": (checked_twice, SQUARE),
    "dict": (in_a_dict, {"x": SQUARE, "y": SQUARE}),
    "callee": (in_a_callee, SQUARE, VECTOR),
    "scan": (scanned, SQUARE, SQUARE),
    "comprehension": (comprehension, SQUARE),
    "apply": (applied, SQUARE, VECTOR),
    "split": (parts, CUBE),
    "pack": (packed, CUBE),
}


# The others rest on a jaxtyping annotation or an einops pattern.
THROUGH_JRESHAPE = [
    *("the second iteration of a loop", "jreshape", "declared late", "group in einsum"),
    *("check_shapes", "split"),
]


@pytest.mark.parametrize("name", WRONG)
def test_a_contradiction_shows_both_lines(name):
    (finding,) = mismatches(*WRONG[name])
    assert finding.severity == ("error" if name in THROUGH_JRESHAPE else "warning")
    assert "# BUG" in source(finding) and "# STATED" in source(finding.related)


def test_only_the_names_of_a_contradiction_decide_its_severity():
    def own_names(x: Float[Array, "i j k"]):
        y = jrs.rearrange(einops.rearrange(x, "p q r -> p q r"), "b t d -> t b d")
        return jrs.reduce(y, "b t d -> b", "sum")

    def renamed_by_einops(x):
        y = einops.rearrange(jrs.rearrange(x, "b t d -> t b d"), "p q r -> q p r").swapaxes(0, 1)
        return jrs.reduce(y, "b t d -> b", "sum")

    assert [x.severity for x in mismatches(own_names, CUBE)] == ["error"]
    assert mismatches(renamed_by_einops, CUBE) == []


def attention_with(split, merge, library):
    def function(x):
        q = library.rearrange(x, f"b t {split} -> b t h e", h=2)  # STATED
        y = jax.nn.dot_product_attention(q, q, q)
        return library.rearrange(y, f"b t h e -> b t {merge}")  # BUG

    return function


@pytest.mark.parametrize("library", [jrs, einops])
@pytest.mark.parametrize("split", ["(h e)", "(e h)"])
@pytest.mark.parametrize("merge", ["(h e)", "(e h)"])
def test_heads_must_be_merged_as_they_were_split(library, split, merge):
    findings = jrs.audit(attention_with(split, merge, library), floats(2, 5, 6)).findings
    assert [x.severity for x in findings] == ["warning"] * (split != merge)
    assert all("# BUG" in source(x) and "# STATED" in source(x.related) for x in findings)


def test_a_shuffle_in_one_pattern_is_meant():
    def function(x):
        y = jrs.rearrange(x, "b (g c) -> b (c g)", g=2)
        return y, jrs.rearrange(jrs.rearrange(y, "b (c g) -> g b c", g=2), "g b c -> b (c g)")

    assert mismatches(function, floats(4, 6)) == []


PACKAGE = """
import jreshape as jrs
def scale(x: "Float[Array, 'b t']", w: "Float[Array, 'b']"):
    return x * w
def total(x: "Float[Array, 'b t']") -> "Float[Array, 'b']":
    return x.sum(0)
def checked(x, w):
    jrs.check_shapes("b t, b", x, w)
    return x * w
"""


@pytest.mark.parametrize(("name", "line"), [("scale", 4), ("total", 6), ("checked", 9)])
def test_names_in_an_installed_package_give_one_warning_there(name, line):
    file, package = "/env/lib/site-packages/stale/layers.py", {"__name__": "stale.layers"}
    exec(compile(PACKAGE, file, "exec"), package)

    def function(x):
        others = () if name == "total" else (x[:, 0],)
        first = package[name](x, *others)
        return first, package[name](x + 1, *others)

    (finding,) = jrs.audit(function, SQUARE).findings
    assert (finding.severity, finding.file, finding.line) == ("warning", file, line)
    assert finding.message.startswith(f"in {name} of stale, ")
    assert finding.related.file == file


def test_the_messages_have_both_names():
    assert mismatches(heads(jrs), CUBE)[0].message.startswith("`t` is read where `h` was put")
    assert mismatches(*WRONG["slice"])[0].message.startswith(
        "axis t=4 of (b=4, t=4) meets axis b=4 of (b=4,)."
    )


@pytest.mark.parametrize("axis", [1, 2])
def test_a_result_beside_its_input_in_check_shapes(axis):
    found = mismatches(lambda x: jrs.check_shapes("b t d, b d", x, x.mean(axis)), CUBE)
    assert len(found) == (axis == 2)
    found = mismatches(lambda x: jrs.check_shapes("b d", x.mean(axis)), jrs.named(CUBE, "b t d"))
    assert len(found) == (axis == 2)


def queries_keys_and_mask(x):
    mask = (x[:, 0] > 0)[None, :] & jnp.tri(4, dtype=bool)
    q, k = x + 1, x * 2
    jrs.check_shapes("t s, t d, s d, t s, t d", mask, q, k, q @ k.T, (q @ k.T * mask) @ k)


def renamed_by_checks(x):
    for names in ("m n", "n n", "j k", "k l"):
        jrs.check_shapes(names, x)


def renamed(x):
    frames = jrs.rearrange(x, "b h w c -> b (h w) c")
    return jrs.rearrange(frames, "b t (h d) -> b h t d", h=4)


def callee_names(x: Batch):
    return einops.rearrange(x, "b t -> b t") + (lambda y: einops.rearrange(y, "t b -> t b"))(x)


def after_the_call(x):
    def callee(y: Float[Array, "i j"]):
        jrs.check_shapes("i j", y)
        return y

    return (x + x.T) * (callee(x) + x.T)


def same_pattern(x):
    for _ in range(2):
        x = einops.rearrange(x, "i j -> j i")
    return einops.rearrange(x, "i j -> j i")


def attention(q: Float[Array, "t d"], k: Float[Array, "s d"], mask: Float[Array, "t s"]):
    return (q @ k.T * mask) @ k


def mask_of_self_attention(x: Float[Array, "t d"], mask: Float[Array, "t s"]):
    return (x @ x.T * mask) @ x


def positions(x: Float[Array, "t d"], table: Float[Array, "longest d"]):
    return x + table[: len(x)]


def filled_cache(new: Float[Array, "t d"], cache: Float[Array, "s d"]):
    return lax.dynamic_update_slice(cache, new, (0, 0))


def prefill(x: Float[Array, "t d"], mask: Float[Array, "t s"], named: Float[Array, "s d"], other):
    for cache in (other, other, named):
        keys = lax.dynamic_update_slice(cache, x, (0, 0))
        x = (x @ keys.T * mask) @ keys
    return x


def identity(x: Float[Array, "n inputs"]) -> Float[Array, "n outputs"]:
    return x


def causal(keep: Float[Array, "b t"]) -> Float[Array, "b t t"]:
    return keep[:, None] * jnp.tri(4)


def without_images(x: Batch, positions: Float[Array, "b t_with_images"]):
    return x + positions


def stretched(x: Batch, y: Float[Array, "#t #b"], z: Float[Array, "*batch _ d+1"]):
    return x * y * z


def wrong_rank(x: Float[Array, "b t d"], weights: Float[Array, "b"]):
    return x * weights


def shared_table(x: Float[Array, "s"], y: Float[Array, "t"], table):
    return table + x, table + y


def one_example(x: Float[Array, "d"]) -> Float[Array, "d"]:
    return x * 2


def loose_results(x: Batch) -> tuple[Float[Array, "1"], Batch | Array, Float[Array, "b n"]]:
    return x.sum(), x[0], x[0]


def bias(x: Float[Array, "*shape"], b: Float[Array, "d"]):
    return x + b


def two_layers(x, first, second):
    jrs.check_shapes("b i, i o", x, first)
    jrs.check_shapes("b i, i o", x @ first, second)


def layers_in_a_loop(x, *weights):
    y = x
    for w in weights:
        jrs.check_shapes("b i, i o", y, w)
        y = y @ w
    return x + y


def without_history(mask: Float[Array, "B L L"]) -> Float[Array, "B L L_with_history"]:
    return mask


def grouped_queries(q: Float[Array, "B T N H"], k: Float[Array, "B S K H"]):
    return jax.nn.dot_product_attention(q, k, k)


def repeated_if_need_be(q: Float[Array, "n_heads d"], k: Float[Array, "n_kv_heads d"]):
    return q * (k if len(k) == len(q) else jnp.repeat(k, len(q) // len(k), 0))


RIGHT = {
    "one declaration for two layers": (two_layers, floats(3, 5), floats(5, 7), floats(7, 2)),
    "layers in a loop": (layers_in_a_loop, floats(3, 5), floats(5, 7), floats(7, 5)),
    "one layer twice": (lambda x, w: layers_in_a_loop(x, w, w) @ w, SQUARE, SQUARE),
    "a promise with a longer name": (without_history, CUBE),
    "many layers in a loop": (layers_in_a_loop, floats(3, 5), *[floats(5, 7), floats(7, 5)] * 5),
    "groups of one head": (grouped_queries, floats(2, 5, 4, 3), floats(2, 7, 4, 3)),
    "a name with one more word": (repeated_if_need_be, SQUARE, SQUARE),
    "a batch for one example": (one_example, SQUARE),
    "results of another rank": (loose_results, SQUARE),
    "an axis of *shape": (bias, SQUARE, VECTOR),
    "renamed": (renamed, floats(4, 4, 4, 4)),
    "a callee's names": (callee_names, SQUARE),
    "outside the call": (after_the_call, SQUARE),
    "one pattern": (lambda x: einops.einsum(x, x, "i j, j i -> i"), SQUARE),
    "the same pattern": (same_pattern, SQUARE),
    "symmetric": (lambda x: x + jrs.rearrange(x, "i j -> j i"), SQUARE),
    "two names": (lambda x, mask: attention(x, x, mask), SQUARE, SQUARE),
    "a second name": (mask_of_self_attention, SQUARE, SQUARE),
    "two names in check_shapes": (queries_keys_and_mask, SQUARE),
    "renamed by checks": (renamed_by_checks, SQUARE),
    "a cut table": (positions, SQUARE, floats(9, 4)),
    "a cache": (filled_cache, SQUARE, SQUARE),
    "a cache in several layers": (prefill, *[SQUARE] * 4),
    "identity": (identity, SQUARE),
    "a name twice": (causal, SQUARE),
    "a longer name": (without_images, SQUARE, SQUARE),
    "size 1": (stretched, SQUARE, floats(1, 1), SQUARE),
    "an annotation that does not fit": (wrong_rank, SQUARE, VECTOR),
    "a shared table": (shared_table, VECTOR, VECTOR, VECTOR),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_programs(name):
    assert mismatches(*RIGHT[name]) == []


# At other sizes, each of these would change the first axis.
UNCHANGED = {
    "slice": lambda x: x[:4],
    "indices around a slice": lambda x: x[None].astype("bfloat16")[0, None, ..., -9:, :][0],
    "slice under jit": jax.jit(lambda x: x[:4]),
    "slice under vmap": jax.vmap(lambda x: x[:4], 1, 1),
    "slice_in_dim": lambda x: lax.slice_in_dim(x, 0, 4),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (0, 0), x.shape),
    "pad": lambda x: jnp.pad(x, 0),
    "pad of another axis": lambda x: jnp.pad(x, ((0, 0), (0, 1)))[:, 1:],
    "repeat": lambda x: jnp.repeat(x, 1, 0),
    "tile": lambda x: jnp.tile(x, (1, 1)),
    "resize": lambda x: jax.image.resize(x, x.shape, "linear"),
    "merge": lambda x: x[None].reshape(-1, 3),
    "split": lambda x: x.reshape(1, 4, 3),
    "split off behind": lambda x: x.reshape(4, 1, 3)[:, 0],
    "merge by a pattern": lambda x: jrs.repeat(x, "n d -> (n r) d", r=1),
    "split by a pattern": lambda x: einops.rearrange(x, "(h n) d -> h n d", h=1),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_an_axis_that_keeps_its_size_by_chance_may_meet_another_name(name):
    def function(x: Float[Array, "b t d"], table: Float[Array, "longest d"]):
        return x + UNCHANGED[name](table)

    for _ in range(2):
        assert mismatches(function, floats(2, 4, 3), floats(4, 3)) == []


def test_a_slice_without_bounds_changes_nothing():
    arrays = jrs.named(floats(2, 4, 3), "b t d"), jrs.named(floats(4, 3), "s d")
    assert len(mismatches(lambda x, y: x + y[None, :, :3], *arrays)) == 1


def total(function):
    return lambda x: function(x).sum()


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(total(f)),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f))),
    "grad of remat": lambda f: jax.grad(total(jax.checkpoint(f))),
    "grad of scan": lambda f: jax.grad(total(lambda x: lax.map(f, x[None]))),
    "vmap": lambda f: lambda x: jax.vmap(f, 2)(jnp.stack([x, x], 2)),
    "vmap of jit": lambda f: lambda x: jax.vmap(jax.jit(f))(x[None]),
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, f, x),
    "custom_jvp": with_custom_jvp,
    "closure": lambda f: lambda x: jax.jit(lambda: f(x))(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("wrong", [heads(einops), heads(jrs), wrong_mean])
def test_names_are_checked_under_transformations_and_when_jax_has_a_trace(name, wrong):
    function = TRANSFORMS[name](wrong)
    for _ in range(2):
        (finding,) = mismatches(function, CUBE)
        assert "# BUG" in source(finding)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.grad, lambda f: jax.grad(jax.jit(f)), jax.checkpoint]
)
def test_named_arguments_are_a_declaration_in_the_audited_function(wrap):
    def function(x):
        return einops.reduce(x, "t b d ->", "sum")

    wrapped = wrap(function)
    assert mismatches(wrapped, jrs.named(CUBE, "t b d")) == []
    assert len(mismatches(wrapped, jrs.named(CUBE, "b t d"))) == 1
    assert mismatches(lambda x: wrapped(x), jrs.named(CUBE, "b t d")) == []


def test_layers_state_names():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Rearrange("t b d -> t d b")(nn.Dense(4)(x))

    assert len(mismatches(Model(), jrs.named(CUBE, "b t d"))) == 1
    layers = jrs.nnx.CheckShape("b t d"), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    for pattern, count in [("b t d -> b d t", 0), ("b d t -> b t d", 1)]:
        assert len(mismatches(nnx.Sequential(*layers, jrs.nnx.Rearrange(pattern)), CUBE)) == count


SPELLINGS = [
    'Float[Array, "b t"]',
    'jaxtyping.Float32[jax.Array, " b  t"]',
    'Float[jax.typing.ArrayLike, "b t"]',
    'Float[Array, "*batch b time=t"]',
    'Optional[Float[Array, "... #b t"]]',
    'Annotated[Batch, "a note"] | None',
    "Batch",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("header", ["", "from __future__ import annotations\n"])
def test_annotations_as_objects_and_as_strings(spelling, header):
    namespace = {**globals(), "jaxtyping": jaxtyping, "Optional": Optional, "Annotated": Annotated}
    exec(f"{header}def f(x: {spelling}, *, w: Float[Array, 'b']): return x * w", namespace)
    assert len(mismatches(lambda x, w: namespace["f"](x, w=w), SQUARE, VECTOR)) == 1
    assert mismatches(lambda x, w: namespace["f"](x, w=w[:, None]), SQUARE, VECTOR) == []


def test_a_string_needs_no_import_and_is_not_evaluated():
    namespace = {"fail": pytest.fail}
    exec(
        "def f(x: \"Float[Array, 'b t']\", y: 'fail()', z: 'no (') : return x * x[:, 0]", namespace
    )
    assert len(mismatches(namespace["f"], SQUARE, 0, 0)) == 1


def test_decorated_functions_and_methods():
    class Scale(eqx.Module):
        def __call__(self, x: Batch) -> Batch:
            return x * x[:, 0]  # BUG

    decorated = jaxtyped(typechecker=beartype)(transposed_result)
    for function in (Scale(), eqx.filter_jit(Scale()), decorated):
        (finding,) = mismatches(function, SQUARE)
        assert "# BUG" in source(finding)


def test_closures_of_one_code_have_their_own_annotations():
    def make(names):
        def function(x: Float[Array, names]):
            return x * x[:, 0]

        return function

    assert [len(mismatches(make(names), SQUARE)) for names in ("n n", "m n", "n n")] == [0, 1, 0]


@settings(max_examples=25)
@given(st.permutations("abc"), st.permutations("abc"), st.sampled_from([(2, 3, 4), (3, 3, 3)]))
def test_a_reading_is_an_error_exactly_if_the_names_are_not_the_arrays(moved, read, shape):
    def function(x):
        y = jnp.pad(x, 1)[1:].transpose(["abc".index(name) for name in moved])
        return einops.reduce(y, f"{' '.join(read)} ->", "sum")

    assert bool(mismatches(function, jrs.named(floats(*shape), "a b c"))) == (moved != read)


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 1, 2), jax.export.symbolic_shape("b, t, 2*d")])
@pytest.mark.parametrize("library", [jrs, einops])
def test_empty_single_and_symbolic_sizes(shape, library):
    assert len(mismatches(heads(library), floats(*shape))) == 1


def test_an_exception_that_is_kept_loses_no_earlier_names():
    def function(x):
        heads(einops)(x)
        with pytest.raises(TypeError) as caught:
            jnp.add(x, "text")
        kept.append(caught)

    kept = []
    assert len(mismatches(function, CUBE)) == 1


def test_a_comment_on_either_line_silences_it():
    def function(x: Batch):  # jreshape: ignore[name-mismatch]
        return x * x[:, 0]

    assert mismatches(function, SQUARE) == []


def hooks():
    tools = map(sys.monitoring.get_tool, range(6)) if hasattr(sys, "monitoring") else ()
    return sys.getprofile(), sys.gettrace(), *tools


def test_nothing_is_left_behind_also_after_an_exception():
    class Marker:
        pass

    def function(x: Batch, marker):
        with suppress(TypeError):
            jnp.add(x, "text")
        heads(einops)(x[None])
        return x.reshape(3) if marker is None else x

    before, marker = hooks(), Marker()
    assert len(mismatches(function, SQUARE, marker)) == 1
    with pytest.raises(TypeError):
        jrs.audit(function, SQUARE, None)
    alive = weakref.ref(marker)
    del marker
    gc.collect(1)
    assert hooks() == before and alive() is None


def test_other_threads_and_tools_are_not_disturbed():
    def function(x):
        other = threading.Thread(target=lambda: jax.eval_shape(heads(jrs), CUBE))
        other.start()
        other.join()
        return jax.vmap(identity)(x)

    assert mismatches(function, CUBE) == []
    with jax.checking_leaks(), recording():
        jax.make_jaxpr(function)(CUBE)
    with cProfile.Profile(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        profiler = hooks()
        assert len(mismatches(jnp.multiply, jrs.named(SQUARE, "b t"), jrs.named(VECTOR, "b"))) == 1
        assert hooks() == profiler
