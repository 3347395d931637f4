"""From a checkpoint to a model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jax.sharding import Sharding

from .._core.errors import ShapeError, error_context
from .._run.arrays import Array, NumPyArray
from .checkpoints import UNREADABLE, Checkpoint
from .conversions import Planned
from .dtypes import are_equal, cast, kind_of
from .matching import Matching, Transfer
from .models import Leaf, Model, new_random_state, place, sharding_of
from .running import run


def load(matching: Matching, checkpoint: Checkpoint, model: Model) -> Any:
    unseeded = [leaf for leaf in model.random_state if leaf.is_abstract]
    shardings: dict[Leaf, Sharding | None] = {}
    for leaf in model.weights + unseeded:
        try:
            shardings[leaf] = sharding_of(leaf)
        except ShapeError as error:
            matching.wrong[leaf.key] = str(error)
    for leaf in matching.kept:
        if leaf.is_abstract:
            matching.wrong[leaf.key] = "it is not loaded, so `like` must hold a real array for it"
    ties = defaultdict(list)
    for transfer in matching.transfers:
        matching.wrong |= _wrong_dtypes(transfer, checkpoint)
        for leaf in transfer.leaves if transfer.is_tie else ():
            ties[leaf].append(transfer)
    matching.check()

    def load_one(transfer: Transfer) -> dict[Leaf, Array]:
        arrays = _converted(transfer, checkpoint)
        for leaf in transfer.leaves:
            for tie in ties.get(leaf, ()):
                if not are_equal(arrays[leaf], _converted(tie, checkpoint)[leaf]):
                    raise ShapeError(
                        f"{tie.keys[0]} is tied to {transfer.keys[0]}, since both are {leaf.key}, "
                        "but their values differ."
                    )
        name = ", ".join(transfer.keys[: len(transfer.rule.tensors)])
        return {
            leaf: place(cast(arrays.pop(leaf), leaf.value.dtype, name), leaf, shardings[leaf])
            for leaf in transfer.leaves
        }

    loaded = {x: new_random_state(x, number, shardings[x]) for number, x in enumerate(unseeded)}
    for arrays in run(load_one, [x for x in matching.transfers if not x.is_tie], "loading weights"):
        loaded |= arrays
    return model.with_arrays(loaded)


def _wrong_dtypes(transfer: Transfer, checkpoint: Checkpoint) -> dict[str, str]:
    wrong = {}
    for key in filter(checkpoint.entries.__contains__, transfer.keys):
        if (dtype := checkpoint.entries[key].dtype) is None:
            wrong[key] = UNREADABLE
        elif isinstance(transfer.conversion, Planned):  # A function may change the kind.
            for leaf in transfer.leaves:
                if kind_of(dtype) is not kind_of(wanted := leaf.value.dtype):
                    wrong[key] = (
                        f"a cast from {dtype} to {leaf.key}'s {wanted} would change its kind"
                    )
    return wrong


def _converted(transfer: Transfer, checkpoint: Checkpoint) -> dict[Leaf, NumPyArray]:
    widest = max((leaf.value.dtype for leaf in transfer.leaves), key=lambda dtype: dtype.itemsize)

    def read_alike(key: str) -> NumPyArray:
        return cast(checkpoint.read(key), widest, key)

    def read_widened(key: str) -> NumPyArray:
        """In bfloat16, `x + 1` would lose most of what a float32 model can keep."""
        x = checkpoint.read(key)
        is_narrow = kind_of(x.dtype) is kind_of(widest) and x.itemsize < widest.itemsize
        return cast(x, widest, key) if is_narrow else x

    arrays: Sequence[NumPyArray]
    if isinstance(transfer.conversion, Planned):
        are_alike = len({checkpoint.entries[key].dtype for key in transfer.keys}) == 1
        arrays = transfer.conversion.there(
            transfer.keys, checkpoint.read if are_alike else read_alike
        )
    else:
        with error_context(f"in the rule for {transfer.keys[0]}"):
            arrays = transfer.conversion.there(transfer.keys, read_widened)
    return dict(zip(transfer.leaves, arrays, strict=True))
