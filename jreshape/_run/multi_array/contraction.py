"""Running an einsum, in NumPy and in JAX."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax.sharding import NamedSharding

from ..._core.arguments import Sizes
from ..._core.multi_array.program import Contraction, MultiArrayProgram
from ..._core.provenance import ScopeName
from ..._core.sharding import reshape_layout
from ..arrays import NumPyArray, refuse_masked
from ..dtypes import DType, accumulator, refuse_keys
from ..placement import (
    OutSharding,
    common_layout,
    conflict,
    explicit_sharding,
    laid_out,
    layout_of,
    resolve,
    restricted,
    summed_over_devices,
    with_layout,
)
from .steps import StepsRunner

LEAST_WORK_FOR_BLAS = 2**14  # multiplications; below this, finding a path costs more than it saves
_MOST_IN_ONE_CALL = 31  # operands or labels, within NumPy's limits


def numpy_contraction(operation: Contraction) -> Callable[[list[Any]], list[Any]]:
    return partial(_contract_numpy, operation)


def _contract_numpy(operation: Contraction, parts: list[NumPyArray]) -> list[NumPyArray]:
    for x in parts:
        refuse_masked(x, "einsum")
    dtype, wide = _numpy_dtypes(operation.result_type, *[x.dtype for x in parts])
    shapes, path, result_shape = _numpy_path(operation, tuple([x.shape for x in parts]))
    parts = [np.asarray(x, wide).reshape(shape) for x, shape in zip(parts, shapes, strict=True)]
    for positions, subscripts, by_blas in path:
        parts.append(np.einsum(subscripts, *[parts.pop(i) for i in positions], optimize=by_blas))
    return [np.asarray(parts[0], dtype).reshape(result_shape)]


@lru_cache(maxsize=256)
def _numpy_dtypes(result_type: DType | None, *dtypes: DType) -> tuple[DType, DType]:
    """The result's dtype, and one to compute in, so that no operand is summed in a narrow dtype."""
    dtype = np.result_type(*dtypes) if result_type is None else result_type
    return dtype, np.result_type(*map(accumulator, {dtype, *dtypes}))


@lru_cache(maxsize=256)
def _numpy_path(
    operation: Contraction, shapes: tuple[Sizes, ...]
) -> tuple[list[Sizes], list[tuple[Sequence[int], str, bool]], Sizes]:
    """The shapes without axes of size 1, the calls of `numpy.einsum`, and the result's shape."""
    pairs = zip(operation.operands, shapes, strict=True)
    sizes = {label: size for pair in pairs for label, size in zip(*pair, strict=True)}
    *operands, result = (
        [label for label in labels if sizes[label] != 1]
        for labels in (*operation.operands, operation.result)
    )
    squeezed = [tuple(sizes[label] for label in labels) for labels in operands]
    result_shape = tuple(sizes[label] for label in operation.result)
    is_small = prod(sizes.values()) < LEAST_WORK_FOR_BLAS
    if is_small and max(len(operands), len(sizes)) <= _MOST_IN_ONE_CALL:
        return squeezed, [([0] * len(operands), _subscripts(operands, result), False)], result_shape
    _, found = opt_einsum.contract_path(_subscripts(operands, result), *squeezed, shapes=True)
    path = [
        (positions, opt_einsum.parser.convert_to_valid_einsum_chars(subscripts), len(positions) > 1)
        for positions, _, subscripts, *_ in found.contraction_list
    ]
    return squeezed, path, result_shape


def contract_jax(
    program: MultiArrayProgram,
    before: Sequence[StepsRunner],
    after: Sequence[StepsRunner],
    out_sharding: OutSharding,
    operands: Sequence[jax.Array],
) -> list[Any]:
    operation = program.operation
    assert isinstance(operation, Contraction)
    for x in operands:
        refuse_keys(x.dtype)
    wanted = resolve(out_sharding, program.output_shapes[0], *operands)
    with jax.named_scope(ScopeName.of(program.provenance)):
        parts = [runner(summed_over_devices(x)) for runner, x in zip(before, operands, strict=True)]
        sharding = _result_sharding(program, operation, parts, wanted)
        contract = partial(
            jnp.einsum,
            _subscripts(operation.operands, operation.result),
            precision=operation.precision,
            preferred_element_type=operation.result_type,
        )
        if sharding and any(len(set(labels)) < len(labels) for labels in operation.operands):
            # JAX cannot type the mask with which it takes the diagonal of a sharded array.
            axes = sharding.mesh.explicit_axes
            result = jax.sharding.auto_axes(contract, axes=axes, out_sharding=sharding)(*parts)
        else:
            result = contract(*parts, out_sharding=sharding)
        return [after[0](result, wanted)]


def _result_sharding(
    program: MultiArrayProgram,
    operation: Contraction,
    parts: Sequence[Any],
    wanted: NamedSharding | None,
) -> NamedSharding | None:
    """The sharding of the result before its factors are merged into axes.

    Without `wanted`, each factor keeps its operands' sharding, so the only communication is a sum.
    If that is impossible, this raises.
    """
    apart, merged = program.results[0][0].input_shape, program.output_shapes[0]
    if wanted and wanted.mesh.explicit_axes:
        wanted = restricted(wanted, wanted.mesh.explicit_axes)
        layout, _ = reshape_layout(merged, layout_of(wanted), apart, wanted.mesh.shape)
        return with_layout(wanted, layout)
    if not (on_mesh := next(filter(None, map(explicit_sharding, parts)), None)):
        return None
    homes, is_free = common_layout(parts, operation.operands)
    sharding = laid_out(on_mesh, homes, operation.result)
    if is_free:
        return sharding
    layout, _ = reshape_layout(apart, layout_of(sharding), merged, sharding.mesh.shape)
    fix = (
        f"Pass out_sharding={with_layout(sharding, layout).spec!r} (or another spec) to ask for it."
    )
    raise conflict(program.description, parts, fix)


def _subscripts(operands: Sequence[Sequence[str]], result: Sequence[str]) -> str:
    every = dict.fromkeys(label for labels in operands for label in labels)
    letters = {label: opt_einsum.get_symbol(number) for number, label in enumerate(every)}
    *inputs, output = ("".join(map(letters.get, labels)) for labels in (*operands, result))  # type: ignore[arg-type]
    return f"{','.join(inputs)}->{output}"
