"""The result of a reduction is broadcast onto another axis than the one that it kept."""

from collections.abc import Iterator

from ..axes.factors import described, is_promoted
from ..problems import Problem
from .facts import Facts
from .written import Written


def check(facts: Facts) -> Iterator[Problem]:
    for (node, large, small), position, reduction, _ in facts.misplacements:
        if reduction and reduction.site != node.site and is_promoted(small.value, node):
            a, b = Written.of(large.value, node), Written.of(small.value, node)
            aside = ", counting the axes of vmap" if node.scope.vmaps else ""
            yield Problem(
                node,
                (a.shape, b.shape),
                f"a reduction of {described(reduction.inputs[0].axes)} gives {b}, which belongs on "
                f"axis {position} of {a} but is broadcast onto axis {small.position}{aside}.",
                "Pass keepdims=True to the reduction, or index its result with None.",
                reduction,
                "the reduction is here",
            )
