"""`apply`: calling any function on arrays whose axes are matched by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsIndex, TypeVar, overload

from ..._core.arguments import Sizes
from ..._core.binding import NamedSizes, as_named_sizes
from ..._core.errors import ShapeError
from ..._core.multi_array.apply import bind_apply_pattern, parse_apply
from ..._core.parsing import error_at, whole_span
from ..._run.arrays import Array
from ..._run.multi_array.apply import ApplyRunner
from ..._run.placement import OutSharding
from ..inputs.operands import PYTHON_NUMBERS, as_array
from ..inputs.signatures import Tree
from ..verbs.definition import cached_plans
from .common import Shardings, as_shardings, for_each, map_operands, operands_and_pattern_of

_Result = TypeVar("_Result")

# Functions of JAX, NumPy and SciPy that work along an axis, yet can return the shape that they got.
# The check of the result's shape would not notice that they are not elementwise.
_ALONG_AN_AXIS = frozenset(
    """
    softmax log_softmax standardize sort argsort partition argpartition take_along_axis
    cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod cummax cummin cumlogsumexp
    flip fliplr flipud roll gradient unwrap cross matmul
    fft ifft fft2 ifft2 fftn ifftn fftshift ifftshift
    """.split()  # noqa: SIM905
)


@overload
def apply(
    fn: Callable[..., _Result],
    /,
    *operands_and_pattern: Array | complex | str,
    out_sharding: Shardings = None,
    **sizes: SupportsIndex,
) -> _Result: ...
@overload
def apply(
    fn: Callable[..., Array],
    tree: Tree,
    /,
    *operands_and_pattern: Tree | Array | complex | str,
    out_sharding: Shardings = None,
    **sizes: SupportsIndex,
) -> Tree: ...
def apply(
    fn: Callable[..., Any],
    /,
    *operands_and_pattern: Any,
    out_sharding: Shardings = None,
    **sizes: SupportsIndex,
) -> Any:
    """Call a function on arrays whose axes are lined up by name.

    Without brackets, `fn` is elementwise, and is called once on operands that broadcast. With
    brackets, it is written for the bracketed axes alone, and `jax.vmap` maps it over the others.
    A name has one size, an axis of size 1 never stretches, and no axis outside brackets vanishes.

    Args:
        fn: A function or a stateless Flax module. It returns one array, or a tuple of them.
            As under `vmap`, one random key gives the same draw at every mapped index.
        *operands_and_pattern: The arrays, and then the pattern: the axes of each between commas,
            `->`, and those of each result. A scalar has no axes. With no arrow, the result has the
            first operand's axes. Pytrees are paired leaf by leaf.
        out_sharding: One sharding for all the results, or one for each. With it, `fn` may
            move data between devices too, as a lookup or a sort may have to.
        **sizes: The sizes that the groups need.

    Raises:
        PatternError: If the pattern is malformed, if the operands do not fit it or each other, if
            `fn` returns another shape than it states, or if it has no brackets and `fn` is known
            to work along an axis, as `softmax` does.
        ShardingError: If data would move between devices without `out_sharding`.

    >>> jrs.apply(np.add, np.zeros((2, 3), int), np.array([1, 2]), "c w, c")
    array([[1, 1, 1],
           [2, 2, 2]])
    >>> logp, actions = jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.array([1, 0])
    >>> jrs.apply(jnp.take, logp, actions, "b [a], b -> b")
    Array([1., 2.], dtype=float32)
    """
    example = 'apply(jnp.add, x, bias, "b c, c")'
    if not callable(fn):
        raise ShapeError(f"apply takes a function first, got a {type(fn).__name__}: {example}.")
    operands, pattern = operands_and_pattern_of(operands_and_pattern, sizes, example)
    shardings = as_shardings(out_sharding, sizes)
    given = as_named_sizes(sizes, pattern)
    check_brackets(fn, pattern)

    def run(arrays: list[Any]) -> list[Array]:
        shapes = tuple([getattr(x, "shape", ()) for x in arrays])
        return _runner(pattern, shapes, given, shardings)(fn, arrays)

    def count() -> int:
        return len(parse_apply(pattern, given)[1])

    results = map_operands("apply", run, operands, _arrays_and_numbers, count)
    return results[0] if len(results) == 1 else tuple(results)


def check_brackets(fn: Callable[..., Any], pattern: str) -> None:
    """Refuse a function that is known to work along an axis, unless the pattern has brackets.

    Without brackets the operands may be transposed, so the function could get any axis last.
    """
    fn = fn.func if isinstance(fn, partial) else fn
    if "[" in pattern or getattr(fn, "__name__", None) not in _ALONG_AN_AXIS:
        return
    if str(getattr(fn, "__module__", "")).partition(".")[0] in ("jax", "numpy", "scipy"):
        rule = (
            f"{fn.__name__} works along an axis, and without brackets the function must be "
            'elementwise. Put the axes that it works along in [], as in "b [t]".'
        )
        raise error_at(pattern, whole_span(pattern), rule)


def _arrays_and_numbers(operands: Sequence[Any]) -> list[Any]:
    """A Python number reaches the function as it is, so it stays weakly typed."""
    return [x if type(x) in PYTHON_NUMBERS else as_array(x) for x in operands]


@cached_plans
def _runner(
    pattern: str,
    shapes: tuple[Sizes, ...],
    given: NamedSizes,
    shardings: OutSharding | tuple[OutSharding, ...],
) -> ApplyRunner:
    bound = bind_apply_pattern(pattern, shapes, given)
    return ApplyRunner(bound, for_each(shardings, len(bound.results)))
