"""Comparing and dividing products of sizes, some of which may be `jax.export` symbols.

A comparison of symbols may be undecidable. It then raises a ShapeError that names the constraint
which would decide it.
"""

import re
import sys
from collections.abc import Iterable
from math import gcd, isqrt, prod
from typing import Any

from .errors import ShapeError
from .polynomials import constant_value


def is_symbolic(size: object) -> bool:
    if type(size) is int:
        return False
    export = sys.modules.get("jax.export")  # this package imports only the standard library
    return export is not None and export.is_symbolic_dim(size)


def surely_less(left: int, right: int) -> bool:
    try:
        return left < right
    except Exception:  # JAX's InconclusiveDimensionOperation, which this layer cannot import
        return False


def undecided(question: str, constraint: str) -> ShapeError:
    return ShapeError(
        f"cannot decide whether {question}. If that always holds, say so: "
        f'jax.export.symbolic_shape(..., constraints=["{constraint}"]).'
    )


def check_surely_at_least(size: int, least: int) -> None:
    """Refuse a symbolic size that might be below `least`.

    The error says "cannot decide", so callers first report a size that is certainly too small.
    """
    if not surely_less(least - 1, size):
        raise undecided(f"{size} is at least {least}", f"{size} >= {least}")


def same_count(left: Iterable[int], right: Iterable[int]) -> bool:
    """Whether two products are equal."""
    left, right = list(left), list(right)
    if prod(left) == prod(right):
        return True
    if not any(map(is_symbolic, left + right)):
        return False
    a, b = _lowest_terms(left, right)
    if (difference := _constant(a - b)) is not None:
        return difference == 0
    if surely_less(a, b) or surely_less(b, a) or _never_divides(a, b) or _never_divides(b, a):
        return False
    raise undecided(f"{a} equals {b}", _equality_constraint(a, b))


def same_shape(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    if left == right or len(left) != len(right):
        return left == right
    return all(same_count([a], [b]) for a, b in zip(left, right, strict=True))


def exact_quotient(dividend: Iterable[int], divisor: Iterable[int]) -> int | None:
    """`prod(dividend) / prod(divisor)`, or None if it is not whole. The divisor must not be 0."""
    a, b = prod(dividend := list(dividend)), prod(divisor := list(divisor))
    if is_symbolic(a) or is_symbolic(b):
        a, b = _lowest_terms(dividend, divisor)
    remainder = _constant(a % b)
    if remainder == 0:
        return _quotient(a, b)
    if remainder is not None or (surely_less(0, a) and surely_less(a, b)):
        return None
    raise undecided(f"{a} is a multiple of {b}", f"mod({a}, {b}) == 0")


def sure_quotient(dividend: Iterable[int], divisor: Iterable[int]) -> int | None:
    """`exact_quotient`, but None also where symbolic sizes leave it undecided."""
    try:
        return exact_quotient(dividend, divisor)
    except ShapeError:
        return None


def ratio(new: int, old: int) -> tuple[int, int]:
    """`new / old` as a numerator and a denominator."""
    return (1, 1) if new == old or old == 0 else _lowest_terms([new], [old])


def larger(a: Any, b: Any) -> int:
    return a.max(b) if is_symbolic(a) else b.max(a) if is_symbolic(b) else max(a, b)


def smaller(a: int, b: int) -> int:
    return -larger(-a, -b)


def _constant(size: int) -> int | None:
    """The size as an integer if it is constant, even if written with symbols, and else None."""
    return constant_value(str(size)) if is_symbolic(size) else size


def _quotient(dividend: int, divisor: int) -> int:
    """`dividend // divisor`, as a plain integer where it is one."""
    constant = _constant(dividend // divisor)
    return dividend // divisor if constant is None else constant


def _is_multiple(size: int, factor: int) -> bool:
    return _constant(size % factor) == 0


def _equality_constraint(a: int, b: int) -> str:
    """The constraint `a == b`, rearranged to have one term on the left, as JAX requires."""
    text = min(str(a - b), str(b - a), key=lambda text: text.startswith("-"))

    def flipped(sign: re.Match[str]) -> str:
        nested = text.count("(", 0, sign.start()) > text.count(")", 0, sign.start())
        return sign.group() if nested else {" + ": "\n- ", " - ": "\n+ "}[sign.group()]

    term, *others = re.sub(" [+-] ", flipped, text).split("\n")
    return f"{term} == {' '.join(others).removeprefix('+ ') or 0}"


def _lowest_terms(left: list[int], right: list[int]) -> tuple[int, int]:
    """The two products with their common factors cancelled.

    This goes factor by factor: from a constraint JAX knows `t % 4 == 0`, but not `8*t % 32 == 0`.
    """
    if prod(left) == 0 or prod(right) == 0:
        return prod(left), prod(right)
    left, right = _with_one_integer(left), _with_one_integer(right)
    for i in range(len(left)):
        for j in range(len(right)):
            common = _common_factor(left[i], right[j])
            left[i], right[j] = _quotient(left[i], common), _quotient(right[j], common)
    return prod(left), prod(right)


def _with_one_integer(sizes: list[int]) -> list[int]:
    return [prod(size for size in sizes if not is_symbolic(size)), *filter(is_symbolic, sizes)]


def _common_factor(a: int, b: int) -> int:
    if not is_symbolic(a):
        a, b = b, a
    if not is_symbolic(a):
        return gcd(a, b)
    candidates = [a, b] if is_symbolic(b) else divisors(b)
    shared = (
        factor for factor in candidates if _is_multiple(a, factor) and _is_multiple(b, factor)
    )
    return next(shared, 1)


def divisors(number: int) -> list[int]:
    """The divisors of `number`, largest first. For a huge number it skips some, to stay quick."""
    small = [d for d in range(1, min(isqrt(number), 4096) + 1) if number % d == 0]
    return [number // d for d in small] + small[::-1]


def _never_divides(multiple: int, other: int) -> bool:
    """Whether a small prime always divides one side and never the other, as in 2*t against 3."""
    return any(
        _is_multiple(multiple, prime) and _constant(other % prime) not in (0, None)
        for prime in (2, 3, 5, 7)
    )
