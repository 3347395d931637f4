"""PyTorch's tensors. PyTorch is never imported here: whoever holds a tensor has imported it."""

import sys
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from ..._core.errors import ShapeError
from ..._run.arrays import NumPyArray


class Tensor(Protocol):
    """A `torch.Tensor`, for type checkers that do not have PyTorch."""

    def detach(self) -> "Tensor": ...


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def refuse_tensor(x: object) -> None:
    if is_tensor(x):
        raise ShapeError(
            "expected a JAX or NumPy array, got a PyTorch tensor. Convert it with jrs.asnumpy(x)."
        )


def tensor_to_numpy(tensor: Any) -> NumPyArray:
    """The values of a tensor in its own dtype. A dense tensor on the CPU shares its memory."""
    torch = sys.modules["torch"]
    if tensor.is_meta:
        raise ShapeError("this PyTorch tensor is on the meta device, so it has no values.")
    dtype = getattr(jnp, str(tensor.dtype).removeprefix("torch."), None)
    if dtype is None or tensor.is_nested:
        what = "a nested tensor" if tensor.is_nested else f"a tensor of {tensor.dtype}"
        raise ShapeError(f"NumPy has no array for {what}. Convert it in PyTorch first.")
    tensor = tensor.detach().to_dense()
    if tensor.is_floating_point() and tensor.element_size() <= 2:
        # PyTorch does not know the types that JAX adds to NumPy, so their bits go as integers.
        tensor = tensor.resolve_neg().view((torch.uint8, torch.int16)[tensor.element_size() - 1])
    return np.asarray(tensor.numpy(force=True)).view(np.dtype(dtype))
