"""Which positions may affect which, and the probes that test it.

`apart`, `causal`, `segments`, `real` and `allowed` each give sets of positions to change, and a
rule for what a set may reach. All that it may not reach is watched.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ..._audit.reading.naming import Named
from ..._core.arguments import Sizes
from ..._core.errors import ShapeError
from ..._core.parsing import did_you_mean, normalized
from ..._ops.inputs.host_arrays import to_host
from ..._run.arrays import NumPyArray
from .operands import Operand, renamed_axis_hint

# Up to this length, every position of an axis gets a probe of its own.
MAX_EXHAUSTIVE_LENGTH = 128
_EVERY_PAIR = "every pair of positions"


class Probe(NamedTuple):
    """The positions of the input to change, and those of the result to watch."""

    changed: NumPyArray
    watched: NumPyArray


class Condition(NamedTuple):
    """One condition on the axes `names`. `needs` says what it takes for it to be able to fail."""

    title: str
    names: tuple[str, ...]
    input_shape: Sizes
    result_shape: Sizes
    probes: list[Probe]
    needs: str = "It needs at least two real positions along that axis."
    coverage: str = _EVERY_PAIR

    def watches(self, result: Operand) -> bool:
        """Padding must reach no result. The others compare positions, which a result may lack."""
        return self.title == "real" or result.has(self.names)

    def check_axes(self, inputs: list[Operand], results: list[Operand]) -> None:
        listed = " and ".join(f"`{name}`" for name in self.names)
        if not any(x.has(self.names) for x in inputs):
            raise ShapeError(f"{self.title} needs {listed} on one operand of x in the pattern.")
        if not any(map(self.watches, results)):
            hints = (renamed_axis_hint(name, inputs, results) for name in self.names)
            raise ShapeError(
                f"{self.title} compares positions along {listed}, which the result lacks."
                + ("".join(hints) or " Check the values from before that axis is reduced.")
            )
        for side, shape in ((inputs, self.input_shape), (results, self.result_shape)):
            for operand, (name, size) in product(side, zip(self.names, shape, strict=True)):
                if operand.sizes.get(name, size) != size:
                    raise ShapeError(
                        f"{self.title} has {size} positions along `{name}`, but {operand.label} "
                        f"has {operand.sizes[name]}. Write a resized axis as a group, as in "
                        f"`({name} p)`, or give it another name."
                    )


class Labels(NamedTuple):
    """A `named` array of ids or a mask, without the axes that only broadcast."""

    values: NumPyArray
    names: tuple[str, ...]

    @classmethod
    def of(cls, title: str, given: object) -> "Labels":
        if not isinstance(given, Named):
            raise ShapeError(f'{title} needs names for its axes, as in jrs.named(array, "b t").')
        values = to_host(given.array)
        axes = zip(given.names, values.shape, strict=True)
        names = tuple(normalized(name) for name, size in axes if size != 1)
        if "" in names or len(set(names)) < len(names):
            raise ShapeError(f"{title} needs a different name for each axis, got {given.names}.")
        return cls(values.squeeze(), names)


def _probes(
    changes: Iterable[NumPyArray], may_reach: Callable[[NumPyArray], NumPyArray]
) -> list[Probe]:
    return [Probe(changed, ~may_reach(changed)) for changed in changes]


def apart(name: str, inputs: list[Operand]) -> Condition:
    title = f"apart={name!r}"
    shape = (size_of(title, name, inputs),)
    probes = _probes(_against_the_rest(np.arange(*shape)), lambda changed: changed)
    return Condition(title, (name,), shape, shape, probes)


def causal(name: str, inputs: list[Operand], random: np.random.Generator) -> Condition:
    """Cut the axis in two, change all that comes after the cut, and watch all before it."""
    title = f"causal={name!r}"
    length = size_of(title, name, inputs)
    cuts, stride = _sampled(length, random)
    cuts = cuts[cuts > 0]
    probes = _probes((np.arange(length) >= cut for cut in cuts), np.logical_or.accumulate)
    coverage = (
        f"sampled {len(cuts)} of {length - 1} cuts (the ends, the multiples of {stride} and random "
        f"ones), which cover every pair of positions at least {stride} apart"
    )
    whole = Condition(title, (name,), (length,), (length,), probes)
    return whole._replace(coverage=coverage) if stride > 1 else whole


def segments(ids: Labels) -> Condition:
    values, names = ids
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    probes = _probes(_against_the_rest(ranks), lambda changed: np.isin(ranks, ranks[changed]))
    needs = "It needs at least two different ids at real positions."
    return Condition("segments", names, values.shape, values.shape, probes, needs)


def real(mask: Labels) -> Condition:
    values, names = mask
    if not np.isin(values, (0, 1)).all():
        raise ShapeError("real must hold only True and False, or 1 and 0. Pass ids != 0, say.")
    needs = "It needs a mask with both True and False."
    if values.all() or not values.any():
        raise ShapeError(f"real cannot fail here. {needs}")
    probes = _probes([values == 0], lambda changed: changed)
    return Condition("real", names, values.shape, values.shape, probes, needs)


def allowed(name: str, mask: NumPyArray, random: np.random.Generator) -> Condition:
    """Each probe changes one input position, and all others that may reach no more than it does."""
    columns, stride = _sampled(mask.shape[1], random)
    changes = [np.asarray(~mask[~mask[:, column]].any(0)) for column in columns]
    if stride > 1:
        blocks = np.arange(mask.shape[1]) // stride
        changes += [blocks == block for block in range(blocks[-1] + 1)]
    distinct = {changed.tobytes(): changed for changed in changes}.values()
    probes = _probes(distinct, lambda changed: np.asarray(mask[:, changed].any(1)))
    needs = "It needs a False between two real positions."
    coverage = _EVERY_PAIR
    if stride > 1:
        coverage = (
            f"sampled {len(columns)} of {mask.shape[1]} inputs alone, and all in blocks of {stride}"
        )
    return Condition(
        f"allowed[{name!r}]", (name,), mask.shape[1:], mask.shape[:1], probes, needs, coverage
    )


def required(name: str, mask: NumPyArray, random: np.random.Generator) -> Condition:
    """Each probe changes one input position, and watches those that it must affect."""
    columns, stride = _sampled(mask.shape[1], random)
    probes = [Probe(np.arange(mask.shape[1]) == column, mask[:, column]) for column in columns]
    needs = "It needs a True between two real positions."
    coverage = _EVERY_PAIR if stride == 1 else f"sampled {len(columns)} of {mask.shape[1]} inputs"
    return Condition(
        f"required[{name!r}]", (name,), mask.shape[1:], mask.shape[:1], probes, needs, coverage
    )


def pair_masks(option: str, given: object, inputs: list[Operand]) -> dict[str, NumPyArray]:
    """What `allowed` or `required` was given, as a matrix of booleans for each name."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ShapeError(f'{option} takes a mask for each axis, as in {option}={{"t": mask}}.')
    masks = {}
    for written, array in given.items():
        name, mask = normalized(written).strip(), to_host(getattr(array, "array", array))
        title = f"{option}[{name!r}]"
        size_of(title, name, inputs)
        if mask.ndim < 2 or mask.size != mask.shape[-2] * mask.shape[-1]:
            raise ShapeError(
                f"{title} must be one matrix, whose [i, j] is for the result's position i and the "
                f"input's j. It has shape {mask.shape}. For what differs between examples, use "
                "segments= and real=."
            )
        if not np.isin(mask, (0, 1)).all():
            raise ShapeError(f"{title} must hold only True and False. For a bias, pass bias == 0.")
        masks[name] = mask.reshape(mask.shape[-2:]) != 0
    return masks


