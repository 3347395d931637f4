"""Reading the axis names in jaxtyping annotations.

jaxtyping has already parsed an annotation that is an object. One that is a string is read from its
syntax tree and never evaluated, since it may have side effects or use names that are not imported.
Whatever cannot be resolved is passed over.
"""

import ast
import inspect
import re
import sys
import typing
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, NoneType, UnionType
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ..._core.arguments import Sizes
from ..._core.provenance import Factor, FactoredShape, NamedArrays

_DTYPE = re.compile(r"Shaped|Num|Real|Inexact|Integer|Bool|Key|(B?Float|Complex|U?Int)(\d\w*)?")
# One axis: its modifiers, which may stand on either side of a `label=`, and then the rest.
_AXIS = re.compile(r"([#*_?]*)(?:[^=]*=([#*_?]*))?(.*)")
_UNIONS = ("Union", "Optional")
_PYTREE = "PyTree"
_SEQUENCES = ("list", "List", "Sequence")
# These are taken for array types even if they are not imported. Any other name may be an alias.
_ARRAY_TYPES = ("Array", "ArrayLike", "ndarray", "NDArray", "Tensor", "Any")


class Items(NamedTuple):
    """The annotation of a tuple with these items, or of a list or dict whose one item `repeats`."""

    items: "tuple[Options, ...]"
    repeats: bool = False


# The members of a union. A string holds the axes of an array, such as "b t".
Options: TypeAlias = frozenset[str | Items]
Namespace: TypeAlias = Mapping[str, Any]


def shapes_in(function: FunctionType, arguments: Mapping[str, Any]) -> dict[str, Options]:
    """The annotated shapes of each parameter that has any, and those of "return"."""
    if not (annotations := annotations_of(function)):
        return {}
    positional, *starred = inspect.getargs(function.__code__)
    namespace = _namespace_of(function, arguments.get(positional[0]) if positional else None)
    return {
        name: frozenset([Items((options,), repeats=True)]) if name in starred else options
        for name, annotation in annotations.items()
        if (options := _options_of(annotation, namespace))
    }


