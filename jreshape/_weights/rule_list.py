"""A map's rules in their order: which of them a key takes."""

import reprlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, SupportsIndex

from .._core.binding import as_named_sizes
from .._core.errors import PatternError, ShapeError, error_context
from .._core.parsing import did_you_mean, normalized
from .keys import Template
from .patterns import Pattern
from .rules import Rule


class Use(NamedTuple):
    """A rule, and the values of the fields in its model's keys."""

    rule: Rule
    fields: tuple[tuple[str, str], ...]

    def leaf_keys(self) -> list[str]:
        return [template.fill(dict(self.fields)) for template in self.rule.leaves]

    def tensor_keys(self, place: Sequence[int] | None = None) -> list[str]:
        """The checkpoint's keys at one place in the stack, by default the first."""
        numbers = zip(self.rule.stacked, place or [0] * len(self.rule.stacked), strict=True)
        fields = dict((*self.fields, *numbers))
        return [template.fill(fields) for template in self.rule.tensors]


class _Index:
    """Finds the templates that fit a key. A map may spell out thousands, so those are looked up."""

    def __init__(self, templates: Iterable[tuple[Rule, Template]]) -> None:
        self._by_text: dict[str | None, list[tuple[int, Rule, Template]]] = defaultdict(list)
        for position, (rule, template) in enumerate(templates):
            text = None if template.fields else template.text
            self._by_text[text].append((position, rule, template))

    def matches(self, key: str) -> Iterator[tuple[Rule, Template, dict[str, str]]]:
        candidates = self._by_text.get(key, []) + self._by_text.get(None, [])
        for _, rule, template in sorted(candidates, key=itemgetter(0)):
            if (fields := template.match(key)) is not None:
                yield rule, template, fields


class RuleList:
    """The rules and sizes of a map, checked.

    Attributes:
        by_leaf: Finds the rules that have a key of the model.
        by_tensor: Finds the rules that have a key of the checkpoint.
    """

    def __init__(self, rules: Iterable[object], sizes: Mapping[str, SupportsIndex]) -> None:
        if isinstance(rules, Mapping | str) or not isinstance(rules, Iterable):
            hint = " For a dict of keys, pass its items()." if isinstance(rules, Mapping) else ""
            raise ShapeError(f"WeightMap takes a list of rules, got {reprlib.repr(rules)}.{hint}")
        self.rules: list[Rule] = []
        for written in rules:
            with error_context(f"in the rule {written!r}"):
                self.rules.append(Rule(written))
        self.by_leaf = _Index((rule, key) for rule in self.rules for key in rule.leaves)
        self.by_tensor = _Index((rule, key) for rule in self.rules for key in rule.tensors)

        self.sizes = as_named_sizes(sizes)
        patterns = [x.conversion for x in self.rules if isinstance(x.conversion, Pattern)]
        names = {name for pattern in patterns for name in pattern.names}
        for name, size in self.sizes:
            if normalized(name) not in names:
                hint = did_you_mean(name, sorted(names))
                raise PatternError(f"{name}={size} names no axis of any rule.{hint}")

    def uses_of(self, leaf_key: str) -> list[Use]:
        """The first rule that fits, and its ties, which repeat its key or spell it out."""
        matches = list(self.by_leaf.matches(leaf_key))
        outline = matches[0][1].outline if matches else None
        return [
            Use(rule, tuple(sorted(fields.items())))
            for rule, template, fields in matches
            if template.outline == outline or not template.fields
        ]

    def leaves_out(self, tensor_key: str) -> bool:
        """Whether there is a rule `(tensor_key, None)`."""
        return any(not rule.leaves for rule, _, _ in self.by_tensor.matches(tensor_key))

    def warn_of_unreachable_rules(self) -> None:
        """An exception that follows its general rule would otherwise be ignored in silence."""
        for rule in self.rules:
            examples = [key for template in rule.leaves for key in template.examples()]
            if examples and all(self._is_overruled(rule, key) for key in examples):
                earlier = self.uses_of(examples[0])[0].rule
                warnings.warn(
                    f"the rule {rule.written} is never used, since {earlier.written} comes first "
                    "and takes all its keys. Put the more specific rule first.",
                    stacklevel=3,
                )

    def _is_overruled(self, rule: Rule, leaf_key: str) -> bool:
        """Whether an earlier rule takes the key, and does something else with it."""
        first, *ties = self.uses_of(leaf_key)
        fields = next(found for x, _, found in self.by_leaf.matches(leaf_key) if x is rule)
        use = Use(rule, tuple(sorted(fields.items())))
        if use.tensor_keys() == first.tensor_keys():
            return rule.conversion_as_written != first.rule.conversion_as_written
        return not (use in ties and rule.tensors and first.rule.tensors)
