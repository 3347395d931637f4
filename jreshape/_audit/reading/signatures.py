"""How the axes of each primitive line up: one rule for each, written like an einsum.

Axes with the same label correspond index by index, except that one of size 1 is broadcast. If no
result has a label, any index of that axis may affect any element of the results. Both the axis
tracker and the proof of `mixing` read these rules, so a rule must never claim more than is true.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..._core.arguments import Sizes
from .reshapes import matching_groups

Labels: TypeAlias = tuple[Hashable, ...]
Shapes: TypeAlias = Sequence[Sizes]


class Signature(NamedTuple):
    """A label for each axis of each operand and result.

    `blended` has the labels of the axes that are kept, but whose indices affect each other, as in a
    sort or a cumulative sum.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    blended: Collection[Hashable] = ()


ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    stop_gradient sub tan tanh tanpi xor zeta
    name pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast
    vary_unreduced_cast_p reshard relayout sharding_constraint layout_constraint
    with_memory_space_constraint stage xla_metadata_value
    new_ref accum_grad_in_ref pin unpin zeros_like loop_carry random_seed random_fold_in
    random_clone random_gamma_grad threefry2x32 threefry4x32 philox2x32 philox4x32
    """.split()  # noqa: SIM905
)
CONTRACTIONS = ("dot_general", "conv_general_dilated")
INEQUALITIES = ("lt", "le", "gt", "ge")
REDUCTIONS = frozenset(
    ["argmax", "argmin"]
    + [f"reduce_{name}" for name in ("sum", "max", "min", "prod", "and", "or", "xor")]
)
CUMULATIVE = frozenset(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"))
SCATTERS = frozenset(["scatter"] + [f"scatter-{x}" for x in ("add", "sub", "mul", "min", "max")])
WRITES = SCATTERS | {"dynamic_update_slice"}
# The rules for these describe one device, and leave out the data that comes from other devices.
COLLECTIVES = frozenset(
    """
    psum psum_invariant pmax pmin pxor unreduced_psum unreduced_pmax unreduced_pmin ppermute
    pbroadcast all_gather all_gather_invariant all_gather_reduced all_to_all reduce_scatter
    unreduced_reduce_scatter pmax_scatter pmin_scatter
    """.split()  # noqa: SIM905
)

_Rule: TypeAlias = Callable[[Any, Shapes, Shapes], Signature]
_RULES: dict[str, _Rule] = {}


def has_rule(name: str) -> bool:
    return name in _RULES


def signature_of(name: str, params: Any, inputs: Shapes, outputs: Shapes) -> Signature | None:
    """The signature of one equation, or None if its primitive has no rule."""
    rule = _RULES.get(name)
    return rule(params, inputs, outputs) if rule else None


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _positions(shape: Sizes) -> Labels:
    return tuple(range(len(shape)))


def _positions_except(shape: Sizes, changed: Collection[int], tag: Hashable) -> Labels:
    """Label each axis with its position, but give each `changed` axis a label with `tag` in it."""
    return tuple([(tag, axis) if axis in changed else axis for axis in range(len(shape))])


def _changing(changed: Collection[int], inputs: Shapes, outputs: Shapes) -> Signature:
    """A signature that matches axes by position, except that `changed` axes match nothing."""
    return Signature(
        [_positions_except(shape, changed, number) for number, shape in enumerate(inputs)],
        [_positions_except(shape, changed, "result") for shape in outputs],
    )


def _in_place(blended: Collection[int], inputs: Shapes, outputs: Shapes) -> Signature:
    return Signature([*map(_positions, inputs)], [*map(_positions, outputs)], blended)


def _resized(inputs: Shapes, outputs: Shapes) -> set[int]:
    return {axis for shape in outputs for axis, size in enumerate(shape) if size != inputs[0][axis]}


@lru_cache(maxsize=256)
def _by_position(input_ranks: tuple[int, ...], rank: int, count: int) -> Signature:
    return Signature([tuple(range(n)) for n in input_ranks], [tuple(range(rank))] * count)


# Bitcasts and random primitives add or drop trailing axes, such as the two words of a key.
@_rule(*ELEMENTWISE, "choice", "bitcast_convert_type", "to_edtype", "from_edtype")
@_rule("random_bits", "raw_bits", "random_split", "random_wrap", "random_unwrap")
@_rule("random_gamma", "random_poisson")
def _elementwise(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _by_position(tuple(map(len, inputs)), len(outputs[0]), len(outputs))


@_rule("device_put", "optimization_barrier")
def _pass_through(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    labels = [
        _positions_except(shape, range(len(shape)), number) for number, shape in enumerate(inputs)
    ]
    return Signature(labels, labels)


@_rule("iota", "iota_2x32_shape", "empty", "empty2", "empty_ref", "loop")
@_rule("rng_uniform", "rng_bit_generator", "axis_index", "platform_index")
@_rule("dim_as_value", "dimension_size", "shape_assertion", "create_token", "after_all")
@_rule("debug_callback", "debug_print", "inspect_sharding", "dce_sink", "jreshape_raise")
def _unrelated(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _changing(range(max(map(len, (*inputs, *outputs)), default=0)), inputs, outputs)


@_rule("broadcast_in_dim")
def _broadcast(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return Signature([tuple(params["broadcast_dimensions"])], [_positions(outputs[0])])


@_rule("transpose")
def _transpose(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return Signature([_positions(inputs[0])], [tuple(params["permutation"])])


@_rule("reshape")
def _reshape(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    (source, *_), (target,) = inputs, outputs
    order = params["dimensions"] or range(len(source))
    labels = list(_positions_except(target, range(len(target)), "result"))
    if 0 not in source:
        for before, after in matching_groups(tuple(source[axis] for axis in order), target):
            if len(before) == len(after) == 1:
                labels[after[0]] = order[before[0]]
    return Signature([_positions(source)], [tuple(labels)])


@_rule(*REDUCTIONS, "reduce", "squeeze")
def _reduction(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    gone = params["axes"] if "axes" in params else params["dimensions"]
    kept = tuple(axis for axis in range(len(inputs[0])) if axis not in gone)
    return Signature([*map(_positions, inputs)], [kept] * len(outputs))


@_rule(*COLLECTIVES)
def _collective(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    if len(inputs) == len(outputs) == 1:
        if "axes" in params:  # vmap puts the position of its axis in place of the name.
            return _reduction(params, inputs, outputs)
        if len(inputs[0]) == len(outputs[0]):
            cut = {params.get("split_axis", -1), *_resized(inputs, outputs)}
            return _changing(cut, inputs, outputs)
    return _unrelated(params, inputs, outputs)


@_rule("unstack", "loop_item")
def _unstack(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _reduction({"axes": (params["axis"] if type(params) is dict else 0,)}, inputs, outputs)


@_rule("stack", "loop_stack")
def _stack(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    backwards = _unstack(params, outputs, inputs)
    return Signature(backwards.outputs, backwards.inputs)


@_rule("dot_general")
def _contraction(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    summed, batch = params["dimension_numbers"]
    operands, free = [], []
    for operand, shape in enumerate(inputs):
        shared = {axis: ("summed", i) for i, axis in enumerate(summed[operand])}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batch[operand])}
        operands.append(tuple(shared.get(axis, (operand, axis)) for axis in range(len(shape))))
        free += [(operand, axis) for axis in range(len(shape)) if axis not in shared]
    return Signature(operands, [(*(("batch", i) for i in range(len(batch[0]))), *free)])


@_rule("ragged_dot_general")
def _ragged_contraction(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    """The groups are picked from an axis of the second operand, or stacked in the result."""
    numbers = params["ragged_dot_dimension_numbers"]
    plain = _contraction({"dimension_numbers": numbers.dot_dimension_numbers}, inputs[:2], outputs)
    picked = [(1, axis) for axis in numbers.rhs_group_dimensions]
    kept = [label for label in plain.outputs[0] if label not in picked]
    groups = ["group"] * (len(outputs[0]) - len(kept))
    sizes = _positions_except(inputs[2], range(len(inputs[2])), "sizes")
    return Signature([*plain.inputs, sizes], [(*groups, *kept)])


@_rule("conv_general_dilated")
def _convolution(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    image, kernel, result = params["dimension_numbers"]
    labels: list[dict[int, Hashable]] = [
        {axis: (operand, axis) for axis in spec}
        for operand, spec in enumerate((image, kernel, result))
    ]
    if params["batch_group_count"] == 1:
        labels[0][image[0]] = labels[2][result[0]] = "batch"
    if params["feature_group_count"] == 1:
        labels[0][image[1]] = labels[1][kernel[1]] = "summed"
    labels[1][kernel[0]] = labels[2][result[1]] = "feature"
    blended = []
    for i, (before, width, after) in enumerate(zip(image[2:], kernel[2:], result[2:], strict=True)):
        if inputs[0][before] == outputs[0][after]:
            labels[0][before] = labels[2][after] = ("space", i)
            steps = inputs[1][width], params["window_strides"][i], params["lhs_dilation"][i]
            if steps != (1, 1, 1) or tuple(params["padding"][i]) != (0, 0):
                blended.append(("space", i))
    *operands, output = (tuple(found[axis] for axis in sorted(found)) for found in labels)
    return Signature(operands, [output], blended)


@_rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@_rule("select_and_scatter", "select_and_scatter_add", "select_and_gather_add")
def _windows(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    ones = (1,) * len(outputs[0])
    steps = params["window_dimensions"], params["window_strides"], params.get("base_dilation", ones)
    settings = enumerate(zip(*steps, map(tuple, params["padding"]), strict=True))
    slid = [axis for axis, setting in settings if setting != (1, 1, 1, (0, 0))]
    return _changing(_resized(inputs, outputs), inputs, outputs)._replace(blended=slid)


@_rule(*CUMULATIVE)
def _cumulative(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _in_place([params["axis"]], inputs, outputs)


@_rule("sort")
def _sort(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _in_place([params["dimension"]], inputs, outputs)


@_rule("rev")
def _reverse(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _in_place(params["dimensions"], inputs, outputs)


@_rule("fft")
def _fourier(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    rank = len(inputs[0])
    return _changing(range(rank - len(params["fft_lengths"]), rank), inputs, outputs)


@_rule("top_k", "approx_top_k")
def _top(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    axis = params.get("axis", params.get("reduction_dimension", -1))
    return _changing([axis % len(inputs[0])], inputs, outputs)


@_rule("searchsorted")
def _search(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    searched, shared = params["dimension"], params["batch_dims"]
    table, queries = (
        _positions_except(shape, range(shared, len(shape)), number)
        for number, shape in enumerate(inputs)
    )
    result = *table[:searched], *table[searched + 1 :], *queries[shared:]
    return Signature([table, queries], [result])


@_rule("slice", "dynamic_slice", "split", "tile")
def _resizing(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _changing(_resized(inputs, outputs), inputs, outputs)


@_rule("pad")
def _pad(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    padded = [axis for axis, widths in enumerate(params["padding_config"]) if widths != (0, 0, 0)]
    return _changing(padded, inputs, outputs)


@_rule("concatenate")
def _concatenate(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return _changing([params["dimension"]], inputs, outputs)


@_rule("dynamic_update_slice")
def _update(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    target, part = (
        _positions(outputs[0]),
        _positions_except(inputs[1], _resized(inputs, inputs[1:2]), "part"),
    )
    return Signature([target, part, *[()] * (len(inputs) - 2)], [target])


class Indexing(NamedTuple):
    """The dimension numbers of a gather or a scatter, in one form for both.

    The "pieces" are the result of a gather, or the updates of a scatter.

    Attributes:
        windows: Maps each sliced axis of the operand to its axis in the pieces.
        batches: Maps each batch axis of the operand to its axis in the pieces.
        listed: The axis of the pieces for each axis of the indices but the last.
        indexed: The axis of the operand for each entry along the last axis of the indices.
    """

    windows: dict[int, int]
    batches: dict[int, int]
    listed: list[int]
    indexed: Sequence[int]

    @classmethod
    def of(cls, params: Any, operand: Sizes, pieces: Sizes) -> "Indexing":
        kept, dropped, indexed, operand_batch, index_batch = params["dimension_numbers"]
        sliced = [axis for axis in range(len(operand)) if axis not in (*dropped, *operand_batch)]
        listed = [axis for axis in range(len(pieces)) if axis not in kept]
        batches = {a: listed[b] for a, b in zip(operand_batch, index_batch, strict=True)}
        return cls(dict(zip(sliced, kept, strict=True)), batches, listed, indexed)


def _indexed(params: Any, operand: Sizes, pieces: Sizes) -> tuple[Labels, Labels]:
    """The labels of the operand and of the indices. The pieces are labelled by position."""
    indexing = Indexing.of(params, operand, pieces)
    shared = indexing.batches | {
        axis: kept for axis, kept in indexing.windows.items() if operand[axis] == pieces[kept]
    }
    labels = tuple(shared.get(axis, ("operand", axis)) for axis in range(len(operand)))
    return labels, (*indexing.listed, "component")


@_rule("gather")
def _gather(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    return Signature(_indexed(params, inputs[0], outputs[0]), [_positions(outputs[0])])


@_rule(*SCATTERS)
def _scatter(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    operand, indices = _indexed(params, inputs[0], inputs[2])
    return Signature([operand, indices, _positions(inputs[2])], [operand])


@_rule("cholesky", "eig", "eigh", "lu", "qr", "svd", "schur", "hessenberg", "tridiagonal")
@_rule("geqrf", "geqp3", "householder_product", "ormqr", "cholesky_update", "symmetric_product")
def _matrices(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    rank = len(inputs[0])
    return _changing((rank - 2, rank - 1), inputs, outputs)


@_rule("triangular_solve")
def _solve(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    """Each column of the right-hand side is solved separately, or each row for `x @ a = b`."""
    rank = len(outputs[0])
    solved = [rank - 2 if params["left_side"] else rank - 1]
    given, found = (_positions_except(outputs[0], solved, tag) for tag in ("given", "result"))
    return Signature([_positions_except(inputs[0], (rank - 2, rank - 1), "matrix"), given], [found])


@_rule("lu_pivots_to_permutation", "tridiagonal_solve")
def _vectors(params: Any, inputs: Shapes, outputs: Shapes) -> Signature:
    rank = len(inputs[0])
    return _changing((rank - 1, rank), inputs, outputs)
