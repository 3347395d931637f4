"""Every example in the manual and in the docstrings runs, and prints what it shows."""

import doctest
import importlib
import inspect
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs
from jreshape import coreml, linen, nnx, onnx
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if "```py" in page.read_text("utf-8")]


def assert_passes(tests):
    runner, output = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for test in tests:
            runner.run(test, out=output.append)
    assert runner.tries and not runner.failures, "".join(output)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    assert "```python" not in text  # only the interactive form is run
    text = re.sub("^```.*", "", text, flags=re.MULTILINE)
    assert_passes([doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)])


def test_docstrings():
    names = {"jrs": jrs, "jax": jax, "jnp": jnp, "np": np}
    modules = pkgutil.walk_packages(jrs.__path__, "jreshape.")
    assert_passes(
        test
        for module in modules
        for test in doctest.DocTestFinder().find(importlib.import_module(module.name), globs=names)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower()


def test_the_reference_has_every_name_with_its_real_signature():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in jrs.__all__ if f"`jrs.{name}" not in text] == []
    assert [name for name in nnx.__all__ + linen.__all__ if f"`{name}(" not in text] == []
    modules = {"jrs": jrs, "onnx": onnx, "coreml": coreml}
    for name, documented in re.findall(r"`((?:jrs|onnx|coreml)\.[\w.]+)(\(.*?\))`", text):
        parameters = inspect.signature(eval(name, modules)).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert documented == str(inspect.Signature(bare)), name
