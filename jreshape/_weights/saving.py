"""From a model back to a checkpoint."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._core.errors import ShapeError
from .._ops.inputs.host_arrays import to_host
from .._run.arrays import NumPyArray
from .checkpoints import Checkpoint, opened
from .dtypes import are_equal, cast, contiguous, kind_of, widest
from .matching import Matching, Transfer
from .patterns import Planned
from .rule_list import RuleList
from .running import run


def tensors_of(
    matching: Matching, like: Checkpoint | None, dtype: DTypeLike | None, copy: bool
) -> Iterator[tuple[str, NumPyArray]]:
    """Each key with its contiguous tensor. Without `copy` that may be a view of the model."""
    floating, problems = _as_floating(dtype), matching.problems
    for leaf in (leaf for transfer in matching.transfers for leaf in transfer.leaves):
        if leaf.is_abstract:
            problems.wrong[leaf.key] = "it is abstract, and has no values to save"
    if like:
        problems.wrong |= like.unreadable(matching.skipped)
    problems.raise_if_any()
    if like:  # This reads tensors, so it waits until the keys fit.
        problems.wrong |= _stale_ties(matching, like)
        problems.raise_if_any()

    def save_one(transfer: Transfer) -> list[tuple[str, NumPyArray]]:
        tensors = zip(transfer.keys, _converted(transfer, like, floating), strict=True)
        return [(key, contiguous(x, copy)) for key, x in tensors]

    # Processes must gather their arrays in one order.
    for pairs in run(save_one, matching.transfers, "saving weights", not is_spread(matching)):
        yield from pairs
    if like:
        yield from ((key, contiguous(like.read(key))) for key in matching.skipped)


def _as_floating(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    with suppress(TypeError):
        if kind_of(floating := np.dtype(dtype)) is jnp.floating:
            return floating
    raise ShapeError(
        f"dtype must be a floating-point dtype of JAX or NumPy, since a cast may not change an "
        f"array's kind; got {dtype!r}."
    )


def _converted(
    transfer: Transfer, like: Checkpoint | None, floating: np.dtype[Any] | None
) -> Iterable[NumPyArray]:
    arrays, keys = [to_host(leaf.value) for leaf in transfer.leaves], transfer.keys
    wanted = widest(x.dtype for x in arrays)
    if floating is not None and kind_of(wanted) is jnp.floating:
        wanted = floating
    if isinstance(transfer.conversion, Planned):
        return transfer.conversion.back([cast(x, wanted, keys[0]) for x in arrays])
    shapes = [like.entries[key].shape if like else None for key in keys]
    tensors = transfer.conversion.back(keys, arrays, shapes)
    return [  # A function may change the kind, as one that quantizes does.
        cast(x, wanted, key) if kind_of(x.dtype) is kind_of(wanted) else x
        for key, x in zip(keys, tensors, strict=True)
    ]


def _stale_ties(matching: Matching, like: Checkpoint) -> dict[str, str]:
    """The matrices that are not loaded, and equal one that is. Each has its remedy."""

    def sample(x: NumPyArray) -> tuple[object, ...]:
        """Equal tensors have equal samples, so few pairs are compared, and few are held."""
        return x.shape, x.reshape(-1)[:: x.size // 64 + 1].astype(complex).tobytes()

    loaded = {key: transfer for transfer in matching.transfers for key in transfer.keys}
    shapes = {like.entries[key].shape for key in loaded}
    suspects = defaultdict(list)
    for key in matching.skipped:
        if len(shape := like.entries[key].shape) >= 2 and 0 not in shape and shape in shapes:
            suspects[sample(like.read(key))].append(key)
    suspect_shapes, stale = {shape for shape, _ in suspects}, {}
    for twin, transfer in loaded.items():
        if like.entries[twin].shape in suspect_shapes and not like.entries[twin].problem:
            tensor = like.read(twin)
            for key in suspects.get(sample(tensor), ()):
                if key not in stale and are_equal(tensor, like.read(key)):
                    stale[key] = (
                        f"it is not loaded, and in `like` it equals {twin}, so it would be saved "
                        f"stale. {_remedy(key, transfer)}"
                    )
    return stale


def _remedy(key: str, twin: Transfer) -> str:
    if len(twin.keys) > 1 or len(twin.leaves) > 1:
        return f"Tie them with a rule like {twin.rule.written}"
    rule = key, twin.leaves[0].key, *twin.rule.written[2:]
    return f"Tie them with the rule {rule}".replace("'", '"')


def is_spread(matching: Matching) -> bool:
    """Whether this process needs others to see the model's arrays."""
    return any(
        isinstance(x := leaf.value, jax.Array)
        and not (x.is_fully_addressable or x.is_fully_replicated)
        for transfer in matching.transfers
        for leaf in transfer.leaves
    )


def refuse_to_drop(rules: RuleList, saved: Container[str], path: Path) -> None:
    """Saved over its source without `like`, a model would destroy what it never loaded."""
    try:
        with opened(path) as old:
            dropped = [key for key in old.entries if key not in saved and rules.leaves_out(key)]
    except (ShapeError, OSError):  # There is no checkpoint there.
        return
    if dropped:
        raise ShapeError(
            f"{path} has tensors that are not loaded, and this would drop them: "
            f"{reprlib.repr(dropped)}. Pass like={str(path)!r} to keep them, or remove the file."
        )


def in_process_0(write: Callable[[], None], path: Path) -> None:
    """The other processes wait for the file, and raise if it could not be written."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    is_written = False
    try:
        if jax.process_index() == 0:
            write()
            is_written = True
    finally:
        is_written = bool(broadcast_one_to_all(np.int32(is_written)))
    if not is_written:
        raise OSError(f"process 0 could not write {path}.")
