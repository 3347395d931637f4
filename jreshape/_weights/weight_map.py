"""The public class."""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._core.binding import as_named_sizes
from .._core.errors import PatternError, ShapeError, error_context
from .._core.parsing import did_you_mean, normalized
from .._core.stored import FORMAT, check_format
from .._run.arrays import NumPyArray
from . import loading, saving
from .checkpoints import name_of, opened
from .conversions import Pattern
from .dtypes import kind_of
from .files import as_destination, write_file
from .matching import Matching
from .models import Model
from .rules import Rule

_Model = TypeVar("_Model")
_Path: TypeAlias = str | os.PathLike[str]
_Source: TypeAlias = _Path | Mapping[str, object]


class WeightMap:
    """One list of rules that loads a checkpoint into a model, and saves the model back.

    A model's key is its leaf's path, joined with dots, and takes the first rule that fits it. In a
    key, `{name}` matches within one part and `{*name}` matches one or more parts. A field that the
    model's key lacks is stacked, in numeric order.

    Args:
        rules: Each is the checkpoint's key, the model's key and perhaps a pattern of `rearrange`,
            `split` or `concat`, or a pair of functions `(there, back)`. Either key may be a tuple
            of keys, or None to leave the other one out. A rule with the same model's key as an
            earlier one is a tie.
        **sizes: Sizes that the shapes do not tell. Each is used by the rules that name it.

    Raises:
        ShapeError: If a rule is malformed, a pattern has no inverse, or no rule names a size.

    >>> weights = jrs.WeightMap([("fc.{layer}.weight", "kernels", "out in -> layer in out")])
    >>> checkpoint = {f"fc.{layer}.weight": np.ones((3, 2), np.float32) for layer in range(4)}
    >>> model = weights.load(checkpoint, like={"kernels": jnp.zeros((4, 2, 3))})
    >>> weights.state_dict(model)["fc.3.weight"].shape
    (3, 2)
    """

    def __init__(self, rules: Iterable[Sequence[object]], **sizes: SupportsIndex) -> None:
        if isinstance(rules, Mapping | str) or not isinstance(rules, Iterable):
            hint = " For a dict of keys, pass its items()." * isinstance(rules, Mapping)
            raise ShapeError(f"WeightMap takes a list of rules, got {reprlib.repr(rules)}.{hint}")
        self._rules: list[Rule] = []
        for written in rules:
            with error_context(f"in the rule {written!r}"):
                self._rules.append(Rule(written))
        self._sizes = as_named_sizes(sizes)
        patterns = [x.conversion for x in self._rules if isinstance(x.conversion, Pattern)]
        names = {name for pattern in patterns for name in pattern.names}
        for name, size in self._sizes:
            if normalized(name) not in names:
                hint = did_you_mean(name, sorted(names))
                raise PatternError(f"{name}={size} names no axis of any rule.{hint}")

    def load(self, checkpoint: _Source, like: _Model) -> _Model:
        """A new model like `like`, with the checkpoint's weights.

        Args:
            checkpoint: A safetensors file, a folder of them, or a mapping of arrays or tensors.
            like: An NNX model or state, Linen's variables, an Equinox model or any pytree, real or
                abstract. It gives the dtypes and shardings, and is not changed.

        Raises:
            ShapeError: With every key that is unused, missing or of a wrong shape, before any
                tensor is read. Also if a file is bad, a cast overflows, or tied tensors differ.
            FileNotFoundError: If a file is missing.
        """
        with error_context(f"cannot load {name_of(checkpoint)}"), opened(checkpoint) as source:
            model = Model(like)
            matching = Matching(self._rules, self._sizes, model.weights, source.entries)
            return loading.load(matching, source, model)

    def state_dict(
        self, model: object, like: _Source | None = None, *, dtype: DTypeLike | None = None
    ) -> dict[str, NumPyArray]:
        """The model's weights under the checkpoint's keys, as new, contiguous NumPy arrays.

        Args:
            model: Anything that `load` returns.
            like: A checkpoint. It gives the sizes and the tensors that are not loaded, and every
                key and shape is checked against it.
            dtype: The dtype for the model's floating-point arrays. By default each keeps its own.

        Raises:
            ShapeError: With every key that does not fit. Also if a cast overflows, or a tensor
                that is not loaded would be saved stale.
            FileNotFoundError: If a file of `like` is missing.
        """
        with self._tensors(model, like, dtype, copy=True) as (_, tensors):
            return dict(sorted(tensors, key=lambda pair: pair[0]))

    def save(
        self,
        model: object,
        path: _Path,
        like: _Source | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        """Write `state_dict` to a safetensors file, which is replaced only once it is complete.

        If the model is sharded over several processes, each must call this, and process 0 writes.

        Args:
            model: Anything that `load` returns.
            path: The file to write. It may be the file of `like`.
            like: As for `state_dict`.
            dtype: As for `state_dict`.

        Raises:
            ShapeError: As for `state_dict`.
            OSError: If the file cannot be written.
        """
        destination = as_destination(path)
        with self._tensors(model, like, dtype, copy=False) as (matching, pairs):
            is_spread = saving.is_spread(matching)
            is_writer = not is_spread or jax.process_index() == 0
            tensors = {key: x for key, x in pairs if is_writer}  # All processes help to gather.
        (saving.write_in_process_0 if is_spread else write_file)(tensors, destination)

    @contextmanager
    def _tensors(
        self, model: object, like: _Source | None, dtype: DTypeLike | None, copy: bool
    ) -> Iterator[tuple[Matching, Iterator[tuple[str, NumPyArray]]]]:
        call = "cannot save this model" + ("" if like is None else f" like {name_of(like)}")
        with error_context(call), nullcontext() if like is None else opened(like) as source:
            entries = source.entries if source else None
            matching = Matching(self._rules, self._sizes, Model(model).weights, entries)
            yield matching, saving.tensors_of(matching, source, _as_floating(dtype), copy)

    def __repr__(self) -> str:
        rules = "".join(f"    {rule.written!r},\n" for rule in self._rules)
        sizes = "".join(f", {name}={size}" for name, size in self._sizes)
        return f"WeightMap([\n{rules}]{sizes})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightMap) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(tuple(rule.written for rule in self._rules))

    def __getstate__(self) -> dict[str, Any]:
        rules = tuple(rule.written for rule in self._rules)
        return {"format": FORMAT, "rules": rules, "sizes": dict(self._sizes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"])
        WeightMap.__init__(self, state["rules"], **state["sizes"])


def _as_floating(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        if kind_of(floating := np.dtype(dtype)) is jnp.floating:
            return floating
    except TypeError:
        pass
    raise ShapeError(
        f"dtype must be a floating-point dtype of JAX or NumPy, since a cast may not change an "
        f"array's kind; got {dtype!r}."
    )