def refuse_contradictions(
    required: dict[str, NumPyArray], allowed: dict[str, NumPyArray], causal: list[str]
) -> None:
    for name, mask in required.items():
        limits = {"causal": np.tril(np.ones_like(mask))} if name in causal else {}
        limits |= {"allowed": allowed[name]} if name in allowed else {}
        for option, limit in limits.items():
            if limit.shape == mask.shape and (mask & ~limit).any():
                i, j = np.argwhere(mask & ~limit)[0]
                raise ShapeError(
                    f"required[{name!r}] has the pair [{i}, {j}], which {option} forbids. In "
                    "mask[i, j], i is the result's position and j the input's."
                )


def axis_names(option: str, names: object) -> list[str]:
    """The names that `apart`, `causal` or `unordered` was given."""
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        names = " ".join(names)
    if not isinstance(names, str | None):
        raise ShapeError(f'{option} takes names of axes, such as "t", got {names!r}.')
    return normalized(names or "").split()


def separating(ranks: NumPyArray) -> list[NumPyArray]:
    """Two different ranks differ in some bit, so two sets for each bit separate every pair."""
    bits = range(int(ranks.max(initial=0)).bit_length())
    return [(ranks >> bit) & 1 == value for bit in bits for value in (1, 0)]


def _against_the_rest(ranks: NumPyArray) -> list[NumPyArray]:
    """Beside the halves, all but the first or the last, since it takes many to fill a capacity."""
    last = ranks.max(initial=0)
    return separating(ranks) + ([ranks != last, ranks != 0] if last > 1 else [])


def size_of(title: str, name: str, inputs: list[Operand]) -> int:
    for operand in inputs:
        if name in operand.sizes:
            return operand.sizes[name]
    hint = did_you_mean(name, (other for operand in inputs for other in operand.names))
    raise ShapeError(f"{title}: `{name}` is no axis of x in the pattern.{hint}")


def _sampled(length: int, random: np.random.Generator) -> tuple[NumPyArray, int]:
    """All positions of a short axis. Of a long one, the ends, a stride's multiples and others."""
    if length <= MAX_EXHAUSTIVE_LENGTH:
        return np.arange(length), 1
    # A power of two falls on the borders of chunks and blocks, where kernels go wrong.
    stride = 1 << ((length - 1) // MAX_EXHAUSTIVE_LENGTH).bit_length()
    chosen = [1, length - 1, *range(0, length, stride), *random.integers(1, length, 32)]
    return np.unique(chosen), stride