def annotations_of(function: FunctionType) -> dict[str, Any]:
    """Python 3.14 evaluates them on first use, which fails if a name is only for type checkers."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return function.__annotations__
        except Exception:
            return annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return function.__annotations__


def signature_arrays(
    options: Mapping[str, Options], arguments: Mapping[str, Any], result: Any
) -> tuple[NamedArrays, NamedArrays, list[tuple[str, Sizes]]]:
    """The named arguments, the named results, and the results whose rank is not as annotated."""
    given = [pair for x in options for pair in _arrays_in(options[x], arguments.get(x))]
    returned = [*_arrays_in(options.get("return", frozenset()), result)]
    parameters = [(x, axes) for x, axes in given if not isinstance(axes, str)]
    results = [(x, axes) for x, axes in returned if not isinstance(axes, str)]
    # Correct code often returns another rank than it annotates: a function for one example may be
    # given a batch, and (1,) may stand for a scalar. So a rank is checked only if every argument
    # fits its annotation, and the result's annotation uses only the arguments' names.
    known = {factor.name for _, axes in parameters for (factor,) in axes}
    wrong_ranks = [
        (axes, x.shape)
        for x, axes in (returned if 0 < len(parameters) == len(given) else ())
        if isinstance(axes, str) and known.issuperset(axes.split()) and x.shape != (1,)
    ]
    return parameters, results, wrong_ranks


def _namespace_of(function: FunctionType, receiver: Any) -> Namespace:
    """What the names in a string annotation mean: those of the class first, and then the module's.

    The variables of an enclosing function are gone. They map to None, since they still hide a
    global of the same name. `receiver` is the first argument, which leads to a local class.
    """
    path = function.__code__.co_qualname.rpartition(".")[0]
    outermost, is_local, inner_path = path.partition(".<locals>")
    scope = _looked_up(_parsed(outermost), function.__globals__)
    hidden: list[str] = []
    if is_local:
        enclosing = inspect.unwrap(getattr(scope, "__func__", scope))
        if inspect.isfunction(enclosing):
            hidden = [*_local_names(enclosing.__code__, inner_path.split("."))]
        classes = (receiver if isinstance(receiver, type) else type(receiver)).__mro__
        scope = next((x for x in classes if x.__qualname__ == path), None)
    in_class = dict(vars(scope)) if isinstance(scope, type) else {}
    return ChainMap(in_class, dict.fromkeys(hidden), function.__globals__)


def _local_names(code: CodeType, nested: list[str]) -> Iterator[str]:
    """The variables of `code`, and of the functions inside it that `nested` lists."""
    yield from code.co_varnames + code.co_cellvars
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name in nested:
            yield from _local_names(constant, nested)


def _options_of(annotation: Any, namespace: Namespace, depth: int = 0) -> Options:
    """The shapes in an annotation, which is an object, a string or a syntax tree."""

    def inner(part: Any) -> Options:
        return _options_of(part, namespace, depth + 1)

    if depth > 12:  # An alias may refer to itself.
        return frozenset()
    if isinstance(annotation, typing.ForwardRef):
        return inner(annotation.__forward_arg__)
    if type(annotation) is str:
        return inner(_parsed(annotation))
    if isinstance(annotation, ast.Constant):
        return inner(annotation.value)
    if isinstance(annotation, ast.Name | ast.Attribute):
        return inner(_looked_up(annotation, namespace))
    if _is_type_statement(annotation):
        return inner(_value_of(annotation))
    if isinstance(annotation, type) and type(axes := getattr(annotation, "dim_str", None)) is str:
        return frozenset([axes])
    head, parts = _head_and_parts(annotation, namespace)
    if _DTYPE.fullmatch(head) and len(parts) == 2:
        # Nested on an alias, as in `Float[Image, "b"]`, the outer axes come first.
        rests = inner(parts[0]) or ([""] if _is_array_type(parts[0], namespace) else [])
        if (axes := _text_of(parts[1], namespace)) is not None:
            return frozenset(f"{axes} {rest}".strip() for rest in rests if isinstance(rest, str))
    if head in _UNIONS:
        members = [inner(x) for x in parts if getattr(x, "value", x) not in (None, NoneType)]
        return frozenset().union(*(x or ["..."] for x in members if any(members)))
    if head == _PYTREE and parts and (leaves := inner(parts[0])):
        tree = leaves
        for _ in range(4):  # Leaves that lie deeper are passed over.
            tree = leaves | {Items((tree,), repeats=True)}
        return tree
    if head == "Annotated" and parts:
        return inner(parts[0])
    if head in ("dict", "Dict", "Mapping") and parts:
        head, parts = "list", parts[-1:]
    if head in ("tuple", "Tuple", *_SEQUENCES) and parts:
        is_open = parts[-1] is ... or (type(parts[-1]) is ast.Constant and parts[-1].value is ...)
        items = tuple(map(inner, parts))
        return frozenset([Items(items, is_open or head in _SEQUENCES)] if any(items) else [])
    return frozenset()


def _is_type_statement(annotation: Any) -> bool:
    """Whether `type X = ...` made it, or the backport of that in typing_extensions."""
    return type(annotation).__name__ == "TypeAliasType"


def _value_of(alias: Any) -> Any:
    try:
        return alias.__value__
    except Exception:  # It is evaluated only now, and may use a name that is not imported.
        return None


def _is_array_type(part: Any, namespace: Namespace) -> bool:
    """Whether `part`, in `Float[part, "b"]`, is known to have no axes of its own."""
    if isinstance(part, ast.Name | ast.Attribute):
        found = _looked_up(part, namespace)
        found = _value_of(found) if _is_type_statement(found) else found
        written = part.id if isinstance(part, ast.Name) else part.attr
        return written in _ARRAY_TYPES or not isinstance(found, str | None)
    head, members = _head_and_parts(part, namespace)
    return head in _UNIONS and all(_is_array_type(member, namespace) for member in members)


def _text_of(part: Any, namespace: Namespace) -> str | None:
    """The value of a string, of an f-string, or of a name for either. None if it is unknown."""
    match part:
        case ast.Constant(value):
            return value if type(value) is str else None
        case ast.Name() | ast.Attribute():
            value = _looked_up(part, namespace)
            return str(value) if type(value) in (str, int) else None
        case ast.FormattedValue(field, conversion=-1, format_spec=None):
            return _text_of(field, namespace)
        case ast.JoinedStr(pieces):
            texts = [_text_of(piece, namespace) for piece in pieces]
            return None if None in texts else "".join(filter(None, texts))
    return None


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr | None:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None


def _looked_up(name: ast.expr | None, namespace: Namespace) -> Any:
    """The value of a dotted name, or None. No property and no `__getattr__` is run."""
    if isinstance(name, ast.Attribute):
        return inspect.getattr_static(_looked_up(name.value, namespace), name.attr, None)
    return namespace.get(name.id) if isinstance(name, ast.Name) else None


def _head_and_parts(annotation: Any, namespace: Namespace) -> tuple[str, list[Any]]:
    """The name before the brackets, and what stands in them."""
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return "Union", [left, right]
        case ast.Subscript(ast.Name(id=written) | ast.Attribute(attr=written) as head, inside):
            found = _looked_up(head, namespace)  # It may be imported under another name, or not.
            parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            return found.__name__ if isinstance(found, type) else written, parts
    if isinstance(annotation, type) and hasattr(annotation, "leaftype"):
        return _PYTREE, [annotation.leaftype]
    origin = typing.get_origin(annotation)
    name = "Union" if origin is UnionType else getattr(origin, "__name__", "")
    return name, list(typing.get_args(annotation))


def _arrays_in(options: Options, value: Any) -> Iterator[tuple[Any, FactoredShape | str]]:
    """Each array in `value` with its names, or with its annotation if that has another rank."""
    if isinstance(value, jax.Array | np.ndarray):
        spellings = sorted(x.strip() for x in options if isinstance(x, str))
        fitting = {fit for x in spellings if (fit := named_axes(x, value.shape)) is not None}
        if len(named := [fit for fit in fitting if any(x.name for (x,) in fit)]) == 1:
            yield value, named[0]
        elif spellings and not fitting:
            yield value, spellings[0]
    elif isinstance(value, dict):
        yield from _arrays_in(options, [*value.values()])
    elif isinstance(value, tuple | list):
        layouts = [x for x in options if isinstance(x, Items)]
        layouts = [x for x in layouts if x.repeats or len(x.items) == len(value)]
        if len(layouts) == 1:
            items, repeats = layouts[0]
            for position, item in enumerate(value):
                yield from _arrays_in(items[0 if repeats else position], item)


@lru_cache(maxsize=1024)
def named_axes(axes: str, shape: Sizes) -> FactoredShape | None:
    """Each axis of `shape` with its name in `axes`, or None if the ranks differ."""
    names = [_name_of(word) for word in axes.split()]
    variadic = [i for i, name in enumerate(names) if name.startswith("*")]
    if len(variadic) == 1 and len(shape) >= len(names) - 1:
        (i,) = variadic
        names[i : i + 1] = ["" if names[i] == "*" else names[i]] * (len(shape) - len(names) + 1)
    elif variadic or len(names) != len(shape):
        return None
    return tuple((Factor(name, size),) for name, size in zip(names, shape, strict=True))


def _name_of(word: str) -> str:
    """It starts with `*` for any number of axes. A number, a sum, `_b` and `?b` have no name."""
    before, after, name = _AXIS.findall(word)[0]
    modifiers = set(before + after)
    is_named = name.isidentifier() and modifiers.isdisjoint("_?")
    return "*" * ("*" in modifiers or name == "...") + name * is_named
