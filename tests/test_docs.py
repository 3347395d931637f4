"""The manual and the docstrings are true: their examples run, and their links and names exist."""

import ast
import doctest
import importlib.util
import inspect
import re
import runpy
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from jreshape import coreml, linen, nnx, onnx
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "jreshape").rglob("*.py"))
PUBLIC_MODULES = {
    "jrs": jrs,
    "jrs.plan": jrs.plan,
    "nnx": nnx,
    "linen": linen,
    "onnx": onnx,
    "coreml": coreml,
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def runnable(text):
    """PyTorch is no dependency, so without it the blocks that mention it are left out."""
    if importlib.util.find_spec("torch"):
        return text
    return re.sub(
        r"^```\w+\n.*?^```", lambda x: x[0] * ("torch" not in x[0]), text, flags=re.M | re.S
    )


def for_pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def public_objects():
    """Each public function and class, and each method and property that jreshape gives a class."""
    for prefix, public in PUBLIC_MODULES.items():
        for name in public.__all__:
            if callable(member := getattr(public, name)):
                yield f"{prefix}.{name}", member
            for base in getattr(member, "__mro__", ())[::-1]:
                for attribute, value in vars(base).items():
                    # Linen gives each module a `parent`.
                    is_public = attribute == "__call__" or not re.match("_|parent$", attribute)
                    is_ours = base.__module__.startswith("jreshape")
                    if is_ours and is_public and hasattr(type(value), "__get__"):
                        yield f"{prefix}.{name}.{attribute}", getattr(member, attribute)


PUBLIC = dict(public_objects())


def run_examples(texts, names):
    """Run each text, by name, in a namespace of its own, and return the number of examples."""
    runner, output = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for name, text in texts.items():
            test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
            runner.run(test, out=output.append)
    assert not runner.failures, "".join(output)
    return runner.tries


@for_pages_with("pycon")
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.sub("^```.*", "", runnable(page.read_text("utf-8")), flags=re.MULTILINE)
    assert run_examples({page.name: text}, {}) > 0


@for_pages_with("python")
def test_scripts_print_what_their_page_shows(page, tmp_path):
    """A `python` block is a file, named in its first line, which a `console` block runs."""
    sessions = blocks(page, "console")
    for script in blocks(page, "python"):
        name = re.match(r"# (\w+\.py)\n", script)
        assert name and name[1] in "".join(sessions), f"nothing runs this:\n{script}"
        (tmp_path / name[1]).write_text(script, "utf-8")
    for session in sessions:
        command, _, expected = session.partition("\n")
        assert command.startswith("$ python ")
        done = subprocess.run(
            [sys.executable, *shlex.split(command)[2:]],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert doctest.OutputChecker().check_output(expected, done.stdout, doctest.ELLIPSIS), (
            done.stdout
        )


def test_every_example_in_a_docstring_runs():
    # doctest's own finder skips an object whose `__module__` names its public module.
    holders = ast.Module | ast.ClassDef | ast.FunctionDef
    docstrings = {
        f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}": ast.get_docstring(node) or ""
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, holders)
    }
    prompts = sum(len(re.findall(r"^ *>>> ", p.read_text("utf-8"), re.M)) for p in SOURCES)
    names = {"jrs": jrs, "jax": jax, "jnp": jnp, "np": np}
    assert run_examples(docstrings, names) == prompts >= 70


def arguments(member):
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return []
    # NNX's metaclass hides the arguments of `__init__`.
    has_init = inspect.isclass(member) and inspect.isfunction(member.__init__)
    names = inspect.signature(member.__init__ if has_init else member).parameters
    inherited = ("self", "parent", "name") if member.__module__ == "jreshape.linen" else ("self",)
    return [name for name in names if name not in inherited and not name.startswith("_")]


def test_every_public_docstring_mentions_each_argument():
    missing = [
        f"{name}: {argument}"
        for name, member in PUBLIC.items()
        for argument in arguments(member)
        if not re.search(rf"`{argument}`|^ +\**{argument}:", inspect.getdoc(member) or "", re.M)
    ]
    assert missing == []
    assert [name for name, member in PUBLIC.items() if not inspect.getdoc(member)] == []


def test_whatever_takes_arguments_says_what_it_raises():
    """Every argument is checked, so each can be refused. A class may speak for its methods."""
    unchecked_records = {"jrs.PackedTree", "jrs.Bounded"}

    def says_so(name):
        own, owner = (inspect.getdoc(PUBLIC.get(n)) or "" for n in (name, name.rpartition(".")[0]))
        return "Raises:" in own or re.search("Raises:.*(when called|each method)", owner, re.S)

    silent = {name for name, member in PUBLIC.items() if arguments(member) and not says_so(name)}
    assert silent == unchecked_records


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_links_to_every_page_and_notebook():
    text = PAGES[0].read_text("utf-8")
    paths = [*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")]
    assert [p.name for p in paths if f"({p.relative_to(ROOT).as_posix()})" not in text] == []


def test_the_drawings_show_what_the_code_does():
    folder = ROOT / "docs/pictures"
    drawn = runpy.run_path(str(folder / "draw.py"))["drawings"]()
    saved = {path.stem: path.read_text("utf-8").strip() for path in folder.glob("*.svg")}
    assert saved == drawn, "run docs/pictures/draw.py"


def test_the_overview_has_every_name_with_its_real_signature():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    shown = set(re.findall(r"`([\w.]+)[(`]", text))
    names = {
        f"{prefix}.{name}" for prefix, public in PUBLIC_MODULES.items() for name in public.__all__
    }
    assert {re.sub(r"^(nnx|linen)\.", "", name) for name in names} - shown == {"jrs.plan.Plan"}
    for name, documented in re.findall(r"`((?:jrs|onnx|coreml)\.[\w.]+)(\(.*?\))`", text):
        parameters = inspect.signature(PUBLIC[name]).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert documented == str(inspect.Signature(bare)), name
    for name, documented in re.findall(r"^\| `([A-Z]\w+)\((.*?)\)`", text, re.MULTILINE):
        real = [a for a in arguments(PUBLIC[f"nnx.{name}"]) if a != "out_sharding"]
        assert re.findall(r"(?:^|, )\**(\w+)", documented) == real, name


def test_the_site_builds_with_no_warning_and_has_every_docstring(tmp_path):
    site = tmp_path / "site"
    run_python("-m", "sphinx", "-W", "-q", "-c", "docs", ".", site, cwd=ROOT)
    reference = (site / "docs/api.html").read_text("utf-8")
    entries = set(re.findall(r'<dt [^>]*id="jreshape\.(?!_)([\w.]+)"', reference))
    wanted = {
        n.removeprefix("jrs.") for n in PUBLIC if not n.startswith(("linen", "jrs.plan.Plan"))
    }
    assert entries == wanted
    assert (site / "index.html").exists()
