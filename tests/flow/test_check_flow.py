"""check_flow finds each leak with a true witness, passes right functions, and refuses the rest."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jreshape as jrs
from tests.flow.support import CAUSAL, SAME, TOKENS, X, attention, fft_convolution, leak
from tests.support import assert_same, counting_compilations, normal

pytestmark = pytest.mark.usefixtures("default_promotion")

MASK = np.arange(8) < np.array([[8], [6], [0]])
IDS = np.array([[1, 1, 1, 2, 2, 7, 7, 7]] * 3)
REAL, SEGMENTS = jrs.named(MASK, "b t"), jrs.named(IDS, "b t")


@settings(max_examples=20)
@given(st.data())
def test_the_verdict_and_witness_are_those_of_the_matrix(data):
    """In a linear map, position j affects position i just where the entry (i, j) is not zero."""
    ids = np.array([*data.draw(st.lists(st.integers(0, 3), min_size=4, max_size=4)), 0, 1, 2])
    is_real = (
        np.array([*data.draw(st.lists(st.booleans(), min_size=3, max_size=3)), 0, 1, 1, 1]) > 0
    )
    i, j = np.indices((7, 7))
    options, forbidden = data.draw(
        st.sampled_from(
            [
                ({"apart": "t"}, i != j),
                ({"causal": "t"}, i < j),
                ({"segments": jrs.named(ids, "t")}, ids[i] != ids[j]),
                ({}, i != i),
            ]
        )
    )
    if not options or data.draw(st.booleans()):
        options = options | {"real": jrs.named(is_real, "t")}
        forbidden = (forbidden | ~is_real[j]) & is_real[i]
    extra = data.draw(st.tuples(st.integers(0, 6), st.integers(0, 6)))
    matrix = (~forbidden).astype("float32")
    matrix[extra] = 0.01
    arguments = (lambda x: matrix @ x), normal(7), "t -> t"
    if forbidden[extra]:
        assert f"changing x[t={extra[1]}] changed result[t={extra[0]}]" in leak(
            *arguments, **options
        )
    else:
        assert "holds" in jrs.check_flow(*arguments, **options)


def test_attention_under_every_condition():
    options = {"apart": "b", "causal": "t", "segments": SEGMENTS, "real": REAL}
    same_segment, key_is_real = IDS[:, None] == IDS[..., None], MASK[:, None]
    report = jrs.check_flow(lambda x: attention(x, CAUSAL & same_segment), X, SAME, **options)
    assert report.count("holds") == 4
    assert "only the padding's values were tried" in report
    for broken, fn in {
        "causal": lambda x: attention(x, np.tri(8, k=1, dtype=bool) & same_segment & key_is_real),
        "segments": lambda x: attention(x, CAUSAL),
        "real": lambda x: attention(x, same_segment & (CAUSAL | ~key_is_real)),
        "apart": lambda x: x + x[:1],
    }.items():
        assert leak(fn, X, SAME, **options).startswith(broken)


def test_the_witness_says_how_large_the_change_is():
    message = leak(lambda x: x.at[0].add(x[1] * 5), np.array([1, 3]), "t -> t", causal="t")
    assert "changing x[t=1] changed result[t=0] by 10, from 16 to 6" in message


@pytest.mark.parametrize(("source", "target"), [(1, 0), (77, 76), (127, 126), (127, 0)])
def test_one_pair_of_128_positions(source, target):
    def fn(x):
        return x.at[:, target].add(1e-3 * x[:, source])

    message = leak(fn, normal((2, 128)), "b t -> b t", causal="t")
    assert re.search(rf"x\[b=(\d), t={source}\] changed result\[b=\1, t={target}\]", message)


def test_a_long_axis_is_sampled_and_says_so():
    x = normal(1000)
    assert re.search(
        "sampled .* of 999 cuts.* 8 apart", jrs.check_flow(jnp.cumsum, x, "t -> t", causal="t")
    )
    for i, j in [(511, 512), (601, 609), (998, 999)]:
        assert f"x[t={j}]" in leak(lambda x, i=i, j=j: x.at[i].add(x[j]), x, "t -> t", causal="t")
    assert "x[t=602]" in leak(lambda x: x.at[601].add(x[602]), x, "t -> t", apart="t")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + jax.lax.stop_gradient(jnp.roll(x, -1, 1)),
        lambda x: jnp.roll(x, -1, 1).argmax(-1, keepdims=True) + jnp.zeros(4, int),
        lambda x: jnp.roll(x, -1, 1) > 0,
        lambda x: x / jnp.abs(x).max(),
        lambda x: jnp.where(x[:, -1:] == X[:, -1:], x, jnp.nan),
        lambda x: jnp.where(np.arange(4) < 3, -1e9, x + 1e-2 * jnp.roll(x, -1, 1)),
        lambda x: x + 1e-2 * jnp.roll(x, -1, 1) + np.array([0, -1e4, -1e4, -1e4]),
        lambda x: x + 1e-4 * jnp.roll(x, -1, 1),
        lambda x: attention(x.astype("bfloat16"), np.tri(8, k=1, dtype=bool)),
    ],
    ids=[
        "stop_gradient",
        "argmax",
        "bool",
        "maximum",
        "NaN",
        "by -1e9",
        "by -1e4",
        "tiny",
        "bfloat16",
    ],
)
def test_leaks_that_are_easy_to_miss(fn):
    assert leak(fn, X, SAME, causal="t").startswith("causal='t' does not hold")


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (fft_convolution, X),
        (fft_convolution, X * 1e4 + 1e7),
        (fft_convolution, X.astype("bfloat16")),
        (lambda x: fft_convolution(x).astype("bfloat16").astype("float32"), normal((2, 64, 32))),
        (lambda x: x.sum(1, keepdims=True) - jax.lax.cumsum(x, 1, reverse=True) + x, X),
        (lambda x: np.tri(8) @ jnp.log(x), np.abs(X)),
        (lambda x: np.tri(8) @ jnp.log(x), np.ones_like(X)),
        (lambda x: jnp.log(x).cumsum(1), X),
        (lambda x: x.cumsum(1), X * 1j),
        (lambda x: x.cumsum(1), X > 0),
    ],
)
def test_rounding_and_nan_that_stays_are_no_leak(fn, x):
    assert "holds" in jrs.check_flow(fn, x, SAME, apart="b", causal="t")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_leak_as_small_as_16_bit_rounding_is_found(dtype):
    weights = jnp.asarray(np.eye(4), dtype)

    def fn(x):
        def step(_, row):
            return None, jax.nn.relu(row @ weights) + row + 2e-3 * jnp.roll(row, -1, 0)

        return jax.lax.scan(step, None, x)[1]

    assert "x[b=0, t=1" in leak(fn, X.astype(dtype), SAME, causal="t")


def test_cancellation_in_16_bits_is_no_leak_and_overflow_is_one():
    def suffix_removed(x):
        x = x + 64
        return (
            x.sum(1, keepdims=True)
            - jax.lax.cumsum(x, 1, reverse=True)
            + x
            - 64 * jnp.ones_like(x).cumsum(1)
        )

    assert jrs.check_flow(suffix_removed, X.astype("bfloat16"), SAME, causal="t")
    assert leak(suffix_removed, X.astype("bfloat16"), SAME, causal="t", tolerance=0.039)
    x = np.float16([1, 300, 1, 1])
    assert "by nan" in leak(lambda x: np.tri(4, dtype=x.dtype) @ (x * x), x, "t -> t", causal="t")


def test_what_does_not_run_in_wider_floats_is_undecided_and_names_a_tolerance():
    def fn(x):
        return (x + 2e-3 * x[:, ::-1]).view("int16").view(x.dtype)

    arguments = fn, X.astype("float16"), SAME
    with pytest.raises(jrs.ShapeError, match="causal='t' cannot be decided") as caught:
        jrs.check_flow(*arguments, causal="t")
    advised = float(re.search(r"pass tolerance=(\S+)\. ", str(caught.value))[1])
    assert "holds" in jrs.check_flow(*arguments, causal="t", tolerance=advised)
    assert leak(*arguments, causal="t", tolerance=0)


@pytest.mark.parametrize("takes_tokens", [False, True])
def test_float32_rounding_that_a_norm_amplifies_is_no_leak(takes_tokens):
    table, tokens = normal((50, 8)), np.random.default_rng(0).integers(0, 50, (2, 128))

    def convolved(x):
        kernel = jnp.fft.rfft(np.exp(-np.arange(128)[:, None] / 50), 256, axis=0)
        return jnp.fft.irfft(jnp.fft.rfft(x, 256, axis=1) * kernel, axis=1)[:, :128]

    def fn(x):
        x = jnp.asarray(table)[x] if takes_tokens else x
        return jax.lax.map(jax.nn.standardize, convolved(jax.nn.gelu(convolved(x))))

    arguments = fn, tokens if takes_tokens else table[tokens], "b t ... -> b t d"
    assert leak(*arguments, causal="t", tolerance=2.4e-5)
    assert "holds" in jrs.check_flow(*arguments, causal="t")
    assert jnp.zeros(1).dtype == "float32"


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_slight_leak_is_reported_whether_or_not_the_function_runs_in_float64(is_exported):
    def fn(x):
        return (x + 1e-3 * x[:, ::-1]) @ jnp.linalg.inv(2 * jnp.eye(4))

    fn = jax.export.export(jax.jit(fn))(X).call if is_exported else fn
    assert leak(fn, X, SAME, causal="t").startswith("causal")


def test_a_leak_that_few_values_show_is_not_lost_in_float64():
    def fn(x):
        return x.at[0].add(1e-3 * (x[1] > 5))

    def is_found(**options):
        try:
            return not jrs.check_flow(fn, np.float32([1, 2]), "t -> t", causal="t", **options)
        except AssertionError:
            return True

    verdicts = [is_found(seed=seed) for seed in range(8)]
    assert verdicts == [is_found(seed=seed, tolerance=2.4e-5) for seed in range(8)]
    assert any(verdicts)


def test_nan_in_the_result_is_mentioned_and_the_checks_own_raises_nothing():
    assert "NaNs in result may hide" in jrs.check_flow(jnp.log, X, SAME, causal="t")
    with jax.debug_nans(True):
        assert "NaN" not in jrs.check_flow(jnp.log, np.abs(X), SAME, causal="t")


def test_the_tolerance_can_be_set():
    assert "causal" in leak(fft_convolution, X, SAME, causal="t", tolerance=0)
    assert jrs.check_flow(lambda x: x + 1e-3 * x[:, ::-1], X, SAME, causal="t", tolerance=0.01)


def test_tokens_are_drawn_from_the_real_ones_in_x():
    seen, tokens = set(), np.where(MASK, TOKENS, -100)

    def fn(x):
        jax.debug.callback(lambda x: seen.update(np.asarray(x)[MASK].tolist()), x)
        return x.cumsum(1)

    jrs.check_flow(fn, tokens, "b t -> b t", causal="t", real=REAL)
    jax.effects_barrier()
    assert seen == set(TOKENS[MASK].tolist())


def test_a_result_that_lacks_an_axis():
    def masked_mean(x):
        return x.mean(1, where=MASK[..., None])

    assert jrs.check_flow(masked_mean, X, "b t d -> b d", apart="b d", real=REAL)
    assert "changed result[b=1, d=" in leak(lambda x: x.max(1), X, "b t d -> b d", real=REAL)
    assert "changed result by" in leak(jnp.sum, X, "b t _ ->", real=REAL)


def test_tuples_groups_and_other_orders():
    def fn(pair, shift=0):
        tokens, memory = pair
        y = jnp.roll(tokens, shift, 1).cumsum(1) + memory.sum((1, 2))[:, None]
        return y.T, y.reshape(-1), y.sum()

    arguments = (TOKENS, X), "b t, b ... -> t b, (b t), "
    assert jrs.check_flow(fn, *arguments, apart="b", causal="t")
    assert re.search(
        r"x\[0\]\[b=.* result\[0\]\[t=", leak(lambda x: fn(x, -1), *arguments, causal="t")
    )
    assert jrs.check_flow(
        lambda x: x[:, ::2] + x[:, 1::2], X, "b (t p) d -> b t d", causal="t", p=2
    )


def test_a_sharded_input():
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P(None, None, "data"))
        assert jrs.check_flow(lambda x: x.cumsum(1), x, SAME, causal="t")
        assert "apart" in leak(lambda x: x - x.mean(0), x, SAME, apart="b")


def test_a_pass_compiles_once_and_a_failure_is_seeded():
    x = jnp.asarray(X)
    with counting_compilations() as compilations:
        jrs.check_flow(lambda x: x.cumsum(1), x, SAME, causal="t", apart="b")
    assert len(compilations) == 1
    message = leak(lambda x: x[:, ::-1], x, SAME, causal="t")
    assert message == leak(lambda x: x[:, ::-1], x, SAME, causal="t")
    assert message != leak(lambda x: x[:, ::-1], x, SAME, causal="t", seed=1)


@pytest.mark.parametrize("closed_over", [False, True])
def test_an_nnx_model_is_left_as_it_was(closed_over):
    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(norm, dropout)
    fn = (lambda x: model(x)) if closed_over else model
    with pytest.raises(jrs.ShapeError, match="differs from call to call"):
        jrs.check_flow(fn, X, SAME, apart="b")
    dropout.deterministic = True
    assert leak(fn, X, SAME, apart="b").startswith("apart")
    assert_same(norm.mean[...], np.zeros(4, "float32"))
    assert dropout.rngs.count[...] == 0
    model.eval()
    assert jrs.check_flow(fn, X, SAME, apart="b t")


KEYS = iter(range(100))


@pytest.mark.parametrize(
    ("fn", "x", "pattern", "options", "message"),
    [
        (jnp.sin, X, SAME, {}, "needs a condition"),
        (jnp.sin, X, SAME, {"apart": " "}, "needs a condition"),
        (lambda x: x * 0, X, SAME, {"causal": "t"}, "does not depend on x.*random weights"),
        (lambda x: np.ones(X.shape), X, SAME, {"causal": "t"}, "does not depend on x"),
        (lambda x: (x * 0, x.sum()), X, SAME + ",", {"causal": "t"}, "does not depend on x"),
        (lambda x: x * normal(X.shape, next(KEYS)), X * 0, SAME, {"causal": "t"}, "call to call"),
        (jnp.sin, X[:1], SAME, {"apart": "b", "causal": "t"}, "apart='b' cannot fail"),
        (jnp.sin, X, SAME, {"real": jrs.named(MASK | True, "b t")}, "both True and False"),
        (jnp.sin, X, SAME, {"segments": jrs.named(IDS * 0, "b t")}, "two different ids"),
        (jnp.sin, X, SAME, {"segments": jrs.named(MASK, "b t"), "real": REAL}, "two different"),
        (jnp.sin, X[1:], SAME, {"apart": "b", "real": jrs.named(MASK[1:], "b t")}, "two real"),
        (lambda x: x[1], (X, X), "b t d, b s d -> b t d", {"causal": "t"}, "does not depend"),
        (lambda x: x.at[1].mul(np.nan), X, SAME, {"real": REAL}, r"result\[b=1\] is all NaN"),
        (jnp.sin, TOKENS * 0, "b t -> b t", {"causal": "t"}, "varied tokens"),
        (lambda x: x.sum(1), X, "b t d -> b d", {"causal": "t"}, "which the result lacks"),
        (lambda x: x[:, ::2], X, SAME, {"causal": "t"}, "8 positions along `t`, but result has 4"),
        (jnp.sin, X, SAME, {"causal": "T"}, "Did you mean `t`"),
        (jnp.sin, X, SAME, {"causal": True}, "names of axes"),
        (jnp.sin, X, SAME, {"real": MASK}, "jrs.named"),
        (jnp.sin, X, SAME, {"real": SEGMENTS}, "only True and False"),
        (jnp.sin, X, SAME, {"real": jrs.named(MASK, "b s")}, "`b` and `s` on one operand"),
        (jnp.sin, X, SAME, {"real": jrs.named(MASK, "t b")}, "3 positions along `t`"),
        (jnp.sin, X, SAME, {"real": jrs.named(MASK, "b _")}, "name for each axis"),
        (jnp.sin, X, SAME, {"causal": "t", "tolerance": np.nan}, "finite number"),
        (jnp.sin, X, SAME, {"casual": "t"}, "no option casual="),
        (jnp.sin, X, "b t d", {"causal": "t"}, "arrow is missing"),
        (jnp.sin, X, "b t -> b t", {"causal": "t"}, "of rank 3"),
        (jnp.sin, X, SAME + ", b", {"causal": "t"}, "describes 2 arrays for result"),
    ],
)
def test_refusals(fn, x, pattern, options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.check_flow(fn, x, pattern, **options)
