"""The error for a difference: the likeliest lines, the reference's operation, and a fix."""

import linecache
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from .hints import relation
from .lines import Line
from .matching import Port, key_of
from .recording import Entry
from .repairs import Repair, Repairer, rearranged
from .stretch import Stretch, is_activation, is_moved, is_weight
from .tape import Node, Step, ancestors, is_float
from .verdict import Difference

_PLACES = 12


class PortError(AssertionError):
    """A port differs from its reference.

    Attributes:
        places: The lines between the last agreement and the difference, the likeliest first.
        repair: A rearrangement with which they agree again, if one was found.
    """

    def __init__(
        self, message: str, places: Sequence[Line] = (), repair: Repair | None = None
    ) -> None:
        super().__init__(message)
        self.places, self.repair = list(places), repair


def error_for(difference: Difference, port: Port) -> PortError:
    stretch, node = Stretch(port, difference), difference.node
    fix, seen = None, None
    if node.step and node.twin and key_of(node.twin) == key_of(difference.entry):
        fix = rearranged(stretch, node, port.recording.values(difference.entry), node.step)
    elif stretch.start:
        repairer = Repairer(stretch)
        if not (fix := None if difference.is_slight else repairer.fix()):
            seen = _seen(
                stretch,
                {x: np.asarray(v.narrow) for x, v in repairer.values.items() if is_float(x.aval)},
            )
    if not (fix or seen) and (
        text := relation(difference.ours, difference.theirs, port.nearness / 20)
    ):
        seen = None, f"Your {difference.name} {text}."
    steps = [x for x in (fix and fix.step, seen and seen[0], *_suspects(stretch)) if x and x.lines]
    callers = (line for step in steps[:1] for line in step.lines[1:])
    places = [*islice(dict.fromkeys(step.lines[0] for step in steps), _PLACES), *callers]

    text = [f"{places[0] if places else 'The port'} differs from its reference{_by(difference)}."]
    if places and (source := linecache.getline(*places[0]).strip()):
        text.append(f"    | {source}")
    details = [*(_which_call(steps[0], port) if steps else ()), *_in_reference(stretch)]
    details.append(_measured(difference))
    details += [seen[1]] if seen else []
    details += [f"fix: they agree here if {fix.text}."] if fix else []
    if others := [*dict.fromkeys(places)][1:4]:
        details += [f"Otherwise, look at {', '.join(map(str, others))}."] * (not fix)
    message = "\n  ".join(["\n".join(text), *details])
    return PortError(message, [*dict.fromkeys(places)], fix and fix.repair)


def _suspects(stretch: Stretch) -> Iterator[Step | None]:
    """The steps that may be at fault, the likeliest first."""
    start, lost = stretch.start, set(stretch.nodes)
    first = start[0] if start else stretch.difference.node
    on_the_line = [x for x in start if x.step.lines[:1] == first.step.lines[:1]] or [first]
    inputs = [y for x in on_the_line[:6] for y in x.inputs if y not in start]
    # A table of positions or a mask is suspect if nothing on the way to it agrees.
    tables = ancestors((x for x in inputs if not is_activation(x) and x.size > 1), is_activation)
    is_doubtful = not any(x.twin and is_float(x.aval) for x in tables)
    computed = [x for x in tables if x in lost and x.step and x.size > 1 and not is_moved(x)]
    computed = [x for x in computed if x.operation != "iota" and not _is_of_weights(x)]
    yield from (x.step for x in computed[:1] if is_doubtful)
    yield first.step
    # An operation that is missing belongs on the line of the last agreement.
    agreeing = sorted((x for x in inputs if is_activation(x)), key=lambda x: -x.number)
    yield from (x.step for x in agreeing[:1])
    yield from (x.step for x in (*computed, *start, *agreeing, *stretch.nodes))


def _is_of_weights(node: Node) -> bool:
    return not node.is_from_integers and all(is_weight(x) or x.size == 1 for x in node.inputs)


def _seen(stretch: Stretch, values: dict[Node, np.ndarray]) -> tuple[Step | None, str] | None:
    """A simple relation between one of the first arrays that are lost on either side."""
    feeding = [y for x in stretch.start[:1] for y in x.inputs if is_activation(y)]
    for entry in [x for x in stretch.goals if x.is_data and x.summary][:3]:
        theirs = stretch.port.recording.values(entry)
        nodes = [x for x in stretch.start if x.size == entry.size and not is_moved(x)][:4]
        for node in (x for x in (*nodes, *feeding) if x in values):
            if text := relation(values[node], theirs, stretch.port.nearness / 20):
                return node.step, f"Your {node.shape} array {text}."
    return None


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
        return f"That is the root mean square over your {name}."
    index = comparison.index
    own, other = (f"{x[index].item():.8g}" for x in (ours, theirs))
    return f"That is in your {name}: at {index} it is {own}, and the reference's is {other}."


def _which_call(step: Step, port: Port) -> Iterator[str]:
    alike = [x for x in port.steps if x.operation == step.operation]
    alike = [
        x for x in alike if x.iterations == step.iterations and x.instruction == step.instruction
    ]
    loops = [x.primitive.name for x in step.equations if x.primitive.name in ("scan", "while")]
    where = [f"in call {alike.index(step) + 1} of {len(alike)} of that line"] * (len(alike) > 1)
    where += [f"from {x}" for x in step.lines[1:2]]
    where += [f"at step {n} of a {loop}" for n, loop in zip(step.iterations, loops, strict=False)]
    if len(alike) > 1 or step.iterations:
        yield f"It is {', '.join(where)}."


def _in_reference(stretch: Stretch) -> Iterator[str]:
    end = stretch.difference
    entry: Entry = next(iter(stretch.goals), end.entry)
    operation, _, line, module = entry.origin
    if line or operation != "its result":
        at = f" at {line}" * bool(line) + f", in {module}" * bool(module)
        yield f"The reference computes {operation}{at}."
    if not any(x.twin for step in stretch.port.steps for x in step.results if not is_moved(x)):
        yield "Nothing inside matches the reference, so the fault may be on any line."
    elif line and stretch.has_agreeing_inputs(entry):
        yield "Its inputs agree with yours."
