"""The text of a pass, and the error for a difference."""

import linecache
from collections.abc import Iterator
from itertools import takewhile

from ..._core.errors import counted
from ..rounding import Comparison
from .matching import Port
from .naming import key_of_weight
from .recording import Entry
from .stretch import Stretch, is_moved
from .suspects import finding, suspects
from .tape import Step, is_float
from .verdict import INSIDE, Difference

_PLACES = 12


def text_of_a_pass(
    port: Port, comparisons: list[Comparison], unpaired: list[str], tolerance: float | None
) -> str:
    ends = {node.twin for node in port.results}
    inside = len({x.twin for step in port.steps for x in step.results if x.anchor} - ends)
    subject = (
        "The result agrees" if len(comparisons) == 1 else f"All {len(comparisons)} results agree"
    )
    others = f"so {'does' if inside == 1 else 'do'} {counted(inside, 'array')} inside"
    worst = max(comparisons, key=lambda x: x.error / (x.allowed or 1))
    judge = "rounding explains" if tolerance is None else "the tolerance allows"
    more = counted(len(unpaired), "more result")
    listed = ", ".join(unpaired[:3]) + ", ..." * bool(unpaired[3:])
    left_out = f" The reference has {more}, not compared: {listed}."
    return (
        f"{subject} with the reference's, and {others if inside else 'nothing inside matches'}. "
        f"The largest error is {worst.error:.2g}, where {judge} {worst.allowed:.2g}."
        f"{left_out if unpaired else ''}"
    )


def error_for(difference: Difference, port: Port, fn: object) -> AssertionError:
    """It has the attributes `places` and `repair`, which `check_same` documents."""
    stretch = Stretch(port, difference)
    found = finding(stretch)
    steps = [x for x in (*(found.steps if found else ()), *suspects(stretch)) if x and x.lines]
    own = [*dict.fromkeys(step.lines[0] for step in steps)][:_PLACES]
    callers = steps[0].lines[1:] if steps else []  # One may have passed the wrong array.
    places = [*dict.fromkeys([*own[:3], *callers[:1], *own, *callers])]

    difference = _at_the_line(stretch, steps[0]) if steps else difference
    text = [f"{places[0] if places else 'The port'} differs from its reference{_by(difference)}."]
    if places and (source := linecache.getline(*places[0]).strip()):
        text.append(f"  | {source}")
    text += [*(_which_call(steps[0], port) if steps else ()), *_in_reference(stretch)]
    if not (found and found.steps) and not _has_matches(port):
        text.append("Nothing inside matches the reference, so the fault may be on any line.")
    text += [_measured(difference), *([found.text] if found else ())]
    given = found and found.weight and found.weight.given
    if given and (key := key_of_weight(given.narrow, fn)):
        text.append(f"That weight is {key}.")
    if places[1:] and not (found and found.repair):
        text.append(f"Otherwise, look at {', '.join(map(str, places[1:4]))}.")
    error = AssertionError("\n  ".join(text))
    vars(error).update(places=places, repair=found.repair if found else None)
    return error


def _at_the_line(stretch: Stretch, step: Step) -> Difference:
    """The difference on the step's own line, if an array there nearly matches, or else at the end.

    At the end, other faults may have added to it.
    """
    port = stretch.port
    # A norm's variance plus epsilon nearly matches the plain variance, so large arrays go first.
    for node in sorted(stretch.start, key=lambda x: -x.size):
        if node.near_miss and node.made_by.lines[:1] == step.lines[:1]:
            (value,) = port.values_of([node])
            if (near := port.find(node, value)) and not near.agrees:
                theirs = near.match.layout(near.values)
                ours = value.on_host()[0]
                return Difference(INSIDE, node, near.match.entry, near.comparison, ours, theirs)
    return stretch.difference


def _by(difference: Difference) -> str:
    comparison = difference.comparison
    if not comparison:
        return " in shape"
    if not is_float(difference.ours):
        return f" by {comparison.error:.2g}"
    error, allowed = comparison.error, comparison.allowed
    if error <= allowed:
        error, allowed = comparison.mean_error, comparison.mean_allowed
    return f" by {error:.2g}, where rounding explains {allowed:.2g}"


def _measured(difference: Difference) -> str:
    name, _, _, comparison, ours, theirs = difference
    if not comparison:
        return f"Your {name} has shape {ours.shape}, and the reference's has {theirs.shape}."
    if comparison.error <= comparison.allowed:
        return f"The figure is the root mean square over your {name}."
    index = comparison.position
    own, other = (f"{x[index].item():.8g}" for x in (ours, theirs))
    return f"The figure is for your {name}: at {index} it is {own}, and the reference's is {other}."


def _which_call(step: Step, port: Port) -> Iterator[str]:
    peers = [x for x in port.steps if x.iterations == step.iterations]

    def calls_of(own: Step) -> list[Step]:
        return [
            x for x in peers if x.operation == own.operation and x.instruction == own.instruction
        ]

    # A line may run one instruction twice, as when it unpacks an array. Its rarest step counts.
    run = takewhile(lambda x: x.lines == step.lines, peers[peers.index(step) :][:20])
    calls = calls_of(rarest := min(run, key=lambda x: len(calls_of(x))))
    loops = [x.primitive.name for x in step.equations if x.primitive.name in ("scan", "while")]
    where = [f"at step {n} of a {loop}" for n, loop in zip(step.iterations, loops, strict=False)]
    if calls[1:]:
        caller = f", from {step.lines[1]}" if step.lines[1:] else ""
        where.append(f"in call {calls.index(rarest) + 1} of {len(calls)} of that line{caller}")
    if where:
        yield f"It is {', '.join(where)}."


def _in_reference(stretch: Stretch) -> Iterator[str]:
    end = stretch.difference
    entry: Entry = next(iter(stretch.goals), end.entry)
    operation, _, line, module, settings = entry.origin
    if line or operation != "its result":
        module = f"layer {module}" if module.isdigit() else module  # of a Sequential
        at = f" at {line}" * bool(line) + f", in {module}" * bool(module)
        at += f", with {settings}" * bool(settings)
        yield f"The reference computes {operation}{at}."
    if line and _has_matches(stretch.port) and stretch.has_agreeing_inputs(entry):
        yield "Its inputs agree with yours."


def _has_matches(port: Port) -> bool:
    return any(x.twin for step in port.steps for x in step.results if not is_moved(x))
