"""The user's own names for axes and weights. They only word a message, and decide nothing."""

import inspect
import linecache
import re
from contextlib import suppress

import jax

from ..._core.binding import bind_operands
from ..._core.errors import ShapeError
from ..._core.parsing import parse_arrow
from .layouts import AxisNames, Dims
from .lines import Line

_PATTERN = re.compile(r"""["']([^"']*->[^"']*)["']""")


def names_on_line(line: Line, source: Dims, result: Dims) -> AxisNames:
    """The names for `source`, if the line has a pattern that turns it into `result`."""
    for pattern in _PATTERN.findall(linecache.getline(*line)):
        with suppress(ShapeError):
            (before, *_), (after, *_) = parse_arrow(pattern)
            operands = {"source": (before, source), "result": (after, result)}
            (axes, _), _, sizes = bind_operands(pattern, operands, ())
            return [{x.name: sizes[x.key] for x in axis.tokens if x.name} for axis in axes]
    return ()


def key_of_weight(weight: object, fn: object) -> str | None:
    """The weight's path in `fn`, if that is a model, or in a model that `fn` refers to."""
    models = [getattr(fn, "__self__", fn)]
    if inspect.isfunction(fn):
        with suppress(ValueError):  # One of its variables has no value yet.
            variables = inspect.getclosurevars(fn)
            models += [*variables.nonlocals.values(), *variables.globals.values()]
    for model in models:
        with suppress(TypeError, ValueError):  # It is no pytree, as when its keys cannot be sorted.
            for path, leaf in jax.tree.leaves_with_path(model):
                if leaf is weight and path:
                    key = jax.tree_util.keystr(path, simple=True, separator=".")
                    return key.removesuffix(".value")
    return None
