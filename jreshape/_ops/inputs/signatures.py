"""Type-checker overloads for functions that take an array or pytree, and return the same kind."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

import jax

from ..._run.arrays import Array, NumPyArray

Options = ParamSpec("Options")
Tree = TypeVar("Tree")

Numbers: TypeAlias = Sequence["complex | Numbers"]


class ArrayFunction(Protocol[Options]):
    """A function of an array or a pytree. A list is stacked, so it returns its items' type."""

    @overload
    def __call__(self, x: jax.Array, /, *a: Options.args, **k: Options.kwargs) -> jax.Array: ...
    @overload
    def __call__(self, x: NumPyArray, /, *a: Options.args, **k: Options.kwargs) -> NumPyArray: ...
    @overload
    def __call__(
        self, x: list[jax.Array], /, *a: Options.args, **k: Options.kwargs
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, x: list[NumPyArray], /, *a: Options.args, **k: Options.kwargs
    ) -> NumPyArray: ...
    @overload
    def __call__(self, x: list[Array], /, *a: Options.args, **k: Options.kwargs) -> Array: ...
    @overload
    def __call__(self, x: complex, /, *a: Options.args, **k: Options.kwargs) -> jax.Array: ...
    @overload
    def __call__(self, x: Numbers, /, *a: Options.args, **k: Options.kwargs) -> NumPyArray: ...
    @overload
    def __call__(self, x: list[Tree], /, *a: Options.args, **k: Options.kwargs) -> Tree: ...
    @overload
    def __call__(self, x: Tree, /, *a: Options.args, **k: Options.kwargs) -> Tree: ...


def array_function(
    function: Callable[Concatenate[Any, Options], Any],
) -> ArrayFunction[Options]:
    """Give a function the overloads above. Nothing changes at run time."""
    return cast(ArrayFunction[Options], function)


def array_method(method: Callable[Concatenate[Any, Any, Options], Any]) -> ArrayFunction[Options]:
    """`array_function` for a method."""
    return cast(ArrayFunction[Options], method)
