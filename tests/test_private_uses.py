"""What is private in JAX, Flax or CPython is used only in `jreshape/_internals`."""

import ast
import importlib.util
import re
import sys
from functools import cache

import jax
import jax.extend.core
import pytest

from .test_package import MODULES

TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in MODULES.items()}
INTERNALS = [name for name in TREES if name.startswith("jreshape._internals")]
OTHERS = [name for name in TREES if name not in INTERNALS]

DOCUMENTED = {"_asdict", "_fields", "_make", "_replace"}  # of every named tuple
CPYTHON_DETAILS = {"ctypes", "dis", "opcode", "co_code", "f_lasti"}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@cache
def our_names():
    """Every module, function, class, variable and attribute that jreshape defines."""
    names = {part for module in MODULES for part in module.split(".")}
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def is_foreign(name):
    return is_private(name) and name not in our_names() and name not in DOCUMENTED


@cache
def hidden_classes():
    """The compound names of JAX's classes that its public modules do not export."""

    def classes(module):
        return {name for name, value in vars(module).items() if isinstance(value, type)}

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src")]
    public = set().union(*map(classes, (jax, jax.core, jax.extend.core, jax.lax, jax.sharding)))
    names = set().union(*map(classes, modules)) - public - our_names()
    return {name for name in names if re.search(r"^[A-Z]\w*[A-Z][a-z]", name)}


def private_uses(tree):
    """Each line, with what it uses."""
    nodes = list(ast.walk(tree))
    # A string can name an attribute where it is an argument, a key or a side of a comparison.
    holders = (n for n in nodes if isinstance(n, ast.Call | ast.Subscript | ast.Compare | ast.Dict))
    naming = {child for holder in holders for child in ast.iter_child_nodes(holder)}
    for node in (n for n in nodes if n in naming or not isinstance(n, ast.Constant)):
        match node:
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases, level=0):
                paths = [getattr(node, "module", ""), *(alias.name for alias in aliases)]
                for part in ".".join(paths).split("."):
                    if is_foreign(part) or part in CPYTHON_DETAILS:
                        yield node.lineno, part
            case (
                ast.Attribute(attr=name)
                | ast.Constant(value=str(name))
                | ast.keyword(arg=str(name))
            ):
                is_hidden = name in hidden_classes() and isinstance(node, ast.Constant)
                if is_foreign(name) or is_hidden or name in CPYTHON_DETAILS or "._src" in name:
                    yield node.lineno, name
            case ast.ClassDef(bases=bases):
                for base in map(ast.unparse, bases):
                    if base.startswith("type("):  # a class that has no public name
                        yield node.lineno, base


@pytest.mark.parametrize(
    "code",
    [
        "import jax._src.core",
        "from jax import _src",
        "from flax.linen.module import _context",
        "jax._src.core.trace_ctx",
        "import_module('jax._src.core')",
        "state._jax_trace = None",
        "getattr(model, '_pytree__state')",
        "module.clone(_deep_clone=True)",
        "type(x).__name__ == 'BatchTracer'",
        "class Finder(type(jax.lax.add_p)): ...",
        "sys._getframe(1)",
        "import dis",
        "frame.f_lasti",
    ],
)
def test_each_kind_of_private_use_is_found(code):
    assert list(private_uses(ast.parse(code)))


def test_nothing_private_is_used_elsewhere():
    found = [f"{name}:{line} {what}" for name in OTHERS for line, what in private_uses(TREES[name])]
    assert not found, "move these to jreshape/_internals:\n" + "\n".join(found)


def test_no_private_method_of_another_package_is_overridden():
    overridden, has_torch = [], importlib.util.find_spec("torch")
    for name in (x for x in OTHERS if has_torch or not x.endswith(".pytorch")):
        for node in (n for n in TREES[name].body if isinstance(n, ast.ClassDef) and n.bases):
            methods = [child.name for child in node.body if isinstance(child, ast.FunctionDef)]
            ancestors = getattr(importlib.import_module(name), node.name).__mro__
            foreign = [cls for cls in ancestors if not cls.__module__.startswith("jreshape")]
            overridden += [
                f"{name}.{node.name}.{method}"
                for method in filter(is_private, methods)
                if any(method in vars(cls) for cls in foreign)
            ]
    assert overridden == []
