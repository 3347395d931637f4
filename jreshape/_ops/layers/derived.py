"""Deriving a layer from its verb: its call, its plan, its docstring and its constructor.

The layer's class only declares its fields, which Linen and type checkers need, and validates them
in `_checked_settings`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from functools import wraps
from typing import Any, ClassVar, Concatenate, TypeVar, cast, dataclass_transform

from ..._core.arguments import ShapeLike
from ..._core.binding import as_named_sizes
from ..._run.placement import OutSharding
from ..inputs.signatures import Options, array_method
from ..plans.plan import Plan
from ..verbs.definition import Verb
from ..verbs.patterns import is_size
from .base import Layer

_Class = TypeVar("_Class", bound="type[VerbLayer]")
_Init = TypeVar("_Init", bound=Callable[..., None])
_POSITIONAL, _KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


@dataclass(eq=False, repr=False)
class VerbLayer(Layer):
    """A verb with all its arguments but the array. `layer_of` says which verb."""

    _: KW_ONLY
    out_sharding: OutSharding = None

    _verb: ClassVar[Any]
    _positional: ClassVar[list[str]]
    _keywords: ClassVar[list[str]]

    def plan(self, input_shape: ShapeLike) -> Plan:
        """The plan for `input_shape`, batch included, with its inverse and its backward rule.

        Raises:
            ShapeError: If the layer does not take that shape.
        """
        return cast(Plan, self._with_settings(self._verb.planner, input_shape))

    @array_method
    def __call__(self, x: Any) -> Any:
        """Apply the layer to `x`: an array, or a pytree of them. A list is stacked first.

        Raises:
            ShapeError: If the layer does not take its shape.
            ShardingError: If data would move between devices without `out_sharding`.
        """
        return self._with_settings(self._verb, x)

    def _with_settings(self, function: Callable[..., Any], first: Any) -> Any:
        keywords = {name: getattr(self, name) for name in self._keywords}
        keywords.update(keywords.pop("sizes", ()))
        return function(first, *[getattr(self, name) for name in self._positional], **keywords)


@dataclass_transform(eq_default=False)
def layer_of(verb: Verb[Options]) -> Callable[[_Class], _Class]:
    """Make a class, whose fields are named after the verb's parameters, that verb's layer."""
    parameters = list(inspect.signature(verb).parameters.values())[1:]

    def derive(cls: _Class) -> _Class:
        cls._verb = staticmethod(verb)
        cls._positional = [p.name for p in parameters if p.kind is _POSITIONAL]
        cls._keywords = [p.name for p in parameters if p.kind is not _POSITIONAL]
        cls.__doc__ = _docstring(inspect.getdoc(cls) or "", inspect.getdoc(verb) or "")
        dataclass(eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        return cls

    return derive


def _docstring(summary: str, of_verb: str) -> str:
    arguments = re.search(r"(?m)^    x: .*(?:\n {8}.*)*((?:\n    .*)*)", of_verb)
    return (
        f"{summary}\n\nArgs:{arguments[1] if arguments else ''}\n\nRaises:\n"
        "    ShapeError: For a bad setting, or when called on a shape that does not fit it."
    )


def taking_sizes(declared: _Init) -> _Init:
    """A constructor with the declared signature, whose other keywords are the sizes of axes."""
    parameters = list(inspect.signature(declared).parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind is _POSITIONAL]
    # A keyword with one of these names is an axis size if its value is an integer. A field that a
    # subclass adds never is.
    options = {p.name for p in parameters if p.kind is _KEYWORD} | {"sizes", "name", "parent"}

    @wraps(declared)
    def __init__(self: Layer, /, *args: Any, **keywords: Any) -> None:
        layer = type(self).__name__
        if len(args) > len(positional):
            raise TypeError(f"{layer}() takes only {' and '.join(positional)} by position.")
        values = dict(zip(positional, args, strict=False))
        # Linen and pickle copy a layer by passing all its fields by keyword, `sizes` among them.
        is_copy = isinstance(keywords.get("sizes"), tuple | Mapping)
        sizes = dict(keywords.pop("sizes")) if is_copy else {}
        own = {field.name: field for field in fields(self)}
        for name, value in keywords.items():
            if name in own and name not in values and not (name in options and is_size(value)):
                values[name] = value
            else:
                sizes[name] = value
        values["sizes"] = tuple(sorted(as_named_sizes(sizes, values.get("pattern"))))
        for name, field in own.items():
            if name not in values and field.default is MISSING:
                raise TypeError(f"{layer}() needs the argument {name!r}.")
            setattr(self, name, values.get(name, field.default))
        self.__post_init__()

    return cast(_Init, __init__)


def taking_arguments_of(
    verb: Verb[Options],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Options], None]]:
    """As `taking_sizes`, with the signature and the types of the verb."""
    first, *others = inspect.signature(verb).parameters.values()
    signature = inspect.Signature([inspect.Parameter("self", first.kind), *others])

    def declare(declared: Any) -> Any:
        declared.__signature__ = signature
        return taking_sizes(declared)

    return declare
