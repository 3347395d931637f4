"""Reading the names in a call of einops from its frame, as the call returns."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FrameType, MappingProxyType
from typing import Any, NamedTuple

from ..._core.arguments import Sizes
from ..._core.binding import NamedSizes, as_named_sizes, bind, ellipsis_rank, expand_ellipsis
from ..._core.errors import ShapeError
from ..._core.parsing import parse
from ..._core.provenance import Factor, FactoredShape, NamedArrays
from ..._internals.calls import variables_of


class _EinopsCall(NamedTuple):
    """The pattern lists the axes of each operand, and then those of each result."""

    pattern: str
    operands: list[Any]
    results: list[Any]
    sizes: Mapping[str, Any] = MappingProxyType({})


def _pack(pattern: str, operands: Any, results: Any) -> _EinopsCall:
    """`pack` and `unpack` have one pattern for all their arrays."""
    sides = (", ".join([pattern.replace("*", "...")] * len(x)) for x in (operands, results))
    return _EinopsCall(" -> ".join(sides), [*operands], [*results])


# Each takes the call's variables `v` and result `y`. `rearrange` and `repeat` call `reduce`.
_READERS: dict[str, Callable[[Any, Any], _EinopsCall]] = {
    "reduce": lambda v, y: _EinopsCall(v["pattern"], [v["tensor"]], [y], v["axes_lengths"]),
    "einsum": lambda v, y: _EinopsCall(v["tensors_and_pattern"][-1], [*v["tensors"]], [y]),
    "parse_shape": lambda v, y: _EinopsCall(v["pattern"], [v["x"]], []),
    "pack": lambda v, y: _pack(v["pattern"], v["tensors"], y[:1]),
    "unpack": lambda v, y: _pack(v["pattern"], [v["tensor"]], y),
    "EinMix.__call__": lambda v, y: (  # With groups, it calls `Rearrange` layers.
        _EinopsCall("", [], [])
        if "(" in v["self"].pattern
        else _EinopsCall(v["self"].pattern, [v["input"]], [y])
    ),
    **dict.fromkeys(
        ("RearrangeMixin._apply_recipe", "ReduceMixin._apply_recipe"),
        lambda v, y: _EinopsCall(v["self"].pattern, [v["x"]], [y], v["self"].axes_lengths),
    ),
}


def states_names(frame: FrameType) -> bool:
    is_einops = str(frame.f_globals.get("__name__")).startswith("einops.")
    return is_einops and frame.f_code.co_qualname in _READERS


def names_in(frame: FrameType, result: Any) -> tuple[NamedArrays, NamedArrays]:
    """The operands and the results. There are none if jreshape cannot read the pattern."""
    read = _READERS[frame.f_code.co_qualname]
    pattern, operands, results, given = read(variables_of(frame), result)
    arrays = operands + results
    try:
        shapes = tuple(getattr(array, "shape", ()) for array in arrays)
        named = list(zip(arrays, _factored(pattern, shapes, as_named_sizes(given)), strict=False))
    except ShapeError:
        return [], []
    return named[: len(operands)], named[len(operands) :]


@lru_cache(maxsize=1024)
def _factored(pattern: str, shapes: tuple[Sizes, ...], given: NamedSizes) -> list[FactoredShape]:
    factored: list[FactoredShape] = []
    sizes, rank = dict(given), 0
    for text, shape in zip(pattern.replace("->", ",").split(","), shapes, strict=False):
        (side,) = parse(text, extras=("_",))
        if not factored or any(axis.is_ellipsis for axis in side):
            rank = ellipsis_rank(text, side, shape, "the array")
        side = expand_ellipsis(side, rank)
        # Only a group needs sizes from other arrays. In einsum and pack, a name may have two sizes.
        has_groups = any(len(axis.tokens) > 1 for axis in side)
        known = tuple(x for x in sizes.items() if has_groups and not x[0].startswith("@"))
        sizes |= bind(text, {"the array": (side, shape)}, known)
        factored.append(tuple(tuple(Factor(t.name, sizes[t.key]) for t in x.tokens) for x in side))
    return factored
