"""Each condition of `check_flow` as probes: positions to change, and positions that must stay."""

from itertools import product
from typing import NamedTuple

import numpy as np

from .._audit.reading.naming import Named
from .._core.arguments import Sizes
from .._core.errors import ShapeError
from .._core.parsing import did_you_mean, normalized
from .._ops.inputs.host_arrays import to_host
from .._run.arrays import NumPyArray
from .operands import Operand

# Up to this length, `causal` cuts the axis between every two neighbours.
MAX_EXHAUSTIVE_LENGTH = 128


class Condition(NamedTuple):
    """No position that is True in one of `probes` may affect a position that is False in it."""

    title: str
    names: tuple[str, ...]
    shape: Sizes
    probes: list[NumPyArray]
    needs: str = "It needs at least two real positions along that axis."
    coverage: str = "every pair of positions"

    def watches(self, result: Operand) -> bool:
        """Padding must reach no result. The rest compare positions, which a result may lack."""
        return self.title == "real" or result.has(self.names)

    def check_axes(self, inputs: list[Operand], results: list[Operand]) -> None:
        listed = " and ".join(f"`{name}`" for name in self.names)
        if not any(x.has(self.names) for x in inputs):
            raise ShapeError(f"{self.title} needs {listed} on one operand of x in the pattern.")
        if not any(map(self.watches, results)):
            raise ShapeError(
                f"{self.title} compares positions along {listed}, which the result lacks. Check "
                "the values from before that axis is reduced."
            )
        sizes = zip(self.names, self.shape, strict=True)
        for operand, (name, size) in product(inputs + results, sizes):
            if operand.sizes.get(name, size) != size:
                raise ShapeError(
                    f"{self.title} has {size} positions along `{name}`, but {operand.label} has "
                    f"{operand.sizes[name]}. Write a resized axis as a group, as in `({name} p)`, "
                    "or give it another name."
                )


def apart(name: str, inputs: list[Operand]) -> Condition:
    title = f"apart={name!r}"
    length = _size(title, name, inputs)
    return Condition(title, (name,), (length,), _separating(np.arange(length)))


def causal(name: str, inputs: list[Operand], random: np.random.Generator) -> Condition:
    """Cut the axis in two, change all that comes after the cut, and watch all before it."""
    title = f"causal={name!r}"
    length = _size(title, name, inputs)
    positions, whole = np.arange(length), Condition(title, (name,), (length,), [])
    if length <= MAX_EXHAUSTIVE_LENGTH:
        return whole._replace(probes=[positions >= cut for cut in range(1, length)])
    # A power of two falls on the borders of chunks and blocks, where kernels go wrong.
    stride = 1 << ((length - 1) // MAX_EXHAUSTIVE_LENGTH).bit_length()
    cuts = {1, length - 1, *range(stride, length, stride), *random.integers(1, length, 32)}
    return whole._replace(
        probes=[positions >= cut for cut in sorted(cuts)],
        coverage=f"sampled {len(cuts)} of {length - 1} cuts (the ends, the multiples of {stride} "
        f"and random ones), which cover every pair of positions at least {stride} apart",
    )


def segments(ids: object) -> Condition:
    values, names = _labels("segments", ids)
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    needs = "It needs at least two different ids at real positions."
    return Condition("segments", names, values.shape, _separating(ranks), needs)


def real(mask: object) -> Condition:
    values, names = _labels("real", mask)
    if not np.isin(values, (0, 1)).all():
        raise ShapeError("real must hold only True and False, or 1 and 0. Pass ids != 0, say.")
    needs = "It needs a mask with both True and False."
    if values.all() or not values.any():
        raise ShapeError(f"real cannot fail here. {needs}")
    return Condition("real", names, values.shape, [values == 0], needs)


def axis_names(option: str, names: object) -> list[str]:
    """The names that `apart` or `causal` was given."""
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        names = " ".join(names)
    if not isinstance(names, str | None):
        raise ShapeError(f'{option} takes names of axes, such as "t", got {names!r}.')
    return normalized(names or "").split()


def _separating(ranks: NumPyArray) -> list[NumPyArray]:
    """Two different ranks differ in some bit, so two probes for each bit cover every pair."""
    bits = range(int(ranks.max(initial=0)).bit_length())
    return [(ranks >> bit) & 1 == value for bit in bits for value in (1, 0)]


def _size(title: str, name: str, inputs: list[Operand]) -> int:
    for operand in inputs:
        if name in operand.sizes:
            return operand.sizes[name]
    hint = did_you_mean(name, (other for operand in inputs for other in operand.names))
    raise ShapeError(f"{title}: `{name}` is no axis of x in the pattern.{hint}")


def _labels(title: str, given: object) -> tuple[NumPyArray, tuple[str, ...]]:
    """The values of a `named` array and its names, without the axes that only broadcast."""
    if not isinstance(given, Named):
        raise ShapeError(f'{title} needs names for its axes, as in jrs.named(array, "b t").')
    values = to_host(given.array)
    axes = [(name, size) for name, size in zip(given.names, values.shape, strict=True) if size != 1]
    names = tuple(normalized(name) for name, _ in axes)
    if "" in names or len(set(names)) < len(names):
        raise ShapeError(f"{title} needs a different name for each axis, got {given.names}.")
    return values.squeeze(), names
