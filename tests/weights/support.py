from collections.abc import Mapping

import jax
import numpy as np
import pytest

import jreshape as jrs
from tests.support import normal

LINEAR = "out in -> in out"


def abstract(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def random_tensors(shapes, dtype=np.float32):
    return {key: normal(shape, seed, dtype) for seed, (key, shape) in enumerate(shapes.items())}


def bits(tensors):
    return {key: (x.shape, x.dtype, np.asarray(x).tobytes()) for key, x in tensors.items()}


def refusal(function, *args, **kwargs):
    with pytest.raises(jrs.ShapeError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def there_and_back(rules, tensors, expected, **sizes):
    """Check that the rules give `expected`, a flat dict, and that the way back is exact."""
    weights = jrs.WeightMap(rules, **sizes)
    model = weights.load(tensors, jax.eval_shape(lambda: expected))
    assert bits(model) == bits(expected)
    back = weights.state_dict(model, like=tensors)
    assert bits(back) == bits(tensors)
    assert all(type(x) is np.ndarray and x.flags.c_contiguous for x in back.values())
    return weights, model


class Lazy(Mapping):
    """A checkpoint that calls `on_read` with the key of each tensor that is read."""

    def __init__(self, tensors, on_read):
        self.tensors, self.on_read = tensors, on_read

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)

    def __getitem__(self, key):
        tensor, on_read = self.tensors[key], self.on_read

        class Dataset:
            shape, dtype = tensor.shape, tensor.dtype

            def __array__(self, dtype=None, copy=None):
                on_read(key)
                return tensor

        return Dataset()
