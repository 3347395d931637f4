"""A jaxpr, and all those inside it, as one flat list of nodes.

A call is replaced by its body, and a high-level primitive by its lowering. A mutable reference is
replaced by the values that it holds in turn. Control flow is replaced by its bodies and a few nodes
that are no primitives of JAX:

- "loop" stands before the nodes of a loop, and has a `Loop` for its `params`.
- "loop_carry" and "loop_item" give the body its state and one slice of an array.
- "loop_stack" stacks what the body gives.
- "choice" picks one of its later inputs by the first: a branch's result, or a loop's last state.
- "boundary" leads into the body of any other primitive.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core.arguments import Sizes
from ..._internals.jaxprs import expansion_of, operation_of, pure_form_of
from .nodes import PATTERN_AUTHORS, Input, Loop, Node, PlanCall, Value
from .signatures import has_rule, signature_of
from .sources import Scope, Site, scope_of, site_of

__all__ = ["PATTERN_AUTHORS", "Graph", "Input", "Loop", "Node", "PlanCall", "Value"]


class _Context(NamedTuple):
    site: Site
    scope: Scope
    plan_call: PlanCall | None
    # These values decide whether, or how often, an equation runs.
    conditions: tuple[Value, ...] = ()


class Graph:
    """The nodes of a program, in program order.

    Attributes:
        sources: The values that no node computes: arguments, constants and literals.
        results: The jaxpr's outputs, and then the final contents of the outside references it
            writes.
        values: The value of each variable of the outermost jaxpr.
        starts: The index of the first node of each outermost equation, and then the number of
            nodes.
        alignments: Where different axes meet, once the axis tracker has run.
        opaque: The nodes whose results are unknown, since no rule says what they do.
    """

    def __init__(self, closed: Any, inputs: Sequence[Input], site: Site) -> None:
        """`inputs` describes the jaxpr's arguments, and `site` is for equations without a line."""
        self.nodes: list[Node] = []
        self.plan_calls: list[PlanCall] = []
        self.sources: list[Value] = []
        self.opaque: list[Node] = []
        self.alignments: Any = None
        self.values: dict[Any, Value] = {}
        self.starts: list[int] = []
        self._constants: dict[int, Value] = {}
        # This maps each reference that has been written to its current contents.
        self._contents: dict[Value, Value] = {}
        self.inputs = inputs
        self.arguments = [self._source(var) for var in closed.jaxpr.invars]
        for value, leaf in zip(self.arguments, inputs, strict=True):
            value.leaf = leaf
        context = _Context(site, Scope(), None)
        self.results = self._inline(closed, self.arguments, context, is_outermost=True)
        self.results += [
            new for old, new in self._contents.items() if not old.producer and new != old
        ]
        self.forward = [node for node in self.nodes if not node.scope.is_backward]

    def _source(self, var: Any, known: Any = None) -> Value:
        value = Value(*_type_of(var), known=known)
        self.sources.append(value)
        return value

    def _constants_of(self, body: Any) -> dict[Any, Value]:
        variables = getattr(body, "jaxpr", body).constvars
        pairs = list(zip(variables, getattr(body, "consts", ()), strict=False))
        for var, constant in pairs:
            if id(constant) not in self._constants:
                self._constants[id(constant)] = self._source(var, constant)
        return {var: self._constants[id(constant)] for var, constant in pairs}

    def _read(self, value: Value) -> Value:
        """The current contents of a reference. Any other value is returned as it is."""
        return self._contents.get(value, value)

    def _inline(
        self, body: Any, operands: Sequence[Value], outer: _Context, *, is_outermost: bool = False
    ) -> list[Value]:
        jaxpr = getattr(body, "jaxpr", body)
        values = dict(zip(jaxpr.invars, operands, strict=True)) | self._constants_of(body)

        def read(var: Any) -> Value:
            if hasattr(var, "val"):  # It is a literal.
                return self._source(var, var.val)
            return values.get(var) or values.setdefault(var, self._source(var))

        plan_calls: dict[int, PlanCall] = {}
        traceback, site = None, outer.site
        starts = [len(self.nodes)]
        for equation in jaxpr.eqns:
            source = equation.source_info
            if source.traceback is not traceback:
                traceback, site = source.traceback, site_of(source.traceback, outer.site)
            scope, plan_call = scope_of(source.name_stack, outer.scope), outer.plan_call
            if plan_call is None and scope.plan is not None and not scope.is_backward:
                if id(scope.plan) not in plan_calls:
                    plan_calls[id(scope.plan)] = PlanCall(scope.plan.provenance)
                    self.plan_calls.append(plan_calls[id(scope.plan)])
                plan_call = plan_calls[id(scope.plan)]
            inputs = [read(var) for var in equation.invars]
            results = self._expand(
                equation, inputs, _Context(site, scope, plan_call, outer.conditions)
            )
            values.update(zip(equation.outvars, results, strict=True))
            starts.append(len(self.nodes))
        if is_outermost:
            self.values, self.starts = values, starts
        return [read(var) for var in jaxpr.outvars]

    def _expand(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value]:
        name, params = operation_of(equation)
        if has_rule(name):
            inputs = [*map(self._read, inputs)] if self._contents else inputs
            node = self._add(name, params, inputs, [*map(_type_of, equation.outvars)], context)
            node.equation = equation
            return node.outputs
        results = READERS.get(name, Graph._lowered)(self, equation, inputs, context)
        return self._unknown(equation, inputs, context) if results is None else results

    # Each reader returns the results of an equation, or None if it cannot read this one.

    def _identity(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value]:
        return [*map(self._read, inputs[: len(equation.outvars)])]

    def _call(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value] | None:
        body = next(_bodies_in(equation.params))
        takes_all_inputs = len(getattr(body, "jaxpr", body).invars) == len(inputs)
        return self._inline(body, inputs, context) if takes_all_inputs else None

    def _lowered(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value] | None:
        body = _attempt(expansion_of, equation)
        return None if body is None else self._inline(body, inputs, context)

    def _access(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value] | None:
        if (body := _attempt(pure_form_of, equation)) is None:
            return None
        *results, self._contents[inputs[0]] = self._inline(
            body, [*map(self._read, inputs)], context
        )
        return results

    def _solve(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value]:
        lengths = equation.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
        return self._inline(equation.params["jaxprs"].solve, operands, context)

    def _cond(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value]:
        (selector, *operands), branches = inputs, equation.params["branches"]
        if context.scope.plan and equation.params.get("branches_platforms"):
            # A plan's fast paths all give the same result. The last branch is the plain path.
            return self._inline(branches[-1], operands, context)
        references, before, outcomes = self._references(equation, inputs), self._contents, []
        inner = context._replace(conditions=(*context.conditions, selector))
        for branch in branches:
            self._contents = dict(before)
            outcomes.append([*self._inline(branch, operands, inner), *map(self._read, references)])
        self._contents = before
        chosen = [self._choice(selector, each, context) for each in zip(*outcomes, strict=True)]
        return self._store(references, chosen)

    def _scan(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value] | None:
        # A scanned operand loses an axis in the body. That identifies it in every version of JAX.
        _, params = operation_of(equation)
        inner = params["jaxpr"].jaxpr
        first_item = len(inputs) - sum(map(_ranks_differ, inner.invars, equation.invars))
        stacked = sum(map(_ranks_differ, inner.outvars, equation.outvars))
        carried = len(inner.outvars) - stacked
        if any(map(_is_reference, equation.invars[first_item:])):
            return None
        shared, initial = inputs[: first_item - carried], inputs[first_item - carried : first_item]
        loop = Loop(params["length"], params["reverse"], inputs[first_item:])
        references = self._references(equation, inputs)
        state = self._open(loop, initial, references, context)
        items = [
            self._add("loop_item", loop, [x], [(x.shape[1:], x.dtype)], context).output
            for x in loop.scanned
        ]
        results = self._inline(params["jaxpr"], shared + state[:carried] + items, context)
        stacks = [
            self._add("loop_stack", loop, [y], [_type_of(var)], context).output
            for y, var in zip(results[carried:], equation.outvars[carried:], strict=True)
        ]
        always = Value((), np.dtype(bool), is_constant=True)
        return self._close(loop, state, results[:carried], references, always, context) + stacks

    def _while(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value] | None:
        params, references = equation.params, self._references(equation, inputs)
        if references and params["cond_jaxpr"].effects:
            return None
        tested = params["cond_nconsts"]
        first_state, loop = tested + params["body_nconsts"], Loop(None)
        state = self._open(loop, inputs[first_state:], references, context)
        arrays = state[: len(equation.outvars)]
        (continues,) = self._inline(params["cond_jaxpr"], inputs[:tested] + arrays, context)
        inner = context._replace(conditions=(*context.conditions, continues))
        results = self._inline(params["body_jaxpr"], inputs[tested:first_state] + arrays, inner)
        return self._close(loop, state, results, references, continues, context)

    def _unknown(self, equation: Any, inputs: list[Value], context: _Context) -> list[Value]:
        """Add one node for a primitive that has no rule, and read its bodies separately.

        The node is assumed to write every reference that it can reach.
        """
        (name, params), references = operation_of(equation), self._references(equation, inputs)
        operands = [*map(self._read, inputs)]
        hidden = [*map(self._read, references), *(context.conditions if equation.effects else ())]
        types = [*map(_type_of, equation.outvars), *((x.shape, x.dtype) for x in references)]
        node = self._add(name, params, operands + hidden, types, context)
        node.equation = equation
        opaque, contents = len(self.opaque), dict(self._contents)
        # pmap reshapes its inputs and outputs, and those are not the user's steps.
        inner = context._replace(site=context.site._replace(author="jax"))
        for body in _bodies_in(params):
            self._inline(body, self._across_boundary(body, operands, inner), inner)
        if name != "shard_map" and any(x.dtype is not None for x in node.outputs):
            self.opaque[opaque:] = [node]
        self._contents = contents
        return self._store(references, node.outputs)

    def _across_boundary(self, body: Any, inputs: list[Value], context: _Context) -> list[Value]:
        variables = getattr(body, "jaxpr", body).invars
        if len(variables) != len(inputs):
            return [self._source(var) for var in variables]
        return [
            self._add("boundary", {}, [value], [_type_of(var)], context).output
            for var, value in zip(variables, inputs, strict=True)
        ]

    def _references(self, equation: Any, inputs: list[Value]) -> list[Value]:
        """The references that an equation is given, or that a jaxpr inside it closes over."""
        found = [x for var, x in zip(equation.invars, inputs, strict=True) if _is_reference(var)]
        bodies = list(_bodies_in(operation_of(equation)[1]))
        for body in bodies:
            found += [x for var, x in self._constants_of(body).items() if _is_reference(var)]
            bodies += [x for inner in body.eqns for x in _bodies_in(operation_of(inner)[1])]
        return list(dict.fromkeys(found))

    def _store(self, references: list[Value], values: list[Value]) -> list[Value]:
        """Put the last of `values` into `references`, and return the others."""
        count = len(values) - len(references)
        self._contents.update(zip(references, values[count:], strict=True))
        return values[:count]

    def _open(
        self, loop: Loop, initial: list[Value], references: list[Value], context: _Context
    ) -> list[Value]:
        """Start a loop. Return its carries, and then one more carry for each of `references`."""
        self._add("loop", loop, [], [], context)
        state = [
            self._add("loop_carry", loop, [x], [(x.shape, x.dtype)], context).output
            for x in (*initial, *map(self._read, references))
        ]
        self._store(references, state)
        return state

    def _close(
        self,
        loop: Loop,
        state: list[Value],
        results: list[Value],
        references: list[Value],
        continues: Value,
        context: _Context,
    ) -> list[Value]:
        """End a loop. Store the final contents of `references`, and return the final carries."""
        following = (*results, *map(self._read, references))
        loop.stop, loop.feedback = len(self.nodes), list(zip(state, following, strict=True))
        last = [self._choice(continues, (new, old), context) for old, new in loop.feedback]
        return self._store(references, last)

    def _choice(self, selector: Value, options: Sequence[Value], context: _Context) -> Value:
        result = options[0].shape, options[0].dtype
        return self._add("choice", {}, [selector, *options], [result], context).output

    def _add(
        self, name: str, params: Any, inputs: list[Value], types: list[Any], context: _Context
    ) -> Node:
        node = Node(name, params, inputs, [], *context[:3], len(self.nodes))
        node.outputs = [Value(shape, dtype, node) for shape, dtype in types]
        shapes = [x.shape for x in inputs], [shape for shape, _ in types]
        node.signature = signature_of(name, params, *shapes)
        self.nodes.append(node)
        if not context.scope.is_backward:
            for value in inputs:
                value.users.append(node)
            if context.plan_call:
                context.plan_call.nodes.append(node)
        return node


