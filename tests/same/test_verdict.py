"""No wrong port passes `check_same`, and no right one fails."""

import pickle
import re
import tracemalloc
from collections import UserDict, namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jreshape as jrs
from jreshape._checks.same import matching, recording
from tests.support import run_python

from . import models
from .models import X

M, W = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        jrs.check_same(*args, **options)
    return caught.value


def test_a_right_port_passes_though_it_is_fused_and_scanned():
    text = jrs.check_same(models.port(is_scanned=True), models.reference, X)
    found = re.fullmatch(
        r"The result agrees with the reference's, and so do (\d+) arrays inside\. "
        r"The largest error is (\S+), where rounding explains (\S+)\.",
        text,
    )
    assert int(found[1]) >= 20
    assert 0 < float(found[2]) < float(found[3]) < 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs"), [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16")]
)
def test_rounding_is_that_of_the_coarser_side(ours, theirs):
    def reference(x):
        return models.reference(jnp.asarray(x, theirs))

    assert "inside" in jrs.check_same(models.port(dtype=jnp.dtype(ours)), reference, X)
    failure(models.port("scale", dtype=jnp.dtype(ours)), reference, X)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.at[3, 4].mul(1.0002),
        lambda y: y.at[3, 4].set(jnp.nan),
        lambda y: y.at[3, 4].set(jnp.inf),
        lambda y: y.T,
        lambda y: y[None],
        lambda y: y * (1 + 4e-6),
    ],
)
def test_any_wrong_result_fails(spoil):
    assert "agrees" in jrs.check_same(lambda x: x @ W, lambda x: x @ W, M)
    failure(lambda x: spoil(x @ W), lambda x: x @ W, M)


def test_a_large_channel_hides_nothing():
    scaled = (W * np.where(np.arange(8) < 2, 1e7, 1)).astype(np.float32)
    jrs.check_same(lambda x: x @ scaled, lambda x: (scaled.T @ x.T).T, M)
    error = failure(lambda x: (x @ scaled).at[3, 4].add(1e-3), lambda x: x @ scaled, M)
    assert "at (3, 4)" in str(error)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_fill_hides_nothing(fill):
    bias = np.where(np.tri(8, k=-3), 0, fill).astype(np.float32)
    jrs.check_same(lambda x: x @ W + bias, lambda x: x @ W + bias, M)
    failure(lambda x: (x @ W).at[3, 0].add(1e-3) + bias, lambda x: x @ W + bias, M)


def test_a_row_that_is_all_masked_hides_nothing():
    bias = np.where(np.tri(8, k=-2), 0, -1e9).astype(np.float32)

    def attend(x, scale=1.0):
        return jax.nn.softmax(x @ W * scale + bias)

    saved = {"result": np.asarray(attend(M))}
    jrs.check_same(attend, saved, M)
    failure(partial(attend, scale=1.001), saved, M)


def test_a_slight_difference_counts_though_a_residual_sum_drowns_it():
    def model(x, epsilon=1e-5):
        return 1e3 * x + jax.nn.standardize(x, epsilon=epsilon) @ W

    wrong = partial(model, epsilon=1e-6)
    np.testing.assert_allclose(wrong(M), model(M), rtol=1e-5)
    assert "array there" in str(failure(wrong, model, M))
    assert "tolerance allows" in jrs.check_same(wrong, model, M, tolerance=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        # The softmax cancels a tiny bias.
        (lambda x: jax.nn.softmax(x @ W, 0), lambda x: jax.nn.softmax(x @ W + 1e-4 * W[0], 0)),
        # On small inputs, the steps of two formulas are close without being the same.
        (
            lambda x: jnp.tanh(0.8 * x * (1 + 1e-4 * x * x) + W) @ W,
            lambda x: jnp.tanh(0.8 * (x + 1e-4 * x**3) + W) @ W,
        ),
        # The reference's formula loses its digits where the result is small.
        (
            lambda x: jax.nn.gelu(x - 2, approximate=False),
            lambda x: (x - 2) * (1 + jax.lax.erf((x - 2) / 2**0.5)) / 2,
        ),
        (lambda x: x / 3, lambda x: x.astype(float) / 3),
        (lambda x: jnp.fft.fft(x @ W), lambda x: np.fft.fft(x @ W)),
    ],
)
def test_another_formula_for_the_same_passes(ours, theirs):
    assert "agrees" in jrs.check_same(ours, theirs, M)


def test_one_number_is_not_judged_by_one_draw_of_its_rounding():
    for seed in range(30):
        x = np.random.default_rng(seed).normal(size=64).astype(np.float32)
        jrs.check_same(jnp.sum, lambda x: np.cumsum(x[::-1])[-1], x - x.mean())
    failure(lambda x: x.sum() + 1e-3, np.sum, x - x.mean())


def test_the_compiled_function_is_judged_too(monkeypatch):
    from jreshape._checks.same import check

    monkeypatch.setattr(check, "compiled", lambda program: lambda consts, x: [x @ W + 1])
    failure(lambda x: x @ W, lambda x: x @ W, M)


