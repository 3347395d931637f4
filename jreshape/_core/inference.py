"""What a reshape's target means: its -1, its zeros and its batch axes."""

from functools import lru_cache
from math import prod
from typing import Literal, SupportsIndex, TypeAlias, get_args

from .arguments import ShapeLike, Sizes, as_choice, as_integer, as_shape
from .errors import ShapeError, error_context
from .shape import Shape
from .symbolic import exact_quotient, is_symbolic, same_count

Zero: TypeAlias = Literal["literal", "copy", "copy_right"]
ZERO_MEANINGS = get_args(Zero)


def infer_shape(
    input_shape: ShapeLike,
    shape: ShapeLike,
    *,
    batch_dims: SupportsIndex = 0,
    zero: Zero = "literal",
) -> Shape:
    """The shape that `reshape` would return, batch axes included.

    Args:
        input_shape: The shape to start from.
        shape: The target without the batch axes. One size may be -1.
        batch_dims: How many leading axes stay as they are.
        zero: What a 0 in the target means, as in `reshape`.

    Raises:
        ShapeError: If the target does not hold as many elements as each example.

    >>> jrs.infer_shape((2, 3, 4), (4, -1))
    Shape((4, 6))
    >>> jrs.infer_shape((2, 3, 4), (0, -1), zero="copy")
    Shape((2, 12))
    """
    source = as_shape(input_shape, "the input shape")
    target = as_shape(shape, "the target", -1)
    batch_dims = as_integer(batch_dims, "batch_dims", 0)
    return output_shape(source, target, batch_dims, as_choice(zero, "zero", ZERO_MEANINGS), ())


@lru_cache(maxsize=1024)
def output_shape(
    source: Sizes, target: Sizes, batch_dims: int, zero: str, names: tuple[str, ...]
) -> Shape:
    options = {"batch_dims": batch_dims, "zero": zero != "literal" and zero, "names": names}
    shown = " and ".join(f"{name}={value!r}" for name, value in options.items() if value)
    with error_context(f"cannot reshape {source} to {target}{shown and ' with ' + shown}"):
        batch, example = split_batch_axes(source, batch_dims)
        holder = "each example" if batch else "the input"
        return Shape(batch + solve(example, _copy_zeros(example, target, zero), holder))


def split_batch_axes(shape: Sizes, batch_dims: int) -> tuple[Sizes, Sizes]:
    if batch_dims > len(shape):
        raise ShapeError(f"the input's rank, {len(shape)}, is below batch_dims={batch_dims}.")
    return shape[:batch_dims], shape[batch_dims:]


def check_wildcard(target: Sizes) -> None:
    """Refuse a target whose -1 no input could determine."""
    if target.count(-1) > 1:
        raise ShapeError(f"only one size can be -1, and {target} has {target.count(-1)}.")
    if -1 in target and 0 in target:
        raise ShapeError(
            f"the -1 in {target} is ambiguous beside a 0: any size gives 0 elements. "
            "Write the size out, or keep an empty batch out of the target with batch_dims."
        )


def solve(source: Sizes, target: Sizes, holder: str) -> Sizes:
    """`target` with its -1 worked out. Raises unless it holds as many elements as `source`.

    `holder` is what the error calls the source, such as "each example".
    """
    check_wildcard(target)
    known = [size for size in target if size != -1]
    if -1 not in target:
        if same_count(source, target):
            return target
        raise ShapeError(
            f"{holder} has {prod(source)} elements, the target has {prod(target)}."
            + _suggestion(source, target)
        )
    missing = exact_quotient(source, known)
    if missing is None:
        raise ShapeError(
            f"{holder} has {prod(source)} elements, which is not a multiple of {prod(known)}, "
            "the product of the target's other sizes."
        )
    return tuple(missing if size == -1 else size for size in target)


def _copy_zeros(source: Sizes, target: Sizes, zero: str) -> Sizes:
    if zero == "literal":
        return target
    if zero == "copy_right":  # in Core ML, a 0 with no input axis to copy means 1
        source = ((1,) * len(target) + source)[len(source) :]
    if 0 in target[len(source) :]:
        raise ShapeError(
            f"the 0 at position {target.index(0, len(source))} has no axis to copy: "
            f"{source} has rank {len(source)}."
        )
    return tuple(source[axis] if size == 0 else size for axis, size in enumerate(target))


def _suggestion(source: Sizes, target: Sizes) -> str:
    if any(map(is_symbolic, source + target)):
        return ""
    if 0 in target:
        return ' A 0 is a size of zero; zero="copy" makes it copy the input\'s axis.'
    last, remainder = divmod(prod(source), prod(target[:-1]))
    return "" if remainder else f" Use {(*target[:-1], last)} or {(*target[:-1], -1)}."
