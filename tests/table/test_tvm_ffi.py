"""The table as real tvm-ffi uses it."""

import numpy as np
import pytest
import torch
import tvm_ffi

from support import DTYPES, bytes_of, echo, multiply_add, numbered
from support.special import conjugated, negated, shrunk

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_echo_returns_the_same_tensor_on_the_same_memory(dtype):
    tensor = numbered(dtype, 4, 6)[1:2, ::2]
    back = echo(tensor)
    assert (type(back), back.dtype, back.stride()) == (torch.Tensor, dtype, tensor.stride())
    assert bytes_of(back) == bytes_of(tensor)
    assert back.data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize(
    ("make", "words"),
    [(conjugated, "resolve_conj"), (negated, "resolve_neg"), (lambda: shrunk(0), "0 bytes")],
)
def test_wrong_values_are_refused(make, words):
    with pytest.raises(BufferError, match=words):
        echo(make())


def test_result_keeps_its_values_after_half():
    module = torch.nn.Linear(64, 64)
    before = module.weight.detach().clone()
    result = echo(module.weight)
    module.half()
    _litter = [torch.full((64, 64), 7.0) for _ in range(8)]
    assert torch.equal(result, before)


def test_reversed_array_handed_back_beside_a_torch_argument():
    array = np.arange(6.0)[::-1]
    second = tvm_ffi.convert(lambda _, other: other)
    result = second(torch.ones(1), array)
    assert np.from_dlpack(result).tolist() == [5, 4, 3, 2, 1, 0]


def test_kernel_output_is_a_torch_tensor():
    a, b, c = torch.rand(3, 2, 5)
    result = multiply_add()(a, b, c)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, a * b + c)
