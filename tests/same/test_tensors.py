"""`asnumpy` takes a PyTorch tensor, and a verb that is given one says so."""

import jax.numpy as jnp
import numpy as np
import pytest

import jreshape as jrs

torch = pytest.importorskip("torch")

DTYPES = (
    "bool uint8 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 complex64"
)


@pytest.mark.parametrize("name", DTYPES.split())
def test_asnumpy_keeps_the_dtype_and_the_values(name):
    values = np.array([[0, 1, 1], [1, 0, 1]]) * (1 if name == "bool" else 3)
    tensor = torch.tensor(values).to(getattr(torch, name))
    for given, expected in [(tensor, values), (tensor.T, values.T), (tensor[0, 1], values[0, 1])]:
        array = jrs.asnumpy(given)
        assert type(array) is np.ndarray
        assert array.dtype == np.dtype(getattr(jnp, name))
        assert array.shape == expected.shape
        assert (array.astype(complex) == expected).all()


def test_asnumpy_takes_gradients_lazy_views_and_sparse_tensors():
    weight = torch.nn.Parameter(torch.tensor([1.5, -2.0], dtype=torch.bfloat16))
    assert jrs.asnumpy(tensor=weight * 2).tolist() == [3.0, -4.0]
    assert jrs.asnumpy(weight).tolist() == [1.5, -2.0]
    assert weight.requires_grad
    assert jrs.asnumpy(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert jrs.asnumpy(torch.eye(2).to_sparse()).tolist() == [[1, 0], [0, 1]]


def test_a_tensor_without_values_or_without_a_numpy_dtype_is_refused():
    with pytest.raises(jrs.ShapeError, match="meta device"):
        jrs.asnumpy(torch.ones(2, device="meta"))
    with pytest.raises(jrs.ShapeError, match=r"no array for a tensor of torch\.bits8"):
        jrs.asnumpy(torch.empty(2, dtype=torch.bits8))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jrs.rearrange(x, "a b -> b a"),
        lambda x: jrs.rearrange([x, x], "n a b -> b a n"),
        lambda x: jrs.reshape({"x": x}, (6,)),
        lambda x: jrs.reduce(x, "a b -> a", "sum"),
        lambda x: jrs.einsum(x, x, "a b, a b -> a"),
        lambda x: jrs.pack([x, x], "a *"),
        lambda x: jrs.concat([x, x], "a b, a c -> a (b + c)"),
        lambda x: jrs.split(x, "(a + c) b -> a b, c b", a=1),
        lambda x: jrs.plan.rearrange((2, 3), "a b -> b a")(x),
        lambda x: jrs.Bounded.stack([x, x], None),
    ],
)
def test_a_verb_that_is_given_a_tensor_says_so(call):
    with pytest.raises(jrs.ShapeError, match=r"PyTorch tensor\. Convert it with jrs\.asnumpy"):
        call(torch.ones(2, 3))