def test_integers():
    jrs.check_same(lambda x: x.argmax(1), lambda x: x.argmax(1), M)
    failure(lambda x: x.argmax(0), lambda x: x.argmax(1), M)
    failure(lambda x: x + 1, lambda x: x, np.array([2**30]))
    tied = np.array([[1, 0, np.nextafter(np.float32(1), 2)], [0, 3, 1]], np.float32)
    with pytest.raises(jrs.ShapeError, match=r"cannot decide.*near tie.*Compare the logits"):
        jrs.check_same(lambda x: (x + 1).argmax(1), lambda x: x.argmax(1), tied)
    failure(lambda x: (x + 1).argmax(1), lambda x: x.argmax(1) * [1, 0], tied)


def test_what_cannot_be_judged_is_refused():
    def chaotic(x):
        return jnp.sin(1e9 * jnp.sin(x))

    with pytest.raises(jrs.ShapeError, match=r"cannot decide.*NaN"):
        jrs.check_same(jnp.log, jnp.log, M)
    with pytest.raises(jrs.ShapeError, match="rounding alone"):
        jrs.check_same(chaotic, {"result": M / 2}, M)


def test_results_pair_by_key_or_in_order():
    def port(x):
        return {"b": x @ W, "a": -x}

    Output = namedtuple("Output", "first cache second more")
    assert "All 2 results" in jrs.check_same(port, lambda x: {"a": -x, "c": x, "b": x @ W}, M)
    text = jrs.check_same(port, lambda x: Output(x @ W, object(), -x, [x, None]), M)
    assert "1 more result, not compared" in text
    jrs.check_same(lambda x: x @ W, lambda x: {"logits": x @ W, "hidden": x}, M)
    assert "result['b']" in str(failure(port, lambda x: (-x, x @ W), M))
    assert "result['a']" in str(failure(port, lambda x: {"b": x @ W, "a": x}, M))
    with pytest.raises(jrs.ShapeError, match="has the key 'a'"):
        jrs.check_same(port, lambda x: {"b": x @ W}, M)
    with pytest.raises(jrs.ShapeError, match="has 2 arrays, and the reference's has 1"):
        jrs.check_same(port, lambda x: x @ W, M)


def test_saved_arrays(tmp_path):
    def port(x, w=W):
        return jnp.tanh(jnp.tanh(x @ W) @ w)

    np.savez(tmp_path / "dump.npz", first=np.tanh(M @ W).T, result=port(M))
    with np.load(tmp_path / "dump.npz") as saved:
        assert "1 array inside" in jrs.check_same(port, saved, M)
        error = failure(partial(port, w=W.T), saved, M)
    assert "the saved array 'result'" in str(error)
    assert error.repair.pattern == "a b -> b a"
    jrs.check_same(lambda x: {"y": port(x)}, {"y": port(M), "input": M}, M)
    assert "nothing inside matches" in jrs.check_same(port, {"result": port(M)}, M)
    assert "Nothing inside matches" in str(failure(port, {"result": M + 1}, M))


def test_the_port_gets_jax_arrays_and_the_reference_gets_the_arguments_as_they_are():
    seen = []

    def model(x, options):
        seen.append((x, options["scale"]))
        return x * options["scale"] @ options["w"]

    jrs.check_same(model, model, M, {"scale": 2, "w": W})
    assert isinstance(seen[0][0], jax.Array)
    assert type(seen[1][0]) is np.ndarray
    assert [scale for _, scale in seen[:2]] == [2, 2]


def test_no_model_and_no_argument_is_changed():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))

    def overwriting(x):
        x *= 2
        return x

    ours, theirs, x = make(), make(), M.copy()
    jrs.check_same(ours, theirs, x)
    jrs.check_same(lambda x: 2 * x, overwriting, x)
    assert (x == M).all()
    for model in (ours, theirs):
        jax.tree.map(np.testing.assert_array_equal, nnx.state(model), nnx.state(make()))


def test_a_reference_that_differs_from_call_to_call_is_refused():
    random, dropout = np.random.default_rng(0), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    for reference in (lambda x: x + random.random(), dropout):
        with pytest.raises(jrs.ShapeError, match=r"differs from call to call.*model\.eval\(\)"):
            jrs.check_same(lambda x: x, reference, jnp.asarray(M))
    assert dropout.rngs.count[...] == 0


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((lambda x: None, abs), {}, "function returns no values"),
        ((lambda x: x[:0], lambda x: x[:0]), {}, "function returns no values"),
        ((abs, lambda x: "text"), {}, "reference returns no array"),
        ((abs, {}), {}, "reference's has 0"),
        ((lambda x: jax.new_ref(x)[...], abs), {}, "cannot follow a jax.Ref"),
        ((M, abs), {}, "needs a function or a model"),
        ((abs, M), {}, "mapping of saved arrays"),
        ((abs, abs), {"tolerance": -1}, "tolerance must be"),
    ],
)
def test_bad_input_is_refused(args, options, message):
    with pytest.raises(jrs.ShapeError, match=message):
        jrs.check_same(*args, M, **options)


