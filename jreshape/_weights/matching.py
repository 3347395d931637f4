"""Pairing a model's leaves with a checkpoint's keys. It needs their shapes, and reads no tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

from .._core.arguments import Sizes
from .._core.binding import NamedSizes
from .._core.errors import PatternError
from .checkpoints import Entry
from .functions import Applied
from .keys import Template
from .models import Leaf
from .patterns import Planned, Shapes
from .problems import Problems
from .rule_list import RuleList, Use
from .rules import Rule


@dataclass(eq=False)
class Transfer:
    """Tensors and leaves that are converted together.

    `keys` are in the row-major order of their stack, with a rule's tuple of keys as the last axis.
    """

    rule: Rule
    keys: list[str]
    leaves: list[Leaf]
    conversion: Planned | Applied
    is_tie: bool


class Matching:
    """What the rules make of a model and a checkpoint. `entries` is None if there is no checkpoint.

    Attributes:
        transfers: What is loaded or saved.
        kept: The leaves that a rule leaves out.
        skipped: The checkpoint's keys that a rule leaves out.
        problems: What does not fit. The caller adds its own, and raises them.
    """

    def __init__(
        self, rules: RuleList, leaves: Sequence[Leaf], entries: Mapping[str, Entry] | None
    ) -> None:
        self._rules, self._entries, self._has_checkpoint = rules, entries or {}, entries is not None
        self._leaves = {key: leaf for leaf in leaves for key in leaf.keys}
        self._filled_by: dict[Leaf, Use] = {}
        self._owners: dict[str, list[Leaf]] = {}  # for each key of the checkpoint
        self._fit, self._stacks = cache(_fit), cache(partial(_stacks, self._entries))
        self.transfers: list[Transfer] = []
        self.kept: list[Leaf] = []
        self.skipped: list[str] = []
        self.problems = Problems(
            in_checkpoint={key: entry.shape for key, entry in self._entries.items()},
            in_model={key: leaf.value.shape for key, leaf in self._leaves.items()},
        )

        ties: list[Use] = []
        for leaf in leaves:
            uses = self._uses_of(leaf)
            if self._leaves[leaf.key] is not leaf:
                self.problems.wrong[leaf.key] = "two arrays of the model have this key"
            elif not uses:
                self.problems.unfilled[leaf.key] = ""
            elif not uses[0].rule.tensors:
                self.kept.append(leaf)
            else:
                self._filled_by[leaf] = uses[0]
                ties += [use for use in uses[1:] if use.rule.tensors]
        firsts = dict.fromkeys(self._filled_by.values())
        for use in firsts:
            self._add(use, is_tie=False)
        for use in dict.fromkeys(ties):
            if use not in firsts and (not self._has_checkpoint or any(self._found(use))):
                self._add(use, is_tie=True)

        for key in self._entries:
            if key in self._owners:
                continue
            if rules.leaves_out(key):
                self.skipped.append(key)
            else:
                self.problems.unused[key] = self._why_unused(key)

    def _uses_of(self, leaf: Leaf) -> list[Use]:
        """The rule that fills the leaf, and then its ties."""
        uses = [use for key in leaf.keys for use in self._rules.uses_of(key)]
        if len(leaf.keys) > 1:  # Of a shared variable's keys, a checkpoint may have only one.
            order = self._rules.rules.index
            uses.sort(key=lambda use: (order(use.rule), not any(self._found(use))))
        return uses

    def _add(self, use: Use, is_tie: bool) -> None:
        """Add the use's transfer, or its problems."""
        leaves = [self._leaves[key] for key in use.leaf_keys() if key in self._leaves]
        conversion = self._conversion(use, leaves) if self._has_all_leaves(use, is_tie) else None
        if conversion is None:  # The problem is listed. Do not list these keys as unused too.
            for found, first_key in zip(self._found(use), use.tensor_keys(), strict=True):
                for key in found or [first_key]:
                    self._claim(key, None, leaves)
            return

        places = product(*map(range, conversion.stack))
        keys = [key for place in places for key in use.tensor_keys(place)]
        if not keys:
            self.problems.wrong[leaves[0].key] = "its stack is empty. Give it the rule (None, key)"
        if is_tie and all(self._owners.get(key) == leaves for key in keys):
            return  # It repeats an earlier rule.
        shapes = conversion.tensor_shapes
        for position, key in enumerate(keys):
            self._claim(key, shapes[position % len(shapes)] if shapes else None, leaves)
        self.transfers.append(Transfer(use.rule, keys, leaves, conversion, is_tie))

    def _has_all_leaves(self, use: Use, is_tie: bool) -> bool:
        """A rule with a tuple of the model's keys needs them all. List those that it lacks."""
        lacking = {}
        for key in use.leaf_keys():
            if (leaf := self._leaves.get(key)) is None:
                lacking[key] = "the model has no such array"
            elif leaf not in self._filled_by or (self._filled_by[leaf] != use and not is_tie):
                lacking[key] = "an earlier rule takes it"
        for key, why in lacking.items():
            self.problems.wrong[key] = f"it is a part of {use.rule.written}, but {why}"
        return not lacking

    def _claim(self, key: str, shape: Sizes | None, leaves: list[Leaf]) -> None:
        """Give a key of the checkpoint to the leaves, which need it to have this shape."""
        problems = self.problems
        if key in self._owners:
            both = f"{self._owners[key][0].key} and {leaves[0].key}"
            problems.wrong[key] = f"both {both} would be saved under this key"
        self._owners[key] = leaves
        if key in self._entries:
            if shape not in (None, found := self._entries[key].shape):
                problems.wrong[key] = (
                    f"its shape is {found}, and the model's {_named(leaves)} needs {shape}"
                )
                if leaves[0].value.shape == found:
                    problems.wrong[key] += " under this pattern. It would fit with none"
        elif self._has_checkpoint:
            problems.missing[key] = f"for {_named(leaves)}"
            if shape is not None:
                problems.needed[key] = shape

    def _conversion(self, use: Use, leaves: list[Leaf]) -> Planned | Applied | None:
        """Fit the rule to the shapes, or list why it does not fit."""
        leaf_shapes = tuple(leaf.value.shape for leaf in leaves)
        for tensor_shapes, sizes in self._clues(use):
            try:
                return self._fit(use.rule, tensor_shapes, leaf_shapes, sizes)
            except PatternError as error:
                reason = str(error).splitlines()[0].rstrip(".")
        found = self._found(use)
        if self._has_checkpoint and not all(found):
            return None  # The missing keys are listed, and their shapes might have settled it.
        if not self._has_checkpoint and "told apart" in reason:
            reason += ", or pass like=checkpoint"
        key = next(iter(found[0]), use.tensor_keys()[0])
        self.problems.wrong[key] = f"for {_named(leaves)}, {reason}, in {use.rule.written}"
        return None

    def _clues(self, use: Use) -> Iterator[tuple[Shapes | None, NamedSizes]]:
        """Tensors' shapes and known sizes, with more of the checkpoint in each attempt.

        Where the model alone tells the sizes, an error can say what the checkpoint should have.
        """
        yield None, self._rules.sizes
        if not all(found := self._found(use)):
            return
        shapes = tuple(self._entries[next(iter(keys))].shape for keys in found)
        yield shapes, self._rules.sizes
        if use.rule.stacked:  # With "(layer expert)", only the checkpoint tells how many of each.
            numbers = zip(*(place for keys in found for place in keys.values()), strict=True)
            counts = zip(use.rule.stacked, (max(x) + 1 for x in numbers), strict=True)
            yield shapes, (*counts, *self._rules.sizes)

    def _found(self, use: Use) -> list[dict[str, Sizes]]:
        """For each of the rule's keys, the checkpoint's that fit, with their stack places."""
        if not use.rule.stacked:
            return [{key: ()} if key in self._entries else {} for key in use.tensor_keys()]
        found, fields = [], dict(use.fields)
        for template in use.rule.tensors:
            values = tuple(fields[name] for name in template.fields if name in fields)
            found.append(self._stacks(use.rule, template).get(values, {}))
        return found

    def _why_unused(self, key: str) -> str:
        """If a rule has the checkpoint's key, why the rule is not used for it."""
        for rule, _, fields in self._rules.by_tensor.matches(key):
            if not fields.keys() >= set(rule.leaves[0].fields):
                continue
            target = rule.leaves[0].fill(fields)
            if (leaf := self._leaves.get(target)) is None:
                return f"a rule has it, but the model has no array {target}"
            if leaf in self._filled_by and self._filled_by[leaf].rule is rule:
                return f"the stack in {_named([leaf])} has no place for it"
            return f"a rule has it, but an earlier one takes {target}"
        for rule, _, fields in self._rules.by_leaf.matches(key):
            is_swapped = any(
                fields.keys() >= set(x.fields) and x.fill(fields) in self._leaves
                for x in rule.tensors
            )
            if is_swapped:
                return "a rule has it second, but the checkpoint's key comes first"
        return ""


def _fit(
    rule: Rule, tensors: Shapes | None, leaves: Shapes, sizes: NamedSizes
) -> Planned | Applied:
    assert rule.conversion
    return rule.conversion.fit(tensors, leaves, sizes)


def _stacks(
    keys: Iterable[str], rule: Rule, template: Template
) -> dict[tuple[str, ...], dict[str, Sizes]]:
    """The keys that fit and their places, grouped by the fields that are not stacked."""
    stacks: dict[tuple[str, ...], dict[str, Sizes]] = defaultdict(dict)
    for key in keys:
        if fields := template.match(key):
            place = [fields.pop(name) for name in rule.stacked]
            if all(map(str.isdecimal, place)):
                stacks[tuple(fields.values())][key] = tuple(map(int, place))
    return stacks


def _named(leaves: list[Leaf]) -> str:
    return ", ".join(f"{leaf.key} {leaf.value.shape}" for leaf in leaves)
