"""From a checkpoint to a model."""

from collections import defaultdict
from typing import Any

from jax.sharding import Sharding

from .._core.errors import ShapeError
from .._run.arrays import Array, NumPyArray
from .checkpoints import Checkpoint
from .dtypes import are_equal, cast, kind_of, widest
from .matching import Matching, Transfer
from .models import Leaf, Model, new_random_state, place, sharding_of
from .patterns import Planned
from .running import run


def load(matching: Matching, checkpoint: Checkpoint, model: Model) -> Any:
    wrong = matching.problems.wrong
    unseeded = [leaf for leaf in model.random_state if leaf.is_abstract]
    shardings: dict[Leaf, Sharding | None] = {}
    for leaf in model.weights + unseeded:
        try:
            shardings[leaf] = sharding_of(leaf)
        except ShapeError as error:
            wrong[leaf.key] = str(error)
    for leaf in matching.kept:
        if leaf.is_abstract:
            wrong[leaf.key] = "it is not loaded, so `like` must hold a real array for it"
    ties = defaultdict(list)
    for transfer in matching.transfers:
        wrong |= _changes_of_kind(transfer, checkpoint) | checkpoint.unreadable(transfer.keys)
        for leaf in transfer.leaves if transfer.is_tie else ():
            ties[leaf].append(transfer)
    matching.problems.raise_if_any()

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


def _changes_of_kind(transfer: Transfer, checkpoint: Checkpoint) -> dict[str, str]:
    if not isinstance(transfer.conversion, Planned):
        return {}  # A function may change the kind.
    return {
        key: f"a cast from {dtype} to {leaf.key}'s {leaf.value.dtype} would change its kind"
        for key in transfer.keys
        if key in checkpoint.entries and (dtype := checkpoint.entries[key].dtype) is not None
        for leaf in transfer.leaves
        if kind_of(dtype) is not kind_of(leaf.value.dtype)
    }


def _converted(transfer: Transfer, checkpoint: Checkpoint) -> dict[Leaf, NumPyArray]:
    dtype = widest(leaf.value.dtype for leaf in transfer.leaves)
    is_mixed = len({checkpoint.entries[key].dtype for key in transfer.keys}) > 1

    def read(key: str) -> NumPyArray:
        x = checkpoint.read(key)
        if isinstance(transfer.conversion, Planned):  # What it joins needs one dtype.
            casts_first = is_mixed
        else:  # In bfloat16, `x + 1` would lose most of what a float32 model can keep.
            casts_first = kind_of(x.dtype) is kind_of(dtype) and x.itemsize < dtype.itemsize
        return cast(x, dtype, key) if casts_first else x

    return dict(zip(transfer.leaves, transfer.conversion.there(transfer.keys, read), strict=True))
