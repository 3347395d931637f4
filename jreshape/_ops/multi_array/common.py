"""What the verbs of several arrays share: their arguments, their cache, and their plans."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self, SupportsIndex, TypeAlias

import jax
import numpy as np

from ..._core.arguments import Sizes
from ..._core.binding import NamedSizes
from ..._core.errors import PatternError, ShapeError, ShardingError, counted
from ..._core.multi_array.program import MultiArrayProgram
from ..._core.parsing import as_pattern
from ..._core.shape import Shape
from ..._core.stored import to_plain
from ..._pictures.dot import stages_dot
from ..._pictures.multi_array import multi_array_stage
from ..._pictures.ribbons import stages_svg
from ..._run.arrays import Array
from ..._run.multi_array.runner import MultiArrayRunner
from ..._run.placement import OutSharding, as_sharding
from ..inputs.operands import as_arrays, is_tree
from ..inputs.trees import map_leaves
from ..verbs.definition import cached_plans
from ..verbs.patterns import option_or_size

_Convert: TypeAlias = Callable[[Sequence[Any]], list[Any]]
Sharding: TypeAlias = OutSharding | SupportsIndex
Shardings: TypeAlias = Sharding | Sequence[OutSharding]


def operands_and_pattern_of(
    arguments: tuple[Any, ...], sizes: dict[str, Any], example: str
) -> tuple[tuple[Any, ...], str]:
    """Separate the operands from the pattern, which comes last or as `pattern=`."""
    if isinstance(sizes.get("pattern"), str):
        arguments += (sizes.pop("pattern"),)
    if len(arguments) < 2 or not isinstance(arguments[-1], str):
        verb = example.partition("(")[0]
        raise PatternError(f"{verb} takes its operands and then the pattern: {example}.")
    return arguments[:-1], as_pattern(arguments[-1])


def as_shardings(out_sharding: Any, sizes: dict[str, Any]) -> OutSharding | tuple[OutSharding, ...]:
    """Validate `out_sharding`, which is one sharding for all results, or a sequence of them."""
    if out_sharding is None:
        return None
    if type(out_sharding) in (list, tuple):
        return tuple(map(as_sharding, out_sharding))
    return as_sharding(option_or_size("out_sharding", out_sharding, None, sizes))


def for_each(
    shardings: OutSharding | tuple[OutSharding, ...], count: int
) -> tuple[OutSharding, ...]:
    """One sharding for each of `count` results."""
    if type(shardings) is not tuple:
        return (shardings,) * count  # type: ignore[return-value]
    if len(shardings) != count:
        raise ShardingError(
            f"out_sharding has {counted(len(shardings), 'spec')} for {counted(count, 'result')}. "
            "Give one PartitionSpec, or one for each result."
        )
    return shardings


def map_operands(
    verb: str,
    run: Callable[[list[Any]], Sequence[Any]],
    operands: Sequence[Any],
    convert: _Convert = as_arrays,
    count: Callable[[], int] = lambda: 1,
) -> Sequence[Any]:
    """Call `run` on the operands, or on their corresponding leaves if some are pytrees.

    An operand that is an array is passed with every leaf. `count` gives the number of results,
    which is needed only if the pytrees have no leaves.
    """
    are_trees = [type(x) is not np.ndarray and is_tree(x) for x in operands]
    if not any(are_trees):
        return run(convert(operands))
    pairs = list(zip(operands, are_trees, strict=True))
    rows: list[Sequence[Any]] = []

    def on_leaves(*leaves: Any) -> int:
        supply = iter(leaves)
        rows.append(run(convert([next(supply) if is_one else x for x, is_one in pairs])))
        return len(rows) - 1

    numbers = map_leaves(
        verb, on_leaves, *(x for x, is_one in pairs if is_one), convert=lambda x: x
    )
    if not rows:  # a pytree with no leaves
        return [numbers] * count()
    return [jax.tree.map(column.__getitem__, numbers) for column in zip(*rows, strict=True)]


@cached_plans
def runner_for(
    make_program: Callable[..., MultiArrayProgram],
    arguments: tuple[Hashable, ...],
    shardings: OutSharding | tuple[OutSharding, ...] = None,
    places_operand: bool = False,
) -> MultiArrayRunner:
    program = make_program(*arguments)
    count = 1 if places_operand else len(program.results)
    return MultiArrayRunner(program, for_each(shardings, count), places_operand)


@dataclass(frozen=True, repr=False)
class MultiArrayPlan:
    """The base of the plans of several arrays: hashable, picklable and drawable, but no `then`."""

    _pattern: str
    _shapes: tuple[Sizes, ...]
    _sizes: NamedSizes
    _shardings: OutSharding | tuple[OutSharding, ...]
    _options: tuple[tuple[str, Hashable], ...] = ()

    _make_program: ClassVar[Any]
    _planner: ClassVar[Any]  # the public function that makes one

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        _ = self._runner  # build it now, so that a bad pattern fails early

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        """The shape of each operand."""
        return tuple(map(Shape, self._shapes))

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        """The shape of each result."""
        return tuple(map(Shape, self._runner.program.output_shapes))

    def to_dot(self) -> str:
        """Graphviz source: axes are nodes and factors are edges."""
        return stages_dot(str(self), [multi_array_stage(self._runner.program)])

    def to_svg(self) -> str:
        """The picture that a notebook shows."""
        return stages_svg(str(self), [multi_array_stage(self._runner.program)])

    _repr_svg_ = to_svg

    def __str__(self) -> str:
        return self._runner.program.description

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __reduce__(self) -> tuple[Any, ...]:
        shapes, sizes = to_plain((self._shapes, self._sizes))
        keywords = dict(self._options, out_sharding=self._shardings) | dict(sizes)
        return partial(type(self)._planner, **keywords), (*shapes, self._pattern)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def _runner(self) -> MultiArrayRunner:
        arguments = self._pattern, self._shapes, self._sizes, *dict(self._options).values()
        return runner_for(type(self)._make_program, arguments, self._shardings)

    def _checked(
        self, given: Sequence[Any], shapes: Sequence[Sizes], convert: _Convert = as_arrays
    ) -> list[Array]:
        """The arrays, checked against `shapes`.

        They may come as one tuple, as a split returns them.
        """
        if len(given) == 1 < len(shapes) and isinstance(given[0], tuple | list):
            given = given[0]
        arrays = convert(given)
        if (found := tuple(x.shape for x in arrays)) != tuple(shapes):
            raise ShapeError(
                f"{self} takes arrays of shapes {tuple(map(tuple, shapes))}, got {found}."
            )
        return arrays
