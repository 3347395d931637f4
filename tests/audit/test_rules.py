"""Each rule's name and severity, on a wrong program and on its fix, and the corpus of models."""

import inspect
import linecache
import os
import re
from functools import partial

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.nn import log_softmax, softmax

import jreshape as jrs
from jreshape._audit.lints import LINTS
from jreshape._audit.rules import RULES
from tests.audit import right_models, right_programs, wrong_models
from tests.audit.stand_ins import flags, floats, integers
from tests.support import ROOT


def attend(x, mask=True):
    return softmax(jnp.where(mask, x @ x.mT, -1e9)) @ x


def fold(x, w, pattern):
    return einops.rearrange(x.reshape(-1, x.shape[2]) @ w, pattern, n=x.shape[1])


def convolve(x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME")


PADDED = jrs.plan.rearrange((2, 7, 4), "b (n w) d -> b n w d", w=3, remainder="pad")
# Each case has the finding, the wrong program, the right one, and their arguments.
CASES = {
    "column and row at a higher rank": (
        "warning outer-broadcast",
        lambda p, y: p - y,
        lambda p, y: p[..., 0] - y,
        (floats(8, 8, 1), floats(8, 8)),
    ),
    "difference that meets a matrix": (
        "warning outer-broadcast",
        lambda p, y, w: (p - y) * w,
        lambda p, y, w: p * y * w,
        (floats(8, 1), floats(8), floats(8, 8)),
    ),
    "None on one side": (
        "warning outer-broadcast",
        lambda p, y: (p[:, None] * y).mean(),
        lambda p, y: (p[:, None] * y[None, :]).mean(),
        (floats(8), floats(8)),
    ),
    "writing all pairs": (
        "warning outer-gather",
        lambda q, a: q.at[:, a].set(1),
        lambda q, a: q.at[jnp.arange(8), a].set(1),
        (floats(8, 3), integers(8)),
    ),
    "keepdims beside a product": (
        "warning missing-keepdims",
        lambda r, x: r.T @ x / r.sum(0),
        lambda r, x: r.T @ x / r.sum(0)[:, None],
        (floats(20, 8), floats(20, 8)),
    ),
    "condition on the tokens": (
        "warning axis-collision",
        lambda x, w, c, u: x @ w + c @ u,
        lambda x, w, c, u: x @ w + (c @ u)[:, None],
        (floats(8, 8, 5), floats(5, 6), floats(8, 3), floats(3, 6)),
    ),
    "features on the width": (
        "warning axis-collision",
        lambda x, k, c, u: convolve(x, k) + (c @ u)[:, None, None, :],
        lambda x, k, c, u: convolve(x, k) + (c @ u)[:, :, None, None],
        (floats(2, 3, 8, 8), floats(8, 3, 1, 1), floats(2, 7), floats(7, 8)),
    ),
    "split at equal sizes": (
        "warning axis-collision",
        lambda x, w: x + fold(x, w, "(n t) d -> t n d"),
        lambda x, w: x + fold(x, w, "(t n) d -> t n d"),
        (floats(8, 8, 5), floats(5, 5)),
    ),
    "mask on the queries, with a causal one": (
        "warning mask-axis",
        lambda x, m: attend(x, m[:, :, None] & jnp.tri(6, dtype=bool)),
        lambda x, m: attend(x, m[:, None, :] & jnp.tri(6, dtype=bool)),
        (floats(2, 6, 4), flags(2, 6)),
    ),
    "mask on the queries, under tril": (
        "warning mask-axis",
        lambda x, m: attend(x, jnp.tril(jnp.broadcast_to(m[:, :, None], (2, 6, 6)))),
        lambda x, m: attend(x, jnp.tril(jnp.broadcast_to(m[:, None, :], (2, 6, 6)))),
        (floats(2, 6, 4), flags(2, 6)),
    ),
    "names in jreshape's einsum": (
        "warning einsum-letter",
        lambda x, w: jrs.einsum(x, w, "b d, e f -> b f"),
        lambda x, w: jrs.einsum(x, w, "b d, d f -> b f"),
        (floats(2, 4), floats(4, 5)),
    ),
    "a plan's mask on the queries": (
        "warning mask-axis",
        lambda x: attend(PADDED(x), PADDED.mask),
        lambda x: attend(PADDED(x), PADDED.mask.mT),
        (floats(2, 7, 4),),
    ),
    "segments compared with themselves": (
        "warning mask-axis",
        lambda x, s: attend(x, s[:, :, None] == s[:, :, None]),
        lambda x, s: attend(x, s[:, :, None] == s[:, None, :]),
        (floats(2, 6, 4), integers(2, 6)),
    ),
    "positions cut by the batch": (
        "warning axis-collision",
        lambda x, table: attend(x + table[: len(x), None]),
        lambda x, table: attend(x + table[: x.shape[1]]),
        (floats(2, 6, 4), floats(50, 4)),
    ),
    "argmax": (
        "warning missing-axis",
        lambda z, y: (jnp.argmax(z) == y).mean(),
        lambda z, y: (jnp.argmax(z, 1) == y).mean(),
        (floats(8, 3), integers(8)),
    ),
    "mask of a softmax": (
        "warning mask-axis",
        lambda x, m: softmax(x @ x.mT, where=m[:, :, None]),
        lambda x, m: softmax(x @ x.mT, where=m[:, None, :]),
        (floats(2, 6, 4), flags(2, 6)),
    ),
    "softmax of one": (
        "warning softmax-axis",
        lambda h, w: (softmax(h @ w) * h).sum(1),
        lambda h, w: (softmax(h @ w, 1) * h).sum(1),
        (floats(2, 6, 4), floats(4, 1)),
    ),
    "softmax of the examples": (
        "warning softmax-axis",
        lambda x, w, y: jnp.take_along_axis(log_softmax(x @ w, 0), y, 1),
        lambda x, w, y: jnp.take_along_axis(log_softmax(x @ w, 1), y, 1),
        (floats(8, 5), floats(5, 3), integers(8, 1)),
    ),
    "softmax of the tokens": (
        "warning softmax-axis",
        lambda x, w: softmax(x @ w, 1),
        lambda x, w: softmax(x @ w, 2),
        (floats(2, 6, 5), floats(5, 3)),
    ),
    "split": (
        "warning split-order",
        lambda x, w: fold(x, w, "(n t) d -> t n d"),
        lambda x, w: fold(x, w, "(t n) d -> t n d"),
        (floats(6, 8, 5), floats(5, 5)),
    ),
    "merges that one index reads": (
        "warning merge-order",
        lambda a, b, i: a.ravel()[i] * b.T.ravel()[i],
        lambda a, b, i: a.T.ravel()[i] * b.T.ravel()[i],
        (floats(6, 4), floats(6, 4), integers(8)),
    ),
    "repeat": (
        "warning tile-for-repeat",
        lambda x, y: jnp.concatenate([x, -x]) * jnp.repeat(y, 2),
        lambda x, y: jnp.concatenate([x, -x]) * jnp.tile(y, 2),
        (floats(6), floats(6)),
    ),
    "flip": (
        "warning missing-axis",
        lambda x: jnp.flip(x),
        lambda x: partial(jnp.flip, axis=1)(jnp.flip(x, (0, 1))),
        (floats(3, 4),),
    ),
    "take": (
        "warning missing-axis",
        lambda x, i: jnp.take(x, i),
        lambda x, i: jnp.take(x, i * 4 + 1),
        (floats(3, 4), integers(2)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_finds_the_wrong_program_and_not_the_right_one(name):
    expected, wrong, right, arguments = CASES[name]
    (finding,) = jrs.audit(wrong, *arguments).findings
    assert f"{finding.severity} {finding.rule}" == expected
    assert finding.file == __file__
    assert finding.message.endswith(finding.fix)
    assert jrs.audit(right, *arguments).findings == []


def verdict(function, *arguments):
    return {f"{x.severity} {x.rule}" for x in jrs.audit(function, *arguments).findings}


# Each takes a function and its arrays, and returns an equivalent function with its arguments.
RESPELLINGS = {
    "as it is": lambda f, xs: (f, *xs),
    "one dict": lambda f, xs: (lambda d: f(*d["batch"]), {"batch": xs}),
    "the last nested": lambda f, xs: (lambda d, *ys: f(*ys, d["w"]), {"w": xs[-1]}, *xs[:-1]),
    "identities": lambda f, xs: (lambda *ys: f(*(jnp.copy(y * 1 + 0) for y in ys)), *xs),
    "jit": lambda f, xs: (lambda *ys: jax.jit(f)(*map(jax.jit(lambda y: y), ys)), *xs),
}


MANUAL = (ROOT / "docs/audit.md").read_text("utf-8")


def examples_of(rule):
    """The wrong program and the right one in the manual, each with its shapes."""
    section = MANUAL.split(f"### {rule}\n")[1].split("\n#")[0]
    calls = re.findall(r"^>>> check\((.*)\)$", section, re.MULTILINE)
    namespace = {"jax": jax, "jnp": jnp}
    for definition in re.findall(r"^>>> (\w+ = .*)$", section, re.MULTILINE):
        exec(definition, namespace)
    return [eval(call, namespace) for call in calls]


@pytest.mark.parametrize("spelling", RESPELLINGS)
@pytest.mark.parametrize("rule", LINTS)
def test_the_manuals_examples_however_they_are_spelled(rule, spelling):
    wrong, right = (
        verdict(*RESPELLINGS[spelling](function, [floats(*shape) for shape in shapes]))
        for function, *shapes in examples_of(rule)
    )
    assert wrong == {f"{'error' if rule == 'outer-broadcast' else 'warning'} {rule}"}
    assert right == set()


LAYERS = {
    "@": lambda x, w: x @ w,
    "einsum": lambda x, w: jnp.einsum("...i,io->...o", x, w),
    "einsum, swapped": lambda x, w: jnp.einsum("io,...i->...o", w, x),
    "scaled": lambda x, w: 1.0 * jnp.dot(x + 0, w * 2),
}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("holder", [lambda w: {"w": w}, lambda w: {"params": w}, nnx.Param])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_a_layer_however_it_is_spelled(name, holder, is_transposed):
    def found(function, *others):
        def program(x, held, *others):
            (w,) = jax.tree.leaves(held)
            return function(LAYERS[name](x, w.T if is_transposed else w), *others)

        w = floats(8, 5) if is_transposed else floats(5, 8)
        return verdict(program, floats(8, 8, 5), holder(w), *others)

    assert found(lambda y, b: y + b[:, None], floats(8)) == {"warning axis-collision"}
    assert found(lambda y, b: y + b, floats(8)) == set()
    assert found(lambda y: softmax(y, 0)) == {"warning softmax-axis"}


MASKINGS = {
    "added": lambda logits, keep, fill: logits + (1 - keep) * fill,
    "selected": lambda logits, keep, fill: jnp.where(keep > 0, logits, fill),
    "scaled ones": lambda logits, keep, fill: jnp.where(keep, logits, fill * jnp.ones_like(logits)),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("fill", [-50, -9999, -10000, -1e30])
def test_the_size_of_a_fill_changes_nothing(fill, masking):
    def program(index):
        return lambda x, m: softmax(MASKINGS[masking](x @ x.mT, m[index], fill)) @ x

    arguments = floats(2, 6, 4), floats(2, 6)
    assert verdict(program(np.s_[:, :, None]), *arguments) == {"warning mask-axis"}
    assert verdict(program(np.s_[:, None, :]), *arguments) == set()


@pytest.mark.parametrize("labels", [[0, 1, 2, 3.0], [2, 0, 3, 1.0]])
def test_the_values_of_a_closed_over_array_change_nothing(labels):
    y = jnp.array(labels)
    assert verdict(lambda p: ((p - y) ** 2).mean(), floats(4, 1)) == {"error outer-broadcast"}
    assert verdict(lambda p: p * y, floats(4, 1)) == {"warning outer-broadcast"}


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_the_number_of_copies_changes_nothing(copies):
    def program(copy):
        return lambda x, y: jnp.concatenate([x * i for i in range(copies)]) * copy(y, copies)

    assert verdict(program(jnp.repeat), floats(5), floats(5)) == {"warning tile-for-repeat"}
    assert verdict(program(jnp.tile), floats(5), floats(5)) == set()


@pytest.mark.parametrize("name", right_programs.PROGRAMS)
def test_a_right_program_that_resembles_a_bug_gets_nothing(name):
    assert verdict(*right_programs.PROGRAMS[name]) == set()


def test_a_fix_does_not_advise_the_call_that_is_there():
    def program(x, y):
        return x.ravel() * jnp.tile(y[:, None], (1, 4)).ravel()

    (finding,) = jrs.audit(program, floats(4, 6), floats(6)).findings
    assert finding.fix.startswith("Put the axis of copies before")


def test_the_manual_has_every_rule():
    assert set(re.findall(r"^### ([a-z-]+)$", MANUAL, re.MULTILINE)) == set(RULES)


def programs_in(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return [make for _, make in functions if make.__module__ == module.__name__]


@pytest.mark.parametrize("make", programs_in(wrong_models))
def test_a_bug_in_a_model_is_found_on_its_line(make):
    function, arguments = make()
    findings = jrs.audit(function, *arguments).findings
    is_found = any("# BUG" in linecache.getline(found.file, found.line) for found in findings)
    is_known_miss = make is wrong_models.per_head_temperature
    assert is_found != is_known_miss


@pytest.mark.parametrize("make", programs_in(right_models))
def test_a_right_model_gets_nothing(make):
    function, arguments = make()
    assert jrs.audit(function, *arguments).findings == []


def test_a_report_leads_with_both_lines_the_cause_and_the_fix():
    def loss(scores, labels):
        labels = jnp.tile(labels, 4)
        return scores.ravel() * labels

    report, first = jrs.audit(loss, floats(6, 4), floats(6)), loss.__code__.co_firstlineno
    here = os.path.relpath(__file__)
    assert str(report).splitlines()[:5] == [
        f"{here}:{first + 1}: warning [tile-for-repeat]: this makes an axis (4 copies, 6), "
        "which meets an axis laid out as (6, 4).",
        "    | labels = jnp.tile(labels, 4)",
        f"  {here}:{first + 2}: the copies are used here",
        "    | return scores.ravel() * labels",
        "  fix: Use jnp.repeat, which keeps the copies of an item together: a a b b.",
    ]


def test_a_comment_on_either_line_silences_a_finding():
    def on_the_first(x):
        total = x.sum(1)  # jreshape: ignore[missing-keepdims]
        return x / total

    def on_the_second(x):
        total = x.sum(1)
        return jnp.where(total > 0, x / total, 0)  # jreshape: ignore[missing-keepdims]

    for function in (on_the_first, on_the_second):
        assert jrs.audit(function, floats(3, 3)).findings == []
