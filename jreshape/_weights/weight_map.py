"""The public class."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import jax
from jax.typing import DTypeLike

from .._core.errors import error_context
from .._core.stored import FORMAT, check_format
from .._run.arrays import NumPyArray
from . import loading, saving
from .checkpoints import Checkpoint, name_of, opened
from .files import as_destination, write_file
from .matching import Matching
from .models import Model
from .rule_list import RuleList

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
        self._rules = RuleList(rules, sizes)
        self._rules.warn_of_unreachable_rules()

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
            matching = Matching(self._rules, model.weights, source.entries)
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
        with self._saving(model, like) as (matching, source):
            tensors = saving.tensors_of(matching, source, dtype, copy=True)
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
            ShapeError: As for `state_dict`. Also if the file has tensors that a rule leaves out,
                and `like` does not supply them.
            OSError: If the file cannot be written.
        """
        destination = as_destination(path)
        with self._saving(model, like) as (matching, source):
            is_spread = saving.is_spread(matching)
            is_writer = not is_spread or jax.process_index() == 0
            pairs = saving.tensors_of(matching, source, dtype, copy=False)
            tensors = {key: x for key, x in pairs if is_writer}  # All processes help to gather.

        def write() -> None:
            saving.refuse_to_drop(self._rules, tensors, destination)
            write_file(tensors, source.metadata if source else {}, destination)

        if is_spread:
            saving.in_process_0(write, destination)
        else:
            write()

    @contextmanager
    def _saving(
        self, model: object, like: _Source | None
    ) -> Iterator[tuple[Matching, Checkpoint | None]]:
        call = "cannot save this model" + ("" if like is None else f" like {name_of(like)}")
        with error_context(call), nullcontext() if like is None else opened(like) as source:
            entries = source.entries if source else None
            yield Matching(self._rules, Model(model).weights, entries), source

    def __repr__(self) -> str:
        rules = "".join(f"    {rule.written!r},\n" for rule in self._rules.rules)
        sizes = "".join(f", {name}={size}" for name, size in self._rules.sizes)
        return f"WeightMap([\n{rules}]{sizes})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightMap) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.__getstate__()["rules"])

    def __getstate__(self) -> dict[str, Any]:
        rules = tuple(rule.written for rule in self._rules.rules)
        return {"format": FORMAT, "rules": rules, "sizes": dict(self._rules.sizes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"])
        self._rules = RuleList(state["rules"], state["sizes"])
