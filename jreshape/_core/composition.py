"""Chaining the steps of two plans, and fusing neighbours where that keeps the result."""

from collections.abc import Iterable

from .errors import ShapeError
from .regrouping import unchanged
from .steps import Axes, Padding, Placement, Reducing, Step, Steps
from .steps.pooling import pooled


def compose(first: Steps, second: Steps) -> Steps:
    steps, pending = list(first), list(reversed(second))
    while pending:
        step = pending.pop()
        fused = steps and (pooled(steps[-1], step) or step.fused_after(steps[-1]))
        if isinstance(fused, tuple):
            steps.pop()
            pending += reversed(fused)
        else:
            steps.append(step)
    if all(isinstance(step, Placement) for step in steps):
        steps.insert(0, unchanged(first[0].input_shape))
    check_padding_is_never_reduced(steps)
    return tuple(steps)


def check_padding_is_never_reduced(steps: Iterable[Step]) -> None:
    """Refuse a chain in which a reduction would read padding that the user gave no value.

    Skipping that padding would make `p.then(q)(x)` differ from `q(p(x))`. Counting its zeros could
    change a max or a mean. A sum and `any` are allowed, since zeros change neither.
    """
    padded: Axes = frozenset()
    for step in steps:
        if (
            isinstance(step, Reducing)
            and step.reducer not in ("sum", "any")
            and step.reduces_along(padded)
        ):
            raise ShapeError(
                f"the {step.name} would count padding that has no stated value. {_fix(step)}"
            )
        if not (isinstance(step, Padding) and step.is_data):
            padded = step.varying_after(padded)


def _fix(step: Reducing) -> str:
    neutral = {"max": "-np.inf", "min": "np.inf", "prod": "1", "all": "1"}.get(step.name)
    if neutral and not callable(step.reducer):
        return (
            f"Pad with a value that cannot change it: remainder=jrs.Pad(value={neutral}). "
            "For the padding= of windows, give that Pad as the mode, or pass reduction=."
        )
    return (
        "To count it, pad with remainder=jrs.Pad(value=0). To leave it out, pass reduction= to "
        "windows; or apply the first plan alone, and pass where=plan.mask to a reduction such as "
        "jnp.mean."
    )
