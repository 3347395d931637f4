"""`find_pattern` against NumPy's own reshapes and transposes."""

import re
from itertools import permutations
from math import prod

import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from jreshape._checks.same import patterns


def random_case(rng, values):
    """An array, a rearrangement of it, and the number of factors that made it."""
    factors = rng.choice([2, 2, 3, 4, 5, 6], rng.integers(1, 7)).tolist()

    def grouped(sizes):
        cuts = np.flatnonzero(rng.random(len(sizes) - 1) < 0.5) + 1
        return [prod(group.tolist()) for group in np.split(np.array(sizes), cuts)]

    a = values(rng, prod(factors)).reshape(grouped(factors))
    moved = a.reshape(factors).transpose(rng.permutation(len(factors)))
    return a, moved.reshape(grouped(moved.shape)), len(factors)


def names_in(pattern):
    return set(re.findall(r"[a-z]\w*", pattern))


VALUES = {
    "distinct": lambda rng, n: rng.normal(size=n).astype(np.float32),
    "counting": lambda rng, n: np.arange(n),
    "three values": lambda rng, n: rng.integers(3, size=n),
    "booleans": lambda rng, n: rng.random(n) < 0.5,
    "mostly zeros": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.03),
    "one-hot": lambda rng, n: np.arange(n) == rng.integers(n),
    "repeated": lambda rng, n: np.resize(rng.normal(size=6), n),
    "padded": lambda rng, n: rng.normal(size=n) * (np.abs(np.linspace(-1, 1, n)) < 0.3),
    "not finite": lambda rng, n: rng.choice([np.nan, np.inf, -np.inf, 1.0], n),
    "complex": lambda rng, n: rng.normal(size=n) * 1j,
}


@pytest.mark.parametrize("kind", VALUES)
def test_random_rearrangements_are_found(kind):
    rng = np.random.default_rng(0)
    for _ in range(25):
        a, b, factors = random_case(rng, VALUES[kind])
        pattern, sizes = jrs.find_pattern(a, b)
        np.testing.assert_array_equal(jrs.rearrange(a, pattern, **sizes), b, strict=True)
        assert len(names_in(pattern)) <= factors


@pytest.mark.parametrize("kind", ["distinct", "three values", "mostly zeros"])
def test_one_wrong_element_gives_none(kind):
    rng = np.random.default_rng(1)
    for _ in range(15):
        a, b, _ = random_case(rng, VALUES[kind])
        b = b.copy()
        b.flat[rng.integers(b.size)] += 7
        assert jrs.find_pattern(a, b) is None


def test_every_tile_of_a_large_array_is_checked():
    a = np.random.default_rng(0).normal(size=(600, 500)).astype(np.float32)
    assert jrs.find_pattern(a, a.T) == ("a b -> b a", {})
    for row, column in [(3, 4), (499, 300), (250, 598)]:
        b = a.T.copy()
        b[row, column] += 0.01
        assert jrs.find_pattern(a, b) is None


def test_with_ties_it_agrees_with_trying_every_transpose():
    rng = np.random.default_rng(2)
    for _ in range(60):
        a = rng.permutation(np.arange(16) < 3).reshape(2, 2, 2, 2)
        b = rng.permutation(a.ravel()).reshape(a.shape)
        exists = any((a.transpose(order) == b).all() for order in permutations(range(4)))
        assert (jrs.find_pattern(a, b) is not None) == exists


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_rounding_is_no_difference(dtype):
    rng = np.random.default_rng(3)
    for _ in range(10):
        a, b, _ = random_case(rng, VALUES["distinct"])
        rounded = (b + rng.normal(size=b.shape) * 1e-7).astype(dtype)
        pattern, sizes = jrs.find_pattern(a, rounded)
        assert (jrs.rearrange(a, pattern, **sizes) == b).all()


def test_close_values_are_told_apart():
    a = 1000 + np.arange(12, dtype=np.float32).reshape(3, 4) / 2048
    assert jrs.find_pattern(a, a.T.reshape(12)) == ("a b -> (b a)", {})


def test_what_no_rearrangement_does_gives_none():
    a = np.arange(24.0).reshape(4, 6)
    for b in (a[::-1], np.roll(a, 1, 1), a * 1.001, a[:2], a.reshape(6, 4)[:, [0, 2, 1, 3]] + 1):
        assert jrs.find_pattern(a, b) is None
    assert jrs.find_pattern(a[:2, :3], a[:2, :3].reshape(3, 2)) is None  # That takes two patterns.


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.zeros((4, 6)), np.zeros((6, 4)), "a b -> b a"),
        (np.eye(8), np.eye(8), "a b -> a b"),
        (np.tri(64), np.tri(64).T, "a b -> b a"),
        (np.arange(6).reshape(1, 6), np.arange(6).reshape(6, 1, 1), "1 a -> a 1 1"),
        (np.ones(()), np.ones((1, 1)), "-> 1 1"),
        ([[1, 2], [3, 4]], jnp.array([1, 3, 2, 4]), "a b -> (b a)"),
    ],
)
def test_the_pattern_has_the_fewest_names(a, b, expected):
    assert jrs.find_pattern(a, b) == (expected, {})
    assert jrs.rearrange(a, expected).shape == b.shape


def test_the_names_are_those_of_a_named_array():
    a = np.arange(48).reshape(1, 4, 12)
    heads = a.reshape(1, 4, 3, 4).transpose(0, 2, 1, 3)
    found = jrs.find_pattern(jrs.named(a, "b t d"), heads)
    assert found == ("b t (d1 d2) -> b d1 t d2", {"d1": 3})
    assert jrs.find_pattern(jrs.named(a, "b _ a"), a[0].T) == ("1 c a -> a c", {})
    square = a.reshape(4, 4, 3)
    assert jrs.find_pattern(jrs.named(square, "t t d"), square.T) == ("t t1 d -> d t1 t", {})


def test_it_takes_tensors():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Linear(4, 6, dtype=torch.bfloat16).weight
    kernel = jnp.asarray(jrs.asnumpy(weight).T)
    assert jrs.find_pattern(weight, kernel) == ("a b -> b a", {})
    assert jrs.find_pattern(jrs.named(jrs.asnumpy(weight), "out in"), kernel) == (
        "out in -> in out",
        {},
    )


def test_refusals(monkeypatch):
    with pytest.raises(jrs.ShapeError, match="arrays of numbers"):
        jrs.find_pattern(np.array(["a"]), np.ones(1))
    with pytest.raises(jrs.ShapeError, match="got the str"):
        jrs.find_pattern(np.ones(1), "a")
    with pytest.raises(jrs.ShapeError, match="no elements"):
        jrs.find_pattern(np.ones((0, 2)), np.ones((2, 0)))
    monkeypatch.setattr(patterns, "_BUDGET", 1)
    a = np.arange(64).reshape(2, 2, 2, 8)
    with pytest.raises(jrs.ShapeError, match="cannot decide"):
        jrs.find_pattern(a, a.T)


def test_16_bits_excuse_only_their_own_rounding():
    a, b = (1 + 0.02 * np.random.default_rng(0).normal(size=(2, 64))).astype(np.float32)
    assert jrs.find_pattern(a, a.astype(jnp.bfloat16)) == ("a -> a", {})
    assert jrs.find_pattern(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)) is None
