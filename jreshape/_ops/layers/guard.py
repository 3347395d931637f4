"""Refusing an input that `vmap` maps, even where `jit`, `scan` or `remat` hides the `vmap`.

A layer inside `jit` is traced once, for one example, and `vmap` later rewrites the jaxpr. So the
guard has to be in the jaxpr: it is an identity primitive whose batching rule raises. It lowers to
nothing. One made of `custom_vmap` would break `linear_transpose`.
"""

from dataclasses import dataclass, field
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..._core.errors import ShapeError
from ..._internals.tracers import is_mapped
from ..._run.plain import is_plain


@dataclass(frozen=True)
class BatchAxisGuess:
    """A layer's guess at the batch axis. A printed jaxpr shows only the layer's name."""

    layer: str
    refusal: str = field(repr=False)


def unless_mapped(x: jax.Array, guess: BatchAxisGuess) -> jax.Array:
    """`x` itself. Use the result, or differentiation drops the guard as dead code."""
    if not is_plain():
        guarded: jax.Array = _unmapped_p.bind(x, guess=guess)
        return guarded
    if is_mapped(x):  # A visible `vmap` can be refused with nothing in the jaxpr.
        _refuse(guess=guess)
    return x


def _refuse(*_: object, guess: BatchAxisGuess) -> NoReturn:
    raise ShapeError(guess.refusal)


_unmapped_p = Primitive("jreshape_unmapped")
_unmapped_p.def_impl(lambda x, guess: x)
_unmapped_p.def_abstract_eval(lambda x, guess: x)
mlir.register_lowering(_unmapped_p, lambda context, x, guess: [x])
batching.primitive_batchers[_unmapped_p] = _refuse
# Tangents and cotangents pass unguarded, since `jacfwd` and `jacrev` map them and not the input.
ad.primitive_jvps[_unmapped_p] = lambda xs, ts, guess: (_unmapped_p.bind(*xs, guess=guess), *ts)
ad.primitive_transposes[_unmapped_p] = lambda cotangent, x, guess: [cotangent]
