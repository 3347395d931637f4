"""A plan's description, and the `Provenance` that the audit reads."""

from collections.abc import Sequence

from .factoring import label
from .provenance import FactoredShape, Provenance
from .steps import Placement, Step

_OPPOSITES = {
    "flatten": "unflatten",
    "space_to_depth": "depth_to_space",
    "broadcast_to": "unbroadcast",
    "reduce": "repeat",
    "windows": "join_windows",
}
_OPPOSITES |= {opposite: verb for verb, opposite in _OPPOSITES.items()}
_GIVEN_ONLY_SIZES = {"reshape", "flatten", "unflatten", "merge_batch", "split_batch"}


def opposite_verbs(verbs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_OPPOSITES.get(verb, verb) for verb in reversed(verbs))


def provenance_of(verbs: tuple[str, ...], steps: Sequence[Step]) -> Provenance:
    named = [step for step in steps if not isinstance(step, Placement)] or steps
    before, after = named[0].input_factors, named[-1].output_factors
    moves_data = any(step.moves_data for step in steps)
    notes = [note for step in steps for note in step.notes()]
    if verbs == ("reshape",) and moves_data:
        notes.append(" in column-major order")
    # Write ", reduced by max" after another note, where a bare "by max" would read as part of it.
    notes[1:] = [f", reduced{note}" if note.startswith(" by") else note for note in notes[1:]]
    verb = " then ".join(verbs)
    shapes = f"{shape_text(before)} -> {shape_text(after)}{''.join(notes)}"
    has_names = any(factor.name for axis in before + after for factor in axis)
    return Provenance(
        verb=verb,
        description=f"{verb} {shapes}",
        shapes=shapes if has_names else "",
        input_shape=steps[0].input_shape,
        output_shape=steps[-1].output_shape,
        input_factors=before,
        output_factors=after,
        moves_data=moves_data,
        states_order=moves_data or not _GIVEN_ONLY_SIZES.issuperset(verbs),
    )


def shape_text(shape: FactoredShape) -> str:
    return f"({', '.join(map(label, shape))}{',' * (len(shape) == 1)})"