_CALLS = (
    *("jit", "call", "closed_call", "eval_jaxpr", "remat2", "remat_opt", "composite"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call"),
    *("xla_metadata_call", "cudnn_fusion"),
)
# The primitives that are replaced by other nodes, or by none.
READERS: dict[str, Callable[[Graph, Any, list[Value], _Context], list[Value] | None]] = {
    **dict.fromkeys(_CALLS, Graph._call),
    **dict.fromkeys(("get", "swap", "addupdate"), Graph._access),
    **dict.fromkeys(("freeze", "free_ref", "jreshape_unmapped"), Graph._identity),
    "cond": Graph._cond,
    "scan": Graph._scan,
    "scan3": Graph._scan,
    "while": Graph._while,
    "custom_linear_solve": Graph._solve,
}


def _attempt(lower: Callable[[Any], Any], equation: Any) -> Any:
    """Lower an equation, or return None if that fails, as it may outside a kernel."""
    with suppress(Exception):
        return lower(equation)
    return None


def _bodies_in(params: Any) -> Iterator[Any]:
    """The jaxprs among an equation's parameters."""
    for param in params.values():
        for item in param if type(param) in (tuple, list) else (param,):
            if hasattr(item, "eqns"):
                yield item


def _type_of(var: Any) -> tuple[Sizes, Any]:
    return getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None)  # A token has neither.


def _is_reference(var: Any) -> bool:
    return isinstance(var.aval, jax.ref.AbstractRef)


def _ranks_differ(inner: Any, outer: Any) -> bool:
    return len(_type_of(inner)[0]) != len(_type_of(outer)[0])