def test_it_is_refused_under_jit():
    with pytest.raises(jrs.ShapeError, match="outside jit"):
        jax.jit(lambda x: jrs.check_same(abs, abs, x))(M)


def test_a_tolerance_is_a_share_of_the_size():
    jrs.check_same(lambda x: x * 1.001, lambda x: x, M * 1e6, tolerance=2e-3)
    assert "tolerance" in str(failure(lambda x: x * 1.001, lambda x: x, M * 1e-6, tolerance=5e-4))


def looped(x, w):
    def step(h, _):
        return jax.lax.cond(h[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: -h), h

    _, x = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ W / 3), (0, x))
    return jax.lax.scan(step, x, length=3, reverse=True)


def recurrent(x, w):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w / 9 + x), h[0]), x, length=300)


def with_noise_and_a_callback(x, w):
    y = x @ w + jax.random.normal(jax.random.key(0), x.shape)
    return jax.pure_callback(np.sin, y, y)


def with_a_gradient(x, w):
    return jax.grad(lambda x: jax.nn.relu(x @ w).var())(x)


@pytest.mark.parametrize("model", [looped, recurrent, with_noise_and_a_callback, with_a_gradient])
def test_whatever_jax_can_trace_is_judged(model):
    jrs.check_same(partial(model, w=W), partial(model, w=W), M)
    error = failure(partial(model, w=W * 1.01), partial(model, w=W), M)
    assert error.places[0].file == __file__


def test_a_port_on_a_mesh():
    def model(x, w=W):
        return jnp.tanh(jax.reshard(x, jax.P("b")) @ w).T.reshape(2, 4, 8).sum(0)

    with jax.set_mesh(jax.make_mesh((2,), ("b",))):
        jrs.check_same(model, model, M)
        assert failure(partial(model, w=W.T), model, M).repair.pattern == "a b -> b a"


def test_memory_does_not_grow_with_the_layers(monkeypatch):
    monkeypatch.setattr(recording, "_HELD_BYTES", 0)
    monkeypatch.setattr(recording, "_HELD_ARRAYS", 8)
    x = np.random.default_rng(0).normal(size=(8000, 8)).astype(np.float32)

    def peak(layers):
        def model(x):
            for _ in range(layers):
                x = jnp.sin(x @ W)
            return x

        tracemalloc.start()
        text = jrs.check_same(model, model, x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert f"{2 * layers - 1} arrays inside" in text
        return peak

    assert peak(12) - peak(4) < 4 * x.nbytes


def test_only_a_long_run_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(matching, "_QUIET_SECONDS", 1000)
    jrs.check_same(abs, abs, M)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(matching, "_QUIET_SECONDS", 0)
    jrs.check_same(abs, abs, M)
    assert "check_same: matching arrays" in capsys.readouterr().err


def test_the_error_can_be_pickled():
    error = failure(lambda x: x @ W.T, lambda x: x @ W, M)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.places, copy.repair) == (str(error), error.places, error.repair)


def test_pytorch_is_not_imported():
    code = (
        "import sys, numpy as np, jreshape as jrs; x = np.arange(4.0); jrs.find_pattern(x, x);"
        "print('jreshape._internals.flax_models' in sys.modules);"
        "jrs.check_same(abs, abs, jrs.asnumpy(x)); print('torch' in sys.modules)"
    )
    assert run_python("-c", code).split() == ["False", "False"]


@pytest.mark.parametrize("offset", [1, 30])
def test_the_reference_may_round_more_than_the_port(offset):
    def norm(algorithm, epsilon=1e-5):
        return partial(jax.nn.standardize, algorithm=algorithm, epsilon=epsilon)

    x = (offset + np.random.default_rng(0).uniform(size=(8, 64))).astype(np.float32)
    assert jrs.check_same(norm("stable"), norm("fast"), x)
    assert failure(norm("stable", 1e-5 * 2 * offset**2), norm("fast"), x)


def test_a_none_keeps_the_later_results_in_their_positions():
    text = jrs.check_same(lambda x: (x, None, x + 1), lambda x: (x, x * 5, x + 1), M)
    assert text.endswith("not compared: result[1].")


def test_input_as_people_save_and_pass_it(tmp_path):
    assert jrs.check_same(jnp.tanh, lambda x: np.tanh(x).tolist(), M.tolist())
    assert jrs.check_same(lambda batch: batch["x"] @ W, lambda batch: batch["x"] @ W, UserDict(x=M))
    x = jnp.asarray(M, "bfloat16")
    np.savez(tmp_path / "dump.npz", result=jnp.tanh(x))
    with np.load(tmp_path / "dump.npz") as saved:
        assert jrs.check_same(jnp.tanh, saved, x)


def test_a_stray_transpose_is_to_be_removed():
    assert "is not rearranged on this line" in str(failure(lambda x: (x @ W).T, lambda x: x @ W, M))


def test_float16_passes_with_no_warning_of_overflow():
    def model(x):
        return jnp.tanh(x @ W.astype(x.dtype)) @ M.astype(x.dtype)

    assert "arrays inside" in jrs.check_same(model, model, jnp.asarray(M, jnp.float16))
