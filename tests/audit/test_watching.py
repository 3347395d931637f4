"""What a watcher sees, and what the settings, a baseline and a notebook make of it."""

import cProfile
import io
import json
import ntpath
import os
import pdb
import runpy
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from IPython.core.interactiveshell import InteractiveShell
from jax import lax
from jaxtyping import Float

import jreshape as jrs
from jreshape._audit.watching import watcher
from jreshape._audit.watching.baseline import write_baseline
from jreshape._audit.watching.settings import Settings, settings_for
from jreshape._audit.watching.tally import Tally
from tests.support import ROOT

COLUMN, VECTOR = np.ones((8, 1), "float32"), np.ones(8, "float32")
STACKED = COLUMN[None], VECTOR[None]


def watched(run, settings=None):
    tally = Tally(settings or Settings())
    with watcher.watch(tally.add), watcher.watch(lambda audited: None):
        run()
    return tally


def run_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return lambda: runpy.run_path(str(path))


WAYS = {
    "jit": lambda f: jax.jit(f)(COLUMN, VECTOR),
    "pmap": lambda f: jax.pmap(f)(*STACKED),
    "nnx.jit": lambda f: nnx.jit(f)(COLUMN, VECTOR),
    "grad of jit": lambda f: jax.grad(jax.jit(f))(COLUMN, VECTOR),
    "vmap of grad of jit": lambda f: jax.vmap(jax.grad(jax.jit(f)))(*STACKED),
    "jit of grad of jit": lambda f: jax.jit(jax.grad(jax.jit(f)))(COLUMN, VECTOR),
    "jit after eval_shape": lambda f: [
        jax.eval_shape(f, COLUMN, VECTOR),
        jax.jit(f)(COLUMN, VECTOR),
    ],
    "scan": lambda f: lax.scan(lambda total, x: (total + f(*x), None), 0, STACKED),
    "map": lambda f: lax.map(lambda x: f(*x), STACKED),
    "while_loop": lambda f: lax.while_loop(
        lambda t: t < -1, lambda t: t + f(t + COLUMN, VECTOR), 0.0
    ),
    "fori_loop": lambda f: lax.fori_loop(0, 2, lambda _, t: f(t + COLUMN, VECTOR), 0.0),
    "cond": lambda f: lax.cond(True, f, lambda p, y: y.sum(), COLUMN, VECTOR),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_compiled_program_is_audited_and_counts_once(way):
    def loss(p, y):
        return ((p - y) ** 2).mean()

    tally = watched(lambda: WAYS[way](loss))
    (finding,) = tally.findings
    assert (finding.file, finding.line) == (__file__, loss.__code__.co_firstlineno + 1)
    assert str(tally).startswith("jreshape: audited 1 program:")


@pytest.mark.parametrize("way", WAYS)
def test_names_are_checked_in_each(way):
    def patterns(p, y):
        square = einops.rearrange(p * p.T, "i j -> j i")
        return einops.reduce(square, "i j -> i", "sum").sum()

    def own_patterns(p, y):
        return jrs.reduce(jrs.rearrange(p * p.T, "i j -> j i"), "i j ->", "sum")

    def annotations(p, y):
        def product(x: Float[jax.Array, "b t"], weights: Float[jax.Array, "b"]):  # noqa: F722, F821
            return x * weights

        return product(p * p.T, p[:, 0]).sum()

    for function in (patterns, own_patterns, annotations):
        findings = watched(partial(WAYS[way], function)).findings
        severity = "error" if function is own_patterns else "warning"
        assert [(x.severity, x.rule) for x in findings] == [(severity, "name-mismatch")]


def test_a_faster_form_is_read_as_the_plain_program():
    def pooled(x):
        small = jrs.reduce(x, "b (h 2) (w 2) c -> b h w c", "max")
        return jrs.rearrange(small, "b c h w -> b (h w) c")

    x = jax.ShapeDtypeStruct((8, 64, 64, 32), "float32")
    tally = watched(lambda: jax.jit(jax.grad(lambda x: pooled(x).sum())).trace(x))
    assert tally.findings == jrs.audit(pooled, x).findings
    assert str(tally) == "jreshape: audited 1 program: 1 error, 0 warnings"


def test_eager_code_and_an_explicit_audit_are_no_programs():
    def run():
        jrs.rearrange(jnp.subtract(COLUMN[:7], VECTOR[:7]), "a b -> (b a)")
        assert jrs.audit(jax.jit(lambda p, y: p - y), COLUMN, VECTOR).findings

    tally = watched(run, Settings(strict=True))
    assert (tally.findings, tally.lacks_programs) == ([], True)


def test_a_program_without_an_array_argument_does_not_satisfy_strict():
    def construct():
        nnx.eval_shape(lambda: nnx.Linear(3, 1, rngs=nnx.Rngs(0)))

    def step(x):
        return -x

    tally = watched(construct, Settings(strict=True))
    assert tally.lacks_programs and "no program had an array argument" in tally.summary()
    tally = watched(lambda: (construct(), jax.jit(step).trace(VECTOR)), Settings(strict=True))
    assert not tally.lacks_programs
    assert f"step (test_watching.py:{step.__code__.co_firstlineno + 5})" in tally.summary(
        Path(__file__).parent
    )


def checking_leaks(run):
    with jax.checking_leaks():
        run()


def at_a_pdb_prompt(run):
    commands = io.StringIO("!run()\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.runcall(lambda run: None, run)


@pytest.mark.parametrize(
    ("under", "obstacle"),
    [
        (checking_leaks, "leaked tracers"),
        (at_a_pdb_prompt, "a debugger"),
        (lambda run: cProfile.Profile().runcall(run), sys.version_info < (3, 12) and "a profiler"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_names_are_checked_or_else_that_is_said_once_and_fails_strict(under, obstacle, strict):
    def function(x: Float[jax.Array, "b t"], weights: Float[jax.Array, "b"]):  # noqa: F722, F821
        return x * weights

    def run():
        for size in (3, 4):
            jax.jit(function).trace(np.ones((size, size)), np.ones(size))

    tally = watched(lambda: under(run), Settings(strict=strict))
    (text,) = tally.texts(Path.cwd())
    if obstacle:
        assert obstacle in text and "axis names not checked" in str(tally)
        assert (tally.has_failures, tally.is_complete) == (strict, False)
    else:
        assert "[name-mismatch]" in text


def test_an_audit_warns_where_it_cannot_check_names():
    with pytest.warns(RuntimeWarning, match="not checked while a profiler or a debugger") as caught:
        at_a_pdb_prompt(lambda: jrs.audit(jnp.negative, VECTOR))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_fault_of_the_audit_is_told_and_fails_only_a_strict_run(monkeypatch):
    monkeypatch.setattr(watcher, "findings_in", lambda *_: 1 / 0)
    for strict in (False, True):
        tally = watched(lambda: jax.jit(lambda x: -x).trace(1.0), Settings(strict=strict))
        assert "could not audit: ZeroDivisionError" in tally.texts(Path.cwd())[0]
        assert tally.has_failures == strict


def test_a_finding_in_an_installed_package_is_at_the_users_line(tmp_path, monkeypatch):
    library = (
        "import jax\ndef sub(a, b):\n    return a - b\ndef fit(*x):\n    jax.jit(sub).trace(*x)"
    )
    run_file(tmp_path / "site-packages/some_library.py", library)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    text = """\
import numpy as np, some_library
def train(n):
    some_library.fit(np.ones((n, 1)), np.ones(n))
train(8), train(9)
"""
    (shown,) = watched(run_file(tmp_path / "train.py", text)).texts(tmp_path)
    assert shown.startswith("train.py:3: error [outer-broadcast]")
    assert (
        "train.py:4 in <module>\n    train.py:3 in train\n    some_library.py:3 in sub\n" in shown
    )


def test_a_users_module_may_have_the_name_of_one_of_pythons(tmp_path):
    text = """\
import jax, numpy as np
def scale(x: "Float[Array, 'b t']", weights: "Float[Array, 'b']"):
    return x * weights
jax.jit(scale).trace(np.ones((8, 8)), np.ones(8))
"""
    (path := tmp_path / "wave.py").write_text(text)
    (finding,) = watched(partial(runpy.run_path, str(path), run_name="wave")).findings
    assert (finding.file, finding.rule) == (str(path), "name-mismatch")


def test_a_comment_covers_its_statement_and_a_misspelt_one_is_reported(tmp_path):
    text = """\
def function(p, y):
    both = (  # jreshape: ignore[outer-broadcast]
        "# jreshape: ignore[in a string]",
        p - y,
    )
    if both:  # jreshape: ignore[outer-broadcast]
        return both[1], p * y  # jreshape: ignore[guessed-batch, outer-brodcast]
unrelated = 0  # jreshape: ignore[mask]
"""
    function = run_file(tmp_path / "model.py", text)()["function"]
    error, misspelt = jrs.audit(function, COLUMN, VECTOR).findings
    assert error.line == misspelt.line == 7
    assert "'outer-brodcast'. Did you mean 'outer-broadcast'?" in misspelt.message
    *found, other = watched(lambda: jax.jit(function).trace(COLUMN, VECTOR)).findings
    assert (found, other.line) == ([error, misspelt], 8)


def with_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(partial(jax.jvp, function))
    return custom


CALLS = {
    "jit": lambda f: jax.jit(f),
    "inlined jit": lambda f: jax.jit(f, inline=True),
    "jit in a jit": lambda f: jax.jit(partial(jax.jit(f))),
    "vjp of jit": lambda f: partial(lambda g, *x: jax.vjp(g, *x)[0], jax.jit(f)),
    "checkpoint": lambda f: jax.checkpoint(f),
    "custom_jvp": lambda f: with_jvp(f),
    "cond": lambda f: partial(lax.cond, True, f, f),
    "scan": lambda f: partial(
        lambda body, *x: lax.scan(body, x, length=1)[0][0], lambda x, _: ((f(*x), x[1]), None)
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_whole_slice_belongs_to_each_program_that_calls_it_and_to_no_other(call):
    sliced = CALLS[call](lambda x, table: x + table[: len(x)])

    def right(x: Float[jax.Array, "t d"], table: Float[jax.Array, "longest d"]):  # noqa: F722
        return sliced(x, table)

    def wrong(x: Float[jax.Array, "t d"], table: Float[jax.Array, "longest d"]):  # noqa: F722
        return x + table

    x = np.ones((7, 3), "float32")
    for function in (wrong, right, right, wrong):  # The second `right` reuses the callee's trace.
        findings = watched(partial(jax.jit(partial(function)).trace, x, x)).findings
        assert len(findings) == len(jrs.audit(function, x, x).findings) == (function is wrong)


def test_a_callers_whole_slice_does_not_hide_a_finding_in_a_cached_callee():
    @jax.jit
    def scale(x: Float[jax.Array, "b t"], weights: Float[jax.Array, "b"]):  # noqa: F722, F821
        return x * weights

    first = jax.jit(lambda x, weights: scale(x, weights[:8]))
    assert len(watched(partial(first.trace, COLUMN * VECTOR, VECTOR)).findings) == 1


def test_another_threads_writes_to_a_closure_are_kept():
    count, writes, is_done = 0, [], threading.Event()

    def write():
        nonlocal count
        while not is_done.is_set():
            count += 1
            writes.append(None)
            time.sleep(0)

    def function(x: Float[jax.Array, "b"]):  # noqa: F821
        return x, count

    def trace(x):
        for _ in range(2000):
            function(x)

    (thread := threading.Thread(target=write)).start()
    try:
        watched(lambda: jax.jit(trace).trace(VECTOR))
    finally:
        is_done.set()
        thread.join()
    assert count == len(writes)


def finding_in(path, line=1, rule="outer-broadcast"):
    return jrs.Finding("error", rule, str(path), line, "", (), "")


def configured(folder, text):
    (folder / "pyproject.toml").write_text(f"[tool.jreshape]\n{text}")
    return settings_for(folder)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a.py", "a.py src/a.py"),
        ("src/*", "src/a.py src/old/b.py"),
        ("src/**/*.py", "src/a.py src/old/b.py"),
        ("**/old/**", "src/old/b.py"),
        ("./{tests,src/old}/*.py", "src/old/b.py tests/c.py"),
        ("./a.py", "a.py"),
        ("[^a].py", "src/old/b.py tests/c.py"),
        ("[!ab].py", "tests/c.py"),
        ("!src/**", "a.py tests/c.py"),
    ],
)
def test_patterns_of_paths(tmp_path, pattern, expected):
    settings = configured(tmp_path, f'per-file-ignores = {{"{pattern}" = ["outer-broadcast"]}}')
    paths = ["a.py", "src/a.py", "src/old/b.py", "tests/c.py"]
    assert [x for x in paths if settings.ignores(finding_in(tmp_path / x))] == expected.split()
    assert not any(settings.ignores(finding_in(tmp_path / x, rule="mask-axis")) for x in paths)


def test_patterns_hold_through_links_and_in_a_folder_with_an_odd_name(tmp_path):
    project, link, shared = tmp_path / "real [1] {a,b}", tmp_path / "link", tmp_path / "shared"
    project.mkdir(), shared.mkdir()
    link.symlink_to(project), (project / "vendor").symlink_to(shared)
    settings = configured(link, 'per-file-ignores = {"{src,vendor}/*.py" = ["ALL"]}')
    for folder in (project, link):
        files = (folder / name for name in ("src/a.py", "vendor/a.py", "a.py"))
        assert [settings.ignores(finding_in(file)) for file in files] == [True, True, False]


def test_a_file_on_another_drive(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("D:/a.py", "C:/project"))
    finding, known = finding_in(tmp_path / "a.py"), tmp_path / "known.json"
    write_baseline(known, [finding])
    text = 'baseline = "known.json"\nper-file-ignores = {"b.py" = ["ALL"]}'
    tally = Tally(configured(tmp_path, text))
    tally.add(watcher.Audited(1, [finding]))
    assert "(1 in the baseline)" in str(tally)


def test_the_nearest_table_holds(tmp_path):
    configured(tmp_path, 'strict = true\nbaseline = "known.json"\nignore = ["outer-broadcast"]')
    run_file(tmp_path / "part/pyproject.toml", "[tool.other]")
    settings = settings_for(tmp_path / "part")
    assert (settings.strict, settings.baseline) == (True, tmp_path / "known.json")
    assert settings.ignores(finding_in("/elsewhere/a.py"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('ignore = ["missing-keepdim"]', "Did you mean 'missing-keepdims'"),
        ('per-file-ignores = {"a.py" = ["mask_axis"]}', "Did you mean 'mask-axis'"),
        ("per_file_ignores = {}", "Did you mean 'per-file-ignores'"),
        ('per-file-ignores = {"a.py" = "mask-axis"}', "needs a list of rules"),
        ('ignore = "mask-axis"', "must be a list of rules"),
        ('strict = "yes"', "true or false"),
        ("strict =\n", "line 2"),
    ],
)
def test_bad_settings(tmp_path, text, message):
    with pytest.raises(jrs.ShapeError, match=f"pyproject.toml: .*{message}"):
        configured(tmp_path, text)


def test_a_baseline_and_settings_of_an_earlier_release_may_name_a_retired_rule(tmp_path):
    shutil.copy(ROOT / "tests/stored/baseline_1.json", tmp_path)
    run_file(tmp_path / "train.py", "def step(p, y):\n    loss = ((p - y) ** 2).mean()\n")
    text = 'baseline = "baseline_1.json"\nignore = ["flat-index", "reshape-across-examples"]'
    tally = Tally(configured(tmp_path, text))
    tally.add(watcher.Audited(1, [finding_in(tmp_path / "train.py", 2)]))
    assert tally.findings == [] and "(1 in the baseline)" in str(tally)


def test_a_baseline_survives_moving_and_formatting_and_hides_no_copy(tmp_path):
    source, known = tmp_path / "model.py", tmp_path / "known.json"
    source.write_text("class A:\n    def f(p, y):\n        d = g(p-y, 'a')\n")
    write_baseline(known, [finding_in(source, 3)])
    entry = {"file": "model.py", "function": "A.f", "rule": "outer-broadcast"}
    assert json.loads(known.read_text()) == {
        "version": 1,
        "findings": [entry | {"code": "d = g(p-y, 'a')"}],
    }
    moved = tmp_path / "checkout"
    text = """\
def f(p, y):
    d = g(p-y, 'a')
class A:
    def f(p, y):
        d = g(  # the same
            p - y, "a",
        )
        d = g(p-y, 'a')
"""
    run_file(moved / "model.py", text)
    tally = Tally(Settings(baseline=known.rename(moved / "known.json")))
    tally.add(watcher.Audited(1, [finding_in(moved / "model.py", line) for line in (2, 6, 8, 6)]))
    assert [finding.line for finding in tally.findings] == [2, 8]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1, "findings": [{}]}', '{"version": 2, "findings": []}']
)
def test_a_bad_baseline(tmp_path, text):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(jrs.ShapeError, match=r"cannot read the baseline .*known\.json"):
        Tally(Settings(baseline=tmp_path / "known.json"))


def test_a_notebook_shows_findings_under_each_cell(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(InteractiveShell, "init_sys_modules", lambda self: None)
    shell = InteractiveShell.instance(user_ns={"jax": jax, "x": (COLUMN, VECTOR)})
    cell = "jax.jit(lambda p, y: p - y).trace(*x);"
    try:
        shell.run_cell("%load_ext jreshape\ndef f(p, y):\n    return p - y").raise_error()
        assert capsys.readouterr().out.count("Eager code is not audited") == 1
        for _ in range(2):
            shell.run_cell("jax.jit(lambda *x: f(*x)).trace(*x);", store_history=True)
            assert capsys.readouterr().err.count(":3: error [outer-broadcast]") == 1
    finally:
        shell.run_cell(f"%unload_ext jreshape\n{cell}")
        InteractiveShell.clear_instance()
    assert capsys.readouterr().err == ""
