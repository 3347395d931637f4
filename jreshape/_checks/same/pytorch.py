"""Watching a PyTorch reference. This is imported only once the user has imported PyTorch."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..._internals.stacks import running_frames
from .lines import inside_the_check, lines_of
from .recording import ARGUMENT, WEIGHT, Note, Origin, Shake

_CAN_REDISPATCH = hasattr(torch.overrides, "redispatch_function")  # Older releases lack it.
_DISPATCH = {"__torch_function__", "handle_torch_function"}


def arguments_for(reference: object, args: Sequence[object]) -> Sequence[object]:
    """A Module gets tensors like its weights. Anything else gets the arguments as they are."""
    if not isinstance(reference, torch.nn.Module):
        return args
    weight = next(reference.parameters(), None)

    def converted(x: object) -> object:
        if isinstance(x, torch.Tensor):
            tensor, dtype = x, x.dtype
        elif isinstance(x, np.ndarray | jax.Array):
            # JAX's integers are 32 bits wide, and PyTorch indexes with 64.
            dtype = torch.int64 if x.dtype == np.int32 else getattr(torch, x.dtype.name)
            tensor = torch.from_numpy(np.array(x, float if dtype.is_floating_point else None))
        else:
            return x
        if weight is None:
            return tensor.to(dtype)
        are_floats = dtype.is_floating_point and weight.is_floating_point()
        return tensor.to(weight.device, weight.dtype if are_floats else dtype)

    tensors: Sequence[object] = jax.tree.map(converted, args)
    return tensors


@contextmanager
def modules_restored() -> Iterator[None]:
    """Call modules without gradients, and then put back their buffers and the random state."""
    saved: dict[tuple[torch.nn.Module, str], tuple[torch.Tensor, torch.Tensor]] = {}

    def save(module: torch.nn.Module, args: object) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            if (module, name) not in saved:
                saved[module, name] = buffer, buffer.clone()

    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    with torch.no_grad(), torch.random.fork_rng(), register_module_forward_pre_hook(save):
        try:
            # Without gradients, `TransformerEncoder` would take a path that zeroes padded rows.
            torch.backends.mha.set_fastpath_enabled(False)
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            for (module, name), (buffer, values) in saved.items():
                setattr(module, name, buffer)
                if not (buffer.is_sparse or torch.equal(buffer, values)):
                    buffer.copy_(values)


def _tensors_in(tree: object) -> list[torch.Tensor]:
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [x for item in items for x in _tensors_in(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _settings(args: Sequence[object], kwargs: dict[str, object]) -> str:
    """The floats and words of a call, such as an epsilon or a scale. Ports get them wrong."""
    given = [*(("", x) for x in args), *((f"{name}=", x) for name, x in kwargs.items())]
    return ", ".join(f"{name}{x!r}" for name, x in given if isinstance(x, float | str) and x)


class Watcher(torch.overrides.TorchFunctionMode):
    """Takes note of the results of each call into PyTorch, with its line and its module."""

    def __init__(self, note: Note, shake: Shake, args: Sequence[object]) -> None:
        super().__init__()
        self._note, self._shake = note, shake
        self._numbers: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._modules: list[torch.nn.Module] = []
        self._names: dict[torch.nn.Module, str] = {}
        self._start = note(np.zeros(()), ARGUMENT)
        for tensor in _tensors_in(args):
            self._noted(tensor, ARGUMENT)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._leave_module, always_call=True),
            self,
        ):
            yield

    def _enter_module(self, module: torch.nn.Module, args: object) -> None:
        if module not in self._names:
            self._names |= {inner: name for name, inner in module.named_modules()}
        self._modules.append(module)

    def _leave_module(self, *call: object) -> None:
        self._modules.pop()

    def number_of(self, array: Any) -> int:
        """A tensor that no call has made is a weight. What is no tensor may come from anything."""
        if not isinstance(array, torch.Tensor):
            return self._note(np.asarray(array), Origin("its result", [self._start]))
        known, number = self._numbers.get(id(array), (lambda: None, 0))
        return number if known() is array else self._noted(array, WEIGHT)

    def _noted(self, tensor: torch.Tensor, origin: Origin, parts: Any = tuple) -> int:
        try:
            tensor.untyped_storage()  # Under `torch.vmap`, or if it is sparse, it has none.
            is_readable = not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        except RuntimeError:
            is_readable = False
        number = self._note(tensor if is_readable else np.zeros(()), origin, parts)
        self._numbers[id(tensor)] = weakref.ref(tensor), number
        return number

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "a call")
        if name == "multi_head_attention_forward" and _CAN_REDISPATCH:
            with self:  # It is written in Python, so its own calls can be watched.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        outputs = _tensors_in(args[0] if name == "__setitem__" else result)
        operands = _tensors_in((args, kwargs))
        is_in_place = name.endswith("_") or kwargs.get("inplace") or "out" in kwargs
        if not outputs or (not is_in_place and any(result is x for x in operands)):
            return result  # Dropout in eval(), for one, returns its input.
        stack = [*running_frames()]
        frames = inside_the_check(x for x in stack if x[0].co_name not in _DISPATCH)
        lines = lines_of(frames, [None, "jreshape", "torch"]) or lines_of(frames, [None])
        module = self._names[self._modules[-1]] if self._modules else ""
        inputs = [*map(self.number_of, operands)]
        origin = Origin(
            name.strip("_"), inputs, next(iter(lines), None), module, _settings(args, kwargs)
        )
        parts = partial(_PARTS[name], func, *args, **kwargs) if name in _PARTS else tuple
        for tensor in outputs:
            factors = self._shake(number := self._noted(tensor, origin, parts))
            if factors is not None and tensor is result and not is_in_place:
                result = result * torch.from_numpy(factors).to(result)
                self._numbers[id(result)] = weakref.ref(result), number
        return result


def _before_bias(func: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if len(args) > 2 and args[2] is not None:
        yield "the product", func(*args[:2], None, *args[3:], **kwargs)


def _in_addmm(func: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if len(args) == 3:
        yield "the product", args[1] @ args[2]


def _in_layer_norm(
    func: Any,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Iterator[tuple[str, torch.Tensor]]:
    axes = tuple(range(-np.size(normalized_shape), 0))
    yield "the mean", input.mean(axes)
    yield "the centered input", input - input.mean(axes, keepdim=True)
    yield "the variance", input.var(axes, correction=0)
    yield "the normalized input", func(input, normalized_shape, None, None, eps)
    if weight is not None:
        yield "the scaled input", func(input, normalized_shape, weight, None, eps)


def _in_attention(
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Iterator[tuple[str, torch.Tensor]]:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        yield from [("the repeated keys", key), ("the repeated values", value)]
    scores = query @ key.mT
    yield "the scores", scores
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    yield "the scaled scores", scores
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_boolean else scores + attn_mask
        yield "the masked scores", scores
    yield "the softmax", scores.softmax(-1)


# The steps inside the fused operations that a port usually spells out over several lines.
_PARTS: dict[str, Callable[..., Iterator[tuple[str, torch.Tensor]]]] = {
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], _before_bias),
    "addmm": _in_addmm,
    "layer_norm": _in_layer_norm,
    "scaled_dot_product_attention": _in_attention,
}
