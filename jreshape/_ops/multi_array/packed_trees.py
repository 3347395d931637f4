"""Packing a pytree: the record that `unpack` needs, and the dtype of the packed array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import Sizes
from ..._core.errors import ShapeError
from ..._run.arrays import Array, to_jax
from ..._run.dtypes import DType
from ..inputs.promotion import (
    check_nothing_is_lost,
    checked_at_run_time,
    common_dtype,
    converted,
    fits,
    holds_every_value,
    is_known,
)
from ..inputs.signatures import Tree
from ..inputs.trees import leaf_names


@jax.tree_util.register_static
@dataclass(frozen=True)
class PackedTree(Generic[Tree]):
    """What `pack` records about a pytree, for `unpack`. It is hashable, and static under `jax.jit`.

    Attributes:
        structure: The pytree's `PyTreeDef`.
        shapes: For each leaf, the axes that `*` stood for.
        dtypes: The dtype of each leaf.
        converts: Whether `pack` was given a dtype, so that values are converted with no check.
    """

    structure: Any
    shapes: tuple[Sizes, ...]
    dtypes: tuple[DType, ...]
    converts: bool = False

    def __getstate__(self) -> dict[str, Any]:
        dtypes = tuple(d.name if isinstance(d, np.dtype) else d for d in self.dtypes)
        state = {"tree": _numbered(self), "shapes": self.shapes, "dtypes": dtypes}
        return state | {"converts": self.converts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtypes = tuple(jnp.dtype(d) if isinstance(d, str) else d for d in state["dtypes"])
        structure = jax.tree.structure(state["tree"])
        vars(self).update(structure=structure, shapes=state["shapes"], dtypes=dtypes)
        vars(self).update(converts=state.get("converts", False))


def in_a_restorable_dtype(
    arrays: list[Array], leaves: Sequence[object], names: Sequence[str], in_jax: bool
) -> list[Array]:
    """The arrays of the leaves, in a dtype from which each can be restored exactly."""
    if in_jax:
        for x, name in zip(arrays, names, strict=True):
            # With x64 off, JAX would round a float64. `to_jax` allows rounding, so check here.
            is_wide = isinstance(x, np.ndarray) and x.dtype.kind in "fc"
            if is_wide and not fits(x, jax.dtypes.canonicalize_dtype(x.dtype)):
                raise ShapeError(
                    f"cannot pack {name} with JAX arrays: its {x.dtype} values would be rounded. "
                    "Convert it first, or enable x64."
                )
        arrays = list(map(to_jax, arrays))
    if len({x.dtype for x in arrays}) == 1:
        return arrays
    arrays = [x.astype(x.dtype) if getattr(x, "weak_type", False) else x for x in arrays]
    check_nothing_is_lost(arrays, names, "pack", leaves)
    common = common_dtype(arrays, "pack")
    return [x.astype(common) for x in arrays]


def restored(packed: PackedTree[Tree], parts: list[Array]) -> Tree:
    """Rebuild the pytree with each leaf's original dtype. Only floats may be rounded."""
    leaves = []
    for position, (part, dtype) in enumerate(zip(parts, packed.dtypes, strict=True)):
        if isinstance(part, jax.Array) and isinstance(dtype, np.dtype):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        if part.dtype != dtype:
            if not packed.converts:
                part = _checked(packed, position, part, dtype)
            part = converted(part, dtype)
        leaves.append(part)
    return jax.tree.unflatten(packed.structure, leaves)


def _checked(packed: PackedTree[Any], position: int, part: Any, dtype: DType) -> Array:
    """`part`, if `dtype` holds its values. Traced values are checked when the program runs."""

    def refuse(why: str = "the values that it now has") -> NoReturn:
        raise ShapeError(
            f"cannot unpack {leaf_names(_numbered(packed))[position]}: it was {dtype}, which does "
            f"not hold {why}. Convert it before packing, or pass dtype= to pack if you mean it."
        )

    if is_known(part):
        return part if fits(part, dtype, may_round=True) else refuse()
    if _kind(part.dtype) > max(map(_kind, packed.dtypes)):
        refuse(f"every {part.dtype}, and its values are traced")
    if _kind(dtype) >= _kind(part.dtype) and holds_every_value(dtype, part.dtype):
        return part
    return checked_at_run_time(part, dtype, may_round=True, refuse=refuse)


def _kind(dtype: DType) -> int:
    """The dtype's place in the order bool < integer < float < complex."""
    kinds = jnp.integer, jnp.floating, jnp.complexfloating
    return next((rank for rank, kind in enumerate(kinds, 1) if jnp.issubdtype(dtype, kind)), 0)


def _numbered(packed: PackedTree[Any]) -> Any:
    return jax.tree.unflatten(packed.structure, range(len(packed.shapes)))
