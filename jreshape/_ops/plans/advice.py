"""A hint for a `ShardingError`: an order of the merged factors that needs no communication."""

from dataclasses import replace
from string import ascii_lowercase

import jax

from ..._core.errors import ShardingError
from ..._core.factoring import Grouping, factors
from ..._core.program import lower
from ..._core.steps import Regrouping, Steps
from ..._run.arrays import Array
from ..._run.placement import split_along
from ..._run.runner import Runner


def with_reordering_hint(error: ShardingError, steps: Steps, x: Array) -> ShardingError:
    """The error, with a call that avoids the communication as its first fix, if there is one."""
    step, *others = steps
    if others or not isinstance(step, Regrouping) or step.reduced:
        return error
    reordered = _with_sharded_factors_first(step, x)
    if reordered == step or not _needs_no_communication(reordered, x):
        return error
    cause, _, other_fixes = str(error).rpartition("\n")
    return ShardingError(
        f"{cause}\n  If the order of the merged parts does not matter, {_call(reordered)} "
        f"moves nothing.\n{other_fixes}"
    )


def _with_sharded_factors_first(step: Regrouping, x: Array) -> Regrouping:
    sharded = factors(tuple(axis for i, axis in enumerate(step.source) if split_along(x, [i])))
    target = (sorted(axis, key=lambda factor: factor not in sharded) for axis in step.target)
    return replace(step, target=tuple(map(tuple, target)))


def _needs_no_communication(step: Regrouping, x: Array) -> bool:
    try:
        jax.eval_shape(Runner(lower(("rearrange",), [step])), x)
    except ShardingError:
        return False
    return True


def _call(step: Regrouping) -> str:
    """The step as a call that the user can paste, with a letter for each factor without a name."""
    covered = (
        factors(step.source[step.ellipsis.source :][: step.ellipsis.rank]) if step.ellipsis else []
    )
    spare = (f"{c}{n or ''}" for n in range(len(step.sizes)) for c in ascii_lowercase)
    names: dict[int, str] = {}
    for factor in factors(step.source + step.target):
        if factor not in names and factor not in covered:
            name = step.names[factor]
            if not name.isidentifier() or name in names.values():
                name = next(other for other in spare if other not in step.names)
            names[factor] = name

    def side(grouping: Grouping, ellipsis_start: int | None) -> str:
        words = [" ".join(names.get(factor, "") for factor in axis) for axis in grouping]
        words = [word if word.isidentifier() else f"({word})" for word in words]
        if ellipsis_start is not None:
            words[ellipsis_start : ellipsis_start + len(covered)] = ["..."]
        return " ".join(words)

    source, target = step.ellipsis[:2] if step.ellipsis else (None, None)
    needed = [*(factor for axis in step.source for factor in axis[1:]), *step.repeated]
    sizes = "".join(f", {names[factor]}={step.sizes[factor]}" for factor in needed)
    verb = "repeat" if step.repeated else "rearrange"
    return f'jrs.{verb}(x, "{side(step.source, source)} -> {side(step.target, target)}"{sizes})'
