"""From a model back to a checkpoint."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.errors import error_context
from .._ops.inputs.host_arrays import to_host
from .._run.arrays import NumPyArray
from .checkpoints import UNREADABLE, Checkpoint
from .conversions import Planned
from .dtypes import are_equal, cast, contiguous, kind_of
from .files import write_file
from .matching import Matching, Transfer
from .running import run


def tensors_of(
    matching: Matching, like: Checkpoint | None, dtype: np.dtype[Any] | None, copy: bool
) -> Iterator[tuple[str, NumPyArray]]:
    """Each key with its contiguous tensor. Without `copy` that may be a view of the model."""
    for leaf in (leaf for transfer in matching.transfers for leaf in transfer.leaves):
        if leaf.is_abstract:
            matching.wrong[leaf.key] = "it is abstract, and has no values to save"
    if like:
        matching.wrong |= {
            key: UNREADABLE for key in matching.skipped if like.entries[key].dtype is None
        }
    matching.check()
    if like:
        matching.wrong |= _stale_ties(matching, like)
        matching.check()

    def save_one(transfer: Transfer) -> list[tuple[str, NumPyArray]]:
        tensors = zip(transfer.keys, _converted(transfer, dtype), strict=True)
        return [(key, contiguous(x, copy)) for key, x in tensors]

    # Processes must gather their arrays in one order.
    for pairs in run(save_one, matching.transfers, "saving weights", not is_spread(matching)):
        yield from pairs
    if like:
        yield from ((key, contiguous(like.read(key))) for key in matching.skipped)


def _converted(transfer: Transfer, dtype: np.dtype[Any] | None) -> list[NumPyArray]:
    arrays = [to_host(leaf.value) for leaf in transfer.leaves]
    own = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
    if any(x.dtype != own and x.itemsize == own.itemsize == 2 for x in arrays):
        own = np.dtype(np.float32) if kind_of(own) is jnp.floating else own  # bfloat16 and float16
    wanted = own if dtype is None or kind_of(own) is not jnp.floating else dtype
    if isinstance(transfer.conversion, Planned):
        return list(transfer.conversion.back([cast(x, wanted, transfer.keys[0]) for x in arrays]))
    with error_context(f"in the rule for {transfer.keys[0]}"):
        tensors = list(transfer.conversion.back(arrays))
    return [  # A function may change the kind, as one that quantizes does.
        cast(x, wanted, key) if kind_of(x.dtype) is kind_of(wanted) else x
        for key, x in zip(transfer.keys, tensors, strict=True)
    ]


def _stale_ties(matching: Matching, like: Checkpoint) -> dict[str, str]:
    """The matrices that are not loaded, and equal one that is. Each has its remedy."""

    def sample(x: NumPyArray) -> tuple[object, ...]:
        return x.shape, x.reshape(-1)[:: x.size // 64 + 1].astype(complex).tobytes()

    loaded = {key: transfer for transfer in matching.transfers for key in transfer.keys}
    shapes = {like.entries[key].shape for key in loaded}
    suspects = defaultdict(list)
    for key in matching.skipped:
        if len(shape := like.entries[key].shape) >= 2 and 0 not in shape and shape in shapes:
            suspects[sample(like.read(key))].append(key)
    suspect_shapes, stale = {shape for shape, _ in suspects}, {}
    for twin, transfer in loaded.items():
        if like.entries[twin].shape in suspect_shapes and like.entries[twin].dtype is not None:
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


def write_in_process_0(tensors: dict[str, NumPyArray], path: Path) -> None:
    """The other processes wait for the file, and raise if it could not be written."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    is_written = False
    try:
        if jax.process_index() == 0:
            write_file(tensors, path)
            is_written = True
    finally:
        is_written = bool(broadcast_one_to_all(np.int32(is_written)))
    if not is_written:
        raise OSError(f"process 0 could not write {path}.")
