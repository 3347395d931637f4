"""Recognizing symbolic sizes that are really constants, such as `(t + -t % 4) % 4`.

JAX treats each `mod` and `floordiv` as an unknown. Here `mod(a, m)` is rewritten as `a -
m*floordiv(a, m)`, and whole multiples of `m` are moved out of each `floordiv`, so that the terms of
a padded length cancel. Every rewrite is an integer identity, so a constant that is found is right.
Some constants may be missed.
"""

import ast
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import gcd
from operator import mul

Monomial = tuple[str, ...]  # the sorted names of the unknowns that are multiplied


@lru_cache(maxsize=1024)
def constant_value(expression: str) -> int | None:
    """The value of a size, given as `jax.export` prints it, or None if not provably constant."""
    return _read(parse_size(expression)).constant


def parse_size(expression: str) -> ast.expr:
    """Parse a printed size. Each name gets the prefix `_`, since it could be a Python keyword."""
    source = re.sub(r"\b(?=[^\W\d])", "_", expression).replace("^", "**")
    return ast.parse(source, mode="eval").body


@dataclass(frozen=True, order=True)
class _Polynomial:
    """A sum of monomials with integer coefficients that are not 0, highest degree first."""

    terms: tuple[tuple[Monomial, int], ...]

    @classmethod
    def of(cls, *terms: tuple[Monomial, int]) -> "_Polynomial":
        totals: Counter[Monomial] = Counter()
        for monomial, coefficient in terms:
            totals[tuple(sorted(monomial))] += coefficient
        ordered = sorted(totals, key=lambda monomial: (-len(monomial), monomial))
        return cls(tuple((monomial, totals[monomial]) for monomial in ordered if totals[monomial]))

    @property
    def constant(self) -> int | None:
        has_unknowns = any(monomial for monomial, _ in self.terms)
        return None if has_unknowns else sum(coefficient for _, coefficient in self.terms)

    def __str__(self) -> str:
        return " + ".join("*".join([str(count), *monomial]) for monomial, count in self.terms)

    def __add__(self, other: "_Polynomial") -> "_Polynomial":
        return self.of(*self.terms, *other.terms)

    def __neg__(self) -> "_Polynomial":
        return self * _number(-1)

    def __sub__(self, other: "_Polynomial") -> "_Polynomial":
        return self + -other

    def __mul__(self, other: "_Polynomial") -> "_Polynomial":
        return self.of(*((a + b, i * j) for a, i in self.terms for b, j in other.terms))

    def __divmod__(self, divisor: "_Polynomial") -> tuple["_Polynomial", "_Polynomial"]:
        """Long division, for which `self == quotient * divisor + remainder` always holds."""
        leading, leading_coefficient = divisor.terms[0]
        quotient, remainder, rest = _number(0), _number(0), self
        while rest.terms:
            monomial, coefficient = rest.terms[0]
            if Counter(leading) <= Counter(monomial) and coefficient // leading_coefficient:
                others = tuple((Counter(monomial) - Counter(leading)).elements())
                part = self.of((others, coefficient // leading_coefficient))
                quotient, rest = quotient + part, rest - part * divisor
            else:
                remainder, rest = remainder + self.of(rest.terms[0]), self.of(*rest.terms[1:])
        return quotient, remainder


def _number(value: int) -> _Polynomial:
    return _Polynomial.of(((), value))


def _unknown(name: str, *operands: _Polynomial) -> _Polynomial:
    """A variable, or a call that cannot be simplified. Equal calls are the same unknown."""
    return _Polynomial.of(((f"{name}({', '.join(map(str, operands))})",), 1))


def _read(node: ast.expr) -> _Polynomial:
    match node:
        case ast.Constant(int(value)):
            return _number(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_read(operand)
        case ast.BinOp(left, ast.Add(), right):
            return _read(left) + _read(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _read(left) - _read(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _read(left) * _read(right)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
            return reduce(mul, [_read(base)] * exponent)
        case ast.Call(ast.Name("_floordiv"), [left, right]):
            return _floor_quotient(_read(left), _read(right))
        case ast.Call(ast.Name("_mod"), [left, right]):
            dividend, divisor = _read(left), _read(right)
            return dividend - divisor * _floor_quotient(dividend, divisor)
        case _:  # a variable, a `max` or a `min`
            return _unknown(ast.unparse(node))


def _floor_quotient(dividend: _Polynomial, divisor: _Polynomial) -> _Polynomial:
    """`dividend // divisor` in a canonical form, so that equivalent expressions cancel."""
    if not divisor.terms:
        return _unknown("floordiv", dividend, divisor)
    whole, rest = divmod(dividend, divisor)
    modulus = divisor.constant
    if not rest.terms or (modulus is not None and rest.constant is not None):
        return whole
    if modulus is None or modulus < 0:
        return whole + _unknown("floordiv", rest, divisor)
    common = gcd(modulus, *(coefficient for monomial, coefficient in rest.terms if monomial))
    if common > 1:  # (2*t + 1) // 4 is t // 2
        reduced = _Polynomial.of(*((monomial, count // common) for monomial, count in rest.terms))
        return whole + _floor_quotient(reduced, _number(modulus // common))
    # `a // m` equals `-((m - 1 - a) // m)`. Use whichever form sorts first.
    mirrored_whole, mirrored = divmod(_number(modulus - 1) - rest, divisor)
    if mirrored < rest:
        return whole - mirrored_whole - _unknown("floordiv", mirrored, divisor)
    return whole + _unknown("floordiv", rest, divisor)
