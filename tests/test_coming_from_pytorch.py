"""Each row of the PyTorch table in docs/coming-from.md gives what PyTorch gives."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
import jreshape.nnx

from .support import ROOT, normal

torch = pytest.importorskip("torch")

PAGE = (ROOT / "docs" / "coming-from.md").read_text("utf-8")
TABLE = PAGE.partition("## PyTorch")[2].partition("\n## ")[0]
# The code in each row's two cells, under the first piece of code in the row.
ROWS = {
    (there := re.findall("`(.*?)`", left))[0]: (there, re.findall("`(.*?)`", right))
    for left, right in re.findall(r"^\| (`.*?) \| (.*) \|$", TABLE, re.MULTILINE)
}
IMAGES = [{"x": normal((2, 4, h, w), h)} for h, w in [(4, 6), (5, 7), (8, 3)]]
X = {"x": normal((2, 3, 4, 6))}


def pairwise(there, here):
    return list(zip(there, here, strict=True))


def all_alike(there, here):
    return [(code, here[0]) for code in there]


def then_rearranged(there, here):
    return [(there[0], f"jrs.rearrange({here[0]}, {here[1]})")]


def max_and_mean(there, here):
    return [(there[0], here[0]), (there[1], here[0].replace('"max"', here[1]))]


def with_and_without_mode(there, here):
    without = re.sub(rf"{here[2]}=.*?\), ", "", here[0])
    return [(there[0], here[0]), (f"{there[0][:-1]}, {here[1]})", without)]


def in_ceil_mode(there, here):
    return [
        (f"{theirs[:-1]}, {there[0]})", ours.replace(f"remainder={here[1]}", here[0]))
        for row in ROWS
        if "Pool" in row
        for theirs, ours in CHECKS[row][0](*ROWS[row])
    ]


# For each row: how its pieces of code pair up, and the values to try for their variables.
CHECKS = {
    "x.view(shape)": (all_alike, [X | {"shape": (4, -1, 3)}]),
    "x.flatten(1, 2)": (pairwise, [X | {"sizes": (1, 3)}]),
    "x.view(b, t, h, d).transpose(1, 2)": (
        pairwise,
        [{"x": normal((2, 5, 12)), "b": 2, "t": 5, "h": 3, "d": 4}],
    ),
    "x.expand(shape)": (pairwise, [{"x": normal((3, 1)), "shape": (2, 3, 4)}]),
    "x + bias[:, None, None]": (pairwise, [{"x": normal((3, 3, 3, 3)), "bias": normal(3)}]),
    "logp.gather(1, a[:, None]).squeeze(1)": (
        pairwise,
        [{"logp": normal((3, 3)), "a": np.array([2, 0, 0])}],
    ),
    "x.chunk(2, -1)": (pairwise, [X | {"a": normal((2, 3)), "b": normal((2, 4))}]),
    "x.unfold(dim, size, step)": (
        pairwise,
        [X | {"dim": dim, "size": 3, "step": 2} for dim in (1, 2, -1)],
    ),
    "F.unfold(x, k, stride=s)": (then_rearranged, [x | {"k": 3, "s": 2} for x in IMAGES]),
    "MaxPool2d(2)": (max_and_mean, IMAGES),
    "MaxPool2d(3, 2, padding=1)": (all_alike, IMAGES),
    "AvgPool2d(3, 2, padding=1)": (with_and_without_mode, IMAGES),
    "ceil_mode=True": (in_ceil_mode, IMAGES),
    "PixelShuffle(r)": (pairwise, [x | {"r": 2} for x in IMAGES]),
}


def evaluate(code, names):
    """The results of an expression as a tuple. A layer is called on `x`."""
    result = eval(code, names)
    result = result(names["x"]) if callable(result) else result
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("row", ROWS)
def test_row(row):
    pair_up, cases = CHECKS[row]
    for values in cases:
        tensors = {k: torch.tensor(v) for k, v in values.items() if isinstance(v, np.ndarray)}
        theirs = vars(torch.nn) | {"torch": torch, "F": torch.nn.functional} | values | tensors
        ours = vars(jreshape.nnx) | {"jrs": jrs, "jnp": jnp} | values
        for there, here in pair_up(*ROWS[row]):
            for found, expected in zip(evaluate(here, ours), evaluate(there, theirs), strict=True):
                np.testing.assert_allclose(found, expected.numpy(), atol=1e-6, strict=True)


def test_every_row_was_read():
    assert len(ROWS) == len(CHECKS) == TABLE.count("\n| ") - 1
