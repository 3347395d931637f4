"""The site: `uv run --extra docs sphinx-build -W -c docs . build/site`.

Its source is the whole repository, so the links that work on a code host work here too. What only
a site needs, the sidebar and the reference from the docstrings, is added as the pages are read.
"""

import importlib
import inspect
import logging
import re
import shutil

from sphinx import addnodes

project = html_title = "jreshape"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks are saved with their output
default_role = "code"  # docstrings mark code with single backticks
smartquotes_action = "D"  # dashes only: the quotes of an option such as "pad" must stay straight
autodoc_typehints = "none"  # the docstrings say in words what the private aliases would not
napoleon_use_ivar = True

logging.getLogger("coremltools").setLevel(logging.ERROR)  # off macOS, importing it complains

PUBLIC_MODULES = {
    "jreshape": "Functions and classes",
    "jreshape.plan": "Functions that make plans",
    "jreshape.nnx": "Layers, for NNX and Linen alike",
    "jreshape.onnx": "ONNX",
    "jreshape.coreml": "Core ML",
}
REPORT = "jreshape._audit.reporting.report"


def sidebar(readme):
    """The pages in the order of the README's table, and then the notebooks."""
    pages = "\n".join(re.findall(r"^\| \[.*?\]\((docs/.*?)\.md\)", readme, re.MULTILINE))
    return "".join(
        f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}\n```\n"
        for caption, entries in [("Manual", pages), ("Tutorials", "notebooks/*")]
    )


def entry(name, member):
    if not inspect.isclass(member):
        return f".. autofunction:: {name}"
    # Each is named, because autodoc would list what a layer inherits from Flax as well.
    kinds = {
        attribute: "method" if callable(getattr(member, attribute)) else "property"
        for base in member.__mro__
        if base.__module__.startswith("jreshape")
        for attribute, value in vars(base).items()
        if (attribute == "__call__" or not attribute.startswith("_"))
        and hasattr(type(value), "__get__")  # and so not a field's default
    }
    attributes = [f"   .. auto{kind}:: {attribute}" for attribute, kind in kinds.items()]
    return "\n\n".join([f".. autoclass:: {name}", *attributes])


def section(title, module, members):
    entries = "\n\n".join(entry(name, member) for name, member in members.items())
    return f"\n## {title}\n\n```{{eval-rst}}\n.. currentmodule:: {module}\n\n{entries}\n```\n"


def with_reference(overview):
    """The overview, whose names become links, and then every docstring."""
    names, sections = {}, []
    for module, title in PUBLIC_MODULES.items():
        public = importlib.import_module(module)
        members = {name: getattr(public, name) for name in public.__all__}
        members = {name: member for name, member in members.items() if callable(member)}
        if module == "jreshape.plan":
            del members["Plan"]  # it is `jreshape.Plan`
        sections.append(section(f"Reference: {title}", module, members))
        written = {"jreshape": "jrs.", "jreshape.plan": "jrs.plan.", "jreshape.nnx": ""}
        prefix = written.get(module, module.removeprefix("jreshape.") + ".")
        names |= {prefix + name: f"{module}.{name}" for name in members}
    records = importlib.import_module(REPORT).RECORDS
    sections.append(section("Reference: What an audit returns", REPORT, records))

    def link(match):
        owner, _, attribute = match[1].rpartition(".")
        target = names.get(match[1]) or (owner in names and f"{names[owner]}.{attribute}")
        return f"{{py:obj}}`{match[1]} <{target}>`" if target else match[0]

    return re.sub(r"`([\w.]+)(\([^`]*\))?`", link, overview) + "".join(sections)


def add_to_page(app, name, source):
    if name == root_doc:
        source[0] += sidebar(source[0])
    elif name == "docs/api":
        source[0] = with_reference(source[0])


def class_signature(app, kind, name, member, options, signature, result):
    """NNX's metaclass hides a layer's arguments, and users never make a plan by its class."""
    if kind != "class" or not inspect.isfunction(member.__init__):
        return None
    _, *parameters = inspect.signature(member.__init__).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(shown)) if shown else "", None


def hide_private_modules(app, doctree):
    for module in list(doctree.findall(addnodes.desc_addname)):
        if "._" in module.astext():
            module.parent.remove(module)


def add_index(app, exception):
    if exception is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_to_page)
    app.connect("autodoc-process-signature", class_signature)
    app.connect("doctree-read", hide_private_modules)
    app.connect("build-finished", add_index)
