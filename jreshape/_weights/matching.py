"""Pairing a model's leaves with a checkpoint's keys. It needs their shapes, and reads no tensor."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from .._core.arguments import Sizes
from .._core.binding import NamedSizes
from .._core.errors import PatternError, ShapeError
from .checkpoints import Entry
from .conversions import Applied, Planned, Shapes
from .keys import Template
from .models import Leaf
from .problems import nearest_among, section
from .rules import Rule


class _Use(NamedTuple):
    """A rule, and the values of the fields in its model's keys."""

    rule: Rule
    fields: tuple[tuple[str, str], ...]

    def keys(self, numbers: Sequence[object]) -> list[str]:
        """The checkpoint's keys, at one place in the stack."""
        fields = dict((*self.fields, *zip(self.rule.stacked, numbers, strict=True)))
        return [template.fill(fields) for template in self.rule.tensors]


@dataclass(eq=False)
class Transfer:
    """Tensors and leaves that are converted together."""

    rule: Rule
    keys: list[str]
    leaves: list[Leaf]
    conversion: Planned | Applied
    is_tie: bool


class Matching:
    """What the rules make of one model and one checkpoint. Without `entries`, that is unknown.

    Attributes:
        transfers: What is loaded or saved.
        kept: The leaves that a rule leaves out.
        skipped: The checkpoint's keys that a rule leaves out.
        wrong: What else is wrong with a key. The caller may add to it before `check`.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        sizes: NamedSizes,
        leaves: Sequence[Leaf],
        entries: Mapping[str, Entry] | None,
    ) -> None:
        self.transfers: list[Transfer] = []
        self.kept: list[Leaf] = []
        self.wrong: dict[str, str] = {}
        self._rules, self._sizes, self._entries = rules, sizes, entries
        self._templates = [(rule, template) for rule in rules for template in rule.leaves]
        self._leaves = {key: leaf for leaf in leaves for key in leaf.keys}
        self._unfilled: list[Leaf] = []
        self._missing: dict[str, str] = {}
        self._needed: dict[str, Sizes] = {}  # the shapes of missing tensors
        self._owners: dict[str, list[Leaf]] = {}
        self._first: dict[Leaf, _Use] = {}
        self._fit, self._stacks = cache(self._fitted), cache(self._stacks_in_checkpoint)

        every_use: dict[_Use, None] = {}
        for leaf in leaves:
            uses = self._uses(leaf)
            if self._leaves[leaf.key] is not leaf:
                self.wrong[leaf.key] = "two arrays of the model have this key"
            elif not uses:
                self._unfilled.append(leaf)
            elif not uses[0].rule.tensors:
                self.kept.append(leaf)
            else:
                self._first[leaf] = uses[0]
                every_use |= {use: None for use in uses if use.rule.tensors}
        firsts = set(self._first.values())
        for use in sorted(every_use, key=lambda use: use not in firsts):
            self._add(use, is_tie=use not in firsts)

        left_out = [template for rule in rules if not rule.leaves for template in rule.tensors]
        others = [key for key in entries or () if key not in self._owners]
        self.skipped = [key for key in others if any(x.match(key) is not None for x in left_out)]
        self._unused = set(others).difference(self.skipped)

    def check(self) -> None:
        """Raise one error that lists every problem."""
        if not (self._unfilled or self._unused or self._missing or self.wrong):
            return
        every = {key: entry.shape for key, entry in (self._entries or {}).items()}
        unused = {key: every[key] for key in self._unused}
        unfilled = {leaf.key: leaf.value.shape for leaf in self._unfilled}
        in_model = {key: leaf.value.shape for key, leaf in self._leaves.items()}
        why_unused = {key: self._why_unused(key) for key in unused}
        theirs = nearest_among(every, unused)
        ours = nearest_among(in_model | self._needed, unfilled | self._needed)
        no_notes = dict.fromkeys(unfilled, "")
        lines = [
            *section("Keys that the checkpoint lacks", self._missing, self._needed, theirs),
            *section("Keys of the checkpoint that no rule uses", why_unused, unused, ours),
            *section("Keys of the model that no rule fills", no_notes, unfilled, theirs),
            *section("Keys that do not fit", self.wrong, {}, None),
        ]
        if unused or unfilled:
            lines.append(
                "To leave a key out, give it the rule (key, None) if it is the checkpoint's, or "
                "(None, key) if it is the model's."
            )
        raise ShapeError("\n  ".join(lines))

    def _uses(self, leaf: Leaf) -> list[_Use]:
        """The rule that fills the leaf, and then its ties."""
        uses = [use for key in leaf.keys for use in self._uses_of_key(key)]
        if len(leaf.keys) > 1:  # Of a shared variable's keys, a checkpoint may have only one.
            uses.sort(key=lambda use: (self._rules.index(use.rule), not any(self._found(use))))
        return uses

    def _uses_of_key(self, key: str) -> Iterator[_Use]:
        """The first rule that fits. Later ones are ties if they repeat its key, or spell it out."""
        first = None
        for rule, template in self._templates:
            if first and template.outline != first.outline and template.text != key:
                continue
            if (fields := template.match(key)) is not None:
                first = first or template
                yield _Use(rule, tuple(sorted(fields.items())))

    def _found(self, use: _Use) -> list[dict[str, Sizes]]:
        """For each of the rule's keys, the checkpoint's keys that fit, with their stack numbers."""
        if not use.rule.stacked:
            return [{key: ()} if key in (self._entries or ()) else {} for key in use.keys(())]
        fields = dict(use.fields)
        return [
            self._stacks(use.rule, template).get(
                tuple(fields[name] for name in template.fields if name in fields), {}
            )
            for template in use.rule.tensors
        ]

    def _stacks_in_checkpoint(
        self, rule: Rule, template: Template
    ) -> dict[tuple[str, ...], dict[str, Sizes]]:
        """The keys that fit the template, grouped by the values of its other fields."""
        stacks: dict[tuple[str, ...], dict[str, Sizes]] = defaultdict(dict)
        for key in self._entries or ():
            if fields := template.match(key):
                numbers = [fields.pop(name) for name in rule.stacked]
                if all(map(str.isdecimal, numbers)):
                    stacks[tuple(fields.values())][key] = tuple(map(int, numbers))
        return stacks

    def _add(self, use: _Use, is_tie: bool) -> None:
        """Add the use's transfer, or its problems."""
        names = [template.fill(dict(use.fields)) for template in use.rule.leaves]
        by_key = {name: self._leaves.get(name) for name in names}
        leaves, found = [leaf for leaf in by_key.values() if leaf], self._found(use)
        if is_tie and self._entries is not None and not any(found):
            return
        strangers = [
            key
            for key, leaf in by_key.items()
            if leaf not in self._first or not (is_tie or self._first[leaf] == use)
        ]
        for key in strangers:
            why = "an earlier rule takes it" if by_key[key] else "the model has no such array"
            self.wrong[key] = f"it is a part of {use.rule.written}, but {why}"
        conversion = None if strangers else self._conversion(use, leaves, found)
        if conversion:
            keys = [key for x in product(*map(range, conversion.stack)) for key in use.keys(x)]
        else:  # The problem is listed. Do not list these keys as unused too.
            fields = [f"{{{name}}}" for name in use.rule.stacked]
            keys = [
                key for x, name in zip(found, use.keys(fields), strict=True) for key in x or [name]
            ]
        if not keys:
            self.wrong[leaves[0].key] = "its stack is empty. Give it the rule (None, key)"
        if is_tie and all(self._owners.get(key) == leaves for key in keys):
            return  # It repeats an earlier rule.

        shapes = conversion.tensor_shapes if conversion else None
        for position, key in enumerate(keys):
            shape = shapes[position % len(shapes)] if shapes else None
            self._claim(key, shape, leaves)
        if conversion:
            self.transfers.append(Transfer(use.rule, keys, leaves, conversion, is_tie))

    def _claim(self, key: str, shape: Sizes | None, leaves: list[Leaf]) -> None:
        if key in self._owners:
            owner = self._owners[key][0]
            self.wrong[key] = f"both {owner.key} and {leaves[0].key} would be saved under this key"
        self._owners[key] = leaves
        if self._entries is None:
            return
        if key not in self._entries:
            self._missing[key] = f"for {_named(leaves)}"
            self._needed |= {} if shape is None else {key: shape}
        elif shape not in (None, found := self._entries[key].shape):
            self.wrong[key] = f"its shape is {found}, and {_named(leaves)} needs {shape}"

    def _conversion(
        self, use: _Use, leaves: list[Leaf], found: list[dict[str, Sizes]]
    ) -> Planned | Applied | None:
        """Fit the rule to the shapes, or list why it does not fit.

        If the tensors do not fit, the model alone may tell the shapes that they need.
        """
        rule, leaf_shapes = use.rule, tuple(leaf.value.shape for leaf in leaves)
        attempts: list[tuple[Shapes | None, NamedSizes]] = [(None, ())]
        if self._entries and all(found):
            shapes = tuple(_commonest([self._entries[key].shape for key in keys]) for keys in found)
            attempts.insert(0, (shapes, ()))
            if rule.stacked:  # With "(layer expert)", only the checkpoint tells how many of each.
                numbers = zip(*(x for keys in found for x in keys.values()), strict=True)
                counts = tuple(zip(rule.stacked, (max(x) + 1 for x in numbers), strict=True))
                attempts.insert(1, (shapes, counts))
        errors = []
        for tensor_shapes, counts in attempts:
            try:
                return self._fit(rule, tensor_shapes, leaf_shapes, counts)
            except PatternError as error:
                errors.append(str(error).splitlines()[0].rstrip("."))
        if self._entries is None or all(found):
            key = next(iter(found[0]), None) or use.keys([0] * len(rule.stacked))[0]
            reason = errors[0] if self._entries is None else errors[-2]
            advice = ", or pass like=checkpoint" * (
                self._entries is None and "told apart" in reason
            )
            self.wrong[key] = f"for {_named(leaves)}, {reason}{advice}, in {rule.written}"
        return None

    def _fitted(
        self, rule: Rule, tensors: Shapes | None, leaves: Shapes, counts: NamedSizes
    ) -> Planned | Applied:
        assert rule.conversion
        return rule.conversion.fit(tensors, leaves, (*counts, *self._sizes))

    def _why_unused(self, key: str) -> str:
        """If a rule has the key, why the rule is not used for it."""
        for rule in (rule for rule in self._rules if rule.conversion):
            for fields in (
                x for template in rule.tensors if (x := template.match(key)) is not None
            ):
                if not fields.keys() >= set(rule.leaves[0].fields):
                    continue
                target = rule.leaves[0].fill(fields)
                if (leaf := self._leaves.get(target)) is None:
                    return f"a rule has it, but the model has no {target}"
                if leaf in self._first and self._first[leaf].rule is rule:
                    return f"the stack in {_named([leaf])} has no place for it"
                return f"a rule has it, but an earlier one takes {target}"
        return ""


def _commonest(shapes: list[Sizes]) -> Sizes:
    return shapes[0] if len(shapes) == 1 else Counter(shapes).most_common(1)[0][0]


def _named(leaves: list[Leaf]) -> str:
    return ", ".join(f"{leaf.key} {leaf.value.shape}" for leaf in leaves)
